"""Stages that need more of a tensor than one element at a time.

A stage is a generator over one parameter, or this rank's part of it, and changes nothing. It yields
what it cannot do alone, and is sent the answer. The engine does those things for many at once.
"""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from .base import Rule


class Whole(Protocol):
    """A parameter, as a stage sees it."""

    group: Mapping[str, Any]
    step: int
    shape: tuple[int, ...]
    """That of the whole parameter."""
    factors: dict[str, Tensor]
    """All of the moment in each `FACTOR` buffer, by name."""

    @property
    def box(self) -> list[slice]:
        """Where this rank's part lies in it."""

    def grad(self) -> Tensor:
        """The gradient, times any factor."""

    def weight(self) -> Tensor:
        """The master weight."""

    def scratch(self) -> Tensor:
        """An empty tensor like the master weight."""

    def squares(self, tensor: Tensor) -> Tensor:
        """The sum of the squares of a tensor like the master weight."""

    def numbers(self, *numbers: float) -> Sequence[Tensor]:
        """0-dim tensors on the parameter's device."""

    def part(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        """This rank's part of a tensor that has only these of the parameter's dimensions."""


class Call(NamedTuple):
    """Asks for `function(*tensors, *settings)` of small tensors, to save a GPU launches.

    The function is element-wise, and each result has the shape that the tensors broadcast to. It
    may be given stacks of several parameters' tensors, so those of one call should share a dtype.
    """

    function: Callable[..., Sequence[Tensor]]
    tensors: Sequence[Tensor]
    settings: tuple[Hashable, ...] = ()


class Preview(NamedTuple):
    """Asks what a rule returns in the place of the weight, which the rule must not read."""

    rule: "Rule"
    inputs: Mapping[str, Tensor] = {}
    """Further tensors for its `k`."""


class Totals(NamedTuple):
    """Asks for sums over the shards. Each part comes with the dimensions that it still has."""

    parts: Sequence[tuple[Tensor, Sequence[int]]]


class OnWhole(NamedTuple):
    """Asks for this rank's part of `function(stack, *settings)`. The stack has whole tensors of
    one shape, and the function may overwrite it.
    """

    part: Tensor
    function: Callable[..., Tensor]
    settings: tuple[Hashable, ...]


Stage = Generator[Call | Preview | Totals | OnWhole, Any, Mapping[str, Tensor]]
