"""Choosing which parameters run their stages side by side."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from ..rules.base import Algorithm
from ..tensors import cuts, memory, shards


def _numel_limit(param: Tensor, algorithm: Algorithm) -> int:
    groups = shards.process_groups(param)
    # A CPU has no launches to save, and is slow to get new pages for large temporaries.
    limit = (2**22 if algorithm.stacks else 2**19) if param.is_cpu and not groups else 2**25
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
        limit, bundle, numel = _numel_limit(*params[indices[0]]), list[int](), 0
        for index in indices:
            if bundle and numel + params[index][0].numel() > limit:
                yield bundle
                bundle, numel = [], 0
            bundle.append(index)
            numel += params[index][0].numel()
        yield bundle
