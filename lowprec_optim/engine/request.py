"""The parameters of one step, as they are now."""

from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter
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
        store.settle(params)
        grads = list(map(_grad, params))
        self.stepping = [grad is not None for grad in grads]
        self.params: list[Tensor] = list(compress(params, self.stepping))
        self.grads: list[Tensor] = list(compress(grads, self.stepping))
        self.states: list[Any] = list(map(store.state.get, self.params))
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
        written = params + list(compress(values, sized))
        signature += (
            [(self.store.algorithm_of(g), *map(g.get, OPTIONS)) for g in self.groups],
            list(chain.from_iterable(self.states)),
            list(map(Tensor.data_ptr, params + values)),
            list(map(_dtype, params + values + grads)),
            list(map(Tensor.numel, written + grads)),
            list(map(Tensor.stride, written + grads)),
            list(map(Tensor.get_device, grads)),
            list(map(Tensor.storage_offset, grads)),
            list(map(Tensor.is_neg, params + grads)),
        )
        return signature, list(map(Tensor.data_ptr, grads)), written
