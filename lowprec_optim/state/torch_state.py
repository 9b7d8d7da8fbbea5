"""`lp.torch_state`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ..formats.layout import LOW
from ..transaction import commit
from . import stock
from .keys import STAMP, STEP, stock_keys
from .record import Record
from .store import Store, store_of

_EXACT_IN_FP32 = 2**24


@contextmanager
def torch_state(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside, even the step counts in `optimizer.state` have the type that the stock class uses.

    Parameters may be exchanged, each with a state of its new shape. At the end every edit is
    encoded, and what was not edited comes back to the bit. If parameters are sharded, enter it on
    every rank.
    """
    store, before = store_of(optimizer), dict[Tensor, Record]()
    _encode_all(store)
    try:
        for param, group in store.with_state():
            if record := store.record(param, group):
                before[param] = record
                if (steps := int(record.count)) < _EXACT_IN_FP32:
                    store.state[param].update(stock.step_of(steps, record.algorithm))
        yield
    finally:
        _restore_hidden_state(store, before)
        _encode_all(store)


def _encode_all(store: Store) -> None:
    with store.lock:
        for param, group in list(store.with_state()):
            commit(store.installing(param, store.view(param, group), store.current(param, group)))
            store.state[param].free_copies()


def _restore_hidden_state(store: Store, before: Mapping[Tensor, Record]) -> None:
    """No stock key shows the extra weight bits, so they have to be kept with their own weights."""
    low_bits = {id(record.tensors[LOW]) for record in before.values() if record.layout.low}
    for param, group in list(store.with_state()):
        view, old = store.view(param, group), before.get(param)
        if old is None and id(view.get(LOW)) in low_bits:
            view[LOW] = torch.zeros_like(view[LOW])
            store.state[param] = view
        elif old and view and STAMP not in view:  # The same parameter has a new dict.
            dropped = dict.fromkeys(stock_keys(old.algorithm))
            store.state[param] = {STEP: old.count, **old.tensors, **dropped, **view}
