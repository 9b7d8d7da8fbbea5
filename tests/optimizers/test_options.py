"""The storage options, the variables, and bad input to constructors and steps."""

import pytest
import torch

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import (
    Target,
    assert_same,
    params_of,
    run_python,
    snapshot,
    step,
    stored,
    train,
    training,
)


def param(dtype=torch.float32):
    return torch.ones(3, 3, dtype=dtype, requires_grad=True)


def buffers(opt, index=0):
    state = train(opt, 1).state[params_of(opt)[index]]
    return {key: value.dtype for key, value in stored(state).items() if value.ndim}


@pytest.mark.parametrize(
    ("spellings", "dtype"),
    [
        (["fp16", "FP16", "float16", "half", "torch.Float16", torch.float16], torch.float16),
        (["bf16", "BFloat16", torch.bfloat16], torch.bfloat16),
        (["fp32", "float32", "float", torch.float32], torch.float32),
    ],
)
def test_spellings(spellings, dtype):
    for spelling in spellings:
        assert buffers(lp.AdamW([param()], moment_dtype=spelling))["moment1"] == dtype


def test_group_beats_constructor_beats_our_variable_beats_paddles(monkeypatch):
    monkeypatch.setenv("xpu_adamw_moment_dtype", "fp16")
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "")
    assert buffers(lp.AdamW([param()]))["moment1"] == torch.float16
    assert buffers(lp.Lion([param()]))["moment1"] == torch.float32
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "bf16")
    assert buffers(lp.Adam([param()]))["moment1"] == torch.bfloat16
    groups = [
        {"params": [param()], "moment_dtype": None},
        {"params": [param()], "moment_dtype": torch.half},
    ]
    opt = lp.AdamW(groups, moment_dtype="fp32")
    assert [buffers(opt, i)["moment1"] for i in (0, 1)] == [torch.float32, torch.float16]


@every_optimizer
def test_the_variable_is_read_at_construction(case, monkeypatch):
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "fp16")
    opt = case.cls([param()], **case.options, backend="torch")
    monkeypatch.setenv("LOWPREC_MOMENT_DTYPE", "bf16")
    opt.add_param_group({"params": [param()]})
    assert torch.float16 in buffers(opt, 1).values()


@pytest.mark.parametrize(
    ("weight", "options", "second", "dtype"),
    [
        (torch.float32, {}, "moment2", torch.float32),
        (torch.float64, {}, "moment2", torch.float64),
        (torch.bfloat16, {}, "moment2", torch.bfloat16),
        (torch.float16, {}, "moment2_root", torch.float16),
        (
            torch.float32,
            {"moment_dtype": "fp16", "second_moment": "linear"},
            "moment2",
            torch.float16,
        ),
        (
            torch.float32,
            {"moment_dtype": "bf16", "second_moment": "root"},
            "moment2_root",
            torch.bfloat16,
        ),
        (torch.float32, {"second_moment": "root"}, "moment2_root", torch.float32),
    ],
)
def test_layouts(target, weight, options, second, dtype):
    opt = target.build(lp.AdamW, [torch.ones(40)], weight, **options)
    grad = torch.linspace(1, 2, 40).to(weight)
    step(opt, [grad])
    state = {
        k: v.cpu() for k, v in stored(opt.state[params_of(opt)[0]]).items() if not k.startswith("_")
    }
    assert state.keys() == {"step", "moment1", "moment1_scale", second, "moment2_scale"}
    assert state["moment1"].dtype == state[second].dtype == dtype
    assert (state["moment2_scale"].dtype, state["moment2_scale"].shape) == (torch.float32, ())
    decoded = state[second].double() ** (2 if "root" in second else 1) / state["moment2_scale"]
    torch.testing.assert_close(
        decoded, 0.001 * grad.double() ** 2, rtol=3 * torch.finfo(dtype).eps + 1e-15, atol=0
    )


def test_state_is_four_bytes_a_parameter():
    opt = train(lp.AdamW([torch.ones(1000, 100, requires_grad=True)], moment_dtype="fp16"), 1)
    size = sum(t.untyped_storage().nbytes() for t in opt.state_dict()["state"][0].values())
    assert 4 * 100_000 <= size <= 4 * 100_000 + 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moment_dtype": "fp8"}, "moment_dtype: 'fp8'.*'fp16', 'bf16' or 'fp32'"),
        ({"moment_dtype": torch.float64}, "torch.float64.*'fp16'"),
        ({"moment_dtype": 16}, "16.*'fp16'"),
        ({"second_moment": "log"}, "'log'.*'root' or 'linear'"),
        ({"extra_weight_bits": 4}, "4.*0, 8 or 16"),
        ({"extra_weight_bits": False}, "False.*0, 8 or 16"),
        ({"capturable": True}, "capturable=True"),
        ({"differentiable": True}, "differentiable=True"),
        ({"backend": "cuda"}, "backend"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        lp.AdamW([param()], **options)
    opt = lp.AdamW([param()])
    with pytest.raises(ValueError, match=message):
        opt.add_param_group({"params": [param()], **options})
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize(
    ("variable", "choice"),
    [
        ("LOWPREC_MOMENT_DTYPE", "bf16"),
        ("xpu_adamw_moment_dtype", "bf16"),
        ("LOWPREC_BACKEND", "numba"),
    ],
)
def test_a_wrong_variable_is_named(variable, choice, monkeypatch):
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ValueError, match=f"{variable}: 'fast'.*'{choice}'"):
        lp.AdamW([param()])


