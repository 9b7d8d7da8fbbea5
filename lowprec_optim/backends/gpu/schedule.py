"""Which instance of which kernel takes each chunk. This holds while no weight or state moves."""

from itertools import pairwise

import numpy as np

from ..table import ROW, Table
from .chunk import ALIGNMENT, CHUNK, aligned_keys
from .kernel import KERNELS
from .tiles import VECTOR


class Schedule:
    """Chunks are numbered wave by wave, so that weights that share memory take turns."""

    def __init__(self, table: Table) -> None:
        waves, counts = table.waves(), table.chunk_counts(CHUNK)
        order = np.argsort(waves, kind="stable")
        jobs = np.repeat(order, counts[order])
        firsts = np.empty_like(counts)
        firsts[order] = np.cumsum(counts[order]) - counts[order]

        lengths = table.rows[:, table.columns[ROW]]
        addresses = table.rows[:, [table.columns[key] for key in aligned_keys(table.program)]]
        misaligned = np.asarray((addresses % ALIGNMENT).any(axis=1))
        # The first chunk of each job that has a tile which `update` leaves out.
        first_edges = np.where(misaligned, 0, np.where(lengths % VECTOR, lengths // CHUNK, counts))
        edges = np.flatnonzero(np.arange(len(jobs)) >= (firsts + first_edges)[jobs])

        self.chunks = len(jobs)
        self.arrays = [each.astype(np.int32) for each in (jobs, firsts, np.append(edges, 0))]
        """The arguments `chunk_jobs`, `first_chunks` and `edges`. None is empty."""
        bounds = np.searchsorted(waves[jobs], np.arange(waves.max() + 2))
        spans = pairwise(bounds.tolist()), pairwise(np.searchsorted(edges, bounds).tolist())
        self.launches = [
            (name, first, stop)
            for chunks, edges in zip(*spans, strict=True)
            for name, (first, stop) in zip(KERNELS, (chunks, chunks, edges), strict=False)
            if stop > first
        ]
        """Kernels, each with the range of its instances."""
