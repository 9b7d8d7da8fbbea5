"""`max_grad_norm`, against `clip_grad_norm_` and fp64."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn.utils.clip_grad import clip_grad_norm_  # torch_xla replaces the shorter name.
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec_optim as lp
from lowprec_optim.engine.clipping import clip

from ..family import every_optimizer
from ..helpers import assert_same, error, flat, params_of, randn, step, train, weights


def clipped_step(stock, grads, limit):
    for p, grad in zip(params_of(stock), grads, strict=True):
        p.grad = None if grad is None else grad.to(p.dtype, copy=True)
    norm = clip_grad_norm_(params_of(stock), limit)
    stock.step()
    return norm


@every_optimizer
def test_it_follows_the_stock_class_after_clip_grad_norm(case, target):
    start = randn(case.shapes)
    opt, stock = case.build(target, max_grad_norm=2.0), case.build_stock(start, **case.options)
    getattr(stock, "train", list)()
    for number, size in enumerate([1.0, 1e-3, 30.0, 0.02, 5.0]):  # Some are under the limit.
        grads = [size * grad for grad in randn(case.shapes, number)]
        step(opt, grads)
        norm = clipped_step(stock, grads, 2.0)
        assert float(opt.grad_norm) == pytest.approx(float(norm), rel=1e-6)
        assert torch.equal(flat(p.grad for p in params_of(opt)), flat(grads))
    assert error(weights(opt) - flat(start), weights(stock) - flat(start)) < case.rounding


@pytest.mark.parametrize("moment_dtype", ["fp16", "int8", "int4"])
def test_small_moments_get_the_clipped_gradient_to_the_bit(target, moment_dtype):
    opt, expected = (
        target.build(lp.AdamW, randn([(33, 128), (9,)]), moment_dtype=moment_dtype) for _ in "ab"
    )
    opt.max_grad_norm = 0.5
    for number in range(4):
        grads = [10.0**number * grad for grad in randn([(33, 128), (9,)], number)]
        step(opt, grads)
        factor = (0.5 / (opt.grad_norm + 1e-6)).cpu()
        step(expected, [grad * factor for grad in grads])
    assert_same(opt, expected)


@pytest.mark.parametrize("bad", [math.inf, math.nan, 1e30])
def test_a_norm_that_is_not_finite_acts_as_in_torch(target, bad):
    start, grads = randn([(5,), (3,)]), randn([(5,), (3,)], 1)
    grads[0][2] = bad
    opt = target.build(lp.SGD, start, lr=0.1, max_grad_norm=1.0)
    stock = torch.optim.SGD([t.clone().requires_grad_() for t in start], lr=0.1)
    step(opt, grads)
    norm = clipped_step(stock, grads, 1.0)
    assert not norm.isfinite()
    found, expected = [opt.grad_norm.cpu(), weights(opt)], [norm, weights(stock)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_one_norm_spans_groups_and_dtypes_and_skips_missing_gradients(target):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float32, torch.float32]
    shapes = [(7, 3), (11,), (5,), (0,), (4,)]
    params = target.params([t.to(d) for t, d in zip(randn(shapes), dtypes, strict=True)])
    groups = [{"params": params[:1]}, {"params": []}, {"params": params[1:]}]
    opt = lp.SGD(groups, lr=1.0, backend="torch", max_grad_norm=0.5)
    assert opt.grad_norm is None
    opt.step()
    assert opt.grad_norm == 0
    before = flat(params[:1])
    step(opt, [*randn(shapes[:-1], 1), None])
    norm = flat(p.grad for p in params[:-1]).norm()
    assert float(opt.grad_norm) == pytest.approx(float(norm), rel=1e-6)
    assert error(before - flat(params[:1]), flat([params[0].grad]) * 0.5 / norm) < 1e-5
    opt.max_grad_norm = None
    opt.step()
    assert opt.grad_norm is None


def test_fp64_weights_get_an_fp64_factor():
    start, grads = [t.double() for t in randn([(50,)])], randn([(50,)], 1)
    opt = lp.SGD([start[0].clone().requires_grad_()], lr=1.0, max_grad_norm=0.7)
    stock = torch.optim.SGD([start[0].clone().requires_grad_()], lr=1.0)
    step(opt, grads)
    clipped_step(stock, grads, 0.7)
    assert error(weights(opt), weights(stock)) < 1e-15


class Watch(TorchDispatchMode):
    """The operations that ran, and the most elements that one of them allocated."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.add(function.overloadpacket.__name__)
        if torch.is_tensor(result) and not (function.is_view or function._schema.is_mutable):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("layout", ["dense", "transposed", "sliced"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-6), (torch.bfloat16, 2**-10), (torch.float16, 1e-5)],
    ids=["fp32", "bf16", "fp16"],
)
def test_the_norm_of_a_large_gradient_is_accurate_and_needs_no_copy(layout, dtype, tolerance):
    # Its norm is beyond fp16, and the last elements fill no whole row.
    grad = (2000 * torch.randn(701, 1002)).to(dtype)
    grad[-1, -8:] = 6e4
    grad = {"dense": grad, "transposed": grad.T, "sliced": grad[:, ::2]}[layout]
    param = torch.empty_like(grad)
    param.grad = grad
    with Watch() as watch:
        norm = clip([param, param], 1.0).norm
    assert float(norm) == pytest.approx(float(grad.double().norm()), rel=tolerance)
    assert watch.largest < 10_000
    torch.set_num_threads(3)
    assert clip([param], 1.0).norm == norm, "replicas may have different numbers of threads"


