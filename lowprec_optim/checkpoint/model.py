"""A checkpoint, whatever it came from. Full-size tensors are read only when asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import rules
from ..errors import CheckpointError
from ..rules.base import Algorithm, Group
from ..storage.buffers import Stored
from .names import scale_key


class Source(NamedTuple):
    """A tensor that can be fetched."""

    key: str
    """What to call it in an error."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    borrowed: bool = False
    """Whether `read` returns memory that belongs to someone else."""

    @classmethod
    def of(cls, key: str, tensor: object) -> "Source":
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise CheckpointError(f"{key!r} should be a dense tensor, not {type(tensor).__name__}.")
        return cls(key, tuple(tensor.shape), tensor.dtype, tensor.detach, borrowed=True)


@dataclass
class Moment:
    source: Source
    scale: float = 1.0
    root: bool = False

    def read(self) -> Stored:
        return Stored(self.source.read(), self.scale, self.root)


@dataclass
class Entry:
    """The state of one parameter."""

    step: int
    moments: dict[str, Moment] = field(default_factory=dict)
    low: Source | None = None
    scalars: dict[str, Source] = field(default_factory=dict)
    template: bool = False
    """See `storage.layout.Stamp`."""


@dataclass
class Checkpoint:
    groups: list[dict[str, Any]]
    """As in a state dict, with "params" as positions in `names` and `entries`."""
    names: list[str]
    """One for each parameter, all different."""
    entries: list[Entry | None]

    @property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.groups[0])

    @property
    def optimizer(self) -> str:
        """The name of the class that wrote it."""
        return rules.class_name(self.algorithm, self.groups[0])

    @property
    def named(self) -> bool:
        return all("param_names" in group for group in self.groups)

    def items(self) -> Iterator[tuple[str, Entry]]:
        """The parameters that have state."""
        for name, entry in zip(self.names, self.entries, strict=True):
            if entry is not None:
                yield name, entry

    def moments_by_scale_key(self) -> dict[str, Moment]:
        return {
            scale_key(name, key): moment
            for name, entry in self.items()
            for key, moment in entry.moments.items()
        }


def algorithm_of(group: Group) -> Algorithm:
    if algorithm := rules.identify(group):
        return algorithm
    settings = sorted(str(key) for key in group if key not in ("params", "param_names"))
    known = ", ".join(algorithm.name for algorithm in rules.ALGORITHMS)
    raise CheckpointError(
        f"The checkpoint is of an optimizer with the settings {settings}, not of {known} or AdamW."
    )
