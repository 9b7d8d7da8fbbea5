"""8-bit moments in a step: every optimizer and layout, and what they promise at the edges."""

import copy
import math

import pytest
import torch

import lowprec_optim as lp

from ..family import every_elementwise, every_optimizer, every_variant
from ..helpers import (
    assert_same,
    error,
    flat,
    moments,
    params_of,
    randn,
    snapshot,
    step,
    train,
    weights,
)

SHAPE = (16, 300)
"""Each row is two whole blocks and a short one."""
WEIGHT_COPIES = ("z", "p0")


def build(target, cls=lp.AdamW, shapes=(SHAPE,), dtype=None, **options):
    return target.build(cls, randn(shapes), dtype, **{"moment_dtype": "int8", **options})


def dtypes(opt):
    return [row["dtype"] for row in lp.inspect(opt).to_records()]


def movement_error(opt, reference, steps):
    start = weights(opt)
    return error(weights(train(opt, steps)) - start, weights(train(reference, steps)) - start)


def exact_twin(opt, cls=torch.optim.AdamW, **options):
    return cls(
        [p.detach().cpu().double().clone().requires_grad_() for p in params_of(opt)], **options
    )


@every_variant
def test_every_optimizer_moves_as_with_fp32_moments(case, options):
    shapes = [SHAPE] if case.name == "Muon" else [SHAPE, (4200,)]
    opt, wide = (
        case.cls([t.requires_grad_() for t in randn(shapes)], **options, **more, backend="torch")
        for more in ({"moment_dtype": "int8"}, {"moment_dtype": "fp32"})
    )
    # Lion takes a sign, so a rounding error either changes nothing or reverses an update.
    assert movement_error(opt, wide, 10) < (0.1 if case.name == "Lion" else 0.03)
    assert not dtypes(opt) or "int8" in dtypes(opt)


@every_optimizer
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


