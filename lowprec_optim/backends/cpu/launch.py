"""A batch on the CPU kernel."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...storage.dither import SLOTS
from ..batch import Batch, Program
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
        self._table = table = Table(batch)
        jobs, first_chunks = len(batch.jobs), table.blocks(kernel.CHUNK)
        chunks = int(first_chunks[-1])
        self._arrays: dict[Task, NDArray[Any]] = {
            Task.ROWS: table.rows,
            Task.SETTINGS: table.settings,
            Task.CHUNK_JOBS: np.repeat(np.arange(jobs, dtype=np.int64), np.diff(first_chunks)),
            Task.FIRST_CHUNKS: first_chunks,
            Task.PEAKS: np.zeros((jobs, SLOTS), np.float32),
            Task.TRIALS: np.empty((jobs, SLOTS), np.int8),
            Task.SHIFTS: np.empty((chunks, kernel.BLOCKS_PER_CHUNK, SLOTS), np.int8),
        }
        self._task = np.zeros(len(Task), np.int64)
        self._task[Task.CHUNK_COUNT] = chunks
        for field, array in self._arrays.items():
            self._task[field] = array.ctypes.data
        alone = table.sizes.sum() <= kernel.CHUNK or table.weights_overlap()
        self._threads = 1 if alone else torch.get_num_threads()

    def _run(self, phase: int) -> None:
        self._task[Task.NEXT_CHUNK], self._task[Task.PHASE] = 0, phase
        threads.run(self._kernel, self._task.ctypes.data, self._threads)

    def start(self) -> Tensor:
        self._table.before_launch()
        self._run(kernel.UPDATE)
        return torch.from_numpy(self._arrays[Task.PEAKS])

    def finish(self) -> None:
        self._run(kernel.SETTLE)
        self._table.after_launch()
