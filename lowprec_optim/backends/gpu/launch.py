"""A batch on the GPU kernels. Nothing here waits for the device."""

import linecache
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from ...transaction import Work
from ..program import Batch, Program
from ..table import Table
from . import kernel, self_test
from .schedule import Schedule, addresses
from .tiles import THREADS


def options(warp_size: int) -> dict[str, Any]:
    return {
        "num_warps": THREADS // warp_size,
        "enable_fp_fusion": False,  # So that a rule rounds alike in all of its kernels.
        "sanitize_overflow": False,  # The dither counts on integers that wrap around.
    }


@cache
def kernels(program: Program, nvidia: bool) -> dict[str, Any]:
    """`kernel.KERNELS`, as Triton functions."""
    text = kernel.source(program, nvidia)
    # Triton asks `inspect` for a function's source, which then finds it here.
    name = f"lowprec_optim_{xxhash.xxh3_64_hexdigest(text.encode())}.py"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": name.removesuffix(".py")}
    exec(compile(text, name, "exec"), namespace)
    return namespace


@cache
def prepare(program: Program, device: torch.device) -> type["TritonLaunch"]:
    """Compile the kernels and try them out, or raise why they cannot run."""
    if device.type != ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        raise RuntimeError("it runs on CUDA and ROCm, or with TRITON_INTERPRET=1 on the CPU")
    self_test.compare(TritonLaunch, program, device)
    return TritonLaunch


class TritonLaunch:
    def __init__(self, batch: Batch) -> None:
        self._device, on_gpu = batch.device, batch.device.type == "cuda"
        self._kernels = kernels(batch.program, on_gpu and not torch.version.hip)
        self._options = options(
            torch.cuda.get_device_properties(batch.device).warp_size if on_gpu else 32
        )
        self.table = Table(batch)
        self._scheduled: tuple[Schedule, list[Tensor], list[Tensor]] | None = None
        """The schedule, its arrays on the device, and room for the shifts."""

    def _upload(self, arrays: list[NDArray[Any]]) -> list[Tensor]:
        """Arrays as int32 vectors on the device, in one transfer."""
        parts = [array.reshape(-1).view(np.int32) for array in arrays]
        tensor = torch.from_numpy(np.concatenate(parts))
        if self._device.type != "cpu":
            tensor = tensor.pin_memory().to(self._device, non_blocking=True)
        return list(tensor.split_with_sizes(list(map(len, parts))))

    def _scratch(
        self, make: Callable[..., Tensor], dtype: torch.dtype, *sizes: int
    ) -> list[Tensor]:
        return list(make(sum(sizes), dtype=dtype, device=self._device).split_with_sizes(sizes))

    def _launch(self, name: str, first: int, stop: int) -> Work:
        # The interpreter computes with numpy, which would warn of what IEEE defines.
        interpreted = self._device.type == "cpu"
        context: AbstractContextManager[Any] = (
            np.errstate(all="ignore") if interpreted else torch.cuda.device(self._device)
        )
        with context:
            self._kernels[name][(stop - first,)](*self._arguments, first, **self._options)
        return []

    def start(self) -> Work:
        table, scheduled = self.table, self._scheduled
        jobs, moments = len(table.rows), table.program.peak_count
        if scheduled and np.array_equal(scheduled[0].addresses, addresses(table)):
            schedule, arrays, shifts = scheduled
            rows, settings = self._upload([table.rows, table.settings])
        else:
            schedule = Schedule(table)
            rows, settings, *arrays = self._upload([table.rows, table.settings, *schedule.arrays])
            tiles = schedule.chunks * kernel.TILES_PER_CHUNK if table.program.rescaled else 1
            shifts = self._scratch(torch.empty, torch.int8, jobs * moments, tiles * moments)
            self._scheduled = schedule, arrays, shifts
        claims = schedule.chunks * len(kernel.KERNELS)
        peaks, taken = self._scratch(torch.zeros, torch.int32, jobs * moments, claims)
        self.peaks = peaks.view(torch.float32)
        self._arguments = [rows.view(torch.int64), settings, *arrays, peaks, taken, *shifts]
        self._rescales = schedule.chunks if table.program.rescaled else jobs
        return [partial(self._launch, *each) for each in schedule.launches]

    def finish(self) -> Work:
        if not self.table.program.has_scales:
            return []
        return [partial(self._launch, "rescale", 0, self._rescales)]
