"""An optimizer's state: reading it, replacing it, and moving it in and out of checkpoints."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .. import rules
from ..backends.signals import uninterrupted
from ..checkpoint import collective, entries, matching, state_dicts, states
from ..checkpoint.distributed_template import Template
from ..checkpoint.model import Checkpoint, Entry, Moment, Source
from ..errors import CheckpointError
from ..rules.base import Algorithm, Group
from ..storage import shards
from ..storage.formats import FACTORS, SECOND_MOMENTS, Options
from ..storage.layout import State, layout_of, scale_key
from . import settings, work

Match = Callable[[Checkpoint, Sequence[Group]], Checkpoint]


class Stateful(torch.optim.Optimizer):
    """All of an optimizer but its arguments and its step."""

    _algorithm: ClassVar[Algorithm]
    _fixed: ClassVar[Group] = {}
    """Settings that no checkpoint changes."""
    _adopted: dict[int, Group]
    """For each group, the settings that it has only because a checkpoint had them."""
    _template: Template | None = None
    """The last state dict that was handed out."""

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _install(self, rebuilt: dict[Tensor, State]) -> None:
        if rebuilt:
            known = entries.known_keys(self._algorithm)
            for param, state in rebuilt.items():
                state |= {k: v for k, v in self.state.get(param, {}).items() if k not in known}
                self.state[param] = state

    def _entry(self, param: Tensor, group: Group) -> Entry | None:
        """A parameter's state as it is now, whoever put it there."""
        if not (state := self.state.get(param)):
            return None
        known = entries.known_keys(self._algorithm)
        (state,) = entries.fetch_scalars([{k: v for k, v in state.items() if k in known}])
        return entries.read(self._name(param, group), state, self._algorithm, group)

    def _build(self, param: Tensor, group: Group, entry: Entry, complete: bool = True) -> State:
        needed = self._algorithm.moments(group, param.ndim) if complete else ()
        name = self._name(param, group) if entry.moments else ""
        return states.build(name, entry, param, self._algorithm, Options.of(group), needed)

    def _name(self, param: Tensor, group: Group) -> str:
        """What to call a parameter in an error."""
        position = next(i for i, each in enumerate(group["params"]) if each is param)
        if position < len(group.get("param_names", ())):
            return str(group["param_names"][position])
        before = takewhile(lambda each: each is not group, self.param_groups)
        return f"param_{position + sum(len(each['params']) for each in before)}"

    def _group_of(self, param: Tensor) -> Group:
        for group in self.param_groups:
            if any(each is param for each in group["params"]):
                return group
        raise ValueError("This tensor is not one of the optimizer's parameters.")

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Decoded fp32 copies of a parameter's moments, by name. Zeros before its first step."""
        group = self._group_of(param)
        entry = self._entry(param, group)
        if entry is None:
            state = self._build(param, group, Entry(0))
            entry = entries.read("", state, self._algorithm, group) or Entry(0)
        return {key: moment.read().decode() for key, moment in entry.moments.items()}

    def set_moments(self, param: Tensor, **moments: Tensor) -> None:
        """Encode new values for some of a parameter's moments. The step count stays."""
        group = self._group_of(param)
        valid = self._algorithm.moments(group, param.ndim)
        entry = self._entry(param, group) or Entry(0)
        for key, given in moments.items():
            if key not in valid:
                raise ValueError(f"Invalid moment: {key!r}. This parameter has {list(valid)}.")
            value = torch.as_tensor(given)
            if value.is_complex():
                raise ValueError(f"{key} cannot be complex.")
            if key in SECOND_MOMENTS + FACTORS and shards.whole((value < 0).any()):
                raise ValueError(f"{key} is a mean of squares, and cannot be negative.")
            value = value if value.dtype == torch.float64 else value.float()
            entry.moments[key] = Moment(Source.of(key, value))
        entry.template = False
        work.check_param(param, layout_of(valid, Options.of(group), param.dtype))
        self._install({param: self._build(param, group, entry)})

    def reset_state(self, param: Tensor) -> None:
        """Forget a parameter's state, so that its next step is its first."""
        self._group_of(param)
        self.state.pop(param, None)

    def _conform(self) -> None:
        """Bring the state in line with options or weights that changed since the last step."""
        rebuilt, stock = {}, self._algorithm.stock_keys
        for group in self.param_groups:
            options = Options.of(group)
            for param in group["params"]:
                if not (state := self.state.get(param)):
                    continue
                present = tuple(m for m in stock if scale_key(m) in state or stock[m] in state)
                if layout_of(present, options, param.dtype).has_formats(state):
                    continue
                if entry := self._entry(param, group):
                    rebuilt[param] = self._build(param, group, entry, complete=False)
        self._install(rebuilt)

    @_disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """torch's state dict, plus a `<param>_<moment>_0.SCALE_VALUE` per 16-bit moment."""
        self._conform()

        def complete(_: object, state_dict: dict[str, Any]) -> None:
            state_dicts.add_scale_keys(state_dict)
            self._template = Template(state_dict, self.defaults)

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of ours, or of the class that this one replaces.

        Raises `CheckpointError`, and changes nothing, if it does not fit. If parameters are
        sharded, call it on every rank.
        """
        self._load(lambda: self._read(state_dict), matching.by_position)

    def _read(self, state_dict: dict[str, Any]) -> Checkpoint:
        # torch's own method would cast the buffers and scales to the weights' dtype.
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            if (result := hook(self, state_dict)) is not None:
                state_dict = result
        checkpoint = state_dicts.read(state_dict)
        if self._template:
            self._template.check_filled(state_dict)
        return checkpoint

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Paddle's name for `load_state_dict`."""
        self.load_state_dict(state_dict)

    def _checkpoint(self) -> Checkpoint:
        """The live state, not copied."""
        return state_dicts.read(self.state_dict())

    def _restore(self, checkpoint: Checkpoint, match: Match) -> None:
        self._load(lambda: checkpoint, match)

    def _load(self, read: Callable[[], Checkpoint], match: Match) -> None:
        """Load on all the ranks that share the parameters, or on none."""
        params = self._params()
        ranks = collective.Ranks(params)
        with ranks.failing_together():
            checkpoint = self._matched(read(), match)
        if ranks:
            # Ranks that agree on this much run the same collectives from here on.
            sharded = [i for i, param in enumerate(params) if shards.process_groups(param)]
            ranks.check_agreement(collective.facts_of(checkpoint, sharded))
        with ranks.failing_together():
            commit = self._stage(checkpoint, matching.by_position)
        commit()

    def _matched(self, checkpoint: Checkpoint, match: Match) -> Checkpoint:
        if checkpoint.algorithm is not self._algorithm:
            own = rules.class_name(self._algorithm, self.defaults)
            raise CheckpointError(
                f"A checkpoint of {checkpoint.optimizer} cannot be loaded into {own}."
            )
        return match(checkpoint, self.param_groups)

    def _stage(self, checkpoint: Checkpoint, match: Match) -> Callable[[], None]:
        """Check and read a whole checkpoint. The function that it returns puts it in place."""
        checkpoint = self._matched(checkpoint, match)
        groups, adopted, builds = [], {}, {}
        for index, (own_group, saved) in enumerate(
            zip(self.param_groups, checkpoint.groups, strict=True)
        ):
            group, adopted[index] = settings.merge(
                own_group, saved, self.defaults, self._adopted.get(index, {})
            )
            group |= self._fixed
            groups.append(group)
            options = Options.of(group)
            for param, position in zip(group["params"], saved["params"], strict=True):
                if entry := checkpoint.entries[position]:
                    builds[param] = (checkpoint.names[position], entry, options)
        # Sharded ones first: the others may fail on one rank, which then joins no collective.
        loaded: dict[Tensor, State] = {param: {} for param in builds}
        for param in sorted(builds, key=lambda param: not shards.process_groups(param)):
            name, entry, options = builds[param]
            try:
                layout = layout_of(tuple(entry.moments), options, param.dtype)
            except ValueError as error:
                raise CheckpointError(f"The settings for {name!r} do not fit it: {error}") from None
            work.check_param(param, layout)
            loaded[param] = states.build(name, entry, param, self._algorithm, options)

        def commit() -> None:
            # In place, so that wrappers and schedulers that hold these see the load.
            targets: list[dict[Any, Any]] = [*self.param_groups, self.state, self._adopted]
            news: list[dict[Any, Any]] = [*groups, loaded, adopted]
            with uninterrupted():
                for target, contents in zip(targets, news, strict=True):
                    target.clear()
                    target.update(contents)
            for hook in self._optimizer_load_state_dict_post_hooks.values():
                hook(self)

        return commit
