"""On real torch_xla, judged by its own metrics. `make test-xla` runs these."""

import math

import pytest
import torch

import lowprec_optim as lp

from ..family import CASES, every_optimizer
from ..helpers import (
    Target,
    assert_same,
    error,
    flat,
    moments,
    on_cpu,
    params_of,
    randn,
    run_python,
    step,
    stored,
    train,
    weights,
)

torch_xla = pytest.importorskip("torch_xla")
metrics = pytest.importorskip("torch_xla.debug.metrics")
xm = pytest.importorskip("torch_xla.core.xla_model")

XLA, CPU = Target("auto", "xla"), Target("auto", "cpu")

every_storage = pytest.mark.parametrize(
    ("dtype", "storage"),
    [(torch.float32, {"moment_dtype": "fp16"}), (torch.bfloat16, {"extra_weight_bits": 8})],
    ids=["fp16 moments", "bf16 weights"],
)


def count(name):
    return (metrics.metric_data(name) or (0,))[0]


def scheduled_steps(opt, numbers):
    """Steps under a schedule that passes through 0 and 1. Returns the transfers to the host."""
    transfers = 0
    for number in numbers:
        group = opt.param_groups[0]
        group["lr"] = 0.0 if number % 50 == 0 else 1.0 if number == 77 else 1e-4 * number
        beta = 0.85 + 0.05 * math.cos(number)
        if "betas" in group:
            group["betas"] = (beta, beta if number % 7 == 0 else 0.99)
        group.update({key: beta for key in ("momentum", "beta1", "alpha") if key in group})
        for p, grad in zip(
            params_of(opt), randn([p.shape for p in params_of(opt)], number), strict=True
        ):
            p.grad = grad.to(p.dtype).to(p.device)
        getattr(opt, "train", lambda: None)()  # Schedule-Free's.
        before = count("TransferFromDeviceTime")
        opt.step()
        transfers += count("TransferFromDeviceTime") - before
        torch_xla.sync()
    return transfers


def test_prodigy_reads_its_sums_back_once_a_step_and_compiles_nothing_new():
    opt = XLA.build(lp.Prodigy, randn([(33, 47), (70,)]), moment_dtype="fp16")
    scheduled_steps(opt, range(1, 4))
    metrics.clear_all()
    assert scheduled_steps(opt, range(4, 14)) == 10
    assert count("CompileTime") == 0
    assert not [name for name in metrics.counter_names() if "aten::" in name]


@pytest.mark.parametrize("case", [c for c in CASES if c.name != "Prodigy"], ids=lambda c: c.name)
@every_storage
def test_no_fallback_transfer_or_compilation_after_warm_up(case, dtype, storage, tmp_path):
    manual = (
        {"lr": 0.0, "relative_step": False}
        if case.name == "Adafactor" and dtype == torch.float32
        else {}
    )
    opt = XLA.build(case.cls, randn(case.shapes[:2]), dtype, **case.options, **storage, **manual)
    metrics.clear_all()
    # Making a copy of the weight checks its values.
    assert scheduled_steps(opt, [0]) == 0 or case.name == "AdamWScheduleFree"
    assert scheduled_steps(opt, [1]) == 0
    compiled = count("CompileTime")
    assert scheduled_steps(opt, range(2, 202)) == 0
    assert count("CompileTime") == compiled
    lp.save(opt, tmp_path / "f")
    for load in (
        lambda: lp.load(opt, tmp_path / "f"),
        lambda: opt.load_state_dict(opt.state_dict()),
    ):
        load()
        scheduled_steps(opt, [202])
        compiled = count("CompileTime")
        assert scheduled_steps(opt, range(203, 260)) == 0
        assert count("CompileTime") == compiled
    assert not [
        name
        for name in metrics.counter_names()
        if "aten::" in name and name != "aten::_local_scalar_dense"
    ]
    metrics.clear_all()
    scheduled_steps(opt, range(3))
    assert not [name for name in metrics.counter_names() if "aten::" in name]
    assert weights(opt).isfinite().all()


