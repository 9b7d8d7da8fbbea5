"""Parameters whose whole-tensor stages run side by side, so that they share launches and
collectives. A parameter that no cached launch can take is a bundle of one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..backends.program import GRAD_FACTOR
from ..backends.runner import Runner
from ..formats import weights
from ..formats.base import GRAD, Format, compute_dtype
from ..formats.layout import LOW
from ..rules.base import Role
from ..rules.stages import Call, OnWhole, Preview, Stage, Totals, Whole
from ..tensors import cuts, memory, shards
from . import launching, stacks
from .member import Member
from .norms import local_norm


def bundles(members: Mapping[int, Member]) -> Iterator[list[int]]:
    """Places in bundles whose temporaries stay small, and which are the same on every rank."""
    kinds: dict[object, list[int]] = {}
    overlapping = memory.overlapping([member.param for member in members.values()])
    for place in sorted(members, key=lambda place: -members[place].param.numel()):
        param = members[place].param
        order = tuple(cut.group for cut in cuts.cuts_of(param))
        kind = members[place].algorithm, order, shards.local(param).device
        kinds.setdefault(place if param in overlapping else kind, []).append(place)
    for places in kinds.values():
        first, bundle, size = members[places[0]].param, list[int](), 0
        groups = shards.process_groups(first)
        # A CPU has no launches to save, and gets new pages for temporaries that are large.
        on_cpu = 2**22 if members[places[0]].algorithm.stacks else 2**19
        limit = on_cpu if first.is_cpu and not groups else 2**25
        for group in groups:
            limit *= group.size()
        for place in places:
            if bundle and size + members[place].param.numel() > limit:
                yield bundle
                bundle, size = [], 0
            bundle.append(place)
            size += members[place].param.numel()
        yield bundle


def _without_autocast(device: str) -> AbstractContextManager[object]:
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def _decoded(stored: Tensor, scale: Tensor, fmt: Format, dtype: torch.dtype) -> tuple[Tensor]:
    return (fmt.decode({fmt.key: stored, fmt.scale_key: scale}, dtype),)


class _Part:
    """The `Whole` of one member."""

    def __init__(self, member: Member, numbers: Callable[..., Sequence[Tensor]]) -> None:
        self.member, self._numbers = member, numbers
        self._weight, self._dtype = shards.local(member.param), compute_dtype(member.param.dtype)
        self.formats = {fmt.buffer.name: fmt for fmt in member.layout.formats}
        self.group, self.step, self.shape = member.group, member.step, tuple(member.param.shape)
        self.cuts = cuts.cuts_of(member.param)
        self.factors: dict[str, Tensor] = {}

    @cached_property
    def box(self) -> list[slice]:
        return cuts.box(self.shape, self.cuts)

    def grad(self) -> Tensor:
        grad, factor = self.member.inputs[GRAD], self.member.inputs.get(GRAD_FACTOR)
        return memory.readable(grad) if factor is None else grad.to(self._dtype) * factor

    def weight(self) -> Tensor:
        low = shards.local(self.member.state[LOW]) if self.member.layout.low else None
        return weights.widen(memory.readable(self._weight), low)

    def decodings(self) -> Iterator[tuple[str, Call]]:
        """What gives each of its `factors`."""
        for name, fmt in self.formats.items():
            if fmt.buffer.role is Role.FACTOR:
                tensors = self.member.state[fmt.key], self.member.state[fmt.scale_key]
                yield name, Call(_decoded, tensors, (fmt, self._dtype))

    def scratch(self) -> Tensor:
        return memory.empty_like(self._weight, self._dtype, self.member.layout.memory_format)

    def squares(self, tensor: Tensor) -> Tensor:
        return local_norm(tensor).square()

    def numbers(self, *numbers: float) -> Sequence[Tensor]:
        return self._numbers(numbers, self._dtype, self._weight.device)

    def part(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        return tensor[tuple(self.box[dim] for dim in dims)] if self.cuts else tensor

    def padded(self, part: Tensor, dims: Sequence[int]) -> Tensor:
        """This rank's part in its place, with zeros for the others."""
        whole = part.new_zeros([self.shape[dim] for dim in dims])
        self.part(whole, dims).copy_(part)
        return whole


