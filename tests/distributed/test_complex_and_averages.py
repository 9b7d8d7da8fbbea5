"""Sharded complex parameters, and averages of sharded weights."""

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import lowprec_optim as lp

from ..helpers import error, randn
from .ranks import on_ranks
from .sharding import mesh


def sharded(tensor):
    return distribute_tensor(tensor, mesh(), [Shard(0)], src_data_rank=None)


def values(seed):
    return [torch.view_as_complex(pair) for pair in randn([(65, 64, 2), (1, 2)], seed)]


@pytest.mark.parametrize(
    ("moment_dtype", "allowed"), [("fp32", 1e-5), ("fp16", 1e-3), ("int8", 0.03)]
)
@on_ranks(2)
def test_complex_shards_step_clip_and_resume(moment_dtype, allowed, tmp_path):
    params, whole = ([torch.nn.Parameter(f(t)) for t in values(0)] for f in (sharded, torch.clone))
    stock = torch.optim.AdamW(whole, lr=0.1)
    for number in (1, 2, 3):
        opt = lp.AdamW(params, lr=0.1, moment_dtype=moment_dtype, max_grad_norm=1.0)
        if number > 1:
            lp.load(opt, tmp_path / "file")
        for param, other, grad in zip(params, whole, values(number), strict=True):
            param.grad, other.grad = sharded(grad), grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(whole, 1.0)
        opt.step()
        stock.step()
        torch.testing.assert_close(opt.grad_norm, norm)
        lp.save(opt, tmp_path / "file")
    start = values(0)[0]
    for ours, torchs in (
        (params[0].full_tensor() - start, whole[0] - start),
        (opt.state[params[0]]["exp_avg"].full_tensor(), stock.state[whole[0]]["exp_avg"]),
    ):
        assert error(*(torch.view_as_real(t.detach()) for t in (ours, torchs))) < allowed


@on_ranks(2)
def test_shards_are_averaged():
    old, new = ([t.bfloat16() for t in randn([(65, 64), (1,)], seed)] for seed in (0, 1))
    averages = [sharded(t.clone()) for t in old]
    lp.ema_multi_avg_fn(0.5)(averages, list(map(sharded, new)), 1)
    for average, a, b in zip(averages, old, new, strict=True):
        expected = (a.float() + b.float()) / 2
        torch.testing.assert_close(average.full_tensor().float(), expected, rtol=2**-7, atol=0)
