"""Repeating the last step's launches, for as long as no tensor has moved or changed its form.

Sorting parameters into batches and tables costs more than the kernel does on a small tensor.
A `Replay` keeps the tables and a signature of everything that went into them. It holds no tensor,
so it keeps no memory alive, and it touches no address that the signature has not just confirmed.
"""

import ctypes
from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.runner import Step
from ..backends.signals import uninterrupted
from ..backends.table import Table
from ..rules.base import Progress
from ..storage import shards
from ..storage.layout import PLAIN, STEP, Layout
from .work import Batches, Item

_dtype, _grad = attrgetter("dtype"), attrgetter("grad")


class _Look(NamedTuple):
    signature: list[Any]
    grads: list[Tensor]
    written: list[Tensor]


def _look(optimizer: Any, is_buffer: Sequence[bool]) -> _Look | None:
    """What a step would work on now. `is_buffer` tells the full-size values in the states."""
    groups = optimizer.param_groups
    params = list(chain.from_iterable(group["params"] for group in groups))
    grads = list(map(_grad, params))
    stepping = [grad is not None for grad in grads]
    params, grads = list(compress(params, stepping)), list(compress(grads, stepping))
    kinds = list(map(type, chain(params, grads)))
    signature: list[Any] = [[len(group["params"]) for group in groups], stepping, kinds]
    try:
        states = list(map(optimizer.state.get, params))
        values = list(chain.from_iterable(map(dict.values, states)))
        if not set(kinds) <= set(PLAIN):
            signature.append(
                [getattr(each, "_spec", None) for each in chain(params, grads, values)]
            )
            params, grads, values = (
                list(map(shards.local, each)) for each in (params, grads, values)
            )
        written = params + list(compress(values, is_buffer))
        signature += (
            list(chain.from_iterable(states)),
            list(map(Tensor.data_ptr, params + values)),
            list(map(_dtype, params + values + grads)),
            list(map(Tensor.numel, written + grads)),
            list(map(Tensor.stride, written + grads)),
            list(map(Tensor.get_device, grads)),
            any(map(Tensor.is_neg, grads)),
        )
    except (TypeError, RuntimeError):
        return None  # Something is not a dense tensor. The full step will say what.
    return _Look(signature, grads, written)


class _Kind(NamedTuple):
    """Parameters that get the same rule at the same step."""

    group: int
    dtype: torch.dtype
    rank: int
    layout: Layout


class _Part(NamedTuple):
    """One table, and for each of its jobs the place among the stepping parameters and the kind."""

    table: Table
    kernel: tuple[Any, ...]
    places: list[int]
    kinds: list[int]


class Replay:
    def __init__(self, optimizer: Any, items: Sequence[Item], batches: Batches, step: Step) -> None:
        self._is_buffer = [
            key not in (STEP, *(slot.scale_key for slot in item.layout.slots)) and key[0] != "_"
            for item in items
            for key in map(str, item.state)
        ]
        look = _look(optimizer, self._is_buffer)
        self._signature = look and look.signature
        self._launches = step.launches
        self._counts = [ctypes.c_int64.from_address(item.state[STEP].data_ptr()) for item in items]
        places = {id(item): place for place, item in enumerate(items)}
        groups = {id(group): index for index, group in enumerate(optimizer.param_groups)}
        kinds: dict[_Kind, int] = {}
        self._parts = []
        for batch, (launch, _) in zip(batches.all(), step.launches, strict=True):
            members = batches.members[id(batch)]
            found = (
                _Kind(groups[id(i.group)], i.param.dtype, i.param.ndim, i.layout) for i in members
            )
            self._parts.append(
                _Part(
                    vars(launch)["table"],
                    (batch.program.function, batch.program.flags),
                    [places[id(item)] for item in members],
                    [kinds.setdefault(kind, len(kinds)) for kind in found],
                )
            )
        self._kinds = list(kinds)

    @classmethod
    def record(
        cls, optimizer: Any, items: Sequence[Item], batches: Batches, step: Step
    ) -> "Replay | None":
        """A replay of a step that is about to run, if it is one that the next can repeat."""
        tables = [getattr(launch, "table", None) for launch, _ in step.launches]
        stepping = sum(p.grad is not None for g in optimizer.param_groups for p in g["params"])
        repeatable = (
            len(items) == stepping > 0
            and all(table is not None and not table.staged for table in tables)
            and all(
                item.step > 1
                and item.state is optimizer.state.get(item.param)
                and shards.same_sharding(item.grad, item.param)
                for item in items
            )
        )
        return cls(optimizer, items, batches, step) if repeatable else None

    def step(self, optimizer: Any) -> bool:
        """Take the next step, unless something has changed."""
        look, groups = _look(optimizer, self._is_buffer), optimizer.param_groups
        if look is None or look.signature != self._signature:
            return False
        if any(
            optimizer._layout(groups[k.group], k.dtype, k.rank) != k.layout for k in self._kinds
        ):
            return False
        steps = [count.value + 1 for count in self._counts]
        if min(steps) <= 2:
            return False
        grads = np.array(list(map(Tensor.data_ptr, look.grads)), dtype=np.int64)
        for table, kernel, places, kinds in self._parts:
            keys = list(zip(kinds, map(steps.__getitem__, places), strict=True))
            distinct = {key: index for index, key in enumerate(dict.fromkeys(keys))}
            settings = []
            for kind, step in distinct:
                group, _, _, layout = self._kinds[kind]
                rule = type(optimizer)._rule(
                    groups[group], Progress(step, False, layout.resolution)
                )
                if (rule.function, rule.flags) != kernel:
                    return False
                settings.append((step, rule.coefficients))
            table.bind(grads[places], settings, list(map(distinct.__getitem__, keys)))
        with uninterrupted():
            for count, step in zip(self._counts, steps, strict=True):
                count.value = step
            Step(self._launches, look.written)()
        return True
