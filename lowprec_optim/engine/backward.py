"""Stepping each parameter during backward, as soon as its gradient is complete.

A gradient is complete when autograd has accumulated it, with two exceptions. Reentrant
checkpointing accumulates a shared weight's gradient in several parts, and some tools change
gradients after backward. If `neighbours` finds a sign of either, the first step is a rehearsal:
the hooks only count the parts and note each gradient, and `optimizer.step()` does the work.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle

from ..state.store import Store, store_of
from ..tensors import memory, shards
from . import clipping, neighbours
from .norms import local_norms
from .stepper import Stepper

HANDLES: "weakref.WeakKeyDictionary[Any, BackwardHandle]" = weakref.WeakKeyDictionary()
"""The optimizers that step in backward."""

_AGAIN = (
    "received another gradient before optimizer.step(), and step_in_backward would step it twice. "
    "To accumulate gradients, run every backward but the last inside `with handle.paused():`. "
    "If this is one backward through reentrant checkpoints, use use_reentrant=False."
)


class _Note(NamedTuple):
    """Enough of a gradient to tell later whether someone has changed it."""

    version: int
    norm: Tensor
    """Collectives change a tensor and leave its version."""

    @classmethod
    def of(cls, grad: Tensor) -> "_Note":
        return cls(grad._version, local_norms([shards.local(grad).detach()])[0])

    def describes(self, grad: Tensor | None) -> bool:
        if grad is None or grad._version != self.version:
            return False
        return torch.allclose(self.of(grad).norm, self.norm, rtol=0, atol=0, equal_nan=True)


class _Rehearsal(NamedTuple):
    editors: list[str]
    """What may change the gradients, as sentences for an error."""
    reentrant: bool
    notes: dict[Tensor, _Note]


def _settings(store: Store) -> list[dict[str, Any]]:
    """The groups' settings, in a form that can be compared without waiting for a device."""

    def frozen(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(frozen, value))
        if isinstance(value, Tensor):
            return value.tolist() if value.is_cpu else (id(value), value._version)
        return value

    keys = store.optimizer.defaults
    return [{key: frozen(group.get(key)) for key in keys} for group in store.groups]


