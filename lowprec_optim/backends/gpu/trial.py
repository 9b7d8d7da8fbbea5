"""Trying a kernel out against the `torch` backend, before it touches anyone's state."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...storage import weights
from ...storage.buffers import Stored
from ..batch import Batch, Job, Launch, Program
from ..torch_ops import TorchLaunch
from .kernel import BLOCK


def _job(program: Program, device: torch.device, size: int, offset: int) -> Job:
    """Made without random numbers. An offset misaligns it."""

    def wave(rate: float, dtype: torch.dtype, height: float = 1.0) -> Tensor:
        values = torch.arange(size + offset, dtype=torch.float32, device="cpu").mul(rate).sin()
        return (height * (values + 1.5)).to(dtype).to(device)[offset:]

    # The gradient is far above the moments in one place, so that blocks have to move.
    grad = wave(0.7, program.grad_dtype, -0.01)
    grad[-1] = 1000
    return Job(
        weight=wave(0.3, program.weight_dtype, 0.01),
        grad=grad,
        low=wave(0.5, program.low_dtype, 40) if program.low_dtype else None,
        buffers=[wave(1.1, fmt.dtype, 4096.0 if fmt.scaled else 0.5) for fmt in program.formats],
        scales=[
            torch.tensor(
                2.0 ** (14 * fmt.scaled * (1 + fmt.root)), dtype=torch.float32, device=device
            )
            for fmt in program.formats
        ],
        step=5,
        coefficients=tuple(0.9 - 0.1 * (i % 8) for i in range(program.coefficient_count)),
    )


def _results(
    make: Callable[[Batch], Launch], program: Program, device: torch.device
) -> list[tuple[Tensor, float]]:
    """What a step wrote, each with the spacing of its format."""
    jobs = [_job(program, device, BLOCK + 37, 0), _job(program, device, 61, 1)]
    launch = make(Batch(program, device, jobs=jobs))
    launch.start()
    launch.finish()
    results = []
    for job in jobs:
        results.append((job.weight.cpu().float(), torch.finfo(job.weight.dtype).eps))
        if job.low is not None:
            results.append((weights.widen(job.weight.cpu(), job.low.cpu()), 2.0**-15))
        for buffer, scale, fmt in zip(job.buffers, job.scales, program.formats, strict=True):
            results.append(
                (Stored(buffer.cpu(), float(scale), fmt.root).decode(), torch.finfo(fmt.dtype).eps)
            )
            results.append((scale.cpu(), 0.0))
    return results


def compare(make: Callable[[Batch], Launch], program: Program, device: torch.device) -> None:
    """Raise if a launch disagrees with tensor operations on the CPU by more than rounding."""
    expected = _results(TorchLaunch, program, torch.device("cpu"))
    for (have, spacing), (want, _) in zip(_results(make, program, device), expected, strict=True):
        tolerance = 3 * spacing + 1e-5
        if not torch.allclose(have, want, rtol=tolerance, atol=1e-5 * float(want.abs().median())):
            raise RuntimeError("its kernel gave other results than the 'torch' backend in a trial")
