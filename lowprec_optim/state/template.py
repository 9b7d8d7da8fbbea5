"""Noticing that distributed checkpointing loaded an optimizer's settings but not its moments.

It loads in place, into a state dict that the optimizer handed out, and with `allow_partial_load`
skips what the folder lacks. A folder of torch's optimizer has our `step` and our settings, but
none of our buffers. Such a dict looks valid, so it is compared with the last one that
`state_dict()` returned.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import CheckpointError
from ..rules.base import Group
from .stamp import STAMP


def _floats(groups: Sequence[Group], keys: Iterable[str]) -> Iterator[float]:
    for group in groups:
        for value in map(group.get, keys):
            items = value if isinstance(value, tuple | list) else [value]
            yield from (item for item in items if isinstance(item, float))


class Template:
    """What a state dict held when it was handed out. Holding the objects keeps their ids unique."""

    def __init__(self, state_dict: Mapping[str, Any], settings: Iterable[str]) -> None:
        self._settings = list(settings)
        self._floats = {id(x): x for x in _floats(state_dict["param_groups"], self._settings)}
        stamps = [state[STAMP] for state in state_dict["state"].values() if STAMP in state]
        self._stamps = {id(s): (s, s._version) for s in stamps if not s.is_inference()}

    def _untouched(self, stamp: Any) -> bool:
        return id(stamp) in self._stamps and stamp._version == self._stamps[id(stamp)][1]

    def check_filled(self, state_dict: Mapping[str, Any]) -> None:
        """Refuse this dict if every setting in it was replaced, and no stamp was written to."""
        groups, states = state_dict["param_groups"], state_dict["state"]
        floats = list(_floats(groups, self._settings))
        by_name = states and all(isinstance(key, str) for key in states)
        replaced = floats and self._floats.keys().isdisjoint(map(id, floats))
        if by_name and replaced and all(self._untouched(s.get(STAMP)) for s in states.values()):
            raise CheckpointError(
                "A partial load brought the optimizer's settings, but left its moments out. "
                "Convert a checkpoint of a torch optimizer first, with `lowprec-optim convert`."
            )
