"""What `Audit` follows, and how it shows the result."""

import copy
import gc
import json
import math
import weakref
from typing import ClassVar

import pytest
import torch

import lowprec_optim as lp

from ...engine.test_backward import Network, fit
from ...family import every_elementwise
from ...helpers import assert_same, error, params_of, randn, step, train
from ..inspect.test_report import ODD_NAME, Page


def stock(shapes, cls=torch.optim.AdamW, **options):
    named = [(f"p{i}", torch.zeros(shape, requires_grad=True)) for i, shape in enumerate(shapes)]
    return cls(named, **options)


def errors(audit):
    return {(row["param"], row["moment_dtype"]): row["error"] for row in audit.to_records()}


@every_elementwise
def test_ours_and_the_stock_class_get_the_same_audit_and_train_as_without(case, monkeypatch):
    monkeypatch.setenv("LOWPREC_BACKEND", "torch")
    start = randn([(33, 130), (9,)])

    def ours():
        params = [t.clone().requires_grad_() for t in start]
        return case.cls(params, moment_dtype="fp32", **case.options)

    found = []
    for build in (ours, lambda: case.build_stock(start, **case.options)):
        watched, plain, random_state = build(), build(), torch.get_rng_state()
        audit = lp.Audit(watched)
        train(watched, 6), train(plain, 6)
        torch.testing.assert_close(params_of(watched), params_of(plain), rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), random_state)
        found.append({key: e for key, e in errors(audit).items() if "bitsandbytes" not in key})
    assert found[0] == pytest.approx(found[1], rel=1e-3)
    assert found[0]["param_0", "fp16"] <= found[0]["param_0", "int8"] > 0
    assert found[0]["param_1", "int8"] == found[0]["param_1", "fp16"]


@pytest.mark.parametrize("moment_dtype", ["int4", "int8", "fp16"])
def test_it_starts_in_the_middle_from_our_state(moment_dtype):
    """Moments that it failed to read would be zero, and the first updates would be exact."""
    shapes = [(200, 200), (50, 3, 3, 7)]
    found = []
    for opt in (stock(shapes), stock(shapes, lp.AdamW, moment_dtype=moment_dtype)):
        params_of(opt)[1].data = torch.zeros(shapes[1]).to(memory_format=torch.channels_last)
        audit = lp.Audit(train(opt, 20))
        train(opt, 1, first=21)
        found.append([e for (_, name), e in errors(audit).items() if name == "bf16"])
    assert found[1] == pytest.approx(found[0], rel=0.2)


def test_it_sees_clipped_gradients_and_steps_in_backward():
    def run(prepare, **options):
        model = Network()
        opt = lp.AdamW(model.named_parameters(), moment_dtype="fp16", **options)
        audit, _ = lp.Audit(opt), prepare(opt)
        fit(model, opt, range(5))
        return errors(audit), opt

    def clip_first(opt):
        def clip(*_):
            torch.nn.utils.clip_grad_norm_(params_of(opt), 0.01)

        opt.register_step_pre_hook(clip)

    plain, opt = run(id)
    assert {name for name, _ in plain} == {
        "embedding.weight",
        "twice.weight",
        "once.weight",
        "rare",
    }
    in_backward, other = run(lambda opt: opt.step_in_backward())
    assert in_backward == pytest.approx(plain, rel=1e-6)
    assert_same(opt, other)
    clipped = run(id, max_grad_norm=0.01)[0]
    assert clipped == pytest.approx(run(clip_first)[0], rel=0.02)
    assert clipped != pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("how", ["closure", "keyword", "scaler"])
