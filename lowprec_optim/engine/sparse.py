"""Sparse gradients. Where the other rows would not change, only those with a gradient step."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backends.runner import Runner
from ..formats.base import GRAD, Extent
from ..tensors import shards
from ..transaction import Work, Write
from . import launching
from .member import Member


def densified(member: Member) -> Member:
    return member._replace(inputs={**member.inputs, GRAD: member.inputs[GRAD].to_dense()})


def step_rows(member: Member, runner: Runner, send: Callable[..., Tensor]) -> Work | None:
    """Step copies of the rows, and return the writes that put them back.

    None if the whole tensor has to step: then other rows change too, or need a new scale.
    """
    param, grad, layout = member.param, member.inputs[GRAD], member.layout
    by_rows = param.ndim > 1 and grad.sparse_dim() == 1 and type(param) in shards.PLAIN
    if not (by_rows and member.algorithm.rows_alone and member.algorithm.rows_alone(member.group)):
        return None
    grad = grad.coalesce()
    (rows,) = grad.indices()
    if not len(rows):
        return []
    scales = [key for key, spec in layout.tensors.items() if spec.extent is Extent.TENSOR]
    live = {key: member.state[key] for key in layout.tensors}
    state = {key: t.clone() if key in scales else t[rows] for key, t in live.items()}
    weight, inputs = param[rows], {**member.inputs, GRAD: grad.values()}
    order = member._replace(param=weight, inputs=inputs, state=state).order(runner)
    started = launching.start([order], send)
    launching.run_now(started.work)
    for place, fmt in enumerate(layout.rescaled):
        # The other rows may hold the tensor's peak, so these alone must not raise its scale.
        started.launches[0].peaks.view(-1)[place].clamp_(min=fmt.usual_peak(live[fmt.scale_key]))
    launching.run_now(started.rest())
    if not all(torch.equal(state[key], live[key]) for key in scales):
        return None
    pairs = [(param, weight), *((live[key], state[key]) for key in live if key not in scales)]
    return [Write(whole.index_copy_, 0, rows, part) for whole, part in pairs]
