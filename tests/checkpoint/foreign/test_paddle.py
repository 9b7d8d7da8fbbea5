"""The files in data/paddle were written by Paddle 3.3.1."""

import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import lowprec_optim as lp

from ...helpers import DATA, assert_same, flat, params_of, snapshot, step, train, weights

PADDLE = DATA / "paddle"
WEIGHT = "linear_0.w_0"


def read(name):
    contents = pickle.loads((PADDLE / name).read_bytes())
    contents.pop("StructuredToParameterName@@", None)
    return contents


def create(dtype=torch.float32, device="cpu", **options):
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)).to(device, dtype)
    return model, lp.AdamW(model.named_parameters(), **{"backend": "torch", **options})


def steps_of(opt):
    return [int(opt.state[param]["step"]) for param in params_of(opt)]


def with_powers(beta1_power, beta2_power, dtype=np.float32):
    state = read("adamw.pdopt")
    for key in state:
        if "pow_acc" in key:
            state[key] = np.array([beta1_power if "beta1" in key else beta2_power], dtype)
    return state


def multiplied_up(beta, steps):
    power = beta = np.float32(beta)
    for _ in range(steps):
        power *= beta
    return power


@pytest.mark.parametrize("as_dict", [False, True])
def test_it_continues_as_paddle_did(as_dict, target):
    run = np.load(PADDLE / "adamw.npz")
    (probe,) = target.params([torch.zeros(1)])
    model, opt = create(device=probe.device, backend=target.backend)

    def tensors(kind, t):
        return {name: torch.from_numpy(run[f"{kind}/{t}/{name}"].T) for name in model.state_dict()}

    model.load_state_dict(tensors("weight", 1))
    lp.load_paddle(opt, read("adamw.pdopt") if as_dict else PADDLE / "adamw.pdopt", model)
    for t in range(2, 7):
        opt.param_groups[0]["lr"] = float(run[f"lr/{t}"])
        step(opt, tensors("grad", t).values())
        assert (weights(opt) - flat(tensors("weight", t).values())).abs().max() < 5e-6


def test_many_layers_with_amsgrad_after_beta1s_power_ran_out():
    """See make_mixed.py. The square Linear is transposed, and the square Embedding is not."""
    model = nn.Sequential(
        *(nn.Embedding(3, 3), nn.Linear(3, 3), nn.Conv2d(2, 2, 2), nn.ConvTranspose2d(2, 3, 2)),
        *(nn.LayerNorm([2, 3]), nn.BatchNorm2d(2), nn.GroupNorm(1, 2), nn.Bilinear(2, 2, 2)),
    )
    run, params = np.load(PADDLE / "mixed.npz"), list(model.parameters())

    def tensors(key):
        parts = torch.from_numpy(run[key]).split([param.numel() for param in params])
        parts = [part.view_as(param) for part, param in zip(parts, params, strict=True)]
        return [parts[0], parts[1].T, *parts[2:]]

    for param, value in zip(params, tensors("weight/900"), strict=True):
        param.detach().copy_(value)
    opt = lp.AdamW(params, lr=0.01, amsgrad=True, backend="torch")
    lp.load_paddle(opt, PADDLE / "mixed.pdopt", model)
    assert steps_of(opt) == [300] + [900] * (len(params) - 1)

    written, exported = read("mixed.pdopt"), lp.to_paddle_state_dict(opt, model)
    assert written.keys() - exported.keys() == {"LR_Scheduler"}
    for key, value in exported.items():
        np.testing.assert_allclose(value, written[key], rtol=0, atol=2.0**-126, strict=True)

    for t in range(901, 906):
        step(opt, tensors(f"grad/{t}"))
    assert (weights(opt) - flat(tensors("weight/905"))).abs().max() < 5e-6


@pytest.mark.parametrize(("scale", "divisor"), [(0.75, 0.75), (-1.0, 1), (None, 1)])
def test_scales(scale, divisor):
    state, key = read("with_scale_keys.pdopt"), f"{WEIGHT}_moment2_0"
    state[key + ".SCALE_VALUE"] = scale
    model, opt = create(moment_dtype="fp16", second_moment="linear")
    lp.load_paddle(opt, {k: v for k, v in state.items() if v is not None}, model)
    stored = torch.from_numpy(state[key][1].T)
    assert torch.equal(opt.state[model[0].weight]["moment2"], stored)
    assert torch.equal(opt.moments(model[0].weight)["moment2"], (stored.double() / divisor).float())
    assert steps_of(opt) == [1] * 4


def test_bf16_moments_come_as_uint16():
    state, value = read("adamw.pdopt"), torch.randn(4, 5).bfloat16()
    state[f"{WEIGHT}_moment1_0"] = value.view(torch.uint16).numpy()
    model, opt = create()
    lp.load_paddle(opt, state, model)
    assert torch.equal(opt.moments(model[0].weight)["moment1"], value.T.float())


