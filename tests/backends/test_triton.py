"""The GPU kernel, on a GPU or in Triton's interpreter.

`make test-triton` runs the generic tests on it too, in the interpreter.
"""

import os
from typing import ClassVar

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.backends import runner
from lowprec_optim.backends.gpu import arithmetic, chunk, emitter, kernel, launch, self_test
from lowprec_optim.formats.weights import widen

from ..family import BY_NAME, every_optimizer
from ..helpers import (
    Target,
    assert_same,
    error,
    flat,
    moments,
    params_of,
    randn,
    run_python,
    snapshot,
    step,
    train,
    weights,
)

triton = pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_kernel = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or the interpreter"
)
TRITON, REFERENCE = Target("triton", "cpu" if INTERPRETED else "cuda"), Target("torch", "cpu")


def programs_of(case, dtype=None, **storage):
    case = case._replace(shapes=[(32, 128)]) if "int" in storage.get("moment_dtype", "") else case
    opt = train(case.build(REFERENCE, dtype, **storage), 1)
    return [program for program, _ in opt._stepper.runner._compiled]


@pytest.mark.skipif(INTERPRETED, reason="the interpreter takes CPU tensors")
def test_cpu_tensors_are_refused():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        train(Target("triton", "cpu").build(lp.AdamW, randn([(3,)])), 1)


@needs_kernel
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (" >> ", " & "),
        ("tl.atomic_max(", "tl.atomic_min("),
        ("tl.where(", "tl.nothing("),
    ],
)
def test_auto_falls_back_from_a_faulty_kernel_before_it_touches_state(monkeypatch, right, wrong):
    device, source = "cpu" if INTERPRETED else "cuda", kernel.source
    monkeypatch.setitem(runner._FUSED, device, "triton")
    monkeypatch.setattr(kernel, "source", lambda *args: source(*args).replace(right, wrong))
    monkeypatch.setattr(launch, "kernels", launch.kernels.__wrapped__)
    monkeypatch.setattr(launch, "prepare", launch.prepare.__wrapped__)
    opt, expected = (
        Target(b, device).build(lp.AdamW, randn([(50,)]), moment_dtype="fp16")
        for b in ("auto", "torch")
    )
    with pytest.warns(RuntimeWarning, match="'triton' backend cannot run"):
        train(opt, 2)
    assert_same(opt, train(expected, 2))


def self_test_with(monkeypatch, op, template, moment_dtype):
    """The kernel for ROCm is made of these templates alone, so that one runs on any card."""
    (program,) = programs_of(BY_NAME["AdamW"], moment_dtype=moment_dtype)
    monkeypatch.setitem(emitter._TEMPLATES, op, template)
    with monkeypatch.context() as patch:
        uncached = launch.kernels.__wrapped__
        patch.setattr(launch, "kernels", lambda program, nvidia: uncached(program, nvidia=False))
        self_test.compare(launch.TritonLaunch, program, torch.device(TRITON.device))


