"""Noticing that distributed checkpointing loaded an optimizer's settings but not its moments.

It loads in place, into a state dict that the optimizer handed out, and with `allow_partial_load`
skips what the folder lacks. A folder of torch's optimizer has our `step` and our settings, but
none of our buffers. Such a dict looks valid, so it is compared with the last one that
`state_dict()` returned.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..errors import CheckpointError
from ..rules.base import Group
from ..rules.lion import DECAY_LR
from ..state.keys import STAMP, STEP
from ..torch_private import version_of
from .contents import Checkpoint


def _floats(groups: Sequence[Group], keys: Iterable[str]) -> Iterator[float]:
    for group in groups:
        for value in map(group.get, keys):
            items = value if isinstance(value, tuple | list) else [value]
            yield from (item for item in items if isinstance(item, float))


class HandedOut:
    """What a state dict held when it was handed out. Holding the objects keeps their ids unique."""

    def __init__(self, state_dict: Mapping[str, Any], settings: Iterable[str]) -> None:
        self._settings = [key for key in settings if key != DECAY_LR]  # Only ours has it.
        self._floats = list(_floats(state_dict["param_groups"], self._settings))
        states = [state for state in state_dict["state"].values() if isinstance(state, Mapping)]
        marks = [state.get(key) for state in states for key in (STAMP, STEP)]
        tensors = [mark for mark in marks if isinstance(mark, Tensor) and not mark.is_inference()]
        self._marks = {id(mark): (mark, version_of(mark)) for mark in tensors}

    def _untouched(self, mark: Any) -> bool:
        return id(mark) in self._marks and version_of(mark) == self._marks[id(mark)][1]

    def check_filled(self, state_dict: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        """Refuse this dict if it shows a load that wrote to no stamp."""
        saved, entries = state_dict["state"], [entry for _, entry in checkpoint.items()]
        states = [state for state in saved.values() if isinstance(state, Mapping)]
        by_name = all(isinstance(key, str) for key in saved)
        untouched = all(self._untouched(state.get(STAMP)) for state in states)
        if not (by_name and untouched and any(entry.moments for entry in entries)):
            return
        floats = list(_floats(state_dict["param_groups"], self._settings))
        loaded = bool(floats) and set(map(id, self._floats)).isdisjoint(map(id, floats))
        if all(algorithm.stock_step is Tensor for algorithm in checkpoint.algorithms):
            loaded &= not all(self._untouched(state.get(STEP)) for state in states)
        else:
            # A load also replaces the settings that are equal, which no user's edit does.
            equal = any(old == new for old, new in zip(self._floats, floats, strict=False))
            loaded &= equal or all(entry.is_template for entry in entries)
        if loaded:
            raise CheckpointError(
                "A partial load brought the optimizer's settings, but left its moments out. "
                "Convert a checkpoint of a torch optimizer first, with `lowprec-optim convert`."
            )
