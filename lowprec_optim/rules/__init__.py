"""The mathematics of each algorithm. Nothing here knows how tensors are stored, or where."""

from collections.abc import Iterable

from . import (
    adafactor,
    adagrad,
    adam,
    ademamix,
    declared,
    lion,
    muon,
    prodigy,
    rmsprop,
    schedule_free,
    sgd,
)
from .base import Algorithm, Group
from .declared import DECLARATION

# Lion is last, because the groups of several others have its markers too.
_MODULES = (adam, sgd, rmsprop, adafactor, muon, adagrad, ademamix, schedule_free, prodigy, lion)
ALGORITHMS: dict[str, Algorithm] = {module.ALGORITHM.name: module.ALGORITHM for module in _MODULES}
MUON_ADAMW = {"use_muon", *adam.ALGORITHM.markers, *muon.ALGORITHM.markers}


def marked(group: Group) -> Algorithm | None:
    """The algorithm that a param group names, or else the first whose markers it has."""
    if DECLARATION in group:
        return declared.parse(str(group[DECLARATION]))
    if group.keys() >= MUON_ADAMW:
        return muon.ALGORITHM if group["use_muon"] else adam.ALGORITHM
    return next((each for each in ALGORITHMS.values() if each.markers <= group.keys()), None)


def class_name(algorithms: Iterable[Algorithm], group: Group) -> str:
    """The name of the optimizer class that has these algorithms and such a group."""
    name = "+".join(dict.fromkeys(algorithm.name for algorithm in algorithms))
    if group.keys() >= MUON_ADAMW or name in ("Muon+Adam", "Adam+Muon"):
        return "MuonAdamW"
    return "AdamW" if name == "Adam" and group.get("decoupled_weight_decay") else name