@pytest.mark.parametrize(
    ("dtype", "bits", "bound"),
    [(torch.float32, 0, 0), (torch.bfloat16, 16, 0), (torch.bfloat16, 8, 2**-16)],
)
def test_master_weights(dtype, bits, bound):
    state, master = read("master_bf16.pdopt"), torch.randn(4, 5)
    state["master_weights"][WEIGHT] = ("name", master.numpy())
    model, opt = create(dtype, extra_weight_bits=bits)
    lp.load_paddle(opt, state, model)
    loaded = lp.master_weights(opt, model)["0.weight"]
    torch.testing.assert_close(loaded, master.T, rtol=bound, atol=0)
    assert steps_of(opt) == [0] * 4


def test_master_weights_that_bf16_holds_need_no_extra_bits():
    model, opt = create(torch.bfloat16)
    lp.load_paddle(opt, PADDLE / "master_bf16.pdopt", model)
    bits = torch.from_numpy(read("master_bf16.pdparams")["0.weight"])
    assert torch.equal(model[0].weight, bits.view(torch.bfloat16).T)
    assert opt.param_groups[0]["extra_weight_bits"] is None


def with_master(master):
    state = read("master_bf16.pdopt")
    state["master_weights"][WEIGHT] = master
    return state


@pytest.mark.parametrize("bits", [None, 0])
def test_master_weights_are_rounded_only_on_request(bits):
    (model, opt), master = create(torch.bfloat16, extra_weight_bits=bits), torch.randn(4, 5)
    lp.load_paddle(opt, with_master(master), model)
    expected = master if bits is None else master.bfloat16().float()
    assert torch.equal(lp.master_weights(opt, model)["0.weight"], expected.T)


def test_master_weights_that_fp16_cannot_hold_are_refused():
    model, opt = create(torch.float16)
    before = snapshot(opt)
    with pytest.raises(lp.CheckpointError, match="cannot hold Paddle's master weight"):
        lp.load_paddle(opt, with_master(torch.randn(4, 5)), model)
    assert_same(opt, before)


def test_16_bit_weights_go_there_and_back():
    options = {"moment_dtype": "fp32", "extra_weight_bits": 16}
    (model, opt), (other_model, other) = (create(torch.bfloat16, **options) for _ in range(2))
    state = lp.to_paddle_state_dict(train(opt, 3), model)
    assert state.keys() == read("master_bf16.pdopt").keys()
    lp.load_paddle(other, state, other_model)
    assert_same(other, opt)


def test_export_decodes_copies_and_fills_in_what_has_not_stepped():
    model, opt = create(moment_dtype="fp16")
    model[1].bias.requires_grad_(False)
    step(opt, [torch.randn(5, 4), None, torch.randn(3, 5), None])
    state = lp.to_paddle_state_dict(opt, model)
    assert len(opt.state) == 2
    assert np.array_equal(state[f"{WEIGHT}_moment2_0"].T, opt.moments(model[0].weight)["moment2"])
    assert not state["linear_0.b_0_moment1_0"].any()
    assert state["linear_0.b_0_beta1_pow_acc_0"] == np.float32(0.9)
    assert not any(key.startswith("linear_1.b_0") for key in state)
    lp.load_paddle(opt, state, model)
    assert params_of(opt)[3] not in opt.state


@pytest.mark.parametrize(
    ("betas", "steps"),
    [((0.9, 0.999), n) for n in (0, 827, 828, 829, 5000, 87000)]
    + [((0.9, 0.9999), 400_000), ((0.99, 0.9), 3000), ((0.0, 0.95), 12)],
)
def test_the_step_count(betas, steps):
    model, opt = create(betas=betas)
    for power in (multiplied_up, lambda beta, t: beta ** (t + 1)):
        lp.load_paddle(opt, with_powers(*(power(beta, steps) for beta in betas)), model)
        assert steps_of(opt) == [steps] * 4


@pytest.mark.parametrize(
    "state",
    [
        with_powers(multiplied_up(0.9, 2000), multiplied_up(0.999, 100_000)),
        with_powers(0, 0),
        with_powers(0.81, 0.998, np.float16),
        with_powers(0, multiplied_up(0.99, 1000)),
        with_powers(0.9**2, 0.95**2),
        with_powers(np.nan, np.nan),
        {key: value for key, value in read("adamw.pdopt").items() if "pow" not in key},
    ],
    ids=["stuck", "zero", "16 bits", "other betas, late", "other betas", "nan", "absent"],
)
def test_an_unknown_step_count_must_be_given(state):
    model, opt = create()
    with pytest.raises(lp.CheckpointError, match="step="):
        lp.load_paddle(opt, state, model)
    assert not opt.state
    lp.load_paddle(opt, state, model, step=100_000)
    assert steps_of(opt) == [100_000] * 4


