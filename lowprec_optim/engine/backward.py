"""Stepping each parameter during backward, as soon as its gradient is complete.

Until `optimizer.step()` ends the step, a `SpentGrad` stands in the gradient's place. So code that
counts on the gradient, as for clipping or to skip a batch, raises instead of doing nothing.
"""

import gc
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..gradients.hooks import GradientHooks
from ..gradients.spent import INSTEAD, SpentGrad, spend
from ..state.store import Store
from ..tensors import memory, shards
from ..torch_private import version_of
from . import backward_conflicts, clipping
from .stepped_weights import SteppedWeights
from .stepper import Stepper

_handles: "weakref.WeakSet[BackwardHandle]" = weakref.WeakSet()


def _settings(store: Store) -> list[dict[str, Any]]:
    """The groups' settings, in a form that can be compared without waiting for a device."""

    def frozen(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(frozen, value))
        if isinstance(value, Tensor):
            return value.tolist() if value.is_cpu else (id(value), version_of(value))
        return value

    keys = store.optimizer.defaults
    return [{key: frozen(group.get(key)) for key in keys} for group in store.groups]


class BackwardHandle:
    """What `optimizer.step_in_backward()` returns."""

    def __init__(self, stepper: Stepper, max_tensor_norm: object) -> None:
        # Without a cycle here, an optimizer that is dropped lets go of the weights at once.
        self._stepper: Stepper = weakref.proxy(stepper)
        self._store = stepper.store
        self._limit = clipping.parse_limit("max_tensor_norm", max_tensor_norm)
        self._check_unclaimed()
        backward_conflicts.refuse_replicas(self._store.params())
        self.measures_norm = self._limit is not None
        """Whether each step leaves the gradients' joint norm in `optimizer.grad_norm`."""
        self.kept: set[Tensor] = set()
        """The parameters whose gradients are kept: they accumulate, or the weights share memory."""
        self._pauses = 0
        self._expected_parts: Counter[Tensor] | None = None
        """In how many parts each gradient arrives. None until that is known.

        Reentrant checkpoints deliver a shared weight's gradient in parts. If the program has
        any, the first step only counts the parts, and `optimizer.step()` does the work.
        """
        self._stepped: dict[Tensor, SpentGrad] = {}
        self._ever_stepped: set[Tensor] = set()
        """The parameters that ordinary steps would have left with a gradient by now."""
        self._zeroed: set[Tensor] = set()
        """The parameters whose gradients `zero_grad` would have left as zeros."""
        self._hooks = GradientHooks(self._store, self._on_gradient)
        self.begin_step()
        self.refresh()
        stepper.backward, stepper.grad_norm = self, None
        _handles.add(self)

    def _check_unclaimed(self) -> None:
        def claimed() -> bool:
            own = set(map(id, self._store.params()))
            others = (handle._hooks for handle in _handles if handle._hooks.active)
            return any(not own.isdisjoint(hooks.params) for hooks in others)

        if claimed():
            gc.collect()  # The other optimizer may be garbage.
        if claimed():
            raise RuntimeError(
                "These parameters already step in backward. Call remove() on that handle first."
            )

    def remove(self) -> None:
        """Go back to ordinary steps."""
        if self._hooks.active:
            self._hooks.remove()
            self.begin_step()
            self._stepper.backward = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, backward only accumulates gradients. The next one outside steps by their sum."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def refresh(self) -> None:
        """Follow the groups as they now are."""
        self._times_listed = Counter(self._store.params())
        self._overlapping = memory.overlapping(list(self._times_listed))
        """Backward may still read such a weight through the other, so it must wait."""
        self.kept = (self.kept | self._overlapping) & self._times_listed.keys()
        self._hooks.refresh()

    def begin_step(self) -> None:
        """Forget the step so far, whether it has ended or was cut short."""
        for param in self._stepped:
            if isinstance(shards.local(param.grad), SpentGrad):
                param.grad = None
        self._stepped, self._arrived_parts = {}, Counter[Tensor]()
        self._weights = SteppedWeights()
        self._norms = clipping.Norms()
        self._first_settings: list[dict[str, Any]] | None = None
        """The settings at the step's first update."""

    def note_zero_grad(self, set_to_none: bool) -> None:
        """As in ordinary steps, a gradient of zeros makes a parameter step, and None does not."""
        if set_to_none:
            self._ever_stepped = set()
        self._zeroed = set(self._ever_stepped)

    def _on_gradient(self, param: Tensor) -> None:
        with self._store.lock:  # Each device's backward has its own thread.
            self._check_not_dropped(param)
            if self._pauses or param in self._overlapping:
                self.kept.add(param)
                return
            if self._expected_parts is None and not self._arrived_parts:
                backward_conflicts.refuse_replicas(self._store.params())
                if not backward_conflicts.has_reentrant_checkpoints():
                    self._expected_parts = Counter()
            self._arrived_parts[param] += 1
            expected = self._expected_parts
            if expected is not None and self._arrived_parts[param] >= expected[param]:
                self._first_settings = self._first_settings or _settings(self._store)
                self._update(param)
                self._weights.add(param)

    def _update(self, param: Tensor) -> None:
        if self._stepper.packer:
            self._stepper.packer.pack(param)  # Its own hook may come after ours.
        clip = None if self._limit is None else clipping.clip([param], self._limit)
        if self.measures_norm:
            self._norms.add([param])
        selection = [(self._store.group_of(param), [param] * max(1, self._times_listed[param]))]
        self._stepper.step(selection, clip)
        self._stepped[param] = spend(param, self._store.name(param))

    def end_step(self) -> None:
        """The work of `optimizer.step()`: check what backward did, and step what it did not."""
        try:
            for param in self._stepped:
                self._check_not_dropped(param)
            if (changed := self._weights.first_changed()) is not None:
                self._refuse(changed, "it was then changed before optimizer.step()")
            for param, group in self._store.with_state():
                if getattr(self._store.state[param], "pending", False):
                    self._store.settle(param, group)
            if self._expected_parts is None and self._arrived_parts:
                self._expected_parts = self._arrived_parts
            self._times_listed = Counter(self._store.params())
            for param in self._times_listed:
                if param.grad is None and param in self._zeroed:
                    param.grad = torch.zeros_like(param)
                if param.grad is not None and param not in self._stepped:
                    self._update(param)
            self._check_settings()
            self._stepper.step([], is_full_step=True)  # This advances the groups' own counters.
            if self.measures_norm:
                self._stepper.grad_norm = self._norms.clip(math.inf).norm
        finally:
            self._ever_stepped.update(self._stepped)
            self.begin_step()

    def _check_not_dropped(self, param: Tensor) -> None:
        spent = self._stepped.get(param)
        if spent is not None and (shards.local(param.grad) is not spent or spent.is_zeroed):
            self._refuse(param, "its gradient was then dropped or replaced before optimizer.step()")

    def _refuse(self, param: Tensor, what: str) -> NoReturn:
        raise RuntimeError(
            f"{self._store.name(param)!r} has stepped in backward, and {what}. That came too late: "
            f"load the model and the optimizer to undo the step. {INSTEAD}"
        )

    def _check_settings(self) -> None:
        for used, now in zip(self._first_settings or (), _settings(self._store), strict=False):
            if changed := [key for key in used if used[key] != now[key]]:
                raise RuntimeError(
                    f"{changed} changed between backward and optimizer.step(), after "
                    "step_in_backward had used the old value. Set it before backward."
                )
