"""One step of some parameters: finding their rows, and turning a plan into a transaction."""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ..backends import driver
from ..backends.driver import Launches
from ..backends.program import GRAD_FACTOR, Form, send
from ..backends.runner import Runner
from ..formats.base import GRAD, compute_dtype
from ..formats.gradient import GRAD_UNIT
from ..formats.options import layout_of
from ..gradients.packed import packed_sum_of, stored_tensor_of
from ..rules.base import Group, Progress, Rule
from ..state.entry import Entry
from ..state.keys import STAMP
from ..state.stamp import TEMPLATE_BIT
from ..state.store import Store
from ..tensors import cuts, memory, shards
from ..tensors.complex_views import as_real
from ..torch_private import is_zero_tensor
from ..transaction import Transaction, Work, Write
from . import checks, sparse
from .bundle import Bundle, Workspace
from .bundling import bundles
from .param_step import ParamStep
from .plan import Plan
from .rows import Kind, Row

Selection = Sequence[tuple[Group, Sequence[Tensor]]]
"""Param groups, each with those of its parameters that are to step if they have a gradient."""


class Step:
    """Nothing that counts as state changes until the transaction runs.

    The lists have one item for each parameter that has a gradient. They also keep alive every
    tensor that a kernel reaches through a pointer.
    """

    def __init__(
        self, store: Store, runner: Runner, selection: Selection, grad_factor: Tensor | None
    ) -> None:
        self._store, self._runner, self._factor = store, runner, grad_factor
        self.params: list[Tensor] = []
        self.rows: list[Row] = []
        self._grads: list[Tensor] = []
        self._grad_addresses: list[int] = []
        self._inputs: dict[int, dict[str, Tensor]] = {}
        self._sent: dict[tuple[Any, ...], Tensor] = {}
        self.installs: dict[int, list[Write]] = {}
        """For the index of each new row, the writes that put it and its record in place."""
        self._counts: list[Any] = []
        self._numbers: list[int] = []
        """The number of the step that each parameter is about to take."""
        self._settings: dict[tuple[Kind, int], int] = {}
        """Parameters of one kind and step number share a rule, and so a setting in their table."""
        self._setting_of: list[int] = []
        self._written: list[Tensor] = []
        for group, params in selection:
            self._gather(group, params)

    def _gather(self, group: Group, params: Sequence[Tensor]) -> None:
        """On small tensors this loop is most of a step's time. It does as little as it can for a
        parameter that has the same kind and step number as the one before it.
        """
        store, state_of, has_factor = self._store, self._store.state.get, self._factor is not None
        is_current: dict[Kind, bool] = {}
        kind, last_number, setting = None, 0, 0
        for param in params:
            state: Any = state_of(param)
            if getattr(state, "pending", False):
                store.settle(param, group)
            if (grad := param.grad) is None:
                continue
            self.params.append(param)
            self._grads.append(grad)
            row, address = getattr(state, "row", None), None
            if row is not None and row.fingerprint is not None:
                if row.kind not in is_current:
                    is_current[row.kind] = row.kind.is_current(store, group, has_factor)
                if is_current[row.kind]:
                    stored = grad if type(grad) is Tensor else stored_tensor_of(grad)
                    address = row.fingerprint.grad_address(param, stored)
            if row is None or address is None or (number := row.count.value + 1) <= 1:
                row = self._new_row(len(self.rows), param, group)
                address = self.inputs(len(self.rows))[GRAD].data_ptr() if row.cells else 0
                number = row.count.value + 1
            if row.kind is not kind or number != last_number:
                kind, last_number = row.kind, number
                setting = self._settings.setdefault((kind, number), len(self._settings))
            self.rows.append(row)
            self._grad_addresses.append(address)
            self._counts.append(row.count)
            self._numbers.append(number)
            self._setting_of.append(setting)
            self._written += row.written

    def _new_row(self, index: int, param: Tensor, group: Group) -> Row:
        """Check a parameter, build any state that it lacks, and compile its kernel."""
        store = self._store
        algorithm, name, view = (
            store.algorithm_of(group),
            store.name(param),
            store.view(param, group),
        )
        checks.check_param(param, algorithm, type(store.optimizer).__name__, RuntimeError)
        checks.check_tensors(name, param, self._grads[index], view.own(), algorithm)
        layout = layout_of(algorithm.buffers_of(group, param.ndim), group, param)
        live, fresh = None if view.edits() else view.record(name), False
        if live and live.can_step(layout, param):
            record = live.with_own_count(name)
        else:
            entry = store.entry(param, group) or Entry(0, is_template=bool(group.get("lr") == 0))
            record, fresh = store.build(param, group, entry), not entry.moments
        number = int(record.count) + 1
        rule = algorithm.rule(group, Progress(number, fresh, None, layout.resolutions))
        tensors = as_real(param), self.inputs(index), record.tensors
        step = ParamStep(*tensors, group, algorithm, layout, number, rule)
        row = Row(step, param, stored_tensor_of(self._grads[index]), record, fresh, self._runner)
        is_installed = record is live and view is store.state.get(param)
        writes = [] if is_installed else store.installing(param, view, record)
        if record.stamp.is_template and (number > 1 or not fresh):
            writes.append(Write(record.tensors[STAMP].bitwise_and_, ~TEMPLATE_BIT))
        self.installs[index] = [*writes, Write(setattr, view, "row", row)]
        return row

    def send(self, *arguments: Any) -> Tensor:
        """`backends.program.send`, which sends the same numbers only once in a step."""
        if arguments not in self._sent:
            self._sent[arguments] = send(*arguments)
        return self._sent[arguments]

    def _factor_on(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        if (key := (GRAD_FACTOR, device, dtype)) not in self._sent and self._factor is not None:
            self._sent[key] = self._factor.to(device, dtype)
        return self._sent[key]

    def inputs(self, index: int) -> dict[str, Tensor]:
        """What a parameter's rule reads. It is remembered, since a gradient that is sharded unlike
        its parameter takes a collective.
        """
        if index not in self._inputs:
            param, grad = self.params[index], self._grads[index]
            grad = shards.part_like(grad, param) if shards.is_dtensor(grad) else grad
            if is_zero_tensor(grad):
                grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            packed = packed_sum_of(grad)
            inputs = self._inputs[index] = dict(packed.tensors) if packed else {GRAD: as_real(grad)}
            if self._factor is not None:
                dtype = compute_dtype(param.dtype.to_real())
                inputs[GRAD_FACTOR] = self._factor_on(grad.device, dtype)
        return self._inputs[index]

    def transaction(self, holder: Any, is_full_step: bool) -> Transaction:
        """`holder.plan` keeps the plan for next time. A full step also advances the groups."""
        self._rules = self._choose_rules({})
        advancing = self._advance_groups() if is_full_step else []
        forms = list(map(Form.of, self._rules))
        # Each row has a count object of its own, which stands for the row but holds no tensor.
        signature = self._counts, self._setting_of, forms
        plan: Plan | None = holder.plan
        if plan is None or plan.signature != signature:
            kinds = zip((kind for kind, _ in self._settings), forms, strict=True)
            keys = [kind.batch_key_for(form, self._runner) for kind, form in kinds]
            plan = holder.plan = Plan(signature, self.params, self.rows, self._setting_of, keys)
        self._bind(plan)
        written = self.params + self._written
        written += map(shards.local, written.copy()) if plan.is_sharded else ()
        torch.autograd.graph.increment_version(written)
        return self._run(plan, advancing)

    def _choose_rules(self, upcoming: dict[int, Group]) -> list[Rule]:
        """One for each setting. `upcoming` has what `Algorithm.advance` gave, by the group's id."""
        return [
            kind.algorithm.rule(
                kind.group,
                Progress(number, kind.fresh, upcoming.get(id(kind.group)), kind.layout.resolutions),
            )
            for kind, number in self._settings
        ]

    def _param_step(self, index: int) -> ParamStep:
        row, rule = self.rows[index], self._rules[self._setting_of[index]]
        tensors = as_real(self.params[index]), self.inputs(index), row.record.tensors
        kind = row.kind
        return ParamStep(
            *tensors, kind.group, kind.algorithm, kind.layout, self._numbers[index], rule
        )

    def _advance_groups(self) -> list[Write]:
        """Take any sums over all parameters, and return the writes that advance the groups."""
        groups, sums = self._store.groups, defaultdict[str, float](float)
        if not (algorithm := self._store.algorithm_of(groups[0])).advance:
            return []
        if algorithm.global_sums:
            workspace, found = Workspace(), list[tuple[str, Tensor]]()
            for indices in bundles({i: (param, algorithm) for i, param in enumerate(self.params)}):
                steps = list(map(self._param_step, indices))
                results = Bundle(steps, self._runner, self.send, {}, workspace).run(
                    algorithm.global_sums
                )
                found += (pair for each in results for pair in each.items())
            for (key, _), number in zip(found, memory.fetch([t for _, t in found]), strict=True):
                sums[key] += number
        upcoming = algorithm.advance(groups, sums)
        if algorithm.global_sums:
            self._rules = self._choose_rules(dict(zip(map(id, groups), upcoming, strict=True)))
        return [Write(dict.update, *pair) for pair in zip(groups, upcoming, strict=True)]

    def _bind(self, plan: Plan) -> None:
        """Give the fused batches this step's gradients and coefficients."""
        addresses, rules, settings = self._grad_addresses, self._rules, list(self._settings)
        for indices, _, launches, used in plan.batches:
            if launches:
                table, has_all = launches.fused[0].table, len(indices) == len(addresses)
                cells: dict[str, Any] = {
                    GRAD: addresses if has_all else [addresses[i] for i in indices]
                }
                if GRAD_UNIT in table.columns:
                    cells[GRAD_UNIT] = [self.inputs(i)[GRAD_UNIT].data_ptr() for i in indices]
                if self._factor is not None:
                    cells[GRAD_FACTOR] = self._factor_on(table.device).data_ptr()
                table.bind(
                    cells, [(settings[i][1], tuple(rules[i].coefficients.values())) for i in used]
                )

    def _run(self, plan: Plan, advancing: list[Write]) -> Transaction:
        waiting: dict[int, Launches] = {}
        """The batches that cannot finish before the ranks have agreed on their peaks."""
        logs: dict[int, cuts.Log] = {}

        def start(task: list[int]) -> Work:
            work: list[Any] = []
            prepared: dict[int, Launches] = {}
            for number in task:
                indices, _, launches, _ = plan.batches[number]
                work += self._counting(indices)
                if launches is None:
                    writes, launches = self._prepare_bundle(indices, logs.setdefault(number, {}))
                    work += *writes, Write(logs.pop, number, None)
                prepared[number] = launches
            work += driver.start(list(prepared.values()))
            for number, launches in prepared.items():
                sharded = plan.batches[number].process_groups
                work += (
                    [Write(waiting.__setitem__, number, launches)] if sharded else launches.finish()
                )
            return work

        def finish() -> Work:
            every = [waiting[number] for number in sorted(waiting)]
            return [*advancing, *driver.agree(every), *(launches.finish for launches in every)]

        last = finish if advancing or plan.is_sharded else None
        return Transaction([partial(start, task) for task in plan.tasks], last)

    def _prepare_bundle(self, indices: Sequence[int], log: cuts.Log) -> tuple[Work, Launches]:
        steps = list(map(self._param_step, indices))
        if steps[0].inputs[GRAD].is_sparse:
            if (writes := sparse.step_rows(steps[0], self._runner, self.send)) is not None:
                return writes, Launches()
            steps = [sparse.densified(steps[0])]
        return Bundle(steps, self._runner, self.send, log).prepare()

    def _counting(self, indices: Sequence[int]) -> list[Write]:
        """The writes that record that some parameters have stepped."""
        counts, numbers = self._counts, self._numbers
        if len(indices) < len(counts):
            counts, numbers = [counts[i] for i in indices], [numbers[i] for i in indices]
        installs = (self.installs.get(i, ()) for i in indices) if self.installs else ()
        return [
            Write(deque, map(setattr, counts, repeat("value"), numbers), 0),
            *chain.from_iterable(installs),
        ]
