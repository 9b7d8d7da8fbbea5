import json
import math
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import lowprec_optim as lp
from lowprec_optim.cli import main

from ..helpers import ROOT, assert_same, step, train, weights

KEY = "w_moment1_0.SCALE_VALUE"


def create(cls=lp.Adam, **options):
    params = [(name, torch.zeros(6, 5, requires_grad=True)) for name in ("w", "other")]
    return cls(params, moment_dtype="fp16", backend="torch", **options)


@pytest.fixture
def opt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opt = train(create(), 3)
    lp.save(opt, "a.safetensors")
    return opt


@pytest.fixture
def cli(capsys):
    def call(*args):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def test_inspect(opt, cli):
    step(opt, [torch.full((6, 5), math.nan), torch.zeros(6, 5)])
    lp.save(opt, "a.safetensors")
    assert cli("inspect", "a.safetensors") == (0, f"{lp.inspect('a.safetensors')}\n", "")
    status, out, _ = cli("inspect", "a.safetensors", "--json", "--match", "w", "--plot", "a.png")
    assert status == 0
    assert json.loads(out, parse_constant=pytest.fail) == lp.inspect(opt, "w").to_records()
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    _, out, err = cli("inspect", "a.safetensors", "--json", "--match", "none")
    assert json.loads(out) == [] and "The names are like" in " ".join(err.split())
    lp.save(train(lp.AdamW([torch.ones(2, requires_grad=True) for _ in range(30)]), 1), "long")
    assert [cli("inspect", "long", *x)[1].count("moment1") for x in ([], ["--all"])] == [1, 30]


def test_convert_shows_progress_on_a_terminal(opt):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "lowprec_optim", "convert", "a.safetensors", "b.pt"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm"}
    result = subprocess.run(
        [*command, "--to", "torch"], stdout=subprocess.PIPE, stderr=terminal, env=variables
    )
    assert (result.returncode, result.stdout[:10]) == (0, b"Wrote b.pt")
    assert b"Converting to torch" in os.read(reader, 2**16)
    os.close(reader)
    os.close(terminal)
    torch.testing.assert_close(torch.load("b.pt")["state"], lp.to_torch_state_dict(opt)["state"])


@pytest.mark.parametrize(
    ("cls", "options", "moment", "grad"),
    [
        (lp.Adam, {}, "moment1", 0),
        (lp.Adam, {}, "moment2", 0),
        (lp.Adam, {"amsgrad": True}, "moment2_max", 0),
        (lp.SGD, {"momentum": 0.9}, "moment1", 0),
        (lp.RMSprop, {}, "moment2", 1e-4),
        (lp.Lion, {}, "moment1", 0),
    ],
)
def test_set_scale_tells_what_the_next_step_does(opt, cli, cls, options, moment, grad):
    lp.save(train(create(cls, **options), 3), "a.safetensors")
    key, updates, sizes = f"w_{moment}_0.SCALE_VALUE", [], []
    old = train(create(cls, **options), 3).state_dict()[key]
    status, out, err = cli("set-scale", "a.safetensors", "b.safetensors", key, old / 7)
    assert (status, err) == (0, "")
    for path in ("a.safetensors", "b.safetensors"):
        lp.load(loaded := create(cls, **options), path)
        sizes.append(loaded.moments(loaded.param_groups[0]["params"][0])[moment].norm().item())
        step(loaded, [torch.full((6, 5), grad), None])
        updates.append(weights(loaded).norm().item())
    told = [float(x) for x in re.findall(r"factor of (?:about )?(\d+(?:\.\d+)?)", out)]
    assert told == pytest.approx([sizes[1] / sizes[0], updates[1] / updates[0]], rel=0.005)


