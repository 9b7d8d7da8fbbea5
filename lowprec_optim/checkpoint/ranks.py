"""Saving and loading on all the ranks that share some tensors.

What fails on one rank must fail on all, before any of them changes anything or waits in a
collective that the failed rank will not join.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
import xxhash
from torch import Tensor

from ..errors import CheckpointError
from ..files import PathLike
from ..formats.options import Options
from ..state.entry import Source
from ..state.keys import flat_key
from ..tensors import shards
from . import container, file
from .contents import Checkpoint

_Value = TypeVar("_Value")

Facts = Mapping[tuple[int, str], tuple[str, str]]
"""For a parameter's position and an aspect of its state: what to call that, and its value."""


class _Failure(NamedTuple):
    """An exception, as it is sent to other ranks. Not every exception survives pickling."""

    rank: int
    kind: type[Exception]
    errno: int | None
    message: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        rank = dist.get_rank()
        if isinstance(error, CheckpointError):
            return cls(rank, CheckpointError, None, str(error))
        if isinstance(error, OSError):
            kind = type(error) if type(error).__module__ == "builtins" else OSError
            return cls(rank, kind, error.errno, str(error))
        return cls(rank, RuntimeError, None, f"{type(error).__name__}: {error}")

    def error(self) -> Exception:
        message = f"On rank {self.rank}: {self.message}"
        return self.kind(message) if self.errno is None else self.kind(self.errno, message)


class Ranks:
    """The meshes of those of some parameters that are sharded. Without any, just this process."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        sharded = (param for param in params if shards.process_groups(param))
        self._groups = list(dict.fromkeys(g for p in sharded for g in shards.mesh_groups(p)))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def exchange(self, value: _Value) -> dict[_Value, int]:
        """The different values that the ranks have, each with the lowest rank that has it."""
        known = {value: dist.get_rank()}
        for group in self._groups:
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, known, group=group)
            pairs = [pair for each in gathered for pair in each.items()]
            known = dict(sorted(pairs, key=lambda pair: -pair[1]))
        return dict(sorted(known.items(), key=lambda pair: pair[1]))

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any."""
        if not self:
            yield
            return
        try:
            yield
        except Exception as error:
            self.exchange(_Failure.of(error))
            raise
        outcomes: Iterable[_Failure | None] = self.exchange(None)
        for failure in filter(None, outcomes):
            raise failure.error()

    def difference(self, facts: Facts) -> str | None:
        """The first of some facts that the ranks disagree on, in words."""
        values = sorted((key, value) for key, (_, value) in facts.items())
        if len(self.exchange(xxhash.xxh3_128_digest(repr(values).encode()))) == 1:
            return None
        (first, rank), (second, other), *_ = self.exchange(tuple(facts.items())).items()
        ours, theirs, absent = dict(first), dict(second), ("", "absent")
        for key in {**ours, **theirs}:
            (label, a), (other_label, b) = ours.get(key, absent), theirs.get(key, absent)
            if a != b:
                return f"{label or other_label} is {a} on rank {rank}, but {b} on rank {other}."
        return None

    def check_agreement(self, facts: Facts) -> None:
        if difference := self.difference(facts):
            raise CheckpointError(
                f"{difference} The ranks that share a tensor need the same checkpoint, step "
                "count and scales."
            )


def facts_of(checkpoint: Checkpoint, positions: Iterable[int]) -> Facts:
    """All about some parameters' state but its contents. Ranks may name them differently."""
    facts, wanted = {}, set(positions)
    for group in checkpoint.groups:
        for position in filter(wanted.__contains__, group["params"]):
            name, entry = checkpoint.names[position], checkpoint.entries[position]
            found: dict[str, object] = {"the format": tuple(Options.of(group))}
            if entry:
                found["the step"] = entry.step
                for key, source in entry.contents().items():
                    found[key] = f"{source.dtype}{list(source.shape)}"
                for key, moment in entry.moments.items():
                    found[f"the {key} scale"] = moment.scale
            for aspect, value in found.items():
                facts[position, aspect] = (f"Of {name!r}, {aspect}", str(value))
    return facts


def _unsharded_contents(checkpoint: Checkpoint, params: list[Tensor]) -> Facts:
    """Checksums of the state that every rank has whole, and of which the file holds one copy."""
    facts = {}
    for position, (param, entry) in enumerate(zip(params, checkpoint.entries, strict=True)):
        if entry and not shards.process_groups(param):
            name = checkpoint.names[position]
            for key, source in (entry.contents() | file.extra_tensors(entry)).items():
                data = container.raw_bytes(file.gather(source))
                label = f"The checksum of {flat_key(name, key)!r}"
                facts[position, key] = (label, xxhash.xxh3_64_hexdigest(data))
    return facts


def write(params: list[Tensor], live: Callable[[], Checkpoint], path: PathLike) -> None:
    """Save the state of `params`. Where some are sharded, the lowest of their ranks writes."""
    if not (ranks := Ranks(params)):
        file.write(live(), path)
        return
    with ranks.failing_together():
        checkpoint = live()
        sharded = [i for i, param in enumerate(params) if shards.process_groups(param)]
        facts, contents = facts_of(checkpoint, sharded), _unsharded_contents(checkpoint, params)
        pending = iter(file.tensors_of(checkpoint))
    ranks.check_agreement(facts)
    if difference := ranks.difference(contents):
        raise CheckpointError(
            f"{difference} That parameter is not sharded, and one file can hold only one rank's "
            "state of it. Average its gradient over the ranks, or have each rank save its own "
            "optimizer.state_dict() with torch.save."
        )
    writer = ranks.exchange(None)[None]

    def fetch(_: Source) -> Tensor:
        return file.gather(next(pending))

    with ranks.failing_together():
        try:
            if dist.get_rank() == writer:
                file.write(checkpoint, path, fetch)
        finally:
            # A writer that has failed still joins the gathers that the others are waiting in.
            for source in pending:
                file.gather(source)
