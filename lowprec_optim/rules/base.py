"""What an algorithm tells the rest of the library about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

_LARGEST = 3e38

Group = Mapping[str, Any]
Tensors = Sequence[Tensor]
Update = tuple[Tensor, Tensors]


class Rule(NamedTuple):
    """An element-wise update: `function(weight, grad, moments, coefficients, *flags)`.

    The function returns the new weight and the new moments. It runs on torch tensors and is
    traced into the fused kernels, so it may use only arithmetic, comparisons, `abs`, `clamp`,
    `sqrt`, `maximum` and `torch.where`, and may branch only on its flags. Each combination of
    flags is one compiled kernel. Coefficients are worked out in fp64 and may change every step.
    """

    function: Callable[..., Update]
    coefficients: tuple[float, ...]
    flags: tuple[bool, ...] = ()


class Progress(NamedTuple):
    """Where a parameter stands when its rule is chosen."""

    step: int
    """The number of this step, from 1."""
    fresh: bool
    """Whether the moments were created for this step."""
    resolution: float
    """The relative spacing of stored moments; 0 where they are kept as computed."""


@dataclass(frozen=True)
class Algorithm:
    """The state of an algorithm, known without an optimizer or a model at hand."""

    name: str
    markers: frozenset[str]
    """Param group keys that together tell this algorithm from every other."""
    moments: Callable[[Group, int], tuple[str, ...]]
    """The moments of a parameter of some rank, in the order that the rule takes them."""
    stock_keys: Mapping[str, str]
    """The state key of each moment in the class that ours replaces."""
    stock_step: type | None
    """How that class keeps its step count, if it does: `Tensor` or `int`."""
    scalars: Mapping[str, str] = field(default_factory=dict)
    """Further 0-dim fp32 state: our private key, and the key in that class."""
    foreign_markers: frozenset[str] = frozenset()
    """Param group keys that rule this algorithm out."""


def descended(w: Tensor, change: Tensor, decay: Tensor) -> Tensor:
    """The weight after a change and decoupled decay. An infinite one, such as a mask, stays so.

    `w * (1 - decay)` would round a decay of 1e-7 by a fifth.
    """
    return w - (change + decay * w.clamp(-_LARGEST, _LARGEST))


def direction(group: Group) -> float:
    """The factor that turns a gradient into the one to descend."""
    return -1.0 if group["maximize"] else 1.0
