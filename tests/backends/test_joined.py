"""The `torch` backend steps small tensors together."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec_optim as lp
from lowprec_optim.backends import runner

from ..family import every_optimizer
from ..helpers import Target, assert_same, params_of, randn, step, train

FALLBACK = Target("torch", "cpu")


def trained(case, dtype, **storage):
    shapes = [*case.shapes, (33, 130), (40, 128), (2, 2100), (0, 3)]
    start = randn(shapes)
    start[-2] = start[-2].T.contiguous().T
    opt = FALLBACK.build(case.cls, start, dtype, **case.options, **storage)
    for number in range(4):
        grads = [grad * 10.0 ** (i - number) for i, grad in enumerate(randn(shapes, number))]
        grads[-3][0, :2] = torch.tensor([math.inf, math.nan]) if case.cls is lp.AdamW else 0
        for index, (param, grad) in enumerate(zip(params_of(opt), grads, strict=True)):
            param.grad = None if (index, number) == (1, 1) else grad.to(dtype)
        opt.step()
    return opt


@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        (torch.bfloat16, {"moment_dtype": "int4", "extra_weight_bits": 8}),
        (torch.float32, {"moment_dtype": "fp16"}),
        (torch.float64, {"moment_dtype": "int8"}),
    ],
    ids=["int4", "fp16", "fp64 weights"],
)
def test_each_tensor_gets_the_bits_that_it_gets_alone(case, dtype, storage, monkeypatch):
    together = trained(case, dtype, **storage)
    monkeypatch.setattr(runner.pieces, "runs", lambda items, *_: ([item] for item in items))
    assert_same(together, trained(case, dtype, **storage))


@pytest.mark.parametrize("shapes", [[(33, 130)], [(33, 130), (40, 130), (5,), (7,)]])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_nothing(shapes, dtype):
    opt, expected = (
        FALLBACK.build(lp.AdamW, randn(shapes), torch.bfloat16, moment_dtype="int8") for _ in "ab"
    )
    with torch.autocast("cpu", dtype):
        train(opt, 2)
    assert_same(opt, train(expected, 2))


class Counting(TorchDispatchMode):
    """Counts the operations that a device would have to run."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("moment_dtype", ["fp16", "int8"])
def test_600_tensors_take_about_as_many_operations_as_one_of_their_size(moment_dtype):
    def operations(shapes):
        opt = FALLBACK.build(lp.AdamW, randn(shapes), moment_dtype=moment_dtype, max_grad_norm=1.0)
        step(train(opt, 2), randn(shapes))
        with Counting() as counting:
            opt.step()
        return counting.count

    shapes = [(4096 + i,) for i in range(600)]
    assert operations(shapes) < 1.5 * operations([(sum(n for (n,) in shapes),)])