@needs_kernel
@pytest.mark.parametrize("moment_dtype", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(
    ("op", "template", "sample"),
    [
        ("mul", "tl.where({0} * {1} == {0} * {1}, {0} * {1}, tl.full((), 0, {type}))", "NaN"),
        ("fma", "tl.where(tl.abs({0} * {1} + {2}) < 2e-38, {2} * 0, {0} * {1} + {2})", "subnormal"),
    ],
    ids=["NaN", "subnormal"],
)
def test_the_self_test_finds_lost_values(monkeypatch, op, template, sample, moment_dtype):
    with pytest.raises(RuntimeError, match=f"self-test of {sample}"):
        self_test_with(monkeypatch, op, template, moment_dtype)


@needs_kernel
def test_no_subnormal_reaches_the_root_that_rocm_gets_wrong(monkeypatch):
    faulty = "tl.sqrt_rn(tl.where(({0} > 0) & ({0} < 2e-38), -1.0, {0}))"
    self_test_with(monkeypatch, "sqrt", faulty, "fp16")

    def unguarded(self, op, value):
        return self._primitive(op, value)

    monkeypatch.setattr(arithmetic.GpuGraph, "_root", unguarded)
    with pytest.raises(RuntimeError, match="self-test of subnormal"):
        self_test_with(monkeypatch, "sqrt", faulty, "fp16")


class Composed(lp.Elementwise):
    """Operations that torch rounds otherwise than a kernel does."""

    buffers: ClassVar = {"m": "mean / v", "v": "squares"}

    @staticmethod
    def coefficients(group, step):
        return {"rest": 0.1, "lr": group["lr"]}

    @staticmethod
    def update(w, g, moments, k):
        m, v = moments["m"].lerp(g, k.rest), moments["v"].lerp(g.pow(2), k.rest)
        return w.addcmul(m * k.lr, (v + 1e-8).rsqrt(), value=-1), {"m": m, "v": v}


@needs_kernel
@pytest.mark.parametrize("moment_dtype", ["fp32", "int8"])
def test_the_self_test_accepts_a_users_rule(moment_dtype):
    options = {"defaults": {"lr": 0.01}, "moment_dtype": moment_dtype}
    runs = [
        train(t.build(Composed, [torch.zeros(4096)], **options), 1) for t in (TRITON, REFERENCE)
    ]
    assert error(*map(weights, runs)) < 1e-6


def masters(opt):
    """The weights with any extra bits. Without them, a last bit could tip a whole bf16 place."""
    return flat(widen(p.detach(), opt.state[p].get("weight_low")) for p in params_of(opt))


def assert_like_the_reference(case, shapes, dtype=None, **options):
    """Two steps with int8 moments. A last bit may tip a few codes."""
    start, runs = randn(shapes), []
    for target in (TRITON, REFERENCE):
        opt = target.build(case.cls, start, dtype, **case.options, **options, moment_dtype="int8")
        step(opt, randn(shapes, 1))
        step(opt, [grad * torch.logspace(-2, 3, grad.shape[-1]) for grad in randn(shapes, 2)])
        runs.append(opt)
    start = flat(tensor.to(dtype) for tensor in start)
    assert error(*(masters(opt) - start for opt in runs)) < max(case.rounding, 1e-3)
    for index in range(len(shapes)):
        ours, expected = (moments(opt, index) for opt in runs)
        for key, values in ours.items():
            off = ~torch.isclose(values, expected[key], rtol=2**-8, atol=0)
            assert off.float().mean() < 0.002, (key, shapes[index])


@needs_kernel
@every_optimizer
def test_int8_agrees_with_the_torch_backend(case):
    assert_like_the_reference(case, [(16, 256)])


@needs_kernel
def test_int8_rows_of_any_length_beside_fp16_with_extra_bits_and_clipping():
    shapes = [(4, 1032), (2, 3, 687), (32, 129), (chunk.CHUNK + 5,)]
    options = {"extra_weight_bits": 16, "max_grad_norm": 50.0}
    assert_like_the_reference(BY_NAME["Adam"], shapes, torch.bfloat16, **options)


def spy(monkeypatch):
    """The name of each later launch's kernel, and the number of arrays in each upload."""
    launches, uploads, run, upload = [], [], launch.TritonLaunch._launch, launch.upload

    def run_noted(self, name, *instances):
        launches.append(name)
        return run(self, name, *instances)

    def upload_noted(arrays, device):
        uploads.append(len(arrays))
        return upload(arrays, device)

    monkeypatch.setattr(launch.TritonLaunch, "_launch", run_noted)
    monkeypatch.setattr(launch, "upload", upload_noted)
    return launches, uploads


@needs_kernel
def test_shared_weights_and_misaligned_gradients_take_a_few_launches_and_one_upload(monkeypatch):
    memory = torch.arange(200.0, device=TRITON.device)
    spans = [(0, 32), (16, 48), (0, 16), *((i, i + 8) for i in range(48, 96, 8))]
    params = [torch.nn.Parameter(memory[start:stop]) for start, stop in spans]
    opt, expected = lp.SGD(params, lr=1.0, backend="triton"), memory.clone()
    for number in range(4):
        if number == 3:
            launches, uploads = spy(monkeypatch)
        grads = torch.arange(50.0, device=TRITON.device) + number
        for offset, (p, span) in enumerate(zip(params, spans, strict=True)):
            p.grad = grads[offset : offset + len(p)]
            expected[slice(*span)] -= p.grad
        opt.step()
    assert torch.equal(memory, expected)
    assert launches == ["update", "update_unusual"] * 2
    assert uploads == [2]  # The rows and the settings.


@needs_kernel
def test_batches_of_several_formats_and_dtypes_share_one_upload(monkeypatch):
    def build(target):
        start = randn([(32, 128), (7,), (5, 3), (9,)])
        params = [*target.params(start[:3]), *target.params(start[3:], torch.bfloat16)]
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1}]
        return train(lp.AdamW(groups, moment_dtype="int8", backend=target.backend), 3)

    opt, expected = build(TRITON), build(REFERENCE)
    _, uploads = spy(monkeypatch)
    assert error(*(weights(train(each, 1, first=3)) for each in (opt, expected))) < 1e-4
    assert uploads == [3 * 2]


