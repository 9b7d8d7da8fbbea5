"""`Audit` of Muon and Adafactor, which follows a few whole tensors."""

import math
import re

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.report.audit import whole

from ...engine.test_backward import Network, fit
from ...family import BY_NAME
from ...helpers import assert_same, error, params_of, randn, step, train
from ..inspect.test_report import ODD_NAME, Page
from .test_accuracy import FORMATS
from .test_audit import errors, stock

ADAFACTOR = {"beta1": 0.9, "lr": 1e-3, "relative_step": False}
CASES = pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("Muon", [(32, 128), (130, 33)], {"momentum": 0.8, "weight_decay": 0.0}),
        ("Adafactor", [(32, 128), (4100,)], ADAFACTOR),
    ],
    ids=["Muon", "Adafactor"],
)


@pytest.fixture(autouse=True)
def nothing_to_compile(monkeypatch):
    monkeypatch.setenv("LOWPREC_BACKEND", "torch")


@CASES
@pytest.mark.parametrize("start", [0, 10])
def test_it_is_near_the_true_error(name, shapes, options, start):
    """Before each step the twins get weights of zero, so that after it they are the update."""
    options = options | ({"scale_parameter": False} if name == "Adafactor" else {})
    twins = [stock(shapes, getattr(lp, name), moment_dtype=f, **options) for f in FORMATS]
    opt, squares = stock(shapes, getattr(lp, name), moment_dtype="fp32", **options), 0
    for number in range(24):
        if number == start:
            audit = lp.Audit(opt)
        for each in (opt, *twins):
            for param in params_of(each):
                param.detach().zero_()
            step(each, randn(shapes, number))
        if number >= 18:
            exact, *others = (params_of(each) for each in (opt, *twins))
            gaps = [exact, *([a - b for a, b in zip(o, exact, strict=True)] for o in others)]
            squares += torch.tensor([[gap.detach().square().sum() for gap in row] for row in gaps])
    true = (squares[1:] / squares[0]).sqrt().T.flatten().tolist()
    assert list(errors(audit).values()) == pytest.approx(true, rel=0.2)
    assert all(true)


@pytest.mark.parametrize("options", [{}, ADAFACTOR])
def test_adafactors_factors_are_counted_at_their_own_size(options):
    shapes = [(3, 32, 128), (4100,)]
    opt = stock(shapes, lp.Adafactor, **options)
    audit = lp.Audit(opt)
    train(opt, 2)
    for name in FORMATS:
        twin = train(stock(shapes, lp.Adafactor, moment_dtype=name, **options), 1)
        found = sum(row["bytes"] for row in audit.to_records() if row["moment_dtype"] == name)
        assert found == sum(row["bytes"] for row in lp.inspect(twin).to_records()), name


@CASES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_exact_moments_follow_ours_and_the_stock_class_which_train_as_without(
    name, shapes, options, dtype
):
    case, start = BY_NAME[name], [t.to(dtype) for t in randn(shapes)]
    pytest.importorskip(case.stock)

    def ours():
        return case.cls([t.clone().requires_grad_() for t in start], moment_dtype="fp16", **options)

    for build in (ours, lambda: case.build_stock(start, **options)):
        watched, plain = train(build(), 2), train(build(), 2)
        audit, random_state = lp.Audit(watched), torch.get_rng_state()
        train(watched, 3, first=3), train(plain, 3, first=3)
        torch.testing.assert_close(params_of(watched), params_of(plain), rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), random_state)
        for param in params_of(watched):
            track = audit._follower.tracks[id(param)]
            for buffer in track.buffers:
                live = watched.state[param][buffer.stock_key]
                assert error(track.states[track.exact][buffer.key], live) < 0.01


