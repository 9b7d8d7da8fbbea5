import math
import resource
import signal

import pytest
import torch

import lowprec_optim as lp

from ..family import BY_NAME, every_optimizer
from ..helpers import Target, assert_same, error, moments, params_of, randn, step, train, weights

CPU = Target("torch", "cpu")
ADAMW = BY_NAME["AdamW"]


def load(opt, path):
    if path.suffix == ".pt":
        opt.load_state_dict(torch.load(path, weights_only=True))
    else:
        lp.load(opt, path)
    return opt


@every_optimizer
@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("fp32", "fp16", "b.safetensors"),
        ("fp16", "bf16", "b.pt"),
        ("fp16", "fp32", "b.safetensors"),
        ("fp16", "fp16", "b.pt"),
    ],
)
def test_it_equals_loading_into_the_other_format(case, old, new, name, tmp_path):
    lp.save(train(case.build(CPU, moment_dtype=old), 3), source := tmp_path / "a.safetensors")
    lp.convert(source, tmp_path / name, new)
    direct = load(case.build(CPU, moment_dtype=new), source)
    assert_same(load(case.build(CPU), tmp_path / name), direct)


@every_optimizer
def test_from_the_stock_class_and_back(case, tmp_path):
    pytest.importorskip(case.stock)
    stock = train(case.build_stock(randn(case.shapes), **case.options), 3)
    torch.save(stock.state_dict(), tmp_path / "a.pt")
    lp.convert(tmp_path / "a.pt", tmp_path / "b.safetensors", "fp32")
    lp.convert(tmp_path / "b.safetensors", tmp_path / "c.pt", "torch")
    back = load(case.build_stock(params_of(stock), **case.options), tmp_path / "c.pt")
    assert torch.equal(weights(train(back, 2, first=4)), weights(train(stock, 2, first=4)))


@pytest.mark.parametrize(("to", "bound"), [("fp16", 2**-10 + 2**-22), ("bf16", 2**-8)])
def test_wide_second_moments_keep_their_precision(to, bound, tmp_path):
    grad = torch.logspace(-6, 0.5, 300)
    grad[7] = math.nan
    stock = ADAMW.build_stock([grad])
    step(stock, [grad])
    shares = []
    lp.convert(stock.state_dict(), tmp_path / "a", to, progress=shares.append)
    converted = moments(load(CPU.build(lp.AdamW, [grad]), tmp_path / "a"))["moment2"]
    (state,) = stock.state.values()
    torch.testing.assert_close(converted, state["exp_avg_sq"], rtol=bound, atol=0, equal_nan=True)
    assert shares == [0, 0.25, 0.5, 0.75, 1]


def test_extra_weight_bits_are_kept_or_their_loss_is_told(tmp_path):
    opt = train(ADAMW.build(CPU, torch.bfloat16, extra_weight_bits=8), 3)
    for name in ("a.safetensors", "a.pt"):
        lp.convert(opt.state_dict(), tmp_path / name, "bf16")
        assert_same(load(ADAMW.build(CPU, torch.bfloat16), tmp_path / name), opt, ["state"])
    with pytest.warns(UserWarning, match="extra weight bits"):
        lp.convert(opt.state_dict(), tmp_path / "b.pt", "torch")


def test_a_file_is_replaced_only_by_force_even_by_itself(tmp_path):
    opt = train(ADAMW.build(CPU), 3)
    lp.save(opt, path := tmp_path / "a.safetensors")
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="force"):
        lp.convert(path, path, "fp16")
    assert path.read_bytes() == before
    lp.convert(path, path, torch.float16, force=True)
    assert (
        0
        < error(moments(load(ADAMW.build(CPU), path))["moment1"], moments(opt)["moment1"])
        < 2**-11
    )


@pytest.mark.parametrize(("name", "to"), [("b.safetensors", "fp16"), ("b.pt", "torch")])
def test_a_failed_write_leaves_the_old_file(name, to, tmp_path):
    state = train(ADAMW.build(CPU), 1).state_dict()
    (path := tmp_path / name).write_text("old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    assert handler == signal.SIG_IGN
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            lp.convert(state, path, to, force=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_refusals_write_nothing(tmp_path):
    state = train(ADAMW.build(CPU, moment_dtype="fp16"), 1).state_dict()
    torch.save({"model": {"w": torch.ones(1)}, "optimizer": state}, bundle := tmp_path / "all.pt")
    before = bundle.read_bytes()
    for source, name, to, message in [
        (state, "a", "fp8", "Invalid to"),
        (state, "a", None, "Invalid to"),
        (state, "a.safetensors", "torch", r"\.pt"),
        ({**state, "param_0_moment1_0.SCALE_VALUE": 1e-37}, "a", "fp32", "infinite"),
        (bundle, "all.pt", "bf16", "would be lost"),
    ]:
        with pytest.raises(ValueError, match=message):
            lp.convert(source, tmp_path / name, to, force=True)
    assert (bundle.read_bytes(), list(tmp_path.iterdir())) == (before, [bundle])


def test_extra_weight_bits_are_not_destroyed_in_place(tmp_path):
    param = torch.randn(8, 8).bfloat16().requires_grad_()
    torch.save(train(lp.AdamW([param], extra_weight_bits=8), 2).state_dict(), tmp_path / "o.pt")
    before = (tmp_path / "o.pt").read_bytes()
    with pytest.raises(ValueError, match="would destroy them"):
        lp.convert(tmp_path / "o.pt", tmp_path / "o.pt", "torch", force=True)
    assert (tmp_path / "o.pt").read_bytes() == before
