"""How a sharded tensor is cut up, and collectives over many such tensors at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..torch_private import is_strided_shard
from ..transaction import Write, commit
from . import shards


class Cut(NamedTuple):
    """One split of a tensor, or of a part that earlier cuts left."""

    group: Any
    dim: int
    sizes: tuple[int, ...]
    """The size along `dim` of each rank's part."""


def cuts_of(tensor: Any) -> list[Cut]:
    """The cuts that lead from a whole tensor to this rank's shard, in order."""
    if not shards.process_groups(tensor):
        return []
    mesh, shape, cuts = tensor.device_mesh, list(tensor.shape), []
    # FSDP2 over tensor parallelism comes first in the mesh, but cuts last.
    for index, placement in sorted(
        enumerate(tensor.placements), key=lambda pair: is_strided_shard(pair[1])
    ):
        if (dim := getattr(placement, "dim", None)) is not None and (n := mesh.size(index)) > 1:
            most = -(-shape[dim] // n)
            sizes = tuple(max(0, min(most, shape[dim] - rank * most)) for rank in range(n))
            cuts.append(Cut(mesh.get_group(index), dim, sizes))
            shape[dim] = sizes[mesh.get_local_rank(index)]
    if len(cuts) != len(shards.process_groups(tensor)) or shape != list(shards.local(tensor).shape):
        raise RuntimeError(f"Cannot tell where the shards of {tensor.placements} lie.")
    return cuts


def box(shape: Sequence[int], cuts: Sequence[Cut]) -> list[slice]:
    """Where this rank's part lies in the whole."""
    slices = [slice(0, size) for size in shape]
    for group, dim, sizes in cuts:
        start = slices[dim].start + sum(sizes[: group.rank()])
        slices[dim] = slice(start, start + sizes[group.rank()])
    return slices


Log = dict[int, tuple[Tensor, Iterator[Write]]]
"""For each collective of a series: the tensor for its result, and its call unless that has run."""


class Collectives:
    """A series of collectives. Run again with the same `log`, as after an interruption, it
    repeats none of them, which would put this rank out of step with the others.
    """

    def __init__(self, log: Log) -> None:
        self._log, self._turns = log, count()

    def _once(self, result: Tensor, call: Write) -> Tensor:
        result, calls = self._log.setdefault(next(self._turns), (result, iter([call])))
        commit(calls)
        return result

    def sums(self, tensors: Sequence[Tensor], groups: Sequence[Any]) -> list[Tensor]:
        """Each tensor's sum over the ranks, with one collective for each group."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        for group in groups:
            flat = flat.to(shards.device_for(group, flat.device), copy=True)
            flat = self._once(flat, Write(dist.all_reduce, flat, group=group))
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t) for part, t in zip(parts, tensors, strict=True)]

    def _exchange(
        self, group: Any, like: Tensor, out: list[list[Tensor]], shapes: list[list[torch.Size]]
    ) -> list[list[Tensor]]:
        """Send each rank its list of `out`, and receive from each tensors of its `shapes`."""
        device = shards.device_for(group, like.device)
        sent = torch.cat([like.new_empty(0), *(t.flatten() for each in out for t in each)])
        sizes = [[math.prod(shape) for shape in each] for each in shapes]
        counts = list(map(sum, sizes)), [sum(t.numel() for t in each) for each in out]
        received = like.new_empty(sum(counts[0]), device=device)
        call = Write(dist.all_to_all_single, received, sent.to(device), *counts, group=group)
        flat = self._once(received, call).to(like.device)
        parts = iter(flat.split([size for each in sizes for size in each] or [0]))
        return [[next(parts).view(shape) for shape in each] for each in shapes]

    def on_owners(
        self,
        parts: dict[int, Tensor],
        cuts: dict[int, Sequence[Cut]],
        function: Callable[[dict[int, Tensor]], dict[int, Tensor]],
    ) -> dict[int, Tensor]:
        """Apply a function to whole tensors, each on one rank, and return this rank's parts.

        The tensors have one dtype, and are cut by the same groups in the same order. Each cut
        takes two collectives.
        """
        if not any(cuts.values()):
            return function(parts)
        last, like = {key: each[-1] for key, each in cuts.items()}, next(iter(parts.values()))
        group = next(iter(last.values())).group
        ranks = range(group.size())
        owned = [list(parts)[rank :: group.size()] for rank in ranks]
        mine = owned[group.rank()]

        def shape(key: int, rank: int) -> torch.Size:
            own, (_, dim, sizes) = parts[key].shape, last[key]
            return torch.Size([*own[:dim], sizes[rank], *own[dim + 1 :]])

        out = [[parts[key] for key in keys] for keys in owned]
        got = self._exchange(group, like, out, [[shape(key, r) for key in mine] for r in ranks])
        joined = {k: torch.cat([each[i] for each in got], last[k].dim) for i, k in enumerate(mine)}
        done = self.on_owners(joined, {key: cuts[key][:-1] for key in mine}, function)
        split = [done[key].split(list(last[key].sizes), last[key].dim) for key in mine]
        back = [[each[rank] for each in split] for rank in ranks]
        got = self._exchange(group, like, back, [[parts[k].shape for k in keys] for keys in owned])
        return {
            k: t for keys, ts in zip(owned, got, strict=True) for k, t in zip(keys, ts, strict=True)
        }
