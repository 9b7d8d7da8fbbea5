"""Sparse gradients. Where the other rows would not change, only those with a gradient step."""

import torch

from ..backends import driver
from ..backends.program import Send
from ..backends.runner import Runner
from ..formats.base import GRAD, Extent
from ..tensors import shards
from ..transaction import Work, Write, run_now
from .param_step import ParamStep


def densified(step: ParamStep) -> ParamStep:
    return step._replace(inputs={**step.inputs, GRAD: step.inputs[GRAD].to_dense()})


def step_rows(step: ParamStep, runner: Runner, send: Send) -> Work | None:
    """Step copies of the rows that have a gradient, and return the writes that put them back.

    The result is None if the whole tensor has to step, because its other rows change too or need a
    new scale.
    """
    param, grad, layout = step.param, step.inputs[GRAD], step.layout
    by_rows = param.ndim > 1 and grad.sparse_dim() == 1 and type(param) in shards.PLAIN
    skips_idle_rows = step.algorithm.skips_idle_rows
    if not (by_rows and skips_idle_rows and skips_idle_rows(step.group)):
        return None
    grad = grad.coalesce()
    (rows,) = grad.indices()
    if not len(rows):
        return []
    scales = [key for key, spec in layout.tensors.items() if spec.extent is Extent.TENSOR]
    live = {key: step.state[key] for key in layout.tensors}
    state = {key: t.clone() if key in scales else t[rows] for key, t in live.items()}
    weight, inputs = param[rows], {**step.inputs, GRAD: grad.values()}
    launches = driver.Launches(
        [step._replace(param=weight, inputs=inputs, state=state).job(runner)], send
    )
    run_now(driver.start([launches]))
    for index, fmt in enumerate(layout.rescaled):
        # The other rows may hold the tensor's peak, so these alone must not raise its scale.
        ((peaks, _),) = launches.peaks
        peaks.view(-1)[index].clamp_(min=fmt.usual_peak(live[fmt.scale_key]))
    run_now(launches.finish())
    if not all(torch.equal(state[key], live[key]) for key in scales):
        return None
    pairs = [(param, weight), *((live[key], state[key]) for key in live if key not in scales)]
    return [Write(whole.index_copy_, 0, rows, part) for whole, part in pairs]
