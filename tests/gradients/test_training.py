"""Training with `grad_dtype="int8"`, against dense gradients."""

import copy
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import lowprec_optim as lp
from lowprec_optim.gradients.packed import PackedGrad

from ..engine.test_backward import Network, twins
from ..family import every_optimizer
from ..helpers import assert_same, error, params_of, randn, snapshot, step, training, weights
from .test_packed import SHAPE, deliver, packed

LARGE = {"embedding.weight", "twice.weight", "once.weight"}


def packed_names(model):
    return {name for name, p in model.named_parameters() if isinstance(p.grad, PackedGrad)}


def fit(model, opt, numbers, set_to_none=True):
    for number in numbers:
        for part in range(3):
            (model(number + part) / 3).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad(set_to_none)


@every_optimizer
@pytest.mark.parametrize("moment_dtype", ["fp32", "fp16", "int8"])
def test_the_step_is_that_of_the_decoded_gradient(case, target, moment_dtype):
    shapes, options = [(33, 136), (4, 5)], case.options | {"moment_dtype": moment_dtype}
    opt, twin = (
        target.build(case.cls, randn(shapes), grad_dtype=each, **options) for each in ("int8", None)
    )
    start = weights(opt)
    for number in range(1, 4):
        for param, grad in zip(params_of(opt), randn(shapes, number), strict=True):
            deliver(param, grad)
        assert [isinstance(p.grad, PackedGrad) for p in params_of(opt)] == [True, False]
        step(twin, [p.grad for p in params_of(opt)])
        training(opt).step()
        opt.zero_grad()
    # fp16 moments get another dither in blocks, and Muon magnifies that.
    limit = 1e-4 if moment_dtype == "fp32" else 0.02 if "Muon" in case.name else 2e-3
    assert error(weights(opt) - start, weights(twin) - start) < limit


@pytest.mark.parametrize("moment_dtype", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("cls", [lp.AdamW, lp.Adafactor, lp.Prodigy])
def test_weights_that_are_not_row_major(target, cls, moment_dtype):
    start = torch.randn(33, 8, 4, 5).contiguous(memory_format=torch.channels_last)
    options = {"moment_dtype": moment_dtype, "max_grad_norm": 1.0}
    opt, twin = (target.build(cls, [start * 1e-3], grad_dtype=g, **options) for g in ("int8", None))
    (param,), first = params_of(opt), weights(opt)
    for number in range(1, 4):
        deliver(param, *randn([start.shape], number))
        assert isinstance(param.grad, PackedGrad) and param.grad.stride() == param.stride()
        step(twin, [param.grad])
        opt.step()
        opt.zero_grad()
    assert error(weights(opt) - first, weights(twin) - first) < 0.01


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_unchanged_loop_trains_as_with_torch(reentrant, set_to_none):
    model, twin = Network(reentrant), Network()
    options = {"lr": 0.1, "momentum": 0.9}
    opt = lp.SGD(model.parameters(), grad_dtype="int8", **options)
    start, stock = weights(opt), torch.optim.SGD(twin.parameters(), **options)
    fit(model, opt, range(4), set_to_none)
    fit(twin, stock, range(4), set_to_none)
    assert 1e-4 < error(weights(opt) - start, weights(stock) - start) < 0.03
    model(1).backward()
    assert packed_names(model) == LARGE and type(model.rare.grad) is torch.Tensor


def test_each_dense_gradient_is_freed_before_the_next_and_each_packed_one_at_zero_grad():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))
    grads, alive = [], []

    def count(param):
        grads.append(weakref.ref(param.grad.untyped_storage()))
        alive.append(sum(grad() is not None for grad in grads))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count)
    opt = lp.AdamW(model.parameters(), grad_dtype="int8")
    for _ in range(2):
        model(torch.ones(64)).sum().backward()
        codes = [weakref.ref(p.grad.packed.tensors["grad"]) for p in model.parameters()]
        opt.step()
        opt.zero_grad()
        assert not any(each() is not None for each in codes)
    assert alive == [1] * 6


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("how", ["state dict", "pickle", "same model"])
def test_resuming_is_exact(how, set_to_none):
    (model, opt), (whole_model, whole) = twins(grad_dtype="int8", moment_dtype="int8")
    fit(whole_model, whole, range(4), set_to_none)
    fit(model, opt, range(2), set_to_none)
    assert "grad_dtype" not in repr(opt.state_dict())
    if how == "pickle":
        model, resumed = pickle.loads(pickle.dumps((model, opt)))
    else:
        model = copy.deepcopy(model) if how == "state dict" else model
        resumed = lp.AdamW(model.named_parameters(), grad_dtype="int8")
        resumed.load_state_dict(opt.state_dict())
    fit(model, resumed, range(2, 4), set_to_none)
    assert_same(resumed, whole)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_skips_an_overflow_in_any_micro_batch(bad, unscale_first):
    param, opt = packed(torch.zeros(SHAPE))
    scaler, (grad,) = torch.amp.GradScaler("cpu"), randn([SHAPE])
    spoiled = grad.clone()
    spoiled[-1, -1] = bad
    for parts in ([spoiled, grad], [grad, spoiled], [grad, grad]):
        assert not param.any()
        for part in parts:
            scaler.scale((param * part).sum()).backward()
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad(set_to_none=False)
    assert scaler.get_scale() == 2.0**14 and error(-param.detach(), 2 * grad) < 0.02