@every_optimizer
def test_results_agree_with_the_cpu(case):
    ours, reference = (train(case.build(each, moment_dtype="fp16"), 10) for each in (XLA, CPU))
    start = flat(randn(case.shapes))
    assert error(weights(ours) - start, weights(reference) - start) < (
        case.movement if case.name == "Muon" else 2**-10
    )


@every_optimizer
def test_int8_agrees_with_the_cpu_and_resumes_exactly(case, tmp_path):
    shapes = [(33, 141), (16, 256) if case.name == "Muon" else (4, 3, 512)]
    case = case._replace(shapes=shapes)
    ours = train(case.build(XLA, moment_dtype="int8"), 3)
    reference = train(case.build(Target("torch", "cpu"), moment_dtype="int8"), 3)
    assert all(
        1 in {t.element_size() for t in stored(state).values()} for state in ours.state.values()
    )
    start = flat(randn(shapes))
    assert error(weights(ours) - start, weights(reference) - start) < (
        case.movement if case.name == "Muon" else 2**-10
    )
    lp.save(ours, tmp_path / "f")
    resumed = XLA.build(case.cls, [p.detach().cpu() for p in params_of(ours)])
    lp.load(resumed, tmp_path / "f")
    metrics.clear_all()
    assert_same(train(resumed, 2, first=4), train(ours, 2, first=4))
    assert not [name for name in metrics.counter_names() if "aten::" in name]


@pytest.mark.parametrize("place", [0, 37, 38, 299])
def test_the_scale_follows_a_peak_anywhere(place):
    opt = XLA.build(lp.SGD, [torch.zeros(2, 300)], momentum=0.5, moment_dtype="fp16")
    grad = torch.ones(2, 300)
    grad[1, place] = 2.0**20
    step(opt, [grad])
    assert torch.equal(moments(opt)["moment1"], grad)


