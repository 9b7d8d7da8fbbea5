"""Schedule-Free's switch between train and eval mode, which moves each weight along the line to a
copy of it that the state holds.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..backends.program import WEIGHT
from ..formats import dither, piecewise, weights
from ..formats.base import Format, Spec, compute_dtype
from ..formats.layout import LOW, Layout
from ..formats.piecewise import Piece
from ..rules.base import Group, Role
from ..state.record import Record
from ..state.store import Store
from ..tensors import memory, shards
from ..transaction import Transaction, Work, Write, commit


def _moved(piece: Piece, fmt: Format, fraction: float) -> Work:
    weight, low = piece.views[WEIGHT], piece.views.get(LOW)
    master = weights.widen(memory.readable(weight), low)
    master = master.lerp(fmt.decode(piece.views, compute_dtype(weight.dtype)), fraction)
    nearest = torch.full((), dither.NEAREST, dtype=torch.int32, device=weight.device)
    high, rest = weights.narrow(master, nearest, weight.dtype, None if low is None else low.dtype)
    return [Write(weight.copy_, high), *([] if low is None else [Write(low.copy_, rest)])]


def _pieces(param: Tensor, record: Record, fmt: Format) -> list[Piece]:
    specs = {WEIGHT: Spec(param.dtype), **Layout.of((fmt,), record.layout.low).tensors}
    tensors = {key: shards.local(record.tensors.get(key, param)) for key in specs}
    if not memory.addressable(tensors[WEIGHT]):
        return [Piece(0, tensors, specs)]
    return list(piecewise.split(tensors, specs))


@torch.no_grad()
def move_weights(store: Store, fractions: Sequence[tuple[Group, float]], settings: Group) -> None:
    """Move some groups' weights a fraction of the way to their copies, and give the groups new
    settings. Like a step, this happens whole or not at all.
    """
    with store.lock:
        work: list[Write | partial[Work]] = []
        for group, fraction in fractions:
            for param in filter(store.state.__contains__, dict.fromkeys(group["params"])):
                record = store.current(param, group)
                commit(store.installing(param, store.view(param, group), record))
                for fmt in record.layout.formats if record else ():
                    if record and fmt.buffer.role is Role.COPY:
                        work += (
                            partial(_moved, p, fmt, fraction) for p in _pieces(param, record, fmt)
                        )
        work += (Write(dict.update, group, settings) for group, _ in fractions)
        store.run(Transaction([], partial(list, work)))