def _unhook(hooks: dict[Tensor, RemovableHandle]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


class BackwardHandle:
    """What `optimizer.step_in_backward()` returns."""

    def __init__(self, store: Store, stepper: Stepper, max_tensor_norm: object) -> None:
        self._limit = clipping.parse_limit("max_tensor_norm", max_tensor_norm)
        self._check_unclaimed(store)
        neighbours.refuse_replicas(store.params())
        # Weak, so that an optimizer that has been dropped does not go on stepping.
        self._optimizer, self._stepper = weakref.ref(store.optimizer), stepper
        stepper.grad_norm = None
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._listed: Counter[Tensor] = Counter()
        self._pauses = 0
        self.kept: set[Tensor] = set()
        """The parameters whose gradients are kept: they accumulate, or the weights share memory."""
        self._parts: Counter[Tensor] | None = None
        """In how many parts each gradient arrives, where that is several. None until known."""
        self._rehearsal: _Rehearsal | None = None
        self._begin_step(store)
        self._finalizer = weakref.finalize(store.optimizer, _unhook, self._hooks)
        HANDLES[store.optimizer] = self

    @staticmethod
    def _check_unclaimed(store: Store) -> None:
        def claimed() -> bool:
            others = (handle._listed.keys() for handle in HANDLES.values())
            return any(not params.isdisjoint(store.params()) for params in others)

        if claimed():
            gc.collect()  # The other optimizer may be garbage.
        if claimed():
            raise RuntimeError(
                "These parameters already step in backward. Call remove() on that handle first."
            )

    def remove(self) -> None:
        """Go back to ordinary steps."""
        if self._finalizer.alive:
            self._finalizer()
            HANDLES.pop(self._optimizer(), None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, backward only accumulates gradients. The next one outside steps by their sum."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _begin_step(self, store: Store) -> None:
        """Forget the last step, and hook the parameters that were added or unfrozen since."""
        self._arrived: Counter[Tensor] = Counter()
        self._stepped: set[Tensor] = set()
        self._used: list[dict[str, Any]] | None = None
        """The settings at the step's first update."""
        self._listed = Counter(store.params())
        wanted = {param for param in self._listed if param.requires_grad and param.is_leaf}
        overlapping = memory.overlapping(list(self._listed))  # Backward may still read the other.
        self.kept, wanted = (self.kept | overlapping) & wanted, wanted - overlapping
        for param in self._hooks.keys() - wanted:
            self._hooks.pop(param).remove()
        for param in wanted - self._hooks.keys():
            self._hooks[param] = param.register_post_accumulate_grad_hook(self._on_gradient)

    @_disable_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        if (optimizer := self._optimizer()) is None or param.grad is None:
            return
        store = store_of(optimizer)
        with store.ledger.lock:  # Each device's backward has its own thread.
            try:
                store.group_of(param)
            except ValueError:
                return  # It has been taken out of the optimizer.
            if param in self._stepped:
                param.grad = None  # So that optimizer.step() can still end this step.
                raise RuntimeError(f"{store.name(param)!r} {_AGAIN}")
            if self._pauses:
                self.kept.add(param)
                return
            if self._parts is None and self._rehearsal is None:
                self._look_around(store)
            self._arrived[param] += 1
            if self._rehearsal:
                self._rehearse(store, param, self._rehearsal)
            elif self._parts is not None and self._arrived[param] >= self._parts[param]:
                self._used = self._used or _settings(store)
                self._update(store, param)

    def _look_around(self, store: Store) -> None:
        neighbours.refuse_replicas(store.params())
        editors = neighbours.possible_editors(list(self._hooks))
        reentrant = neighbours.has_reentrant_checkpoints()
        if editors or reentrant:
            self._rehearsal = _Rehearsal(editors, reentrant, {})
        else:
            self._parts = Counter()

    def _rehearse(self, store: Store, param: Tensor, rehearsal: _Rehearsal) -> None:
        if self._arrived[param] > 1 and not rehearsal.reentrant:
            # GradScaler gets here by skipping optimizer.step().
            raise RuntimeError(" ".join([f"{store.name(param)!r} {_AGAIN}", *rehearsal.editors]))
        if param.grad is not None and param.grad.layout == torch.strided:
            rehearsal.notes[param] = _Note.of(param.grad)

    def _update(self, store: Store, param: Tensor) -> None:
        selection = [(store.group_of(param), [param] * max(1, self._listed[param]))]
        self._stepper.step_clipped(store, selection, self._limit)
        self._stepped.add(param)
        param.grad = None

    def _end_step(self, store: Store) -> None:
        try:
            if rehearsal := self._rehearsal:
                self._end_rehearsal(store, rehearsal)
            self._check_gradients(store)
            self._listed = Counter(store.params())
            for param in self._listed:
                if param.grad is not None:
                    self._update(store, param)
            self._check_settings(store)
        finally:
            self._begin_step(store)

    def _end_rehearsal(self, store: Store, rehearsal: _Rehearsal) -> None:
        self._rehearsal = None
        for param, note in rehearsal.notes.items():
            if not note.describes(param.grad):
                problem = (
                    f"The gradient of {store.name(param)!r} was changed between backward and "
                    "optimizer.step(), which step_in_backward cannot follow. Nothing has stepped."
                )
                raise RuntimeError(" ".join([problem, *rehearsal.editors]))
        self._parts = Counter({param: n for param, n in self._arrived.items() if n > 1})

    def _check_gradients(self, store: Store) -> None:
        for param in store.params():
            if param.grad is not None and param in self._stepped:
                raise RuntimeError(
                    f"{store.name(param)!r} stepped in backward and was then given a gradient, "
                    "which came too late. DistributedDataParallel (DDP) does that, and its "
                    "replicas now differ: step_in_backward works only with FSDP2."
                )

    def _check_settings(self, store: Store) -> None:
        for used, now in zip(self._used or (), _settings(store), strict=False):
            if changed := [key for key in used if used[key] != now[key]]:
                raise RuntimeError(
                    f"{changed} changed between backward and optimizer.step(), after "
                    "step_in_backward had used the old value. Set it before backward."
                )


def end_step(store: Store) -> None:
    """The work of `optimizer.step()`: step what backward did not, and check what it did."""
    HANDLES[store.optimizer]._end_step(store)
