"""Steps on FSDP2's and other DTensor shards, against the same steps on whole tensors."""

import datetime
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)

import lowprec_optim as lp

from ..family import BY_NAME, ELEMENTWISE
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
    moments,
    pair,
    plain_model,
    sharded_model,
    state,
    step,
    weights,
    whole,
)

SHAPES = [(601, 130), (33, 47), (1, 9), (1,), (6,), (0, 4)]
ROWS = [Shard(0)]
every_backend = pytest.mark.parametrize("backend", ["torch", "numba"])


def twins(cls=lp.AdamW, placements=ROWS, on=(), shapes=SHAPES, dtype=None, **options):
    """Optimizers over the shards of some tensors, and over the whole of them."""
    tensors = [t.to(dtype) for t in randn(shapes)]
    split = [
        distribute_tensor(t.clone(), mesh(*on), placements, src_data_rank=None) for t in tensors
    ]
    options = {"lr": 0.01, "moment_dtype": "fp16", **options}
    return [cls(list(map(nn.Parameter, side)), **options) for side in (split, tensors)]


def scales(opt):
    return [{k: v for k, v in each.items() if k.endswith("_scale")} for each in state(opt)]


def assert_follows(sharded, unsharded, grads):
    """From the same state a step gives the same weights and scales, and moments within an ulp.

    Only the dither differs, since it goes by an element's index in its shard.
    """
    for each in grads:
        before = state(sharded)
        unsharded.load_state_dict({**unsharded.state_dict(), "state": dict(enumerate(before))})
        step(sharded, each)
        step(unsharded, each)
        assert_identical(weights(sharded), weights(unsharded))
        assert_identical(scales(sharded), scales(unsharded))
        assert_same_on_all_ranks(scales(sharded))
        for old, found, wanted in zip(before, state(sharded), state(unsharded), strict=True):
            assert found.keys() == wanted.keys()
            for key in wanted:
                scale = key.removesuffix("_root") + "_scale"
                # The fused kernel rounds at the old scale, and then moves to the new one.
                gain = float(wanted[scale] / old[scale]) if scale in old else 1.0
                subnormal = 2**-24 * max(1.0, gain**0.5 if key.endswith("_root") else gain)
                torch.testing.assert_close(
                    found[key], wanted[key], rtol=2**-10, atol=subnormal, equal_nan=True
                )


