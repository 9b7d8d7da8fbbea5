"""Stepping any of an optimizer's parameters, with clipping and observers."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.runner import Runner
from ..state.store import Store, store_of
from . import checks, clipping
from .step import Selection, Step


class Observation(NamedTuple):
    """What observers are shown, just before some parameters step."""

    selection: Selection
    grad_factor: Tensor | None
    clip: clipping.Clip | None = None
    """The norms that the factor came from."""


def _without_repeats(selection: Selection) -> Iterator[Selection]:
    """As in torch, a parameter that is listed twice steps twice. The second time it is alone."""
    yield [(group, list({id(p): p for p in params}.values())) for group, params in selection]
    for group, params in selection:
        for param in (Counter(params) - Counter(set(params))).elements():
            yield [(group, [param])]


class Stepper:
    """Each optimizer of ours has one."""

    def __init__(self, store: Store, runner: Runner) -> None:
        self.store, self.runner = store, runner
        self.max_grad_norm: float | None = None
        self.grad_norm: Tensor | None = None
        self.observers: list[Callable[[Observation], None]] = []
        self.backward: Any = None
        """The `BackwardHandle`, while the optimizer steps in backward."""
        self.plan: Any = None
        """The plan of the last step of several parameters."""
        self._listed: list[int] = []
        """The `id` of each parameter in the last full step that listed none twice."""

    def step_all(self) -> None:
        """Step every parameter that has a gradient, clipped to `max_grad_norm`."""
        selection = [(group, group["params"]) for group in self.store.groups]
        self.grad_norm = self.step(selection, self.max_grad_norm, is_full_step=True)

    def step(
        self, selection: Selection, limit: float | None = None, is_full_step: bool = False
    ) -> Tensor | None:
        """Step those of some parameters that have gradients. Given a limit, clip the gradients to
        that joint norm, and return the norm that they had.
        """
        checks.refuse_graph_capture()
        listed = [param for _, params in selection for param in params]
        clip = None if limit is None else clipping.clip(listed, limit)
        factor = clip.factor if clip else None
        with torch.set_grad_enabled(False):
            for observer in self.observers:
                observer(Observation(selection, factor, clip))
            with self.store.lock:
                repeats = self._has_repeats(list(map(id, listed)), is_full_step)
                for each in _without_repeats(selection) if repeats else [selection]:
                    step = Step(self.store, self.runner, each, factor)
                    holder = step.rows[0] if len(step.rows) == 1 else self
                    self.store.run(step.transaction(holder, is_full_step))
                    is_full_step = False
        return clip.norm if clip else None

    def _has_repeats(self, listed: list[int], is_full_step: bool) -> bool:
        if listed == self._listed:
            return False
        repeats = len(set(listed)) < len(listed)
        if is_full_step and listed:
            self.store.names.remember(self.store.groups)  # The groups have been edited.
            self._listed = [] if repeats else listed
        return repeats


def stepper_of(optimizer: object) -> Stepper:
    stepper: Stepper = vars(store_of(optimizer).optimizer)["_stepper"]
    return stepper