def test_backends(monkeypatch):
    cpu = torch.device("cpu")
    assert lp.AdamW([param()]).active_backends == {}
    assert train(lp.AdamW([param()], foreach=True, fused=True), 1).active_backends == {cpu: "numba"}
    monkeypatch.setenv("LOWPREC_BACKEND", "torch")
    source = train(lp.AdamW([param()]), 1)
    assert source.active_backends == {cpu: "torch"}
    opt = lp.AdamW([param()], backend="auto")
    opt.load_state_dict(source.state_dict())
    assert train(opt, 1).active_backends == {cpu: "numba"}


def test_without_llvmlite_auto_warns_once_and_a_named_backend_raises():
    result = run_python("""
        import sys, warnings, pytest, torch, lowprec_optim as lp
        assert "llvmlite" not in sys.modules
        sys.modules["llvmlite"] = None
        p = torch.ones(2, 2, requires_grad=True)
        p.grad = torch.ones(2, 2)
        for cls in (lp.AdamW, lp.Adafactor):
            opt = cls([p], backend="numba")
            with pytest.raises(RuntimeError, match="'numba' backend cannot run"):
                opt.step()
            assert not opt.state and (p == 1).all()
        opt = lp.AdamW([p])
        with pytest.warns(RuntimeWarning, match="numba") as caught:
            opt.step()
            opt.param_groups[0]["amsgrad"] = True
            opt.step()
        assert len(caught) == 1 and set(opt.active_backends.values()) == {"torch"}
    """)
    assert result.returncode == 0, result.stderr


@every_optimizer
def test_complex_parameters_and_sparse_gradients_are_refused(case):
    if case.name not in ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad"):
        with pytest.raises(ValueError, match="complex"):
            case.cls([param(torch.complex64)])
    if case.name in ("SGD", "Adagrad"):
        return
    opt = training(case.cls([param(), param()], **case.options))
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match="sparse gradients"):
        step(opt, [torch.ones(3, 3), torch.eye(3).to_sparse()])
    assert_same(opt, before)
    assert not opt.state


def test_options_may_change_between_steps():
    opt, stock = lp.AdamW([param()], lr=0.1), torch.optim.AdamW([param()], lr=0.1)
    train(opt, 3).param_groups[0]["moment_dtype"] = "fp16"
    assert opt.state_dict()["state"][0]["moment2_root"].dtype == torch.float16
    train(opt, 3, first=4).param_groups[0]["amsgrad"] = True
    torch.testing.assert_close(params_of(opt), params_of(train(stock, 6)), rtol=0, atol=1e-3)
    opt.load_state_dict(opt.state_dict())
    assert buffers(opt).keys() == {"moment1", "moment2_root", "moment2_max_root"}


@every_optimizer
def test_foreach_and_fused_change_nothing(case):
    plain, flagged = (
        train(case.build(Target("auto", "cpu"), moment_dtype="fp16", **flags), 3)
        for flags in ({}, {"foreach": True, "fused": True})
    )
    assert_same(flagged, plain, ("weights", "state"))
    assert torch.float16 in {
        value.dtype for value in stored(flagged.state[params_of(flagged)[0]]).values()
    }
    assert flagged.active_backends == plain.active_backends == {torch.device("cpu"): "numba"}


def test_groups_as_users_leave_them_can_be_saved(tmp_path):
    opt = train(lp.Lion([{"params": [param()], "eps": 1e-8}]), 1)
    opt.param_groups[0]["moment_dtype"] = torch.float16
    lp.save(opt, tmp_path / "f")
    lp.load(new := lp.Lion([param()]), tmp_path / "f")
    assert buffers(new) == {"moment1": torch.float16}
    with pytest.raises(ValueError, match=r"\['amsgrad'\] of another optimizer"):
        lp.Lion([{"params": [param()], "amsgrad": False}])


def test_extra_bits_in_a_checkpoint_do_not_fit_fp16_weights():
    saved = train(lp.SGD([param(torch.bfloat16)], extra_weight_bits=16), 1).state_dict()
    with pytest.raises(lp.CheckpointError, match=r"param_0.*needs bf16 weights"):
        lp.SGD([param(torch.float16)]).load_state_dict(saved)


def test_a_subclass_keeps_its_own_attributes_for_clipping():
    class Own(lp.SGD):
        def __init__(self, params):
            self.max_grad_norm, self.grad_norm = -1, "unknown"
            super().__init__(params, lr=1)

    opt = Own([p := torch.zeros(3, requires_grad=True)])
    opt.max_grad_norm = 0.5
    step(opt, [torch.ones(3)])
    assert (opt.max_grad_norm, opt.grad_norm, p.tolist()) == (0.5, "unknown", [-1] * 3)


def test_optim_bits_of_a_group_chooses_its_format():
    first, second = (torch.ones(64, 64, requires_grad=True) for _ in "ab")
    opt = lp.AdamW(
        [{"params": [first]}, {"params": [second], "optim_bits": 32}], moment_dtype="int8"
    )
    first.grad, second.grad = torch.ones(64, 64), torch.ones(64, 64)
    opt.step()
    assert [opt.state[p]["moment1"].dtype for p in (first, second)] == [torch.int8, torch.float32]
    opt.param_groups[0]["optim_bits"] = 32
    with pytest.raises(ValueError, match=r"optim_bits.*Set its moment_dtype"):
        opt.step()
    with pytest.raises(ValueError, match="both optim_bits=8 and moment_dtype='bf16'"):
        lp.AdamW([{"params": [first], "optim_bits": 8, "moment_dtype": "bf16"}])
    with pytest.raises(ValueError, match="Choose 8 or 32"):
        lp.AdamW([{"params": [first], "optim_bits": 16}])