@pytest.mark.parametrize(
    "shape",
    [(128, 32), (125, 33), (33, 127), (32, 129), (3, 2049), (1, 4097), (4099,), (9, 5, 7, 15)],
    ids=str,
)
def test_rows_of_any_length(target, shape):
    """Each row has another size, so a block that crossed one would lose the smaller."""
    opt = build(target, shapes=[shape])
    exact = exact_twin(opt)
    rows = shape[0] if len(shape) > 1 else 1
    sizes = (1e6 ** (torch.arange(rows) % 2)).view(-1, *[1] * (len(shape) - 1))
    for number in range(3):
        for each in (opt, exact):
            step(each, [sizes * randn([shape], number)[0]])
    state = exact.state[params_of(exact)[0]]
    assert dtypes(opt) == ["int8", "int8"]
    assert error(moments(opt)["moment1"] / sizes, state["exp_avg"] / sizes) < 0.015
    assert error(moments(opt)["moment2"] / sizes**2, state["exp_avg_sq"] / sizes**2) < 0.04


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "sliced": lambda t: torch.stack([t, t], dim=-1)[..., 1],
    "misaligned": lambda t: torch.cat([t.new_ones(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("of", ["weight", "gradient"])
def test_any_layout_steps_as_the_contiguous_one(target, layout, of):
    if target.device == "xla":
        pytest.skip("XLA tensors have no strides.")
    plain = build(target, shapes=[(9, 5, 7, 15)])
    weight, grad = (
        LAYOUTS[layout] if of == each else torch.clone for each in ("weight", "gradient")
    )
    param = weight(params_of(plain)[0].detach()).requires_grad_()
    opt = lp.AdamW([param], moment_dtype="int8", backend=target.backend)
    for number in range(1, 4):
        param.grad = grad(randn([param.shape], number)[0].to(param.device))
        opt.step()
    train(plain, 3)
    torch.testing.assert_close(weights(opt), weights(plain), rtol=0, atol=2e-4)
    for key, moment in moments(opt).items():
        assert error(moment, moments(plain)[key]) < 2e-3


@pytest.mark.parametrize("shape", [(700, 401), (2, 2**18 + 77), (2**18 + 77,)], ids=str)
@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_tensor_of_many_pieces_or_chunks(shape, backend):
    opt = lp.AdamW([torch.zeros(shape, requires_grad=True)], moment_dtype="int8", backend=backend)
    exact = exact_twin(opt)
    assert (weights(train(opt, 2)) - weights(train(exact, 2))).abs().max() < 0.1 * 1e-3


@pytest.mark.parametrize(
    ("dtype", "bits", "limit"),
    [(torch.bfloat16, 0, 0.3), (torch.bfloat16, 8, 0.01), (torch.float64, 0, 0.01)],
)
def test_other_weights(target, dtype, bits, limit):
    if dtype == torch.float64 and target.device == "xla":
        pytest.skip("No fp64 on a TPU.")
    opt = build(target, dtype=dtype, lr=0.01, extra_weight_bits=bits)
    model, start = torch.nn.ParameterList(), weights(opt)
    model._parameters["0"] = params_of(opt)[0]
    expected = weights(train(exact_twin(opt, lr=0.01), 4)) - start
    assert error(flat(lp.master_weights(train(opt, 4), model).values()) - start, expected) < limit


def test_what_keeps_fp16_and_why():
    shapes = [(63, 64), (512, 31), (), (0, 4096), SHAPE]
    params = [t.requires_grad_() for t in randn(shapes)]
    report = lp.inspect(train(lp.Adam(params, amsgrad=True, moment_dtype="8bit"), 1))
    small, short = "under 4,096 elements", "rows under 32 elements"
    reasons = [row.get("why_not_int8") for row in report.to_records()]
    assert reasons[:-1] == [*[small] * 3, *[short] * 3, *[small] * 6, None, None]
    assert [row["dtype"] for row in report.to_records()] == ["fp16"] * 12 + ["int8", "int8", "fp16"]
    assert all(why in " ".join(str(report).split()) for why in (small, short, reasons[-1]))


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
        assert error(value, moments(wide)[key]) < 0.02


@pytest.mark.parametrize("moment_dtype", ["int8", "fp16"])
@pytest.mark.parametrize("moment", ["moment1", "moment2"])
def test_state_stays_loadable_after_an_extreme_scale(target, moment_dtype, moment):
    opt, grad = build(target, moment_dtype=moment_dtype), 1e-6 * randn([SHAPE])[0]
    grad[:, ::2] *= 1e-6
    step(opt, [grad])
    opt.load_state_dict({**opt.state_dict(), f"param_0_{moment}_0.SCALE_VALUE": 3e38})
    opt.param_groups[0]["moment_dtype"] = "int8"
    for _ in range(2):
        opt.load_state_dict(opt.state_dict())
        step(opt, [torch.zeros(SHAPE)])
    assert all(value.isfinite().all() for value in moments(opt).values())


@every_elementwise
def test_zero_stays_zero(case, target):
    options = {**case.options, "weight_decay": 0.0}
    opt, idle = build(target, case.cls, **options), torch.rand(SHAPE) < 0.3
    idle[3], idle[5, :128] = True, True
    start = weights(opt)
    for number in range(3):
        step(opt, [randn([SHAPE], number)[0].masked_fill(idle, 0)])
    assert torch.equal(weights(opt)[idle.flatten()], start[idle.flatten()])
    averages = [moment for key, moment in moments(opt).items() if key not in WEIGHT_COPIES]
    assert not any(moment[idle].any() for moment in averages)
    assert "moment2" not in moments(opt) or moments(opt)["moment2"][~idle].all()


@every_elementwise
def test_a_bad_gradient_element_spoils_only_itself(case, target):
    bad = torch.zeros(SHAPE, dtype=torch.bool)
    bad[0, 0] = bad[1, 200] = bad[15, 299] = True
    opt, clean = (train(build(target, case.cls, **case.options), 1) for _ in "ab")
    (grad,) = randn([SHAPE], 9)
    step(clean, [grad])
    step(opt, [grad.masked_scatter(bad, torch.tensor([math.inf, -math.inf, math.nan]))])
    opt.load_state_dict(opt.state_dict())
    for each in (opt, clean):
        train(each, 1, first=3)
    good = ~bad.flatten()
    assert (weights(opt) - weights(clean))[good].abs().quantile(0.999) < 1e-3
    assert weights(opt)[good].isfinite().all()
    for key, moment in moments(opt).items():
        assert error(moment[~bad], moments(clean)[key][~bad]) < 0.01
    assert not next(iter(moments(opt).values()))[bad].isfinite().any()


@pytest.mark.parametrize("cls", [lp.AdamW, lp.Lion])
@pytest.mark.parametrize("spike", [1e9, 1e21, 3e38])
def test_a_spike_harms_at_most_its_block(target, cls, spike):
    opt, clean = (train(build(target, cls), 1) for _ in "ab")
    (grad,) = randn([SHAPE], 9)
    step(clean, [grad])
    grad[4, 130] = spike
    step(opt, [grad])
    outside = torch.ones(SHAPE, dtype=torch.bool)
    outside[4, 128:256] = False
    ours, theirs = (weights(train(each, 2, first=3)).view(SHAPE) for each in (opt, clean))
    assert torch.equal(ours[outside], theirs[outside]) and ours.isfinite().all()
    if cls is lp.AdamW:  # Inside, each neighbour stays within half a learning rate a step.
        assert ((ours - theirs).abs() > 1e-3).sum() <= 1


@pytest.mark.parametrize("size", [1e-18, 1e18])
def test_gradients_of_any_size(target, size):
    opt = build(target, eps=0.0, betas=(0.9, 0.9))
    exact, start = exact_twin(opt, eps=0.0, betas=(0.9, 0.9)), weights(opt)
    for number in range(3):
        (grad,) = randn([SHAPE], number)
        for each in (opt, exact):
            step(each, [size * (grad + grad.sign())])
    assert error(weights(opt) - start, weights(exact) - start) < 0.01


@pytest.mark.parametrize("other", ["fp32", "fp16", "bf16"])
def test_the_format_may_change_between_steps(target, other):
    opt = build(target)
    exact, start = exact_twin(opt), weights(opt)
    for number, moment_dtype in enumerate(["int8", other, torch.int8], 1):
        opt.param_groups[0]["moment_dtype"] = moment_dtype
        assert dtypes(train(opt, 1, number)) == [other if number == 2 else "int8"] * 2
        assert any("block" in key for key in snapshot(opt)["state"][0]) == (number != 2)
    assert error(weights(opt) - start, weights(train(exact, 3)) - start) < 0.01


def test_setting_one_moment_keeps_the_other():
    opt = train(lp.AdamW([torch.zeros(SHAPE, requires_grad=True)], moment_dtype="int8"), 5)
    before, (param,) = moments(opt), params_of(opt)
    opt.set_moments(param, moment1=-before["moment1"])
    assert torch.equal(moments(opt)["moment2"], before["moment2"])
    for second in (100 * before["moment2"], torch.zeros(SHAPE)):
        opt.set_moments(param, moment2=second)
        assert error(moments(opt)["moment1"], -before["moment1"]) < 0.01


def test_each_parameter_counts_its_own_steps(target):
    opt = build(target, shapes=[SHAPE, (5,), SHAPE])
    exact, start = exact_twin(opt), weights(opt)
    for number in range(4):
        grads = randn([SHAPE, (5,), SHAPE], number)
        for each in (opt, exact):
            step(each, [grads[0] if number % 2 else None, *grads[1:]])
    assert error(weights(opt) - start, weights(exact) - start) < 0.01


def test_the_default_dtype_touches_nothing(target):
    expected = train(build(target), 2)
    torch.set_default_dtype(torch.bfloat16)
    try:
        opt = train(build(target), 1)
        opt.load_state_dict(opt.state_dict())
        assert_same(train(opt, 1, first=2), expected)
        opt.set_moments(params_of(opt)[0], **moments(expected))
    finally:
        torch.set_default_dtype(torch.float32)
    assert error(moments(opt)["moment2"], moments(expected)["moment2"]) < 1e-3


@every_elementwise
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_of_any_size_stay_within_a_step_of_the_grid(dtype):
    decades = torch.linspace(-30, 30, 16).view(-1, 1) + 8 * torch.rand(SHAPE)
    values = 10 ** decades.to(dtype)
    values[0, :2], values[-1, 0] = torch.tensor([0, 1e-45]), torch.finfo(dtype).max
    opt = lp.RMSprop([torch.zeros(SHAPE, requires_grad=True)], momentum=0.9, moment_dtype="int8")
    opt.set_moments(params_of(opt)[0], moment2=values, moment1=-values)
    first, second = moments(opt)["moment1"], moments(opt)["moment2"]
    assert first.isfinite().all() and second.isfinite().all()
    assert torch.equal(second > 0, values > 0)
    # Half a step is 13 / 252 / 2 octaves of the root, in bits whose slope varies twofold.
    assert (second / values - 1)[1:-1].abs().max() < 0.06
    assert ((first + values).abs() / values.amax(1, keepdim=True))[1:-1].max() < 1 / 127


def test_clipping_and_stepping_in_backward_store_what_a_plain_step_does():
    def run(prepare, **options):
        param = torch.zeros(SHAPE, requires_grad=True)
        opt = lp.AdamW([param], moment_dtype="int8", backend="torch", **options)
        before_step = prepare(opt)
        for number in range(3):
            opt.zero_grad()
            (param * randn([SHAPE], number)[0]).sum().backward()
            before_step(param)
            opt.step()
        return moments(opt)

    clipped = run(lambda _: lambda param: torch.nn.utils.clip_grad_norm_(param, 1.0))
    inside = run(lambda _: id, max_grad_norm=1.0)
    in_backward = run(lambda opt: opt.step_in_backward(max_tensor_norm=1.0) and id)
    assert all(
        error(each[key], clipped[key]) < 2e-3 for each in (inside, in_backward) for key in each
    )
