"""Every way to save and resume, and the shapes that param groups take."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import assert_same, moments, on_cpu, params_of, snapshot, step, train


def through_torch_save(source, opt, _):
    stream = io.BytesIO()
    torch.save(on_cpu(source.state_dict()), stream)
    stream.seek(0)
    opt.load_state_dict(torch.load(stream, weights_only=True))


def through_safetensors(source, opt, folder):
    lp.save(source, folder / "état du réseau.safetensors")
    lp.load(opt, str(folder / "état du réseau.safetensors"))


both_ways = pytest.mark.parametrize("transfer", [through_torch_save, through_safetensors])


@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        (torch.float32, {"moment_dtype": "fp16"}),
        (torch.float16, {"moment_dtype": "bf16"}),
        (torch.bfloat16, {"moment_dtype": "fp16", "extra_weight_bits": 8}),
    ],
)
def test_resume_is_exact(case, target, dtype, storage, tmp_path):
    whole = train(case.build(target, dtype, **storage), 14)
    first = train(case.build(target, dtype, **storage), 7)
    resumed = (
        [] if target.device == "xla" else [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    )
    for transfer in (through_torch_save, through_safetensors):
        resumed.append(target.build(case.cls, params_of(first)))
        transfer(first, resumed[-1], tmp_path)
    for opt in resumed:
        assert_same(train(opt, 7, first=8), whole)
        assert opt.active_backends == whole.active_backends


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))


@both_ways
def test_tied_frozen_and_unused_parameters_and_an_empty_group(transfer, tmp_path):
    def build():
        model = net()
        model[1].weight = model[0].weight
        model[1].bias.requires_grad_(False)
        return lp.AdamW(
            [{"params": []}, {"params": model.named_parameters()}, {"params": []}],
            moment_dtype="fp16",
        )

    source, opt = build(), train(build(), 2)
    step(source, [torch.ones(3, 3), torch.ones(3), None, None, torch.ones(2)])
    transfer(source, opt, tmp_path)
    assert_same(opt, source, ("state", "groups"))
    assert len(opt.state) == len(source.state) == 3


@both_ways
def test_duplicate_names_get_keys_of_their_own(transfer, tmp_path):
    def build():
        return lp.AdamW(
            [{"params": layer.named_parameters()} for layer in net()], moment_dtype="fp16"
        )

    source, opt = train(build(), 2), build()
    transfer(source, opt, tmp_path)
    assert_same(opt, source, ("state", "groups"))
    opt.load_state_dict({**opt.state_dict(), "bias#2_moment1_0.SCALE_VALUE": 3.0})
    assert [opt.state[p]["moment1_scale"] == 3 for p in params_of(opt)] == [0, 0, 0, 1, 0, 0]


def test_named_and_unnamed_groups_do_not_mix():
    model = net()
    with pytest.raises(ValueError, match="with/without names"):
        lp.AdamW([{"params": model[0].named_parameters()}, {"params": model[1].parameters()}])


@both_ways
def test_a_group_can_be_added_after_a_load(transfer, tmp_path):
    source = train(lp.AdamW(net().named_parameters(), lr=0.5, moment_dtype="bf16"), 1)
    opt = lp.AdamW(net().parameters(), moment_dtype="fp16")
    transfer(source, opt, tmp_path)
    opt.add_param_group({"params": [torch.ones(2, requires_grad=True)]})
    saved = train(opt, 1).state_dict()
    assert [(g["lr"], g["moment_dtype"]) for g in opt.param_groups] == [
        (0.5, "fp16"),
        (1e-3, "fp16"),
    ]
    assert {"0.weight_moment1_0.SCALE_VALUE", "param_6_moment1_0.SCALE_VALUE"} <= saved.keys()


@both_ways
def test_a_set_option_wins_and_an_unset_one_adopts_each_time(transfer, tmp_path):
    unset, fixed = lp.AdamW(net().parameters()), lp.AdamW(net().parameters(), moment_dtype="fp32")
    for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16), (None, torch.float32)):
        source = train(lp.AdamW(net().parameters(), moment_dtype=name), 2)
        unset = copy.deepcopy(unset)
        for opt, expected in ((unset, dtype), (fixed, torch.float32)):
            transfer(source, opt, tmp_path)
            assert opt.state[params_of(opt)[0]]["moment1"].dtype == expected
            torch.testing.assert_close(moments(opt), moments(source), rtol=0, atol=0)


def test_dicts_match_by_position_and_a_named_optimizer_keeps_its_names():
    source = train(lp.AdamW(lp.paddle_names(net()), moment_dtype="fp16"), 1)
    opt = lp.AdamW(net().parameters())
    with pytest.raises(ValueError, match="not in the model"):
        lp.name_parameters(opt, net())
    model = net()
    lp.name_parameters(opt := lp.AdamW(model.parameters()), model)
    opt.load_state_dict({**source.state_dict(), "linear_2.b_0_moment1_0.SCALE_VALUE": 3.0})
    assert opt.state_dict()["2.bias_moment1_0.SCALE_VALUE"] == 3.0


def test_files_match_by_name_through_wrappers_and_reordering(tmp_path):
    def build(model, prefix, order):
        named = [(prefix + name, p) for name, p in model.named_parameters()][::order]
        return lp.AdamW(
            [
                {"params": [e for e in named if e[1].ndim == rank], "lr": rank}
                for rank in (1, 2)[::order]
            ]
        )

    old, new = net(), net()
    source, opt = train(build(old, "module._orig_mod.", 1), 2), build(new, "", -1)
    source.param_groups[0]["lr"] = 7
    through_safetensors(source, opt, tmp_path)
    assert [group["lr"] for group in opt.param_groups] == [2, 7]
    for a, b in zip(old.parameters(), new.parameters(), strict=True):
        torch.testing.assert_close(opt.state[b], source.state[a], rtol=0, atol=0)
    with pytest.raises(lp.CheckpointError, match=r"no parameter 'other\.0\.bias'"):
        through_safetensors(source, build(new, "other.", 1), tmp_path)
    with pytest.raises(lp.CheckpointError, match="group 0"):
        through_safetensors(source, lp.AdamW(new.named_parameters()), tmp_path)


@every_optimizer
@pytest.mark.parametrize("moment_dtype", ["fp16", "fp32"])
def test_loaded_state_never_aliases_its_source(case, target, moment_dtype):
    source = train(
        case.build(target, torch.bfloat16, moment_dtype=moment_dtype, extra_weight_bits=16), 2
    )
    before, opt = snapshot(source), case.build(target, torch.bfloat16)
    opt.load_state_dict(source.state_dict())
    train(opt, 2).param_groups[0]["lr"] = 9.0
    assert_same(source, before)


def test_hooks_see_whole_data():
    opt, seen = train(lp.AdamW(net().half().parameters()), 1), []
    key = "param_0_moment1_0.SCALE_VALUE"
    opt.register_state_dict_post_hook(lambda _, saved: seen.append(key in saved))
    opt.register_load_state_dict_pre_hook(
        lambda _, saved: seen.append(len(saved["state"])) or {**saved, key: 3.0}
    )
    opt.register_load_state_dict_post_hook(
        lambda o: seen.append(float(o.state[params_of(o)[0]]["moment1_scale"]))
    )
    saved = opt.state_dict()
    saved["param_groups"][0]["betas"] = [0.5, 0.6]
    opt.load_state_dict(state_dict=saved)
    assert seen == [True, 6, 3.0]
    assert opt.param_groups[0]["betas"] == (0.5, 0.6)


def test_stock_state_put_in_place_is_taken_up():
    stock = train(torch.optim.AdamW(net().parameters(), lr=0.1), 3)
    opt = lp.AdamW([p.detach().clone().requires_grad_() for p in params_of(stock)], lr=0.1)
    for p, old in zip(params_of(opt), params_of(stock), strict=True):
        opt.state[p] = copy.deepcopy(stock.state[old])
    torch.testing.assert_close(
        params_of(train(opt, 2, first=4)), params_of(train(stock, 2, first=4))
    )


def test_paddle_names():
    model = nn.Sequential(
        nn.Embedding(3, 3), nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3), nn.Conv2d(1, 1, 1)
    )
    model[3].weight = model[0].weight
    assert [name for name, _ in lp.paddle_names(model)] == [
        "embedding_0.w_0", "linear_0.w_0", "linear_0.b_0", "layer_norm_0.w_0", "layer_norm_0.b_0",
        "linear_1.b_0", "conv2d_0.w_0", "conv2d_0.b_0",
    ]  # fmt: skip


def test_adopted_names_stay_with_their_parameters(tmp_path):
    named = [(name, torch.ones(2, requires_grad=True)) for name in "ab"]
    opt = lp.AdamW([p for _, p in named])
    for order in (1, -1):
        source = train(lp.AdamW(named[::order]), 1)
        through_safetensors(source, opt, tmp_path)
    through_safetensors(opt, last := lp.AdamW(named), tmp_path)
    for _, p in named:
        torch.testing.assert_close(last.moments(p), source.moments(p))
