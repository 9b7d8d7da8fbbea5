"""The order of an element-wise step, and what a backend is asked to do with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..formats import dither, gradient, weights
from ..formats.base import GRAD, Extent, Ops, Spec, Tensors, compute_dtype
from ..formats.gradient import GRAD_UNIT
from ..formats.layout import LOW, Layout
from ..formats.scaled16 import Scaled16
from ..rules.base import Rule, Update
from ..tensors import xla
from ..transaction import Work

WEIGHT, GRAD_FACTOR = "weight", "grad_factor"


class Form(NamedTuple):
    """A rule without the values of its coefficients."""

    function: Callable[..., Update]
    coefficients: tuple[str, ...]
    flags: tuple[tuple[str, bool], ...]

    @classmethod
    def of(cls, rule: Rule) -> "Form":
        return cls(rule.function, tuple(rule.coefficients), tuple(rule.flags.items()))


@dataclass(frozen=True)
class Program:
    """Everything that is fixed in one kernel. A backend loads `tensors`, and stores the result."""

    form: Form
    layout: Layout
    weight_dtype: torch.dtype
    inputs: tuple[tuple[str, Spec], ...]
    """The tensors that are only read: the gradient, any factor for it, and a stage's results."""
    preview: bool = False
    """Whether only the weight is written."""

    @cached_property
    def tensors(self) -> dict[str, Spec]:
        return {WEIGHT: Spec(self.weight_dtype), **dict(self.inputs), **self.layout.tensors}

    @cached_property
    def blocked(self) -> bool:
        """Whether a moment or the gradient has blocks, so that all tensors must be row-major."""
        return any(spec.extent is Extent.BLOCK for spec in self.tensors.values())

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.contiguous_format if self.blocked else torch.preserve_format

    @cached_property
    def written(self) -> tuple[str, ...]:
        return (WEIGHT,) if self.preview else (WEIGHT, *self.layout.tensors)

    @cached_property
    def rescaled(self) -> tuple[Scaled16, ...]:
        """The written moments that have a peak and a shift."""
        return () if self.preview else self.layout.rescaled

    @cached_property
    def unit_scales(self) -> list[str]:
        """The other written moments' scales, which a backend sets to 1 at the end."""
        others = (fmt for fmt in self.layout.formats if fmt not in self.rescaled)
        return [fmt.scale_key for fmt in others if fmt.scale_key in self.written]

    @cached_property
    def has_scales(self) -> bool:
        return bool(self.rescaled or self.unit_scales)

    @cached_property
    def peak_count(self) -> int:
        """The length of a job's row of peaks: one for each rescaled moment, and at least three."""
        return max(3, len(self.rescaled))

    def keys(self, extent: Extent) -> list[str]:
        return [key for key, spec in self.tensors.items() if spec.extent is extent]

    def advance(self, tensors: Tensors, coefficients: Sequence[Tensor]) -> Update:
        """Decode and apply the rule: the new master weight and each moment's value, unrounded."""
        dtype = compute_dtype(self.weight_dtype)
        others = (key for key, _ in self.inputs if key not in gradient.SPECS)
        k: dict[str, Any] = {key: tensors[key].to(dtype) for key in others}
        grad = (gradient.decode(tensors) if GRAD_UNIT in self.tensors else tensors[GRAD]).to(dtype)
        grad = grad * k[GRAD_FACTOR] if GRAD_FACTOR in k else grad
        k |= dict(zip(self.form.coefficients, coefficients, strict=True)) | dict(self.form.flags)
        k.setdefault("spacings", self.layout.spacings(tensors))
        moments = self.layout.decode(tensors, dtype)
        master = weights.widen(tensors[WEIGHT], tensors.get(LOW))
        master, new = self.form.function(master, grad, moments, SimpleNamespace(**k))
        stored = () if self.preview else self.layout.formats
        return master, {fmt.buffer.name: fmt.to_value(new[fmt.buffer.name]) for fmt in stored}

    def encode(self, update: Update, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        """Round what `advance` returned: new contents for all that is written but `unit_scales`."""
        master, values = update
        phase = ops.phase(dither.WEIGHT_STREAM)
        weight, low = weights.narrow(master, phase, self.weight_dtype, self.layout.low)
        results = {WEIGHT: weight} if low is None else {WEIGHT: weight, LOW: low}
        return results if self.preview else results | self.layout.encode(values, tensors, ops)


class Job(NamedTuple):
    """One parameter, or this rank's part of it. All tensors are on one device."""

    tensors: Mapping[str, Tensor]
    step: int
    coefficients: tuple[float, ...]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. Only on CUDA is it safe not to wait for the copy to end."""
    if device.type == "cuda":
        return tensor.to(device, non_blocking=True)
    return xla.as_data(tensor, device)


def send(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return to_device(torch.tensor(numbers, dtype=dtype, device="cpu"), device)


Send = Callable[[tuple[float, ...], torch.dtype, torch.device], Tensor]
"""`send`, or a version that remembers what it has sent during one step."""


class Launch(Protocol):
    """Jobs that are ready to run. Only the work that the methods return changes any state."""

    peaks: Tensor
    """fp32 [job, `Program.peak_count`], for the ranks to agree on between the two parts."""

    def start(self) -> Work:
        """The first part of the step, which finds the peaks."""

    def finish(self) -> Work:
        """The second part, after which every buffer matches its scale."""
