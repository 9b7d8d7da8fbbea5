"""One parameter's part in one step, and the job that a backend gets for it."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from torch import Tensor

from ..backends.driver import BatchKey
from ..backends.program import WEIGHT, Form, Job, Program
from ..backends.runner import Runner
from ..formats import gradient
from ..formats.base import Extent, Spec
from ..formats.layout import Layout
from ..rules.base import Algorithm, Group, Rule
from ..tensors import memory, shards

shared_program = cache(Program)
"""Makes a `Program`. Equal ones are one object, which works out its tensors only once."""


def _extent(key: str, tensor: Tensor) -> Extent:
    if key in gradient.SPECS:
        return gradient.SPECS[key].extent
    return Extent.ELEMENT if tensor.ndim else Extent.TENSOR


class ParamStep(NamedTuple):
    param: Tensor
    """The tensor that steps, which is the real view of a complex parameter."""
    inputs: Mapping[str, Tensor]
    """This rank's shard of the gradient, and whatever else the rule reads."""
    state: Mapping[str, Tensor]
    group: Group
    algorithm: Algorithm
    layout: Layout
    step: int
    rule: Rule

    def job(self, runner: Runner, out: Tensor | None = None) -> tuple[BatchKey, Job]:
        """The job that applies the rule. Given `out`, it writes only the new weight, and there."""
        layout = self.layout.elementwise
        layout = layout if out is None else layout.without_low
        weight = shards.local(self.param) if out is None else out
        tensors = {WEIGHT: weight, **self.inputs}
        tensors |= {key: shards.local(self.state[key]) for key in layout.tensors}
        inputs = tuple((key, Spec(t.dtype, _extent(key, t))) for key, t in self.inputs.items())
        program = shared_program(Form.of(self.rule), layout, weight.dtype, inputs, out is not None)
        addressable = all(map(memory.addressable, tensors.values()))
        backend = runner.choose(program, weight.device, addressable)
        groups = shards.process_groups(self.param) if program.rescaled else ()
        job = Job(tensors, self.step, tuple(self.rule.coefficients.values()))
        return BatchKey(program, weight.device, backend, groups), job
