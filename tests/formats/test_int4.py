"""4-bit moments in a step: who gets them, and what they promise at the edges."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file

import lowprec_optim as lp

from ..family import BY_NAME, every_optimizer
from ..helpers import (
    DATA,
    assert_same,
    error,
    moments,
    params_of,
    randn,
    snapshot,
    step,
    stored,
    train,
    weights,
)
from . import test_int8
from .test_int8 import SHAPE, dtypes, exact_twin, movement_error
from .test_int8_accuracy import QUICKEST, last_updates

PAIRED = ["AdamW", "AdEMAMix", "Prodigy"]
"""The optimizers that have a mean over a divisor."""
every_paired = pytest.mark.parametrize("case", [BY_NAME[name] for name in PAIRED], ids=PAIRED)


def build(target, cls=lp.AdamW, shapes=(SHAPE,), dtype=None, **options):
    return test_int8.build(target, cls, shapes, dtype, **{"moment_dtype": "int4", **options})


def gain(ours, exact):
    """The size of some updates along the exact ones."""
    return float((ours * exact).sum() / exact.square().sum())


@every_optimizer
def test_a_moment_that_cannot_have_four_bits_is_as_in_int8_and_says_why(case):
    opt, int8 = (
        train(build(QUICKEST, case.cls, **case.options, moment_dtype=name), 2)
        for name in ("4bit", "int8")
    )
    rows, others = (lp.inspect(each).to_records() for each in (opt, int8))
    four = {row["moment"] for row in rows if row["dtype"] == "int4"}
    if case.name in PAIRED:
        assert four == {"moment1", "moment2"}
    elif not four:
        assert_same(opt, int8, ["weights", "state"])
    for row, other in zip(rows, others, strict=True):
        if row["dtype"] != "int4":
            assert row["dtype"] == other["dtype"]
            assert row["dtype"] == "fp32" or row["why_not_int4"] in " ".join(
                str(lp.inspect(opt)).split()
            )


def test_amsgrad_keeps_8_bits_for_as_long_as_it_is_on(target):
    opt = build(target)
    for number, amsgrad in enumerate([False, True, False, False], 1):
        opt.param_groups[0]["amsgrad"] = amsgrad
        assert dtypes(train(opt, 1, number))[:2] == ["int8" if amsgrad else "int4"] * 2
        assert ("ratchet up on 4-bit" in " ".join(str(lp.inspect(opt)).split())) == amsgrad
        before = snapshot(opt)
        opt.load_state_dict(opt.state_dict())
        assert_same(opt, before)


def test_a_mean_with_a_long_memory_keeps_8_bits(target):
    opt = build(target)
    for number, beta1 in enumerate([0.95, 0.95, 0.99, 0.9], 1):
        opt.param_groups[0]["betas"] = (beta1, 0.999)
        assert dtypes(train(opt, 1, number)) == ["int8" if beta1 == 0.99 else "int4"] * 2
        assert ("beta1 above" in " ".join(str(lp.inspect(opt)).split())) == (beta1 == 0.99)
        before = snapshot(opt)
        opt.load_state_dict(opt.state_dict())
        assert_same(opt, before)


def test_a_mean_that_falls_out_of_use_is_kept_apart_from_its_divisor():
    opt = train(build(QUICKEST, lp.Prodigy), 2)
    before = moments(opt)["moment1"]
    opt.param_groups[0]["betas"] = (0.0, 0.999)
    assert dtypes(train(opt, 3, first=3))[:2] == ["int8", "int8"]
    assert error(moments(opt)["moment1"], before) < 0.01


def test_adam_takes_at_most_1_13_bytes_a_parameter():
    opt = train(build(QUICKEST, shapes=[(33, 256)]), 1)
    tensors = stored(opt.state[params_of(opt)[0]]).values()
    assert sum(t.nbytes for t in tensors) <= 1.13 * 33 * 256


@every_paired
def test_the_weights_move_as_with_fp32_moments(case, target):
    opt, wide = (build(target, case.cls, **case.options, moment_dtype=d) for d in ("int4", "fp32"))
    assert movement_error(opt, wide, 4) < 0.15


@every_paired
def test_resume_is_exact_and_replicas_agree(case, target, tmp_path):
    opt, replica, new = (build(target, case.cls, **case.options) for _ in range(3))
    torch.set_num_threads(2)
    train(replica, 2)
    torch.set_num_threads(1)
    assert_same(train(opt, 2), replica, ("weights", "state"))
    lp.save(opt, tmp_path / "file")
    with torch.no_grad():
        params_of(new)[0].copy_(params_of(opt)[0])
    lp.load(new, tmp_path / "file")
    replica.load_state_dict(copy.deepcopy(opt.state_dict()))
    train(opt, 1, first=3)
    for other in (new, replica):
        assert_same(opt, train(other, 1, first=3), ("weights", "state"))


@pytest.mark.parametrize("shape", [(125, 33), (3, 2049), (4099,), (9, 5, 7, 15)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_of_any_length_agree_with_the_torch_backend(target, shape, dtype):
    """Each row has another size, so a block that crossed one would lose the smaller."""
    runs = [
        build(each, shapes=[shape], dtype=dtype)
        for each in (target, target._replace(backend="torch", device="cpu"))
    ]
    exact = exact_twin(runs[0])
    rows = shape[0] if len(shape) > 1 else 1
    sizes = (1e6 ** (torch.arange(rows) % 2)).view(-1, *[1] * (len(shape) - 1))
    for number in range(3):
        for each in (*runs, exact):
            step(each, [sizes * randn([shape], number)[0]])
    state, (ours, theirs) = exact.state[params_of(exact)[0]], map(moments, runs)
    assert dtypes(runs[0]) == ["int4", "int4"]
    assert error(ours["moment1"] / sizes, state["exp_avg"] / sizes) < 0.3
    assert error(ours["moment2"].sqrt() / sizes, state["exp_avg_sq"].sqrt() / sizes) < 0.2
    for key in ours:  # A last bit may tip a few codes.
        assert (~ours[key].isclose(theirs[key], rtol=1e-3, atol=0)).float().mean() < 0.005


@pytest.mark.parametrize("moment", ["moment1", "moment2"])
def test_doubling_a_scale_halves_that_moment_and_no_other(target, moment):
    opt = train(build(target), 2)
    before, saved = moments(opt), opt.state_dict()
    saved[f"param_0_{moment}_0.SCALE_VALUE"] *= 2
    opt.load_state_dict(saved)
    expected = {**before, moment: before[moment] / 2}
    torch.testing.assert_close(moments(opt), expected, rtol=1e-6, atol=0)
    wide = target.build(lp.AdamW, params_of(opt), moment_dtype="fp32")
    wide.load_state_dict(opt.state_dict())
    assert movement_error(opt, wide, 1) < 1e-3
    assert opt.state_dict()[f"param_0_{moment}_0.SCALE_VALUE"] == 1
    for key, value in moments(opt).items():
        assert gain(value, moments(wide)[key]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("moment", ["moment1", "moment2"])
def test_an_extreme_scale_leaves_state_that_loads_and_no_huge_mean(target, moment):
    opt = build(target)
    step(opt, [1e-6 * randn([SHAPE])[0]])
    opt.load_state_dict({**opt.state_dict(), f"param_0_{moment}_0.SCALE_VALUE": 3e38})
    for _ in range(2):
        step(opt, [torch.zeros(SHAPE)])
        opt.load_state_dict(opt.state_dict())
    assert all(value.abs().max() < 1e-6 for value in moments(opt).values())


@every_paired
def test_zero_stays_zero(case, target):
    opt = build(target, case.cls, **{**case.options, "weight_decay": 0.0})
    idle, start = torch.rand(SHAPE) < 0.3, weights(opt)
    idle[3], idle[5, :128] = True, True
    for number in range(3):
        step(opt, [randn([SHAPE], number)[0].masked_fill(idle, 0)])
    assert torch.equal(weights(opt)[idle.flatten()], start[idle.flatten()])
    first, second = moments(opt)["moment1"], moments(opt)["moment2"]
    assert not first[idle].any() and not second[idle].any() and second[~idle].all()


@pytest.mark.parametrize("cls", [lp.AdamW, lp.AdEMAMix])
def test_a_bad_gradient_element_shows_and_spoils_only_itself(target, cls):
    bad = torch.zeros(SHAPE, dtype=torch.bool)
    bad[0, 0] = bad[1, 200] = bad[15, 299] = True
    opt, clean = (train(build(target, cls), 1) for _ in "ab")
    (grad,) = randn([SHAPE], 9)
    step(clean, [grad])
    step(opt, [grad.masked_scatter(bad, torch.tensor([math.inf, -math.inf, math.nan]))])
    opt.load_state_dict(opt.state_dict())
    for each in (opt, clean):
        train(each, 1, first=3)
    assert torch.equal(weights(opt).isfinite(), ~bad.flatten())
    for key, moment in moments(opt).items():
        assert torch.equal(moment.isfinite(), ~bad)
        assert error(moment[~bad], moments(clean)[key][~bad]) < 0.1


@pytest.mark.parametrize("cls", [lp.AdamW, lp.AdEMAMix])
@pytest.mark.parametrize("spike", [1e21, 3e38])
def test_an_overflow_freezes_its_element_and_leaves_the_others(target, cls, spike):
    opt, clean = (train(build(target, cls, weight_decay=0.0), 1) for _ in "ab")
    (grad,) = randn([SHAPE], 9)
    step(clean, [grad])
    grad[4, 130], start = spike, weights(opt).view(SHAPE)
    step(opt, [grad])
    ours, theirs = (weights(train(each, 2, first=3)).view(SHAPE) for each in (opt, clean))
    assert ours[4, 130] == start[4, 130] and moments(opt)["moment2"][4, 130] == math.inf
    assert ((ours - theirs).abs() > 1e-3).sum() <= 1


@pytest.mark.parametrize("size", [1e-18, 1e18])
def test_gradients_of_any_size(target, size):
    opt = build(target, eps=0.0, betas=(0.9, 0.9))
    exact, start = exact_twin(opt, eps=0.0, betas=(0.9, 0.9)), weights(opt)
    for number in range(3):
        (grad,) = randn([SHAPE], number)
        for each in (opt, exact):
            step(each, [size * (grad + grad.sign())])
    assert error(weights(opt) - start, weights(exact) - start) < 0.1


@pytest.mark.parametrize("other", ["fp32", "fp16", "int8"])
def test_the_format_may_change_between_steps(target, other):
    opt = build(target)
    exact, start = exact_twin(opt), weights(opt)
    for number, moment_dtype in enumerate(["int4", other, "int4"], 1):
        opt.param_groups[0]["moment_dtype"] = moment_dtype
        assert dtypes(train(opt, 1, number)) == [moment_dtype] * 2
    assert error(weights(opt) - start, weights(train(exact, 3)) - start) < 0.12


def test_setting_one_moment_keeps_the_other():
    opt = train(build(QUICKEST), 5)
    before, (param,) = moments(opt), params_of(opt)
    opt.set_moments(param, moment1=-before["moment1"])
    assert torch.equal(moments(opt)["moment2"], before["moment2"])
    opt.state[param]["exp_avg_sq"].mul_(64)
    assert error(moments(opt)["moment1"], -before["moment1"]) < 1e-3
    opt.set_moments(param, moment2=torch.zeros(SHAPE))
    assert not moments(opt)["moment2"].any()
    assert error(moments(opt)["moment1"], -before["moment1"]) < 0.15


@every_paired
def test_whatever_a_step_stores_loads(case, target):
    """Gradients are random bits, whose exponents span from one to all of fp32's in a row."""
    opt, rows = build(target, case.cls, **case.options), torch.arange(16).view(-1, 1)
    for number in range(3):
        exponent = (torch.randint(256, (16, 1)) + torch.rand(SHAPE) * 2 ** (rows % 9)).long() % 256
        bits = exponent << 23 | torch.randint(2**23, SHAPE) | torch.randint(2, SHAPE) << 31
        step(opt, [bits.int().view(torch.float32) * (torch.rand(SHAPE) > 0.3 * number)])
        before = snapshot(opt)
        opt.load_state_dict(opt.state_dict())
        assert_same(opt, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_of_any_size_stay_within_a_step_of_the_grid(dtype):
    values = 10 ** (torch.linspace(-30, 30, 16).view(-1, 1) + 2 * torch.rand(SHAPE)).to(dtype)
    values[0, :2], values[-1, 0] = torch.tensor([0, 1e-45]), torch.finfo(dtype).max
    opt = build(QUICKEST, dtype=dtype)
    opt.set_moments(params_of(opt)[0], moment2=values)
    second = moments(opt)["moment2"]
    assert second.isfinite().all() and torch.equal(second > 0, values > 0)
    # A step is a fourteenth of two decades, in bits whose slope varies twofold.
    assert (second / values)[1:-1].log10().abs().max() < 2 / 14


@pytest.mark.long
@pytest.mark.parametrize(("beta2", "limit"), [(0.999, 0.45), (0.95, 0.35)])
def test_real_gradients(beta2, limit):
    traces = load_file(DATA / "distilgpt2_runs.safetensors").values()
    trace = torch.cat([each.view(150, 16, 256) for each in traces], dim=1).float()
    grads = trace[torch.cat([torch.arange(150), *(torch.randperm(150) for _ in range(19))])]
    options = {"lr": 1.0, "betas": (0.9, beta2)}
    opt = build(QUICKEST, lp.Adam, [(48, 256)], **options)
    exact = last_updates(exact_twin(opt, torch.optim.Adam, **options, fused=True), grads.unbind())
    for pair in zip(last_updates(opt, grads).split(16, dim=1), exact.split(16, dim=1), strict=True):
        assert error(*pair) <= limit and gain(*pair) == pytest.approx(1, abs=0.03)
