"""The work of one step, as backends take it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.batch import Batch, Job, Program
from ..backends.runner import addressable
from ..rules.base import Group, Progress, Rule
from ..storage import shards
from ..storage.formats import Format
from ..storage.layout import LOW, PLAIN, Layout, Slot, State


class Item(NamedTuple):
    """A parameter that is about to step."""

    param: Tensor
    grad: Tensor
    state: State
    layout: Layout
    group: Group
    step: int
    fresh: bool

    def progress(self) -> Progress:
        return Progress(self.step, self.fresh, self.layout.resolution)


def check_grad(param: Tensor, grad: Tensor) -> None:
    if grad.layout != torch.strided:
        raise RuntimeError(
            "lowprec_optim does not support sparse gradients. Use torch.optim.SparseAdam."
        )
    if grad.shape != param.shape or grad.device != param.device or not grad.is_floating_point():
        raise RuntimeError(
            f"A gradient ({list(grad.shape)}, {grad.dtype}, on {grad.device}) does not fit its "
            f"parameter ({list(param.shape)}, {param.dtype}, on {param.device})."
        )


def check_param(param: Tensor, layout: Layout) -> None:
    """What is checked when a parameter gets its state."""
    if getattr(param, "_fsdp_flattened", False) and any(s.format.scaled for s in layout.slots):
        raise RuntimeError(
            "16-bit moments do not work with FullyShardedDataParallel (FSDP1), whose checkpoints "
            "would mix up the ranks' scales. Use FSDP2: torch.distributed.fsdp.fully_shard."
        )
    part = shards.local(param)
    if (
        any(
            size > 1 and stride == 0 for size, stride in zip(part.shape, part.stride(), strict=True)
        )
        and part.numel()
    ):
        raise RuntimeError("A parameter's elements share memory, as after expand(). Clone it.")


class Batches:
    """Sorts updates by the kernel that runs them."""

    def __init__(self) -> None:
        self._batches: dict[tuple[Any, ...], Batch] = {}
        self.members: dict[int, list[Item]] = {}
        """The items behind the jobs of each batch, by its `id`."""

    def add(
        self,
        rule: Rule,
        item: Item,
        grad: Tensor,
        slots: Sequence[Slot],
        out: Tensor | None = None,
    ) -> None:
        """Apply a rule to some of an item's moments, and to its weight or to `out` in its place."""
        state, weight = item.state, item.param if out is None else out
        low = state[LOW] if out is None and item.layout.low else None
        buffers = [state[slot.key] for slot in slots]
        groups: tuple[Any, ...] = ()
        plain = True
        if type(weight) not in PLAIN or type(grad) not in PLAIN or type(item.param) not in PLAIN:
            if any(slot.format.scaled for slot in slots):
                groups = shards.process_groups(weight)
            weight, grad = (
                shards.local(weight),
                shards.part_like(grad, weight) if shards.is_dtensor(grad) else grad,
            )
            low = None if low is None else shards.local(low)
            buffers = [shards.local(buffer) for buffer in buffers]
            plain = all(map(addressable, (weight, grad, *buffers)))
        low_dtype = None if low is None else low.dtype
        key = (
            rule.function,
            rule.flags,
            slots,
            weight.dtype,
            grad.dtype,
            low_dtype,
            weight.device,
            groups,
            plain,
        )
        if (batch := self._batches.get(key)) is None:
            formats: tuple[Format, ...] = tuple(slot.format for slot in slots)
            count = len(rule.coefficients)
            program = Program(
                rule.function, rule.flags, count, formats, weight.dtype, grad.dtype, low_dtype
            )
            batch = self._batches[key] = Batch(program, weight.device, groups, plain)
        self.members.setdefault(id(batch), []).append(item)
        scales = [state[slot.scale_key] for slot in slots]
        batch.jobs.append(Job(weight, grad, low, buffers, scales, item.step, rule.coefficients))

    def all(self) -> list[Batch]:
        return list(self._batches.values())
