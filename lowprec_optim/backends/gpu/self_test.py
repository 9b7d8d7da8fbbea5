"""Trying a kernel out against the `torch` backend, before it touches anyone's state."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import weights
from ...formats.base import GRAD, Extent
from ...formats.gradient import GRAD_UNIT, SPECS
from ...formats.layout import LOW
from ...formats.stored import Stored
from ..driver import BatchKey, Launches
from ..packing import accumulation
from ..program import WEIGHT, Job, Program
from ..runner import TORCH, Backend
from .chunk import CHUNK


class _Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    last_grads: tuple[float, ...] = ()
    misaligned: tuple[str, ...] = ()
    size: float = 1.0
    """A factor for all of its values."""
    tolerance: float = 1e-5


# A gradient of 1000 is far above the moments, so that the other tiles have to be re-encoded.
# None is inf, of which torch's `lerp` makes NaN where a kernel's makes inf.
_CASES = (
    _Case("several chunks and a new scale", (CHUNK + 37,), (1000,)),
    _Case("NaN after ordinary tiles", (7, 136), (math.nan, 0, -math.nan)),
    _Case("a misaligned gradient", (3, 136), misaligned=(GRAD,)),
    _Case("a misaligned weight", (3, 141), (math.nan, 1000), misaligned=(WEIGHT,)),
)
_SUBNORMAL = _Case("subnormal squares", (72,), size=1e-19, tolerance=1e-3)


def _packed(grad: Tensor) -> dict[str, Tensor]:
    packed = {k: grad.new_zeros(s.shape(grad.shape), dtype=s.dtype) for k, s in SPECS.items()}
    key = BatchKey(accumulation(grad.dtype), grad.device, TORCH)
    Launches([(key, Job({WEIGHT: grad, **packed}, 1, ()))]).run()
    return packed


def _job(program: Program, device: torch.device, case: _Case) -> Job:
    """A job with smooth test values. Making it leaves the random generators alone."""

    def wave(rate: float, height: float) -> Tensor:
        positions = torch.arange(math.prod(case.shape), dtype=torch.float32, device="cpu")
        return (height * (positions.mul(rate).sin() + 1.5)).view(case.shape)

    tensors = {key: wave(0.7, -0.01 * case.size) for key, _ in program.inputs}
    tensors |= {WEIGHT: wave(0.3, 0.01 * case.size), LOW: wave(0.5, 40)}
    for position, value in enumerate(case.last_grads):
        tensors[GRAD].view(-1)[-1 - position] = value
    if GRAD_UNIT in program.tensors:
        tensors |= _packed(tensors[GRAD])
    for fmt in program.layout.in_order:
        values = wave(1.1, 0.25 * (case.size**2 / 100 if fmt.buffer.squared else case.size))
        stored = Stored.of_floats(fmt.buffer, values).convert(fmt, tensors)
        scale = torch.tensor(stored.scale, dtype=torch.float32, device="cpu")
        tensors |= {**stored.tensors, fmt.scale_key: scale}
    placed = {}
    for key, (dtype, extent) in program.tensors.items():
        tensor, offset = tensors[key], int(key in case.misaligned)
        if extent is Extent.TENSOR and tensor.ndim:  # A factor, or a whole-tensor stage's result.
            tensor = tensor.new_full((), 0.75)
        memory = torch.empty(offset + tensor.numel(), dtype=dtype, device=device)
        placed[key] = memory[offset:].view(tensor.shape).copy_(tensor)
    return Job(placed, 5, tuple(0.9 - 0.1 * (i % 8) for i in range(len(program.form.coefficients))))


def _results(program: Program, job: Job) -> Iterator[tuple[Tensor, float, int]]:
    """What a step wrote, with the spacing of its format and how many values may be further off."""
    tensors = {key: tensor.cpu() for key, tensor in job.tensors.items()}
    yield tensors[WEIGHT], torch.finfo(program.weight_dtype).eps, 0
    if GRAD in program.written:
        yield tensors[GRAD].float(), 0.0, 2 + tensors[GRAD].numel() // 1000
        yield tensors[GRAD_UNIT], 0.0, 0
    if LOW in tensors:
        yield weights.widen(tensors[WEIGHT], tensors[LOW]), 2.0**-15, 0
    for fmt in program.layout.formats:
        stored = Stored(fmt, tensors, float(tensors[fmt.scale_key]))
        # A last bit can tip a code, and the step of a block's grid is not relative to the value.
        yield stored.decode(torch.float64), min(fmt.resolution, 2.0**-6), 2 * fmt.blocked
        yield tensors[fmt.scale_key], 0.0, 0


def _agree(tolerance: float, have: Tensor, want: Tensor, spacing: float, outliers: int) -> bool:
    least = tolerance * float(want.abs().nan_to_num(0, 0, 0).median())
    close = torch.isclose(have, want, rtol=3 * spacing + tolerance, atol=least, equal_nan=True)
    finite = have.isfinite() & want.isfinite()
    return bool((close | finite).all()) and int((~close).sum()) <= outliers


@torch.no_grad()
def compare(launch: type, program: Program, device: torch.device) -> None:
    """Raise if a launch disagrees with tensor operations on the CPU by more than rounding."""
    cpu = torch.device("cpu")
    # After `torch.set_flush_denormal(True)`, the CPU is no reference for subnormals.
    flushes = not torch.tensor(1e-20, dtype=torch.float32, device=cpu).square()
    cases = _CASES if flushes else (*_CASES, _SUBNORMAL)
    tried, expected = ([_job(program, d, case) for case in cases] for d in (device, cpu))
    for backend, where, jobs in (Backend("triton", launch), device, tried), (TORCH, cpu, expected):
        Launches((BatchKey(program, where, backend), job) for job in jobs).run()
    for case, *jobs in zip(cases, tried, expected, strict=True):
        for (have, *_), reference in zip(*(_results(program, job) for job in jobs), strict=True):
            if not _agree(case.tolerance, have, *reference):
                raise RuntimeError(
                    f"its kernel disagreed with the 'torch' backend in a self-test of {case.name}"
                )
