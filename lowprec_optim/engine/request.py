"""The parameters of one step, as they are now."""

from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor

from ..backends.program import GRAD_FACTOR, send
from ..formats.base import GRAD, compute_dtype
from ..rules.base import Group
from ..state.store import Store
from ..tensors import shards
from ..transaction import Write

Selection = Sequence[tuple[Group, Sequence[Tensor]]]
"""Param groups, each with those of its parameters that are to step if they have a gradient."""

_grad, _group, _params = attrgetter("grad"), itemgetter(0), itemgetter(1)


class Request:
    """Lists are built with `map`: on small tensors, this is most of a step's time."""

    def __init__(self, store: Store, selection: Selection, grad_factor: Tensor | None) -> None:
        self.store, self.groups = store, list(map(_group, selection))
        self.sizes = list(map(len, map(_params, selection)))
        self.listed = params = list(chain.from_iterable(map(_params, selection)))
        """With those that have no gradient, and so do not step."""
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
        self.tensors: list[Tensor] = []
        """All that a reused plan reaches through pointers, kept alive until the step is over."""
        self.written: list[Tensor] = []
        """Those that autograd is told have changed."""
        self._inputs: dict[int, dict[str, Tensor]] = {}
        self._factor = grad_factor
        self._factors: dict[tuple[Any, ...], Tensor] = {}
        self.has_factor = grad_factor is not None
        self._sent: dict[tuple[Any, ...], Tensor] = {}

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
