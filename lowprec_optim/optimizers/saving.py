"""Saving an optimizer to safetensors, and loading it."""

import torch

from ..checkpoint import collective, files, matching
from ..checkpoint.atomic import PathLike
from .wrappers import ours


def save(optimizer: torch.optim.Optimizer, path: PathLike) -> None:
    """Write an optimizer's state and settings to one safetensors file, atomically.

    If parameters are sharded, call it on every rank. One of them writes the whole state.
    """
    inner = ours(optimizer)
    collective.write(inner._params(), inner._checkpoint, path)


def load(optimizer: torch.optim.Optimizer, path: PathLike) -> None:
    """Load a file from `save`: by name if both sides have names, else by position.

    Raises `CheckpointError`, and changes nothing, if the file is damaged or does not fit. If
    parameters are sharded, call it on every rank.
    """
    ours(optimizer)._load(lambda: files.read(path), matching.by_name)
