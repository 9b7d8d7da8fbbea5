"""The mathematics of each algorithm. Nothing here knows how tensors are stored, or where."""

from . import adafactor, adam, lion, muon, rmsprop, sgd
from .base import Algorithm, Group

ALGORITHMS: tuple[Algorithm, ...] = tuple(
    module.ALGORITHM for module in (adam, sgd, rmsprop, adafactor, muon, lion)
)


def identify(group: Group) -> Algorithm | None:
    """The algorithm of a param group, be it ours or of the class that ours replaces."""
    for algorithm in ALGORITHMS:
        if algorithm.markers <= group.keys() and algorithm.foreign_markers.isdisjoint(group):
            return algorithm
    return None


def class_name(algorithm: Algorithm, group: Group) -> str:
    """The name of the optimizer class that such a group comes from."""
    decoupled = algorithm is adam.ALGORITHM and group.get("decoupled_weight_decay")
    return "AdamW" if decoupled else algorithm.name
