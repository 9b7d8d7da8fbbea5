"""The names of parameters."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..rules.base import Group
from ..torch_private import WRAPPER_ATTRIBUTES


def unique(names: Sequence[str]) -> list[str]:
    """The names, with repeats as `name#2`, `name#3`, ..."""
    taken, seen, result = set(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        if seen[name] > 1:
            while f"{name}#{seen[name]}" in taken:
                seen[name] += 1
            name = f"{name}#{seen[name]}"
        result.append(name)
    return result


def of_groups(groups: Sequence[Group]) -> list[str]:
    """A name for each parameter, in order. Distributed checkpointing uses the names as ids."""
    names: list[str] = []
    for group in groups:
        given = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            unnamed = param if isinstance(param, str) else f"param_{len(names)}"
            names.append(str(given[index]) if len(given) == len(group["params"]) else unnamed)
    return unique(names)


def unwrapped(name: str) -> str:
    """A name without what DDP, torch.compile and activation checkpointing put into it."""
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPER_ATTRIBUTES), last])


def _hash_of_names(group: Group) -> int:
    return hash(tuple(group.get("param_names", ())))


class NameTracker:
    """Keeps each name with its parameter when someone edits a group's `params`.

    DeepSpeed, pruning and densification all do so, and torch leaves `param_names` as it was.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str, int]] = {}
        """By `id`: each parameter, its name, and a hash of the list that the name came from.

        A weak reference would not do, since `torch.utils.swap_tensors` refuses a tensor with one.
        """

    def _name(self, param: object, hashes: set[int]) -> str | None:
        """A parameter's known name, unless the list that held it has been edited since."""
        _, name, of_list = self._known.get(id(param), (None, None, None))
        return name if of_list in hashes else None

    def remember(self, groups: Sequence[Group]) -> None:
        """Note the present names, and let go of the parameters that have left."""
        aligned, self._known = self.aligned(groups), {}
        for group, named in zip(groups, aligned, strict=True):
            self.add(group, named.get("param_names", ()))

    def add(self, group: Group, names: Sequence[str]) -> None:
        of_list = _hash_of_names(group)
        for param, name in zip(group["params"], names, strict=False):
            self._known.setdefault(id(param), (param, name, of_list))

    def aligned(self, groups: Sequence[Group]) -> list[dict[str, Any]]:
        """Copies of the groups, in which any `param_names` has one name for each parameter.

        A parameter that took another's place takes its name. Any other new one is `param_<index>`.
        """
        hashes, copies, first = set(map(_hash_of_names, groups)), [], 0
        for group in groups:
            copies.append(dict(group))
            if "param_names" in group:
                names = [self._name(param, hashes) for param in group["params"]]
                given, taken = group["param_names"], set(names)
                for index in (i for i, name in enumerate(names) if name is None):
                    inherits = len(given) == len(names) and given[index] not in taken
                    names[index] = given[index] if inherits else f"param_{first + index}"
                copies[-1]["param_names"] = names
            first += len(group["params"])
        return copies
