"""What each release stored opens exactly, and training goes on from it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import lowprec_optim as lp
from lowprec_optim.cli import main

from ..data.format_2.released import make as make_2
from ..helpers import DATA, error, flat, moments, params_of, step, train

FOLDER = DATA / "format_1" / "released"
NAMES = ["AdamW", "Adam", "SGD", "RMSprop", "Lion", "Adafactor", "Muon"]


def assert_has_moments(opt, names, record):
    found = {
        f"{name}/{key}": moment
        for name, p in zip(names, params_of(opt), strict=True)
        for key, moment in opt.moments(p).items()
    }
    expected = {
        key: value for key, value in record.items() if not key.endswith(("before", "after"))
    }
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [int(opt.state[p]["step"]) for p in params_of(opt)] == [3, 3]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("suffix", ["safetensors", "pt", "pickle"])
def test_every_optimizer_loads_exactly_and_continues(name, suffix):
    path, record = FOLDER / f"{name}.{suffix}", load_file(FOLDER / f"{name}.moments.safetensors")
    if suffix == "pickle":
        opt = torch.load(path, weights_only=False)
    else:
        opt = getattr(lp, name)([(n, record[f"{n}/before"].clone().requires_grad_()) for n in "wb"])
        opt.load_state_dict(torch.load(path)) if suffix == "pt" else lp.load(opt, path)
    assert type(opt) is getattr(lp, name)
    assert_has_moments(opt, "wb", record)
    torch.manual_seed(4)
    step(opt, [torch.randn(p.shape) for p in params_of(opt)])
    before, after = (flat(record[f"{n}/{when}"] for n in "wb") for when in ("before", "after"))
    assert error(flat(params_of(opt)) - before, after - before) < 1e-3
    assert len(lp.inspect(opt)) == len(record) - 4


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_folder_loads_exactly(tmp_path):
    record, model = load_file(FOLDER / "folder.moments.safetensors"), torch.nn.Linear(4, 5)
    direct, converted = (lp.AdamW(model.named_parameters(), moment_dtype="fp16") for _ in "ab")
    saved = {"optimizer": get_optimizer_state_dict(model, direct)}
    dcp.load(saved, checkpoint_id=FOLDER / "folder", no_dist=True)
    set_optimizer_state_dict(model, direct, saved["optimizer"])
    lp.convert(FOLDER / "folder", tmp_path / "file", "fp16")
    lp.load(converted, tmp_path / "file")
    for opt in (direct, converted):
        assert_has_moments(opt, ("weight", "bias"), record)


def test_a_history_opens():
    record = load_file(FOLDER / "AdamW.moments.safetensors")
    peak = lp.History.load(FOLDER / "history.jsonl").scalars()["absmax/w/moment1"]
    assert peak == record["w/moment1"].abs().max()


FORMAT_2 = {"Adam": {"amsgrad": True}, "Lion": {}, "RMSprop": {"centered": True, "momentum": 0.9}}
FORMAT_3 = ["AdamW", "AdEMAMix"]


def eight_bit(name, **options):
    return getattr(lp, name)([("w", torch.zeros(32, 130, requires_grad=True))], **options)


def fourth_step(opt):
    (weight,) = params_of(opt)
    weight.detach().zero_()
    train(opt, 1, first=4)
    return weight.detach()[:2].clone()


@pytest.mark.parametrize(
    "file",
    [
        *(f"format_2/{name}.safetensors" for name in FORMAT_2),
        *(f"format_3/{name}.safetensors" for name in FORMAT_3),
        *(
            f"{name}.{kind}"
            for name in ("format_2/Adam", "format_3/AdamW")
            for kind in ("pt", "folder")
        ),
    ],
)
def test_moments_in_blocks_load_exactly_and_continue(file, tmp_path):
    name, suffix = (path := DATA / file).name.split(".")
    opt, record = eight_bit(name), load_file(path.with_name(f"{name}.moments.safetensors"))
    if suffix == "folder":
        lp.convert(path, path := tmp_path / "file", "int8" if "format_2" in file else "int4")
    opt.load_state_dict(torch.load(path)) if suffix == "pt" else lp.load(opt, path)
    after, found = record.pop("after"), {key: m[:2] for key, m in moments(opt).items()}
    torch.testing.assert_close(found, record, rtol=0, atol=0)
    assert error(fourth_step(opt), after) < 1e-5


RELEASED_2 = DATA / "format_2" / "released"


def assert_has_sampled_moments(opt, names, record):
    found = {
        f"{name}/{key}": moment.flatten()[::13]
        for name, p in zip(names, params_of(opt), strict=True)
        for key, moment in opt.moments(p).items()
    }
    expected = {key: value for key, value in record.items() if not key.endswith("after")}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_continues(opt, record):
    for p in params_of(opt):
        p.detach().fill_(0.5)
    torch.manual_seed(4)
    step(opt, [torch.randn(p.shape) for p in params_of(opt)])
    found = flat(p.flatten()[::13] for p in params_of(opt))
    # Muon multiplies matrices in bf16, and processors sum those in different orders.
    limit = 0.05 if "Muon" in type(opt).__name__ else 1e-3
    assert error(found - 0.5, flat(record[f"{name}/after"] for name in "wb") - 0.5) < limit


@pytest.mark.parametrize("name", make_2.RUNS)
@pytest.mark.parametrize("moment_dtype", ["int8", "fp16"])
@pytest.mark.parametrize("suffix", ["safetensors", "pt", "pickle"])
def test_every_optimizer_of_release_0_2_loads_exactly_and_continues(name, moment_dtype, suffix):
    path = RELEASED_2 / f"{name}-{moment_dtype}.{suffix}"
    record = load_file(path.with_suffix(".record.safetensors"))
    if suffix == "pickle":
        opt = torch.load(path, weights_only=False)
    else:
        dtype, options = make_2.RUNS[name]
        params = list(make_2.parameters(name, dtype).items())
        if name == "MuonAdamW":
            params = [{"params": [pair], "use_muon": pair[0] == "w"} for pair in params]
        opt = getattr(lp, name)(params, max_grad_norm=options.get("max_grad_norm"))
        opt.load_state_dict(torch.load(path)) if suffix == "pt" else lp.load(opt, path)
    assert type(opt) is getattr(lp, name)
    assert_has_sampled_moments(opt, "wb", record)
    assert_continues(opt, record)


@pytest.mark.parametrize("kind", ["torch", "bitsandbytes", "fallen"])
def test_a_pickle_made_under_the_launcher_opens_without_it(kind):
    opt = torch.load(RELEASED_2 / f"launcher-{kind}.pickle", weights_only=False)
    record = load_file(RELEASED_2 / f"launcher-{kind}.record.safetensors")
    if kind == "fallen":
        assert isinstance(opt, torch.optim.Adagrad)
    else:
        assert_has_sampled_moments(opt, "wb", record)
    assert_continues(opt, record)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"moment_dtype": "int8"}), ("SGD", {"moment_dtype": "fp16", "momentum": 0.9})],
)
def test_a_distributed_folder_of_release_0_2_loads_exactly(name, options, tmp_path):
    model, folder = torch.nn.Linear(130, 32), RELEASED_2 / "folder"
    direct, converted = (getattr(lp, name)(model.named_parameters(), **options) for _ in "ab")
    saved = {name: get_optimizer_state_dict(model, direct)}
    dcp.load(saved, checkpoint_id=folder, no_dist=True)
    set_optimizer_state_dict(model, direct, saved[name])
    file, to = str(tmp_path / "file"), options["moment_dtype"]
    assert main(["convert", str(folder), file, "--to", to, "--optimizer", name]) == 0
    lp.load(converted, file)
    record = load_file(RELEASED_2 / f"folder-{name}.record.safetensors")
    for opt in (direct, converted):
        assert_has_sampled_moments(opt, ("weight", "bias"), record)


def test_a_history_of_release_0_2_opens():
    frame = lp.History.load(RELEASED_2 / "history.jsonl").to_pandas()
    assert frame.groupby("step")["loss"].max().tolist() == pytest.approx([1, 1 / 2, 1 / 3])
