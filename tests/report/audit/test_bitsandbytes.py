"""`Audit` of the real bitsandbytes."""

import copy

import pytest
import torch

import lowprec_optim as lp

from ...helpers import error, params_of, randn, step, train, weights
from ..inspect.test_report import Page
from .test_audit import errors, stock

bnb = pytest.importorskip("bitsandbytes")
SHAPES = [(70, 130), (9,)]
OPTIONS = {"SGD": {"momentum": 0.9}, "Lion": {"betas": (0.9, 0.95)}}


@pytest.fixture(autouse=True)
def nothing_to_compile_and_no_overrides(monkeypatch):
    monkeypatch.setenv("LOWPREC_BACKEND", "torch")
    yield
    bnb.optim.GlobalOptimManager.get_instance().initialize()


def theirs(name="AdamW8bit", shapes=SHAPES, **options):
    return stock(shapes, getattr(bnb.optim, name), lr=0.01, **options)


@pytest.mark.parametrize("name", ["AdamW", "Lion", "AdEMAMix", "SGD", "RMSprop", "Adagrad"])
def test_the_present_error_is_the_true_one_and_training_stays(name):
    """Its 32-bit class gives the exact updates. Weights of zero become the update."""
    options = OPTIONS.get(name, {}) | {"weight_decay": 0}
    opt, plain = (theirs(f"{name}8bit", **options) for _ in "ab")
    exact, audit, squares = theirs(name, **options), lp.Audit(opt), 0
    for number in range(24):
        for each in (opt, plain, exact):
            params_of(each)[0].detach().zero_()
            step(each, randn(SHAPES, number))
        update, true = (params_of(each)[0].detach() for each in (opt, exact))
        squares += (number >= 18) * torch.stack([update - true, true]).square().sum((1, 2))
    found = errors(audit)
    assert found["p0", "bitsandbytes"] == pytest.approx((squares[0] / squares[1]) ** 0.5, rel=0.25)
    assert found["p1", "bitsandbytes"] < 1e-5 < found["p0", "bitsandbytes"]
    assert torch.equal(weights(opt), weights(plain))


@pytest.mark.parametrize("name", ["Adam", "Lion", "AdEMAMix", "SGD", "RMSprop", "Adagrad"])
def test_in_the_middle_of_a_32_bit_run_it_finds_no_error_and_its_groups_fit_ours(name):
    opt = theirs(name, weight_decay=0.5, **OPTIONS.get(name, {}))
    audit = lp.Audit(opt)
    late = lp.Audit(train(opt, 3))
    train(opt, 3, first=4)
    assert errors(late)["p0", "bitsandbytes"] < 1e-5
    with pytest.warns(UserWarning, match="Too few"):
        groups, expected = copy.deepcopy(audit.param_groups(0)), weights(opt)
    ours = getattr(lp, name)([group | {"moment_dtype": "fp32"} for group in groups])
    for param in params_of(ours):
        param.detach().zero_()
    assert error(weights(train(ours, 6)), expected) < 1e-4


def test_it_starts_from_8_bit_state_in_any_order_and_again_after_a_load():
    opt = theirs(shapes=[(64, 8, 3, 3)])
    params_of(opt)[0].data = params_of(opt)[0].data.to(memory_format=torch.channels_last)
    saved = copy.deepcopy(train(opt, 5).state_dict())
    audit = lp.Audit(opt)
    train(opt, 1, first=6)
    assert errors(audit)["p0", "bitsandbytes"] < 1e-6 < errors(audit)["p0", "int8"]
    train(opt, 3, first=7)
    assert 1e-3 < errors(audit)["p0", "bitsandbytes"] < 0.1
    opt.load_state_dict(saved)
    train(opt, 1, first=6)
    assert errors(audit)["p0", "bitsandbytes"] < 1e-6 and audit.to_records()[0]["steps"] == 1


def test_every_view_has_the_present_error_and_the_run_can_switch():
    opt = theirs(shapes=[(64, 128)], betas=(0.5, 0.6))
    audit = lp.Audit(opt)
    train(opt, 4)
    record = audit.to_records()[-1]
    assert (record["moment_dtype"], record["bytes"]) == ("bitsandbytes", 2 * (8192 + 4 * 32))
    assert "The present error of bitsandbytes is" in str(audit)
    assert "bitsandbytes" in Page(audit._repr_html_()).texts
    assert audit.aggregates()["bitsandbytes/worst_error"] == record["error"]
    assert audit.plot().axes[0].collections[-1].get_offsets()[0, 0] == record["error"]
    assert audit.param_groups(1e-6)[0]["moment_dtype"] == "fp32"
    loaded = lp.AdamW(copy.copy(params_of(opt)))
    loaded.load_state_dict(opt.state_dict())
    switched = lp.AdamW(audit.param_groups())
    switched.state.update(loaded.state)
    assert int(train(switched, 1).state[params_of(opt)[0]]["step"]) == 5


def test_what_it_cannot_follow_is_refused_by_name():
    with pytest.raises(TypeError, match="LAMB8bit"):
        lp.Audit(theirs("LAMB8bit"))
    opt, manager = theirs(), bnb.optim.GlobalOptimManager.get_instance()
    manager.override_config(params_of(opt)[0], "optim_bits", 32)
    audit = lp.Audit(opt)
    train(opt, 3)
    assert errors(audit)["p0", "bitsandbytes"] < 1e-5
    manager.override_config(params_of(opt)[1], "betas", (0.5, 0.5))
    with pytest.raises(TypeError, match="betas="):
        lp.Audit(opt)
