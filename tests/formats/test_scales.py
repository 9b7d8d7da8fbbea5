"""Reading and overwriting scales and moments."""

import io

import pytest
import torch

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import assert_same, moments, params_of, snapshot, step, train


def test_paddles_own_test(monkeypatch, target):
    monkeypatch.setenv("xpu_adamw_moment_dtype", "fp16")
    target.params([])
    model = torch.nn.Linear(10, 10).to(target.device)
    betas = (torch.tensor([0.85]), torch.tensor([0.95]))
    opt = train(lp.AdamW(lp.paddle_names(model), betas=betas, backend=target.backend), 1)
    edits = {
        "linear_0.w_0_moment1_0.SCALE_VALUE": 0.75,
        "linear_0.b_0_moment1_0.SCALE_VALUE": 12.3125,
    }
    saved = opt.state_dict()
    assert all(type(saved[key]) is float for key in edits)
    stored = [opt.state[p]["moment1"].cpu().clone() for p in model.parameters()]
    opt.set_state_dict({**saved, **edits})
    assert {key: opt.state_dict()[key] for key in edits} == edits
    assert all(
        torch.equal(opt.state[p]["moment1"].cpu(), s)
        for p, s in zip(model.parameters(), stored, strict=True)
    )
    step(opt, [torch.ones(10, 10), torch.ones(10)])
    for index, scale in enumerate(edits.values()):
        expected = 0.85 * stored[index].float() / scale + 0.15
        torch.testing.assert_close(moments(opt, index)["moment1"], expected, rtol=2**-10, atol=1e-4)


@every_optimizer
@pytest.mark.parametrize("moment_dtype", ["fp16", "bf16"])
def test_doubling_a_scale_halves_the_moment(case, target, moment_dtype):
    opt = train(case.build(target, moment_dtype=moment_dtype), 3)
    before, saved = moments(opt, 1), opt.state_dict()
    copies = {name: before.pop(name) for name in ("z", "p0") if name in before}
    twin = train(case.build(target, moment_dtype="fp32"), 3)
    for name in before:
        saved[f"param_1_{name}_0.SCALE_VALUE"] *= 2
    opt.load_state_dict(saved)
    halved = {name: value / 2 for name, value in before.items()}
    torch.testing.assert_close(moments(opt, 1), halved | copies)
    twin.set_moments(params_of(twin)[1], **halved)
    ours, theirs = (moments(train(each, 1, first=4), 1) for each in (opt, twin))
    for value, expected in zip(ours.values(), theirs.values(), strict=True):
        assert (value - expected).abs().max() < 0.02 * expected.abs().max()


@pytest.mark.parametrize("scale", [-1.0, 0.0, 1.0, 0.1, 1e30, 1e-20])
def test_any_edited_scale_decodes_the_next_step(target, scale):
    opt = train(target.build(lp.SGD, [torch.zeros(2000)], momentum=0.5, moment_dtype="fp16"), 2)
    saved = opt.state_dict()
    stored = saved["state"][0]["moment1"].cpu().double()
    saved["param_0_moment1_0.SCALE_VALUE"] = scale
    opt.load_state_dict(saved)
    assert opt.state_dict()["param_0_moment1_0.SCALE_VALUE"] == float(torch.tensor(scale))
    step(opt, [torch.zeros(2000)])
    expected = (0.5 * stored / (scale if scale > 0 else 1)).float()
    torch.testing.assert_close(moments(opt)["moment1"], expected, rtol=2**-10, atol=0)


def test_a_dict_taken_before_a_step_loads_as_after_it(target):
    opt = train(target.build(lp.AdamW, [torch.zeros(9)], moment_dtype="fp16"), 1)
    saved, stream = opt.state_dict(), io.BytesIO()
    step(opt, [torch.full((9,), 1e6)])
    assert saved["scale_snapshot"] != opt.state_dict()["scale_snapshot"]
    torch.save(saved, stream)
    stream.seek(0)
    other = target.build(lp.AdamW, params_of(opt))
    other.load_state_dict(torch.load(stream, weights_only=target.device != "xla"))
    assert_same(other, opt)


def test_a_flat_key_wins_without_a_snapshot():
    opt = train(lp.AdamW([torch.zeros(9, requires_grad=True)], moment_dtype="fp16"), 1)
    saved = {key: opt.state_dict()[key] for key in ("state", "param_groups")}
    opt.load_state_dict({**saved, "param_0_moment2_0.SCALE_VALUE": torch.tensor([3.0])})
    assert opt.state_dict()["param_0_moment2_0.SCALE_VALUE"] == 3.0


def test_state_is_converted_after_edits():
    source = train(lp.AdamW([torch.zeros(9, requires_grad=True)], moment_dtype="fp16"), 1)
    saved = source.state_dict()
    saved["param_0_moment1_0.SCALE_VALUE"] *= 4
    opt = lp.AdamW(params_of(source), moment_dtype="fp32")
    opt.load_state_dict(saved)
    assert torch.equal(opt.state_dict()["state"][0]["moment1"], moments(source)["moment1"] / 4)
    assert not [key for key in opt.state_dict() if "SCALE_VALUE" in key]


def test_the_scale_of_any_tensor():
    tensor = torch.ones(3)
    assert lp.get_scale_value(tensor) == -1.0
    lp.set_scale_value(tensor, 0.25)
    assert (lp.get_scale_value(tensor), lp.get_scale_value(torch.ones(3))) == (0.25, -1.0)
    with pytest.raises(ValueError, match="nan"):
        lp.set_scale_value(tensor, float("nan"))


@pytest.mark.parametrize("moment_dtype", ["fp16", "fp32"])
def test_the_scale_of_a_live_buffer(target, moment_dtype):
    opt = train(target.build(lp.SGD, [torch.zeros(9)], momentum=0.5, moment_dtype=moment_dtype), 1)
    state, before = opt.state[params_of(opt)[0]], moments(opt)["moment1"]
    assert lp.get_scale_value(state["moment1"]) == float(state["moment1_scale"])
    lp.set_scale_value(state["moment1"], 2 * lp.get_scale_value(state["moment1"]))
    step(opt, [torch.zeros(9)])
    assert torch.equal(moments(opt)["moment1"], before / 4)


def test_set_moments_and_reset_state(target):
    opt = target.build(lp.AdamW, [torch.zeros(4)], moment_dtype="fp16")
    (p,) = params_of(opt)
    assert not moments(opt)["moment2"].any() and not opt.state
    first = moments(train(opt, 2))["moment1"]
    values = torch.tensor([1e-14, 1e-6, 0.0, 3.0])
    opt.set_moments(p, moment2=values)
    torch.testing.assert_close(
        moments(opt), {"moment1": first, "moment2": values}, rtol=2**-10, atol=0
    )
    assert opt.state[p]["step"] == 2
    before = snapshot(opt)
    for bad, message in [
        ({"moment3": values}, "'moment3'.*moment1"),
        ({"moment2": -values}, "negative"),
        ({"moment2": torch.ones(5)}, r"shape \[5\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            opt.set_moments(p, moment1=values, **bad)
    with pytest.raises(ValueError, match="not one of"):
        opt.reset_state(torch.zeros(4))
    assert_same(opt, before)
    opt.reset_state(p)
    new = target.build(lp.AdamW, [p], moment_dtype="fp16")
    assert_same(train(opt, 2), train(new, 2))
