"""`optimizer.state[param]`: our tensors, and a view of them under the stock class's keys.

Reading such a key decodes a copy, which stays until the next step. A clone of what it was decoded
from stays with it, so that the step can tell whether it was edited, even through `.data`.
"""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from ..formats.layout import LOW
from ..rules.base import Algorithm, Group
from ..tensors import shards
from ..transaction import Write
from . import reading, stock, variance
from .entry import STEP, Entry, Moment, Source, State
from .stamp import STAMP

_DELETED: Any = object()


class Owner(NamedTuple):
    algorithm: Algorithm
    group: Group
    dtype: torch.dtype
    """That of the decoded copies."""


class _Copy(NamedTuple):
    value: Any
    stamped: bool
    """Whether the state had not been reset when this was made."""
    origin: Entry | None = None
    """What it was decoded from. None if it was assigned."""
    watched: tuple[tuple[str, Tensor, int], ...] = ()
    """The live tensors behind it, with their keys and versions."""
    version: int = 0


@cache
def view_keys(algorithm: Algorithm) -> tuple[str, ...]:
    return (*stock.buffers_by_key(algorithm), *algorithm.scalars.values())


def _differ(a: Tensor, b: Tensor) -> bool:
    a, b = shards.local(a), shards.local(b)
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return True
    return not torch.equal(a, b) and bool(((a != b) & ~(a.isnan() & b.isnan())).any())


