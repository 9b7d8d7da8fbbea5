"""What an algorithm tells the rest of the library about itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hints import usually
from .stages import Stage, Whole

Group = Mapping[str, Any]
Moments = Mapping[str, Tensor]
Update = tuple[Tensor, Moments]


class Role(Enum):
    """What a buffer holds, as far as that decides how it may be stored."""

    MEAN = auto()
    """An average with a sign."""
    DIVISOR = auto()
    """A mean of squares. The update divides by its root, so it must never round to zero."""
    FACTOR = auto()
    """A mean of squares over rows or columns. It is small, and is kept as it was computed."""
    COPY = auto()
    """A copy of the weight. It is kept as precisely as the weight is."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A moment that an algorithm keeps."""

    name: str
    stock_key: str
    """Its key in the state of the stock class."""
    role: Role = Role.MEAN
    used: Callable[[Group, int], object] = lambda group, ndim: True
    """Whether a parameter has this moment, given its group and its number of dimensions."""
    shape: Callable[[Sequence[int]], tuple[int, ...]] = tuple
    """The moment's shape, given the parameter's."""
    divided_by: "Buffer | None" = None
    """The mean of squares by whose root the update divides this moment, if there is one."""
    maximum_of: "Buffer | None" = None
    """The mean of squares of which this moment is the largest value so far, if it is that."""
    needs_16_bits: str | None = None
    """Why 8 bits are too few for this moment, if they are."""
    centered_on: str | None = None
    """The name of a mean. Beside that mean, this mean of squares is stored as the variance."""
    start: Callable[[Tensor, Group], Tensor | None] | None = None
    """The moment's first value, given the parameter, if that value is not zero."""
    stock_stride: Callable[[Group], int] | None = None
    """If set, the stock class stores the moment flat, and only every n-th element of it. This
    gives n, which is Prodigy's `slice_p`."""

    @property
    def key(self) -> str:
        """Its key in our state. Code that reads the stock key must never find stored values."""
        return self.name + "_stored" * (self.name == self.stock_key)

    @property
    def squared(self) -> bool:
        return self.role in (Role.DIVISOR, Role.FACTOR)


def weight_copy(name: str) -> Buffer:
    why = "a copy of the weight"
    return Buffer(name, name, Role.COPY, needs_16_bits=why, start=lambda param, _: param)


class Rule(NamedTuple):
    """An element-wise stage: `function(weight, grad, moments, k)` gives the new weight and moments.

    `k` has the coefficients and flags as attributes. The function runs on torch tensors and is
    traced into the fused kernels, so it may use only the operations of a `Symbol`, and may branch
    only on its flags and on which moments it has. Each combination of these is one kernel.
    Coefficients may change at every step. `k.spacings` has, by name, the relative spacing of the
    roots of each mean of squares that is stored in blocks.
    """

    function: Callable[[Tensor, Tensor, Moments, Any], Update]
    coefficients: Mapping[str, float]
    flags: Mapping[str, bool] = {}


class Progress(NamedTuple):
    """Where a parameter stands when its rule is chosen."""

    step: int
    """The number of this step, from 1."""
    fresh: bool
    """Whether the moments were created for this step."""
    upcoming: Group | None = None
    """What `Algorithm.advance` gave for its group, if that is known yet."""
    resolutions: Mapping[str, float] = {}
    """The relative spacing of each stored moment; 0 or absent where it is kept as computed."""


def rule_of(
    update: Callable[[Tensor, Tensor, Moments, Any], Update],
    coefficients: Callable[[Group, int], Mapping[str, Any]],
) -> Callable[[Group, Progress], Rule]:
    """An algorithm's `rule`, from a function of the group and the step. Its bools are the flags."""

    def rule(group: Group, progress: Progress) -> Rule:
        numbers, flags = {}, {}
        for key, value in coefficients(group, progress.step).items():
            if isinstance(value, bool):
                flags[key] = value
                continue
            try:
                numbers[key] = float(value)
            except (TypeError, ValueError):
                raise TypeError(
                    f"The coefficient {key!r} is {value!r:.80}, not a number."
                ) from None
        return Rule(update, numbers or {"_": 0.0}, flags)

    return rule


@dataclass(frozen=True, eq=False)
class Algorithm:
    """An algorithm's state and step, known without an optimizer or a model at hand."""

    name: str
    buffers: tuple[Buffer, ...]
    rule: Callable[[Group, Progress], Rule]
    """The last stage of a step, and the only one that changes the weight."""
    markers: frozenset[str]
    """Param group keys that together tell this algorithm from our others."""
    whole: Callable[[Whole], Stage] | None = None
    """A stage before it that needs the whole tensor. Results named after a `FACTOR` buffer or one
    of `scalars` become state. The others, 0-dim or of the weight's shape, join the rule's `k`."""
    stock_step: type | None = None
    """How the stock class keeps its step count, if it does: `Tensor` or `int`."""
    restarts_silently: bool = False
    """Whether the stock class starts a moment anew if the state lacks the moment's key."""
    scalars: Mapping[str, str] = field(default_factory=dict)
    """Further 0-dim state: our private key, and the key in the stock class."""
    implied: Group = field(default_factory=dict)
    """Settings that the checkpoints of other libraries and older versions may lack."""
    global_sums: Callable[[Whole], Stage] | None = None
    """A stage over all parameters before any steps. Its 0-dim results are summed by name. What it
    previews lasts only until it yields again."""
    advance: Callable[[Sequence[Group], Mapping[str, float]], list[Group]] | None = None
    """The settings that change in each group with a step, given the groups and those sums."""
    skips_idle_rows: Callable[[Group], bool] | None = None
    """Set if the algorithm takes sparse gradients. It tells whether, with a group's settings, the
    rows that have no gradient stay as they are."""
    takes_complex: bool = False
    """Whether it steps complex parameters, as torch's class does: each part on its own."""
    declaration: str | None = None
    """For a user's algorithm, its name and buffers as text. `declared` gives the form."""

    @property
    def identity(self) -> str:
        """The text that tells this algorithm from every other in a checkpoint."""
        return self.declaration or self.name

    def buffers_of(self, group: Group, ndim: int) -> tuple[Buffer, ...]:
        return tuple([buffer for buffer in self.buffers if buffer.used(group, ndim)])


def descended(w: Tensor, change: Tensor, decay: Tensor) -> Tensor:
    """The weight after a change and decoupled decay. An infinite one, such as a mask, stays so.

    `w * (1 - decay)` would round a decay of 1e-7 by a fifth.
    """
    return w - (change + decay * torch.where(usually(w.abs() < math.inf), w, 0.0))


def direction(group: Group) -> float:
    """The factor that turns a gradient into the one to descend."""
    return -1.0 if group["maximize"] else 1.0


def betas_of(group: Group) -> tuple[float, float] | None:
    """The decays of a mean and of its divisor, if the group has them under their usual name."""
    match group.get("betas"):
        case (Real() | Tensor() as beta1, Real() | Tensor() as beta2, *_):
            return float(beta1), float(beta2)
    return None


def largest_ratio(group: Group) -> float:
    """The most that gradients can make of `mean / sqrt(mean of squares)`, with a group's betas.

    The bound is the Cauchy-Schwarz inequality, for two weighted sums of the same gradients.
    """
    beta1, beta2 = betas_of(group) or (1.0, 1.0)
    if not beta1**2 < beta2 < 1:
        return math.inf
    return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
