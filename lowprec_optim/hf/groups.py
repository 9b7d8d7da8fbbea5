"""Trainer's own param groups, with names. A checkpoint of its optimizer therefore loads."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ..optimizers.base import Optimizer
from ..optimizers.muon_adamw import MuonAdamW


def _mesh(param: Tensor) -> object:
    return getattr(param, "device_mesh", None)


def _by_mesh(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where parameters lie on several device meshes, Trainer gives each mesh its own groups."""
    if len({_mesh(param) for group in groups for _, param in group["params"]}) < 2:
        return groups
    return [
        {**group, "params": [pair for pair in group["params"] if _mesh(pair[1]) == mesh]}
        for group in groups
        for mesh in dict.fromkeys(_mesh(param) for _, param in group["params"])
    ]


def _by_algorithm(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Split each group as `MuonAdamW` splits the model."""
    parts = []
    for own in MuonAdamW(model).param_groups:
        members, marks = set(own["params"]), {key: own[key] for key in ("use_muon", "flatten")}
        for group in groups:
            if pairs := [pair for pair in group["params"] if pair[1] in members]:
                parts.append({**group, **marks, "params": pairs})
    return parts


def build(
    cls: type[Optimizer], model: nn.Module, decaying: Collection[str], settings: dict[str, Any]
) -> Optimizer:
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [pair for pair in trained if pair[0] in decaying]},
        {"params": [pair for pair in trained if pair[0] not in decaying], "weight_decay": 0.0},
    ]
    if issubclass(cls, MuonAdamW):
        groups = _by_algorithm(groups, model)
    return cls(_by_mesh(groups), **settings)