def test_a_stock_optimizer_with_a_closure_or_a_scaler(how):
    def run(how):
        opt, scaler = stock([(40, 128)], fused=True), torch.amp.GradScaler("cpu")
        audit, (param,) = lp.Audit(opt), params_of(opt)
        for number, size in enumerate([1, 1, math.inf, 1, 1]):
            opt.zero_grad()
            loss = (param * size * randn([param.shape], number)[0]).sum()
            if how == "scaler":
                scaler.scale(loss).backward()
                scaler.step(opt)
                scaler.update()
            elif size == 1 and how == "plain":
                loss.backward()
                opt.step()
            elif size == 1:
                opt.step(loss.backward) if how == "closure" else opt.step(closure=loss.backward)
        return audit.to_records()

    assert run(how) == run("plain") != []


class Momentum(lp.Elementwise):
    buffers: ClassVar = {"anchor": "weight", "m": "mean"}

    @staticmethod
    def coefficients(group, step):
        return {"lr": group["lr"]}

    @staticmethod
    def update(weight, grad, moments, k):
        m = 0.8 * moments["m"] + grad + (weight - moments["anchor"])
        return weight - k.lr * m, {"m": m, "anchor": moments["anchor"]}


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (lp.Adagrad, {"initial_accumulator_value": 100.0}),
        (lp.AdEMAMix, {}),
        (lp.AdamWScheduleFree, {"lr": 0.1}),
        (lp.Prodigy, {"d0": 0.01}),
        (Momentum, {"defaults": {"lr": 0.1}}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_exact_sample_follows_any_element_wise_algorithm(cls, options, start, monkeypatch):
    monkeypatch.setenv("LOWPREC_BACKEND", "torch")
    param = torch.randn(40, 128, requires_grad=True)
    opt, first = cls([param], moment_dtype="fp32", **options), param.detach().clone()
    audit = None if start else lp.Audit(opt)
    getattr(opt, "train", list)()
    train(opt, start)
    audit = audit or lp.Audit(opt)
    train(opt, 4, first=10)
    (track,) = audit._follower.tracks.values()
    assert error(track.weights - first, param.detach() - first) < 1e-4
    found = errors(audit)
    assert 0 < found["param_0", "fp16"] < found["param_0", "bf16"] < 0.02


def test_sparse_gradients_count_as_dense_ones(monkeypatch):
    monkeypatch.setenv("LOWPREC_BACKEND", "torch")
    found = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = torch.nn.Embedding(500, 48, sparse=sparse)
        opt = lp.Adagrad(table.parameters(), moment_dtype="fp32")
        audit = lp.Audit(opt)
        for _ in range(8):
            opt.zero_grad()
            table(torch.randint(60, (32,))).square().sum().backward()
            opt.step()
        found.append(errors(audit))
    assert found[1] == pytest.approx(found[0], rel=0.05) and found[0]


def test_it_says_when_the_error_has_had_time_to_build_up():
    opt = stock([(9,), (9,)], betas=(0.5, 0.9))
    audit = lp.Audit(opt)
    assert "too few steps" in str(audit) and audit.to_records() == []
    for method in (audit.param_groups, audit.plot):
        with pytest.raises(ValueError, match="no update"):
            method()
    train(opt, 9)
    assert "remember about 10 steps" in str(audit)
    step(opt, [torch.ones(9), None])
    assert [row["settled"] for row in audit.to_records()] == [True] * 4 + [False] * 4
    assert "Too few steps for 1 tensor" in str(audit)
    train(opt, 1)
    assert "few" not in str(audit)


def test_int4_is_chosen_only_once_settled_and_where_it_saves_memory():
    opt = stock([(40, 128), (9,)], betas=(0.5, 0.9))
    audit = lp.Audit(opt)
    train(opt, 5)
    with pytest.warns(UserWarning, match="Too few steps"):
        assert [group["moment_dtype"] for group in audit.param_groups(0.5)] == ["int8"]
    train(opt, 10)
    assert {group["moment_dtype"] for group in audit.param_groups(0.5)} == {"int4", "int8"}


def test_its_groups_carry_on_the_run():
    model = Network()
    named = list(model.named_parameters())
    opt = torch.optim.AdamW(
        [{"params": named[:3], "lr": 0.02}, {"params": named[3:]}], betas=(0.5, 0.6)
    )
    with lp.Audit(opt) as audit:
        fit(model, opt, range(6))
    switched = lp.AdamW(audit.param_groups(0.003))
    found = {
        name: (group["moment_dtype"], group["lr"], group["betas"])
        for group in switched.param_groups
        for name in group["param_names"]
    }
    assert found["unused"] == (None, 0.02, (0.5, 0.6))
    assert found["once.weight"] == ("fp16", 0.001, (0.5, 0.6))
    switched.state.update(opt.state)
    fit(model, switched, [6])
    assert int(switched.state[model.once.weight]["step"]) == 7


def test_loads_resets_new_groups_and_closing():
    def steps():
        return [row["steps"] for row in audit.to_records()[::4]]

    opt = train(stock([(5,), (6,)], lp.AdamW, moment_dtype="fp16"), 1)
    audit, saved = lp.Audit(opt), copy.deepcopy(opt.state_dict())
    train(opt, 2).load_state_dict(saved)
    assert steps() == []
    train(opt, 2).reset_state(params_of(opt)[0])
    opt.add_param_group({"params": [("late", torch.zeros((), requires_grad=True))]})
    opt.add_param_group({"params": [("empty", torch.zeros(0, 3, requires_grad=True))]})
    train(copy.deepcopy(train(opt, 1)), 1)
    assert steps() == [1, 3, 1]
    audit.close()
    train(opt, 1)
    assert steps() == [1, 3, 1]


def test_it_outlives_the_optimizer_and_keeps_none_of_its_state():
    opt = stock([(3000, 128)])
    audit = lp.Audit(opt)
    moment = weakref.ref(train(opt, 2).state[params_of(opt)[0]]["exp_avg"])
    del opt
    gc.collect()
    assert moment() is None
    assert len(audit.to_records()) == 4


def test_elements_that_are_nan_in_any_format_are_left_out():
    opt = stock([(40, 128)])
    audit, grad = lp.Audit(opt), torch.randn(40, 128)
    grad[0, 0] = math.nan
    step(opt, [grad])
    train(opt, 12)
    assert all(0 < e < (0.4 if "int4" in key else 0.1) for key, e in errors(audit).items())
    json.dumps(audit.to_records(), allow_nan=False)


def test_every_view_shows_names_as_text():
    opt = torch.optim.AdamW([(ODD_NAME, torch.zeros(40, 128, requires_grad=True))])
    audit, shown = lp.Audit(opt), ODD_NAME.replace("\x1b", r"\x1b")
    train(opt, 3)
    assert shown in str(audit) and 'moment_dtype="int8" keeps' in str(audit)
    page = Page(audit._repr_html_())
    assert shown in page.texts and "script" not in page.tags
    axes = audit.plot().axes[0]
    assert axes.get_yticklabels()[0].get_text() == shown
    assert [dots.get_offsets()[0, 0] for dots in axes.collections] == list(errors(audit).values())
    assert audit.to_pandas().to_dict("records") == audit.to_records()
    assert [row["bytes"] for row in audit.to_records()] == [40 * n for n in (140, 268, 512, 512)]


def test_what_it_cannot_follow_is_refused():
    for cls, kind, message in [
        (torch.optim.Rprop, TypeError, "cannot read.*Rprop"),
        (torch.optim.Adafactor, TypeError, "cannot read.*Adafactor"),
        (lp.SGD, ValueError, "no moments"),
    ]:
        with pytest.raises(kind, match=message):
            lp.Audit(stock([(3, 3)], cls))
    with pytest.raises(TypeError, match="Linear"):
        lp.Audit(torch.nn.Linear(1, 1))
    for bad in (-1, math.nan, "0.1"):
        with pytest.raises(ValueError, match="max_error"):
            lp.Audit(stock([(3,)])).param_groups(bad)
