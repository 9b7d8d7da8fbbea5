"""The mathematics of each algorithm. Nothing here knows how tensors are stored, or where."""

from collections.abc import Iterable

from . import adafactor, adam, lion, muon, rmsprop, sgd
from .base import Algorithm, Group

# Lion is last, because Adam's groups have its markers too.
ALGORITHMS: dict[str, Algorithm] = {
    module.ALGORITHM.name: module.ALGORITHM
    for module in (adam, sgd, rmsprop, adafactor, muon, lion)
}


def marked(group: Group) -> Algorithm | None:
    """The first algorithm whose markers a param group has."""
    return next((each for each in ALGORITHMS.values() if each.markers <= group.keys()), None)


def class_name(algorithms: Iterable[Algorithm], group: Group) -> str:
    """The name of the optimizer class that has these algorithms and such a group."""
    name = "+".join(dict.fromkeys(algorithm.name for algorithm in algorithms))
    return "AdamW" if name == "Adam" and group.get("decoupled_weight_decay") else name
