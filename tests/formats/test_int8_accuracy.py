"""8-bit moments over long runs."""

import pytest
import torch
from safetensors.torch import load_file

import lowprec_optim as lp
from lowprec_optim.formats import dither

from ..helpers import DATA, Target, error, moments, params_of, step, stored
from .test_int8 import SHAPE, build, exact_twin

QUICKEST = Target("auto", "cpu")
"""For long runs that test the format, not a backend."""


def last_updates(opt, grads, tail=100):
    """With lr 1: as [step, *shape]."""
    (param,), updates = params_of(opt), []
    for number, grad in enumerate(grads):
        with torch.no_grad():
            param.zero_()
        step(opt, [grad])
        if number >= len(grads) - tail:
            updates.append(param.detach().cpu().double().clone())
    return torch.stack(updates)


@pytest.mark.long
def test_real_gradients(target):
    traces = load_file(DATA / "distilgpt2_runs.safetensors").values()
    trace = torch.cat([each.view(150, 16, 256) for each in traces], dim=1).float()
    grads = trace[torch.cat([torch.arange(150), *(torch.randperm(150) for _ in range(19))])]
    opt = build(target, lp.Adam, [(48, 256)], lr=1.0)
    exact = last_updates(exact_twin(opt, torch.optim.Adam, lr=1.0, fused=True), grads.unbind())
    ours = last_updates(opt, grads)
    assert max(map(error, ours.split(16, dim=1), exact.split(16, dim=1))) <= 0.06
    assert (ours - exact).abs().max() <= 0.3
    assert sum(t.nbytes for t in stored(opt.state[params_of(opt)[0]]).values()) <= 2.13 * 48 * 256


@pytest.mark.long
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_second_moments_rise_and_decay_between_the_fixed_ends_of_a_block(beta2):
    opt = build(QUICKEST, lp.Adam, [(64, 128)], lr=0.0, betas=(0.9, beta2))
    start, grad = 1 + torch.rand(64, 128), torch.zeros(64, 128)
    grad[:, 0], grad[:, 1], grad[:, 2:65] = 10.0, 0.1, 2.0
    start[:, :2] = grad[:, :2] ** 2
    opt.set_moments(params_of(opt)[0], moment2=start)
    start = moments(opt)["moment2"].double()
    for _ in range(1000):
        step(opt, [grad])
    expected, change = (grad**2 - start) * (1 - beta2**1000), moments(opt)["moment2"] - start
    for part in (slice(2, 65), slice(65, None)):
        assert float(change[:, part].mean() / expected[:, part].mean()) == pytest.approx(
            1, abs=0.05
        )


def test_periodic_gradients_do_no_worse_than_under_random_rounding(monkeypatch):
    cycles = [torch.randn(period, 32, 128) for period in (3, 21, 55, 233)]

    def errors():
        exact = torch.zeros(128, 128)
        opt = lp.Adam([exact.clone().requires_grad_()], lr=0.0, moment_dtype="int8")
        for number in range(1500):
            step(opt, [grad := torch.cat([cycle[number % len(cycle)] for cycle in cycles])])
            exact.lerp_(grad**2, 0.001)
        return (moments(opt)["moment2"] / exact).log().view(len(cycles), -1).norm(dim=1)

    ours = errors()
    phases = torch.randint(-(2**31), 2**31, (1501, dither.STREAMS)).tolist()
    monkeypatch.setattr(dither, "offsets", lambda number: tuple(phases[number]))
    assert (ours <= errors()).all()


@pytest.mark.long
def test_dead_elements_neither_coarsen_their_block_nor_turn_nan_without_eps():
    options = {"lr": 1.0, "betas": (0.5, 0.9), "eps": 0.0}
    opt, grads = build(QUICKEST, lp.Adam, **options), torch.randn(900, *SHAPE)
    grads[1:, :, ::50] = 0
    ours = last_updates(opt, grads)
    exact = last_updates(exact_twin(opt, torch.optim.Adam, **options), grads)
    assert error(ours, exact) < 0.05 and ours[:, :, ::50].abs().max() < 1e-6


@pytest.mark.long
def test_a_slow_mean_is_not_lost_in_rounding():
    grads = load_file(DATA / "distilgpt2_runs.safetensors")["transformer.h.2.mlp.c_fc.weight"]
    grads = [grads[index].view(16, 256) for index in torch.randint(150, (3000,))]
    ours, wide = (
        last_updates(lp.AdEMAMix([torch.zeros(16, 256)], lr=1.0, moment_dtype=name), grads)
        for name in ("int8", "fp32")
    )
    assert error(ours, wide) <= 0.07