class Workspace:
    """Memory that one round of previews after another writes to. On a CPU, getting new pages for
    each would take longer than computing them.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.float32, device="cpu")

    def instead_of(self, outs: dict[int, Tensor]) -> dict[int, Tensor]:
        if not all(out.is_cpu and out.dtype == torch.float32 for out in outs.values()):
            return outs
        *starts, size = accumulate((out.numel() for out in outs.values()), initial=0)
        if size > len(self._memory):
            self._memory = self._memory.new_empty(size)
        pairs = zip(outs.items(), starts, strict=True)
        return {i: self._memory.as_strided(out.shape, out.stride(), at) for (i, out), at in pairs}


class Bundle:
    def __init__(
        self,
        members: Sequence[Member],
        runner: Runner,
        send: Callable[..., Tensor],
        history: cuts.History,
        workspace: Workspace | None = None,
    ) -> None:
        self._workspace = workspace
        self._members, self._runner, self._send = members, runner, send
        self._collectives = cuts.Collectives(history)

    @cached_property
    def _parts(self) -> list[_Part]:
        send = self._send
        numbers = cache(lambda *arguments: send(*arguments).unbind())
        parts = [_Part(member, numbers) for member in self._members]
        calls = {(part, name): call for part in parts for name, call in part.decodings()}
        for (part, name), (factor,) in stacks.results(calls).items():
            part.factors[name] = factor
        return parts

    def _previews(self, asked: dict[int, Preview]) -> dict[int, Tensor]:
        outs, orders = {index: self._parts[index].scratch() for index in asked}, []
        outs = self._workspace.instead_of(outs) if self._workspace else outs
        for index, (rule, inputs) in asked.items():
            member = self._members[index]
            member = member._replace(rule=rule, inputs={**member.inputs, **inputs})
            orders.append(member.order(self._runner, outs[index]))
        started = launching.start(orders, self._send)
        launching.run_now([*started.work, *started.rest()])
        return outs

    def _totals(self, asked: dict[int, Totals]) -> dict[int, list[Tensor]]:
        if not (groups := shards.process_groups(self._members[0].param)):
            return {index: [part for part, _ in each.parts] for index, each in asked.items()}
        padded = [self._parts[i].padded(*pair) for i, each in asked.items() for pair in each.parts]
        sums = iter(self._collectives.sums(padded, groups))
        return {index: [next(sums) for _ in each.parts] for index, each in asked.items()}

    def _on_whole(self, asked: dict[int, OnWhole]) -> dict[int, Tensor]:
        def apply(wholes: dict[int, Tensor]) -> dict[int, Tensor]:
            alike, results = dict[object, list[int]](), dict[int, Tensor]()
            for index, whole in wholes.items():
                alike.setdefault((whole.shape, *asked[index][1:]), []).append(index)
            for indices in alike.values():
                _, function, settings = asked[indices[0]]
                stack = function(torch.stack([wholes[index] for index in indices]), *settings)
                results |= zip(indices, stack.unbind(), strict=True)
            return results

        parts = {index: each.part for index, each in asked.items()}
        return self._collectives.on_owners(parts, {i: self._parts[i].cuts for i in asked}, apply)

    def run(self, stage: Callable[[Whole], Stage]) -> list[Mapping[str, Tensor]]:
        """Each member's results of a stage. What they ask for is done for all at once."""
        servers: dict[type, Callable[[Any], Any]]
        servers = {
            Call: stacks.results,
            Preview: self._previews,
            OnWhole: self._on_whole,
            Totals: self._totals,
        }
        answers, asked = dict.fromkeys(range(len(self._members))), dict[int, Any]()
        results: dict[int, Mapping[str, Tensor]] = {}
        with _without_autocast(shards.local(self._members[0].param).device.type):
            stages = list(map(stage, self._parts))
            while True:
                for index in list(answers):
                    try:
                        asked[index] = stages[index].send(answers.pop(index))
                    except StopIteration as end:
                        results[index] = end.value
                if not asked:
                    return [results[index] for index in range(len(stages))]
                kind = next(kind for kind in servers if kind in map(type, asked.values()))
                now = sorted(index for index, each in asked.items() if type(each) is kind)
                answers = servers[kind]({index: asked.pop(index) for index in now})

    def start(self) -> launching.Started:
        """Run any whole-tensor stage. Then start the rule."""
        members, copies, scales = list(self._members), list[tuple[Tensor, Tensor]](), list[Tensor]()
        algorithm = members[0].algorithm
        for index, results in enumerate(self.run(algorithm.whole) if algorithm.whole else ()):
            formats, state = self._parts[index].formats, members[index].state
            inputs = dict(members[index].inputs)
            for key, result in results.items():
                if key in formats:
                    scales.append(state[formats[key].scale_key])
                if key in formats or key in algorithm.scalars:
                    copies.append((state[key], result))
                else:
                    inputs[key] = result
            members[index] = members[index]._replace(inputs=inputs)
        orders = [member.order(self._runner) for member in members]
        started = launching.start(orders, self._send)
        return started._replace(work=[*stacks.writes(copies, scales), *started.work])
