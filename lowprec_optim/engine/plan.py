"""Sorting the parameters of a step into launches, and reusing those while nothing changes.

Sorting costs more than the kernel does on a small tensor. So a plan keeps its tables, with a
signature of everything that went into them. It holds no parameter, gradient or state, so it keeps
no memory alive, and it uses no address that the signature has not just confirmed.
"""

import ctypes
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, eq, sub
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.program import GRAD_FACTOR, Form
from ..backends.runner import Runner
from ..backends.table import SETTING, Setting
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

_Key = tuple[int, int]
"""A kind's index, and a step count when the plan was made."""
_value = attrgetter("value")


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


class Plan:
    def __init__(self, request: Request, runner: Runner) -> None:
        """Check everything, build the state that is missing and compile. Changes nothing."""
        self._runner, self._signature = runner, None
        self._addresses: Any = None
        self._buffers: dict[tuple[int, int], tuple[Buffer, ...]] = {}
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
        self._choose_rules(request)
        self._forms = list(map(Form.of, self._rules.values()))
        self._units = self._sort(request)
        pairs = zip(request.states, self._kind_at, strict=True)
        keys = [(key, state, self._kinds[kind].layout) for state, kind in pairs for key in state]
        self._ours = [key == STEP or key in layout.tensors for key, _, layout in keys]
        owned = [state[key] for key, state, _ in compress(keys, self._ours)]
        self._sized = [bool(tensor.ndim) for tensor in owned]
        request.written = list(map(shards.local, request.params + owned))
        alike = all(map(shards.same_sharding, request.grads, request.params))
        alike &= not any(map(Tensor._is_zerotensor, request.grads))
        if alike and not request.rebuilt and (survey := self._survey(request)):
            self._signature, grads = survey[0], map(shards.local, request.grads)
            # The address that each gradient has if its storage is freed.
            self._freed = [
                g.storage_offset() * g.element_size() if g.numel() else -1 for g in grads
            ]

    def _admit(self, request: Request, place: int, index: int) -> _Kind:
        store, param, group = request.store, request.params[place], request.groups[index]
        algorithm, fresh = store.algorithm_of(group), False
        settings.check_param(param, algorithm, type(store.optimizer).__name__, RuntimeError)
        state = request.states[place] or {}
        check_tensors(store.name(param), param, request.grads[place], state, algorithm)
        buffers = self._buffers[index, param.ndim] = algorithm.buffers_of(group, param.ndim)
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

    def _survey(self, request: Request) -> tuple[Any, ...] | None:
        try:
            return request.survey(self._ours, self._sized)
        except (TypeError, RuntimeError):
            return None  # Something has no address. A new plan deals with it, or says what it is.

    def matches(self, request: Request) -> bool:
        """Whether this plan can take the step. If so, it is now ready to."""
        survey = self._survey(request) if self._signature else None
        if survey is None or survey[0] != self._signature:
            return False
        for (index, rank), buffers in self._buffers.items():
            group = request.groups[index]
            if request.store.algorithm_of(group).buffers_of(group, rank) != buffers:
                return False
        self._steps = [count + 1 for count in map(_value, self._counts)]
        together = len(set(map(sub, self._steps, self._first_steps))) == 1
        if not together or any(self._steps[place] <= 2 for place in self._one_of.values()):
            return False
        self._choose_rules(request)
        if list(map(Form.of, self._rules.values())) != self._forms:
            return False
        _, addresses, request.written = survey
        self._addresses = np.array(addresses, dtype=np.int64)
        if any(map(eq, addresses, self._freed)):
            return False
        self._bind(request)
        return True

    def _bind(self, request: Request) -> None:
        """Give the launches this step's coefficients and, in a later step, its gradients."""
        for places, _, launch, device, keys in self._units:
            if launch:
                cells: dict[str, Any] = {}
                if self._addresses is not None:
                    whole = len(places) == len(self._addresses)
                    cells[GRAD] = self._addresses if whole else self._addresses[places]
                if request.has_factor:
                    cells[GRAD_FACTOR] = request.factor_on(device).data_ptr()
                launch.table.bind(cells, self._settings(keys))

    def _settings(self, keys: Iterable[_Key]) -> list[Setting]:
        rules, steps = self._rules, self._steps
        return [(steps[self._one_of[k]], tuple(rules[k].coefficients.values())) for k in keys]

    def _advance(self, request: Request) -> list[Write]:
        """Take any sums over all parameters. Returns the writes that advance the groups."""
        store, sums = request.store, defaultdict[str, float](float)
        algorithm = store.algorithm_of(store.groups[0])
        if not (algorithm.advance and store.ledger.closing):
            return []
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
        """The step. Parameters that need temporaries go first, the largest first, so that running
        out of memory happens before anything has changed.
        """
        advancing = self._advance(request)
        started, histories = dict[int, Started](), dict[int, cuts.History]()

        def start(numbers: Sequence[int]) -> Work:
            counting, work = list[Any](), list[Any]()
            for number in numbers:
                places, groups, launch, *_ = self._units[number]
                if launch:
                    unit = Started(launch.start(), [launch])
                else:
                    unit = self._start(request, places, histories.setdefault(number, {}))
                counting += self._counting(request, places)
                work += *unit.work, Write(histories.pop, number, None)
                if groups:
                    work.append(Write(started.__setitem__, number, unit._replace(work=())))
                else:
                    work += *(item for each in unit.launches for item in each.finish()), *unit.after
            return counting + work

        def finish() -> Work:
            if not started:
                return advancing
            waiting = [(started[n], self._units[n].process_groups) for n in sorted(started)]
            peaks = [(each.peaks, groups) for unit, groups in waiting for each in unit.launches]
            rest = (item for unit, _ in waiting for item in unit.rest())
            return [*advancing, *shards.agreement(peaks), *rest]

        torch.autograd.graph.increment_version(request.written)
        alone = [number for number, unit in enumerate(self._units) if not unit.launch]
        alone.sort(key=lambda number: -request.params[self._units[number].places[0]].numel())
        fused = [number for number, unit in enumerate(self._units) if unit.launch]
        return Transaction([partial(start, each) for each in (*zip(alone), fused) if each], finish)

    def _counting(self, request: Request, places: Sequence[int]) -> list[Write]:
        """The writes that record that some parameters have stepped."""
        counts, steps = (map(each.__getitem__, places) for each in (self._counts, self._steps))
        writes = [Write(deque, map(setattr, counts, repeat("value"), steps), 0)]
        if request.rebuilt:
            writes += (write for place in places for write in request.rebuilt.get(place, ()))
        if self._addresses is None:
            states = (request.states[place] for place in places if self._steps[place] == 2)
            writes += (Write(s[STAMP].bitwise_and_, ~TEMPLATE_BIT) for s in states if STAMP in s)
        return writes
