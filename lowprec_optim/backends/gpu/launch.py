"""A batch on the GPU kernels. Nothing here waits for the device."""

import linecache
import os
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from ...formats.base import Extent
from ...transaction import Work
from ..program import Batch, Program
from ..table import Table
from . import kernel, self_test


def options(warp_size: int) -> dict[str, Any]:
    return {
        "num_warps": kernel.THREADS // warp_size,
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
        self._first_chunks, chunk_jobs = self.table.chunks(kernel.CHUNK)
        self._chunk_jobs = chunk_jobs.astype(np.int32)
        self._apart = self.table.weights_overlap()

    def _upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _launch(self, name: str, first: int, stop: int) -> Work:
        # The interpreter computes with numpy, which would warn of what IEEE defines.
        interpreted = self._device.type == "cpu"
        context: AbstractContextManager[Any] = (
            np.errstate(all="ignore") if interpreted else torch.cuda.device(self._device)
        )
        if stop > first:
            with context:
                self._kernels[name][(int(stop - first),)](
                    *self._arguments, int(first), **self._options
                )
        return []

    def _edges(self) -> NDArray[np.int32]:
        """The last chunk of each job that ends inside a tile, and all of a misaligned one's."""
        table = self.table
        places = [table.columns[key] for key in table.program.keys(Extent.ELEMENT)]
        misaligned = np.asarray((table.rows[:, places] % 16).any(axis=1))
        edges = misaligned[self._chunk_jobs]
        edges[self._first_chunks[1:][table.sizes % kernel.TILE > 0] - 1] = True
        return np.flatnonzero(edges).astype(np.int32)

    def start(self) -> Work:
        table, chunks, edges = self.table, len(self._chunk_jobs), self._edges()
        jobs, moments = len(table.rows), table.program.peak_count
        peaks = torch.zeros(jobs * moments, dtype=torch.int32, device=self._device)
        self.peaks = peaks.view(torch.float32)
        arrays: list[Any] = [table.rows, table.settings, self._chunk_jobs, self._first_chunks]
        self._arguments = [
            *map(self._upload, arrays),
            peaks,
            peaks.new_zeros(chunks, len(kernel.KERNELS)),
            torch.empty_like(peaks, dtype=torch.int8),
            peaks.new_empty(chunks * kernel.TILES_PER_CHUNK * moments, dtype=torch.int8),
            self._upload(np.append(edges, np.int32(0))),  # Never empty.
        ]
        bounds = self._first_chunks if self._apart else np.array([0, chunks])
        spans = zip(pairwise(bounds), pairwise(np.searchsorted(edges, bounds)), strict=True)
        return [
            partial(self._launch, name, *span)
            for both in spans
            for name, span in zip(("update", "update_edges"), both, strict=True)
        ]

    def finish(self) -> Work:
        chunks = len(self._chunk_jobs) * self.table.program.has_scales
        return [partial(self._launch, "rescale", 0, chunks)]
