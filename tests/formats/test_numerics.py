"""Accuracy over long runs, and at the edges of the formats, against fp64."""

import math

import pytest
import torch
from safetensors.torch import load_file

import lowprec_optim as lp

from ..family import every_elementwise, every_optimizer
from ..helpers import DATA, error, moments, params_of, randn, step, train, weights

HALVES = pytest.mark.parametrize("moment_dtype", ["fp16", "bf16"])
LIMITS = {"fp16": 0.007, "bf16": 0.022}


def update_errors(target, grads, moment_dtype, tail=100):
    """The relative error of Adam's update over the last steps, for each of some tensors."""
    zeros = [torch.zeros_like(g) for g in grads[0]]
    opt = target.build(lp.Adam, zeros, lr=1.0, moment_dtype=moment_dtype)
    m, v = ([z.double() for z in zeros] for _ in range(2))
    updates = [([], []) for _ in zeros]
    for t, now in enumerate(grads, 1):
        with torch.no_grad():
            for p in params_of(opt):
                p.zero_()
        step(opt, now)
        for i, (p, g) in enumerate(zip(params_of(opt), now, strict=True)):
            m[i], v[i] = 0.9 * m[i] + 0.1 * g.double(), 0.999 * v[i] + 0.001 * g.double() ** 2
            if t > len(grads) - tail:
                updates[i][0].append(-p.detach().cpu())
                updates[i][1].append(m[i] / (1 - 0.9**t) / ((v[i] / (1 - 0.999**t)).sqrt() + 1e-8))
    return [error(torch.stack(ours), torch.stack(exact)) for ours, exact in updates]


@HALVES
@pytest.mark.long
def test_real_gradients(target, moment_dtype):
    traces = load_file(DATA / "distilgpt2_gradients.safetensors").values()
    order = [*range(150), *(i for _ in range(19) for i in torch.randperm(150).tolist())]
    grads = [[trace[i] for trace in traces] for i in order]
    assert max(update_errors(target, grads, moment_dtype)) <= LIMITS[moment_dtype]


@HALVES
def test_gradients_as_wide_as_an_embedding_tables(target, moment_dtype):
    sizes = 10 ** torch.linspace(-8, -1, 1500)
    grads = [
        [sizes * torch.randn(1500) * torch.where(torch.rand(1500) < 0.02, 10, 1)]
        for _ in range(300)
    ]
    squares = torch.stack([g for (g,) in grads]).double().square().mean(0)
    assert (squares < squares.max() * 2.0**-37).float().mean() > 0.15
    assert update_errors(target, grads, moment_dtype)[0] <= LIMITS[moment_dtype]


@HALVES
@pytest.mark.long
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_second_moments_rise_and_decay_under_a_pinned_scale(target, moment_dtype, beta2):
    opt = target.build(
        lp.Adam, [torch.zeros(1001)], lr=0.0, betas=(0.9, beta2), moment_dtype=moment_dtype
    )
    start = torch.cat([torch.tensor([1e4]), 1 + torch.rand(1000)])
    opt.set_moments(params_of(opt)[0], moment2=start)
    grad = torch.cat([torch.tensor([100.0]), torch.full((500,), 2.0), torch.zeros(500)])
    start, scales = moments(opt)["moment2"].double(), set()
    for number in range(1000):
        step(opt, [grad])
        if number % 100 == 0:
            scales.add(opt.state_dict()["param_0_moment2_0.SCALE_VALUE"])
    expected = (grad.double() ** 2 - start) * (1 - beta2**1000)
    change = moments(opt)["moment2"] - start
    assert len(scales) == 1
    for half in (slice(1, 501), slice(501, None)):
        assert float(change[half].mean()) == pytest.approx(float(expected[half].mean()), rel=0.03)


@pytest.mark.long
@pytest.mark.parametrize("period", [3, 55, 233])
def test_periodic_gradients_do_no_worse_than_under_random_rounding(target, period):
    cycle = torch.randn(period, 1024)
    opt = target.build(lp.RMSprop, [cycle[0]], lr=0.0, alpha=0.999, moment_dtype="bf16")
    exact, noisy = torch.zeros(1024, dtype=torch.float64), torch.zeros(1024, dtype=torch.float64)
    for number in range(2000):
        grad = cycle[number % period]
        step(opt, [grad])
        exact, noisy = (0.999 * v + 0.001 * grad.double() ** 2 for v in (exact, noisy))
        ulp = 2.0 ** (noisy.log2().floor() - 7)
        noisy = (noisy / ulp + torch.rand(1024)).floor() * ulp
    assert error(moments(opt)["moment2"], exact) <= error(noisy, exact)


