"""DistributedDataParallel and ZeroRedundancyOptimizer."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import lowprec_optim as lp

from ..family import BY_NAME
from .ranks import on_ranks
from .sharding import (
    assert_identical,
    assert_same_on_all_ranks,
    collectives,
    everything,
    fit,
    load_folder,
    pair,
    plain_model,
    save_folder,
    state,
    weights,
)


def replicated(dtype=torch.float32):
    return DistributedDataParallel(plain_model(dtype))


@pytest.mark.parametrize("name", BY_NAME)
@on_ranks(2)
def test_replicas_stay_identical_whatever_their_seeds(name):
    model = replicated(torch.bfloat16)
    params = [p for p in model.parameters() if name != "Muon" or p.ndim == 2]
    opt = BY_NAME[name].cls(params, moment_dtype="fp16", backend="torch", **BY_NAME[name].options)
    before = weights(opt)
    torch.manual_seed(dist.get_rank())
    fit(model, opt, 5)
    assert not torch.equal(before[0], weights(opt)[0])
    assert_same_on_all_ranks(everything(opt))


@on_ranks(2)
def test_fused_replicas_stay_identical_whatever_their_seeds():
    model, opt = pair(replicated)
    torch.manual_seed(dist.get_rank())
    fit(model, opt, 20)
    assert list(opt.active_backends.values()) == ["numba"]
    assert_same_on_all_ranks(everything(opt))


@on_ranks(2)
def test_nothing_is_collective_without_shards(tmp_path):
    model, opt = pair(replicated, 2)
    model(torch.ones(1, 6)).sum().backward()

    def alone():
        opt.step()
        lp.save(opt, tmp_path / "file")
        lp.load(opt, tmp_path / "file")
        opt.load_state_dict(opt.state_dict())

    if dist.get_rank() == 1:
        assert collectives(alone) == []


@on_ranks(2)
def test_replicas_resume_from_a_folder(tmp_path):
    model, opt = pair(replicated, 3)
    save_folder(model, opt, tmp_path)
    new_model, new = pair(replicated)
    load_folder(new_model, new, tmp_path)
    assert_identical(everything(fit(new_model, new, 3, 4)), everything(fit(model, opt, 3, 4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_zero_resumes_exactly_and_equals_plain_replicas(tmp_path, dtype):
    options = {"lr": 0.01, "moment_dtype": "fp16", "extra_weight_bits": 8}

    def build():
        model = replicated(dtype)
        return model, ZeroRedundancyOptimizer(model.parameters(), lp.AdamW, **options)

    model, opt = build()
    fit(model, opt, 3)
    opt.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), opt.state_dict()], tmp_path / "file")
    dist.barrier()
    new_model, new = build()
    for target, saved in zip((new_model, new), torch.load(tmp_path / "file"), strict=True):
        target.load_state_dict(saved)
    fit(model, opt, 3, 4)
    fit(new_model, new, 3, 4)
    assert_identical(weights(new), weights(opt))
    assert_identical(state(new.optim), state(opt.optim))
    assert {s["moment1"].dtype for s in state(new.optim)} == {torch.float16}
    _, unpartitioned = pair(lambda: replicated(dtype), 6, **options)
    assert_identical(weights(new), weights(unpartitioned))
