"""Centered RMSprop, whose gradients' mean can be far larger than their deviation."""

import pytest
import torch

import lowprec_optim as lp

from ..helpers import error, moments, params_of, step

RATIOS = torch.tensor([0.0, 2, 5, 17, 30])[:, None]
DEVIATIONS = torch.tensor([1.0, 1, 1, 1, 1.08])[:, None]  # 32.4 is where bf16 is coarsest.


def updates(opt, steps, first=0):
    (p,), made = params_of(opt), []
    for number in range(first, first + steps):
        torch.manual_seed(number)
        p.data.zero_()
        step(opt, [DEVIATIONS * (RATIOS + torch.randn(p.shape))])
        made.append(p.detach().to("cpu", torch.float64, copy=True))
    return torch.stack(made, dim=1)


def stock(dtype=torch.float64):
    return torch.optim.RMSprop(
        [torch.zeros(5, 256, dtype=dtype, requires_grad=True)], centered=True
    )


def ours(target, moment_dtype):
    return target.build(lp.RMSprop, [torch.zeros(5, 256)], centered=True, moment_dtype=moment_dtype)


@pytest.mark.long
@pytest.mark.parametrize("moment_dtype", ["fp16", "bf16"])
def test_updates_are_within_3_percent_and_export_to_torch(target, moment_dtype):
    opt, exact, exported = ours(target, moment_dtype), stock(), stock(torch.float32)
    factors = (updates(opt, 1100) / updates(exact, 1100))[:, 900:]
    assert (factors - 1).flatten(1).square().mean(1).sqrt().max() < 0.03
    exported.load_state_dict(lp.to_torch_state_dict(opt))
    assert error(updates(exported, 5, first=1100), updates(exact, 5, first=1100)) < 0.03


@pytest.mark.long
def test_torchs_state_is_centered_before_it_is_rounded(target, tmp_path):
    exact, loaded, converted = stock(), ours(target, "bf16"), ours(target, None)
    updates(exact, 900)
    loaded.load_state_dict(exact.state_dict())
    lp.convert(exact.state_dict(), tmp_path / "f", "bf16")
    lp.load(converted, tmp_path / "f")
    (state,) = exact.state.values()
    assert error(moments(loaded)["moment2"], state["square_avg"]) < 0.01
    expected = updates(exact, 3, first=900)
    for opt in (loaded, converted):
        assert error(updates(opt, 3, first=900), expected) < 0.01


def test_centering_can_be_switched_off(target):
    opt, exact = ours(target, "fp16"), stock()
    for each in (opt, exact):
        updates(each, 5)
        each.param_groups[0]["centered"] = False
    assert error(updates(opt, 3, first=5), updates(exact, 3, first=5)) < 0.002
