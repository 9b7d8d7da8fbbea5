"""The CPU kernel's short path gives the full path's bits, whatever a block holds."""

import math
from functools import cache
from typing import ClassVar

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.backends import graph, tile_step
from lowprec_optim.backends.cpu import blocked, chunk, compiler, launch

from ..family import every_elementwise
from ..helpers import Target, assert_same, params_of, randn

ODD_GRADIENTS = [0.0, -0.0, 1e-42, 1e-30, 1e-21, 1e19, 1e22, 3e38, math.inf, -math.inf, math.nan]


def trained(cls, dtype, **options):
    """Each row has one oddity, far enough from the last that the kernel tries the short path."""
    shape = (2 * len(ODD_GRADIENTS) + 3, (blocked._FULL_TILES + 2) * chunk.BLOCKED_TILE)
    opt = Target("numba", "cpu").build(cls, randn([shape]), dtype, **options)
    (param,) = params_of(opt)
    for number in range(5):
        (grad,) = randn([shape], number)
        for row, value in enumerate(ODD_GRADIENTS):
            grad[row, -5] = value  # One element, always.
            grad[-1 - row, -128:] *= value if number == 2 else 1  # A whole block, once.
        param.data[-12, -1] = math.inf
        (param * grad.to(dtype)).sum().backward()
        opt.step()
        opt.zero_grad()
        if number == 3:
            for key in (key for key in opt.state[param].own() if key.endswith("_scale")):
                opt.state[param][key].mul_(0.5)
    return opt


@pytest.fixture
def recompiling(monkeypatch):
    def patch(*arguments):
        monkeypatch.setattr(*arguments)
        monkeypatch.setattr(launch, "compiled", cache(compiler.compiled.__wrapped__))

    return patch


def assert_paths_agree(recompiling, *arguments, **options):
    both = trained(*arguments, **options)
    recompiling(graph.Graph, "_assume", lambda self, condition: condition)
    assert_same(both, trained(*arguments, **options))


@every_elementwise
def test_every_optimizer_in_int8(case, recompiling):
    assert_paths_agree(recompiling, case.cls, torch.float32, **case.options, moment_dtype="int8")


class Summing(lp.Elementwise):
    """Its sum has two products to fuse with, of which one is the decoding's."""

    buffers: ClassVar = {"m": "mean"}

    @staticmethod
    def coefficients(group, step):
        return {"gain": 0.3}

    @staticmethod
    def update(w, g, moments, k):
        m = moments["m"] + k.gain * g
        return w - m, {"m": m}


def test_a_sum_fuses_with_the_same_product_on_both_paths(recompiling):
    assert_paths_agree(recompiling, Summing, torch.float32, defaults={}, moment_dtype="int8")


@pytest.mark.parametrize("moment_dtype", ["int4", "fp16"])
def test_with_8_bit_gradients_and_extra_bits(moment_dtype, recompiling):
    options = {"moment_dtype": moment_dtype, "grad_dtype": "int8", "extra_weight_bits": 8}
    assert_paths_agree(recompiling, lp.AdamW, torch.bfloat16, **options)


@pytest.mark.parametrize("moment_dtype", ["int8", "int4"])
def test_the_short_path_is_taken_and_needs_its_checks(moment_dtype, recompiling):
    expected = trained(lp.AdamW, torch.float32, moment_dtype=moment_dtype)
    recompiling(tile_step, "_strictest", lambda checks: [])
    with pytest.raises(AssertionError):
        assert_same(trained(lp.AdamW, torch.float32, moment_dtype=moment_dtype), expected)
