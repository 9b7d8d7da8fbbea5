"""Blocks whose elements differ by many decades: rare gradients, dead units, spikes and edits."""

import warnings

import pytest
import torch

import lowprec_optim as lp

from ..helpers import error, moments, params_of, step, train, weights
from .test_int4 import build, gain
from .test_int8 import exact_twin
from .test_int8_accuracy import QUICKEST, last_updates

SHAPE = (32, 128)
both_formats = pytest.mark.parametrize("moment_dtype", ["int8", "int4"])


@pytest.mark.long
@pytest.mark.parametrize(("moment_dtype", "allowed"), [("int8", 0.02), ("int4", 0.1)])
@pytest.mark.parametrize(
    ("beta2", "size", "rare"),
    [(0.95, 1e-6, 127), (0.95, 1e-10, 4), (0.95, 1.0, 127), (0.999, 1e-4, 127)],
)
def test_rare_small_gradients_move_the_right_distance(moment_dtype, allowed, beta2, size, rare):
    options = {"betas": (0.9, beta2), "eps": 1e-15, "weight_decay": 0.0}
    opt = build(QUICKEST, shapes=[SHAPE], moment_dtype=moment_dtype, **options)
    exact, start = exact_twin(opt, **options, fused=True), weights(opt)
    for _ in range(1500):
        grad = torch.randn(SHAPE)
        grad[:, :rare] = size * (grad[:, :rare] + 1) * (torch.rand(32, rare) < 0.01)
        for each in (opt, exact):
            step(each, [grad])
    ours, theirs = ((weights(each) - start).view(SHAPE)[:, :rare].mean() for each in (opt, exact))
    assert float(ours / theirs) == pytest.approx(1, abs=allowed)


@pytest.mark.parametrize(("moment_dtype", "idle_range"), [("int8", 2**12), ("int4", 2**5)])
def test_a_dead_element_stops_a_fixed_range_below_the_others(target, moment_dtype, idle_range):
    opt = build(target, shapes=[SHAPE], moment_dtype=moment_dtype, betas=(0.0, 2.0**-6))
    grad = torch.ones(SHAPE)
    for _ in range(7):
        step(opt, [grad])
        grad[:, 0] = 0
    roots = moments(opt)["moment2"].sqrt()
    assert ((roots[:, 0] * idle_range - 0.75).abs() <= 0.26).all()
    assert error(roots[:, 1:], torch.ones(32, 127)) < 1e-3


@both_formats
def test_a_block_that_is_all_idle_keeps_decaying(moment_dtype):
    opt = build(QUICKEST, shapes=[SHAPE], moment_dtype=moment_dtype, betas=(0.5, 0.5))
    before = moments(train(opt, 10))["moment2"]
    for _ in range(60):
        step(opt, [torch.zeros(SHAPE)])
    assert float((moments(opt)["moment2"] / before).log2().mean()) == pytest.approx(-60, abs=0.5)


@pytest.mark.long
def test_dead_elements_neither_ruin_a_4_bit_block_nor_turn_nan_without_eps():
    options = {"lr": 1.0, "betas": (0.5, 0.9), "eps": 0.0}
    opt, grads = build(QUICKEST, lp.Adam, [SHAPE], **options), torch.randn(900, *SHAPE)
    grads[10:, :, ::50] = 0
    ours = last_updates(opt, grads)
    exact = last_updates(exact_twin(opt, torch.optim.Adam, **options), grads)
    assert error(ours, exact) < 0.35 and not ours[:, :, ::50].any()


@pytest.mark.long
def test_amsgrad_does_not_keep_the_rounding_noise_of_a_spike():
    options = {"lr": 1.0, "amsgrad": True, "weight_decay": 0.0}
    opt = build(QUICKEST, shapes=[(48, 128)], moment_dtype="int8", **options)
    grads = list(torch.randn(7000, 48, 128) + 0.3)
    grads[2000][:32, 0] *= torch.tensor([1e3, 1e5]).repeat_interleave(16)
    ours, exact = (last_updates(each, grads) for each in (opt, exact_twin(opt, **options)))
    gains = map(gain, ours[..., 1:].split(16, dim=1), exact[..., 1:].split(16, dim=1))
    assert list(gains) == pytest.approx([1, 1, 1], abs=0.05)


