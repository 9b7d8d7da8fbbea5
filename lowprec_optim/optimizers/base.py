"""The base of every optimizer: its groups and its step."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from .. import rules
from ..backends.runner import Runner
from ..backends.signals import uninterrupted
from ..checkpoint.model import Entry
from ..rules.base import Group, Progress, Rule
from ..storage.formats import Options
from ..storage.layout import STAMP, STEP, Layout, State, layout_of
from . import settings, work
from .replay import Replay
from .settings import Storage
from .stateful import Stateful
from .work import Batches, Item

LIVE: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class Optimizer(Stateful):
    """An optimizer whose moments are stored in a format of the user's choice."""

    _rule: ClassVar[Callable[[Group, Progress], Rule]]
    _variables: ClassVar[tuple[str, ...]] = (settings.VARIABLE,)

    _replay: Replay | None = None

    def __init__(
        self, params: ParamsT, defaults: Group, storage: Storage, backend: str | None
    ) -> None:
        self._runner = Runner(backend)
        self._adopted = {}
        super().__init__(
            params, {**defaults, **settings.storage_defaults(storage, self._variables)}
        )
        LIVE.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runner": self._runner, "_adopted": self._adopted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        LIVE.add(self)

    @property
    def active_backends(self) -> dict[torch.device, str]:
        """The name of the backend of each device that has stepped."""
        return dict(self._runner.active)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch checks the group on its own. Whether it must have names is decided here.
        others, self.param_groups[:] = list(self.param_groups), []
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups[:] = others
        settings.complete(param_group, self.defaults, type(self).__name__)
        if rules.identify(param_group) is not self._algorithm:
            extra = sorted(param_group.keys() - {"params", "param_names", *self.defaults})
            raise ValueError(f"A param group has the settings {extra} of another optimizer.")
        self._check_group(param_group)
        if not {p for group in others for p in group["params"]}.isdisjoint(param_group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        settings.align_names(
            others, param_group, borrowed="param_names" in self._adopted.get(0, {})
        )
        self.param_groups.append(param_group)

    def _check_group(self, group: Group) -> None:
        """Refuse a group that this algorithm cannot step."""

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. `closure`, if given, computes the loss and the gradients first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_disable_dynamo
    @torch.no_grad()
    def _step(self) -> None:
        if self._replay and self._replay.step(self):
            return
        self._replay = None
        for groups in self._rounds():
            rebuilt: dict[Tensor, State] = {}
            items = [
                item for group, params in groups for item in self._items(group, params, rebuilt)
            ]
            run = self._prepare(items)
            with uninterrupted():
                self._install(rebuilt)
                for item in items:
                    item.state[STEP].fill_(item.step)
                    if item.step == 2 and STAMP in item.state:
                        item.state[STAMP].bitwise_and_(~1)  # No longer a template.
                run()

    def _rounds(self) -> Iterator[list[tuple[Group, Sequence[Tensor]]]]:
        """The groups' parameters. One that is listed twice steps twice, as in torch."""
        yield [
            (group, list({id(p): p for p in group["params"]}.values()))
            for group in self.param_groups
        ]
        for group in self.param_groups:
            if len(set(map(id, group["params"]))) < len(group["params"]):
                for param in (Counter(group["params"]) - Counter(set(group["params"]))).elements():
                    yield [(group, [param])]

    def _layout(self, group: Group, dtype: torch.dtype, rank: int) -> Layout:
        return layout_of(self._algorithm.moments(group, rank), Options.of(group), dtype)

    def _items(
        self, group: Group, params: Sequence[Tensor], rebuilt: dict[Tensor, State]
    ) -> Iterator[Item]:
        layouts: dict[tuple[torch.dtype, int], Layout] = {}
        for param in params:
            if (grad := param.grad) is None:
                continue
            if (layout := layouts.get(kind := (param.dtype, param.ndim))) is None:
                settings.check_dtype(param, type(self).__name__, RuntimeError)
                layout = layouts[kind] = self._layout(group, *kind)
            work.check_grad(param, grad)
            state, fresh = self.state.get(param, {}), False
            if not layout.describes(state, param):
                work.check_param(param, layout)
                entry = self._entry(param, group) or Entry(0, template=bool(group["lr"] == 0))
                fresh = not entry.moments
                state = rebuilt[param] = self._build(param, group, entry)
            yield Item(param, grad, state, layout, group, int(state[STEP]) + 1, fresh)

    def _prepare(self, items: Sequence[Item]) -> Callable[[], None]:
        """Do all that can fail, changing nothing. The function that it returns takes the step."""
        batches, chosen = Batches(), dict[tuple[int, int, int, bool], Rule]()
        for item in items:
            key = (id(item.group), id(item.layout), item.step, item.fresh)
            if (rule := chosen.get(key)) is None:
                rule = chosen[key] = type(self)._rule(item.group, item.progress())
            batches.add(rule, item, item.grad, item.layout.slots)
        step = self._runner.prepare(batches.all())
        self._replay = Replay.record(self, items, batches, step)
        return step
