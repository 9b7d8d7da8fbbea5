"""The `torch` backend: plain tensor operations, for any device.

Nothing here reads a value back from the device, and every number that changes between steps
reaches it as a tensor, so XLA compiles a step once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..storage import buffers, chunks, codec, dither, scales, weights, xla
from ..storage.bits import wrap
from ..storage.formats import compute_dtype
from .batch import SLOTS, Batch, Job


def on_device(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """0-dim tensors, sent in one transfer that does not wait for the device."""
    sent = torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)
    return list(sent.unbind())


def _indices(like: Tensor) -> Tensor:
    if xla.on_xla(like):
        return xla.indices(like)
    return torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)


class _Piece(NamedTuple):
    start: int
    weight: Tensor
    low: Tensor | None
    buffers: Sequence[Tensor]
    master: Tensor
    values: list[Tensor]


class TorchLaunch:
    """Looks before it writes. A tensor in several pieces or shards is computed twice for that."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._formats = batch.program.formats
        self._scaled = [slot for slot, fmt in enumerate(self._formats) if fmt.scaled]
        self._dtype = compute_dtype(batch.program.weight_dtype)
        self._coefficients = {
            numbers: on_device(numbers, self._dtype, batch.device)
            for numbers in {job.coefficients for job in batch.jobs}
        }
        self._offsets = {
            step: on_device(dither.offsets(step), torch.int32, batch.device)
            for step in {job.step for job in batch.jobs}
        }
        self._peaks: Tensor | None = None

    def start(self) -> Tensor | None:
        jobs, device = self._batch.jobs, self._batch.device
        if self._batch.process_groups:
            self._peaks = torch.zeros(len(jobs), SLOTS, dtype=torch.float32, device=device)
            for job, row in zip(jobs, self._peaks, strict=True):
                for slot, peak in zip(self._scaled, self._look(self._advance(job)), strict=True):
                    row[slot] = peak
            return self._peaks
        for job in jobs:
            if job.weight.numel() <= chunks.limit(job.weight):
                pieces = list(self._advance(job))
                self._write(job, pieces, self._look(pieces))
            else:
                self._write(job, self._advance(job), self._look(self._advance(job)))
        return None

    def finish(self) -> None:
        if self._peaks is not None:
            for job, row in zip(self._batch.jobs, self._peaks, strict=True):
                self._write(job, self._advance(job), [row[slot] for slot in self._scaled])

    def _advance(self, job: Job) -> Iterator[_Piece]:
        program, k = self._batch.program, self._coefficients[job.coefficients]
        pairs = zip(job.scales, self._formats, strict=True)
        units = [scales.unit(scale.to(self._dtype), fmt) for scale, fmt in pairs]
        lows = [] if job.low is None else [job.low]
        for start, (weight, grad, *stored) in chunks.pieces(
            job.weight, job.grad, *job.buffers, *lows
        ):
            low = stored.pop() if lows else None
            master, values = program.advance(weight, grad, low, stored, units, k)
            for slot in self._scaled:
                values[slot] = codec.bounded(values[slot], self._formats[slot])
            yield _Piece(start, weight, low, stored, master, values)

    def _look(self, pieces: Iterable[_Piece]) -> list[Tensor]:
        """The peak of each scaled moment."""
        if not self._scaled:
            return []
        device = self._batch.device
        peaks = [buffers.largest([], device) for _ in self._scaled]
        for piece in pieces:
            for place, slot in enumerate(self._scaled):
                peaks[place] = buffers.largest([peaks[place], piece.values[slot]], device)
        return peaks

    def _write(self, job: Job, pieces: Iterable[_Piece], peaks: Sequence[Tensor]) -> None:
        formats, offsets = self._formats, self._offsets[job.step]
        shifts = {
            slot: scales.settle(peak, scales.trial(job.scales[slot], formats[slot]), formats[slot])
            for slot, peak in zip(self._scaled, peaks, strict=True)
        }
        for piece in pieces:
            weight = piece.weight
            walk = dither.walk(_indices(weight) + wrap(piece.start))
            for slot, (buffer, value) in enumerate(zip(piece.buffers, piece.values, strict=True)):
                if slot in shifts:
                    phase = walk + offsets[dither.MOMENT_STREAM]
                    value = codec.encode(value, shifts[slot], phase, formats[slot])
                buffer.copy_(value)
            phase = walk + offsets[dither.WEIGHT_STREAM]
            high, low = weights.narrow(
                piece.master, phase, weight.dtype, self._batch.program.low_dtype
            )
            weight.copy_(high)
            if piece.low is not None and low is not None:
                piece.low.copy_(low)
        for slot, scale in enumerate(job.scales):
            if slot in shifts:
                scale.copy_(scales.from_shift(shifts[slot], formats[slot]))
            else:
                scale.fill_(1.0)
