"""What a backend is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..rules.base import Tensors, Update
from ..storage import codec, weights
from ..storage.formats import Format

SLOTS = 3
"""The most moments that one rule can have."""


class Program(NamedTuple):
    """Everything that is fixed in one compiled kernel."""

    function: Callable[..., Update]
    flags: tuple[bool, ...]
    coefficient_count: int
    formats: tuple[Format, ...]
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    low_dtype: torch.dtype | None

    def advance(
        self,
        weight: Tensor,
        grad: Tensor,
        low: Tensor | None,
        stored: Tensors,
        units: Tensors,
        coefficients: Tensors,
    ) -> tuple[Tensor, list[Tensor]]:
        """The new master weight and the new values of the moments, before any rounding."""
        master = weights.widen(weight, low)
        moments = [codec.decode(*each) for each in zip(stored, units, self.formats, strict=True)]
        master, new = self.function(
            master, grad.to(master.dtype), moments, coefficients, *self.flags
        )
        return master, [codec.to_value(*each) for each in zip(new, self.formats, strict=True)]


class Job(NamedTuple):
    """One parameter, or this rank's part of it. All tensors are plain and on one device."""

    weight: Tensor
    grad: Tensor
    low: Tensor | None
    buffers: Tensors
    scales: Tensors
    step: int
    coefficients: tuple[float, ...]


@dataclass
class Batch:
    """Jobs that one program can run together."""

    program: Program
    device: torch.device
    process_groups: tuple[Any, ...] = ()
    """The groups across which the jobs share their scales."""
    addressable: bool = True
    """Whether the tensors can be reached through pointers."""
    jobs: list[Job] = field(default_factory=list)


class Launch(Protocol):
    """A batch that is ready to run. Making one changes nothing, and may raise."""

    def start(self) -> Tensor | None:
        """Begin the step. If the batch is sharded, returns its peaks as fp32 [job, slot], for
        the ranks to agree on in place.
        """

    def finish(self) -> None:
        """End the step, with one scale per tensor."""
