"""A batch on the CPU kernel."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...transaction import Work, Write
from ..program import Batch, Program
from ..table import Table
from . import kernel, threads
from .chunk import CHUNK, TILE, Task
from .compiler import compiled

_Task: Any = ctypes.c_int64 * len(Task)


def prepare(program: Program, device: torch.device) -> type["NumbaLaunch"]:
    """Compile the kernel, or raise why it cannot run."""
    if device.type != "cpu":
        raise RuntimeError("it runs only on the CPU")
    compiled(program)
    return NumbaLaunch


class NumbaLaunch:
    def __init__(self, batch: Batch) -> None:
        self._kernel = compiled(batch.program)
        self.table = table = Table(batch)
        first_chunks, chunk_jobs = table.chunks(CHUNK)
        jobs, chunks, moments = len(batch.jobs), len(chunk_jobs), batch.program.peak_count
        self._arrays: dict[Task, NDArray[Any]] = {
            Task.ROWS: table.rows,
            Task.CHUNK_JOBS: chunk_jobs,
            Task.FIRST_CHUNKS: first_chunks,
            Task.PEAKS: np.empty((jobs, moments), np.float32),
            Task.FIRST_SHIFTS: np.empty((jobs, moments), np.int8),
            Task.SHIFTS: np.empty((chunks, CHUNK // TILE, moments), np.int8),
        }
        self.peaks = torch.from_numpy(self._arrays[Task.PEAKS])
        self._task = _Task()
        self._task[Task.CHUNK_COUNT] = chunks
        for field, array in self._arrays.items():
            self._task[field] = array.ctypes.data
        self._clearing = Write(self._arrays[Task.PEAKS].fill, 0)
        self._one_thread = table.sizes.sum() <= CHUNK or table.weights_overlap()

    def _run(self, which: int) -> Work:
        task, settings = _Task.from_buffer_copy(self._task), self.table.settings
        task[Task.PASS], task[Task.SETTINGS] = which, settings.buffer_info()[0]
        task.owners = self, settings  # Keeps the arrays alive until the work has run.
        return threads.run(self._kernel, task, 1 if self._one_thread else torch.get_num_threads())

    def start(self) -> Work:
        return [self._clearing, *self._run(kernel.UPDATE)]

    @staticmethod
    def start_together(launches: Sequence["NumbaLaunch"]) -> Work:
        return [item for launch in launches for item in launch.start()]

    def finish(self) -> Work:
        return self._run(kernel.RESCALE) if self.table.program.has_scales else []