def test_spmd_gathers_nothing_and_loads_into_shards(tmp_path):
    result = run_python("import tests.xla.spmd", tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("variable", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_fp32_that_is_really_bf16_is_refused(variable):
    code = """
        import pytest, torch, lowprec_optim as lp
        from tests.helpers import Target, train, weights
        for cls in (lp.AdamW, lp.SGD):
            opt = Target("auto", "xla").build(cls, [torch.ones(9)], lr=0.5)
            with pytest.raises(RuntimeError, match="XLA_USE_BF16.*model.bfloat16"):
                train(opt, 1)
            assert not opt.state and (weights(opt) == 1).all()
    """
    result = run_python(code, **{variable: "1"})
    assert result.returncode == 0, result.stderr


def test_state_dict_fetches_all_scales_in_one_transfer():
    opt = train(XLA.build(lp.AdamW, randn([(3,)] * 6), moment_dtype="fp16"), 2)
    metrics.clear_all()
    assert len(opt.state_dict()["scale_snapshot"]) == 12
    assert count("TransferFromDeviceTime") == 1


@every_optimizer
def test_checkpoints_move_between_cpu_and_xla(case, tmp_path):
    for here, there in ((XLA, CPU), (CPU, XLA)):
        source = train(case.build(here, moment_dtype="fp16"), 2)
        lp.save(source, tmp_path / "f")
        xm.save(source.state_dict(), str(tmp_path / "f.pt"))
        first, second = case.build(there), case.build(there)
        lp.load(first, tmp_path / "f")
        second.load_state_dict(torch.load(tmp_path / "f.pt", weights_only=True))
        for opt in (first, second):
            assert_same(opt, source, ("state", "groups"))
            buffers = [t for t in stored(opt.state[params_of(opt)[0]]).values() if t.ndim]
            assert {buffer.device.type for buffer in buffers} == {there.device}


@every_optimizer
@every_storage
def test_resume_is_exact(case, dtype, storage, tmp_path):
    def build(values):
        return XLA.build(case.cls, values, dtype, **case.options, **storage)

    source = train(build(randn([(300, 40)])), 3)
    lp.save(source, tmp_path / "f")
    resumed = build([p.detach().cpu() for p in params_of(source)])
    lp.load(resumed, tmp_path / "f")
    assert_same(train(resumed, 4, first=4), train(source, 4, first=4))


@every_optimizer
@every_storage
def test_a_loaded_state_shares_no_buffer_with_its_source(case, dtype, storage):
    source = train(case.build(XLA, dtype, **storage), 2)
    other = XLA.build(case.cls, [p.detach().cpu() for p in params_of(source)])
    other.load_state_dict(source.state_dict())
    torch_xla.sync()
    assert_same(train(other, 2, first=3), train(source, 2, first=3))


@pytest.mark.parametrize("cls", [lp.AdamW, lp.Adafactor])
@pytest.mark.parametrize("moment_dtype", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "export",
    [
        lp.master_weights,
        lambda opt, _: lp.to_torch_state_dict(opt)["state"],
        lambda opt, model: opt.moments(model.weight),
    ],
    ids=["master_weights", "to_torch_state_dict", "moments"],
)
def test_copies_outlive_later_steps(cls, moment_dtype, export):
    model = torch.nn.Linear(4, 9).to("xla")
    opt = train(cls(model.parameters(), moment_dtype=moment_dtype), 2)
    expected = on_cpu(export(opt, model))
    kept = export(opt, model)
    torch_xla.sync()
    train(opt, 2, first=3)
    torch.testing.assert_close(on_cpu(kept), expected, rtol=0, atol=0)


def test_optimizer_step_and_inspect(tmp_path):
    opt, expected = (
        train(XLA.build(lp.AdamW, randn([(9, 4)]), moment_dtype="fp16"), 1) for _ in "ab"
    )
    xm.optimizer_step(opt, barrier=True)
    expected.step()
    torch_xla.sync()  # A weight read before this comes from another graph, with other FMAs.
    assert_same(opt, expected)
    lp.save(opt, tmp_path / "f")
    assert lp.inspect(opt).to_records() == lp.inspect(tmp_path / "f").to_records()


def test_parameters_on_the_cpu_and_xla_share_an_optimizer():
    params = [*CPU.params([torch.ones(9)]), *XLA.params([torch.ones(9)])]
    opt = train(lp.AdamW(params, moment_dtype="fp16"), 2)
    assert {device.type: name for device, name in opt.active_backends.items()} == {
        "cpu": "numba",
        "xla": "torch",
    }
    assert [opt.state[p]["moment1_scale"].device for p in params] == [p.device for p in params]


@pytest.mark.parametrize("moment_dtype", ["int4", "int8", "fp16", "fp32"])
def test_state_that_a_loop_moves_to_the_host_and_back_stays_as_small_and_exact(moment_dtype):
    opt, expected = (
        train(
            Target("torch", "xla").build(lp.AdamW, randn([(32, 128)]), moment_dtype=moment_dtype), 2
        )
        for _ in "ab"
    )
    (state,) = opt.state.values()
    dtypes = {key: tensor.dtype for key, tensor in stored(state).items() if tensor.ndim}
    for device in ("cpu", "xla"):
        for key, value in state.items():
            state[key] = value.to(device)
        found = {key: (stored(state)[key].dtype, stored(state)[key].device.type) for key in dtypes}
        assert found == {key: (dtype, device) for key, dtype in dtypes.items()}
    assert_same(train(opt, 1, first=3), train(expected, 1, first=3))


def test_8_bit_gradients_are_refused():
    with pytest.raises(ValueError, match=r"grad_dtype.*XLA"):
        Target("torch", "xla").build(lp.AdamW, randn([(64, 64)]), grad_dtype="int8")