@needs_kernel
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
def test_more_tensors_take_no_more_launches_or_uploads(name, monkeypatch):
    case, counts = BY_NAME[name], []
    for tensors in (2, 5):
        start = randn([(8, 8), (4, 16)] * tensors)
        opt = train(TRITON.build(case.cls, start, **case.options, moment_dtype="fp16"), 1)
        with monkeypatch.context() as patch:
            calls = spy(patch)
            train(opt, 1)
        counts.append(list(map(len, calls)))
    assert counts[0] == counts[1] and all(counts[0])


@needs_kernel
def test_numba_is_never_imported():
    code = """
        import sys, lowprec_optim as lp
        from tests.helpers import Target, randn, train
        opt = train(Target(*sys.argv[1:]).build(lp.Lion, randn([(9,)]), moment_dtype="fp16"), 1)
        opt.load_state_dict(opt.state_dict())
        assert not {"numba", "llvmlite"} & set(sys.modules)
    """
    result = run_python(code, *TRITON)
    assert result.returncode == 0, result.stderr


def on_gpu(shapes, backend="auto", device="cuda"):
    return train(Target(backend, device).build(lp.AdamW, randn(shapes), moment_dtype="fp16"), 3)


@pytest.mark.gpu
@needs_gpu
def test_a_step_does_not_sync_and_makes_no_full_size_temporary():
    opt = on_gpu([(2**24,), *[(100,)] * 300])
    assert set(opt.active_backends.values()) == {"triton"}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        opt.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 2**20


@pytest.mark.gpu
@needs_gpu
def test_a_few_launches_however_many_tensors():
    opt = on_gpu([(100,)] * 300)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        opt.step()
        torch.cuda.synchronize()
    assert 2 <= sum(event.device_type.name == "CUDA" for event in profile.events()) <= 10


@pytest.mark.gpu
@needs_gpu
def test_a_graph_capture_is_refused():
    opt = on_gpu([(100,)])
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        opt.step()
    assert_same(opt, before)


@pytest.mark.gpu
@needs_gpu
def test_the_current_stream_and_the_tensors_own_device():
    device = f"cuda:{torch.cuda.device_count() - 1}"
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)
        opt = on_gpu([(2**20,)], device=device)
    torch.cuda.synchronize(device)
    assert torch.equal(weights(opt), weights(on_gpu([(2**20,)])))


@pytest.mark.gpu
@needs_gpu
def test_parameters_on_the_cpu_and_a_gpu_share_an_optimizer():
    params = [torch.ones(99, device=device, requires_grad=True) for device in ("cpu", "cuda")]
    opt = lp.AdamW(params, moment_dtype="fp16")
    step(opt, randn([(99,)]) * 2)
    assert sorted(opt.active_backends.values()) == ["numba", "triton"]
    torch.testing.assert_close(*(p.cpu() for p in params_of(opt)))


@pytest.mark.gpu
@needs_gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of GPU memory")
    p = torch.zeros(2**31 + 1003, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    p.grad = torch.ones_like(p)
    lp.SGD([p], lr=0.5, momentum=0.5, backend="triton").step()
    assert p.min() == p.max() == -0.5
