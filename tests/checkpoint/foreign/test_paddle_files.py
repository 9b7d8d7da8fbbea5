"""Paddle's state in each kind of file. See data/paddle/make_unified.py for the run."""

import argparse
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import lowprec_optim as lp

from ...helpers import assert_same, flat, params_of, snapshot, train
from .test_paddle import PADDLE, WEIGHT, read, with_powers

INDEX, SHARD = "optimizer.safetensors.index.json", "optimizer-00001-of-00001.safetensors"
MASTER_INDEX = "master_weights.safetensors.index.json"


def paddles_weights(model, key):
    values = torch.from_numpy(np.load(PADDLE / "unified.npz")[key])
    parts = values.split([param.numel() for param in model.parameters()])
    return [parts[0].view(4, 4), parts[1].view(4, 4).T, *parts[2:]]


def create(dtype=torch.float32):
    layers = {"embed": nn.Embedding(4, 4), "hidden": nn.Linear(4, 4), "norm": nn.LayerNorm(4)}
    model = nn.ModuleDict(layers).to(dtype)
    model.norm.bias.requires_grad_(False)
    for param, value in zip(model.parameters(), paddles_weights(model, "before"), strict=True):
        param.detach().copy_(value)
    return model, lp.AdamW(model.parameters(), lr=0.01, moment_dtype="fp32", backend="torch")


def assert_continues(source):
    model, opt = create()
    lp.load_paddle(opt, source, model)
    for _ in range(5):
        opt.zero_grad()
        sum((p * p.sin()).sum() + p.sum() for p in model.parameters()).backward()
        opt.step()
    assert (flat(model.parameters()) - flat(paddles_weights(model, "after"))).abs().max() < 1e-6


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(PADDLE / "unified", tmp_path / "checkpoint-3")


def edit_index(path, **changes):
    index = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in index.items() if value is not None}))