@pytest.mark.parametrize("in_backward_first", [False, True])
def test_paused_accumulates_in_8_bits(in_backward_first):
    (model, opt), (twin, ordinary) = twins(grad_dtype="int8")
    opt.grad_dtype = None if in_backward_first else "int8"
    handle = opt.step_in_backward()
    opt.grad_dtype = "int8"
    for parts in ([0, 1], [], [3]):
        with handle.paused():
            for number in parts:
                model(number).backward()
        assert packed_names(model) == (LARGE if parts else set())
        model(5).backward()
        opt.step()
        for number in (*parts, 5):
            twin(number).backward()
        ordinary.step()
        ordinary.zero_grad()
        assert_same(opt, ordinary)


@pytest.mark.parametrize("swap", [False, True])
def test_the_model_may_be_converted_with_its_gradients(swap):
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        (model, opt), _ = twins(grad_dtype="int8")
        model(0).backward()
        before = model.once.weight.grad.clone()
        model.to(torch.bfloat16)(0).backward()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert packed_names(model) == LARGE and model.once.weight.grad.dtype == torch.bfloat16
    assert error(model.once.weight.grad, 2 * before) < 0.05
    opt.step()


def test_parameters_that_are_unfrozen_added_or_taken_out_and_an_optimizer_that_is_dropped():
    def packs():
        model.zero_grad()
        model(0).backward()
        return packed_names(model)

    model = Network().requires_grad_(False)
    opt = lp.AdamW([model.twice.weight, model.once.weight], grad_dtype="int8")
    assert not model.once.weight.requires_grad
    model.requires_grad_()
    assert packs() == {"twice.weight", "once.weight"}
    opt.add_param_group({"params": model.embedding.weight})
    del opt.param_groups[0]["params"][0]
    assert packs() == {"embedding.weight", "once.weight"}
    del opt
    assert packs() == set()


def test_gradients_that_must_stay_as_they_are():
    flat = torch.zeros(2, *SHAPE)
    params = [torch.ones(SHAPE, requires_grad=True) for _ in range(3)]
    params.append(torch.ones(SHAPE, dtype=torch.float64, requires_grad=True))
    opt, params[0].grad = lp.SGD(params, grad_dtype="int8"), flat[1]
    rows = nn.functional.embedding(torch.tensor([3]), params[1], sparse=True)
    (params[0].sum() + rows.sum() + params[3].sum()).backward()
    with pytest.warns(UserWarning, match="create_graph"):
        params[2].square().sum().backward(create_graph=True)
    assert flat[1].all() and params[1].grad.is_sparse and params[2].grad.requires_grad
    assert not any(isinstance(p.grad, PackedGrad) for p in params_of(opt))


def test_a_gradient_that_the_program_holds_is_still_the_gradient():
    param = torch.zeros(SHAPE, requires_grad=True)
    opt = lp.SGD([param], lr=1.0, grad_dtype="int8")
    param.grad = held = torch.zeros(SHAPE)
    for _ in range(3):
        param.sum().backward()
        opt.step()
        held.zero_()
    assert torch.equal(param, torch.full(SHAPE, -3.0))


def test_a_compiled_model_accumulates_as_an_eager_one():
    (model, opt), (twin, eager) = twins(
        make=lambda: (torch.manual_seed(0), nn.Linear(64, 64))[1], grad_dtype="int8"
    )
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rows in (2, 3, 2):
        x = torch.randn(rows, 64)
        for each in (compiled, twin):
            each(x).square().sum().backward()
    torch.compile(opt.step, backend="aot_eager")()
    eager.step()
    assert_same(opt, eager)


def test_reports_follow_the_run_and_count_the_real_bytes():
    (model, opt), (twin, alone) = twins(grad_dtype="int8", max_grad_norm=1.0)
    audit, history = lp.Audit(opt), lp.History(opt)
    fit(model, opt, range(3))
    fit(twin, alone, range(3))
    assert_same(opt, alone)
    assert audit.to_records() and history.aggregates()["grad_norm"] == pytest.approx(1, rel=1e-4)
    foreseen = lp.inspect(opt).memory["gradients"]
    (model(1) + model.unused.sum()).backward()
    held = [
        p.grad.packed.tensors.values() if isinstance(p.grad, PackedGrad) else [p.grad]
        for p in model.parameters()
    ]
    report = lp.inspect(opt)
    assert foreseen == report.memory["gradients"] == sum(t.nbytes for each in held for t in each)
    assert report.torch_memory["gradients"] == report.memory["weights"]


def test_bad_values_are_refused():
    (_, opt), _ = twins(grad_dtype=torch.int8)
    before = snapshot(opt)
    with pytest.raises(ValueError, match="Invalid grad_dtype: 'fp16'"):
        opt.grad_dtype = "fp16"
    with pytest.raises(ValueError, match="not of a param group"):
        opt.add_param_group({"params": [], "grad_dtype": "int8"})
    assert opt.grad_dtype == "int8"
    assert_same(opt, before)
