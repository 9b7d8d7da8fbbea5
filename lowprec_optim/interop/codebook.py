"""The 8-bit format of bitsandbytes and torchao: `moment = table[code] * maximum of its block`.

Blocks run through the tensor in row-major order, across rows.
"""

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..state.entry import Source

_PIECE = 2**18


def decoded(codes: Source, table: Source, maxima: Source, block: int) -> Source:
    """The moment in fp32, computed when it is read. For a stack, `maxima` has a row for each."""
    if table.shape != (256,):
        raise CheckpointError(f"{table.key!r} has the shape {list(table.shape)}, not [256].")
    for source in (table, maxima):
        if source.dtype != torch.float32:
            raise CheckpointError(
                f"{source.key!r} is {source.dtype}, not fp32: it was cast on the way."
            )

    def read() -> Tensor:
        values, sizes = table.read(), torch.atleast_2d(maxima.read())
        if not (values.abs() <= 1).all():
            raise CheckpointError(f"{table.key!r} is damaged: it has values beyond -1 to 1.")
        if (sizes < 0).any():
            raise CheckpointError(f"{maxima.key!r} is damaged: it has negative values.")
        flat = codes.read().reshape(len(sizes), -1)
        values, sizes = values.to(flat.device), sizes.to(flat.device)
        moment, count = torch.empty_like(flat, dtype=torch.float32), max(1, _PIECE // block)
        pieces = (t.split(n, dim=1) for t, n in ((flat, count * block), (sizes, count)))
        for some, scales, out in zip(*pieces, moment.split(count * block, dim=1), strict=True):
            out.copy_(values[some.int()] * scales.repeat_interleave(block, 1)[:, : some.shape[1]])
        return moment.view(codes.shape)

    return Source(codes.key, codes.shape, torch.float32, read)
