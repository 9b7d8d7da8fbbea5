"""A batch on the GPU kernels. Nothing here waits for the device."""

import linecache
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...transaction import Work
from ..program import Program
from ..table import Table
from . import kernel, self_test
from .chunk import TILES_PER_CHUNK
from .schedule import Schedule


def options(program: Program, name: str, nvidia: bool, warp_size: int) -> dict[str, Any]:
    # NVIDIA's assembler would otherwise take more registers, which leaves fewer threads running.
    limit = {"maxnreg": 96} if program.blocked and name == "update" and nvidia else {}
    return limit | {
        "num_warps": kernel.threads(program, name) // warp_size,
        "enable_fp_fusion": False,  # The graph has fused what is to be fused.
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


def upload(arrays: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Contiguous arrays as int32 vectors on a device, in one transfer."""
    parts = [np.frombuffer(array, np.int32) for array in arrays]
    tensor = torch.from_numpy(np.concatenate(parts))
    if device.type != "cpu":
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    return list(tensor.split_with_sizes(list(map(len, parts))))


class TritonLaunch:
    def __init__(self, table: Table) -> None:
        self.table, self._device, on_gpu = table, table.device, table.device.type == "cuda"
        nvidia = on_gpu and not torch.version.hip
        self._kernels = kernels(table.program, nvidia)
        warp_size = torch.cuda.get_device_properties(table.device).warp_size if on_gpu else 32
        self._options = partial(options, table.program, nvidia=nvidia, warp_size=warp_size)
        self._schedule = schedule = Schedule(table)
        self._rescales = schedule.chunks if table.program.rescaled else len(table.rows)
        self._lasting: list[Tensor] = []
        """The schedule's arrays on the device, and room for the shifts, from the first start on."""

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
            self._kernels[name][(stop - first,)](*self._arguments, first, **self._options(name))
        return []

    def start(self) -> Work:
        return self.start_together([self])

    @staticmethod
    def start_together(launches: Sequence["TritonLaunch"]) -> Work:
        """Start several launches with one upload of their tables."""
        # The rows go first, since each has a whole number of int64s, which must be aligned.
        rows = [launch.table.rows for launch in launches]
        others = [array for launch in launches for array in launch._unsent()]
        sent = upload([*rows, *others], launches[0]._device)
        rest = iter(sent[len(rows) :])
        pairs = zip(launches, sent, strict=False)
        return [item for launch, own in pairs for item in launch._start(own, rest)]

    def _unsent(self) -> list[Any]:
        return [self.table.settings, *(() if self._lasting else self._schedule.arrays)]

    def _start(self, rows: Tensor, sent: Iterator[Tensor]) -> Work:
        """`sent` yields the device's copies of the arrays that `_unsent` listed."""
        schedule, program = self._schedule, self.table.program
        settings, *arrays = islice(sent, len(self._unsent()))
        peak_count = len(self.table.rows) * program.peak_count
        if arrays:
            tiles = schedule.chunks * TILES_PER_CHUNK if program.rescaled else 1
            shifts = self._scratch(torch.empty, torch.int8, peak_count, tiles * program.peak_count)
            self._lasting = [*arrays, *shifts]
        claims = schedule.chunks * len(kernel.KERNELS)
        peaks, taken, unusual = self._scratch(
            torch.zeros, torch.int32, peak_count, claims, schedule.chunks
        )
        self.peaks = peaks.view(torch.float32)
        self._arguments = [rows.view(torch.int64), settings, peaks, taken, unusual, *self._lasting]
        return [partial(self._launch, *each) for each in schedule.launches]

    def finish(self) -> Work:
        if not self.table.program.has_scales:
            return []
        return [partial(self._launch, "rescale", 0, self._rescales)]
