"""Whose checkpoint it is."""

import copy

import pytest
import torch

import lowprec_optim as lp

from ..helpers import params_of, randn, train, weights

ADAM = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.1}


def built(cls, **options):
    return cls([t.requires_grad_() for t in randn([(3, 4), (5,)])], **options)


def only(*keys):
    def change(saved):
        (group,) = saved["param_groups"]
        saved["param_groups"] = [{key: group[key] for key in ("params", *ADAM, *keys)}]

    return change


def in_states(**changes):
    def change(saved):
        for state in saved["state"].values():
            state.update({key: make(state) for key, make in changes.items()})

    return change


def old_transformers(saved):
    only()(saved)
    saved["param_groups"][0]["correct_bias"] = True
    in_states(step=lambda state: int(state["step"]))(saved)


@pytest.mark.parametrize(
    "change",
    [
        old_transformers,
        only(),
        only("amsgrad"),
        only("amsgrad", "maximize", "foreach", "capturable"),
        lambda saved: saved["param_groups"][0].pop("amsgrad"),
        lambda saved: saved["param_groups"][0].pop("maximize"),
        lambda saved: (only()(saved), saved["state"].clear()),
        lambda saved: saved["state"].pop(0),
        in_states(step=lambda state: float(state["step"])),
        in_states(step=lambda state: state["step"].long().reshape(1)),
        in_states(max_exp_avg_sq=lambda state: None),
        in_states(exp_avg=lambda state: state["exp_avg"].double()),
    ],
)
def test_every_adam_dict_that_torch_resumes_from_loads(change):
    saved = train(built(torch.optim.AdamW, **ADAM), 3).state_dict()
    change(saved)
    ours, stock = built(lp.AdamW, amsgrad=True, maximize=True), built(torch.optim.AdamW)
    for opt in (ours, stock):
        opt.load_state_dict(copy.deepcopy(saved))
    torch.testing.assert_close(weights(train(ours, 2)), weights(train(stock, 2)), rtol=0, atol=1e-6)
    assert not saved["state"] or str(lp.inspect(saved)).startswith("Adam")


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({**ADAM, "d": 1e-6, "d0": 1e-6}, ["s", "p0", "exp_avg", "exp_avg_sq"]),  # Prodigy
        (ADAM, ["exp_avg", "exp_inf"]),  # Adamax
        ({"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0, "rho": 1}, ["hessian", "momentum"]),
    ],
)
def test_another_algorithm_with_betas_is_called_unknown(settings, keys):
    state = {"step": 3, **dict.fromkeys(keys, torch.ones(5))}
    saved = {"state": {1: state}, "param_groups": [{**settings, "params": [0, 1]}]}
    for read in (lp.inspect, built(lp.Lion).load_state_dict, built(lp.AdamW).load_state_dict):
        with pytest.raises(lp.CheckpointError, match=f"unknown optimizer.*{keys[0]}"):
            read(saved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wd_ratio": 0.1, "delta": 0.1}, "is of AdamP"),
        ({"clip_exp": None}, "is of ADOPT"),
        ({"caution": False, "maximize": False}, "is of NAdamW"),
        ({"amsgrad": False, "clipping_threshold": 1.0}, "clipping_threshold=1.0"),
    ],
)
def test_another_algorithm_with_adams_state_is_refused(settings, message, tmp_path):
    saved, opt = train(built(torch.optim.AdamW), 1).state_dict(), built(lp.AdamW)
    saved["param_groups"] = [{**ADAM, **settings, "params": [0, 1]}]
    with pytest.raises(lp.CheckpointError, match=message):
        opt.load_state_dict(saved)
    with pytest.raises(lp.CheckpointError, match=message):
        lp.convert(saved, tmp_path / "optimizer.pt", "bitsandbytes")
    assert not opt.state and not list(tmp_path.iterdir())


def test_our_own_record_beats_the_settings():
    opt = train(built(lp.Lion), 1)
    opt.param_groups[0].update(amsgrad=False, eps=1e-8)
    saved, new = opt.state_dict(), built(lp.Lion)
    new.load_state_dict(saved)
    assert "Lion at step 1" in str(lp.inspect(saved)) and len(new.state) == len(params_of(new))
    with pytest.raises(lp.CheckpointError, match="'Tiger', which this lowprec_optim does not have"):
        new.load_state_dict({**saved, "lowprec_algorithms": {"0 Tiger": {}}})
