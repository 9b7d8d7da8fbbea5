"""Moving the weights toward a copy of them that the state holds, outside a step."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..backends.program import WEIGHT
from ..formats import dither, piecewise, weights
from ..formats.base import Format, Spec, compute_dtype
from ..formats.layout import LOW
from ..formats.options import Options, layout_of
from ..formats.piecewise import Piece
from ..rules.base import Group
from ..state.store import Store
from ..tensors import memory, shards
from ..transaction import Transaction, Work, Write, commit


def _moved(piece: Piece, fmt: Format, share: float) -> Work:
    weight, low = piece.views[WEIGHT], piece.views.get(LOW)
    master = weights.widen(memory.readable(weight), low)
    master = master.lerp(fmt.decode(piece.views, compute_dtype(weight.dtype)), share)
    nearest = torch.full((), dither.NEAREST, dtype=torch.int32, device=weight.device)
    high, rest = weights.narrow(master, nearest, weight.dtype, None if low is None else low.dtype)
    return [Write(weight.copy_, high), *([] if low is None else [Write(low.copy_, rest)])]


def _pieces(store: Store, param: Tensor, group: Group, name: str) -> tuple[Format, list[Piece]]:
    buffers = tuple(buffer for buffer in store.algorithm_of(group).buffers if buffer.name == name)
    layout = layout_of(buffers, Options.of(group), param)
    tensors = {key: shards.local(store.state[param][key]) for key in layout.tensors}
    tensors[WEIGHT] = weight = shards.local(param)
    specs = {WEIGHT: Spec(param.dtype), **layout.tensors}
    if not memory.addressable(weight):
        return layout.formats[0], [Piece(0, tensors, specs)]
    return layout.formats[0], list(piecewise.split(tensors, specs))


@torch.no_grad()
def toward(store: Store, name: str, shares: Sequence[tuple[Group, float]], settings: Group) -> None:
    """Move some groups' weights a share of the way to a buffer, and give the groups new settings.
    Like a step, it happens whole or not at all.
    """
    with store.ledger.lock:
        work: list[Write | partial[Work]] = []
        for group, share in shares:
            for param in filter(store.state.get, dict.fromkeys(group["params"])):
                commit(store.installing(param, group, store.saved(param, group)))
                if f"{name}_scale" in store.state[param]:
                    fmt, pieces = _pieces(store, param, group, name)
                    work += (partial(_moved, piece, fmt, share) for piece in pieces)
        work += (Write(dict.update, group, settings) for group, _ in shares)
        store.ledger.run(Transaction([], partial(list, work)))