@HALVES
@pytest.mark.parametrize(
    "sizes", [(1e-9, 1e3), (1.0, 1e12), (0.0, 1e-15), (1e3, 1e-9), (1e6, 1e18)]
)
@pytest.mark.parametrize("part", [slice(None), slice(2050, 2051)], ids=["all", "one"])
def test_a_jump_neither_overflows_nor_clips(target, moment_dtype, sizes, part):
    opt = target.build(lp.Adam, [torch.zeros(3000)], moment_dtype=moment_dtype)
    exact = torch.optim.Adam([torch.zeros(3000, dtype=torch.float64, requires_grad=True)])
    for number in range(6):
        grad = torch.randn(3000) * sizes[0]
        if number >= 3:
            grad[part] = torch.randn(3000)[part] * sizes[1]
        step(opt, [grad])
        step(exact, [grad])
        for ours, theirs in zip(moments(opt).values(), ("exp_avg", "exp_avg_sq"), strict=True):
            expected = exact.state_dict()["state"][0][theirs]
            assert (ours - expected).abs().max() <= LIMITS[moment_dtype] * expected.abs().max()


@pytest.mark.parametrize("moment_dtype", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize("fall", [1e11, 1e12, 1e18])
def test_a_fall_does_not_magnify_what_was_rounded_up(target, moment_dtype, fall):
    """With betas of 0, the moments fall as far as the gradients do."""
    options = {"betas": (0.0, 0.0), "lr": 0.1}
    opt = target.build(lp.Adam, [torch.zeros(5000)], moment_dtype=moment_dtype, **options)
    exact = torch.optim.Adam([torch.zeros(5000, dtype=torch.float64).requires_grad_()], **options)
    for size in (1, fall, 1, 1):
        grad = torch.randn(5000) * size
        step(opt, [grad])
        step(exact, [grad])
        mean, square = moments(opt).values()
        # At worst, a peak just over fp16's least number is rounded up to the next, twice as large.
        assert mean.abs().max() <= 2 * grad.abs().max()
        assert square.sqrt().max() <= 2 * grad.abs().max()
    assert error(weights(opt), weights(exact)) < 1e-6
    assert error(mean, grad) < 0.05


def test_elements_in_other_blocks_keep_their_values_through_a_jump(target):
    opt = target.build(lp.SGD, [torch.zeros(5000)], momentum=0.5, moment_dtype="fp16")
    grad = 1 + torch.rand(5000)
    step(opt, [grad])
    spike = torch.zeros(5000)
    spike[4000] = 1e5
    step(opt, [spike])
    torch.testing.assert_close(moments(opt)["moment1"], 0.5 * grad + spike, rtol=2**-9, atol=0)


@HALVES
def test_the_largest_fp32_moments_stay_finite(target, moment_dtype):
    most = torch.finfo(torch.float32).max
    opt = target.build(lp.Adam, [torch.zeros(40)], betas=(0.0, 0.0), moment_dtype=moment_dtype)
    step(opt, [torch.full((40,), math.sqrt(most) * (1 - 1e-6))])
    assert moments(opt)["moment2"].tolist() == pytest.approx([most] * 40, rel=0.01)
    opt = target.build(lp.SGD, [torch.zeros(40)], momentum=0.5, moment_dtype=moment_dtype)
    step(opt, [torch.full((40,), -most)])
    assert moments(opt)["moment1"].tolist() == pytest.approx([-most] * 40, rel=0.01)


@every_elementwise
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bad_gradient_element_spoils_only_itself(case, target, dtype):
    runs = []
    for values in ([math.inf, -math.inf, math.nan], [0.0] * 3):
        opt = target.build(case.cls, randn([(1100,)]), dtype, **case.options, moment_dtype="fp16")
        train(opt, 2)
        (grad,) = randn([(1100,)], seed=9)
        grad[[0, 500, 1099]] = torch.tensor(values)
        step(opt, [grad])
        runs.append(train(opt, 2, first=4))
    good = torch.ones(1100, dtype=torch.bool)
    good[[0, 500, 1099]] = False
    assert torch.equal(weights(runs[0])[good], weights(runs[1])[good])
    assert not moments(runs[0])[case.moment][~good].isfinite().any()


@HALVES
def test_idle_elements_stay_finite_without_eps(target, moment_dtype):
    options = {"eps": 0.0, "betas": (0.5, 0.9), "lr": 0.01}
    opt = target.build(lp.Adam, [torch.zeros(64)], **options, moment_dtype=moment_dtype)
    stock = torch.optim.Adam([torch.zeros(64, requires_grad=True)], **options)
    for number in range(400):
        grad = torch.full((64,), 1e-6 if number == 0 else 0.0)
        grad[0] = 1e4
        step(opt, [grad])
        step(stock, [grad])
    assert weights(stock).isfinite().all()
    assert weights(opt).isfinite().all()
    # At 1e-10 of the live element they have a bit or two each, so only their mean can be right.
    assert float(weights(opt)[1:].mean()) == pytest.approx(
        float(weights(stock)[1:].mean()), rel=0.05
    )


@HALVES
def test_centered_rmsprop_survives_nearly_constant_gradients(target, moment_dtype):
    options = {"centered": True, "alpha": 0.9, "lr": 0.001}
    opt = target.build(lp.RMSprop, [torch.zeros(256)], **options, moment_dtype=moment_dtype)
    stock = torch.optim.RMSprop([torch.zeros(256, requires_grad=True)], **options)
    mean = 1 + torch.rand(256)
    for _ in range(200):
        grad = mean * (1 + 0.01 * torch.randn(256))
        step(opt, [grad])
        step(stock, [grad])
    assert weights(stock).isfinite().all()
    # The mean is 100 times the deviation, which is about bf16's own spacing.
    allowed = {"fp16": 0.01, "bf16": 0.1}[moment_dtype]
    torch.testing.assert_close(weights(opt), weights(stock), rtol=2 * allowed, atol=0)
    assert error(weights(opt), weights(stock)) < allowed


@every_optimizer
def test_zero_gradients_leave_finite_state(case, target):
    opt = case.build(target, moment_dtype="fp16")
    for _ in range(2):
        step(opt, [torch.zeros(shape) for shape in case.shapes])
    assert weights(opt).isfinite().all()
    assert all(value.isfinite().all() for value in moments(opt).values())


@every_optimizer
@HALVES
def test_scales_are_powers_that_follow_the_magnitude(case, target, moment_dtype):
    found = []
    for size in (1e-12, 1.0, 1e12):
        opt = case.build(target, moment_dtype=moment_dtype)
        opt.param_groups[0]["weight_decay"] = opt.param_groups[0]["weight_decay"] and 1e-20
        step(opt, [size * g for g in randn(case.shapes)])
        scales = {k: v for k, v in opt.state_dict().items() if k.endswith("SCALE_VALUE")}
        for key, scale in scales.items():
            root = moment_dtype == "fp16" and "moment2" in key
            assert math.log2(scale) % (2 if root else 1) == 0
            assert (1 if moment_dtype == "bf16" else 2.0**-126) <= scale <= 2.0**126
        found.append(sum(map(math.log2, scales.values())))
    assert found[0] > found[1] > found[2]


def test_the_default_dtype_touches_nothing(target):
    expected = train(target.build(lp.AdamW, randn([(50,)]), moment_dtype="fp16"), 3)
    torch.set_default_dtype(torch.bfloat16)
    try:
        opt = train(target.build(lp.AdamW, randn([(50,)]), moment_dtype="fp16"), 3)
        assert torch.equal(weights(opt), weights(expected))
        for count in (256, 2**24, 2**40):
            saved = opt.state_dict()
            saved["state"][0]["step"] = torch.tensor(count)
            opt.load_state_dict(saved)
            assert int(train(opt, 1).state_dict()["state"][0]["step"]) == count + 1
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("cls", [lp.AdamW, lp.Adam, lp.Lion, lp.SGD, lp.RMSprop])
def test_an_infinite_weight_stays_infinite(target, cls):
    opt = target.build(cls, [torch.tensor([0.0, 1.0, -math.inf])], moment_dtype="fp16")
    for _ in range(2):
        step(opt, [torch.tensor([-0.5, 0.5, 0.0])])
    assert weights(opt)[:2].isfinite().all() and weights(opt)[2] == -math.inf


@pytest.mark.parametrize("spike", [1e21, 1e30])
def test_a_gradient_whose_square_overflows_freezes_only_its_element(target, spike):
    opt = target.build(lp.Adam, [torch.zeros(2000)], moment_dtype="fp16")
    stock = torch.optim.Adam([torch.zeros(2000, requires_grad=True)])
    for number in range(30):
        grad = 0.01 * torch.randn(2000)
        grad[7] = spike if number == 5 else grad[7]
        step(opt, [grad])
        step(stock, [grad])
    assert error(weights(opt), weights(stock)) < LIMITS["fp16"]


def test_adafactor_finds_the_size_of_a_large_weight_on_the_cpu():
    """One fp32 sum over all of it is off by 1e-4."""
    p = randn([(4000, 2000)])[0].requires_grad_()
    expected = p.detach().double().square().mean().sqrt()
    opt = train(lp.Adafactor([p]), 1)
    assert opt.state[p]["RMS"].item() == pytest.approx(expected.item(), rel=1e-6)
