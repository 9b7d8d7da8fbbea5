"""What `inspect` says about memory and about 8-bit moments."""

import pytest
import torch

import lowprec_optim as lp

from ...helpers import params_of, stored
from .test_report import calm, stepped


def lines(report):
    return [" ".join(line.split()) for line in str(report).splitlines()]


def test_totals():
    report = lp.inspect(stepped(calm()))
    assert (len(report), report.bytes, report.bytes_saved) == (8, 2048, 2048)
    assert lines(report)[:9] == [
        "AdamW at step 1: 8 moments in fp16.",
        "No tensor is in trouble.",
        "",
        "memory here with torch change",
        "weights 2.05 kB 2.05 kB",
        "gradients 2.05 kB 2.05 kB",
        "state 2.05 kB 4.1 kB -50%",
        "total 6.14 kB 8.19 kB -25%",
        "bytes a parameter 12.00 16.00",
    ]
    assert report.findings == []
    assert lp.inspect(stepped(calm(), torch.optim.AdamW)).bytes_saved == 0


@pytest.mark.parametrize(
    ("options", "saved", "words"),
    [
        ({}, 0, "state 2.05 kB 2.05 kB"),
        ({"extra_weight_bits": 16}, -1024, "state 3.07 kB 2.05 kB +50%"),
    ],
)
def test_on_bf16_weights_16_bit_moments_save_nothing(options, saved, words):
    opt = stepped(calm(), dtype=torch.bfloat16, **options)
    report, stock = lp.inspect(opt), stepped(calm(), torch.optim.AdamW, torch.bfloat16)
    held = [
        sum(t.nbytes for state in each.state.values() for t in stored(state).values() if t.ndim)
        for each in (opt, stock)
    ]
    assert report.memory == {"weights": 1024, "gradients": 1024, "state": held[0]}
    assert report.torch_memory == {"weights": 1024, "gradients": 1024, "state": held[1]}
    assert (report.bytes, report.bytes_saved) == (held[0], saved)
    assert words in lines(report)
    assert ("The state includes 1.02 kB of extra weight bits." in lines(report)) == bool(saved)
    assert lp.inspect(stock.state_dict()).bytes_saved == 0


def test_memory_of_frozen_weights_of_steps_in_backward_and_of_checkpoints():
    opt = stepped({**calm(2), "large": torch.ones(1000)})
    opt.add_param_group({"params": [("frozen", torch.ones(50))]})
    assert lp.inspect(opt).memory == {"weights": 5224, "gradients": 5024, "state": 5024}
    assert lp.inspect(opt, "layer0*").memory == {"weights": 512, "gradients": 512, "state": 512}
    opt.step_in_backward()
    report = lp.inspect(opt)
    assert (report.memory["gradients"], report.torch_memory["gradients"]) == (4000, 5024)
    report = lp.inspect(opt.state_dict())
    assert report.memory == {"weights": None, "gradients": None, "state": 5024}
    assert "for fp32 weights" in str(report)


def test_8_bit_rows_have_no_range_and_others_say_why_they_are_not():
    grads = {"large": torch.randn(64, 128), "small": torch.randn(9), "thin": torch.randn(999, 8)}
    opt = stepped(grads, moment_dtype="int8")
    report = lp.inspect(opt)
    frame = report.to_pandas().set_index(["param", "moment"])
    for row in report.to_records()[:2]:
        assert (row["dtype"], row["zero_fraction"] < 0.01, row["why_not_int8"]) == (
            "int8",
            True,
            None,
        )
        assert row["headroom_bits"] is row["subnormal_fraction"] is row["floor_fraction"] is None
        assert row["absmax"] == pytest.approx(
            opt.moments(params_of(opt)[0])[row["moment"]].abs().max()
        )
    assert frame.loc["small", "moment1"]["why_not_int8"] == "under 4,096 elements"
    assert "fp16 instead of int8 for 2 moments: rows under 32 elements" in str(report)
    assert report.bytes == sum(
        t.nbytes for s in opt.state.values() for t in stored(s).values() if t.ndim
    )
    assert report.findings == [] and report.plot()._repr_png_()


def test_gradients_that_accumulate_in_backward_all_count():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))
    opt = lp.AdamW(model.parameters())
    handle = opt.step_in_backward()
    with handle.paused():
        model(torch.ones(8)).sum().backward()
    held = sum(param.grad.nbytes for param in model.parameters())
    model(torch.ones(8)).sum().backward()
    opt.step()
    assert lp.inspect(opt).memory["gradients"] == held == 4 * 256
