"""The one way to run jobs, in two halves.

Creating `Launches` prepares everything on the host, and changes no state. The work that its methods
return then launches on the device.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats.base import Extent
from ..tensors import memory, pieces, shards
from ..transaction import Work, Write, run_now
from .program import WEIGHT, Job, Launch, Program, Send, send
from .runner import Backend
from .table import FusedLaunch, Table, row_of


class BatchKey(NamedTuple):
    """What the jobs of one batch have in common."""

    program: Program
    device: torch.device
    backend: Backend
    process_groups: tuple[Any, ...] = ()
    """The groups across which the jobs share their scales."""


def needing_copies(program: Program, job: Job, fused: bool) -> list[str]:
    """The keys of the tensors that a backend cannot take as they are. No backend takes a subclass,
    and a fused kernel takes only tensors whose elements are in the same order as the state's.
    """
    keys, tensors = program.keys(Extent.ELEMENT), job.tensors
    if not fused:
        return [key for key in keys if not memory.addressable(tensors[key])]
    weight, memory_format = tensors[WEIGHT], program.memory_format
    return [key for key in keys if not pieces.dense_like(tensors[key], weight, memory_format)]


class Launches:
    """Some batches that are ready to run. A step is `start`, then `agree` across ranks, then
    `finish`. Batches of a fused kernel can run again, after their tables have been bound anew.
    """

    def __init__(self, jobs: Iterable[tuple[BatchKey, Job]] = (), send: Send = send) -> None:
        self.fused: list[FusedLaunch] = []
        self._all: list[tuple[Launch, BatchKey]] = []
        self._copying_back: list[Write] = []
        self._batches: dict[BatchKey, list[Job]] = {}
        for key, job in jobs:
            self._batches.setdefault(key, []).append(self._with_copies(key, job))
        for key, batch in self._batches.items():
            if key.backend.fused:
                table = Table(key.program, key.device, [row_of(key.program, job) for job in batch])
                table.bind_jobs(batch)
                self._add_table(key, table)
            else:
                launches = key.backend.launch(key.program, batch, bool(key.process_groups), send)
                self._all += ((launch, key) for launch in launches)

    @classmethod
    def of_table(cls, key: BatchKey, table: Table) -> "Launches":
        """One fused batch. The caller keeps the tensors behind the table's addresses alive."""
        launches = cls()
        launches._add_table(key, table)
        return launches

    def _add_table(self, key: BatchKey, table: Table) -> None:
        self.fused.append(launch := key.backend.launch(table))
        self._all.append((launch, key))

    def _with_copies(self, key: BatchKey, job: Job) -> Job:
        weight, memory_format, copies = job.tensors[WEIGHT], key.program.memory_format, {}
        for name in needing_copies(key.program, job, key.backend.fused):
            tensor = job.tensors[name]
            copies[name] = memory.empty_like(weight, tensor.dtype, memory_format).copy_(tensor)
            if name in key.program.written:
                self._copying_back.append(Write(tensor.copy_, copies[name]))
        return job._replace(tensors={**job.tensors, **copies})

    @property
    def is_sharded(self) -> bool:
        return any(key.process_groups for _, key in self._all)

    @property
    def peaks(self) -> list[tuple[Tensor, tuple[Any, ...]]]:
        """Once started: each launch's peaks, and the process groups that must agree on them."""
        return [(launch.peaks, key.process_groups) for launch, key in self._all]

    def finish(self) -> Work:
        """The second part of the step, after which every buffer matches its scale."""
        work: list[Any] = []
        for launch, _ in self._all:
            work += launch.finish()
        # A kernel has only addresses, so the last write is there to keep the tensors alive.
        return [*work, *self._copying_back, Write(id, self)]

    def run(self) -> None:
        """Take the whole step now. This is for jobs that write only to temporaries."""
        started = start([self])
        rest = [partial(agree, [self]), self.finish] if self.is_sharded else self.finish()
        run_now([*started, *rest])


def start(every: Sequence[Launches]) -> Work:
    """The first part of the step, which finds the peaks. Each device gets one upload of tables."""
    work: list[Any] = []
    fused: dict[torch.device, list[Any]] = {}
    for launches in every:
        for launch, key in launches._all:
            if key.backend.fused:
                fused.setdefault(key.device, []).append(launch)
            else:
                work += launch.start()
    for on_device in fused.values():
        work += on_device[0].start_together(on_device)
    return work


def agree(every: Sequence[Launches]) -> Work:
    """Replace the peaks of sharded tensors by their maximum over the ranks."""
    return shards.agreement([pair for each in every if each.is_sharded for pair in each.peaks])