def test_nothing_waits_for_the_device(target):
    opt = train(target.build(lp.AdamW, randn([(9, 5)]), moment_dtype="fp16", max_grad_norm=1), 3)
    with Watch() as watch:
        opt.step()
    assert "clamp" in watch.names
    assert not watch.names & {"_local_scalar_dense", "item", "is_nonzero"}


def test_grad_scaler_unscales_first_and_skips_overflows():
    def run(cls, by_hand, **options):
        param = randn([(20,)])[0].requires_grad_()
        opt, scaler = cls([param], lr=0.1, **options), torch.amp.GradScaler("cpu")
        for size in (1.0, math.inf, 1e-2, 3.0):
            opt.zero_grad()
            scaler.scale(size * param.square().sum()).backward()
            if by_hand:
                scaler.unscale_(opt)
                clip_grad_norm_(param, 1.0)
            scaler.step(opt)
            scaler.update()
        assert scaler.get_scale() == 2**15
        return weights(opt)

    expected = run(torch.optim.SGD, by_hand=True)
    assert error(run(lp.SGD, by_hand=False, max_grad_norm=1.0), expected) < 1e-6


@every_optimizer
def test_copies_keep_the_limit_and_checkpoints_lack_it(case):
    def build(**options):
        return case.cls([torch.ones(2, 2, requires_grad=True)], backend="torch", **options)

    opt, plain = train(build(max_grad_norm=0.25), 1), train(build(), 1)
    for twin in (copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))):
        assert twin.max_grad_norm == 0.25
    assert opt.defaults == plain.defaults
    assert opt.param_groups[0].keys() == plain.param_groups[0].keys()
    opt.load_state_dict(plain.state_dict())
    assert (opt.max_grad_norm, plain.max_grad_norm) == (0.25, None)


@pytest.mark.parametrize("bad", [0, -1.0, math.nan, "1", True])
def test_a_bad_limit_is_refused(bad):
    params = [torch.ones(2, requires_grad=True)]
    with pytest.raises(ValueError, match="Invalid max_grad_norm"):
        lp.AdamW(params, max_grad_norm=bad)
    opt = lp.AdamW(params, max_grad_norm=2)
    with pytest.raises(ValueError, match="Invalid max_grad_norm"):
        opt.max_grad_norm = bad
    assert opt.max_grad_norm == 2


@pytest.mark.parametrize(("key", "value"), [("max_grad_norm", 1.0), ("backend", "torch")])
def test_an_argument_of_the_optimizer_is_refused_in_a_param_group(key, value):
    param = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=f"{key}.*not of a param group"):
        lp.AdamW([{"params": [param], key: value}])
    opt, param.grad = lp.AdamW([param]), torch.ones(2)
    opt.param_groups[0][key] = value
    with pytest.raises(ValueError, match=f"{key}.*not of a param group"):
        opt.step()
    assert (param.tolist(), len(opt.state)) == ([1, 1], 0)


def test_a_sparse_gradient_counts_with_its_repeated_rows_summed():
    param = torch.ones(5, 1, requires_grad=True)
    torch.nn.functional.embedding(torch.tensor([1, 1, 1, 3]), param, sparse=True).sum().backward()
    assert float(clip([param], 1.0).norm) == pytest.approx(math.sqrt(3**2 + 1))
