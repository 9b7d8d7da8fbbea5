"""Which blocks of a tensor to follow, and how many others each of them stands for.

Blocks are sorted into strata by how far they lie below the largest. Every stratum is sampled,
however few blocks it has, so the sample holds the tensor's peak and its rarest rows. Blocks that
are all zero have no error, and no stratum.
"""

import numpy as np
from numpy.typing import NDArray

from ..grid import Integers

BUDGET = 256
"""The blocks that are shared out among all tensors, on top of those that each needs at least."""
_MOST = 96
_IDLE = -1


def counts(populations: list[int]) -> list[int]:
    """How many blocks of each tensor to follow, given how many blocks each has."""
    quotas = np.sqrt(populations)
    quotas = quotas * (BUDGET / max(1.0, quotas.sum()))
    least = np.where(np.array(populations) < 256, 2, 4)
    return np.minimum(np.clip(quotas.astype(int), least, _MOST), populations).tolist()  # type: ignore[no-any-return]


def _strata(sizes: NDArray[np.float32], count: int) -> Integers:
    """Each block's stratum, from 0: the top octave, then bands that are as narrow as `count`
    samples allow.
    """
    active = (sizes > 0) & (sizes < np.inf)
    bits = np.where(active, sizes, 0).view(np.int32)  # Nearly a logarithm.
    depths = (bits.max() - bits) >> 23
    present, width = np.flatnonzero(np.bincount(depths[active])), 2
    while len(np.unique(-(-present // width))) > max(2, count // 2):
        width += 1
    return np.where(active, (-(-np.arange(256) // width))[depths], _IDLE)


class StratifiedSample:
    def __init__(self, count: int, seed: int) -> None:
        self.blocks = np.zeros(count, np.int64)
        self._chosen_in = np.full(count, -1)
        """The round of sampling that chose each block. Older blocks have built up more error."""
        self._rounds, self._random = 0, np.random.default_rng(seed)

    def resample(self, sizes: NDArray[np.float32]) -> tuple[Integers, NDArray[np.float64]]:
        """Given every block's size, replace as few of the sample as will keep it fair.

        Return the indices at which the sample has a new block, and how many of the tensor's blocks
        each sampled one stands for.
        """
        count, before = len(self.blocks), self.blocks.copy()
        if count == len(sizes):
            self.blocks, weights = np.arange(count), np.ones(count)
        else:
            if not self._rounds:
                self.blocks = self._spread(np.arange(len(sizes)), count)
            strata = _strata(sizes, count)
            populations = np.bincount(strata + 1)[1:]
            self._rebalance(strata, populations)
            held = strata[self.blocks]
            # Idle blocks count for themselves, so that one that wakes up is seen.
            multiplicities = populations / np.maximum(
                1, np.bincount(held + 1, None, len(populations) + 1)[1:]
            )
            weights = np.append(multiplicities, 1.0)[held]
        new = np.flatnonzero((self.blocks != before) | (self._chosen_in < 0))
        self._chosen_in[new] = self._rounds
        self._rounds += 1
        return new, weights

    def _spread(self, candidates: Integers, count: int) -> Integers:
        """One candidate at random from each of `count` equal parts of the list."""
        edges = np.arange(count + 1) * len(candidates) // count
        return candidates[self._random.integers(edges[:-1], edges[1:])]

    def _rebalance(self, strata: Integers, populations: Integers) -> None:
        spare = len(self.blocks) - np.count_nonzero(populations)
        fair = np.sign(populations) + spare * populations // max(1, populations.sum())
        fair = np.append(np.minimum(fair, populations), 0)  # The last is for `_IDLE`.
        for stratum in np.flatnonzero(fair):
            held = strata[self.blocks]
            have = np.count_nonzero(held == stratum)
            # Only a stratum that is far short gets more: a new block starts with no error.
            if 2 * have >= fair[stratum] and (have == fair[stratum] or _IDLE not in held):
                continue
            indices = self._spare_indices(held, fair)[: max(0, fair[stratum] - have)]
            if indices:
                others = strata == stratum
                others[self.blocks] = False
                self.blocks[indices] = self._spread(np.flatnonzero(others), len(indices))

    def _spare_indices(self, held: Integers, fair: Integers) -> list[int]:
        """The sampled blocks that exceed their stratum's quota: idle ones, then the newest."""
        left, spare = fair.copy(), []
        for index in np.argsort(self._chosen_in, kind="stable").tolist():
            left[held[index]] -= 1
            if left[held[index]] < 0:
                spare.append(index)
        return sorted(spare, key=lambda index: (held[index] != _IDLE, -self._chosen_in[index]))
