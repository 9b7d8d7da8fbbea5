"""A parameter's summed gradient in 8 bits, and the operations that need no dense copy of it."""

import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..backends import packing
from ..backends.driver import BatchKey, Launches
from ..backends.program import WEIGHT, Job, Program
from ..backends.runner import Runner
from ..formats import dither, gradient
from ..formats.base import GRAD, Tensors
from ..formats.gradient import GRAD_UNIT
from ..tensors import memory
from .norms import local_norm

_ROUNDINGS_PER_STEP = 2**20


class Kernels:
    """Runs the packing programs for one optimizer. Each shape's table is made only once."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._lock = runner, threading.RLock()
        self._launches: dict[object, Launches] = {}

    def run(self, program: Program, dense: Tensor, packed: Tensors, seed: int = 0) -> None:
        """All tensors are contiguous. `seed` chooses the dither, as a step count does."""
        if not dense.numel():
            return
        tensors, key = {WEIGHT: dense, **packed}, (program, dense.device, dense.shape)
        with self._lock, torch.no_grad():
            if launches := self._launches.get(key):
                addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
                launches.fused[0].table.bind(addresses, [(seed, ())])
            else:
                backend = self._runner.choose(program, dense.device, addressable=True)
                batch_key, job = BatchKey(program, dense.device, backend), Job(tensors, seed, ())
                launches = Launches([(batch_key, job)])
                if backend.fused:  # The table is kept without the job, which holds the tensors.
                    launches = Launches.of_table(batch_key, launches.fused[0].table)
                    self._launches[key] = launches
            launches.run()


class PackedSum:
    """This rank's shard of one gradient. It starts as zeros.

    Each rounding needs a dither of its own, which must be the same again after a resume. So the
    dither follows from the parameter's step count, and from how many roundings there have been.
    """

    @torch.inference_mode(False)
    def __init__(self, like: Tensor, kernels: Kernels, step: int) -> None:
        self.kernels, self.meta = kernels, torch.empty_like(like, device="meta")
        """`meta` has the shape and strides of a dense copy. The codes are always row-major."""
        self._tensors = {
            key: torch.zeros(spec.shape(like.shape), dtype=spec.dtype, device=like.device)
            for key, spec in gradient.SPECS.items()
        }
        self.step = step
        """The parameter's step count."""
        self._additions = self._overwrites = 0
        self._pending_min: float | None = None

    @property
    def tensors(self) -> Tensors:
        """The codes and the units. They only ever change in place."""
        if self._pending_min is not None:
            self.clamp_max(math.inf)
        return self._tensors

    def add(self, dense: Tensor) -> None:
        self._additions += 1
        self._accumulate(dense, 2 * self._additions)

    def overwrite(self, dense: Tensor) -> None:
        """Replicas that write the same values get the same codes, however many micro-batches each
        has added before.
        """
        dense = memory.readable(dense)  # It may be a view of this very sum.
        self._overwrites += 1
        self._clear()
        self._accumulate(dense, 2 * self._overwrites + 1)

    def zero(self) -> None:
        self._clear()
        self._additions = self._overwrites = 0

    def multiply(self, factor: Tensor | float) -> None:
        self.tensors[GRAD_UNIT].mul_(factor)

    def clamp_min(self, least: float) -> None:
        """This is deferred, since `clip_grad_value_` clamps from above next. Rounding in between,
        on the grid of the unclipped peak, would carry elements past the lower limit again.
        """
        self._pending_min = least if self._pending_min is None else max(least, self._pending_min)

    def clamp_max(self, most: float) -> None:
        least, self._pending_min = self._pending_min, None
        self.overwrite(self.dense(torch.float32).clamp_(least, most))

    def norm(self, order: float = 2) -> Tensor:
        """The vector norm in fp32. The order must be positive."""
        vector_norm = torch.linalg.vector_norm
        norms = [local_norm(p) if order == 2 else vector_norm(p, order) for _, p in self._pieces()]
        result: Tensor = vector_norm(torch.stack(norms), order)
        return result

    def dense(self, dtype: torch.dtype) -> Tensor:
        result = torch.empty_like(self.meta, dtype=dtype, device=self.tensors[GRAD].device)
        for rows, piece in self._pieces():
            result[rows] = piece
        return result

    def _clear(self) -> None:
        for tensor in self.tensors.values():
            tensor.zero_()

    def _accumulate(self, dense: Tensor, rounding: int) -> None:
        dense = memory.readable(dense.detach()).resolve_neg().contiguous()
        dense = dense.float() if dense.dtype == torch.float64 else dense
        seed = dither.independent_seed(self.step * _ROUNDINGS_PER_STEP + rounding)
        self.kernels.run(packing.accumulation(dense.dtype), dense, self.tensors, seed)

    def _pieces(self) -> Iterator[tuple[Any, Tensor]]:
        """Some rows at a time, with their index. Each piece is written over by the next."""
        codes = self.tensors[GRAD]
        limit = 2**21 if codes.is_cpu else 2**24
        indices: list[Any] = [...]
        if codes.ndim > 1 and codes.numel() > limit:
            height = max(1, limit * len(codes) // codes.numel())
            indices = [slice(row, row + height) for row in range(0, len(codes), height)]
        scratch = torch.empty_like(codes[indices[0]], dtype=torch.float32)
        for rows in indices:
            packed = {key: tensor[rows] for key, tensor in self.tensors.items()}
            piece = scratch if rows is ... else scratch[: len(packed[GRAD])]
            self.kernels.run(packing.UNPACKING, piece, packed)
            yield rows, piece
