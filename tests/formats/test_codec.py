"""Properties of the dither and the codec."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec_optim as lp
from lowprec_optim.formats import dither
from lowprec_optim.formats.scaled16 import Scaled16
from lowprec_optim.formats.stored import Stored
from lowprec_optim.rules.base import Buffer, Role

from ..helpers import Target, moments, params_of, step

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
PHASES = torch.arange(-(2**15), 2**15, dtype=torch.int32) * 2**16
floats = st.floats(width=32, allow_nan=False, allow_infinity=False)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)


def rounded(value, phase, dtype):
    return dither.round_to(dither.bound(value, torch.finfo(dtype).max), phase, dtype)


@HALVES
def test_every_representable_value_comes_through_a_step(target, dtype):
    values = every_value(dtype)
    if target.device == "xla":
        values = values[~(values.float().abs() < 2.0**-126)]  # XLA has no fp32 subnormals.
    opt = target.build(lp.SGD, [values], lr=0.0)
    step(opt, [torch.zeros_like(values)])
    torch.testing.assert_close(
        params_of(opt)[0].detach().cpu(), values, rtol=0, atol=0, equal_nan=True
    )


@HALVES
@given(value=floats | st.floats(-(2.0**-13), 2.0**-13, width=32) | st.floats(-7e4, 7e4, width=32))
def test_rounding_is_to_a_neighbour_and_unbiased(dtype, value):
    grid = np.unique(every_value(dtype).double().nan_to_num(0, 0, 0).numpy())
    value = min(max(value, grid[0]), grid[-1])
    low, high = grid[np.searchsorted(grid, value, "right") - 1], grid[np.searchsorted(grid, value)]
    results = rounded(torch.tensor(value, dtype=torch.float32), PHASES, dtype).double()
    assert set(results.unique().tolist()) <= {low, high}
    assert abs(float(results.mean()) - value) <= (high - low) * 2**-13


@HALVES
def test_finite_never_rounds_to_inf_and_the_rest_stays(dtype):
    most = torch.finfo(torch.float32).max
    assert (rounded(torch.tensor(-most), PHASES, dtype) == torch.finfo(dtype).min).all()
    assert (rounded(torch.tensor(math.inf), PHASES, dtype) == math.inf).all()
    for bits in (0x7FFFFFFF, -1, 0x7FC00000):
        assert (
            rounded(torch.tensor(bits, dtype=torch.int32).view(torch.float32), PHASES, dtype)
            .isnan()
            .all()
        )


class NvidiaNans(TorchDispatchMode):
    """Arithmetic returns a NaN with all its bits set, where a CPU passes on its operand's."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        arithmetic = function.overloadpacket.__name__ in ("add", "sub", "mul", "div", "sqrt")
        if arithmetic and result.dtype == torch.float32:
            result.view(torch.int32).masked_fill_(result.isnan(), 0x7FFFFFFF)
        return result


@pytest.mark.parametrize("moment_dtype", ["int4", "int8", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.float16, 0), (torch.bfloat16, 0), (torch.bfloat16, 8), (torch.bfloat16, 16)],
)
def test_a_nan_stays_one_with_nvidias_arithmetic(moment_dtype, dtype, bits):
    options = {"moment_dtype": moment_dtype, "extra_weight_bits": bits}
    opt = Target("torch", "cpu").build(lp.AdamW, [torch.ones(4096)], dtype, **options)
    spoiled = torch.arange(4096) % 3 == 0
    with NvidiaNans():
        for grad in (torch.where(spoiled, math.nan, 1.0), torch.full((4096,), 1e4)):
            step(opt, [grad])
    for values in (*params_of(opt), *moments(opt).values()):
        assert torch.equal(values.isnan(), spoiled)


@HALVES
@pytest.mark.parametrize(("root", "positive"), [(False, False), (False, True), (True, True)])
@given(values=st.lists(floats, min_size=1, max_size=8))
def test_a_round_trip_is_close_finite_and_keeps_positives(dtype, root, positive, values):
    values = torch.tensor(values).abs() if positive else torch.tensor(values)
    buffer = Buffer("moment", "", Role.DIVISOR if positive else Role.MEAN)
    stored = Stored.of_floats(buffer, values).convert(Scaled16(buffer, dtype, root))
    back = stored.elements.double() ** (2 if root else 1) / stored.scale
    assert stored.decode().isfinite().all()
    torch.testing.assert_close(stored.decode(), back.float(), rtol=2**-22, atol=2.0**-149)
    if positive:
        assert torch.equal(stored.elements > 0, values > 0)
    have, want = (back.sqrt(), values.double().sqrt()) if root else (back, values.double())
    floor = want.abs().max() * 2.0**-36 if dtype == torch.float16 else 2.0**-133
    assert ((have - want).abs() <= want.abs() * torch.finfo(dtype).eps / 2 * 1.001 + floor).all()


def test_fp32_second_moments_of_a_wide_range_are_imported():
    p = torch.zeros(1000, requires_grad=True)
    stock = torch.optim.AdamW([p])
    step(stock, [torch.ones(1000)])
    wide = stock.state[p]["exp_avg_sq"] = torch.logspace(-20, -2, 1000)
    opt = lp.AdamW([p], moment_dtype="fp16")
    opt.load_state_dict(stock.state_dict())
    back = opt.moments(p)["moment2"]
    torch.testing.assert_close(back, wide, rtol=0.01, atol=0)
    torch.testing.assert_close(back[wide > 1e-18], wide[wide > 1e-18], rtol=2**-10, atol=0)