def hard_gradients(shapes):
    """Halves that differ 1e4-fold, then a spike, an inf and a NaN in one corner, and a silence."""
    for number in range(1, 9):
        grads = randn(shapes, seed=number)
        for grad in filter(torch.numel, grads):
            grad[: (len(grad) + 1) // 2] *= 1e-4 if number < 6 else 0.0
            grad.view(-1)[-1] *= {3: 1e9, 5: math.inf}.get(number, 1.0)
            grad.view(-1)[0] *= math.nan if number == 7 else 1.0
        yield grads


@every_backend
@on_ranks(2)
def test_shards_share_the_scales_of_the_whole_tensor(backend):
    sharded, unsharded = twins(backend=backend)
    assert_follows(sharded, unsharded, hard_gradients(SHAPES))
    assert list(sharded.active_backends.values()) == [backend]
    for param in params_of(sharded):
        buffer = sharded.state[param]["moment2_root"]
        assert (buffer.dtype, buffer.placements) == (torch.float16, param.placements)


@pytest.mark.parametrize("name", [case.name for case in ELEMENTWISE])
@on_ranks(2)
def test_every_elementwise_optimizer_steps_on_shards(name):
    case, shapes = BY_NAME[name], [(33, 47), (9, 1)]
    optimizers = twins(case.cls, [Shard(1)], shapes=shapes, backend="torch", **case.options)
    assert_follows(*optimizers, [randn(shapes, seed) for seed in (1, 2, 3)])


@every_backend
@on_ranks(2)
def test_a_rank_with_only_empty_shards_keeps_up(backend):
    shapes = [(1, 9), (1,)]
    assert_follows(*twins(shapes=shapes, backend=backend), hard_gradients(shapes))


@on_ranks(2)
def test_ranks_may_have_different_backends():
    sharded, _ = twins(backend=["torch", "numba"][dist.get_rank()])
    _, unsharded = twins()
    for grads in hard_gradients(SHAPES):
        step(sharded, grads)
        step(unsharded, grads)
        assert_same_on_all_ranks(scales(sharded))
    assert_identical(scales(sharded), scales(unsharded))


@every_backend
@on_ranks(2)
def test_one_small_collective_a_step(backend):
    model = sharded_model()
    params = list(model.parameters())
    groups = [{"params": params[:2]}, {"params": params[2:], "moment_dtype": "bf16"}]
    opt = lp.AdamW(groups, moment_dtype="fp16", backend=backend)
    for number in (1, 2):
        grads = randn([p.shape for p in params], seed=number)
        ((name, size),) = collectives(lambda: step(opt, grads))  # noqa: B023
        assert (name, size) == ("gloo:all_reduce", 3 * len(params))
    unscaled = lp.AdamW(params, moment_dtype="fp32", backend="torch")
    assert collectives(lambda: step(unscaled, grads)) == []


@on_ranks(2)
def test_fsdp2_trains_like_torchs_adamw():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for options, limit in (({}, 0.002), ({"mp_policy": policy}, 0.02)):
        stock_model, model = (fully_shard(plain_model(), mesh=mesh(), **options) for _ in range(2))
        stock, opt = torch.optim.AdamW(stock_model.parameters(), lr=0.01), adamw(model)
        start = flat(weights(opt))
        expected = flat(weights(fit(stock_model, stock, 20))) - start
        assert error(flat(weights(fit(model, opt, 20))) - start, expected) < limit


@on_ranks(2)
def test_extra_weight_bits_are_sharded_too():
    model = sharded_model(torch.bfloat16)
    options = {"moment_dtype": "fp32", "extra_weight_bits": 16, "backend": "torch"}
    opt, wide = adamw(model, **options), adamw(plain_model(torch.bfloat16).float(), **options)
    for number in (1, 2, 3):
        grads = [g.bfloat16() for g in randn([p.shape for p in params_of(opt)], seed=number)]
        step(opt, grads)
        step(wide, grads)
    assert_identical(list(map(whole, lp.master_weights(opt, model).values())), weights(wide))


@on_ranks(2)
def test_a_partial_gradient_is_summed_first():
    sharded, unsharded = twins(placements=[Replicate()], shapes=[(5, 3)])
    parts = randn([(5, 3)] * 2, seed=1)
    params_of(sharded)[0].grad = DTensor.from_local(parts[dist.get_rank()], mesh(), [Partial()])
    sharded.step()
    step(unsharded, [sum(parts)])
    assert_identical(everything(sharded), everything(unsharded))


@on_ranks(2)
def test_moments_and_scales_can_be_set_on_shards():
    _, opt = pair(steps=2)
    param = params_of(opt)[2]
    values = torch.ones(7, 16)
    values[-1] = 1e6
    opt.set_moments(param, moment1=values, moment2=opt.moments(param)["moment2"])
    torch.testing.assert_close(moments(opt)[2]["moment1"], values, rtol=2**-11, atol=0)
    buffer = opt.state[param]["moment1"]
    lp.set_scale_value(buffer, 2 * lp.get_scale_value(buffer))
    torch.testing.assert_close(moments(opt)[2]["moment1"], values / 2, rtol=2**-11, atol=0)
    assert_same_on_all_ranks(scales(opt))


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
@on_ranks(2)
def test_whole_tensor_optimizers_take_replicas(name):
    case = BY_NAME[name]
    options = {"shapes": case.shapes, "backend": "torch", "lr": None, **case.options}
    replicated, plain = twins(case.cls, [Replicate()], **options)
    for number in (1, 2, 3):
        step(replicated, randn(case.shapes, number))
        step(plain, randn(case.shapes, number))
    assert_identical(everything(replicated), everything(plain))


def fsdp1(**options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return FullyShardedDataParallel(plain_model(), device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_fsdp1_is_refused_with_scaled_state(use_orig_params):
    model = fsdp1(use_orig_params=use_orig_params)
    opt, unscaled = adamw(model), adamw(model, moment_dtype="fp32", backend="torch")
    before = weights(opt)
    with pytest.raises(RuntimeError, match=r"FSDP1.*Use FSDP2"):
        fit(model, opt, 1)
    assert_identical(weights(opt), before)
    fit(model, unscaled, 2)
    with pytest.raises(RuntimeError, match=r"FSDP1.*Use FSDP2"):
        opt.load_state_dict(unscaled.state_dict())
    with pytest.raises(RuntimeError, match=r"FSDP1.*Use FSDP2"):
        opt.set_moments(params_of(opt)[0], moment1=torch.ones_like(params_of(opt)[0]))
    assert not opt.state
    stock_model = fsdp1(use_orig_params=use_orig_params)
    stock = fit(stock_model, torch.optim.AdamW(stock_model.parameters(), lr=0.01), 2)
    torch.testing.assert_close(weights(unscaled), weights(stock))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@on_ranks(2)
def test_after_a_lost_peer_every_buffer_matches_its_scale(backend):
    """Rank 1 misses the all-reduce, which then times out on rank 0."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=0.5))
    if dist.get_rank() == 0:
        placement = DeviceMesh.from_group(group, "cpu"), [Shard(0)]
        p = DTensor.from_local(torch.zeros(5000), *placement).requires_grad_()
        opt = lp.SGD([p], lr=1.0, momentum=0.5, moment_dtype="fp16", backend=backend)
        grad = torch.logspace(-3, 3, 5000)
        p.grad = DTensor.from_local(grad, *placement)
        with pytest.raises(RuntimeError, match=r"[Tt]imed out"):
            opt.step()
        state = opt.state[p]
        found = state["moment1"].to_local().float() / state["moment1_scale"]
        torch.testing.assert_close(found, grad, rtol=2**-9, atol=0)
        assert state["step"] == 1 and torch.equal(p.to_local(), -grad)
    dist.barrier()
