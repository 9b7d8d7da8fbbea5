"""Stepping any of an optimizer's parameters."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.gpu.capture import refuse_capture
from ..backends.runner import Runner
from ..state.store import Store
from . import clipping
from .plan import Plan
from .request import Request, Selection


class Stepping(NamedTuple):
    """What observers are shown, before some parameters step."""

    selection: Selection
    grad_factor: Tensor | None
    clip: clipping.Clip | None = None
    """Where the factor came from."""


def _rounds(selection: Selection) -> Iterator[Selection]:
    """A parameter that is listed twice steps twice, as in torch."""
    yield [(group, list({id(p): p for p in params}.values())) for group, params in selection]
    for group, params in selection:
        if len(set(map(id, params))) < len(params):
            for param in (Counter(params) - Counter(set(params))).elements():
                yield [(group, [param])]


class Stepper:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._plans: dict[int, Plan] = {}
        """The last plan of each selection, under the `id` of its first parameter."""
        self.max_grad_norm: float | None = None
        self.grad_norm: Tensor | None = None

    def step_all(self, store: Store) -> None:
        """Step every parameter that has a gradient, clipped to `max_grad_norm`."""
        selection = [(group, group["params"]) for group in store.groups]
        self.grad_norm = self.step_clipped(store, selection, self.max_grad_norm)

    def step_clipped(
        self, store: Store, selection: Selection, limit: float | None
    ) -> Tensor | None:
        """`step`, with the gradients clipped to a joint norm. Returns the norm that they had."""
        if limit is None:
            self.step(store, selection)
            return None
        clip = clipping.clip((param for _, params in selection for param in params), limit)
        self.step(store, selection, clip.factor, clip)
        return clip.norm

    def step(
        self,
        store: Store,
        selection: Selection,
        grad_factor: Tensor | None = None,
        clip: clipping.Clip | None = None,
    ) -> None:
        """Step those of some parameters that have gradients, times a 0-dim `grad_factor`."""
        refuse_capture()
        with torch.set_grad_enabled(False):
            for observer in store.ledger.observers:
                observer(Stepping(selection, grad_factor, clip))
            with store.ledger.lock:
                self._step(store, selection, grad_factor)

    def _step(self, store: Store, selection: Selection, grad_factor: Tensor | None) -> None:
        request = Request(store, selection, grad_factor)
        if not request.listed:
            return
        key = id(request.listed[0])
        if (plan := self._plans.get(key)) and plan.matches(request):
            return store.ledger.run(plan.transaction(request))
        if len(self._plans) > 2 * sum(len(group["params"]) for group in store.groups):
            self._plans.clear()  # Most are of parameters that have been replaced.
        if store.ledger.closing:
            store.ledger.naming.remember(store.groups)
        for each in _rounds(selection):
            request = Request(store, each, grad_factor)
            plan = self._plans[key] = Plan(request, self.runner)
            store.ledger.run(plan.transaction(request))
