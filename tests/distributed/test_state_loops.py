"""Loops over sharded state."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import lowprec_optim as lp
from lowprec_optim.state import stock

from ..helpers import randn
from .ranks import on_ranks
from .sharding import assert_identical, collectives, everything, mesh, step

SHAPES = [(65, 128), (3,)]


def build(name, moment_dtype):
    params = [torch.nn.Parameter(distribute_tensor(t, mesh(), [Shard(0)])) for t in randn(SHAPES)]
    step(opt := getattr(lp, name)(params, moment_dtype=moment_dtype), randn(SHAPES, 1))
    return opt


@pytest.mark.parametrize("name", ["AdamW", "AdEMAMix"])
@pytest.mark.parametrize("moment_dtype", ["int4", "int8", "fp16"])
@on_ranks(2)
def test_offloading_decodes_nothing_and_needs_no_collective(name, moment_dtype):
    opt, expected = (build(name, moment_dtype) for _ in "ab")

    def offload():
        for state in opt.state.values():
            for key, value in state.items():
                assert isinstance(value, DTensor) or key == "step"
                state[key] = value.to("cpu", copy=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(stock, "tensor_of")
        assert collectives(offload) == []
        step(opt, randn(SHAPES, 2))
    step(expected, randn(SHAPES, 2))
    assert_identical(everything(opt), everything(expected))


@on_ranks(2)
def test_a_loop_edits_the_shards():
    opt = build("AdamW", "int8")
    for state in opt.state.values():
        before = state["exp_avg_sq"].full_tensor()
        for key, value in state.items():
            value.mul_(1 if key == "step" else 4)
    (*_, param) = opt.state
    torch.testing.assert_close(opt.moments(param)["moment2"].full_tensor(), 4 * before)
