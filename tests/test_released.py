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

from .helpers import DATA, error, flat, moments, params_of, step, train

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


def eight_bit(name, **options):
    return getattr(lp, name)([("w", torch.zeros(32, 130, requires_grad=True))], **options)


def fourth_step(opt):
    (weight,) = params_of(opt)
    weight.detach().zero_()
    train(opt, 1, first=4)
    return weight.detach()[:2].clone()


@pytest.mark.parametrize(
    "file", [*(f"{name}.safetensors" for name in FORMAT_2), "Adam.pt", "Adam.folder"]
)
def test_8_bit_moments_load_exactly_and_continue(file, tmp_path):
    path, (name, suffix) = DATA / "format_2" / file, file.split(".")
    opt, record = eight_bit(name), load_file(path.with_name(f"{name}.moments.safetensors"))
    if suffix == "folder":
        lp.convert(path, path := tmp_path / "file", "int8")
    opt.load_state_dict(torch.load(path)) if suffix == "pt" else lp.load(opt, path)
    after, found = record.pop("after"), {key: m[:2] for key, m in moments(opt).items()}
    torch.testing.assert_close(found, record, rtol=0, atol=0)
    assert error(fourth_step(opt), after) < 1e-5
