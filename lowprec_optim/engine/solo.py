"""Stepping a parameter on its own, because it needs temporaries or no fused kernel takes it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.program import GRAD_FACTOR, WEIGHT, Launch
from ..backends.runner import Runner
from ..formats import weights
from ..formats.base import GRAD, compute_dtype
from ..formats.layout import LOW
from ..rules.base import Rule
from ..tensors import shards
from ..transaction import Transaction, Work, Write
from .member import Member, Order


def _without_autocast(device: str) -> AbstractContextManager[object]:
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


class Solo:
    """It is also the `Whole` that the parameter's whole-tensor stage is given."""

    def __init__(self, member: Member, runner: Runner, send: Callable[..., Tensor]) -> None:
        self._member, self._runner, self._send = member, runner, send
        self._weight, self._dtype = shards.local(member.param), compute_dtype(member.param.dtype)
        self._formats = {fmt.buffer.name: fmt for fmt in member.layout.formats}
        self.group, self.step = member.group, member.step

    def grad(self) -> Tensor:
        grad, factor = self._member.inputs[GRAD], self._member.inputs.get(GRAD_FACTOR)
        return grad if factor is None else grad.to(self._dtype) * factor

    def weight(self) -> Tensor:
        low = shards.local(self._member.state[LOW]) if self._member.layout.low else None
        return weights.widen(self._weight, low)

    def factor(self, name: str) -> Tensor:
        return self._formats[name].decode(self._member.state, self._dtype)

    def scratch(self) -> Tensor:
        return torch.empty_like(self._weight, dtype=self._dtype)

    def numbers(self, *numbers: float) -> list[Tensor]:
        return list(self._send(numbers, self._dtype, self._weight.device).unbind())

    def preview(self, rule: Rule) -> Tensor:
        out = self.scratch()
        launch, work = self._start(self._member._replace(rule=rule).order(self._runner, out))
        Transaction([], partial(list, [*work, *launch.finish()])).finish()
        return out

    def start(self) -> tuple[Launch, Work]:
        """Run any whole-tensor stage. Returns the rule's launch, and the work that starts it."""
        member, writes = self._member, list[Write]()
        inputs, state = dict(member.inputs), member.state
        if member.algorithm.whole:
            with _without_autocast(self._weight.device.type):
                results = member.algorithm.whole(self)
            for key, result in results.items():
                if key in self._formats:
                    writes.append(Write(state[self._formats[key].scale_key].fill_, 1.0))
                if key in self._formats or key in member.algorithm.scalars:
                    writes.append(Write(state[key].copy_, result))
                else:
                    inputs[key] = result
        launch, work = self._start(member._replace(inputs=inputs).order(self._runner))
        return launch, [*writes, *work]

    def _start(self, order: Order) -> tuple[Launch, Work]:
        """Tensors in another layout than the kernel's are copied, and a weight is copied back."""
        route, job = order
        weight, copies = job.tensors[WEIGHT], dict[str, Tensor]()
        for key in order.misfits():
            dtype, memory_format = job.tensors[key].dtype, route.program.layout.memory_format
            dense = torch.empty_like(weight, dtype=dtype, memory_format=memory_format)
            copies[key] = dense.copy_(job.tensors[key])
        job = job._replace(tensors={**job.tensors, **copies})
        launch = route.backend.launch(route.batch([job], self._send))
        back: list[Any] = [Write(weight.copy_, copies[WEIGHT])] if WEIGHT in copies else []
        # A kernel has only addresses, so the last write is there to keep its tensors alive.
        return launch, [*launch.start(), *back, Write(id, job)]
