"""Keeping each name with its parameter when someone edits a group's `params`.

torch leaves `param_names` as it was. DeepSpeed, pruning and densification all do this.
"""

from collections.abc import Sequence
from typing import Any

from ..rules.base import Group


def _listing(group: Group) -> int:
    return hash(tuple(group.get("param_names", ())))


class Naming:
    def __init__(self) -> None:
        self._known: dict[int, tuple[object, str, int]] = {}
        """By `id`: each parameter, its name, and a hash of the list that the name came from.

        A weak reference would not do, since `torch.utils.swap_tensors` refuses a tensor with one.
        """

    def _name(self, param: object, listings: set[int]) -> str | None:
        _, name, listing = self._known.get(id(param), (None, None, None))
        return name if listing in listings else None  # Else the names themselves were edited.

    def remember(self, groups: Sequence[Group]) -> None:
        """Note the present names, and let go of the parameters that have left."""
        known: dict[int, tuple[object, str, int]] = {}
        for group, aligned in zip(groups, self.aligned(groups), strict=True):
            listing = _listing(group)
            for param, name in zip(group["params"], aligned.get("param_names", ()), strict=False):
                known.setdefault(id(param), (param, name, listing))
        self._known = known

    def aligned(self, groups: Sequence[Group]) -> list[dict[str, Any]]:
        """Copies of the groups, in which any `param_names` has one name for each parameter.

        A parameter that took another's place takes its name. Any other new one is `param_<index>`.
        """
        listings, copies, first = set(map(_listing, groups)), [], 0
        known = [[self._name(p, listings) for p in group["params"]] for group in groups]
        for group, names in zip(groups, known, strict=True):
            copies.append(dict(group))
            if "param_names" in group:
                given, taken = group["param_names"], set(names)
                for index in (i for i, name in enumerate(names) if name is None):
                    inherits = len(given) == len(names) and given[index] not in taken
                    names[index] = given[index] if inherits else f"param_{first + index}"
                copies[-1]["param_names"] = names
            first += len(names)
        return copies