class LiveState(dict[str, Any]):
    """Iteration shows only what is really in the dict."""

    owner: Owner | None = None
    copies: Mapping[str, _Copy] = {}
    aside: "LiveState | None" = None
    """Inside `torch_state`, the dict is in the stock layout, and this is what it was before."""
    pending = False
    """Whether it has either."""

    @classmethod
    def of(cls, state: State, owner: Owner) -> "LiveState":
        """A new dict of the same tensors, in our layout as far as it ever had that."""
        keys, aside = view_keys(owner.algorithm), getattr(state, "aside", None)
        new = cls() if aside is None else aside.copy()
        if isinstance(state, LiveState) and aside is None:
            vars(new).update(vars(state))
        new.owner = owner
        new.update({key: value for key, value in state.items() if key not in keys})
        counted = aside is not None and stock.step_of(int(aside[STEP]), owner.algorithm)
        if aside is not None and counted and counted[STEP] == state.get(STEP):
            new[STEP] = aside[STEP]  # The stock class's count may be a rounded one.
        for key in keys:
            if not dict.__contains__(state, key):
                if aside is not None:
                    new._remember(key, _DELETED)
            elif reading.is_placeholder(state[key]):
                continue
            elif aside is None or state[key] is not aside.get(key):
                new[key] = state[key]
        return new

    def _owner_of(self, key: object) -> Owner | None:
        """The owner, if the key belongs to the view."""
        viewed = self.owner and key in view_keys(self.owner.algorithm)
        return self.owner if viewed and dict.__contains__(self, STAMP) else None

    def _remember(self, key: str, value: Any, *decoded: Any) -> None:
        self.copies = {**self.copies, key: _Copy(value, bool(self[STAMP]), *decoded)}
        self.pending = True

    def _own_entry(self, name: str, owner: Owner) -> Entry | None:
        known = reading.known_keys(owner.algorithm)
        (state,) = reading.fetch_scales(
            [{k: v for k, v in self.items() if k in known}], [owner.algorithm]
        )
        return reading.read(name, state, owner.algorithm, owner.group, live=True)

    def _is_edited(self, key: str, owner: Owner) -> bool:
        value, stamped, origin, _, version = self.copies[key]
        if stamped and not self[STAMP]:
            return False  # The state was reset afterwards.
        if origin is None or (shards.is_dtensor(value) and value._version != version):
            return True
        buffers = stock.buffers_by_key(owner.algorithm)[key]
        return _differ(value, stock.tensor_of(origin, buffers, owner.group, owner.dtype))

    def __contains__(self, key: object) -> bool:
        if (owner := self._owner_of(key)) is None:
            return super().__contains__(key)
        if (made := self.copies.get(str(key))) is not None:
            return made.value is not _DELETED
        buffers = stock.buffers_by_key(owner.algorithm).get(str(key))
        return buffers is None or all(f"{buffer.name}_scale" in self for buffer in buffers)

    def __missing__(self, key: str) -> Any:
        if (owner := self._owner_of(key)) is None or key not in self:
            raise KeyError(key)
        if made := self.copies.get(key):
            same = all(self.get(k) is t and t._version == v for k, t, v in made.watched)
            if same or self._is_edited(key, owner):
                return made.value
        own = {stock_key: own for own, stock_key in owner.algorithm.scalars.items()}
        if key in own:
            return self[own[key]]
        with torch.inference_mode(False), torch.no_grad():
            return self._decode(key, owner)

    def _decode(self, key: str, owner: Owner) -> Tensor:
        entry = self._own_entry("state", owner) or Entry(0)
        buffers = stock.buffers_by_key(owner.algorithm)[key]
        first, moment = buffers[0], entry.moments[buffers[0].name]
        as_stock = len(buffers) == 1 and not first.stock_stride and not entry.share
        if as_stock and moment.format.is_moment(moment.scale, owner.dtype):
            buffer: Tensor = self[moment.format.key]
            return buffer
        names = {name for buffer in buffers for name in (buffer.name, buffer.about)}
        used = {name: moment for name, moment in entry.moments.items() if name in names}
        origin = replace(entry, moments={n: _cloned(m) for n, m in used.items()}, low=None)
        value = stock.tensor_of(origin, buffers, owner.group, owner.dtype)
        keys = [k for m in used.values() for k in (*m.sources, m.format.scale_key)]
        watched = tuple((k, self[k], self[k]._version) for k in keys)
        self._remember(key, value, origin, watched, value._version)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if self._owner_of(key) is None:
            super().__setitem__(key, value)
        else:
            self._remember(key, value)

    def __delitem__(self, key: str) -> None:
        if self._owner_of(key) is None or key not in self:
            super().__delitem__(key)
        else:
            self._remember(key, _DELETED)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        if key not in self:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *others: Any, **items: Any) -> None:
        for key, value in dict(*others, **items).items():
            self[key] = value

    def __ior__(self, other: Any) -> "LiveState":  # type: ignore[override,misc]
        self.update(other)
        return self

    def clear(self) -> None:
        for write in self.replacing({}, self.owner):
            write()

    def copy(self) -> "LiveState":
        new = LiveState(self)
        vars(new).update(vars(self))
        return new

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "LiveState":
        contents = copy.deepcopy(self.plain(), memo)
        return LiveState.of(contents, self.owner) if self.owner else LiveState(contents)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The one kind of dict that `torch.load(weights_only=True)` can rebuild this way.
        return OrderedDict, (), None, None, iter(self.plain().items())

    def replacing(self, contents: State, owner: Owner | None) -> list[Write]:
        """The writes that give it new contents and no view. Whoever holds it sees them."""
        emptying = [Write(dict.clear, self), Write(vars(self).clear)]
        return [*emptying, Write(dict.update, self, contents), Write(setattr, self, "owner", owner)]

    def expanding(self, owner: Owner) -> list[Write]:
        """The writes that put it in the stock layout."""
        known = reading.known_keys(owner.algorithm)
        aside = LiveState.of({key: value for key, value in self.items() if key in known}, owner)
        contents = stock.step_of(int(self[STEP]), owner.algorithm)
        contents |= {key: aside[key] for key in view_keys(owner.algorithm) if key in aside}
        contents |= {key: value for key, value in self.items() if key not in known}
        marking = Write(vars(self).update, aside=aside, pending=True)
        return [*self.replacing(contents, owner), marking]

    def edits(self) -> dict[str, Any]:
        """The keys of the view that were assigned or edited. None for a deleted one."""
        keys = [k for k in self.copies if (o := self._owner_of(k)) and self._is_edited(k, o)]
        return {key: self.get(key) for key in keys}

    def plain(self) -> State:
        """A plain dict from which `of` makes the same state."""
        state = LiveState.of(self, self.owner) if self.owner else self
        return {**state, **state.edits()}

    def entry(self, name: str, owner: Owner, shape: tuple[int, ...]) -> Entry | None:
        """Its state with the edits applied, for a parameter of this shape. None if it is new."""
        algorithm, edits, base = owner.algorithm, self.edits(), self._own_entry(name, owner)
        if base and base.step == 0 and STAMP in self and not self[STAMP]:
            base = None  # Every tensor was zeroed.
        if not edits:
            return base
        given = {key: value for key, value in edits.items() if value is not None}
        by_key = stock.buffers_by_key(algorithm)
        dropped = {b.name: None for key in by_key.keys() & edits.keys() for b in by_key[key]}
        changes = stock.moments_of(name, given, algorithm, owner.group, shape)
        entry = variance.with_moments(base or Entry(0), {**dropped, **changes})
        entry.scalars = entry.scalars | reading.scalars_of(name, given, algorithm.scalars)
        if entry.low and entry.low.shape != shape:
            entry.low = None  # The parameter was exchanged, and these bits were the old one's.
        for key in by_key.keys() & given.keys() if base else ():
            value, _, origin, _, version = self.copies[key]
            if origin and shards.process_groups(value) and value._version == version:
                entry = _at_old_scales(entry, origin, f"{name}.{key}")
        return entry


def _cloned(moment: Moment) -> Moment:
    sources = {key: Source.of(s.key, s.read().clone()) for key, s in moment.sources.items()}
    return replace(moment, sources=sources)


def _at_old_scales(entry: Entry, old: Entry, what: str) -> Entry:
    """For an edit of which other ranks may know nothing, so that no collective can run."""
    entry = variance.with_share(entry, old.share)
    for name, moment in old.moments.items():
        if (stored := entry.moments[name].read().convert_alone(moment.read())) is None:
            raise RuntimeError(
                f"This rank's shard of {what!r} was edited to values that need a new scale. Assign "
                "the sharded tensor on every rank instead."
            )
        sources = {key: Source.of(key, tensor) for key, tensor in stored.tensors.items()}
        new = Moment(stored.format, sources, stored.scale)
        entry = replace(entry, moments=entry.moments | {name: new})
    return entry


def without_low(state: LiveState) -> None:
    """Forget the extra bits of a state in the stock layout, whose parameter was exchanged."""
    if state.aside is not None and LOW in state.aside:
        state.aside[LOW] = torch.zeros_like(state.aside[LOW])


_pytree.register_pytree_node(
    LiveState,
    lambda state: (list((plain := state.plain()).values()), list(plain)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)
