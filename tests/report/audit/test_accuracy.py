"""`Audit`, against whole optimizers that get the same gradients."""

import numpy as np
import pytest
import safetensors.torch
import torch

import lowprec_optim as lp
from lowprec_optim.report.audit.sampling import StratifiedSample

from ...helpers import DATA, params_of, randn, step
from .test_audit import errors, stock

FORMATS = ("int4", "int8", "fp16", "bf16")


def compare(opt, gradients, steps, start=0):
    """The audit of a stock optimizer, and the true errors of AdamW over the last fifth."""
    shapes, squares = [p.shape for p in params_of(opt)], 0
    twins = [stock(shapes, lp.AdamW, moment_dtype=name) for name in ("fp32", *FORMATS)]
    for number in range(steps):
        if number == start:
            audit = lp.Audit(opt)
        grads = gradients(number)
        for param in (param for twin in twins for param in params_of(twin)):
            param.detach().zero_()  # After the step, it is the update.
        for each in (opt, *twins):
            step(each, grads)
        if number >= 0.8 * steps:
            exact, *others = ([p.detach().double() for p in params_of(twin)] for twin in twins)
            gaps = [exact, *([a - b for a, b in zip(o, exact, strict=True)] for o in others)]
            squares += torch.tensor([[gap.square().sum() for gap in row] for row in gaps])
    true = (squares[1:] / squares[0]).sqrt()
    keys = [(f"p{i}", name) for name in FORMATS for i in range(len(shapes))]
    return audit, dict(zip(keys, true.flatten().tolist(), strict=True))


def assert_near(audit, true):
    ratios = {key: found / true[key] for key, found in errors(audit).items()}
    assert ratios.keys() == true.keys()
    assert all(1 / 1.5 < ratio < 1.5 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("start", [0, 40])
def test_it_is_near_the_true_error_on_real_gradients(start):
    traces = list(safetensors.torch.load_file(DATA / "distilgpt2_gradients.safetensors").values())
    rows = torch.randint(150, (300, 1))

    def gradients(number):  # Each row replays the trace from a place of its own.
        return [trace[(number + rows[:, 0]) % 150, :200].float() for trace in traces]

    assert_near(*compare(stock([(300, 200)] * 2, weight_decay=0), gradients, 150, start))


def test_it_sees_what_fp16_cannot_hold_and_chooses_formats_by_it():
    """The first tensor's peak is in one element. Only 3% of the second's rows are tiny."""
    shapes = [(2000, 128)] * 3 + [(70,)]
    sizes = torch.where(torch.rand(2000, 1) < 0.03, 1e-5, 1e8)

    def gradients(number):
        grads = randn(shapes, number)
        grads[0][1234, 56], grads[1] = 1e14 if number == 20 else 0, grads[1] * sizes
        return grads

    audit, true = compare(stock(shapes, weight_decay=0), gradients, 100)
    assert true["p0", "fp16"] > 0.5 and true["p1", "fp16"] > 0.05
    assert_near(audit, true)

    def chosen(*limit):
        with pytest.warns(UserWarning, match="Too few steps"):
            groups = audit.param_groups(*limit)
        return {name: g["moment_dtype"] for g in groups for name, _ in g["params"]}

    assert set(chosen().values()) == {"int8"}
    # The last is too small for 8 bits, so that option already gives it fp16.
    assert chosen(0.012) == {"p0": "bf16", "p1": "bf16", "p2": "fp16", "p3": "int8"}
    assert set(chosen(0).values()) == {"fp32"}


def test_it_finds_the_few_rows_of_a_table_that_are_ever_used():
    def gradients(number):  # The tiny rows wake up late.
        grad, used = torch.zeros(4000, 64), torch.randint(20, (8,)) * 199
        grad[used] = 1e8 * torch.randn(8, 64)
        if number > 15:
            grad[used + 1] = 1e-5 * torch.randn(8, 64)
        return [grad]

    audit, true = compare(stock([(4000, 64)], weight_decay=0), gradients, 100)
    assert true["p0", "fp16"] > 0.3
    assert_near(audit, true)


@pytest.mark.parametrize("count", [2, 3, 8, 96])
def test_a_sample_always_has_the_peak_and_stands_for_every_active_block(count):
    random, sample = np.random.default_rng(count), StratifiedSample(count, seed=0)
    for active, decades in [(0, 1), (0.02, 1), (1, 30), (0.5, 8), (1, 0.1), (1, 0.1), (0, 1)]:
        sizes = (10 ** random.uniform(-decades, 0, 300) * (random.random(300) < active)).astype(
            "f4"
        )
        _, multiplicities = sample.resample(sizes)
        held = sizes[sample.blocks]
        assert len(set(sample.blocks)) == count and 2 * held.max() >= sizes.max()
        assert multiplicities[held > 0].sum() == pytest.approx(np.count_nonzero(sizes))
        assert not len(sample.resample(sizes)[0]), "the same sizes should replace no block"


@pytest.mark.parametrize("start", [0, 150])
def test_it_follows_centered_rmsprop_where_the_variance_is_small(start):
    shapes, options = [(64, 128)], {"centered": True, "alpha": 0.9}
    opt = torch.optim.RMSprop([torch.zeros(64, 128, requires_grad=True)], **options)
    twins = {
        name: lp.RMSprop([torch.zeros(64, 128, requires_grad=True)], moment_dtype=name, **options)
        for name in ("fp32", *FORMATS)
    }
    squares = dict.fromkeys(twins, 0.0)
    for number in range(300):
        if number == start:
            audit = lp.Audit(opt)
        grads = [randn(shapes)[0] + 0.1 * randn(shapes, seed=number + 1)[0]]
        for twin in twins.values():
            params_of(twin)[0].detach().zero_()
            step(twin, grads)
        step(opt, grads)
        exact = params_of(twins["fp32"])[0].detach().double()
        for name, twin in twins.items() if number >= 240 else ():
            gap = exact if name == "fp32" else params_of(twin)[0].detach() - exact
            squares[name] += float(gap.square().sum())
    assert_near(audit, {("param_0", f): (squares[f] / squares["fp32"]) ** 0.5 for f in FORMATS})