def write_shards(folder, tensors, count=1):
    (folder / SHARD).unlink()
    names = [f"optimizer-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    files = {key: names[i % count] for i, key in enumerate(tensors)}
    for name in names:
        save_file({k: v.clone() for k, v in tensors.items() if files[k] == name}, folder / name)
    edit_index(folder / INDEX, weight_map=files)


@pytest.mark.parametrize(
    "name", ["saved_as.safetensors", "plateau.pdopt", "unified", f"unified/{INDEX}"]
)
def test_it_continues_as_paddle_did(name):
    assert_continues(PADDLE / name)


@pytest.mark.parametrize("source", ["saved_as.safetensors", "plateau.pdopt"])
@pytest.mark.parametrize("name", ["optimizer.pdopt", "state"])
def test_the_contents_tell_the_kind_of_file(source, name, tmp_path):
    shutil.copy(PADDLE / source, tmp_path / name)
    path = tmp_path if name == "optimizer.pdopt" else tmp_path / name
    assert_continues(path)
    assert len(lp.inspect(path)) == 8


def test_nothing_of_a_scheduler_is_a_reason_to_refuse(tmp_path):
    state = read("plateau.pdopt")
    assert type(state["LR_Scheduler"]["best"]) is np.float32
    state["LR_Scheduler"] |= {"mode": np.str_("min"), "args": argparse.Namespace()}
    (tmp_path / "a.pdopt").write_bytes(pickle.dumps(state))
    assert_continues(tmp_path / "a.pdopt")


def test_a_parameters_tensors_may_be_in_different_shards(folder):
    write_shards(folder, load_file(folder / SHARD), count=3)
    assert_continues(folder)
    assert_continues(folder / "optimizer-00002-of-00003.safetensors")


@pytest.mark.parametrize("index", [MASTER_INDEX, "model.safetensors.index.json"])
def test_master_weights_reach_bf16_parameters_exactly(folder, index):
    (folder / MASTER_INDEX).rename(folder / index)
    model, opt = create(torch.bfloat16)
    lp.load_paddle(opt, folder, model)
    loaded = lp.master_weights(opt, model).values()
    assert torch.equal(flat(loaded), flat(paddles_weights(model, "before")))


def test_without_master_weights_the_parameters_stay(folder):
    edit_index(folder / INDEX, master_weights=False)
    model, opt = create()
    model.hidden.weight.detach().zero_()
    lp.load_paddle(opt, folder, model)
    assert not model.hidden.weight.any() and len(opt.state) == 4


def test_bf16_and_scaled_moments_in_safetensors(tmp_path):
    tensors, (model, opt) = load_file(PADDLE / "saved_as.safetensors"), create()
    first, second = (tensors[f"{WEIGHT}_moment{i}_0"] for i in (1, 2))
    tensors[f"{WEIGHT}_moment1_0"] = first.bfloat16().view(torch.uint16)
    tensors[f"{WEIGHT}_moment2_0"] = (second * 64).half()
    tensors[f"{WEIGHT}_moment2_0.SCALE_VALUE"] = torch.tensor([64.0])
    save_file(tensors, tmp_path / "a")
    lp.load_paddle(opt, tmp_path / "a", model)
    loaded = opt.moments(model.hidden.weight)
    assert torch.equal(loaded["moment1"].T, first.bfloat16().float())
    assert torch.equal(loaded["moment2"].T, (second * 64).half().float() / 64)


def test_a_wrapped_model_has_the_same_names():
    (model, opt), (plain, expected) = create(), create()
    lp.load_paddle(opt, PADDLE / "unified", nn.ModuleDict({"module": model}))
    lp.load_paddle(expected, PADDLE / "unified", plain)
    assert_same(opt, expected)


@pytest.mark.parametrize("saved", [["embed"], ["head"], ["embed", "head"]], ids="+".join)
def test_a_tied_weight_loads_under_any_of_its_names(saved):
    tensors, (model, opt) = load_file(PADDLE / "unified" / SHARD), create()
    model["head"] = nn.Linear(4, 4, bias=False)
    model.head.weight = model.embed.weight
    state = {key.replace("embed", name): v for key, v in tensors.items() for name in saved}
    lp.load_paddle(opt, state, model)
    assert torch.equal(opt.moments(model.head.weight)["moment1"], tensors["embed.weight/moment1_0"])
    with pytest.raises(lp.CheckpointError, match="tied here, but not in Paddle"):
        lp.load_paddle(opt, tensors | state | {"head.weight/moment1_0": torch.ones(4, 4)}, model)


def only_16_bit_weights(folder):
    (folder / MASTER_INDEX).unlink()
    save_file({"embed.weight": torch.ones(4, 4).bfloat16()}, folder / "weights")
    index = {"weight_map": {"embed.weight": "weights"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_index(f / INDEX, ckpt_quant_stage="O1"), "ckpt_quant_stage"),
        (lambda f: edit_index(f / INDEX, weight_map=None), "ignore_merge_optimizer"),
        (lambda f: edit_index(f / INDEX, weight_map={"a": f"../{f.name}/{SHARD}"}), "outside"),
        (lambda f: edit_index(f / INDEX, weight_map={"a": SHARD}), "'a' is missing from"),
        (lambda f: edit_index(f / INDEX, weight_map=[1]), "damaged"),
        (lambda f: (f / INDEX).write_text("{"), "cut short"),
        (lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-1]), "cut short"),
        (lambda f: (f / SHARD).unlink(), SHARD),
        (lambda f: (f / INDEX).unlink(), INDEX),
        (lambda f: (f / MASTER_INDEX).unlink(), MASTER_INDEX),
        (only_16_bit_weights, MASTER_INDEX),
    ],
)
def test_a_folder_that_cannot_be_read_changes_nothing(folder, damage, message):
    damage(folder)
    model, opt = create()
    before = snapshot(train(opt, 1))
    with pytest.raises((lp.CheckpointError, FileNotFoundError), match=message):
        lp.load_paddle(opt, folder, model)
    assert_same(opt, before)


@pytest.mark.parametrize("name", ["saved_as.safetensors", "plateau.pdopt", "unified"])
def test_inspect_shows_the_moments_and_convert_asks_for_the_model(name, tmp_path):
    model, opt = create()
    lp.load_paddle(opt, PADDLE / name, model)
    peaks = [m.abs().max().item() for p in params_of(opt)[:4] for m in opt.moments(p).values()]
    report = lp.inspect(PADDLE / name)
    assert sorted(row["absmax"] for row in report.to_records()) == sorted(peaks)
    assert "Adam at step 3: 8 moments" in str(report)
    with pytest.raises(lp.CheckpointError, match="load_paddle"):
        lp.convert(PADDLE / name, tmp_path / "out", "int8")


def test_a_scale_that_paddle_does_not_apply_is_shown_as_off():
    assert " -1 (off) " in str(lp.inspect(PADDLE / "unified"))


def test_inspect_shows_scales_and_second_moments_that_were_rounded_to_zero():
    state, key = read("with_scale_keys.pdopt"), f"{WEIGHT}_moment2_0"
    stored = state[key][1].copy()
    stored[0] = 0
    report = lp.inspect(state | {key: stored, f"{key}.SCALE_VALUE": 4.0}, match=WEIGHT)
    row = report.to_records()[1]
    assert (row["dtype"], row["shape"], row["scale"]) == ("fp16", [4, 5], 4.0)
    assert row["absmax"] == float(stored.max()) / 4
    assert (WEIGHT, "moment2", "flushed") in [finding[:3] for finding in report.findings]


def test_inspect_claims_no_step_that_it_cannot_know():
    assert "Adam at step 9:" in str(lp.inspect(with_powers(0.9**10, 0.95**10)))
    assert "Adam: 8 moments" in str(lp.inspect(with_powers(0.8**10, 0.98**10)))
