"""The tables through which one launch of a fused kernel reaches many tensors."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..storage import dither
from .batch import Batch, Program

Setting = tuple[int, tuple[float, ...]]
"""A step count, and the coefficients that go with it."""


class Columns:
    """The places in a job's row. The first are addresses of full-size tensors."""

    WEIGHT, GRAD = 0, 1

    def __init__(self, program: Program) -> None:
        count = len(program.formats)
        self.buffers = range(2, 2 + count)
        self.low = 2 + count
        self.tensor_count = self.low + (program.low_dtype is not None)
        self.scales = range(self.tensor_count, self.tensor_count + count)
        self.size, self.setting = self.scales.stop, self.scales.stop + 1
        self.width = self.setting + 1


class Table:
    """`rows` has one row per job. `settings` has the dither offsets, then the bits of the
    coefficients, for each distinct step and group.
    """

    def __init__(self, batch: Batch) -> None:
        self.columns = Columns(batch.program)
        self.staged: list[tuple[Tensor, Tensor, bool]] = []
        cells: list[int] = []
        for weight, grad, low, buffers, scales, *_ in batch.jobs:
            tensors = [weight, grad, *buffers] if low is None else [weight, grad, *buffers, low]
            if not all(map(Tensor.is_contiguous, tensors)) or grad.is_neg():
                tensors = self._stage(tensors)
            cells += map(Tensor.data_ptr, (*tensors, *scales))
            cells += (weight.numel(), 0)
        self.rows = np.array(cells, dtype=np.int64).reshape(len(batch.jobs), self.columns.width)
        self.sizes = self.rows[:, self.columns.size]
        self._weight_bytes = batch.program.weight_dtype.itemsize
        distinct: dict[Setting, int] = {}
        used = [distinct.setdefault((j.step, j.coefficients), len(distinct)) for j in batch.jobs]
        self.bind(self.rows[:, Columns.GRAD], list(distinct), used)

    def bind(self, grads: ArrayLike, settings: Sequence[Setting], used: ArrayLike) -> None:
        """Set what changes with each step: the gradients' addresses, and who uses which setting."""
        self.rows[:, Columns.GRAD], self.rows[:, self.columns.setting] = grads, used
        if not self.rows[self.sizes > 0, : self.columns.size].all():
            raise RuntimeError("A parameter, its gradient or its state has had its storage freed.")
        offsets = np.array([dither.offsets(step) for step, _ in settings], dtype=np.int32)
        with np.errstate(over="ignore"):
            numbers = np.array([numbers for _, numbers in settings], dtype=np.float32)
        self.settings = np.hstack([offsets, numbers.view(np.int32)])

    def _stage(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors in one dense layout, the weight's where it has one. Others get a stand-in."""
        strides = torch.empty_like(tensors[0], device="meta").stride()
        dense = []
        for column, tensor in enumerate(tensors):
            steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
            if tensor.is_neg() or any(size > 1 and have != want for size, have, want in steps):
                copy = tensor.new_empty_strided(tensor.shape, strides)
                self.staged.append((tensor, copy, column != Columns.GRAD))
                tensor = copy
            dense.append(tensor)
        return dense

    def chunks(self, size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Cut the jobs into chunks. An empty job gets one too, which writes its scales.

        Returns the first chunk of each job, followed by their total, and the job of each chunk.
        """
        counts = np.maximum(1, -(-self.sizes // size))
        jobs = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
        return np.concatenate([[0], np.cumsum(counts)]), jobs

    def weights_overlap(self) -> bool:
        """Whether two jobs share memory, so that they must not run at the same time."""
        used = self.rows[self.sizes > 0]
        used = used[np.argsort(used[:, Columns.WEIGHT])]
        ends = used[:, Columns.WEIGHT] + used[:, self.columns.size] * self._weight_bytes
        return bool((ends[:-1] > used[1:, Columns.WEIGHT]).any())

    def stand_ins_collide(self, batch: Batch) -> bool:
        """Whether a weight that is updated through a copy may share elements with another."""
        copied = {t.untyped_storage().data_ptr() for t, _, written in self.staged if written}
        if not copied:
            return False
        used = Counter(job.weight.untyped_storage().data_ptr() for job in batch.jobs)
        return any(used[address] > 1 for address in copied)

    def before_launch(self) -> None:
        for tensor, copy, _ in self.staged:
            copy.copy_(tensor)

    def after_launch(self) -> None:
        for tensor, copy, written in self.staged:
            if written:
                tensor.copy_(copy)