def test_a_tiny_update_of_a_large_weight_has_the_same_relative_error():
    found = []
    for lr in (1e-2, 1e-6):
        opt = lp.Adafactor([torch.ones(32, 128, requires_grad=True)], **ADAFACTOR | {"lr": lr})
        audit = lp.Audit(opt)
        train(opt, 4)
        found.append(errors(audit)["param_0", "fp16"])
    assert found[1] == pytest.approx(found[0], rel=0.2) and 0 < found[0] < 1e-3


def test_it_sees_clipped_and_packed_gradients_and_steps_in_backward():
    def run(prepare=id, audited=True, **options):
        model = Network()
        opt = lp.Adafactor(model.named_parameters(), moment_dtype="fp16", **ADAFACTOR, **options)
        audit, _ = lp.Audit(opt) if audited else None, prepare(opt)
        fit(model, opt, range(4))
        return audit and errors(audit), opt

    def clip_first(opt):
        def clip(*_):
            torch.nn.utils.clip_grad_norm_(params_of(opt), 0.01)

        opt.register_step_pre_hook(clip)

    plain = run()[0]
    assert run(lambda opt: opt.step_in_backward())[0] == pytest.approx(plain, rel=1e-6) and plain
    assert run(max_grad_norm=0.01)[0] == pytest.approx(run(clip_first)[0], rel=0.05)
    packed, opt = run(grad_dtype="int8")
    assert packed == pytest.approx(plain, rel=0.5)
    assert_same(opt, run(audited=False, grad_dtype="int8")[1])


def test_the_sample_is_bounded_and_named(monkeypatch):
    monkeypatch.setattr(whole, "BUDGET", 1000)
    opt = stock([(40, 40)] + [(10, 30)] * 9 + [(5, 5)] * 2, torch.optim.Muon)
    audit = lp.Audit(opt)
    train(opt, 2)
    opt.add_param_group({"params": [(f"q{i}", torch.zeros(20, 20).requires_grad_()) for i in "ab"]})
    train(opt, 2)
    shapes = {n: p.shape for g in opt.param_groups for n, p in zip(g["param_names"], g["params"])}  # noqa: B905
    sampled, text = [name for name, _ in errors(audit)][::4], " ".join(str(audit).split())
    assert {shapes[name] for name in sampled} == {(10, 30), (20, 20), (5, 5)}
    assert sum(shapes[name].numel() for name in sampled) <= 1000
    assert re.search(r"audit sampled (.*?)\. ", text)[1] == ", ".join(sampled)
    assert f"Not audited: {14 - len(sampled)} tensors of Muon outside the sample" in text
    assert "every audited tensor" in text
    with pytest.raises(ValueError, match="more than 1,000 elements"):
        lp.Audit(stock([(40, 40)], lp.Muon))


def test_muon_with_adamw_is_audited_in_both_and_can_switch():
    matrix, vector = torch.ones(32, 128, requires_grad=True), torch.ones(8, requires_grad=True)
    groups = [{"params": [(ODD_NAME, matrix)], "use_muon": True}]
    groups += [{"params": [("bias", vector)], "use_muon": False}]
    opt = lp.MuonAdamW(groups, momentum=0.75, moment_dtype="bf16")
    audit = lp.Audit(opt)
    step(opt, [torch.ones(32, 128), None])
    train(opt, 3)
    assert [row["settled"] for row in audit.to_records()] == [True] * 4 + [False] * 4
    assert "\x1b" not in str(audit) and "script" not in Page(audit._repr_html_()).tags
    with pytest.warns(UserWarning, match="few"):
        switched = train(lp.MuonAdamW(audit.param_groups()), 1)
    assert [group["moment_dtype"] for group in switched.param_groups] == ["int8", "int8"]


def test_factors_alone_have_no_error_and_a_nan_blames_no_format():
    opt = stock([(32, 128), (9,)], lp.Adafactor)
    audit = lp.Audit(opt)
    before = errors(train(opt, 3) and audit)
    assert [e > 0 for e in before.values()] == [False] * 4 + [True] * 4
    step(opt, [torch.full((32, 128), math.nan), torch.full((9,), math.nan)])
    assert errors(audit) == before
