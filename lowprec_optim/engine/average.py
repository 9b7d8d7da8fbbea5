"""An exponential moving average of weights, for `torch.optim.swa_utils.AveragedModel`.

At a decay of 0.9999 an update is far less than half of a bf16 weight's last place, so rounding to
nearest would discard it. Here it is dithered, as a step's update is. An element may take thousands
of updates to move by one place, so this dither's walk never restarts. A step's walk restarts too
often to be more even than random numbers over such a time.
"""

import numbers
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..backends.driver import BatchKey, Launches
from ..backends.program import WEIGHT, Form, Job, Program, send
from ..backends.runner import Runner
from ..formats import dither, weights
from ..formats.base import FLOATS, GRAD, Extent, Ops, Spec, Tensors
from ..formats.bits import wrap
from ..formats.layout import Layout
from ..rules.base import Moments, Update
from ..tensors import complex_views, memory, shards

_OFFSET = "offset"
"""The key of the top 24 bits of the phase that all elements share. An fp32 number holds them."""
_STEP = dither.independent_seed(1)
"""Every job's step count, so that only the offset moves the dither."""


def _towards(average: Tensor, weight: Tensor, moments: Moments, k: Any) -> Update:
    # The difference of two infinite elements, as in a mask, would be NaN.
    return torch.where(weight == average, average, average + k.rest * (weight - average)), {}


class _Averaging(Program):
    """Moves the tensor under the key `WEIGHT` towards the one under `GRAD`."""

    def encode(self, update: Update, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        phase = ops.phase(dither.WEIGHT_STREAM) + tensors[_OFFSET].to(torch.int32) * 256
        return {WEIGHT: weights.narrow(update[0], phase, self.weight_dtype, None)[0]}


@cache
def _program(average: torch.dtype, weight: torch.dtype) -> Program:
    inputs = (GRAD, Spec(weight)), (_OFFSET, Spec(torch.float32, Extent.TENSOR))
    return _Averaging(Form(_towards, ("rest",), ()), Layout.of((), None), average, inputs)


def _offset(position: int, device: torch.device) -> Tensor:
    return send((wrap(position * dither.GOLDEN) >> 8,), torch.float32, device)[0]


def _is_averaged(tensor: Tensor) -> bool:
    return tensor.dtype.to_real() in FLOATS


def _check(average: Tensor, weight: Tensor) -> None:
    if len({(t.shape, t.device, t.is_complex(), _is_averaged(t)) for t in (average, weight)}) > 1:
        raise ValueError(
            f"An average ({list(average.shape)}, {average.dtype}, on {average.device}) does not "
            f"fit its weight ({list(weight.shape)}, {weight.dtype}, on {weight.device})."
        )
    is_dense = average.layout == weight.layout == torch.strided
    if kind := complex_views.obstacle(average) if is_dense else "sparse":
        raise ValueError(f"lowprec_optim cannot average {kind} tensors.")


class _Average:
    """It is a class so that an `AveragedModel` that holds it can be pickled."""

    def __init__(self, decay: float) -> None:
        self._decay, self._runner = decay, Runner(None)
        self._count, self._repeats = -1, 0

    @torch.no_grad()
    def __call__(
        self, averages: Sequence[Tensor], currents: Sequence[Tensor], count: Tensor | int | None
    ) -> None:
        pairs = list(zip(averages, currents, strict=True))
        for pair in pairs:
            _check(*pair)
        offset_on = cache(partial(_offset, self._position(0 if count is None else int(count))))
        Launches([self._job(*pair, offset_on) for pair in pairs if _is_averaged(pair[0])]).run()
        for average, weight in pairs:
            if not _is_averaged(average):
                average.copy_(weight)
        torch.autograd.graph.increment_version([*averages, *map(shards.local, averages)])

    def _position(self, count: int) -> int:
        """How far the dither has walked. It follows the count, which a checkpoint holds. torch's
        own function ignores the count, so a caller may never advance it: repeats walk on too.
        """
        self._count, self._repeats = count, self._repeats + 1 if count == self._count else 0
        return count + self._repeats

    def _job(
        self, average: Tensor, weight: Tensor, offset_on: Callable[[torch.device], Tensor]
    ) -> tuple[BatchKey, Job]:
        parts = shards.local(average), shards.part_like(weight, average)
        average, weight = map(complex_views.as_real, parts)
        program, device = _program(average.dtype, weight.dtype), average.device
        can_fuse = weight.dtype != torch.float64 and all(map(memory.addressable, parts))
        tensors = {WEIGHT: average, GRAD: weight, _OFFSET: offset_on(device)}
        key = BatchKey(program, device, self._runner.choose(program, device, can_fuse))
        return key, Job(tensors, _STEP, (1 - self._decay,))


def ema_multi_avg_fn(decay: float = 0.999) -> Callable[[Any, Any, Any], None]:
    """A `multi_avg_fn` for `torch.optim.swa_utils.AveragedModel` that keeps moving in 16 bits.

    Like torch's `get_ema_multi_avg_fn`, it sets `average = decay * average + (1 - decay) * weight`,
    but it rounds without bias. Tensors that are not floats, such as counters, are copied.
    """
    if isinstance(decay, bool) or not isinstance(decay, numbers.Real) or not 0 <= float(decay) <= 1:
        raise ValueError(f"Invalid decay: {decay!r}. Give a number from 0 to 1.")
    return _Average(float(decay))
