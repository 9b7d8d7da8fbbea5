"""What `inspect` says about block formats, against their fully decoded moments."""

import math
import re

import pytest
import torch

import lowprec_optim as lp

from ...helpers import params_of, step
from .test_report import Page, stepped

KINDS = [(lp.AdamW, "int8"), (lp.AdamW, "int4"), (lp.Lion, "int8")]
every_kind = pytest.mark.parametrize(("cls", "dtype"), KINDS)


def uneven(shape, seed):
    """Sizes over many decades, with dead elements and a stretch of dead blocks."""
    fixed, fresh = (torch.Generator().manual_seed(each) for each in (0, seed))
    sizes = 10 ** (-6 * torch.rand(shape, generator=fixed))
    sizes[sizes < 1e-5] = 0
    sizes.view(-1)[1000:3000] = 0
    return sizes * torch.randn(shape, generator=fresh)


def assert_exact(opt):
    moments = opt.moments(params_of(opt)[0])
    for row in lp.inspect(opt).to_records():
        moment = moments[row["moment"]]
        peak = float(moment.nan_to_num(0, 0, 0).abs().max())
        assert row["absmax"] == pytest.approx(peak, rel=1e-6, abs=0)
        assert row["zero_fraction"] == int((moment == 0).sum()) / moment.numel()
        assert row["nonfinite"] == (~moment.isfinite()).sum()


@every_kind
@pytest.mark.parametrize("shape", [(300, 200), (200, 5, 7), (270_001,)])
@pytest.mark.parametrize("odd", [1e9, math.inf, math.nan])
def test_counts_and_peaks_are_those_of_every_element(cls, dtype, shape, odd):
    opt = stepped({"w": uneven(shape, 1)}, cls, moment_dtype=dtype)
    step(opt, [grad := uneven(shape, 2)])
    assert_exact(opt)
    grad.view(-1)[-1] = odd
    step(opt, [grad])
    assert_exact(opt)


@every_kind
@pytest.mark.parametrize("grad", [0.0, math.nan, 1.0])
def test_a_tensor_with_no_usable_block(cls, dtype, grad):
    opt = stepped({"w": torch.full((64, 128), grad)}, cls, moment_dtype=dtype)
    if grad == 1:  # Zeroed block numbers make every element zero, whatever its code.
        for value in opt.state_dict()["state"][0].values():
            if torch.is_tensor(value) and value.ndim and value.is_floating_point():
                value.zero_()
    assert_exact(opt)
    report = lp.inspect(opt)
    assert report.to_pandas()["resolution"].isna().all()
    assert "block limits" in str(report) and report.plot()


@pytest.mark.parametrize(("dtype", "steps"), [("int8", 252), ("int4", 14)])
def test_limits_and_resolution_follow_the_blocks(dtype, steps):
    """Each block spans 7 octaves, but for one with a spike. The rows span three decades."""
    grad = torch.logspace(-7, 0, 128, base=2) * torch.logspace(-3, 0, 1000)[:, None]
    grad[500, -1] *= 2.0**21
    report = lp.inspect(stepped({"w": grad}, moment_dtype=dtype))
    first, second = report.to_records()
    assert second["block_limit_min"] == pytest.approx(0.001 * 1e-3**2, rel=1e-3)
    assert second["block_limit_max"] == pytest.approx(0.001 * float(grad.max()) ** 2, rel=1e-3)
    assert second["resolution"] == pytest.approx(1 - 2 ** (-7 / steps), rel=1e-3)
    assert second["coarsest"] == pytest.approx(1 - 2 ** (-28 / steps), rel=1e-3)
    # After one step every ratio is at the top of its grid. In 4 bits, that is 5 units after 4.
    assert first["resolution"] == pytest.approx(1 / 127 if dtype == "int8" else 1 / 5, rel=0.02)
    edges = 10 ** report.plot().axes[0].patches[0].get_data().edges
    assert edges[-2] <= first["absmax"] < edges[-1]


def test_each_table_has_its_own_columns_and_explains_them():
    report = lp.inspect(
        stepped({"w": torch.randn(64, 64), "b": torch.ones(9)}, moment_dtype="int8")
    )
    blocks, floats = str(report).split("Moments in ")[1:]
    for text, columns in (
        (blocks, ["absmax", "zero", "block limits", "resolution", "coarsest", "inf/NaN"]),
        (floats, ["scale", "absmax", "zero", "headroom", "subnormal", "floor", "inf/NaN"]),
    ):
        assert re.split(r"  +", text.splitlines()[1])[5:] == columns
        assert re.findall(r"^(\S.*?)  +The ", text, re.MULTILINE) == columns
    assert Page(report._repr_html_()).texts.count("resolution") == 2
