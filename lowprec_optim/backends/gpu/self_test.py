"""Trying a kernel out against the `torch` backend, before it touches anyone's state."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...formats import weights
from ...formats.base import GRAD, Extent
from ...formats.layout import LOW
from ...formats.stored import Stored
from ...transaction import Transaction
from ..program import WEIGHT, Batch, Job, Launch, Program
from ..torch_ops import TorchLaunch
from .kernel import TILE


def _job(program: Program, device: torch.device, size: int, offset: int) -> Job:
    """Made without random numbers. An offset misaligns it."""

    def wave(rate: float, height: float) -> Tensor:
        values = torch.arange(size, dtype=torch.float32, device="cpu").mul(rate).sin()
        return height * (values + 1.5)

    tensors = {key: wave(0.7, -0.01) for key, _ in program.inputs}
    tensors |= {WEIGHT: wave(0.3, 0.01), LOW: wave(0.5, 40)}
    tensors[GRAD][-1] = 1000  # Far above the moments, so that tiles have to move.
    for fmt in program.layout.formats:
        stored = Stored.of_floats(fmt.buffer, wave(1.1, 0.25)).convert(fmt)
        tensors |= {**stored.tensors, fmt.scale_key: torch.tensor([stored.scale], device="cpu")}
    placed = {}
    for key, (dtype, extent) in program.tensors.items():
        padded = torch.cat([tensors[key][:offset], tensors[key]]).to(dtype).to(device)
        placed[key] = padded[0] if extent is Extent.TENSOR else padded[offset:]
    return Job(placed, 5, tuple(0.9 - 0.1 * (i % 8) for i in range(len(program.form.coefficients))))


def _results(program: Program, job: Job) -> list[tuple[Tensor, float]]:
    """What a step wrote, each with the spacing of its format."""
    tensors = {key: tensor.cpu() for key, tensor in job.tensors.items()}
    results = [(tensors[WEIGHT].float(), torch.finfo(program.weight_dtype).eps)]
    if LOW in tensors:
        results.append((weights.widen(tensors[WEIGHT], tensors[LOW]), 2.0**-15))
    for fmt in program.layout.formats:
        results.append((fmt.decode(tensors, torch.float32), fmt.resolution))
        results.append((tensors[fmt.scale_key], 0.0))
    return results


@torch.no_grad()
def compare(make: Callable[[Batch], Launch], program: Program, device: torch.device) -> None:
    """Raise if a launch disagrees with tensor operations on the CPU by more than rounding."""
    cpu, shapes = torch.device("cpu"), ((TILE + 37, 0), (61, 1))
    tried, expected = ([_job(program, d, *shape) for shape in shapes] for d in (device, cpu))
    launches = [TorchLaunch(Batch(program, cpu, [job])) for job in expected]
    for launch in (make(Batch(program, device, tried)), *launches):
        Transaction([launch.start], launch.finish).finish()
    for jobs in zip(tried, expected, strict=True):
        for (have, spacing), (want, _) in zip(*(_results(program, j) for j in jobs), strict=True):
            least = 1e-5 * float(want.abs().median())
            if not torch.allclose(have, want, rtol=3 * spacing + 1e-5, atol=least):
                raise RuntimeError("its kernel disagreed with the 'torch' backend in a self-test")
