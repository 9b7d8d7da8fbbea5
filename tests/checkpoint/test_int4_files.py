"""4-bit moments outside a step: files, conversion and reports."""

import math

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.cli import main

from ..helpers import assert_same, error, moments, params_of, randn, snapshot, step, stored, train
from .test_int8_files import SHAPES, Largest, all_moments, numpy_decoder, poked, version  # noqa: F401
from .test_int8_files import create as create_int8

CODES = "moment2_block_codes"


def create(cls=lp.AdamW, shapes=SHAPES, **options):
    return create_int8(cls, shapes, **{"moment_dtype": "int4", **options})


@pytest.fixture
def opt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lp.save(opt := train(create(), 3), "a.safetensors")
    return opt


@pytest.mark.parametrize("cls", [lp.AdamW, lp.AdEMAMix])
def test_the_decoder_in_the_docs(numpy_decoder, tmp_path, cls):  # noqa: F811
    opt, grads = create(cls), randn(SHAPES.values())
    grads[0][0, :5] = torch.tensor([0.0, math.inf, math.nan, 1e-12, 1e21])
    grads[0][1] = 0
    step(opt, grads)
    saved = opt.state_dict()
    opt.load_state_dict({**saved, **{key: 3 * saved[key] for key in saved["scale_snapshot"]}})
    lp.save(opt, tmp_path / "file")
    for name, found in zip(SHAPES, all_moments(opt), strict=True):
        for key, moment in found.items():
            decoded = torch.from_numpy(numpy_decoder(tmp_path / "file", name, key)).float()
            torch.testing.assert_close(decoded, moment, rtol=1e-6, atol=0, equal_nan=True)


def test_version_3_is_written_only_where_version_2_would_not_do(opt):
    assert version("a.safetensors") == 3
    lp.convert("a.safetensors", "b.safetensors", "int8")
    opt.param_groups[0]["moment_dtype"] = "fp16"
    lp.save(opt, "c.safetensors")
    assert (version("b.safetensors"), version("c.safetensors")) == (2, 1)
    # It has no 4-bit tensor, but a reader of version 2 does not know the setting.
    lp.save(create(lp.Lion), "d.safetensors")
    assert version("d.safetensors") == 3


@pytest.mark.parametrize(
    ("key", "change"),
    [
        (CODES, lambda _: None),
        (CODES, torch.Tensor.float),
        (CODES, torch.Tensor.byte),
        ("moment1_block_ratio", lambda _: None),
        ("moment1_block_ratio", poked(math.nan)),
        ("moment2_block_min", poked(-1.0)),
        ("moment2_block_step", poked(2.0**26)),
        ("moment1_scale", lambda _: None),
        ("moment2_scale", lambda _: None),
    ],
)
def test_a_damaged_dict_is_refused(opt, key, change):
    saved, before = opt.state_dict(), snapshot(opt)
    saved["state"][0] = {**saved["state"][0], key: change(saved["state"][0][key])}
    with pytest.raises(lp.CheckpointError, match="w_moment"):
        opt.load_state_dict(saved)
    assert_same(opt, before)


@pytest.mark.parametrize("cls", [lp.AdamW, lp.AdEMAMix, lp.Prodigy])
@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_converting_gives_what_loading_gives(cls, suffix, tmp_path):
    source = train(create(cls, moment_dtype="fp32"), 5)
    for moment_dtype, limit in (("int4", 0.15), ("int4", 0), ("int8", 0.01)):
        direct, converted = (create(cls, moment_dtype=moment_dtype) for _ in "ab")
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
    assert all(error(m, moments(opt)[key]) < 0.03 for key, m in moments(new).items())


def test_the_commands(opt, capsys):
    key = "w_moment2_0.SCALE_VALUE"
    assert main(["set-scale", "a.safetensors", "a.safetensors", key, "4", "--force"]) == 0
    lp.load(new := create(moment_dtype=None), "a.safetensors")
    expected = all_moments(opt)
    expected[0]["moment2"] /= 4
    torch.testing.assert_close(all_moments(new), expected, rtol=0, atol=0)
    assert main(["convert", "a.safetensors", "b.safetensors", "--to", "4bit"]) == 0
    assert lp.inspect("b.safetensors").to_records() == lp.inspect(new).to_records()
    assert main(["inspect", "b.safetensors", "--plot", "a.png"]) == 0
    assert "fp16 instead of int4 for 2 moments" in capsys.readouterr().out


def test_the_shared_buffer_has_no_single_scale(opt):
    state, before = opt.state[params_of(opt)[0]], moments(opt)
    with pytest.raises(ValueError, match="two moments"):
        lp.set_scale_value(state[CODES], 2.0)
    state["moment2_scale"].fill_(4.0)
    torch.testing.assert_close(moments(opt), {**before, "moment2": before["moment2"] / 4})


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
    assert "why_not_int4" in report.to_pandas()


def test_no_fp32_copy_of_a_whole_moment_is_made(tmp_path):
    opt, half = (
        create(shapes={"w": (1024, 1024)}, moment_dtype=name, backend="numba")
        for name in ("int4", "fp16")
    )
    params_of(opt)[0].grad = torch.randn(1024, 1024)
    with Largest() as made:
        opt.step()
        lp.save(opt, tmp_path / "file")
        lp.load(half, tmp_path / "file")
        opt.load_state_dict(half.state_dict())
        lp.inspect(opt)
    assert 0 < made.count <= 2**18
