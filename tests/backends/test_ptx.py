"""The GPU kernels as they are compiled."""

import math
import re
from functools import cache

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.backends.gpu import kernel, launch
from lowprec_optim.formats.base import Extent

from ..helpers import Target, assert_same, error, flat, params_of, randn, step, weights

pytest.importorskip("triton")

from .ptx.card import Card, compiled

SIMULATED, REFERENCE = Target("triton", "cpu"), Target("torch", "cpu")
KINDS = {
    "fp16": (lp.AdamW, torch.float32, {"moment_dtype": "fp16"}),
    "int8": (lp.AdamW, torch.bfloat16, {"moment_dtype": "int8"}),
    "int4 and 8-bit gradients": (
        lp.AdamW,
        torch.bfloat16,
        {"moment_dtype": "int4", "grad_dtype": "int8", "max_grad_norm": 1.0},
    ),
    "int8 beside fp16, and extra bits": (
        lp.Adam,
        torch.bfloat16,
        {"moment_dtype": "int8", "amsgrad": True, "extra_weight_bits": 8},
    ),
    "a lone mean": (lp.SGD, torch.float32, {"moment_dtype": "int8", "momentum": 0.9}),
    "fp16 weights": (lp.AdamW, torch.float16, {"moment_dtype": "fp32"}),
    "a preview": (lp.Muon, torch.float32, {"moment_dtype": "bf16"}),
}
card_of = cache(Card)


@pytest.fixture
def use(monkeypatch):
    def use(card):
        monkeypatch.setattr(launch, "prepare", card.prepare)
        return card

    return use


def trained(target, kind, shape=(33, 136)):
    """Two steps, each of two backward passes."""
    cls, dtype, options = KINDS[kind]
    opt = target.build(cls, [torch.zeros(shape)], dtype, lr=0.01, **options)
    (param,) = params_of(opt)
    for number in range(4):
        (param * randn([shape], number)[0].to(dtype)).sum().backward()
        if number % 2:
            param.grad.norm()
            opt.step()
            opt.zero_grad()
    return opt


@pytest.mark.parametrize(
    ("kind", "architecture"), [*((kind, 90) for kind in KINDS), ("fp16", 80), ("int8", 80)]
)
def test_kernels_pass_the_self_test_and_train(use, kind, architecture):
    use(card_of(architecture))
    opt, expected = trained(SIMULATED, kind), trained(REFERENCE, kind)
    assert set(opt.active_backends.values()) == {"triton"}
    # A last place tips a few codes and weights. With another dither, the error is over 1e-2.
    assert error(weights(opt), weights(expected)) < 2e-3
    for program, _ in opt._stepper.runner._compiled:
        code = [compiled(program, name, "cuda", architecture).asm["ptx"] for name in kernel.KERNELS]
        assert ".f64" not in "".join(code)
        # A thread moves 8 elements in a 16-byte vector, or in 8 bytes if they are codes.
        vectors = (
            128
            // kernel.threads(program, "update")
            * sum(
                -(-dtype.itemsize // 2)
                for key, (dtype, extent) in program.tensors.items()
                if extent is Extent.ELEMENT and key in program.written
            )
        )
        assert len(re.findall(r"st\.global\.v[24]", code[0])) == vectors
        assert not re.search(r"ld\.global\.[bus](8|16)\b", code[0])


@pytest.mark.parametrize("kind", ["fp16", "int4 and 8-bit gradients"])
def test_kernels_compile_for_rocm_with_vectors_and_no_fp64(kind):
    for program, _ in trained(REFERENCE, kind)._stepper.runner._compiled:
        code = [compiled(program, name, "hip", "gfx942").asm["amdgcn"] for name in kernel.KERNELS]
        assert re.search("load_dwordx[24]", code[0]) and re.search("store_dwordx[24]", code[0])
        assert "_f64" not in "".join(code)


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("kind", ["fp16", "int8"])
def test_the_three_update_kernels_give_the_same_bits(use, kind):
    """A misaligned gradient goes to `update_unusual`, and a misaligned weight to `update_edges`."""
    card, (cls, dtype, options), runs = use(card_of(90)), KINDS[kind], []
    first, grad = (each.to(dtype) for each in randn([(32, 128)] * 2))
    grad[9, 5], grad[30, 0] = math.inf, math.nan  # In the second and the last of four tiles.
    for odd_one, left_out in (("none", 0b1010), ("grad", -1), ("weight", -1)):
        runs.append(opt := SIMULATED.build(cls, [first], dtype, **options))
        step(opt, [first])
        (param,) = params_of(opt)
        param.data = misaligned(param) if odd_one == "weight" else param.data
        param.grad = misaligned(grad) if odd_one == "grad" else grad
        opt.step()
        assert card.left_out == [left_out]
    assert_same(runs[0], runs[1])
    assert_same(runs[0], runs[2])


@pytest.mark.parametrize("length", [32, 136, 640, 8200, 16_392])
def test_chunks_that_begin_and_end_anywhere_in_a_row(use, length):
    use(card_of(90))
    shapes = [(max(2, 9000 // -(-length // 128) // 128 * 2), length)]
    runs = [
        t.build(lp.AdamW, [torch.zeros(*shapes)], torch.bfloat16, moment_dtype="int8")
        for t in (SIMULATED, REFERENCE)
    ]
    for opt in runs:
        for number in range(2):
            step(opt, randn(shapes, number))
    assert error(*(flat(params_of(opt)) for opt in runs)) < 2e-3


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        (r"bar\.sync.*;", "", "a race between warps"),
        (r"@%p\d+ ld\.global\.v", "ld.global.v", "out of bounds"),
        (r"(ld\.global\.v4.* \+ )0", r"\g<1>4", "misaligned"),
        (r"max\.NaN", "max", "self-test of NaN"),
        (r"sqrt\.approx\.ftz", "rcp.approx.ftz", "self-test"),
    ],
    ids=["no barrier", "no mask", "misaligned", "NaN passed over", "wrong instruction"],
)
def test_a_planted_fault_is_found(use, right, wrong, complaint):
    use(Card(90, edit=lambda ptx: re.sub(right, wrong, ptx)))
    with pytest.raises(RuntimeError, match=complaint):
        trained(SIMULATED, "int8")
