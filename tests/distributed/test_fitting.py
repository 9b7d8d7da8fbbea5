"""Clipping inside the step, and stepping in backward, on several ranks."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.utils import clip_grad_norm_

import lowprec_optim as lp
from lowprec_optim.gradients.spent import SpentGrad

from ..helpers import error, flat, params_of, randn
from .ranks import on_ranks
from .sharding import (
    adamw,
    assert_identical,
    assert_same_on_all_ranks,
    collectives,
    everything,
    fit,
    mesh,
    pair,
    plain_model,
    sharded_model,
    step,
    weights,
)
from .test_replicas import replicated
from .test_sharded_steps import fsdp1


def layers_sharded(**options):
    model = plain_model()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh(), **options)
    return model


def assert_clips_as_torch(params, last, reductions):
    opt = lp.SGD(params, lr=1.0, backend="torch", max_grad_norm=0.5)
    start = weights(opt)
    stock = torch.optim.SGD([t.clone().requires_grad_() for t in start], lr=1.0)
    grads = randn([p.shape for p in params], 1)
    grads[0].view(-1)[-1] = last  # In the last rank's shard.
    step(opt, grads)
    for param, grad in zip(params_of(stock), grads, strict=True):
        param.grad = grad
    norm = clip_grad_norm_(params_of(stock), 0.5)
    stock.step()
    torch.testing.assert_close(opt.grad_norm, norm, rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(weights(opt), weights(stock), rtol=0, atol=1e-6, equal_nan=True)
    assert_same_on_all_ranks(opt.grad_norm)
    assert [name for name, _ in collectives(opt.step)] == ["gloo:all_reduce"] * reductions


@pytest.mark.parametrize("last", [3.0, math.inf, math.nan])
@on_ranks(2)
def test_the_norm_spans_shards_and_counts_replicas_once(last):
    copied = distribute_tensor(torch.ones(5), mesh(), [Replicate()]).requires_grad_()
    params = [*sharded_model().parameters(), copied, torch.ones(9, requires_grad=True)]
    assert_clips_as_torch(params, last, reductions=1)


@on_ranks(2)
def test_a_partial_gradient_is_summed_before_its_norm():
    param = distribute_tensor(torch.zeros(4), mesh(), [Shard(0)]).requires_grad_()
    param.grad = DTensor.from_local(torch.full((4,), 1.0 + dist.get_rank()), mesh(), [Partial()])
    opt = lp.SGD([param], backend="torch", max_grad_norm=1.0)
    opt.step()
    assert float(opt.grad_norm) == pytest.approx(6.0)


@on_ranks(2)
def test_clipped_replicas_stay_identical():
    _, opt = pair(replicated, 4, max_grad_norm=0.01)
    assert opt.grad_norm > 0.01
    assert_same_on_all_ranks(everything(opt))


@on_ranks(2)
def test_wrappers_that_hide_the_other_ranks_gradients_are_refused():
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(replicated().parameters(), lp.AdamW, max_grad_norm=1.0)
    for use_orig_params in (False, True):
        model = fsdp1(use_orig_params=use_orig_params)
        with pytest.raises(RuntimeError, match=r"max_grad_norm.*FSDP1"):
            fit(model, adamw(model, moment_dtype="fp32", max_grad_norm=1.0), 1)
        with pytest.raises(RuntimeError, match=r"step_in_backward.*FSDP1"):
            adamw(model, moment_dtype="fp32").step_in_backward()


@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2)
def test_fsdp2_steps_in_backward_to_the_bit(offload):
    def make():
        policy = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
        return layers_sharded(**policy)

    (model, opt), (twin, ordinary) = pair(make), pair(layers_sharded)
    handle = opt.step_in_backward()
    for number in range(4):
        first, second = randn([(4, 6)] * 2, 10 * number + dist.get_rank())
        with handle.paused():
            model(first).square().mean().backward()
        model(second).square().mean().backward()
        assert all(isinstance(p.grad._local_tensor, SpentGrad) for p in model.parameters())
        opt.step()
        twin(first).square().mean().backward()
        twin(second).square().mean().backward()
        ordinary.step()
        ordinary.zero_grad()
        assert_identical(everything(opt), everything(ordinary))


@on_ranks(2)
def test_max_tensor_norm_is_that_of_the_whole_tensor():
    model = layers_sharded()
    opt = lp.SGD(model.parameters(), lr=1e3, backend="torch")
    opt.step_in_backward(max_tensor_norm=1e-3)
    before = weights(opt)
    fit(model, opt, 1)
    moved = flat((a - b).norm() for a, b in zip(before, weights(opt), strict=True))
    assert error(moved, torch.ones(6)) < 1e-4


@on_ranks(2)
def test_ddp_is_refused_before_anything_changes():
    model, opt = pair(replicated)
    with pytest.raises(RuntimeError, match=r"DDP.*FSDP2"):
        opt.step_in_backward()
    model, opt = pair(plain_model)
    opt.step_in_backward()
    before = everything(opt)
    with pytest.raises(RuntimeError, match=r"DDP.*FSDP2"):
        fit(torch.nn.parallel.DistributedDataParallel(model), opt, 1)
    assert_identical(everything(opt), before)


@on_ranks(2)
def test_ranks_may_train_apart_but_not_join_ddp_later():
    (model, opt), (_, ordinary) = pair(plain_model), pair(plain_model, 3)
    opt.step_in_backward()
    assert_identical(everything(fit(model, opt, 3)), everything(ordinary))
    with pytest.raises(RuntimeError, match="DDP"):
        fit(torch.nn.parallel.DistributedDataParallel(model), opt, 1)


@on_ranks(2)
def test_averaging_gradients_after_backward_is_refused():
    model, opt = pair(plain_model)
    opt.step_in_backward()
    model(torch.full((6,), float(dist.get_rank()))).sum().backward()
    with pytest.raises(RuntimeError, match="averaging"):
        dist.all_reduce(model[0].weight.grad)


@pytest.mark.parametrize("cls", [lp.AdamW, torch.optim.AdamW])
@on_ranks(2)
def test_every_rank_gets_the_audit_and_the_spikes_of_the_whole_tensors(cls):
    """The first tensor's peak is on rank 1, and ruins fp16 on rank 0. The last has one shard."""
    shapes, found = [(64, 128), (65, 128), (1, 9)], []
    options = {"max_grad_norm": 1e30} if cls is lp.AdamW else {}
    for place in (torch.clone, lambda t: distribute_tensor(t, mesh(), [Shard(0)])):
        opt = cls([place(torch.zeros(shape)).requires_grad_() for shape in shapes], **options)
        audit, history = lp.Audit(opt), lp.History(opt, every=5)
        for number in range(1, 36):
            grads = randn(shapes, number)
            grads[0][-1, -1] = 1e14 if number == 12 else 1
            step(opt, grads)
        found.append({(r["param"], r["moment_dtype"]): r["error"] for r in audit.to_records()})
        worst = history.spikes()[0]
        assert (worst["step"], worst["param"]) == (12 if options else 15, "param_0")
    whole, sharded = found
    assert sharded["param_0", "fp16"] > 0.9
    for key in itertools.product(["param_0", "param_1"], ["int4", "int8", "fp16", "bf16"]):
        assert 1 / 1.5 < sharded[key] / whole[key] < 1.5
    assert_same_on_all_ranks(torch.tensor(list(sharded.values())))
    with pytest.raises(TypeError, match=r"\.optim"):
        lp.History(ZeroRedundancyOptimizer(plain_model().parameters(), cls))


@pytest.mark.parametrize(("cls", "options"), [(lp.Muon, {}), (lp.Adafactor, {"beta1": 0.9})])
@on_ranks(2)
def test_every_rank_audits_whole_matrices_as_one_process_does(cls, options):
    shapes, found = [(65, 128), (1, 9)], []
    for place in (torch.clone, lambda t: distribute_tensor(t, mesh(), [Shard(0)])):
        opt = cls([place(t).requires_grad_() for t in randn(shapes)], backend="torch", **options)
        step(opt, randn(shapes, 1))
        audit = lp.Audit(opt)
        for number in range(2, 6):
            step(opt, randn(shapes, number))
        found.append(torch.tensor([row["error"] for row in audit.to_records()]))
    assert len(found[0]) == 8 and found[0][0] > 0
    torch.testing.assert_close(found[1][:4], found[0][:4], rtol=0.1, atol=0)
    assert_same_on_all_ranks(found[1])
