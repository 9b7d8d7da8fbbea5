"""Sorting the parameters of a step into launches, and reusing those while nothing changes.

Sorting costs more than the kernel does on a small tensor. So a plan keeps its tables, with a
signature of everything that went into them. It holds no parameter, gradient or state, so it keeps
no memory alive, and it uses no address that the signature has not just confirmed.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, sub
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.program import GRAD_FACTOR, Form
from ..backends.runner import Runner
from ..backends.table import SETTING, FusedLaunch, Setting
from ..formats.base import GRAD
from ..formats.layout import Layout
from ..formats.options import Options, layout_of
from ..rules.base import Algorithm, Buffer, Group, Progress, Rule
from ..state import building, settings, view
from ..state.entry import STEP, Entry
from ..state.stamp import STAMP, TEMPLATE_BIT
from ..tensors import cuts, memory, shards
from ..transaction import Transaction, Work, Write
from . import sparse
from .bundle import Bundle, Workspace, bundles
from .launching import Started
from .member import Member, Order, Route, check_tensors
from .request import Request
from .signature import NO_ADDRESS, Signature

_Key = tuple[int, int]
"""A kind's index, and a step count when the plan was made."""
_process_groups = attrgetter("process_groups")


class _Kind(NamedTuple):
    """Parameters that get the same rule at the same step."""

    group: int
    algorithm: Algorithm
    layout: Layout
    fresh: bool


class _Unit(NamedTuple):
    """Some parameters, by their places, and the fused launch that steps them. Else a bundle."""

    places: list[int]
    process_groups: tuple[Any, ...]
    launch: Any = None
    device: Any = None
    keys: Sequence[_Key] = ()
    """One for each setting of the launch's table."""


class _Task(NamedTuple):
    """Units that step all or not at all, by their numbers, and the places of their parameters."""

    numbers: list[int]
    places: list[int]
    launches: Iterable[Sequence[FusedLaunch]] = ()
    """The fused ones, for each device. A device has one fused backend."""


