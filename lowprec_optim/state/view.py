"""`optimizer.state[param]`: a dict that behaves as it does in the stock class.

Iterating shows the stock class's keys. Our own keys answer too, and give the stored tensors.
"""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import callers, extensions
from ..formats.base import Format
from ..rules.base import Algorithm, Group
from ..tensors import shards
from ..torch_private import register_pytree_node, version_of
from ..transaction import Write, commit
from . import reading, stock
from .decoded import Slot, plain, slot_of
from .entry import Entry, State
from .keys import STAMP, STEP, buffers_by_stock_key, own_keys, stock_keys
from .record import Record

_ABSENT: Any = object()


if TYPE_CHECKING:
    _Dict = dict[str, Any]
else:

    class _Dict(MutableMapping, dict):
        """A dict whose other methods all go through the few that a subclass overrides."""


class StateView(_Dict):
    """It is a `dict` because other libraries check for one. That dict itself holds only what
    wrappers add, or everything as long as the view does not know its algorithm.
    """

    __slots__ = ("pending", "row")  # Each step reads these two for every parameter.

    algorithm: Algorithm | None = None
    group: Group
    dtype: torch.dtype
    """The dtype that moments are decoded to."""
    row: Any
    """What the engine has prepared for this state. Any new record drops it."""
    pending: bool
    """Whether the next step must first encode edits or free decoded copies."""
    _count: Any = _ABSENT
    _stored: Any = {}  # noqa: RUF012
    """The record's tensors. Like `_values`, this dict is replaced and never changed."""
    _record: Record | None = None
    _values: Mapping[str, Any] = {}
    """What has been handed out, assigned or deleted under the stock keys."""

    def __init__(self, *contents: Any) -> None:
        dict.__init__(self, *contents)
        self.row, self.pending = None, False

    @classmethod
    def of(
        cls, state: Mapping[str, Any], algorithm: Algorithm, group: Group, dtype: torch.dtype
    ) -> "StateView":
        """The state itself if it is a view, and else a new view of its contents."""
        view = state if isinstance(state, StateView) else cls(state)
        view.group, view.dtype = group, dtype
        if view.algorithm is not algorithm:
            contents, stock_side = view.as_stored(), stock_keys(algorithm)
            view.clear()
            view.algorithm = algorithm
            view.update(sorted(contents.items(), key=lambda item: item[0] in stock_side))
        return view

    # The interface of a dict.

    def __iter__(self) -> Iterator[str]:
        if not self.algorithm or callers.calling_module().startswith(
            tuple(extensions.stored_key_readers)
        ):
            return iter(self.as_stored())
        shows_count = self.algorithm.stock_step or STAMP not in self._stored
        keys = [STEP] * bool(shows_count) + [*stock_keys(self.algorithm)]
        return iter([*filter(self.__contains__, keys), *dict.keys(self)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: Any) -> bool:
        if not (self.algorithm and key in stock_keys(self.algorithm)):
            return dict.__contains__(self, key) or key in self.own()
        if key in self._values:
            return self._values[key] is not _ABSENT
        if own := self._scalar_key(key):
            return own in self._stored
        buffers = buffers_by_stock_key(self.algorithm)[key]
        return all(f"{buffer.name}_scale" in self._stored for buffer in buffers)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        if not (self.algorithm and key in stock_keys(self.algorithm)):
            return self.own()[key] if key in self.own() else dict.__getitem__(self, key)
        if key in self._values:
            return self._values[key]
        if own := self._key_of_same_tensor(key):
            return self._stored[own]
        self._set_value(key, Slot(self._parsed("state"), key, self.group, self.dtype).value())
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if self.algorithm and key in stock_keys(self.algorithm):
            self._assign(key, value)
        elif self.algorithm and key in own_keys(self.algorithm):
            self._store(key, value)
        else:
            dict.__setitem__(self, key, value)

    def __delitem__(self, key: str) -> None:
        if dict.__contains__(self, key) or key not in self:
            dict.__delitem__(self, key)
        else:
            self[key] = _ABSENT

    def clear(self) -> None:
        dict.clear(self)
        commit(self._replacing(None, {}))

    def copy(self) -> "StateView":
        new = StateView(self.extras())
        vars(new).update(vars(self), _record=self._record and replace(self._record))
        new.pending = self.pending
        return new

    __copy__, __ne__ = copy, object.__ne__

    def __or__(self, other: Any) -> State:  # type: ignore[override]
        return {**self, **other}

    def __ror__(self, other: Any) -> State:  # type: ignore[override]
        return {**other, **self}

    def __ior__(self, other: Any) -> "StateView":  # type: ignore[override]
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr({**self})

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateView":
        new = StateView(copy.deepcopy(self.as_stored(), memo))
        return StateView.of(new, self.algorithm, self.group, self.dtype) if self.algorithm else new

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # This is the one kind of dict that `torch.load(weights_only=True)` can rebuild this way.
        return OrderedDict, (), None, None, iter(self.as_stored().items())

    # What the rest of the library asks.

    def own(self) -> State:
        """The contents under our keys."""
        return {**self._stored} if self._count is _ABSENT else {STEP: self._count, **self._stored}

    def extras(self) -> State:
        """What wrappers keep here."""
        return dict(dict.items(self))

    def stores(self, tensor: Tensor) -> bool:
        return any(each is tensor for each in self._stored.values())

    def record(self, name: str) -> Record | None:
        """The stored state, without any edits. `name` is the parameter's, for errors."""
        return self._parsed(name) if self._stored else None

    def edits(self) -> State:
        """The stock keys that were assigned or edited, with their values; None if deleted."""
        self._adopt_moved()
        edited = {key: value for key, value in self._values.items() if not self._is_unedited(key)}
        return {key: None if value is _ABSENT else plain(value) for key, value in edited.items()}

    def as_stored(self) -> State:
        """A plain dict with our keys and any edits, from which `of` makes the same state."""
        edits = self.edits()
        return {**self.own(), **self.extras(), **edits}

    def entry(self, name: str, shape: tuple[int, ...]) -> Entry | None:
        """The state with its edits, for a parameter of this shape. None if there is no state."""
        assert self.algorithm
        edits, record = self.edits(), self.record(name)
        if record is None or record.is_zeroed:
            count = {} if self._count is _ABSENT or (record and not edits) else {STEP: self._count}
            return reading.read(name, count | edits, self.algorithm, self.group, live=True)
        stored = record.entry(name)
        if not edits:
            return stored
        entry = stock.with_edits(stored, name, edits, self.algorithm, self.group, shape)
        for key in filter(self._is_edited_on_this_rank_only, edits):
            buffers = buffers_by_stock_key(self.algorithm)[key]
            entry = stock.at_old_scales(entry, stored, buffers, f"{name}.{key}")
        return entry

    def installing(self, record: Record | None) -> list[Write]:
        """The writes that put a record in place of the stored state and of its edits. Tensors that
        were handed out go on to show the new record.
        """
        have = {buffer.stock_key for buffer in (record.layout.buffers if record else ())}
        slots = {key: slot for key in have if (slot := self._own_slot(key))}
        values = {key: self._values[key] for key in slots}
        writes = [Write(vars(slot).update, record=record, copy=None) for slot in slots.values()]
        return [*writes, *self._replacing(record, values)]

    def free_copies(self) -> None:
        """Drop the decoded copies, none of which is edited, and the slots that nobody holds."""
        slots = weakref.WeakValueDictionary(
            {k: s for k in self._values if (s := self._own_slot(k))}
        )
        self._values = {}
        for slot in slots.values():
            slot.copy = None
        self._values = {key: slot.value() for key, slot in slots.items()}
        self.pending = bool(self._values)

    # Our keys.

    def _replacing(self, record: Record | None, values: Mapping[str, Any]) -> list[Write]:
        count, stored = (record.count, record.tensors) if record else (_ABSENT, {})
        fields = {"_record": record, "_count": count, "_stored": stored, "_values": values}
        fields |= {"row": None, "pending": bool(values)}
        return [Write(setattr, self, name, value) for name, value in fields.items()]

    def _parsed(self, name: str) -> Record:
        if not (self._record and self._record.is_intact):
            assert self.algorithm
            count = None if self._count is _ABSENT else self._count
            self._record = Record.parse(name, count, self._stored, self.algorithm, self.group)
        return self._record

    def _store(self, key: str, value: Any) -> None:
        if value is self.own().get(key, _ABSENT):
            return
        if key == STEP:
            self._count, self.row = value, None
            if self._record:
                self._record.count = None if value is _ABSENT else value
            return
        # Like any tensor that has been replaced, those that were handed out keep the old values.
        self._values = {k: v for k, v in self._values.items() if not self._is_unedited(k)}
        stored = {k: v for k, v in {**self._stored, key: value}.items() if v is not _ABSENT}
        self._stored, self._record, self.row = stored, None, None

    # The stock keys.

    def _scalar_key(self, key: str) -> str | None:
        scalars = self.algorithm.scalars.items() if self.algorithm else ()
        return next((own for own, stock_key in scalars if stock_key == key), None)

    def _plain_format(self, key: str) -> Format | None:
        """A moment's format, if the whole record is stored just as the stock class stores it."""
        if not (record := self.record("state")) or record.layout.low or record.mean_square_weight:
            return None
        by_key = {fmt.buffer.stock_key: fmt for fmt in record.layout.formats}
        as_stock = len(by_key) == len(record.layout.formats) and all(
            fmt.is_plain(self.dtype) and not fmt.buffer.stock_stride for fmt in by_key.values()
        )
        fmt = by_key.get(key)
        return fmt if as_stock and fmt and float(self._stored[fmt.scale_key]) == 1 else None

    def _key_of_same_tensor(self, key: str) -> str | None:
        """Our key for the very tensor that belongs under a stock key, if we store that tensor."""
        return self._scalar_key(key) or getattr(self._plain_format(key), "key", None)

    def _set_value(self, key: str, value: Any) -> None:
        self._values = {**self._values, key: value}
        self.pending = STAMP in self._stored
        if slot := slot_of(value):
            slot.on_move = weakref.WeakMethod(self._adopt_moved)

    def _assign(self, key: str, value: Any) -> None:
        if reading.is_placeholder(value):
            return
        if isinstance(value, Tensor):
            slot = slot_of(self._values.get(key))
            if (slot and value is slot.copy) or (
                key not in self._values and self._keeps(key, value)
            ):
                return
        self._set_value(key, value)
        self._adopt_moved()

    def _keeps(self, key: str, value: Tensor) -> bool:
        """Take a tensor as the stored one, if it is that tensor or has only changed its device."""
        old = self._stored.get(self._key_of_same_tensor(key))
        if old is None or value is old:
            return value is old
        moved = (value.shape, value.dtype) == (old.shape, old.dtype) and value.device != old.device
        if not (moved and not slot_of(value) and (fmt := self._plain_format(key))):
            return False
        self.update({fmt.key: value, fmt.scale_key: self._stored[fmt.scale_key].to(value.device)})
        return True

    def _own_slot(self, key: str) -> Slot | None:
        """The slot under a key, if it shows this view's own record."""
        slot = slot_of(self._values.get(key))
        return slot if slot and slot.key == key and slot.record.tensors is self._stored else None

    def _is_unedited(self, key: str) -> bool:
        slot = self._own_slot(key)
        return slot is not None and not self._is_edited_on_all_ranks(key) and not slot.is_edited()

    def _is_edited_on_all_ranks(self, key: str) -> bool:
        """An operation on a DTensor runs on every rank, even where it changes nothing."""
        return shards.is_dtensor(value := self._values[key]) and version_of(value) > 0

    def _is_edited_on_this_rank_only(self, key: str) -> bool:
        sharded = self._own_slot(key) and shards.process_groups(self._values[key])
        return bool(sharded) and not self._is_edited_on_all_ranks(key)

    def _adopt_moved(self) -> None:
        """Once every moment has been replaced by its counterpart in another record, as after a
        move to another device, take that record and let go of the old one.
        """
        slots = {key: slot for key, value in self._values.items() if (slot := slot_of(value))}
        if not slots or (record := next(iter(slots.values())).record).tensors is self._stored:
            return
        keys = {buffer.stock_key for buffer in record.layout.buffers}
        keys.update(filter(self.__contains__, buffers_by_stock_key(record.algorithm)))
        if record.algorithm is self.algorithm and all(
            (slot := slots.get(key)) and (slot.key, slot.record) == (key, record) for key in keys
        ):
            count = record.count if self._count is _ABSENT else self._count
            commit(self._replacing(replace(record, count=count), self._values))


register_pytree_node(
    StateView,
    lambda state: (list(state.values()), list(state)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)
