"""The 8-bit format of bitsandbytes and torchao: `moment = table[code] * maximum of its block`.

Blocks run through the tensor in row-major order, across rows.
"""

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...state.entry import Source

_PIECE = 2**18


def decoded(codes: Source, table: Source | None, maxima: Source, block: int) -> Source:
    """The moment in fp32, computed when it is read. For a stack, `maxima` has a row for each.

    With no table, the codes are small floats and stand for themselves.
    """
    if table and table.shape not in ((256,), (16,)):
        raise CheckpointError(f"{table.key!r} has the shape {list(table.shape)}, not [256].")
    for source in filter(None, (table, maxima)):
        if source.dtype != torch.float32:
            raise CheckpointError(
                f"{source.key!r} is {source.dtype}, not fp32: it was cast on the way."
            )

    def look_up(some: Tensor) -> Tensor:
        if table is None:
            return some.float()
        values = table.read().to(some.device)
        if not (values.abs() <= 1).all() or int(some.max()) >= len(values):
            raise CheckpointError(
                f"{table.key!r} is damaged: it has values beyond -1 to 1, or too few."
            )
        return values[some.int()]

    def read() -> Tensor:
        sizes = torch.atleast_2d(maxima.read())
        if (sizes < 0).any():
            raise CheckpointError(f"{maxima.key!r} is damaged: it has negative values.")
        flat = codes.read().reshape(len(sizes), -1)
        sizes = sizes.to(flat.device)
        moment, count = torch.empty_like(flat, dtype=torch.float32), max(1, _PIECE // block)
        pieces = (t.split(n, dim=1) for t, n in ((flat, count * block), (sizes, count)))
        for some, scales, out in zip(*pieces, moment.split(count * block, dim=1), strict=True):
            out.copy_(look_up(some) * scales.repeat_interleave(block, 1)[:, : some.shape[1]])
        return moment.view(codes.shape)

    held = sum(source.nbytes for source in filter(None, (codes, table, maxima)))
    return Source(codes.key, codes.shape, torch.float32, read, encoded_bytes=held)


def encoded(moment: Tensor, table: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The nearest codes of a finite moment in an ascending table, and its blocks' maxima.

    Only a zero gets the code of zero: Adam divides by one moment, and Lion takes the other's sign.
    """
    midpoints, least = (table[:-1] + table[1:]) / 2, table[table > 0].min()
    codes, maxima = [], []
    for piece in moment.flatten().split(_PIECE // block * block):
        rows = torch.nn.functional.pad(piece, (0, -len(piece) % block)).view(-1, block)
        maxima.append(rows.abs().amax(dim=1))
        fractions = (rows.abs() / maxima[-1][:, None]).nan_to_num().maximum(least) * rows.sign()
        codes.append(torch.bucketize(fractions, midpoints).flatten()[: len(piece)].byte())
    return torch.cat(codes).view(moment.shape), torch.cat(maxima)
