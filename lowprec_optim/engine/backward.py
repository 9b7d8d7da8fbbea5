"""Stepping each parameter during backward, as soon as its gradient is complete.

A gradient is complete when autograd has accumulated it, with two exceptions. Reentrant
checkpointing accumulates a shared weight's gradient in several parts, and some tools change
gradients after backward. If there is a sign of either, the first step is a rehearsal: the hooks
only count the parts and note each gradient, and `optimizer.step()` does the work.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..state.store import Store
from ..tensors import memory, shards
from ..torch_private import disable_dynamo, version_of
from . import backward_conflicts, clipping
from .norms import local_norms
from .stepper import Stepper

_handles: "weakref.WeakSet[BackwardHandle]" = weakref.WeakSet()

_AGAIN = (
    "received another gradient before optimizer.step(), and step_in_backward would step it twice. "
    "To accumulate gradients, run every backward but the last inside `with handle.paused():`. "
    "If this is one backward through reentrant checkpoints, use use_reentrant=False."
)


class _GradientSummary(NamedTuple):
    """Enough of a gradient to tell later whether someone has changed it."""

    version: int
    norm: Tensor
    """A collective changes a tensor but not its version, so the norm is compared too."""

    @classmethod
    def of(cls, grad: Tensor) -> "_GradientSummary":
        return cls(version_of(grad), local_norms([shards.local(grad).detach()])[0])

    def describes(self, grad: Tensor | None) -> bool:
        if grad is None or version_of(grad) != self.version:
            return False
        return torch.allclose(self.of(grad).norm, self.norm, rtol=0, atol=0, equal_nan=True)


class _Rehearsal(NamedTuple):
    modifiers: list[str]
    """What may change the gradients, as sentences for an error."""
    reentrant: bool
    summaries: dict[Tensor, _GradientSummary]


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


def _detach(stepper: Stepper, hooks: dict[Tensor, RemovableHandle]) -> None:
    stepper.backward = None
    while hooks:
        hooks.popitem()[1].remove()


class BackwardHandle:
    """What `optimizer.step_in_backward()` returns."""

    def __init__(self, stepper: Stepper, max_tensor_norm: object) -> None:
        self._stepper, self._store = stepper, stepper.store
        self._limit = clipping.parse_limit("max_tensor_norm", max_tensor_norm)
        self._check_unclaimed()
        backward_conflicts.refuse_replicas(self._store.params())
        stepper.grad_norm = None
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._listed: Counter[Tensor] = Counter()
        self._pauses = 0
        self.kept: set[Tensor] = set()
        """The parameters whose gradients are kept: they accumulate, or the weights share memory."""
        self._parts: Counter[Tensor] | None = None
        """In how many parts each gradient arrives, where that is several. None until known."""
        self._rehearsal: _Rehearsal | None = None
        self._begin_step()
        # An optimizer that has been dropped must not go on stepping.
        self._finalizer = weakref.finalize(self._store.optimizer, _detach, stepper, self._hooks)
        stepper.backward = self
        _handles.add(self)

    def _check_unclaimed(self) -> None:
        def claimed() -> bool:
            others = (handle._listed.keys() for handle in _handles if handle._finalizer.alive)
            return any(not params.isdisjoint(self._store.params()) for params in others)

        if claimed():
            gc.collect()  # The other optimizer may be garbage.
        if claimed():
            raise RuntimeError(
                "These parameters already step in backward. Call remove() on that handle first."
            )

    def remove(self) -> None:
        """Go back to ordinary steps."""
        self._finalizer()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, backward only accumulates gradients. The next one outside steps by their sum."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _begin_step(self) -> None:
        """Forget the last step, and hook the parameters that were added or unfrozen since."""
        self._arrived: Counter[Tensor] = Counter()
        self._stepped: set[Tensor] = set()
        self._used: list[dict[str, Any]] | None = None
        """The settings at the step's first update."""
        self._listed = Counter(self._store.params())
        wanted = {param for param in self._listed if param.requires_grad and param.is_leaf}
        overlapping = memory.overlapping(list(self._listed))  # Backward may still read the other.
        self.kept, wanted = (self.kept | overlapping) & wanted, wanted - overlapping
        for param in self._hooks.keys() - wanted:
            self._hooks.pop(param).remove()
        for param in wanted - self._hooks.keys():
            self._hooks[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    @disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        if self._store.optimizer is None or param.grad is None:
            return
        with self._store.lock:  # Each device's backward has its own thread.
            try:
                self._store.group_of(param)
            except ValueError:
                return  # It has been taken out of the optimizer.
            if param in self._stepped:
                param.grad = None  # So that optimizer.step() can still end this step.
                raise RuntimeError(f"{self._store.name(param)!r} {_AGAIN}")
            if self._pauses:
                self.kept.add(param)
                return
            if self._parts is None and self._rehearsal is None:
                self._decide_on_rehearsal()
            self._arrived[param] += 1
            if self._rehearsal:
                self._rehearse(param, self._rehearsal)
            elif self._parts is not None and self._arrived[param] >= self._parts[param]:
                self._used = self._used or _settings(self._store)
                self._update(param)

    def _decide_on_rehearsal(self) -> None:
        backward_conflicts.refuse_replicas(self._store.params())
        modifiers = backward_conflicts.find_gradient_modifiers(list(self._hooks))
        reentrant = backward_conflicts.has_reentrant_checkpoints()
        if modifiers or reentrant:
            self._rehearsal = _Rehearsal(modifiers, reentrant, {})
        else:
            self._parts = Counter()

    def _rehearse(self, param: Tensor, rehearsal: _Rehearsal) -> None:
        if self._arrived[param] > 1 and not rehearsal.reentrant:
            # GradScaler gets here by skipping optimizer.step().
            raise RuntimeError(
                " ".join([f"{self._store.name(param)!r} {_AGAIN}", *rehearsal.modifiers])
            )
        if param.grad is not None and param.grad.layout == torch.strided:
            rehearsal.summaries[param] = _GradientSummary.of(param.grad)

    def _update(self, param: Tensor) -> None:
        selection = [(self._store.group_of(param), [param] * max(1, self._listed[param]))]
        self._stepper.step(selection, self._limit)
        self._stepped.add(param)
        param.grad = None

    def end_step(self) -> None:
        """The work of `optimizer.step()`: step what backward did not, and check what it did."""
        try:
            for param, group in self._store.with_state():
                if getattr(self._store.state[param], "pending", False):
                    self._store.settle(param, group)
            if rehearsal := self._rehearsal:
                self._end_rehearsal(rehearsal)
            self._check_gradients()
            self._listed = Counter(self._store.params())
            for param in self._listed:
                if param.grad is not None:
                    self._update(param)
            self._check_settings()
            self._stepper.step([], is_full_step=True)  # This advances the groups' own counters.
        finally:
            self._begin_step()

    def _end_rehearsal(self, rehearsal: _Rehearsal) -> None:
        self._rehearsal = None
        for param, summary in rehearsal.summaries.items():
            if not summary.describes(param.grad):
                problem = (
                    f"The gradient of {self._store.name(param)!r} was changed between backward and "
                    "optimizer.step(), which step_in_backward cannot follow. Nothing has stepped."
                )
                raise RuntimeError(" ".join([problem, *rehearsal.modifiers]))
        self._parts = Counter({param: n for param, n in self._arrived.items() if n > 1})

    def _check_gradients(self) -> None:
        for param in self._store.params():
            if param.grad is not None and param in self._stepped:
                raise RuntimeError(
                    f"{self._store.name(param)!r} stepped in backward and was then given a "
                    "gradient, which came too late. DistributedDataParallel (DDP) does that, "
                    "and its replicas now differ: step_in_backward works only with FSDP2."
                )

    def _check_settings(self) -> None:
        for used, now in zip(self._used or (), _settings(self._store), strict=False):
            if changed := [key for key in used if used[key] != now[key]]:
                raise RuntimeError(
                    f"{changed} changed between backward and optimizer.step(), after "
                    "step_in_backward had used the old value. Set it before backward."
                )
