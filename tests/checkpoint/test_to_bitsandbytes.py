"""Going back to bitsandbytes, which resumes the files here. tests/peers has it do so in Trainer."""

import math

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim import cli

from ..helpers import error, moments, params_of, randn, step, train, weights

bnb = pytest.importorskip("bitsandbytes")
SHAPES = [(33, 130), (64, 64), (4095,), ()]


def tensors(shapes=SHAPES):
    return [t.requires_grad_() for t in randn(shapes)]


def trained(cls=lp.AdamW, params=None, **options):
    return train(cls(params or tensors(), backend="torch", **options), 3)


@pytest.fixture
def converted(tmp_path):
    def convert(opt):
        lp.convert(opt.state_dict(), tmp_path / "optimizer.pt", "bitsandbytes", force=True)
        return torch.load(tmp_path / "optimizer.pt", weights_only=True)

    return convert


@pytest.mark.parametrize("moment_dtype", ["int4", "int8", "fp16", "fp32"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"weight_decay": 3.0, "eps": 0.1, "lr": torch.tensor(0.01)}),
        ("Adam", {}),
        ("Lion", {"weight_decay": 3.0}),
        ("Lion", {"weight_decay": 1e-4, "decoupled_weight_decay": True}),
    ],
)
def test_bitsandbytes_takes_our_next_step(name, options, moment_dtype, converted):
    ours = trained(getattr(lp, name), betas=(0.8, 0.9), moment_dtype=moment_dtype, **options)
    theirs = getattr(bnb.optim, f"{name}8bit")(
        [p.detach().clone().requires_grad_() for p in params_of(ours)], lr=1.0
    )
    theirs.load_state_dict(converted(ours))
    start = weights(ours)
    moved, expected = (weights(train(each, 1, first=4)) - start for each in (theirs, ours))
    assert error(moved, expected) < (0.07 if name == "Lion" else 0.015)
    assert [state["step"] for state in theirs.state.values()] == [4] * 4


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_layout_is_the_one_that_its_gpu_kernels_assume(name, dtype, converted):
    """They take bare pointers to what its own first step makes, and run in row-major order."""
    shapes = [*SHAPES, (64, 9, 3, 3), (130, 70), (601, 501)]
    params = [t.to(dtype) for t in randn(shapes)]
    params[4], params[5] = (
        params[4].to(memory_format=torch.channels_last),
        params[5].T.contiguous().T,
    )
    ours = trained(getattr(lp, name), [p.requires_grad_() for p in params], moment_dtype="bf16")
    own = train(getattr(bnb.optim, f"{name}8bit")(tensors(shapes)), 3)
    saved = converted(ours)
    (group,) = saved["param_groups"]
    assert {k: type(v) for k, v in group.items() if v} == {
        k: type(v) for k, v in own.state_dict()["param_groups"][0].items() if v
    }
    assert group.keys() == own.param_groups[0].keys()
    for index, (state, expected) in enumerate(
        zip(saved["state"].values(), own.state.values(), strict=True)
    ):
        assert state.keys() == expected.keys() and type(state.pop("step")) is int
        for key, tensor in state.items():
            like = expected[key]
            assert (tensor.dtype, tensor.shape) == (like.dtype, like.shape)
            assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == like.nbytes
            assert "qmap" not in key or torch.equal(tensor, like)
        for n, moment in enumerate(moments(ours, index).values(), 1):
            found = state[f"state{n}"].flatten()
            if f"qmap{n}" in state:
                blocks = torch.arange(len(found)) // 256
                found = state[f"qmap{n}"][found.int()] * state[f"absmax{n}"][blocks]
            assert error(found, moment.flatten()) < 0.015


