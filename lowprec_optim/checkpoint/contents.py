"""A checkpoint, whatever it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import rules
from ..rules.base import Algorithm, Group
from ..state.entry import Entry, Moment
from ..state.keys import flat_scale_key


@dataclass
class Checkpoint:
    groups: list[dict[str, Any]]
    """As in a state dict, with "params" as positions in `names` and `entries`."""
    algorithms: list[Algorithm]
    """One for each group."""
    names: list[str]
    """One for each parameter, all different."""
    entries: list[Entry | None]
    extras: dict[Any, Any] = field(default_factory=dict)
    """What wrappers keep in `optimizer.state` under keys that are no parameters."""

    @property
    def optimizer(self) -> str:
        """The name of the class that wrote it."""
        return rules.class_name(self.algorithms, self.groups[0])

    @property
    def named(self) -> bool:
        return all("param_names" in group for group in self.groups)

    def items(self) -> Iterator[tuple[str, Entry]]:
        """The parameters that have state."""
        for name, entry in zip(self.names, self.entries, strict=True):
            if entry is not None:
                yield name, entry

    def walk(self) -> Iterator[tuple[Algorithm, Group, str, Entry]]:
        """The algorithm, group, name and entry of each parameter that has state."""
        for algorithm, group in zip(self.algorithms, self.groups, strict=True):
            for position in group["params"]:
                if entry := self.entries[position]:
                    yield algorithm, group, self.names[position], entry

    def moments_by_scale_key(self) -> dict[str, Moment]:
        return {
            flat_scale_key(name, key): moment
            for name, entry in self.items()
            for key, moment in entry.moments.items()
        }
