"""Each optimizer against the real class that it replaces."""

import copy
import inspect
import re

import pytest
import torch

import lowprec_optim as lp

from ..family import BY_NAME, CASES, every_optimizer, every_variant
from ..helpers import error, flat, params_of, randn, step, train, weights


def movement_error(case, target, options, steps, dtype=torch.float32, **storage):
    """Against the stock class in fp64: in fp32 its own `1 - lr * weight_decay` is off by more."""
    start = [t.to(dtype) for t in randn(case.shapes)]
    opt = train(target.build(case.cls, start, **options, **storage), steps)
    stock = train(
        case.build_stock([t.double() if case.wide else t for t in start], **options), steps
    )
    return error(weights(opt) - flat(start), weights(stock) - flat(start))


@every_variant
def test_fp32_moments_follow_the_stock_class(case, options, target):
    # At the default lr the movement is small beside the weights' own rounding.
    allowed = case.rounding * (1 if "lr" in options else 5)
    assert movement_error(case, target, options, 12, moment_dtype="fp32") < allowed


@every_variant
def test_fp16_moments_move_the_weights_alike(case, options, target):
    assert movement_error(case, target, options, 60, moment_dtype="fp16") < case.movement


@every_optimizer
def test_fp64_weights_are_computed_in_fp64(case, target):
    opt = train(case.build(target, torch.float64), 1)
    assert set(opt.active_backends.values()) == {"torch"}
    allowed = 1e-12 if case.wide else case.rounding
    assert movement_error(case, target, case.options, 6, torch.float64) < allowed
    assert (
        movement_error(case, target, case.options, 6, torch.float64, moment_dtype="fp16")
        < case.movement
    )


@every_optimizer
def test_arguments_and_defaults_agree_with_the_stock_class(case):
    stock = type(case.build_stock(randn(case.shapes)))
    theirs, ours = (inspect.signature(cls).parameters for cls in (stock, case.cls))
    for name in theirs:
        assert (ours[name].default, ours[name].kind) == (theirs[name].default, theirs[name].kind)
    positional = [name for name, each in ours.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]


@every_optimizer
def test_each_parameter_counts_its_own_steps(case, target):
    start = randn(case.shapes)
    opt, stock = case.build(target), case.build_stock(start, **case.options)
    for number in range(1, 13):
        grads = [
            g if number % (i + 1) == 0 else None for i, g in enumerate(randn(case.shapes, number))
        ]
        step(opt, grads)
        step(stock, grads)
    assert [int(opt.state[p]["step"]) for p in params_of(opt)[:3]] == [12, 6, 4]
    assert error(weights(opt) - flat(start), weights(stock) - flat(start)) < case.rounding


@every_optimizer
@pytest.mark.parametrize("moment_dtype", ["fp32", "fp16"])
def test_a_run_moves_from_the_stock_class_and_back(case, target, moment_dtype):
    start = randn(case.shapes)
    whole = train(case.build_stock(start, **case.options), 15)
    first = train(case.build_stock(start, **case.options), 5)
    opt = target.build(case.cls, params_of(first), moment_dtype=moment_dtype)
    opt.load_state_dict(first.state_dict())
    train(opt, 5, first=6)
    last = case.build_stock(params_of(opt))
    last.load_state_dict(lp.to_torch_state_dict(opt))
    train(last, 5, first=11)
    allowed = case.rounding if moment_dtype == "fp32" else case.movement
    assert error(weights(last) - flat(start), weights(whole) - flat(start)) < allowed
    assert opt.param_groups[0]["moment_dtype"] == moment_dtype
    assert last.param_groups[0].keys() == whole.param_groups[0].keys()


def test_the_way_back_can_keep_fused():
    opt = train(lp.AdamW([torch.ones(4, requires_grad=True)], moment_dtype="fp16"), 2)
    stock = torch.optim.AdamW(params_of(opt), fused=True)
    stock.load_state_dict(lp.to_torch_state_dict(opt, like=stock))
    assert stock.param_groups[0]["fused"] is True
    assert train(stock, 1).state_dict()["state"][0]["step"] == 3


@pytest.mark.parametrize(
    ("saver", "loader"), [(a, b) for a in CASES for b in CASES if a is not b], ids=lambda c: c.name
)
def test_a_checkpoint_of_another_optimizer_is_refused(saver, loader, tmp_path):
    def build(case):
        return case.cls([torch.ones(3, 3, requires_grad=True)], **case.options, backend="torch")

    source, opt = train(build(saver), 1), build(loader)
    stock = train(saver.build_stock([torch.ones(3, 3)], **saver.options), 1)
    lp.save(source, tmp_path / "f")
    for load in (
        lambda: opt.load_state_dict(source.state_dict()),
        lambda: opt.load_state_dict(stock.state_dict()),
        lambda: lp.load(opt, tmp_path / "f"),
    ):
        if {saver.name, loader.name} == {"Adam", "AdamW"}:
            load()
            assert opt.param_groups[0]["decoupled_weight_decay"]
        else:
            with pytest.raises(lp.CheckpointError, match=rf"\b{saver.name}\b.*\b{loader.name}\b"):
                load()