def test_each_element_gets_the_nearest_code_but_keeps_its_sign(converted):
    opt, grad = lp.AdamW(tensors([(32, 256)]), backend="torch"), randn([(32, 256)])[0]
    grad *= torch.logspace(-12, 0, 256)
    grad[0], grad[1, :9], grad[2] = 0, 0, 1e-19 * grad[2]
    step(opt, [grad])
    state = converted(opt)["state"][0]
    for n, moment in enumerate(moments(opt).values(), 1):
        table, maxima = state[f"qmap{n}"].double(), state[f"absmax{n}"].double()[:, None]
        assert torch.equal(maxima, moment.abs().amax(1, keepdim=True).double())
        found = table[state[f"state{n}"].int()] * maxima
        assert torch.equal(found.sign(), moment.sign().double())
        gaps = (table[table != 0] * maxima[..., None] - moment[..., None]).abs()
        assert ((found - moment).abs() <= gaps.amin(-1) + 1e-7 * moment.abs()).all()


def test_what_8_bits_would_harm_and_what_the_user_kept_wide_stay_in_32(converted):
    first, second, third, idle = tensors([(64, 64)] * 4)
    groups = [{"params": [first, second, idle]}, {"params": [third], "moment_dtype": "fp32"}]
    opt, grads = lp.AdamW(groups, moment_dtype="bf16", backend="torch"), randn([(64, 64)] * 4)
    grads[1][0, 0], grads[2] = math.inf, None
    step(opt, grads)
    state = converted(opt)["state"]
    found = {key: own["state2"].dtype for key, own in state.items()}
    assert found == {0: torch.uint8, 1: torch.float32, 3: torch.float32}
    assert state[1]["state2"].isfinite().sum() == 4095


@pytest.mark.parametrize("cls", [torch.optim.AdamW, lp.AdamW, lp.Lion])
def test_the_command_line_writes_a_file_that_comes_back(cls, tmp_path):
    opt, ours = train(cls(tensors()), 2), getattr(lp, cls.__name__)
    torch.save(opt.state_dict(), path := tmp_path / "optimizer.pt")
    before, after = (ours(tensors(), moment_dtype="fp32") for _ in "ab")
    before.load_state_dict(opt.state_dict())
    assert cli.main(["convert", str(tmp_path), str(path), "--to", "bitsandbytes", "--force"]) == 0
    after.load_state_dict(torch.load(path))
    assert 0 < error(moments(after)["moment1"], moments(before)["moment1"]) < 0.015


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (lp.AdamW, {"amsgrad": True}, "amsgrad=True"),
        (lp.AdamW, {"maximize": True}, "maximize=True"),
        (lp.Adam, {"weight_decay": 0.1}, "decoupled_weight_decay=False"),
        (lp.RMSprop, {}, "is of RMSprop"),
        (lp.AdEMAMix, {}, "is of AdEMAMix"),
    ],
)
def test_another_algorithm_is_refused_by_name(cls, options, message, converted, tmp_path):
    with pytest.raises(lp.CheckpointError, match=message):
        converted(trained(cls, **options))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("moment_dtype", [None, "fp16", "int4"])
def test_a_complex_parameter_is_refused(moment_dtype, converted, tmp_path):
    param = torch.ones(64, 64, dtype=torch.complex64, requires_grad=True)
    ours = {"moment_dtype": moment_dtype, "backend": "torch"}
    opt = lp.AdamW([param], **ours) if moment_dtype else torch.optim.AdamW([param])
    param.grad = torch.ones_like(param)
    opt.step()
    with pytest.raises(lp.CheckpointError, match="complex parameter"):
        converted(opt)
    assert not list(tmp_path.iterdir())


def test_extra_weight_bits_are_not_lost_in_silence(converted, tmp_path):
    opt = trained(params=[torch.ones(8).bfloat16().requires_grad_()], extra_weight_bits=8)
    with pytest.warns(UserWarning, match="bitsandbytes has no place for extra weight bits"):
        converted(opt)
    torch.save(opt.state_dict(), path := tmp_path / "ours.pt")
    for destination, message in [(path, "would destroy"), (tmp_path / "a.safetensors", r"\.pt")]:
        with pytest.raises(ValueError, match=message):
            lp.convert(path, destination, "bitsandbytes", force=True)
