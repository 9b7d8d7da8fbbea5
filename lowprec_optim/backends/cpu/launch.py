"""A batch on the CPU kernel."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...transaction import Work, Write
from ..program import Program
from ..table import Table
from . import kernel, threads
from .chunk import CHUNK, Field, tile_size
from .compiler import compiled

_Argument: Any = ctypes.c_int64 * len(Field)


def prepare(program: Program, device: torch.device) -> type["CpuLaunch"]:
    """Compile the kernel, or raise why it cannot run."""
    if device.type != "cpu":
        raise RuntimeError("it runs only on the CPU")
    compiled(program)
    return CpuLaunch


class CpuLaunch:
    def __init__(self, table: Table) -> None:
        self.table, self._kernel = table, compiled(table.program)
        first_chunks, chunk_jobs = table.chunks(CHUNK)
        jobs, chunks, moments = len(table.rows), len(chunk_jobs), table.program.peak_count
        self._arrays: dict[Field, NDArray[Any]] = {
            Field.ROWS: table.rows,
            Field.CHUNK_JOBS: chunk_jobs,
            Field.FIRST_CHUNKS: first_chunks,
            Field.PEAKS: np.empty((jobs, moments), np.float32),
            Field.FIRST_SHIFTS: np.empty((jobs, moments), np.int8),
            Field.SHIFTS: np.empty((chunks, CHUNK // tile_size(table.program), moments), np.int8),
        }
        self.peaks = torch.from_numpy(self._arrays[Field.PEAKS])
        self._argument = _Argument()
        self._argument[Field.CHUNK_COUNT] = chunks
        for field, array in self._arrays.items():
            self._argument[field] = array.ctypes.data
        self._clearing = Write(self._arrays[Field.PEAKS].fill, 0)
        self._one_thread = table.sizes.sum() <= CHUNK or table.weights_overlap()

    def _run(self, which: int) -> Work:
        argument, settings = _Argument.from_buffer_copy(self._argument), self.table.settings
        argument[Field.PASS], argument[Field.SETTINGS] = which, settings.buffer_info()[0]
        argument.owners = self, settings  # Keeps the arrays alive until the work has run.
        return threads.run(
            self._kernel, argument, 1 if self._one_thread else torch.get_num_threads()
        )

    def start(self) -> Work:
        return [self._clearing, *self._run(kernel.UPDATE)]

    @staticmethod
    def start_together(launches: Sequence["CpuLaunch"]) -> Work:
        return [item for launch in launches for item in launch.start()]

    def finish(self) -> Work:
        return self._run(kernel.RESCALE) if self.table.program.has_scales else []