def test_a_checkpoint_of_an_optimizer_that_we_lack_is_refused():
    stock = train(torch.optim.RAdam([torch.ones(3, requires_grad=True)]), 1)
    with pytest.raises(lp.CheckpointError, match="settings"):
        lp.Adam(params_of(stock)).load_state_dict(stock.state_dict())


def test_lion_can_decay_apart_from_the_learning_rate(target):
    options = {"lr": 0.01, "weight_decay": 0.003, "decoupled_weight_decay": True}
    assert movement_error(BY_NAME["Lion"], target, options, 6) < 2e-5


def test_adafactor_works_with_its_schedule(target):
    from transformers.optimization import AdafactorSchedule

    case, rates = BY_NAME["Adafactor"], []
    for opt in (
        case.build(target, warmup_init=True),
        case.build_stock(randn(case.shapes), warmup_init=True),
    ):
        schedule = AdafactorSchedule(opt)
        for number in range(1, 5):
            train(opt, 1, number)
            schedule.step()
            rates.append(float(schedule.get_last_lr()[0]))
    assert rates[:4] == pytest.approx(rates[4:], rel=1e-4)


def torchs_info(name):
    from torch.testing._internal.common_optimizers import optim_db

    return next(info for info in optim_db if info.optim_cls is getattr(torch.optim, name))


TORCHS = [case.name for case in CASES if case.stock == "torch.optim"]


@pytest.mark.parametrize("name", TORCHS)
def test_torchs_own_valid_inputs(name, target):
    case = BY_NAME[name]
    for given in torchs_info(name).optim_inputs_func(device="cpu"):
        start = randn(case.shapes)
        opt = train(target.build(case.cls, start, **copy.deepcopy(given.kwargs)), 4)
        stock = train(case.build_stock(start, **copy.deepcopy(given.kwargs)), 4)
        # Muon's bf16 rounding is relative to its movement, which is at most that of 4 steps.
        slack = case.rounding * float((weights(stock) - flat(start)).abs().max())
        torch.testing.assert_close(
            weights(opt), weights(stock), rtol=1.3e-6, atol=1e-6 + slack, msg=given.desc
        )


@pytest.mark.parametrize("name", TORCHS)
def test_torchs_own_invalid_inputs(name):
    checked = 0
    for bad in torchs_info(name).optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = bad.optimizer_error_input
        if given.kwargs.get("foreach") or given.kwargs.get("fused"):
            # A limit of torch's own implementations.
            train(getattr(lp, name)([torch.ones(2, requires_grad=True)], **given.kwargs), 1)
            continue
        params = [torch.ones(2, 2, requires_grad=True)] if given.params is None else given.params
        expect = pytest.warns if issubclass(bad.error_type, Warning) else pytest.raises
        with expect(bad.error_type, match=re.compile(bad.error_regex)):
            getattr(lp, name)(params, **given.kwargs).step()
        checked += 1
    assert checked >= 5


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (lp.Lion, {"lr": -1}, "learning rate: -1"),
        (lp.Lion, {"betas": (0.9, 1.5)}, "index 1: 1.5"),
        (lp.Lion, {"weight_decay": float("nan")}, "weight_decay value: nan"),
        (lp.Adafactor, {"lr": 0.1}, "Cannot combine"),
        (lp.Adafactor, {"lr": 0.1, "relative_step": False, "warmup_init": True}, "warmup_init"),
        (lp.Adafactor, {"relative_step": False}, "requires an `lr`"),
        (lp.Adafactor, {"clip_threshold": 0}, "clip_threshold"),
        (lp.Adafactor, {"decay_rate": 0.8}, "decay_rate"),
        (lp.Muon, {"ns_steps": 100}, "less than 100"),
    ],
)
def test_invalid_hyperparameters(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls([torch.ones(2, 2, requires_grad=True)], **options)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_steps_twice_as_in_torch(target):
    results = []
    for make, (p,) in (
        (lambda ps: lp.AdamW(ps, lr=0.1, backend=target.backend), target.params([torch.ones(5)])),
        (lambda ps: torch.optim.AdamW(ps, lr=0.1), [torch.ones(5, requires_grad=True)]),
    ):
        opt = make([p, p])
        for _ in range(3):
            step(opt, [torch.arange(5.0)] * 2)
        results.append(p.detach().cpu())
    torch.testing.assert_close(*results)
