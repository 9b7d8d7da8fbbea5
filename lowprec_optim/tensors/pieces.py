"""Walking large tensors in pieces, so that temporaries stay small."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .xla import on_xla

_Item = TypeVar("_Item")


def limit(tensor: Tensor) -> int:
    """The most elements in a piece. XLA fuses whole tensors and needs no pieces."""
    if on_xla(tensor):
        return tensor.numel()
    return 2**18 if tensor.is_cpu else 2**21


def runs(items: Iterable[_Item], numel: Callable[[_Item], int], most: int) -> Iterator[list[_Item]]:
    """Runs of items with at most so many elements in all. A larger item is a run of its own."""
    run, total = list[_Item](), 0
    for item in items:
        if run and total + numel(item) > most:
            yield run
            run, total = [], 0
        run.append(item)
        total += numel(item)
    yield run


def in_memory_order(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of equally shaped tensors, with the dimensions as the first has them in memory."""
    first = tensors[0]
    if on_xla(first) or first.is_contiguous():
        return tensors
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


def dense_like(tensor: Tensor, like: Tensor, memory_format: torch.memory_format) -> bool:
    """Whether a tensor's elements lie in memory as those of `torch.empty_like(like)` would."""
    if on_xla(tensor) or tensor.is_neg():
        return on_xla(tensor)
    if memory_format is torch.contiguous_format or like.is_contiguous():
        return tensor.is_contiguous()
    wanted = torch.empty_like(like, device="meta").stride()
    steps = zip(tensor.shape, tensor.stride(), wanted, strict=True)
    return all(size < 2 or have == want for size, have, want in steps)


def _split(tensors: Sequence[Tensor], start: int) -> Iterator[tuple[int, Sequence[Tensor]]]:
    first = tensors[0]
    if first.numel() <= limit(first):
        yield start, tensors
        return
    row = first.numel() // len(first)
    rows = limit(first) // row
    for index in range(0, len(first), rows or 1):
        part = slice(index, index + rows) if rows else index
        yield from _split([tensor[part] for tensor in tensors], start + index * row)


def split(*tensors: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
    """Matching views of equally shaped tensors, each with the index of its first element."""
    if tensors[0].numel():
        yield from _split(in_memory_order(tensors), 0)
