"""The CPU kernel's own paths, against each other and against tensor operations."""

import functools
from typing import ClassVar

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.backends.cpu import chunk, compiler, flat, launch, processor

from ..helpers import (
    Target,
    assert_same,
    error,
    moments,
    params_of,
    randn,
    run_python,
    step,
    stored,
    train,
)


def test_a_processor_without_f16c_and_a_process_without_numba():
    code = """
        import sys, torch, lowprec_optim as lp
        from lowprec_optim.backends.cpu import processor
        from tests.helpers import assert_same, step
        assert processor.host()[:2] == ("generic", "")
        backends = ("numba", "torch")
        halves = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16)
        for cls, options in ((lp.SGD, {"momentum": 0.5}), (lp.Lion, {})):
            runs = [cls([halves.clone().requires_grad_()], backend=b, **options) for b in backends]
            for opt in runs:
                step(opt, [halves[1:31745:31].repeat(64)])
            assert_same(*runs)
        assert "numba" not in sys.modules
    """
    result = run_python(code, NUMBA_CPU_NAME="generic")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("moment_dtype", ["fp16", "int8", "int4"])
def test_every_kind_of_processor_gives_the_same_bits(moment_dtype, monkeypatch):
    def run():
        torch.manual_seed(0)
        p = torch.randn(63, 301, requires_grad=True)
        opt = lp.AdamW([p], moment_dtype=moment_dtype, backend="numba")
        for _ in range(5):
            p.grad = torch.randn(p.shape)
            p.grad[:7] = 0
            p.grad[7:30] *= torch.logspace(-12, 0, 301)
            opt.step()
        return opt

    host = processor.host()
    kinds = [halves for halves in processor.Halves if halves.value <= host.halves.value]
    others = {host._replace(halves=halves, width=8) for halves in kinds} - {host}
    if not others:
        pytest.skip("This processor can imitate no other.")
    expected = run()
    monkeypatch.setattr(launch, "compiled", functools.cache(compiler.compiled.__wrapped__))
    for other in others:
        monkeypatch.setattr(compiler, "host", lambda other=other: other)
        launch.compiled.cache_clear()
        assert_same(run(), expected)
        assert launch.compiled.cache_info().misses == 1


class Copying(lp.Elementwise):
    """Moments that every backend computes exactly, so that only their rounding can differ."""

    buffers: ClassVar = {"m": "mean", "v": "squares"}

    @staticmethod
    def coefficients(group, step):
        return {}

    @staticmethod
    def update(w, g, moments, k):
        return w + 0, {"m": g, "v": g.abs()}


@pytest.mark.parametrize("size", [1e-34, 1e-30, 1, 1e30])
def test_tiles_with_and_without_subnormals_round_as_tensor_operations_do(size):
    """Lone such tiles take a second loop, and those that follow one are rounded in full at once."""
    count = (2 * flat._SLOW_TILES + 16) * chunk.TILE + 21
    options = {"defaults": {}, "moment_dtype": "fp16", "second_moment": "linear"}
    runs = [
        Target(b, "cpu").build(Copying, [torch.zeros(count)], **options) for b in ("numba", "torch")
    ]
    for number in range(3):
        (grad,) = randn([(count,)], number)
        grad = grad.sign() + grad / 16  # The peak stays in its band, so no tile is rounded twice.
        for tile in (1, 2, 3, 9, flat._SLOW_TILES + 4, flat._SLOW_TILES + 6, -1):
            grad[tile * chunk.TILE :][:2048] *= torch.logspace(-30, -6, 2048)
        if number:  # Just below the first normal number, to which the dither can carry.
            below = 2.0**-14 / size / float(runs[1].state[params_of(runs[1])[0]]["m_scale"])
            grad[7 * chunk.TILE :][:2048] = below * torch.linspace(0.998, 1, 2048)
        grad[5 * chunk.TILE : 6 * chunk.TILE + 9] *= 0
        for opt in runs:
            step(opt, [grad * size])
        if number == 0:  # Until there is a scale, each tile takes its own.
            runs[0].load_state_dict(runs[1].state_dict())
    ours, expected = (stored(opt.state[params_of(opt)[0]]) for opt in runs)
    for key in (key for key, tensor in ours.items() if tensor.ndim):  # Signed zeros too.
        assert torch.equal(ours[key].view(torch.int16), expected[key].view(torch.int16)), key


ROWS = [(130, 32), (90, 47), (50, 100), (40, 129), (50, 768), (2, 50257), (40, 3, 7, 7), (4099,)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_in_rows_of_any_length(dtype):
    """The kernel agrees with tensor operations, and writes nothing beside its tensors."""

    def fenced(tensor):
        memory = tensor.new_full((tensor.numel() + 128,), 77)
        fences.extend([memory[:64], memory[-64:]])
        return memory[64:-64].view(tensor.shape).copy_(tensor)

    fences = []
    ours, reference = (
        Target(backend, "cpu").build(lp.AdamW, randn(ROWS), dtype, moment_dtype="int8")
        for backend in ("numba", "torch")
    )
    train(reference, 2)
    ours.load_state_dict(reference.state_dict())
    for p, other in zip(params_of(ours), params_of(reference), strict=True):
        p.data = fenced(other.detach())
        ours.state[p] = {
            key: fenced(t) if t.ndim else t for key, t in stored(ours.state[p]).items()
        }
    for opt in (ours, reference):
        train(opt, 1, first=3)
    assert all((fence == 77).all() for fence in fences)
    torch.testing.assert_close(params_of(ours), params_of(reference))
    for index in range(len(ROWS)):
        for name, moment in moments(ours, index).items():
            # A fused product tips a few codes. With another dither the error is about 1e-2.
            assert error(moment, moments(reference, index)[name]) < 2e-3


def test_extreme_blocks_make_a_state_that_loads(target):
    """Roots below the grid's floor, and means above its limit."""
    grad = torch.zeros(32, 128)
    grad[:, 1], grad[:, 2] = 1e-20, 1e-19
    adam = target.build(lp.AdamW, [grad], moment_dtype="int8")
    step(adam, [grad])
    adam.state[params_of(adam)[0]]["moment2_scale"].fill_(2.0**60)
    step(adam, [grad * (torch.arange(128) == 2)])
    sgd = target.build(lp.SGD, [grad], lr=0.0, momentum=0.5, moment_dtype="int8")
    step(sgd, [torch.full_like(grad, torch.finfo(torch.float32).max)])
    for opt in (adam, sgd):
        opt.load_state_dict(opt.state_dict())
        assert all(moment.isfinite().all() for moment in moments(opt).values())
    assert (moments(sgd)["moment1"] > 3.4e38).all()


def test_thread_counts_give_the_same_blocks():
    runs = []
    for count in (1, 3):
        torch.set_num_threads(count)
        params = randn([(1500, 100), (3, 50257)])
        runs.append(train(Target("numba", "cpu").build(lp.AdamW, params, moment_dtype="int8"), 3))
    assert_same(*runs)
