"""What the engine keeps for each parameter from one step to the next.

Checking a parameter and finding its kernel costs more than stepping a small tensor does. So the
result is kept as a row, which each later step confirms before it uses any address in it.
"""

import ctypes
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..backends.driver import BatchKey, needing_copies
from ..backends.program import GRAD_FACTOR, Form
from ..backends.runner import Runner
from ..backends.table import row_of
from ..formats.base import GRAD
from ..formats.layout import Layout
from ..formats.options import layout_settings
from ..rules.base import Algorithm, Group
from ..state.record import Record
from ..state.store import Store
from ..tensors import shards
from ..tensors.fingerprint import Fingerprint
from .param_step import ParamStep, shared_program


@dataclass(eq=False)
class Kind:
    """What the parameters that get the same rule at the same step count have in common."""

    group: Group
    algorithm: Algorithm
    options: tuple[object, ...]
    """The group's `layout_settings`."""
    layout: Layout
    fresh: bool
    """Whether the moments are created by this step."""
    has_factor: bool
    batch_key: BatchKey | None
    """None if the job is known only after a stage has run, or if the gradient is sparse."""
    ndims: set[int] = field(default_factory=set)
    """The numbers of dimensions that its parameters have."""

    def is_current(self, store: Store, group: Group, has_factor: bool) -> bool:
        """Whether a parameter that is now in this group still steps as this kind does."""
        algorithm, buffers = self.algorithm, self.layout.buffers
        if self.fresh or group is not self.group or has_factor != self.has_factor:
            return False
        if store.algorithm_of(group) is not algorithm:
            return False
        for ndim in self.ndims:
            if algorithm.buffers_of(group, ndim) != buffers:
                return False
        return layout_settings(group) == self.options

    def batch_key_for(self, form: Form, runner: Runner) -> BatchKey | None:
        """A rule's flags can change from step to step, and each set of flags is another kernel."""
        if (key := self.batch_key) is None or (old := key.program).form == form:
            return key
        program = shared_program(form, old.layout, old.weight_dtype, old.inputs, False)
        return key._replace(
            program=program, backend=runner.choose(program, key.device, key.backend.fused)
        )


_kinds: "weakref.WeakValueDictionary[object, Kind]" = weakref.WeakValueDictionary()


class Row:
    """One parameter's row in its kernel's table, with what it takes to confirm it.

    The parameter's `StateView` owns the row, so it goes away with the state.
    """

    __slots__ = ("cells", "count", "fingerprint", "is_sharded", "kind", "plan", "record", "written")

    def __init__(
        self,
        step: ParamStep,
        param: Tensor,
        grad: Tensor,
        record: Record,
        fresh: bool,
        runner: Runner,
    ) -> None:
        """`param` and `grad` are the tensors as later steps will find them, complex or not."""
        self.record = record
        # Reading and writing a count through its address is many times as fast as through torch.
        self.count = ctypes.c_int64.from_address(record.count.data_ptr())
        self.cells: bytes | None = None
        """The row itself. None if no fused kernel can take the tensors as they are."""
        self.plan: Any = None
        """The plan of a step of this parameter alone."""
        key = None
        if not (step.algorithm.whole or step.inputs[GRAD].is_sparse):
            key, job = step.job(runner)
            if key.backend.fused and not needing_copies(key.program, job, fused=True):
                self.cells = row_of(key.program, job)
        options, has_factor = layout_settings(step.group), GRAD_FACTOR in step.inputs
        fields = step.algorithm, options, step.layout, fresh, has_factor, key
        self.kind = _kinds.setdefault((id(step.group), *fields), Kind(step.group, *fields))
        self.kind.ndims.add(param.ndim)
        self.is_sharded = shards.is_dtensor(step.param)
        self.written = tuple(record.per_element())
        """The state that autograd is told has changed."""
        state = [record.count, *(record.tensors[key] for key in step.layout.tensors)]
        self.fingerprint = Fingerprint.of(param, state, grad)