@pytest.mark.parametrize("value", ["0", "-1", "-1e-3"])
def test_unscaling_needs_force(opt, cli, value):
    status, _, err = cli("set-scale", "a.safetensors", "b.pt", KEY, value)
    assert (status, "--force" in err, Path("b.pt").exists()) == (1, True, False)
    assert cli("set-scale", "a.safetensors", "b.pt", "w_moment1_0", value, "--force")[0] == 0
    expected = {**opt.state_dict(), KEY: torch.tensor(float(value)).item()}
    assert lp.inspect("b.pt").to_records() == lp.inspect(expected).to_records()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("inspect absent", "does not exist"),
        ("inspect cut", "cut short"),
        ("inspect a.safetensors --plot old.png", "--force"),
        ("inspect a.safetensors --plot a.txt", ".png"),
        ("convert a.safetensors b", "--to"),
        ("convert a.safetensors b --to fp8", "fp8"),
        ("convert a.safetensors cut --to bf16", "--force"),
        ("convert a.safetensors absent/b --to bf16", "folder"),
        ("convert flipped b --to bf16", "checksum"),
        (f"set-scale a.safetensors cut {KEY} 2", "--force"),
        ("set-scale a.safetensors b v_moment1_0.SCALE_VALUE 2", KEY),
        (f"set-scale a.safetensors b {KEY} nan --force", "nan"),
        (f"set-scale a.safetensors b {KEY} 1e-37 --force", "infinite"),
        (f"set-scale a.safetensors b {KEY} two", "two"),
        (f"set-scale stock.pt b {KEY} 2", "Convert it first"),
    ],
)
def test_errors_are_one_line_and_change_nothing(opt, cli, command, message):
    data = Path("a.safetensors").read_bytes()
    Path("cut").write_bytes(data[:-50])
    Path("old.png").write_text("old")
    buffer = opt.state_dict()["state"][1]["moment1"].numpy().tobytes()
    Path("flipped").write_bytes(data.replace(buffer, buffer[::-1]))
    torch.save(lp.to_torch_state_dict(opt), "stock.pt")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = cli(*command.split())
    assert (status != 0, out, err.count("\n")) == (True, "", 1)
    assert err.startswith("lowprec-optim: error: ")
    assert message in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def save_pair(kind, first, second):
    """Two optimizers, as each kind of program keeps them. Returns the name of the second."""
    if kind == "lightning":
        torch.save({"state_dict": {}, "optimizer_states": [first, second]}, "both")
        return "optimizer_states.1"
    if kind == "wrapper":
        torch.save({"optim": {"offloaded": [first, second]}}, "both")
        return "optim.offloaded.1"
    if kind == "distributed":
        dcp.save({"generator": first, "critic": second}, checkpoint_id="both", no_dist=True)
        return "critic"
    Path("both").mkdir()
    torch.save(first, "both/optimizer.bin")
    torch.save(second, "both/optimizer_1.bin")
    return "optimizer_1.bin"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["lightning", "wrapper", "distributed", "accelerate"])
def test_one_of_several_optimizers_is_chosen(opt, cli, kind):
    second = train(create(lp.Lion), 5)
    name = save_pair(kind, opt.state_dict(), second.state_dict())
    status, _, err = cli("inspect", "both")
    assert (status, f"--optimizer {name}" in err) == (1, True)
    status, _, err = cli("inspect", "both", "--optimizer", "2")
    assert (status, name in err) == (1, True)
    for choice, expected in (("0", opt), (name, second)):
        out = cli("inspect", "both", "--optimizer", choice, "--json")[1]
        assert json.loads(out) == lp.inspect(expected).to_records()
    assert cli("convert", "both", "one", "--to", "fp16", "--optimizer", name)[0] == 0
    lp.load(loaded := create(lp.Lion), "one")
    assert_same(loaded, second, parts=["state"])
    assert cli("set-scale", "both", "edited.pt", KEY, "2", "--optimizer", "1")[0] == 0
    assert torch.load("edited.pt")[KEY] == 2


def save_with_more(kind, opt):
    """Returns the source, and its file that holds more than the optimizer."""
    if kind == "metadata":
        save_file(load_file("a.safetensors"), "more", {"format": "pt", "run": "seven"})
    elif kind == "distributed":
        saved = {"model": {"w": torch.ones(2)}, "optimizer": opt.state_dict()}
        dcp.save(saved, checkpoint_id="more", no_dist=True)
        return "more", next(Path("more").glob("*.distcp"))
    elif kind == "nested":
        torch.save({"optimizer": opt.state_dict(), "epoch": 3}, "more")
    else:
        torch.save({**opt.state_dict(), kind: {"w": torch.ones(2)}}, "more")
    return "more", Path("more")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["model", 7, "nested", "metadata", "distributed"])
def test_writing_over_the_source_never_drops_what_else_it_holds(opt, cli, kind):
    source, file = save_with_more(kind, opt)
    before = file.read_bytes()
    for command, *rest in (("convert", "--to", "bf16"), ("set-scale", KEY, "2")):
        status, _, err = cli(command, source, file, *rest, "--force")
        assert (status, "would be lost" in err, file.read_bytes()) == (1, True, before)
        assert cli(command, source, "elsewhere", *rest, "--force")[0] == 0


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_an_optimizer_alone_is_converted_in_place(opt, cli, name):
    torch.save(opt.state_dict(), "a.pt")
    assert cli("set-scale", name, name, KEY, "2", "--force")[0] == 0
    assert cli("convert", name, name, "--to", "bf16", "--force")[0] == 0
    assert {row["dtype"] for row in lp.inspect(name).to_records()} == {"bf16"}
