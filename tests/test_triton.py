"""The GPU kernel: compiled ahead of time everywhere, and run where there is a GPU.

`make test-triton` runs the generic tests on it too, in Triton's interpreter.
"""

import os
import re

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.backends import runner
from lowprec_optim.backends.gpu import kernel, launch
from lowprec_optim.formats.base import Extent

from .family import BY_NAME, CASES
from .helpers import Target, assert_same, params_of, randn, step, train, weights

triton = pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_kernel = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or the interpreter"
)


def compile_for(program, name, *gpu):
    source = triton.compiler.ASTSource(
        launch.kernels(program, gpu[0] == "cuda")[name], kernel.ARGUMENTS
    )
    return triton.compile(
        source, triton.backends.compiler.GPUTarget(*gpu), launch.options(gpu[-1])
    ).asm


def programs_of(case, dtype=None, **storage):
    opt = train(case.build(Target("torch", "cpu"), dtype, **storage), 1)
    return [program for program, _ in opt._stepper.runner._compiled]


SAMPLES = [
    *((case, torch.float32, {"moment_dtype": "fp16"}) for case in CASES),
    (BY_NAME["AdamW"], torch.bfloat16, {"extra_weight_bits": 8}),
    (BY_NAME["AdamW"], torch.float16, {"moment_dtype": "fp32"}),
]


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("sample", "architecture"),
    [
        *((sample, 90) for sample in SAMPLES),
        (SAMPLES[0], 80),
        (SAMPLES[0], "gfx942"),
        (SAMPLES[-2], "gfx942"),
    ],
    ids=lambda each: f"{each[0].name}-{each[1]}" if isinstance(each, tuple) else each,
)
def test_it_compiles_to_vector_loads_and_no_fp64(sample, architecture):
    case, dtype, storage = sample
    gpu = ("hip", architecture, 64) if architecture == "gfx942" else ("cuda", architecture, 32)
    for program in programs_of(case, dtype, **storage):
        update, edges, rescale = (compile_for(program, name, *gpu) for name in kernel.KERNELS)
        if architecture == "gfx942":
            assert re.search("(global|buffer)_load_dwordx4", update["amdgcn"])
            assert "_f64" not in update["amdgcn"] + edges["amdgcn"] + rescale["amdgcn"]
            continue
        assert not re.search(r"\.f64|\.ftz|\.approx", update["ptx"] + edges["ptx"] + rescale["ptx"])
        # A thread moves 8 elements of each tensor, in 16-byte vectors; int8 ones take 8 bytes.
        sizes = {k: program.tensors[k].dtype.itemsize // 2 for k in program.keys(Extent.ELEMENT)}
        unread = {"weight"} if program.preview else {"grad"} if "normalized" in sizes else set()
        vectors = re.findall(r"(ld|st)\.global\.(?:v4\.b32|v2\.b64)", update["ptx"])
        assert vectors.count("st") == sum(sizes.get(key, 0) for key in program.written)
        assert vectors.count("ld") == sum(sizes[key] for key in sizes.keys() - unread)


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
