"""Running the stages of several parameters side by side, so that they share launches and
collectives. Parameters that have no stage, but need temporaries, step in bundles too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..backends.driver import Launches
from ..backends.program import GRAD_FACTOR, Send
from ..backends.runner import Runner
from ..formats import weights
from ..formats.base import GRAD, Format, compute_dtype
from ..formats.gradient import GRAD_UNIT
from ..formats.layout import LOW
from ..gradients.norms import local_norm
from ..gradients.packed import packed_sum_of
from ..rules.base import Role
from ..rules.stages import Call, OnWhole, Preview, Stage, Totals, Whole
from ..tensors import cuts, memory, shards
from ..torch_private import without_autocast
from ..transaction import Work
from . import stacks
from .param_step import ParamStep


def _decoded(stored: Tensor, scale: Tensor, fmt: Format, dtype: torch.dtype) -> tuple[Tensor]:
    return (fmt.decode({fmt.key: stored, fmt.scale_key: scale}, dtype),)


class _Staged:
    """One parameter, as its stage sees it. This implements `Whole`."""

    def __init__(self, step: ParamStep, numbers: Callable[..., Sequence[Tensor]]) -> None:
        self._of, self._numbers = step, numbers
        self._weight, self._dtype = shards.local(step.param), compute_dtype(step.param.dtype)
        self.formats = {fmt.buffer.name: fmt for fmt in step.layout.formats}
        self.group, self.step, self.shape = step.group, step.step, tuple(step.param.shape)
        self.cuts = cuts.cuts_of(step.param)
        self.factors: dict[str, Tensor] = {}

    @cached_property
    def box(self) -> list[slice]:
        return cuts.box(self.shape, self.cuts)

    def grad(self) -> Tensor:
        grad, factor = self._of.inputs[GRAD], self._of.inputs.get(GRAD_FACTOR)
        if GRAD_UNIT in self._of.inputs and (packed := packed_sum_of(self._of.param.grad)):
            grad = packed.dense(self._dtype)
        return memory.readable(grad) if factor is None else grad.to(self._dtype) * factor

    def weight(self) -> Tensor:
        low = shards.local(self._of.state[LOW]) if self._of.layout.low else None
        return weights.widen(memory.readable(self._weight), low)

    def decodings(self) -> Iterator[tuple[str, Call]]:
        """For each of `factors`, its name and the call that decodes it."""
        for name, fmt in self.formats.items():
            if fmt.buffer.role is Role.FACTOR:
                tensors = self._of.state[fmt.key], self._of.state[fmt.scale_key]
                yield name, Call(_decoded, tensors, (fmt, self._dtype))

    def scratch(self) -> Tensor:
        return memory.empty_like(self._weight, self._dtype, self._of.layout.memory_format)

    def squares(self, tensor: Tensor) -> Tensor:
        return local_norm(tensor).square()

    def numbers(self, *numbers: float) -> Sequence[Tensor]:
        return self._numbers(numbers, self._dtype, self._weight.device)

    def part(self, tensor: Tensor, dims: Sequence[int]) -> Tensor:
        return tensor[tuple(self.box[dim] for dim in dims)] if self.cuts else tensor

    def padded(self, part: Tensor, dims: Sequence[int]) -> Tensor:
        """The whole tensor, with this rank's part filled in and zeros for the other ranks'."""
        whole = part.new_zeros([self.shape[dim] for dim in dims])
        self.part(whole, dims).copy_(part)
        return whole


class Workspace:
    """Scratch memory that each round of previews reuses. On a CPU, getting new pages for a preview
    would take longer than computing it.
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
        steps: Sequence[ParamStep],
        runner: Runner,
        send: Send,
        log: cuts.Log,
        workspace: Workspace | None = None,
    ) -> None:
        self._workspace = workspace
        self._steps, self._runner, self._send = steps, runner, send
        self._collectives = cuts.Collectives(log)

    @cached_property
    def _staged(self) -> list[_Staged]:
        send = self._send
        numbers = cache(lambda *arguments: send(*arguments).unbind())
        parts = [_Staged(step, numbers) for step in self._steps]
        calls = {(part, name): call for part in parts for name, call in part.decodings()}
        for (part, name), (factor,) in stacks.results(calls).items():
            part.factors[name] = factor
        return parts

    def _previews(self, asked: dict[int, Preview]) -> dict[int, Tensor]:
        outs, jobs = {index: self._staged[index].scratch() for index in asked}, []
        outs = self._workspace.instead_of(outs) if self._workspace else outs
        for index, (rule, inputs) in asked.items():
            step = self._steps[index]
            step = step._replace(rule=rule, inputs={**step.inputs, **inputs})
            jobs.append(step.job(self._runner, outs[index]))
        Launches(jobs, self._send).run()
        return outs

    def _totals(self, asked: dict[int, Totals]) -> dict[int, list[Tensor]]:
        if not (groups := shards.process_groups(self._steps[0].param)):
            return {index: [part for part, _ in each.parts] for index, each in asked.items()}
        padded = [self._staged[i].padded(*pair) for i, each in asked.items() for pair in each.parts]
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
        return self._collectives.on_owners(parts, {i: self._staged[i].cuts for i in asked}, apply)

    def run(self, stage: Callable[[Whole], Stage]) -> list[Mapping[str, Tensor]]:
        """Each parameter's results of a stage. Requests of one type are served together."""
        servers: dict[type, Callable[[Any], Any]]
        servers = {
            Call: stacks.results,
            Preview: self._previews,
            OnWhole: self._on_whole,
            Totals: self._totals,
        }
        answers, asked = dict.fromkeys(range(len(self._steps))), dict[int, Any]()
        results: dict[int, Mapping[str, Tensor]] = {}
        with without_autocast():
            stages = list(map(stage, self._staged))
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

    def prepare(self) -> tuple[Work, Launches]:
        """Run any stage. Return the writes that store its results, and the rule's launches."""
        steps, copies, scales = list(self._steps), list[tuple[Tensor, Tensor]](), list[Tensor]()
        algorithm = steps[0].algorithm
        for index, results in enumerate(self.run(algorithm.whole) if algorithm.whole else ()):
            formats, state = self._staged[index].formats, steps[index].state
            inputs = dict(steps[index].inputs)
            for key, result in results.items():
                if key in formats:
                    scales.append(state[formats[key].scale_key])
                if key in formats or key in algorithm.scalars:
                    copies.append((state[key], result))
                else:
                    inputs[key] = result
            steps[index] = steps[index]._replace(inputs=inputs)
        jobs = [step.job(self._runner) for step in steps]
        return stacks.writes(copies, scales), Launches(jobs, self._send)
