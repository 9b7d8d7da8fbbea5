"""8-bit moments outside a step: files, conversion, reports and memory."""

import copy
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowprec_optim as lp
from lowprec_optim.cli import main

from ..family import every_optimizer
from ..helpers import (
    ROOT,
    assert_same,
    error,
    moments,
    params_of,
    randn,
    snapshot,
    step,
    stored,
    train,
)
from ..test_examples import python_blocks

SHAPES = {"w": (16, 300), "conv": (9, 5, 7, 15), "flat": (4099,), "b": (5,)}
NUMBERS = ["moment1_block_ratio", "moment2_block_min", "moment2_block_step"]


def create(cls=lp.AdamW, shapes=SHAPES, **options):
    params = [t.requires_grad_() for t in randn(shapes.values())]
    options = {"moment_dtype": "int8", "backend": "torch", **options}
    return cls(zip(shapes, params, strict=True), **options)


def all_moments(opt):
    return [moments(opt, index) for index in range(len(params_of(opt)))]


def version(path):
    return json.loads(load_file(path)["__lowprec__"].numpy().tobytes())["format_version"]


@pytest.fixture
def opt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lp.save(opt := train(create(), 3), "a.safetensors")
    return opt


@pytest.fixture(scope="module")
def numpy_decoder():
    blocks = python_blocks(ROOT / "docs" / "checkpoints.md")
    (code,) = (block for block in blocks if "def decode" in block)
    assert "torch" not in code and "lowprec_optim" not in code
    exec(code, namespace := {})
    return namespace["decode"]


@pytest.mark.parametrize(
    ("cls", "options"),
    [(lp.Adam, {"amsgrad": True}), (lp.Lion, {}), (lp.RMSprop, {"momentum": 0.9})],
)
def test_the_decoder_in_the_docs(numpy_decoder, tmp_path, cls, options):
    opt, grads = create(cls, **options), randn(SHAPES.values())
    grads[0][0, :4] = torch.tensor([0.0, math.inf, math.nan, 1e-12])
    grads[0][1] = 0
    step(opt, grads)
    saved = opt.state_dict()
    opt.load_state_dict({**saved, **{key: 3 * saved[key] for key in saved["scale_snapshot"]}})
    lp.save(opt, tmp_path / "file")
    for name, found in zip(SHAPES, all_moments(opt), strict=True):
        for key, moment in found.items():
            decoded = torch.from_numpy(numpy_decoder(tmp_path / "file", name, key)).float()
            torch.testing.assert_close(decoded, moment, rtol=1e-6, atol=0, equal_nan=True)


def test_a_file_is_a_quarter_of_fp32s(tmp_path):
    for moment_dtype in ("int8", "fp32"):
        opt = create(shapes={"w": (256, 768)}, moment_dtype=moment_dtype)
        lp.save(train(opt, 1), tmp_path / moment_dtype)
    assert (tmp_path / "int8").stat().st_size < 0.265 * (tmp_path / "fp32").stat().st_size


def test_version_2_is_written_only_where_version_1_would_not_do(opt):
    assert version("a.safetensors") == 2
    lp.convert("a.safetensors", "b.safetensors", "fp16")
    opt.param_groups[0]["moment_dtype"] = "bf16"
    lp.save(opt, "c.safetensors")
    assert version("b.safetensors") == version("c.safetensors") == 1
    # It has no 8-bit tensor, but a reader of version 1 does not know the setting.
    lp.save(create(), "d.safetensors")
    assert version("d.safetensors") == 2


@pytest.mark.parametrize("key", [*NUMBERS, "moment1", "moment2_root"])
@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_a_damaged_file_is_refused(opt, key, damage):
    tensors, before = load_file("a.safetensors"), snapshot(train(opt, 1))
    tensors[f"flat_{key}_0"].view(torch.uint8)[-1] ^= 1
    if damage == "missing":
        del tensors[f"flat_{key}_0"]
    save_file(tensors, "b.safetensors")
    for read in (lp.inspect, lambda path: lp.load(opt, path)):
        with pytest.raises(lp.CheckpointError, match=f"flat_{key}_0"):
            read("b.safetensors")
    assert_same(opt, before)


def poked(value):
    return lambda tensor: tensor.index_fill(0, torch.tensor([1]), value)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        *((key, poked(value)) for key in NUMBERS for value in (math.nan, math.inf, -1.0)),
        *((key, change) for key in NUMBERS for change in (torch.Tensor.bfloat16, torch.t)),
        *((key, lambda _: None) for key in NUMBERS),
        ("moment2_block_min", poked(1e-30)),
        ("moment2_block_step", poked(0.5)),
        ("moment2_block_step", poked(2.0**23)),
        ("moment1", torch.Tensor.float),
        ("moment2_root", torch.Tensor.half),
    ],
)
def test_damaged_block_numbers_in_a_dict_are_refused(opt, key, change):
    saved, before = opt.state_dict(), snapshot(opt)
    saved["state"][0] = {**saved["state"][0], key: change(saved["state"][0][key])}
    with pytest.raises(lp.CheckpointError, match=f"w_{key[:7]}"):
        opt.load_state_dict(saved)
    assert_same(opt, before)


def test_a_scale_that_would_overflow_is_refused(opt):
    opt.set_moments(params_of(opt)[0], moment2=torch.full(SHAPES["w"], 100.0))
    with pytest.raises(lp.CheckpointError, match="infinite"):
        opt.load_state_dict({**opt.state_dict(), "w_moment2_0.SCALE_VALUE": 1e-37})


