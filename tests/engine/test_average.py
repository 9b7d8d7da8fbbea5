"""`lp.ema_multi_avg_fn`."""

import copy
import math
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import lowprec_optim as lp

from ..helpers import flat, randn


def averaged(model, decay=0.99, **options):
    return AveragedModel(model, multi_avg_fn=lp.ema_multi_avg_fn(decay), **options)


@torch.no_grad()
def follow(ema, model, seeds):
    for seed in seeds:
        params = list(model.parameters())
        for param, change in zip(params, randn([p.shape for p in params], seed), strict=True):
            param += 0.1 * change
        ema.update_parameters(model)
    return ema


@pytest.mark.parametrize(
    ("dtype", "counts"), [(torch.bfloat16, True), (torch.bfloat16, False), (torch.float16, True)]
)
def test_it_is_unbiased_where_torchs_freezes(dtype, counts):
    start = (1.5 + 0.1 * randn([(8192,)])[0]).to(dtype)
    weight, ours, torchs = start + 0.25, start.clone(), start.clone()
    functions = lp.ema_multi_avg_fn(0.9999), get_ema_multi_avg_fn(0.9999)
    for count in range(1, 3001):
        for function, average in zip(functions, (ours, torchs), strict=True):
            function([average], [weight], count if counts else None)
    assert torch.equal(torchs, start)
    expected = (weight.double() - start.double()) * (1 - 0.9999**3000)
    moved = ours.double() - start.double()
    assert float(moved.mean() / expected.mean()) == pytest.approx(1, abs=0.01)
    # A random dither would leave errors of 2.9 last places in bf16, and of 8 in fp16.
    assert (moved - expected).std() < 1.5 * torch.finfo(dtype).eps


def test_backends_agree_with_fp64(target, monkeypatch):
    monkeypatch.setenv("LOWPREC_BACKEND", target.backend)
    shapes = [(33, 47), (), (0, 2), (47, 33)]
    for dtype, allowed in ((torch.float32, 1e-6), (torch.bfloat16, 2**-7)):
        old, new = (target.params(randn(shapes, seed), dtype) for seed in (0, 1))
        old[0], new[3] = old[0].detach().T.contiguous().T, new[3].T.contiguous().T
        expected = 0.75 * flat(old) + 0.25 * flat(new)
        lp.ema_multi_avg_fn(0.75)(old, new, 1)
        torch.testing.assert_close(flat(old), expected, rtol=allowed, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wide_weights_get_torchs_average(dtype):
    model = torch.nn.Linear(5, 3, dtype=dtype)
    stock = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    emas = [follow(ema, copy.deepcopy(model), range(5)) for ema in (averaged(model, 0.9), stock)]
    torch.testing.assert_close(*(ema.state_dict() for ema in emas))


def test_a_run_resumes_to_the_bit():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64).bfloat16(), torch.nn.LayerNorm(64))
    ema = follow(averaged(model), model, range(3))
    loaded, unpickled = averaged(model), pickle.loads(pickle.dumps(ema))
    loaded.load_state_dict(ema.state_dict())
    states = [
        follow(e, copy.deepcopy(model), range(3, 8)).state_dict() for e in (ema, loaded, unpickled)
    ]
    torch.testing.assert_close(states[1:], states[:1] * 2, rtol=0, atol=0)


def test_counters_are_copied_and_masks_stay():
    model = torch.nn.BatchNorm1d(4).bfloat16()
    model.register_buffer("positions", torch.arange(1000))
    model.register_buffer("keep", torch.tensor([True, False]))
    model.register_buffer("mask", torch.tensor([0, -math.inf]).bfloat16())
    ema = averaged(model, 0.5, use_buffers=True)
    for mean in (1.0, 3.0):
        model.running_mean.fill_(mean)
        model.num_batches_tracked += 1
        ema.update_parameters(model)
    expected = model.state_dict() | {"running_mean": torch.full((4,), 2.0).bfloat16()}
    torch.testing.assert_close(ema.module.state_dict(), expected, rtol=0, atol=0)


def test_autograd_sees_the_write():
    average = torch.ones(3, requires_grad=True)
    loss = average.square().sum()
    lp.ema_multi_avg_fn()([average], [torch.zeros(3).bfloat16()], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_input_changes_nothing():
    for decay in (-0.1, 1.1, math.nan, "0.9", None):
        with pytest.raises(ValueError, match="Invalid decay"):
            lp.ema_multi_avg_fn(decay)
    averages = [torch.ones(3), torch.ones(3)]
    for other, message in ((torch.ones(4), "does not fit"), (torch.ones(3).to_sparse(), "sparse")):
        with pytest.raises(ValueError, match=message):
            lp.ema_multi_avg_fn()(averages, [torch.zeros(3), other], 1)
    assert flat(averages).eq(1).all()
