"""The parameters of one step, as they are now."""

from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from ..backends.program import GRAD_FACTOR, send
from ..formats.base import GRAD, compute_dtype
from ..formats.options import OPTIONS
from ..rules.base import Group
from ..state.store import Store
from ..tensors import shards
from ..transaction import Write

Selection = Sequence[tuple[Group, Sequence[Tensor]]]
"""Param groups, each with those of its parameters that are to step if they have a gradient."""

_dtype, _grad = attrgetter("dtype"), attrgetter("grad")


class Request:
    """Lists are built with `map`: on small tensors, this is most of a step's time."""

    def __init__(self, store: Store, selection: Selection, grad_factor: Tensor | None) -> None:
        self.store, self.groups = store, [group for group, _ in selection]
        self.sizes = [len(params) for _, params in selection]
        params = list(chain.from_iterable(params for _, params in selection))
        states, grads = list(map(store.state.get, params)), list(map(_grad, params))
        if any(map(getattr, states, repeat("pending"), repeat(False))):
            store.settle(params)
            states = list(map(store.state.get, params))
        self.stepping = list(map(is_not, grads, repeat(None)))
        self.params: list[Tensor] = list(compress(params, self.stepping))
        self.grads: list[Tensor] = list(compress(grads, self.stepping))
        self.states: list[Any] = list(compress(states, self.stepping))
        self.rebuilt: dict[int, list[Write]] = {}
        """By a parameter's place, the writes that put its new state in when it steps."""
        self.written: list[Tensor] = []
        """What kernels change through pointers, where autograd cannot see it."""
        self._inputs: dict[int, dict[str, Tensor]] = {}
        self._factor, self._factors = grad_factor, dict[tuple[Any, ...], Tensor]()
        self.has_factor = grad_factor is not None
        self._sent: dict[tuple[Any, ...], Tensor] = {}
        self.types = list(map(type, chain(self.params, self.grads)))
        self.plain = set(self.types) <= set(shards.PLAIN)

    def send(self, *arguments: Any) -> Tensor:
        """`backends.program.send`, once a step for the same numbers."""
        if arguments not in self._sent:
            self._sent[arguments] = send(*arguments)
        return self._sent[arguments]

    def factor_on(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        if (device, dtype) not in self._factors and self._factor is not None:
            self._factors[device, dtype] = self._factor.to(device, dtype)
        return self._factors[device, dtype]

    def inputs(self, place: int) -> dict[str, Tensor]:
        """Remembered, since a gradient that is sharded unlike its parameter takes a collective."""
        if place not in self._inputs:
            grad = self.grads[place]
            grad = shards.part_like(grad, self.params[place]) if shards.is_dtensor(grad) else grad
            if grad._is_zerotensor():  # It has no memory.
                grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            inputs = self._inputs[place] = {GRAD: grad}
            if self.has_factor:
                dtype = compute_dtype(self.params[place].dtype)
                inputs[GRAD_FACTOR] = self.factor_on(grad.device, dtype)
        return self._inputs[place]

    def survey(self, ours: Sequence[bool], sized: Sequence[bool]) -> tuple[Any, ...]:
        """All that a plan depends on; the gradients' addresses; and the tensors that kernels write.

        `ours` picks from the values of all the states, and `sized` the buffers from those.
        """
        params, grads = self.params, self.grads
        values = list(compress(chain.from_iterable(map(dict.values, self.states)), ours))
        signature = [self.sizes, self.stepping, self.types, self.has_factor]
        if not self.plain:
            signature.append([getattr(t, "_spec", None) for t in chain(params, grads, values)])
            params, grads, values = (list(map(shards.local, x)) for x in (params, grads, values))
        buffers = list(compress(values, sized))
        written, others = params + buffers, buffers + grads
        # Asking this is three times as fast as asking for the strides, and nearly always enough.
        contiguous = all(map(Tensor.is_contiguous, others))
        signature += (
            [(self.store.algorithm_of(g), *map(g.get, OPTIONS)) for g in self.groups],
            list(map(type, self.states)),
            list(chain.from_iterable(self.states)),
            list(map(Tensor.data_ptr, params + values)),
            list(map(_dtype, params + values + grads)),
            list(map(Tensor.numel, params + others)),
            list(map(Tensor.stride, params if contiguous else params + others)),
            list(map(Tensor.get_device, grads)),
            list(map(Tensor.storage_offset, grads)),
            list(map(Tensor.is_neg, params + grads)),
        )
        return signature, list(map(Tensor.data_ptr, grads)), written
