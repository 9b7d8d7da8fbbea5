"""`lp.torch_state`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..transaction import commit
from . import view
from .stamp import STAMP
from .store import Store, store_of
from .view import LiveState


@contextmanager
def torch_state(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside, `optimizer.state` is wholly in the layout of the class that ours replaces.

    Parameters may be exchanged, each with a state of its new shape. What was not edited comes back
    to the bit. If parameters are sharded, enter it on every rank.
    """
    store = store_of(optimizer)
    if any(getattr(state, "aside", None) is not None for state in store.state.values()):
        yield  # It is nested.
        return
    store.settle(store.params(), everything=True)
    before: dict[torch.Tensor, LiveState] = {}
    try:
        for param in store.params():
            if isinstance(state := store.state.get(param), LiveState) and state.owner and state:
                commit(state.expanding(state.owner))
                before[param] = state.copy()
        yield
    finally:
        _compress(store_of(optimizer), before)


def _compress(store: Store, before: dict[torch.Tensor, LiveState]) -> None:
    for param in store.params():
        state, old = store.state.get(param), before.get(param)
        if isinstance(state, LiveState) and state.aside is not None:
            if old is None or state.aside is not old.aside:
                view.without_low(state)
        elif state and old is not None and STAMP not in state:
            dict.clear(old)  # A new dict for the same parameter.
            old.update(state)
            store.state[param] = old
    store.settle(store.params(), everything=True)
