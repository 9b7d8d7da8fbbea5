"""The tensors that `optimizer.state[p]` hands out under torch's keys.

A `Decoded` tensor has no memory. When it is first used, its `Slot` decodes a copy of the moment,
and every operation then runs on that copy. The next step encodes the copy again if it was edited,
and frees it. Moving such a tensor to another device moves the stored tensors, and decodes nothing.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rules.base import Group
from ..tensors import memory, shards
from ..tensors.complex_views import as_real
from ..torch_private import tree_map_only, version_of, wrapper_tensor
from . import stock
from .keys import buffers_by_stock_key
from .record import Record

_OF_SHAPE = {
    *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "nbytes"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "is_quantized"),
    *("layout", "is_sparse", "is_nested", "requires_grad", "is_leaf", "grad", "_grad", "grad_fn"),
}
_OF_DEVICE = {"device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xla", "is_xpu"}
_MOVES = {"to", "cpu", "cuda", "xpu", "_to_copy"}
_ALIASES = {"data", "detach", "alias"}


def _versions(record: Record) -> list[int]:
    return [version_of(each) for each in record.tensors.values() if isinstance(each, Tensor)]


class _LastCopy(NamedTuple):
    """A copy of a record that was made to move one key, and that the other keys can share."""

    origin: tuple[torch.device, list[int]]
    """The device, and the versions of the tensors that were copied."""
    record: "weakref.ref[Record]"
    keys: set[str]


_last_copies: "weakref.WeakKeyDictionary[Record, _LastCopy]" = weakref.WeakKeyDictionary()


class Slot:
    """The moment under one of torch's keys: the record that stores it, and any decoded copy."""

    def __init__(self, record: Record, key: str, group: Group, dtype: torch.dtype) -> None:
        self.record, self.key, self._group, self._dtype = record, key, group, dtype
        self._buffers = buffers_by_stock_key(record.algorithm)[key]
        self.copy: Tensor | None = None
        self._checksum: object = None
        self._versions: list[int] = []
        self.on_move: Callable[[], Callable[[], None] | None] = lambda: None
        """A weak reference to what must be called when the slot is given another record."""

    @property
    def _elements(self) -> Tensor:
        layout = self.record.layout
        return self.record.tensors[layout.formats[layout.buffers.index(self._buffers[0])].key]  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return shards.local(self._elements if self.copy is None else self.copy).device

    def meta(self) -> Tensor:
        """A tensor with the moment's shape, dtype and sharding, but no values."""
        return stock.meta_tensor_of(self._elements, self._buffers, self._group, self._dtype)

    @torch.inference_mode(False)
    def value(self) -> Tensor:
        """The tensor to hand out. If the moment is sharded, its local tensor is the `Decoded`."""
        return shards.wrap_like(Decoded(self), self.meta())

    def is_edited(self) -> bool:
        """A checksum also shows edits that no version counter sees, as through numpy."""
        return self.copy is not None and memory.checksum(as_real(self.copy)) != self._checksum

    def decoded(self) -> Tensor:
        """The copy. Unless it has been edited, it follows changes to the stored tensors."""
        versions = _versions(self.record)
        if self.copy is None or (versions != self._versions and not self.is_edited()):
            with torch.inference_mode(False), torch.no_grad():
                entry = self.record.entry("state")
                self.copy = stock.tensor_of(entry, self._buffers, self._group, self._dtype)
            self._checksum = memory.checksum(as_real(self.copy))
        self._versions = versions
        return self.copy

    @torch.inference_mode(False)
    def copy_to(self, device: torch.device) -> "Slot":
        """The same moment in a copy of the record."""
        origin, last = (device, _versions(self.record)), _last_copies.get(self.record)
        shared = last and last.origin == origin and self.key not in last.keys and last.record()
        record = shared or self.record.copy_to(device)
        keys = last.keys if last and shared else set()
        _last_copies[self.record] = _LastCopy(origin, weakref.ref(record), keys | {self.key})
        return Slot(record, self.key, self._group, self._dtype)

    def set_data(self, tensor: Tensor) -> None:
        """Carry out `value.data = tensor`."""
        if (other := slot_of(tensor)) is self:
            return
        if other is None or other.key != self.key or other.is_edited():
            self.copy, self._checksum = plain(tensor), None
            return
        self.record, self.copy = other.record, None
        if notify := self.on_move():
            notify()


class Decoded(Tensor):
    """This rank's shard of a slot's moment. `clone()` gives an ordinary tensor."""

    slot: Slot

    def __new__(cls, slot: Slot) -> "Decoded":
        meta = shards.local(slot.meta())
        tensor: Decoded = wrapper_tensor(cls, meta.shape, meta.dtype, slot.device)
        tensor.slot = slot
        return tensor

    def __init__(self, slot: Slot) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Calls from C++ come here, such as those that a DTensor makes on its local tensor."""
        return _call(func, args, kwargs or {})


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.__name__.partition(".")[0]
    if args and isinstance(tensor := args[0], Decoded):
        slot, name = tensor.slot, func.__self__.__name__ if name == "__get__" else name
        if name == "__set__" and func.__self__.__name__ == "data":
            return slot.set_data(args[1])
        if name in _ALIASES:
            return Decoded(slot)
        if name in _OF_SHAPE and slot.copy is None:
            return func(shards.local(slot.meta()), *args[1:], **kwargs)
        if name in _OF_DEVICE and slot.copy is None:
            return func(torch.empty(0, device=slot.device))
        if name in _MOVES and (moved := _moved(tensor, func, args[1:], kwargs)) is not None:
            return moved
    args, kwargs = tree_map_only(Decoded, plain, (args, kwargs))
    return func(*args, **kwargs)


def _moved(tensor: Decoded, func: Any, args: Any, kwargs: dict[str, Any]) -> Decoded | None:
    """The result of a call such as `to`, if that changes nothing but the device."""
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        return None
    slot, empty = tensor.slot, torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if (result := func(empty, *tree_map_only(Decoded, plain, args), **kwargs)) is empty:
        return tensor
    if result.dtype != empty.dtype or slot.is_edited():
        return None
    return Decoded(slot.copy_to(result.device))


def slot_of(value: object) -> Slot | None:
    shard = shards.local(value)
    return shard.slot if isinstance(shard, Decoded) else None


def plain(value: Any) -> Any:
    """The decoded copy behind a value that was handed out. Any other value passes as it is."""
    if (slot := slot_of(value)) is None:
        return value
    return slot.decoded() if shards.is_dtensor(value) else shards.local(slot.decoded())
