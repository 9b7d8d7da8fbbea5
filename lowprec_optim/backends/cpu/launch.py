"""A batch on the CPU kernel."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..batch import SLOTS, Batch, Program
from ..table import Table
from . import kernel, threads
from .compiler import compiled
from .kernel import Task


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
        first_chunks, chunk_jobs = table.chunks(kernel.CHUNK)
        jobs, chunks = len(batch.jobs), len(chunk_jobs)
        self._arrays: dict[Task, NDArray[Any]] = {
            Task.ROWS: table.rows,
            Task.CHUNK_JOBS: chunk_jobs,
            Task.FIRST_CHUNKS: first_chunks,
            Task.PEAKS: np.empty((jobs, SLOTS), np.float32),
            Task.TRIALS: np.empty((jobs, SLOTS), np.int8),
            Task.SHIFTS: np.empty((chunks, kernel.BLOCKS_PER_CHUNK, SLOTS), np.int8),
        }
        self._task = np.zeros(len(Task), np.int64)
        self._task[Task.CHUNK_COUNT] = chunks
        for field, array in self._arrays.items():
            self._task[field] = array.ctypes.data
        self._alone = table.sizes.sum() <= kernel.CHUNK or table.weights_overlap()

    def _run(self, phase: int) -> None:
        self._task[Task.NEXT_CHUNK], self._task[Task.PHASE] = 0, phase
        threads.run(
            self._kernel, self._task.ctypes.data, 1 if self._alone else torch.get_num_threads()
        )

    def start(self) -> Tensor:
        self.table.before_launch()
        self._task[Task.SETTINGS] = self.table.settings.ctypes.data
        self._arrays[Task.PEAKS].fill(0)
        self._run(kernel.UPDATE)
        return torch.from_numpy(self._arrays[Task.PEAKS])

    def finish(self) -> None:
        self._run(kernel.SETTLE)
        self.table.after_launch()