@every_optimizer
@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_converting_gives_what_loading_gives(case, suffix, tmp_path):
    shapes = {"w": SHAPES["w"]} if case.name == "Muon" else SHAPES
    source = train(create(case.cls, shapes, **case.options, moment_dtype="fp32"), 2)
    for moment_dtype, limit in (("int8", 0.03), ("int8", 0), ("fp16", 1e-3)):
        direct, converted = (
            create(case.cls, shapes, **case.options, moment_dtype=moment_dtype) for _ in "ab"
        )
        direct.load_state_dict(source.state_dict())
        lp.convert(source.state_dict(), path := tmp_path / f"a.{suffix}", moment_dtype, force=True)
        converted.load_state_dict(torch.load(path)) if suffix == "pt" else lp.load(converted, path)
        torch.testing.assert_close(all_moments(converted), all_moments(direct), rtol=0, atol=0)
        assert all(error(m, moments(source)[key]) <= limit for key, m in moments(direct).items())
        source = direct


def test_to_torch_and_back(opt):
    stock = torch.optim.AdamW(params_of(opt))
    stock.load_state_dict(lp.to_torch_state_dict(opt))
    assert torch.equal(stock.state[params_of(opt)[0]]["exp_avg"], moments(opt)["moment1"])
    (new := create()).load_state_dict(stock.state_dict())
    assert all(error(m, moments(opt)[key]) < 1e-3 for key, m in moments(new).items())


def test_the_commands(opt, capsys):
    key = "w_moment2_0.SCALE_VALUE"
    assert main(["set-scale", "a.safetensors", "a.safetensors", key, "4", "--force"]) == 0
    lp.load(new := create(moment_dtype=None), "a.safetensors")
    expected = all_moments(opt)
    expected[0]["moment2"] /= 4
    torch.testing.assert_close(all_moments(new), expected, rtol=0, atol=0)
    assert main(["convert", "a.safetensors", "b.safetensors", "--to", "8bit"]) == 0
    assert lp.inspect("b.safetensors").to_records() == lp.inspect(new).to_records()
    assert main(["inspect", "b.safetensors", "--plot", "a.png"]) == 0
    assert "int8" in capsys.readouterr().out


def test_the_scale_of_a_buffer(opt):
    before, buffer = moments(opt), opt.state[params_of(opt)[0]]["moment1"]
    lp.set_scale_value(buffer, 2 * lp.get_scale_value(buffer))
    torch.testing.assert_close(moments(opt), {**before, "moment1": before["moment1"] / 2})


def test_reports_and_history_show_the_decoded_moments(opt):
    grads = randn(SHAPES.values())
    grads[0][0, :3], grads[1][0] = math.nan, 1e6
    with lp.History(opt) as history:
        step(opt, grads)
    scalars, report = history.scalars(), lp.inspect(opt)
    decoded = [moment for each in all_moments(opt) for moment in each.values()]
    for row, moment in zip(report.to_records(), decoded, strict=True):
        peak = pytest.approx(float(moment.nan_to_num(0).abs().max()), rel=1e-6)
        assert row["absmax"] == peak and scalars[f"absmax/{row['param']}/{row['moment']}"] == peak
        assert row["nonfinite"] == moment.isnan().sum()
    held = [t for state in opt.state.values() for t in stored(state).values() if t.ndim]
    assert sum(row["bytes"] for row in report.to_records()) == sum(t.nbytes for t in held)
    assert report.to_records() == (lp.save(opt, "b") or lp.inspect("b").to_records())
    assert report.plot().axes and history.plot().axes


class Largest(TorchDispatchMode):
    """The most elements of any floating-point tensor that is made."""

    count = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in () if function.is_view else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.itemsize >= 4:
                self.count = max(self.count, tensor.numel())
        return result


@pytest.mark.parametrize("shape", [(1024, 1024), (2**20,), (4, 2, 2**17)], ids=str)
def test_no_fp32_copy_of_a_whole_moment_is_made(tmp_path, shape):
    opt, half = (
        create(shapes={"w": shape}, moment_dtype=name, backend="numba") for name in ("int8", "fp16")
    )
    params_of(opt)[0].grad = torch.randn(shape)
    with Largest() as made:
        opt.step()
        lp.save(opt, tmp_path / "file")
        lp.load(opt, tmp_path / "file")
        lp.load(half, tmp_path / "file")
        opt.load_state_dict(half.state_dict())
        lp.convert(half.state_dict(), tmp_path / "converted", "int8")
        lp.inspect(opt)
    assert 0 < made.count <= 2**18


def test_a_dict_taken_before_a_step_and_a_copy_of_the_optimizer(opt):
    opt.load_state_dict({**opt.state_dict(), "w_moment2_0.SCALE_VALUE": 2.0})
    early, twin = opt.state_dict(), copy.deepcopy(opt)
    assert_same(train(opt, 1), train(twin, 1))
    (new := create()).load_state_dict(early)
    assert_same(new, opt, ["state"])


def test_to_paddle_and_back():
    model = torch.nn.Linear(130, 64)
    opt, new = (lp.AdamW(model.named_parameters(), moment_dtype="int8") for _ in "ab")
    lp.load_paddle(new, lp.to_paddle_state_dict(train(opt, 2), model), model)
    assert all(error(m, moments(opt)[key]) < 1e-3 for key, m in moments(new).items())
