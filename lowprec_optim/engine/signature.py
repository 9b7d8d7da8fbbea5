"""What a plan depends on, so that a later step can confirm that none of it has changed.

On small tensors this is much of a step's time, so lists are built with `map`.
"""

from collections.abc import Sequence
from itertools import chain, compress
from operator import eq
from typing import Any

from torch import Tensor

from ..formats.options import OPTIONS
from ..tensors import shards
from ..tensors.outline import Outline
from .request import Request

NO_ADDRESS = (AttributeError, TypeError, RuntimeError)
"""What a missing state, or a tensor that has no address, raises here."""


class Signature:
    """Of a request, all but the gradients' addresses and the numbers in tensors and groups."""

    def __init__(self, request: Request, ours: Sequence[bool]) -> None:
        """`ours` picks the library's tensors from the values of all the states."""
        self._ours = ours
        self._plain = set(map(type, request.params + request.grads)) <= set(shards.PLAIN)
        self._facts, tensors = self._survey(request)
        count = len(request.params)
        kept, grads = tensors[: len(tensors) - count], tensors[len(tensors) - count :]
        self._addresses = list(map(Tensor.data_ptr, kept))
        self._outline = Outline(tensors)
        self._written = [place < count or t.ndim > 0 for place, t in enumerate(kept)]
        self._offsets = list(map(Tensor.storage_offset, grads))
        self._freed = [g.storage_offset() * g.element_size() if g.numel() else -1 for g in grads]
        """The address that each gradient has if its storage is freed."""

    def _survey(self, request: Request) -> tuple[list[Any], list[Tensor]]:
        """What must stay equal, and this rank's weights, state and gradients, in that order."""
        states, algorithm_of = request.states, request.store.algorithm_of
        owned = compress(chain.from_iterable(map(dict.values, states)), self._ours)
        tensors = [*request.params, *owned, *request.grads]
        facts: list[Any] = [request.sizes, request.stepping, request.has_factor]
        facts += list(map(type, states)), list(chain.from_iterable(states))
        for group in request.groups:
            facts += algorithm_of(group), *map(group.get, OPTIONS)
        if not self._plain:
            facts += ((type(t), getattr(t, "_spec", None)) for t in tensors)
            tensors = list(map(shards.local, tensors))
        return facts, tensors

    def confirm(self, request: Request) -> list[int] | None:
        """The gradients' addresses, if all else is as it was. Then the request gets its tensors."""
        try:
            facts, tensors = self._survey(request)
            addresses = self._outline.addresses(tensors) if facts == self._facts else None
        except NO_ADDRESS:
            return None  # A new plan deals with it, or says what it is.
        kept = len(self._addresses)
        if addresses is None or addresses[:kept] != self._addresses:
            return None
        of_grads, offsets = addresses[kept:], list(map(Tensor.storage_offset, tensors[kept:]))
        if offsets != self._offsets or any(map(eq, of_grads, self._freed)):
            return None
        request.tensors, request.written = tensors, list(compress(tensors, self._written))
        return of_grads
