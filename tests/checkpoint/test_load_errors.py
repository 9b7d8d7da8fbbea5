"""A state dict that does not fit is refused by name, and changes nothing."""

import copy
import math

import pytest
import torch

import lowprec_optim as lp

from ..family import BY_NAME
from ..helpers import Target, assert_same, snapshot, train

KEY = "1.bias_moment1_0.SCALE_VALUE"


def build(**options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    return lp.AdamW(model.named_parameters(), **{"moment_dtype": "fp16", **options})


def put(key, value):
    return lambda saved: saved.update({key: value})


def in_state(key, change):
    return lambda saved: saved["state"][3].update({key: change(saved["state"][3].get(key))})


def without(*keys):
    return lambda saved: [saved["state"][3].pop(key) for key in keys]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (put("1.bais_moment1_0.SCALE_VALUE", 1.0), f"1.bais_moment1_0.*nearest is '{KEY}'"),
        (put("1.bias_moment1_0.scale_value", 1.0), "scale_value.*nearest"),
        (put(KEY, math.nan), f"{KEY}.*nan"),
        (put(KEY, math.inf), f"{KEY}.*fp32's range"),
        (put(KEY, 1e39), f"{KEY}.*fp32's range"),
        (put(KEY, 1e-50), f"{KEY}.*fp32's range"),
        (put(KEY, 1e-37), f"{KEY}.*infinite"),
        (put("1.bias_moment2_0.SCALE_VALUE", 1e-33), "moment2_0.*infinite"),
        (put(KEY, "0.75"), f"{KEY}.*one number"),
        (put(KEY, torch.ones(2)), f"{KEY}.*one number"),
        (in_state("moment1_scale", lambda _: torch.tensor(math.nan)), f"{KEY}.*nan"),
        (in_state("moment1_scale", torch.Tensor.half), "moment1_scale.*cast"),
        (without("moment1_scale"), f"{KEY}.*missing"),
        (without("moment2_root"), "1.bias_moment2_0.*missing"),
        (without("moment2_root", "moment2_scale"), "1.bias_moment2_0.*missing"),
        (without("moment2_root", "moment2_scale", "_stamp"), "1.bias_moment2_0.*missing"),
        (without("step"), "1.bias_step.*missing"),
        (in_state("step", lambda _: torch.tensor(-1)), "1.bias_step"),
        (in_state("moment1", lambda m: m[:1]), r"1.bias_moment1_0.*shape \[1\]"),
        (in_state("moment1", torch.Tensor.bfloat16), "1.bias_moment1_0.*cast"),
        (in_state("moment1", lambda m: m.to("meta")), "1.bias_moment1_0.*meta"),
        (in_state("moment1_scale", lambda m: m.to("meta")), "moment1_scale.*meta"),
        (in_state("step", lambda m: m.to("meta")), "1.bias_step.*meta"),
        (in_state("moment1", torch.Tensor.int), "1.bias_moment1_0.*int32"),
        (in_state("moment1", torch.Tensor.tolist), "1.bias_moment1_0.*tensor"),
        (in_state("moment2", lambda _: torch.ones(2)), "both"),
        (put("1.bias_moment1_0", 4096.0), f"nearest is '{KEY}'"),
        (put("1.bias_moment1", 4096.0), f"nearest is '{KEY}'"),
        (put("1.bias_moment1_0.SCALE", 4096.0), f"nearest is '{KEY}'"),
        (lambda saved: saved["param_groups"][0].update(betas=(0.9, 1.5)), "beta.*1.5"),
        (lambda saved: saved["param_groups"][0].update(eps=-1.0), "epsilon"),
        (lambda saved: saved["param_groups"][0].update(correct_bias=False), "correct_bias"),
        (lambda saved: saved["param_groups"][0].update(caution=True), "caution"),
        (
            lambda saved: saved["param_groups"][0].update(moment_dtype="fp32"),
            "0.weight_moment1_0.*cast",
        ),
        (lambda saved: saved["param_groups"][0].update(moment_dtype="fp8"), "fp8"),
        (lambda saved: saved["param_groups"][0]["param_names"].pop(), "param_names"),
        (lambda saved: saved["param_groups"].append({**saved["param_groups"][0]}), r"\[4, 4\]"),
        (lambda saved: saved["state"].update({9: saved["state"][0]}), r"\[9\]"),
        (lambda saved: saved.pop("state"), "no 'state'"),
    ],
)
def test_damage(damage, message):
    saved = copy.deepcopy(train(build(lr=0.5), 2).state_dict())
    damage(saved)
    opt = train(build(), 3)
    before = snapshot(opt)
    with pytest.raises(lp.CheckpointError, match=message):
        opt.load_state_dict(saved)
    assert_same(opt, before)


def test_fp32_state_that_was_narrowed_is_refused_though_no_option_was_set():
    saved = copy.deepcopy(train(build(moment_dtype=None), 2).state_dict())
    in_state("moment2", torch.Tensor.half)(saved)
    with pytest.raises(lp.CheckpointError, match=r"moment2_0' is fp16 but was saved as fp32"):
        build().load_state_dict(saved)


def test_state_that_was_widened_is_judged_by_its_scale():
    source, opt = train(build(), 2), build()
    saved = copy.deepcopy(source.state_dict())
    in_state("moment2_root", torch.Tensor.float)(saved)
    opt.load_state_dict(saved)
    torch.testing.assert_close(
        *(o.moments(o.param_groups[0]["params"][3]) for o in (opt, source)), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("Muon", {"adjust_lr_fn": "of_next_year"}),
        ("Muon", {"ns_steps": 1000}),
        ("SGD", {"nesterov": True, "dampening": 0.5}),
        ("RMSprop", {"alpha": -0.5}),
        ("Adagrad", {"lr_decay": -1.0}),
        ("Lion", {"betas": (0.9, 2.0)}),
        ("Adafactor", {"decay_rate": 0.8}),
        ("AdEMAMix", {"betas": (0.9, 0.999, 1.0)}),
        ("Prodigy", {"slice_p": 0}),
        ("AdamWScheduleFree", {"betas": (0.0, 0.9)}),
    ],
    ids=str,
)
def test_a_loaded_setting_is_checked_as_the_constructor_checks_it(name, setting):
    case, cpu = BY_NAME[name], Target("torch", "cpu")
    with pytest.raises(ValueError):
        case.build(cpu, **setting)
    opt = train(case.build(cpu), 1)
    saved, before = copy.deepcopy(opt.state_dict()), snapshot(opt)
    saved["param_groups"][0].update(setting)
    with pytest.raises(lp.CheckpointError, match="In group 0"):
        opt.load_state_dict(saved)
    assert_same(opt, before)


def test_a_group_that_ascends_on_purpose_resumes():
    source, opt = (lp.SGD([{"params": [torch.ones(2)], "lr": -0.1}]) for _ in "ab")
    source.param_groups[0]["lr"] = -0.05
    opt.load_state_dict(source.state_dict())
    assert opt.param_groups[0]["lr"] == -0.05
