"""Finding the faults of a user's update when its optimizer is made, not at some later step."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace

import torch

from ..backends import checking
from ..backends.program import Form
from ..rules.base import Buffer, Group, Progress, Rule

_STEPS = (1, 2, 3, 10, 100, 1_000, 10_000, 100_000)
_SMALL = 2.0**-8
"""The size of the smaller gradient that `check_ratios` tries. The larger one is 1."""


def rules_ahead(rule: Callable[[Group, Progress], Rule], group: Group) -> list[Rule]:
    """A group's rules at a sample of steps, early and late."""
    rules = []
    for step in _STEPS:
        with suppress(Exception):  # A schedule need not reach that far.
            rules.append(rule(dict(group), Progress(step, step == 1)))
    return rules


def check_operations(rules: Sequence[Rule], buffers: Sequence[Buffer]) -> None:
    """Raise `Untraceable` unless every backend can run the rules, whatever their flags become."""
    names = tuple(buffer.name for buffer in buffers)
    for form in dict.fromkeys(map(Form.of, rules)):
        checking.check(form, names)
    checking.check_other_flags(Form.of(rules[0]), names)


def check_ratios(rules: Sequence[Rule], buffers: Sequence[Buffer], optimizer: str) -> None:
    """Refuse a mean that is declared as divided by a root, but is normalized already.

    Blocks store such a mean as its ratio to the root. That ratio has to be the same for small and
    large gradients, or the elements with the smallest take all of a block's grid.
    """
    grad = torch.tensor([_SMALL, 1.0], dtype=torch.float64, device="cpu")
    zeros = torch.zeros_like(grad)
    moments = {buffer.name: zeros for buffer in buffers}
    for function, coefficients, flags in rules:
        k = {name: zeros.new_tensor(number) for name, number in coefficients.items()}
        moments = dict(function(zeros, grad, moments, SimpleNamespace(**k, **flags))[1])
    for buffer in buffers:
        if over := buffer.divided_by:
            of_small, of_large = moments[buffer.name].abs() / moments[over.name].sqrt()
            if of_small > 8 * of_large:
                raise ValueError(
                    f'{optimizer} declares {buffer.name!r} as "mean / {over.name}", but it does '
                    f"not grow with the gradient as the root of {over.name!r} does. If it is "
                    'normalized already, declare it as "mean". int8 and int4 cannot store it as '
                    "that ratio."
                )
