"""Many small jobs on the `torch` backend, in about as many operations as one takes.

The jobs' tensors are laid end to end and cut into blocks, whatever their formats. A block belongs
to one job, so what a job has once, such as a scale, becomes one more number for each block.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..formats import blocks, dither
from ..formats.base import Extent, Format, compute_dtype
from ..formats.bits import finite_size
from ..formats.blocks import BLOCK
from ..tensors import pieces
from ..torch_private import flatten, foreach_copy, unflatten, without_autocast
from ..transaction import Work, Write
from .program import WEIGHT, Job, Program, Send, to_device
from .torch_ops import TorchOps


def can_join(job: Job) -> bool:
    """torch cannot copy into a list that has an empty or a lazily negated tensor."""
    return bool(job.tensors[WEIGHT].numel()) and not any(map(Tensor.is_neg, job.tensors.values()))


def _blocks_of(rows: Sequence[tuple[int, int]]) -> Tensor:
    """Given the number and the length of each tensor's rows, four numbers for each block: its
    tensor's index, its index in that tensor, the position of its first element, and its length.
    """
    counts, lengths = np.array(rows).T
    per_row = -(-lengths // BLOCK)
    owner = np.repeat(np.arange(len(rows)), counts * per_row)
    index = np.arange(len(owner)) - np.searchsorted(owner, owner)
    length = np.minimum(BLOCK, lengths[owner] - index % per_row[owner] * BLOCK)
    return torch.from_numpy(np.stack([owner, index, length.cumsum() - length, length]))


class JoinedLaunch:
    """Jobs with one step count and the same coefficients. Each gets the bits that it gets alone."""

    def __init__(self, program: Program, jobs: Sequence[Job], send: Send) -> None:
        self._program, first, keys = program, jobs[0], program.keys(Extent.ELEMENT)
        self._tensors = {key: [job.tensors[key] for job in jobs] for key in program.tensors}
        if not program.blocked:  # The dither goes by an element's place in memory.
            views = (pieces.in_memory_order([job.tensors[key] for key in keys]) for job in jobs)
            self._tensors |= zip(keys, map(list, zip(*views, strict=True)), strict=True)
        weights, device = self._tensors[WEIGHT], first.tensors[WEIGHT].device
        rows = [blocks.rows(w.shape) if program.blocked else (1, w.numel()) for w in weights]
        self._owner, index, start, length = to_device(_blocks_of(rows), device).unsqueeze(-1)
        # A short block is filled with copies of its last element, which change no extreme.
        lanes = torch.arange(BLOCK, device=device).minimum(length - 1)
        self._positions, self._walk = start + lanes, dither.walk((index * BLOCK + lanes).int())
        dtype = compute_dtype(program.weight_dtype)
        self._coefficients = send(first.coefficients, dtype, device).unbind()
        self._offsets = send(dither.offsets(first.step), torch.int32, device).unbind()

    def _joined(self, key: str) -> Tensor:
        is_scalar = self._program.tensors[key].extent is Extent.TENSOR
        return (torch.stack if is_scalar else flatten)(self._tensors[key])

    def _writing(self, key: str, joined: Tensor) -> Write:
        return Write(foreach_copy, self._tensors[key], unflatten(joined, self._tensors[key]))

    def start(self) -> Work:
        with without_autocast():  # It would refuse to join tensors of the other 16-bit dtype.
            return self._step()

    def _step(self) -> Work:
        """All of the step, since no other rank has a say in the peaks."""
        program, count = self._program, len(self._tensors[WEIGHT])
        indices = {
            Extent.ELEMENT: self._positions,
            Extent.TENSOR: self._owner,
            Extent.BLOCK: (..., None),
        }
        joined = {key: self._joined(key) for key in program.tensors}
        tensors = {key: joined[key][indices[spec.extent]] for key, spec in program.tensors.items()}
        _, values = update = program.advance(tensors, self._coefficients)
        self.peaks = self._walk.new_zeros((program.peak_count, count), dtype=torch.float32)
        shifts: dict[Format, Tensor] = {}
        scales = {key: torch.ones_like(joined[key]) for key in program.unit_scales}
        for fmt, peaks in zip(program.rescaled, self.peaks, strict=False):
            of_blocks = fmt.bounded(finite_size(values[fmt.buffer.name]).amax(dim=1))
            peaks.scatter_reduce_(0, self._owner.flatten(), of_blocks, "amax")
            shift = fmt.final_shift(peaks, fmt.first_shift(joined[fmt.scale_key]))
            shifts[fmt], scales[fmt.scale_key] = shift[self._owner], fmt.scale(shift)
        results = program.encode(update, tensors, TorchOps(self._walk, self._offsets, shifts))
        # The joined tensors are copies, and so can take the results.
        for key, result in results.items():
            if key not in scales:
                joined[key][indices[program.tensors[key].extent]] = result
        return [self._writing(key, scales.get(key, joined[key])) for key in program.written]

    def finish(self) -> Work:
        return []