@pytest.mark.long
def test_amsgrad_is_not_too_fast_after_a_brief_peak():
    options = {"lr": 1.0, "amsgrad": True, "weight_decay": 0.0}
    opt = build(QUICKEST, shapes=[SHAPE], moment_dtype="int8", **options)
    grads = (torch.randn(2500, *SHAPE) + 1) * 1e-3 ** torch.rand(SHAPE)
    grads[1500:] /= 10
    ours, exact = (last_updates(each, grads) for each in (opt, exact_twin(opt, **options)))
    assert gain(ours, exact) == pytest.approx(1, abs=0.04)


@both_formats
def test_the_mean_of_a_dead_element_fades_even_if_its_root_decays_faster(target, moment_dtype):
    opt = build(target, shapes=[SHAPE], moment_dtype=moment_dtype, betas=(0.5, 2.0**-8))
    grad = torch.ones(SHAPE)
    for _ in range(8):
        step(opt, [grad])
        grad[:, 0] = 0
    assert moments(opt)["moment1"][:, 0].abs().max() < 0.05


@pytest.mark.parametrize(("moment_dtype", "allowed"), [("int8", 0.02), ("int4", 0.25)])
def test_zeroing_some_second_moments_keeps_every_mean(moment_dtype, allowed):
    opt, some = (
        train(build(QUICKEST, shapes=[SHAPE], moment_dtype=moment_dtype), 30),
        torch.rand(SHAPE) < 0.1,
    )
    before = moments(opt)["moment1"]
    opt.state[params_of(opt)[0]]["exp_avg_sq"][some] = 0
    opt.load_state_dict(opt.state_dict())
    assert all(error(moments(opt)["moment1"][p], before[p]) < allowed for p in (some, ~some))


def by_view(opt, second):
    opt.state[params_of(opt)[0]]["exp_avg_sq"].copy_(second)


def by_method(opt, second):
    opt.set_moments(params_of(opt)[0], moment2=second)


def by_load(opt, second):
    saved = lp.to_torch_state_dict(opt)
    saved["state"][0]["exp_avg_sq"] = second
    opt.load_state_dict(saved)


@pytest.mark.parametrize(("moment_dtype", "allowed"), [("int8", 0.02), ("int4", 0.25)])
@pytest.mark.parametrize("edit", [by_view, by_method, by_load])
@pytest.mark.parametrize(("tiny", "columns"), [(1e-12, 1), (1e-8, 20), (1e-12, 80)])
def test_a_tiny_second_moment_costs_only_its_own_mean(moment_dtype, allowed, edit, tiny, columns):
    opt = train(build(QUICKEST, shapes=[SHAPE], moment_dtype=moment_dtype), 30)
    first, second = moments(opt)["moment1"], moments(opt)["moment2"]
    first[:, 0] *= 30  # As when an element is reset after a spike.
    second[:, 0] *= 900
    opt.set_moments(params_of(opt)[0], moment1=first, moment2=second)
    first, second = moments(opt)["moment1"], moments(opt)["moment2"]
    second[:, :columns] = tiny
    with pytest.warns(UserWarning, match="so they are cut"):
        edit(opt, second)
        opt.load_state_dict(opt.state_dict())
    assert error(moments(opt)["moment1"][:, columns:], first[:, columns:]) < allowed
    torch.testing.assert_close(moments(opt)["moment2"][:, 0], second[:, 0], rtol=1e-3, atol=0)


@both_formats
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.5, 0.9999)])
def test_nothing_is_cut_from_a_real_state_or_after_an_even_edit(moment_dtype, betas):
    opt = build(QUICKEST, shapes=[SHAPE], moment_dtype="fp32", betas=betas)
    for number in range(30):
        grad = torch.randn(SHAPE)
        grad[:, 0] *= 1e-6 * (number == 29)
        step(opt, [grad])
    opt.param_groups[0]["moment_dtype"] = moment_dtype
    even = train(build(QUICKEST, shapes=[SHAPE], moment_dtype=moment_dtype), 30)
    even.state[params_of(even)[0]]["exp_avg_sq"].mul_(2.0**-20)
    for each in (opt, even):
        before = moments(each)["moment1"]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            each.load_state_dict(each.state_dict())
        assert error(moments(each)["moment1"][:, 0], before[:, 0]) < (
            0.01 if moment_dtype == "int8" else 0.15
        )
