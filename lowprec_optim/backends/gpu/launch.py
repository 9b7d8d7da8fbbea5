"""A batch on the GPU kernels. Nothing here waits for the device."""

import linecache
import os
from contextlib import AbstractContextManager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from ..batch import SLOTS, Batch, Program
from ..table import Table
from . import kernel, trial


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
    trial.compare(TritonLaunch, program, device)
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
        self._arguments: list[Tensor] = []

    def _upload(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _launch(self, name: str, first: int, stop: int) -> None:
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

    def _edges(self) -> NDArray[np.int32]:
        """The last chunk of each job that ends inside a block, and all of a misaligned one's."""
        table = self.table
        misaligned = np.asarray((table.rows[:, : table.columns.tensor_count] % 16).any(axis=1))
        edges = misaligned[self._chunk_jobs]
        edges[self._first_chunks[1:][table.sizes % kernel.BLOCK > 0] - 1] = True
        return np.flatnonzero(edges).astype(np.int32)

    def start(self) -> Tensor:
        table, device, chunks = self.table, self._device, len(self._chunk_jobs)
        peaks = torch.zeros(len(table.rows), SLOTS, dtype=torch.int32, device=device)
        edges = self._edges()
        arrays: list[NDArray[Any]] = [
            table.rows,
            table.settings,
            self._chunk_jobs,
            self._first_chunks,
        ]
        self._arguments = [
            *map(self._upload, arrays),
            peaks,
            torch.empty_like(peaks, dtype=torch.int8),
            torch.empty(chunks, kernel.BLOCKS_PER_CHUNK, SLOTS, dtype=torch.int8, device=device),
            self._upload(np.append(edges, np.int32(0))),  # Never empty.
        ]
        table.before_launch()
        bounds = self._first_chunks if self._apart else np.array([0, chunks])
        for chunk_span, edge_span in zip(
            pairwise(bounds), pairwise(np.searchsorted(edges, bounds)), strict=True
        ):
            self._launch("update", *chunk_span)
            self._launch("update_edges", *edge_span)
        return peaks.view(torch.float32)

    def finish(self) -> None:
        self._launch("settle", 0, len(self._chunk_jobs))
        self._arguments = []
        self.table.after_launch()
