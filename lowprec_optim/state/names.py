"""The names of parameters, and the flat keys that are made from them."""

from collections import Counter
from collections.abc import Sequence

from ..rules.base import Group

SCALE_SUFFIX = ".SCALE_VALUE"

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def flat_key(param: str, key: str) -> str:
    """What a key of a parameter's state is called in a file."""
    if key.endswith("_scale"):
        return flat_scale_key(param, key.removesuffix("_scale"))
    if key == "step" or key.startswith("_"):
        return f"{param}_{key.removeprefix('_')}"
    return f"{param}_{key}_0"


def flat_scale_key(param: str, moment: str) -> str:
    return flat_key(param, moment) + SCALE_SUFFIX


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
    """A name for each parameter, in order. Distributed checkpointing has them as the ids."""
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
    return ".".join([*(part for part in path if part not in _WRAPPERS), last])