class Plan:
    def __init__(self, request: Request, runner: Runner) -> None:
        """Check everything, build the state that is missing and compile. Changes nothing."""
        self._runner = runner
        self._signature: Signature | None = None
        self._reused = False
        self._buffers: dict[tuple[int, int], tuple[Algorithm, tuple[Buffer, ...]]] = {}
        """For each group's index, and each number of dimensions that its parameters have."""
        groups = [index for index, size in enumerate(request.sizes) for _ in range(size)]
        kinds: dict[_Kind, int] = {}
        self._kind_at = [
            kinds.setdefault(self._admit(request, place, group), len(kinds))
            for place, group in enumerate(compress(groups, request.stepping))
        ]
        self._kinds = list(kinds)
        self._counts = [ctypes.c_int64.from_address(s[STEP].data_ptr()) for s in request.states]
        self._first_steps = self._steps = [count.value + 1 for count in self._counts]
        self._keys = list(zip(self._kind_at, self._steps, strict=True))
        """Parameters with the same key get the same rule, for as long as the plan matches."""
        self._one_of = {key: place for place, key in enumerate(self._keys)}
        self._youngest = min(self._one_of.values(), key=self._steps.__getitem__, default=0)
        self._choose_rules(request)
        self._forms = list(map(Form.of, self._rules.values()))
        self._units = self._sort(request)
        self._tasks = self._order(request)
        pairs = zip(request.states, self._kind_at, strict=True)
        keys = [(key, state, self._kinds[kind].layout) for state, kind in pairs for key in state]
        ours = [key == STEP or key in layout.tensors for key, _, layout in keys]
        owned = [state[key] for key, state, _ in compress(keys, ours)]
        request.written = list(map(shards.local, request.params + owned))
        alike = all(map(shards.same_sharding, request.grads, request.params))
        if alike and not request.rebuilt and not any(map(Tensor._is_zerotensor, request.grads)):
            with suppress(*NO_ADDRESS):
                self._signature = Signature(request, ours)

    def _admit(self, request: Request, place: int, index: int) -> _Kind:
        store, param, group = request.store, request.params[place], request.groups[index]
        algorithm, fresh = store.algorithm_of(group), False
        settings.check_param(param, algorithm, type(store.optimizer).__name__, RuntimeError)
        state = request.states[place] or {}
        check_tensors(store.name(param), param, request.grads[place], state, algorithm)
        buffers = algorithm.buffers_of(group, param.ndim)
        self._buffers[index, param.ndim] = algorithm, buffers
        layout = layout_of(buffers, Options.of(group), param)
        stock = not state.keys().isdisjoint(view.view_keys(algorithm))
        if stock or not building.is_ready(state, layout, param):
            entry = store.entry(param, group) or Entry(0, template=bool(group.get("lr") == 0))
            state, fresh = store.build(param, group, entry), not entry.moments
        if getattr(getattr(state, "owner", None), "group", None) is not group:
            request.states[place] = state = dict(state)
            request.rebuilt[place] = store.installing(param, group, state)
        return _Kind(index, algorithm, layout, fresh)

    def _choose_rules(self, request: Request, upcoming: Sequence[Group] = ()) -> None:
        self._rules: dict[_Key, Rule] = {}
        for key, place in self._one_of.items():
            group, algorithm, layout, fresh = self._kinds[key[0]]
            new = upcoming[group] if upcoming else None
            progress = Progress(self._steps[place], fresh, new, layout.resolutions)
            self._rules[key] = algorithm.rule(request.groups[group], progress)

    def _member(self, request: Request, place: int) -> Member:
        group, algorithm, layout, _ = self._kinds[self._kind_at[place]]
        own = request.params[place], request.inputs(place), request.states[place]
        rule = self._rules[self._keys[place]]
        return Member(*own, request.groups[group], algorithm, layout, self._steps[place], rule)

    def _sort(self, request: Request) -> list[_Unit]:
        """Units in an order that all ranks share, since their peaks are exchanged in it."""
        units, routes, staged = [], dict[Route, dict[int, Order]](), dict[int, Member]()
        for place in range(len(request.params)):
            if (member := self._member(request, place)).algorithm.whole:
                staged[place] = member
            elif member.inputs[GRAD].is_sparse:
                units.append(_Unit([place], ()))
            else:
                order = member.order(self._runner)
                routes.setdefault(order.route, {})[place] = order
        for places in bundles(staged):
            rescaled = any(staged[place].layout.rescaled for place in places)
            groups = shards.process_groups(request.params[places[0]]) if rescaled else ()
            units.append(_Unit(places, groups))
        for route, orders in routes.items():
            groups = route.process_groups
            alone = {place for place, order in orders.items() if order.misfits()}
            if not route.backend.fused or (alone and groups):
                alone = set(orders)
            units += (_Unit([place], groups) for place in sorted(alone))
            if together := [place for place in orders if place not in alone]:
                batch = route.batch([orders[place].job for place in together], request.send)
                launch: Any = route.backend.launch(batch)
                keys = {key: i for i, key in enumerate({self._keys[p]: 0 for p in together})}
                used = [keys[self._keys[place]] for place in together]
                launch.table.bind({SETTING: used}, self._settings(keys))
                units.append(_Unit(together, groups, launch, route.device, list(keys)))
        return units

    def _order(self, request: Request) -> list[_Task]:
        """Parameters that need temporaries go first, the largest first, so that running out of
        memory happens before anything has changed. The fused launches then go together.
        """
        tasks, fused = [], _Task([], [])
        launches: dict[torch.device, list[FusedLaunch]] = {}
        for number, unit in enumerate(self._units):
            if unit.launch:
                fused.numbers.append(number)
                fused.places.extend(unit.places)
                launches.setdefault(unit.device, []).append(unit.launch)
            else:
                tasks.append(_Task([number], unit.places))
        tasks.sort(key=lambda task: -request.params[task.places[0]].numel())
        return [*tasks, fused._replace(launches=launches.values())] if launches else tasks

    def matches(self, request: Request) -> bool:
        """Whether this plan can take the step. If so, it is now ready to."""
        if not self._signature or (addresses := self._signature.confirm(request)) is None:
            return False
        for (index, rank), (algorithm, buffers) in self._buffers.items():
            if algorithm.buffers_of(request.groups[index], rank) != buffers:
                return False
        self._steps = steps = [count.value + 1 for count in self._counts]
        if len(set(map(sub, steps, self._first_steps))) != 1 or steps[self._youngest] <= 2:
            return False
        self._choose_rules(request)
        if list(map(Form.of, self._rules.values())) != self._forms:
            return False
        self._reused = True
        self._bind(request, np.array(addresses, dtype=np.int64))
        return True

    def _bind(self, request: Request, grads: NDArray[np.int64] | None = None) -> None:
        """Give the launches this step's coefficients and, in a later step, its gradients."""
        for places, _, launch, device, keys in self._units:
            if launch:
                cells: dict[str, Any] = {}
                if grads is not None:
                    cells[GRAD] = grads if len(places) == len(grads) else grads[places]
                if request.has_factor:
                    cells[GRAD_FACTOR] = request.factor_on(device).data_ptr()
                launch.table.bind(cells, self._settings(keys))

    def _settings(self, keys: Iterable[_Key]) -> list[Setting]:
        rules, steps = self._rules, self._steps
        return [(steps[self._one_of[k]], tuple(rules[k].coefficients.values())) for k in keys]

    def _advance(self, request: Request) -> list[Write]:
        """Take any sums over all parameters. Returns the writes that advance the groups."""
        store = request.store
        algorithm = store.algorithm_of(store.groups[0])
        if not (algorithm.advance and store.ledger.closing):
            return []
        sums = defaultdict[str, float](float)
        if algorithm.survey:
            members = {place: self._member(request, place) for place in range(len(request.params))}
            found: list[tuple[str, Tensor]] = []
            workspace = Workspace()
            for places in bundles(members):
                some = [members[place] for place in places]
                bundle = Bundle(some, self._runner, request.send, {}, workspace)
                found += (pair for each in bundle.run(algorithm.survey) for pair in each.items())
            for (key, _), number in zip(found, memory.fetch([t for _, t in found]), strict=True):
                sums[key] += number
        upcoming = algorithm.advance(store.groups, sums)
        if algorithm.survey:
            self._choose_rules(request, upcoming)
            self._bind(request)
        writes = [Write(dict.update, *pair) for pair in zip(store.groups, upcoming, strict=True)]
        return [*writes, Write(setattr, store.ledger, "closing", False)]

    def _start(self, request: Request, places: Sequence[int], history: cuts.History) -> Started:
        members = [self._member(request, place) for place in places]
        if members[0].inputs[GRAD].is_sparse:
            if (work := sparse.step_rows(members[0], self._runner, request.send)) is not None:
                return Started(work)
            members = [sparse.densified(members[0])]
        return Bundle(members, self._runner, request.send, history).start()

    def transaction(self, request: Request) -> Transaction:
        advancing = self._advance(request)
        started: dict[int, Started] = {}
        histories: dict[int, cuts.History] = {}

        def start(task: _Task) -> Work:
            work: list[Any] = self._counting(request, task.places)
            for launches in task.launches:
                work += launches[0].start_together(launches)
            for number in task.numbers:
                places, groups, launch, _, _ = self._units[number]
                if launch:
                    unit = Started((), [launch])
                else:
                    unit = self._start(request, places, histories.setdefault(number, {}))
                    work += *unit.work, Write(histories.pop, number, None)
                if groups:
                    work.append(Write(started.__setitem__, number, unit._replace(work=())))
                else:
                    for each in unit.launches:
                        work += each.finish()
                    work += unit.after
            return work

        def finish() -> Work:
            waiting = [(started[n], self._units[n].process_groups) for n in sorted(started)]
            peaks = [(each.peaks, groups) for unit, groups in waiting for each in unit.launches]
            rest = (item for unit, _ in waiting for item in unit.rest())
            return [*advancing, *shards.agreement(peaks), *rest]

        torch.autograd.graph.increment_version(request.written)
        last = finish if advancing or any(map(_process_groups, self._units)) else None
        return Transaction([partial(start, task) for task in self._tasks], last)

    def _counting(self, request: Request, places: Sequence[int]) -> list[Write]:
        """The writes that record that some parameters have stepped."""
        counts, steps = self._counts, self._steps
        if len(places) < len(steps):
            counts, steps = [counts[p] for p in places], [steps[p] for p in places]
        writes = [Write(deque, map(setattr, counts, repeat("value"), steps), 0)]
        if not self._reused:
            writes += (write for place in places for write in request.rebuilt.get(place, ()))
            states = (request.states[place] for place in places if self._steps[place] == 2)
            writes += (Write(s[STAMP].bitwise_and_, ~TEMPLATE_BIT) for s in states if STAMP in s)
        return writes
