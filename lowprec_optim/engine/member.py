"""One parameter's part in a step, and its job for a backend."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.program import WEIGHT, Batch, Form, Job, Program
from ..backends.runner import Backend, Runner
from ..formats.base import GRAD, Extent, Spec
from ..formats.layout import Layout
from ..rules.base import Algorithm, Group, Rule
from ..state.entry import State
from ..state.reading import own_keys
from ..tensors import memory, pieces, shards

_program = cache(Program)  # Each works out its tensors only once.


class Member(NamedTuple):
    param: Tensor
    inputs: Mapping[str, Tensor]
    """This rank's part of the gradient, and whatever else the rule reads."""
    state: State
    group: Group
    algorithm: Algorithm
    layout: Layout
    step: int
    rule: Rule

    def order(self, runner: Runner, out: Tensor | None = None) -> "Order":
        """The job that applies the rule; or, given `out`, that previews it there."""
        layout = self.layout.elementwise
        layout = layout if out is None else layout.without_low
        weight = shards.local(self.param) if out is None else out
        tensors = {WEIGHT: weight, **self.inputs}
        tensors |= {key: shards.local(self.state[key]) for key in layout.tensors}
        inputs = tuple(
            (key, Spec(t.dtype, Extent.ELEMENT if key == GRAD or t.ndim else Extent.TENSOR))
            for key, t in self.inputs.items()
        )
        program = _program(Form.of(self.rule), layout, weight.dtype, inputs, out is not None)
        addressable = all(map(memory.addressable, tensors.values()))
        backend = runner.choose(program, weight.device, addressable)
        groups = shards.process_groups(self.param) if program.rescaled else ()
        job = Job(tensors, self.step, tuple(self.rule.coefficients.values()))
        return Order(Route(program, weight.device, backend, groups), job)


class Route(NamedTuple):
    """What the jobs of one batch have in common."""

    program: Program
    device: torch.device
    backend: Backend
    process_groups: tuple[Any, ...]
    """The groups across which the jobs share their scales."""

    def batch(self, jobs: list[Job], send: Any) -> Batch:
        return Batch(self.program, self.device, jobs, bool(self.process_groups), send)


class Order(NamedTuple):
    route: Route
    job: Job

    def misfits(self) -> list[str]:
        """The tensors that the backend cannot take: subclasses, and for a fused kernel those that
        it cannot walk in the order of the state.
        """
        program, tensors = self.route.program, self.job.tensors
        keys = program.keys(Extent.ELEMENT)
        if not self.route.backend.fused:
            return [key for key in keys if not memory.addressable(tensors[key])]
        order = tensors[WEIGHT], program.layout.memory_format
        return [key for key in keys if not pieces.dense_like(tensors[key], *order)]


def check_tensors(
    name: str, param: Tensor, grad: Tensor, state: State, algorithm: Algorithm
) -> None:
    takes_sparse = algorithm.rows_alone and grad.is_sparse
    if param.layout != torch.strided or not (grad.layout == torch.strided or takes_sparse):
        raise RuntimeError(
            f"lowprec_optim's {algorithm.name} does not support sparse gradients or weights, as of "
            f"{name!r}. Its SGD and Adagrad take COO gradients, as does torch.optim.SparseAdam."
        )
    if grad.shape != param.shape or grad.device != param.device or not grad.is_floating_point():
        raise RuntimeError(
            f"A gradient ({list(grad.shape)}, {grad.dtype}, on {grad.device}) does not fit its "
            f"parameter ({list(param.shape)}, {param.dtype}, on {param.device})."
        )
    own = {key: state[key] for key in own_keys(algorithm).intersection(state)}
    for key, tensor in {"weight": param, "gradient": grad, **own}.items():
        if not isinstance(tensor, Tensor):
            continue
        if memory.is_freed(part := shards.local(tensor)):
            raise RuntimeError(f"The {key} of {name!r} has had its storage freed.")
        if key != "gradient" and part._is_zerotensor():
            raise RuntimeError(f"The {key} of {name!r} is a ZeroTensor, which cannot be changed.")
