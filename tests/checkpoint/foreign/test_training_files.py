"""The layouts of training frameworks. tests/peers/test_training_files.py has the real packages."""

import argparse
import copy

import pytest
import torch
from torch import nn

import lowprec_optim as lp

from ...helpers import assert_same, params_of, randn, snapshot, train, weights

SHAPES = [(4, 6), (8, 4), (4, 6), (5,)]


def adamw(cls=torch.optim.AdamW):
    return cls([t.requires_grad_() for t in randn(SHAPES)], lr=0.01, betas=(0.9, 0.98))


def assert_resumes(saved, stock, tmp_path):
    """From a file with the dict deep among objects, the steps go on as those of `stock`."""
    others = {"args": argparse.Namespace(lr=1), "ema": nn.Linear(2, 2).half(), "model": None}
    torch.save({**others, "last_optimizer_state": saved}, tmp_path / "last.pt")
    lp.convert(tmp_path / "last.pt", tmp_path / "ours", "fp32")
    opt = lp.AdamW([p.detach().clone().requires_grad_() for p in params_of(stock)])
    lp.load(opt, tmp_path / "ours")
    assert (weights(train(opt, 3, 4)) - weights(train(stock, 3, 4))).abs().max() < 1e-6


def as_fused_adam(stock, **settings):
    saved = copy.deepcopy(stock.state_dict())
    kept = {
        k: saved["param_groups"][0][k] for k in ("params", "lr", "betas", "eps", "weight_decay")
    }
    return saved | {"param_groups": [{**kept, "bias_correction": True, **settings}]}


def test_apex_counts_steps_in_the_group(tmp_path):
    saved = as_fused_adam(stock := train(adamw(), 3), step=3)
    for state in saved["state"].values():
        del state["step"]
    assert_resumes(saved | {"loss_scale": 128.0}, stock, tmp_path)
    saved["param_groups"][0]["grad_averaging"] = True  # LAMB
    with pytest.raises(lp.CheckpointError):
        lp.inspect(saved)


def test_fairseqs_fp16_moments_are_multiplied_by_their_factors(tmp_path):
    saved = as_fused_adam(stock := train(adamw(), 3), max_grad_norm=0.0)
    for state, live in zip(saved["state"].values(), stock.state.values(), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            factor = state[f"{key}_scale"] = state[key].abs().max() / 65504
            state[key] = (state[key] / factor).half()
            live[key] = state[key].float() * factor
    assert_resumes(saved, stock, tmp_path)


def test_an_adam_without_bias_correction_is_refused():
    with pytest.raises(lp.CheckpointError, match="bias_correction=False"):
        adamw(lp.AdamW).load_state_dict(as_fused_adam(train(adamw(), 1), bias_correction=False))


def test_a_deepspeed_folder_has_an_optimizer_for_each_rank(tmp_path):
    (tag := tmp_path / "global_step3").mkdir()
    torch.save({"optimizer": train(adamw(), 1).state_dict()}, tag / "mp_rank_00_model_states.pt")
    assert "at step 1" in str(lp.inspect(tmp_path))
    zero = {"optimizer_state_dict": {"base_optimizer_state": train(adamw(), 2).state_dict()}}
    torch.save(zero, tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    assert "at step 2" in str(lp.inspect(tag))
    torch.save(zero, tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt")
    with pytest.raises(lp.CheckpointError, match=r"several optimizers.*zero_pp_rank_1"):
        lp.inspect(tmp_path)


def muon_adamw(shapes=SHAPES, **options):
    *hidden, rest = (t.requires_grad_() for t in randn(shapes))
    groups = [{"params": [rest], "use_muon": False}, {"params": hidden, "use_muon": True}]
    return lp.MuonAdamW(groups, **options)


def as_the_muon_packages(opt, order=(0, 1, 2)):
    saved = lp.to_torch_state_dict(opt)
    saved["state"] |= {1 + place: saved["state"][1 + index] for place, index in enumerate(order)}
    saved["param_groups"] = [
        {key: group[key] for key in ("params", "lr", "weight_decay", "use_muon", *own)}
        for group, own in zip(saved["param_groups"], [("betas", "eps"), ["momentum"]], strict=True)
    ]
    return saved


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["as given", "sorted"])
@pytest.mark.parametrize("name", [None, "ours.pt", "ours.safetensors"])
def test_the_muon_packages_state_and_settings_reach_their_parameters(order, name, tmp_path):
    source = train(muon_adamw(momentum=0.8, moment_dtype="fp32"), 3)
    opt = muon_adamw(nesterov=False, ns_steps=2, adjust_lr_fn="match_rms_adamw")
    saved = as_the_muon_packages(source, order)
    assert "MuonAdamW at step 3" in str(lp.inspect(saved))
    if name:
        lp.convert(saved, tmp_path / name, "fp32")
    if name == "ours.safetensors":
        lp.load(opt, tmp_path / name)
    else:
        opt.load_state_dict(torch.load(tmp_path / name) if name else saved)
    for param, value in zip(params_of(opt), params_of(source), strict=True):
        param.detach().copy_(value)
    assert_same(train(opt, 2, 4), train(source, 2, 4), ["weights"])


def test_our_own_checkpoint_is_never_reordered():
    saved = train(muon_adamw([(8, 4), (4, 6), (5,)]), 1).state_dict()
    with pytest.raises(lp.CheckpointError, match="shape"):
        muon_adamw([(4, 6), (8, 4), (5,)]).load_state_dict(saved)


def test_one_ranks_share_of_the_momenta_is_refused():
    saved, opt = as_the_muon_packages(train(muon_adamw(), 1)), muon_adamw()
    del saved["state"][2]
    with pytest.raises(lp.CheckpointError, match=r"\[8, 4\] matrix.*all ranks"):
        opt.load_state_dict(saved)
    params_of(opt)[2].requires_grad_(False)
    opt.load_state_dict(saved)
    assert len(opt.state) == 3


def test_a_filter_whose_steps_would_change_size_needs_consent():
    shapes = [(4, 2, 3, 3), (8, 2, 1, 1), (2, 3, 3), (5,)]
    saved = as_the_muon_packages(train(muon_adamw(shapes), 1))
    with pytest.raises(lp.CheckpointError, match=r"\[8, 2, 1, 1\].*adjust_lr_fn"):
        muon_adamw(shapes).load_state_dict(saved)
    (opt := muon_adamw(shapes, adjust_lr_fn="original")).load_state_dict(saved)
    assert len(opt.state) == 4


@pytest.mark.parametrize("moment_dtype", ["fp32", "bf16", "fp16", "int8", "int4"])
def test_our_state_is_refused_after_ultralytics_has_cast_it_to_fp16(moment_dtype):
    opt = lp.AdamW(
        [torch.ones(64, 64).requires_grad_()], moment_dtype=moment_dtype, backend="torch"
    )
    saved, before = copy.deepcopy(train(opt, 2).state_dict()), snapshot(opt)
    for key, value in (state := saved["state"][0]).items():
        if key != "step" and getattr(value, "dtype", None) is torch.float32:
            state[key] = value.half()
    with pytest.raises(lp.CheckpointError, match="cast on the way"):
        opt.load_state_dict(saved)
    assert_same(snapshot(opt), before)


def test_ultralytics_musgd_is_not_taken_for_muon():
    group = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0, "nesterov": True, "use_muon": True}
    state = dict.fromkeys(["momentum_buffer", "momentum_buffer_SGD"], torch.ones(2, 2))
    with pytest.raises(lp.CheckpointError, match="unknown optimizer"):
        lp.inspect({"state": {0: state}, "param_groups": [{**group, "params": [0]}]})
