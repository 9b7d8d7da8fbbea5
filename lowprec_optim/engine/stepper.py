"""Stepping any of an optimizer's parameters, with clipping and observers."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.runner import Runner
from ..gradients.packer import Packer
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
        self.packer: Packer | None = None
        self.plan: Any = None
        """The plan of the last step of several parameters."""
        self._listed: list[int] = []
        """The `id` of each parameter in the last full step that listed none twice."""

    def refresh_hooks(self) -> None:
        """Call this between steps, whenever the parameters or their counts may have changed."""
        if self.packer:
            self.packer.refresh()
        if self.backward:
            self.backward.refresh()

    def step_all(self) -> None:
        """Step every parameter that has a gradient, clipped to `max_grad_norm`."""
        selection = [(group, group["params"]) for group in self.store.groups]
        limit = self.max_grad_norm
        clip = None if limit is None else clipping.clip(self.store.params(), limit)
        self.step(selection, clip, is_full_step=True)
        self.grad_norm = clip.norm if clip else None

    def step(
        self, selection: Selection, clip: clipping.Clip | None = None, is_full_step: bool = False
    ) -> None:
        """Step those of some parameters that have gradients."""
        checks.refuse_graph_capture()
        listed = [param for _, params in selection for param in params]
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
