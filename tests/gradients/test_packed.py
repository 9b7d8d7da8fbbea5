"""An 8-bit gradient under other people's operations, against a dense copy of it."""

import copy
import io
import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import lowprec_optim as lp
from lowprec_optim.gradients.packed import PackedGrad
from lowprec_optim.gradients.sums import PackedSum

from ..helpers import Target, error, params_of, randn

CPU = Target("numba", "cpu")
SHAPE = (40, 200)


def deliver(param, grad):
    param.backward(grad.to(param.device, param.dtype))


def packed(*grads, target=CPU, dtype=None):
    """A parameter that has been given some gradients, and its optimizer."""
    opt = target.build(lp.SGD, [torch.zeros_like(grads[0])], dtype, lr=1.0, grad_dtype="int8")
    (param,) = params_of(opt)
    for grad in grads:
        deliver(param, grad)
    assert isinstance(param.grad, PackedGrad)
    return param, opt


def block_peaks(tensor):
    rows = tensor.flatten(1) if tensor.ndim > 1 else tensor[None]
    blocks = [part.abs().amax(1, keepdim=True).expand_as(part) for part in rows.split(128, 1)]
    return torch.cat(blocks, 1).view_as(tensor)


@pytest.mark.parametrize("shape", [SHAPE, (4099,), (33, 3, 7, 7)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_element_is_within_one_step_of_its_blocks_grid(target, shape, dtype):
    grad = (randn([shape])[0] * torch.logspace(-3, 3, shape[-1])).to(dtype).float()
    grad.view(-1)[::7] = 0
    param, opt = packed(grad, target=target, dtype=dtype)
    stored = param.grad.packed.dense(torch.float32).cpu()
    unit = block_peaks(grad) / 125.99**2
    assert ((stored - grad).abs() <= (2 * (grad.abs() / unit).sqrt() + 1) * unit).all()
    assert not stored[grad == 0].any() and param.grad.dtype == dtype
    assert list(opt.active_backends.values()) == [target.backend]


@pytest.mark.parametrize("size", [1e-30, 3e38])
def test_extreme_sizes_stay_finite_and_close(target, size):
    grad = torch.rand(SHAPE) * size
    assert error(packed(grad, target=target)[0].grad.cpu(), grad) < 0.01


@pytest.mark.long
def test_a_sum_of_parts_far_below_one_step_is_unbiased(target):
    """Rounding to nearest, or with the same dither each time, would leave most elements at 0."""
    first, part = torch.zeros(SHAPE), torch.full(SHAPE, 0.05)
    first[:, ::128], part[:, ::128] = 126**2, 0
    param, _ = packed(first, *[part] * 64, target=target)
    sums = param.grad.cpu()[part > 0]
    assert sums.mean() == pytest.approx(3.2, rel=0.1)
    assert (sums > 0).float().mean() > 0.9


@pytest.mark.long
def test_each_element_is_unbiased_over_steps(target):
    (grad,) = randn([SHAPE])
    param, opt = packed(grad, target=target)
    for _ in range(100):
        opt.step()
        opt.zero_grad(set_to_none=False)
        deliver(param, grad)
    assert error(param.detach().cpu() / -100, grad) < 1.3 * error(param.grad.cpu(), grad) / 10


@pytest.mark.parametrize("factor", [1.0, -2.0, 0.0, math.inf, math.nan])
def test_inf_and_nan_act_as_in_a_dense_gradient(target, factor):
    first, second = randn([SHAPE] * 2)
    first[0, :4] = torch.tensor([math.inf, -math.inf, math.nan, math.inf])
    first[1], second[1], second[0, 3], second[1, 0] = 0, 0, -math.inf, math.inf
    first[2:], second[2:] = first[2:].abs() + 1, second[2:].abs()
    first[0, 4:], second[0, 4:] = 1, 1
    param, opt = packed(first, second, target=target)
    param.grad.mul_(factor)
    expected = (first + second) * factor
    torch.testing.assert_close(param.grad.clone().cpu(), expected, atol=0.3, rtol=0, equal_nan=True)
    assert param.grad.norm().isnan()
    opt.step()
    assert torch.equal(param.isfinite().cpu(), expected.isfinite())


def test_an_infinite_norm_is_not_nan():
    grad = torch.ones(SHAPE)
    grad[-1, -1] = -math.inf
    assert packed(grad)[0].grad.norm() == math.inf


READS = {
    "norm": lambda g: g.norm(),
    "norms": lambda g: [g.norm(order) for order in (1, 3, math.inf, 0, -math.inf)],
    "norm of rows": lambda g: g.norm(dim=1),
    "norm in fp64": lambda g: torch.linalg.vector_norm(g, dtype=torch.float64),
    "foreach": lambda g: (torch._foreach_norm([g, g[0]]), torch._foreach_mul([g, g], [2, 3])),
    "foreach on a number": lambda g: torch._foreach_pow(2.0, [g]),
    "views": lambda g: (g.T[3:, ::2] + 0, g.view(-1)[5].item(), g.data.sum(), g.unbind()[2] * 1),
    "as a second operand": lambda g: torch.ones(SHAPE).add_(g, alpha=2),
    "cat": lambda g: torch.cat([g.flatten(), g[0]]),
    "numpy": lambda g: (torch.tensor(g.detach().cpu().numpy()), g[0].tolist()),
    "deepcopy": copy.deepcopy,
    "cast": lambda g: g.half(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS)
def test_reading_gives_what_a_dense_gradient_would(read, mode):
    param, _ = packed(*randn([SHAPE]))
    dense = param.grad.clone()
    with mode():
        torch.testing.assert_close(READS[read](param.grad), READS[read](dense), rtol=1e-5, atol=0)
    assert type(dense) is torch.Tensor and torch.equal(param.grad, dense)


def test_it_prints_and_saves_as_a_dense_gradient():
    param, _ = packed(*randn([SHAPE]))
    torch.save(param.grad, stream := io.BytesIO())
    assert repr(torch.load(io.BytesIO(stream.getvalue()))) == repr(param.grad)
    assert f"{param.grad[0, 0]:.2f}" == f"{param.grad.clone()[0, 0]:.2f}"


WRITES = {
    "clip_grad_norm_": lambda p: clip_grad_norm_(p, 1.0),
    "clip_grad_norm_ foreach": lambda p: clip_grad_norm_(p, 1.0, math.inf, foreach=True),
    "clip_grad_value_": lambda p: clip_grad_value_(p, 0.1),
    "clip_grad_value_ foreach": lambda p: clip_grad_value_(p, 0.1, foreach=True),
    "clamp from below": lambda p: p.grad.clamp_min_(-1).clamp_min_(-2).mul_(2),
    "divide": lambda p: setattr(p, "grad", p.grad.__itruediv__(-8)),
    "floor divide": lambda p: p.grad.div_(0.25, rounding_mode="floor"),
    "decay": lambda p: p.grad.add_(torch.ones(SHAPE), alpha=3),
    "broadcast": lambda p: p.grad.add_(torch.arange(200.0)).add_(50),
    "itself": lambda p: p.grad.add_(p.grad),
    "mask": lambda p: p.grad.mul_(torch.arange(200) % 2),
    "rows": lambda p: p.grad.__setitem__(slice(5, 30), 0),
    "index": lambda p: p.grad.__setitem__(torch.tensor([1, 7]), 30.0),
    "view of a view": lambda p: p.grad.T[50:].split(100)[1].neg_(),
    "data": lambda p: p.grad.data.mul_(3).sub_(1),
    "set data": lambda p: setattr(p.grad, "data", p.grad.data.abs()),
    "out": lambda p: torch.neg(torch.ones(SHAPE), out=p.grad),
    "copy": lambda p: p.grad.copy_(p.grad[0].clone()),
    "sparse": lambda p: p.grad.add_(torch.eye(*SHAPE).mul(2).to_sparse()),
    "held view": lambda p: [view := p.grad[0], p.grad.zero_(), view.add_(1)],
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_writing_reaches_the_step(write, mode):
    param, opt = packed(*randn([SHAPE]))
    twin = torch.zeros(SHAPE, requires_grad=True)
    twin.grad = param.grad.clone()
    with mode():
        WRITES[write](param)
    WRITES[write](twin)
    assert isinstance(param.grad, PackedGrad)
    opt.step()
    assert error(-param.detach(), twin.grad) < 0.015


REFUSED = {
    "resize_": lambda g: g.resize_(3),
    "t_": lambda g: g.t_(),
    "bits": lambda g: g.view(torch.int32),
    "pointer": lambda g: g.data_ptr(),
    "numpy": lambda g: g.numpy().fill(0),
    "shared memory": lambda g: g.share_memory_(),
    "dlpack": lambda g: torch.utils.dlpack.to_dlpack(g),
    "apply_": lambda g: g.apply_(abs),
    "aliasing": lambda g: setattr(g, "data", torch.zeros(2, *SHAPE)[0]),
}


@pytest.mark.parametrize("use", REFUSED)
def test_what_could_not_reach_the_gradient_raises(use):
    param, _ = packed(*randn([SHAPE]))
    before = param.grad.clone()
    with pytest.raises((RuntimeError, ValueError), match=r"8-bit gradient|read-only|data pointer"):
        REFUSED[use](param.grad)
    assert torch.equal(param.grad, before)


def test_an_ordinary_loop_never_makes_a_dense_copy(monkeypatch):
    monkeypatch.setattr(PackedSum, "dense", None)
    (grad,), scaler = randn([(2100, 1030)]), torch.amp.GradScaler("cpu", init_scale=4.0)
    param, opt = packed(grad)
    scaler.scale((param * grad).sum()).backward()
    scaler.unscale_(opt)
    for foreach in (False, True):
        norm = clip_grad_norm_(param, 1e9, foreach=foreach)
        assert float(norm) == pytest.approx(1.25 * float(grad.double().norm()), rel=1e-3)
    scaler.step(opt)
    opt.zero_grad(set_to_none=False)
    assert error(-param.detach(), 1.25 * grad) < 0.02 and param.grad.norm() == 0
