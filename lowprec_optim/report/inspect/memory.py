"""What training holds in memory, beside what it would hold with the stock class."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...engine.stepper import Stepper
from ...formats.base import FLOATS, compute_dtype
from ...formats.options import Options
from ...rules.base import Algorithm, Group
from ...state.entry import Entry
from .. import words

_IN_FP32 = ("Adafactor", "AdEMAMix")
"""The other stock classes keep their moments in the weight's dtype."""


def _implied_dtype(entry: Entry, group: Group) -> torch.dtype | None:
    """The weight's dtype, if its saved state shows it."""
    if entry.low:
        return torch.bfloat16
    if entry.complex_dtype:
        return entry.complex_dtype.to_real()
    dtypes = [moment.format.dtype for moment in entry.moments.values()]
    own = dtypes and dtypes[0] in FLOATS and not Options.of(group).moment_dtype
    return dtypes[0] if own else None


@dataclass
class Memory:
    """Bytes, over all shards. Step counts and scales are too small to count."""

    state: int = 0
    stock_state: int = 0
    extra_bits: int = 0
    """The part of `state` that extends the weights."""
    weights: int | None = None
    gradients: int | None = None
    stock_gradients: int | None = None
    elements: int = 0
    in_backward: bool = False
    """Whether only one gradient is alive at a time."""
    guessed: bool = False
    """Whether some weight was assumed to be fp32, since its dtype is unknown."""

    def add_weights(self, params: Iterable[Tensor], stepper: Stepper | None) -> None:
        """Count the weights, and the most that their gradients hold between backward and step."""
        sizes = {param: param.nbytes for param in params}
        trained = [param for param in sizes if param.requires_grad or param.grad is not None]
        packer, handle = (stepper.packer, stepper.backward) if stepper else (None, None)
        held = {param: packer.nbytes(param) if packer else sizes[param] for param in trained}
        # Of the gradients that are freed in backward, one is alive at a time.
        freed = [param for param in trained if handle and param not in handle.kept]
        largest = max(map(sizes.__getitem__, freed), default=0)
        self.elements, self.weights = sum(param.numel() for param in sizes), sum(sizes.values())
        self.stock_gradients = sum(sizes[param] for param in trained)
        self.gradients = sum(held.values()) - sum(held[param] for param in freed) + largest
        self.in_backward = bool(freed) and len(freed) == len(trained)

    def add_state(
        self, entry: Entry, algorithm: Algorithm, group: Group, param: Tensor | None
    ) -> None:
        dtype = _implied_dtype(entry, group) if param is None else param.dtype.to_real()
        if algorithm.name in _IN_FP32:
            dtype = compute_dtype(dtype or torch.float32)
        self.guessed |= dtype is None
        for moment in entry.moments.values():
            self.state += moment.nbytes
            numel = math.prod(moment.source.shape)
            stride = moment.format.buffer.stock_stride
            numel = -(-numel // stride(group)) if stride else numel
            self.stock_state += numel * (dtype or torch.float32).itemsize
        if entry.low:
            self.state += entry.low.nbytes
            self.extra_bits += entry.low.nbytes

    @property
    def own(self) -> dict[str, int | None]:
        return {"weights": self.weights, "gradients": self.gradients, "state": self.state}

    @property
    def stock(self) -> dict[str, int | None]:
        return self.own | {"gradients": self.stock_gradients, "state": self.stock_state}

    def table(self) -> list[dict[str, str]]:
        """The rows of a small table. A checkpoint has only the state."""

        def row(title: str, own: int, stock: int, show: Callable[[float], str]) -> dict[str, str]:
            change = f"{own / stock - 1:+.0%}" if own != stock and stock else ""
            return {"memory": title, "here": show(own), "with torch": show(stock), "change": change}

        sizes = {key: (own, self.stock[key] or 0) for key, own in self.own.items() if own}
        titles = {"gradients": "the largest gradient"} if self.in_backward else {}
        rows = [row(titles.get(key, key), *pair, words.size) for key, pair in sizes.items()]
        if self.elements:
            own, stock = map(sum, zip(*sizes.values(), strict=True))
            rows.append(row("total", own, stock, words.size))
            each = row("bytes a parameter", own, stock, lambda size: f"{size / self.elements:.2f}")
            rows.append(each | {"change": ""})
        return rows

    def remarks(self) -> Iterator[str]:
        if self.extra_bits:
            yield f"The state includes {words.size(self.extra_bits)} of extra weight bits."
        if self.guessed:
            yield "torch's state is given for fp32 weights; for 16-bit weights it is half of that."