def test_a_step_that_contradicts_the_file_is_told():
    model, opt = create()
    with pytest.warns(UserWarning, match="of step 1"):
        lp.load_paddle(opt, PADDLE / "adamw.pdopt", model, step=7)
    assert steps_of(opt) == [7] * 4


def test_other_names_come_from_the_optimizer():
    model, opt = create()
    state = {k.replace("linear_1", "linear_7"): v for k, v in read("adamw.pdopt").items()}
    with pytest.raises(lp.CheckpointError, match="linear_7"):
        lp.load_paddle(opt, state, model)
    opt = lp.AdamW([(k.replace("linear_1", "linear_7"), p) for k, p in lp.paddle_names(model)])
    lp.load_paddle(opt, state, model)
    assert np.array_equal(
        opt.moments(model[1].weight)["moment1"].T, state["linear_7.w_0_moment1_0"]
    )


MASTER = f"{WEIGHT}_fp32_master_0"


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({f"{MASTER}_moment1_0": np.zeros((5, 4), np.float32)}, "transpose"),
        ({f"{MASTER}_moment1_0": np.zeros((4, 5), np.int32)}, "int32"),
        ({f"{MASTER}_moment1_0": "text"}, "array"),
        ({f"{MASTER}_moment2_0": None}, "moment2_0' is missing"),
        ({f"{MASTER}_moment2_max_0": np.zeros((4, 5), np.float32)}, "amsgrad=True"),
        ({f"{MASTER}_moment1_1": np.zeros((4, 5), np.float32)}, "second moment1"),
        ({f"{MASTER}_velocity_0": np.zeros((4, 5), np.float32)}, "another optimizer"),
        ({f"{MASTER}_moment1_0.SCALE_VALUE": np.nan}, "nan"),
        ({f"{MASTER}_moment3_0.SCALE_VALUE": 1.0}, "nearest"),
        (
            {f"{MASTER}_moment1_0": np.full((4, 5), 9e9), f"{MASTER}_moment1_0.SCALE_VALUE": 1e-37},
            "infinite",
        ),
        ({"master_weights": {WEIGHT: np.zeros(20, np.float32)}}, "shape"),
        ({k: None for k in read("master_bf16.pdopt") if "1.b" in k or "weights" in k}, "nothing"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(edits, message):
    model, opt = create()
    before = snapshot(train(opt, 1))
    state = {k: v for k, v in (read("master_bf16.pdopt") | edits).items() if v is not None}
    with pytest.raises(lp.CheckpointError, match=message):
        lp.load_paddle(opt, state, model)
    assert_same(opt, before)


def test_an_optimizer_that_does_not_fit():
    model, _ = create()
    for opt, message in [
        (lp.AdamW(model.parameters(), amsgrad=True), "amsgrad=False"),
        (lp.Lion(model.parameters()), "Lion"),
        (create()[1], "not in the model"),
        (lp.AdamW(model[0].parameters()), "linear_1"),
    ]:
        with pytest.raises(ValueError, match=message):
            lp.load_paddle(opt, PADDLE / "adamw.pdopt", model)


def test_the_unpickler_allows_only_arrays(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (model, opt), path = create(), tmp_path / "a.pdopt"
    for contents, message in [
        (pickle.dumps({"x": MakesFolder()}), "mkdir"),
        (pickle.dumps({"x": np.load}), "load"),
        (pickle.dumps(read("adamw.pdopt"), protocol=2), "protocol=4"),
        (pickle.dumps([1]), "not a dict"),
        (pickle.dumps({}), "before any step"),
        ((PADDLE / "adamw.pdopt").read_bytes()[:700], "cut short"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(lp.CheckpointError, match=message):
            lp.load_paddle(opt, path, model)
    assert not (tmp_path / "made").exists()
    # What numpy 1 wrote.
    path.write_bytes(pickle.dumps(read("adamw.pdopt"), 3).replace(b"numpy._core", b"numpy.core"))
    lp.load_paddle(opt, path, model)
    assert steps_of(opt) == [1] * 4


def test_an_xpu_moment_of_zeros_has_the_scale_inf():
    model = torch.nn.Linear(2, 3)
    opt = train(lp.AdamW(lp.paddle_names(model), moment_dtype="fp16"), 2)
    key = "linear_0.b_0_moment1_0"
    saved = lp.to_paddle_state_dict(opt, model) | {f"{key}.SCALE_VALUE": float("inf")}
    with pytest.raises(lp.CheckpointError, match="inf"):
        lp.load_paddle(opt, saved, model)
    lp.load_paddle(opt, saved | {key: saved[key] * 0}, model)
    assert not opt.moments(model.bias)["moment1"].any()
