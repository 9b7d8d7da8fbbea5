"""Choosing one optimizer of a checkpoint that holds several."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import CheckpointError

T = TypeVar("T")

Keys = tuple[Any, ...]
"""The keys that lead to an optimizer's state."""


@dataclass(frozen=True)
class Choice:
    """A path that also says which of its optimizers is meant."""

    path: str
    optimizer: str | None

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def choose(found: Mapping[Keys, T], wanted: str | None, what: str) -> tuple[Keys, T]:
    """The optimizer whose keys, joined by dots, or else whose position is `wanted`."""
    if not found:
        raise CheckpointError(f"{what} holds no optimizer's state: it has no 'param_groups'.")
    names = [".".join(f"{key!s:.200}" for key in keys) or "0" for keys in found]
    choices = {str(position): keys for position, keys in enumerate(found)}
    choices |= zip(names, found, strict=True)
    if wanted is None and len(found) > 1:
        places = ", ".join("".join(f"[{key!r}]" for key in keys) for keys in [*found][:50])
        raise CheckpointError(
            f"{what} holds several optimizers, at {places:.200}. Choose one, as with "
            f"--optimizer {names[-1]:.100}; in Python, pass its state dict or its own path."
        )
    if wanted is not None and wanted not in choices:
        raise CheckpointError(
            f"{what} has no optimizer {wanted!r}. It has {', '.join(names):.200}."
        )
    keys = next(iter(found)) if wanted is None else choices[wanted]
    return keys, found[keys]
