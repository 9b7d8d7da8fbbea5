"""Choosing which parameters step side by side, of those that need temporaries."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from ..rules.base import Algorithm
from ..tensors import cuts, memory, pieces, shards


def _numel_limit(param: Tensor, algorithm: Algorithm) -> int:
    if not algorithm.whole and not algorithm.global_sums:
        return pieces.limit(param)
    groups = shards.process_groups(param)
    # A CPU has no launches to save, and is slow to get new pages for large temporaries.
    limit = 2**21 if param.is_cpu and not groups else 2**25
    for group in groups:
        limit *= group.size()
    return limit


def bundles(params: Mapping[int, tuple[Tensor, Algorithm]]) -> Iterator[list[int]]:
    """Group the parameters' indices so that each group's scratch memory is bounded. Every rank
    gets the same groups.
    """
    alike: dict[object, list[int]] = {}
    overlapping = memory.overlapping([param for param, _ in params.values()])
    for index in sorted(params, key=lambda index: -params[index][0].numel()):
        param, algorithm = params[index]
        process_groups = tuple(cut.group for cut in cuts.cuts_of(param))
        key = algorithm, process_groups, shards.local(param).device
        alike.setdefault(index if param in overlapping else key, []).append(index)
    for indices in alike.values():
        limit = _numel_limit(*params[indices[0]])
        yield from pieces.runs(indices, lambda index: params[index][0].numel(), limit)
