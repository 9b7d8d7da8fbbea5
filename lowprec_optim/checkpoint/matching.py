"""Which of a checkpoint's parameters and groups belong to which of an optimizer's."""

from collections.abc import Sequence

from ..errors import CheckpointError
from ..rules.base import Group
from ..state import names
from .contents import Checkpoint
from .foreign import muon_package


def _check_count(checkpoint: Checkpoint, groups: Sequence[Group]) -> None:
    saved, own = ([len(group["params"]) for group in side] for side in (checkpoint.groups, groups))
    if saved != own:
        raise CheckpointError(
            f"'param_groups' has groups of {saved} parameters, but the optimizer has {own}."
        )


def by_position(checkpoint: Checkpoint, groups: Sequence[Group]) -> Checkpoint:
    _check_count(checkpoint, groups)
    return muon_package.matched(checkpoint, groups)


def by_name(checkpoint: Checkpoint, groups: Sequence[Group]) -> Checkpoint:
    """The checkpoint in the order of the optimizer's groups; by position if either has no names."""
    if not checkpoint.named or not all("param_names" in group for group in groups):
        return by_position(checkpoint, groups)
    own, saved = names.of_groups(groups), checkpoint.names
    if set(own) != set(saved):
        own, saved = (
            names.unique([names.unwrapped(name) for name in side]) for side in (own, saved)
        )
    if missing := sorted(set(own) - set(saved)):
        raise CheckpointError(
            f"The checkpoint has no parameter {missing[0]!r} ({len(missing)} missing)."
        )
    if extra := sorted(set(saved) - set(own)):
        raise CheckpointError(
            f"The optimizer has no parameter {extra[0]!r} ({len(extra)} left over)."
        )
    position_of = {name: position for position, name in enumerate(saved)}
    order = [position_of[name] for name in own]
    unused = dict(enumerate(checkpoint.groups))
    matched, algorithms, first = [], [], 0
    for index, group in enumerate(groups):
        positions = range(first, first + len(group["params"]))
        members = {order[position] for position in positions}
        found = next((i for i, each in unused.items() if set(each["params"]) == members), None)
        if found is None:
            raise CheckpointError(
                f"'param_groups' has no group with the parameters of the optimizer's group {index}."
            )
        in_order = [checkpoint.names[order[position]] for position in positions]
        matched.append({**unused.pop(found), "params": list(positions), "param_names": in_order})
        algorithms.append(checkpoint.algorithms[found])
        first = positions.stop
    entries = [checkpoint.entries[i] for i in order]
    in_order = [checkpoint.names[i] for i in order]
    ordered = Checkpoint(matched, algorithms, in_order, entries, checkpoint.extras)
    return by_position(ordered, groups)
