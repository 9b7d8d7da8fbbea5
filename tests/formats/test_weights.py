"""16-bit weights: dithered, or with extra bits."""

import math

import pytest
import torch

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import error, flat, params_of, randn, step, train, weights


def masters(opt):
    return flat(lp.master_weights(opt, torch.nn.ParameterList(params_of(opt))).values())


def with_parameters(target, cls, tensors, dtype, **options):
    params = [torch.nn.Parameter(p.detach()) for p in target.params(tensors, dtype)]
    return cls(params, backend=target.backend, **options)


def bf16_run(case, target, dtype, steps=20, **options):
    start = [t.bfloat16() for t in randn(case.shapes)]
    opt = with_parameters(
        target, case.cls, start, dtype, **case.options, moment_dtype="fp16", **options
    )
    for number in range(steps):
        step(opt, [g.bfloat16() for g in randn(case.shapes, number + 1)])
    return opt, flat(start)


@every_optimizer
def test_16_extra_bits_are_exactly_the_fp32_weight(case, target):
    if target.device == "xla":
        pytest.skip("XLA fuses multiply-adds differently in two graphs: see the next test")
    opt, _ = bf16_run(case, target, torch.bfloat16, extra_weight_bits=16)
    wide, _ = bf16_run(case, target, torch.float32, extra_weight_bits=16)
    assert torch.equal(masters(opt), weights(wide))
    assert ((weights(opt) - weights(wide)).abs() <= 2**-8 * weights(wide).abs()).all()
    assert opt.state[params_of(opt)[0]]["weight_low"].dtype == torch.int16
    assert "weight_low" not in wide.state[params_of(wide)[0]]


def test_16_extra_bits_lose_nothing(target):
    opt = with_parameters(
        target, lp.SGD, [torch.zeros(3000)], torch.bfloat16, lr=1.0, extra_weight_bits=16
    )
    exact = torch.zeros(3000)
    for number in range(12):
        grad = (torch.randn(3000) * 4.0**-number).bfloat16()
        step(opt, [grad])
        exact -= grad.float()
    assert torch.equal(masters(opt), exact.double())


@every_optimizer
def test_8_extra_bits_keep_24(case, target):
    opt, _ = bf16_run(case, target, torch.bfloat16, extra_weight_bits=8)
    wide, _ = bf16_run(case, target, torch.float32)
    assert opt.state[params_of(opt)[0]]["weight_low"].dtype == torch.int8
    assert not (masters(opt).float().view(torch.int32) & 0xFF).any()
    # 20 roundings, each within one place of 16 significant bits.
    assert error(masters(opt), weights(wide)) < math.sqrt(20) * 2**-15


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_far_below_the_last_place_add_up(target, dtype):
    opt = target.build(lp.SGD, [torch.ones(4000)], dtype, lr=1e-4)
    for _ in range(200):
        step(opt, [torch.ones(4000)])
    assert float(1 - weights(opt).mean()) == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize("bits", [0, 8, 16])
@pytest.mark.parametrize("decay", [1e-4, 1e-6])
def test_small_weight_decay_neither_stalls_nor_races(target, decay, bits):
    start = (1 + torch.rand(2**16)).bfloat16()
    opt = with_parameters(
        target, lp.AdamW, [start], None, lr=0.01, weight_decay=100 * decay, extra_weight_bits=bits
    )
    for _ in range(100):
        step(opt, [torch.zeros_like(start)])
    lost = 1 - masters(opt).sum() / start.double().sum()
    assert float(lost) == pytest.approx(1 - (1 - decay) ** 100, rel=0.03)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, -3e38, 1e-30, math.inf])
def test_overwritten_weights_stay_as_written(target, bits, value):
    opt = train(
        target.build(lp.SGD, randn([(500,)]), torch.bfloat16, lr=0.01, extra_weight_bits=bits), 3
    )
    (p,) = params_of(opt)
    with torch.no_grad():
        p.fill_(value)
    written = weights(opt)
    step(opt, [torch.zeros(500)])
    assert torch.equal(weights(opt), written)


def test_extra_bits_convert_at_load(target):
    wide = train(
        with_parameters(target, lp.SGD, randn([(500,)]), torch.bfloat16, extra_weight_bits=16), 3
    )
    for bits, tolerance in ((None, 0), (8, 2**-15), (0, 2**-8)):
        opt = lp.SGD(params_of(wide), extra_weight_bits=bits)
        opt.load_state_dict(wide.state_dict())
        torch.testing.assert_close(masters(opt), masters(wide), rtol=tolerance, atol=0)
        assert ("weight_low" in opt.state[params_of(opt)[0]]) == (bits != 0)
        again = lp.SGD(params_of(wide), extra_weight_bits=16)
        again.load_state_dict(opt.state_dict())
        assert torch.equal(masters(again), masters(opt))


def test_extra_bits_refuse_fp16_weights():
    with pytest.raises(ValueError, match=r"needs bf16 weights, not fp16.*exponents"):
        lp.AdamW([torch.ones(2, dtype=torch.float16, requires_grad=True)], extra_weight_bits=16)


def test_master_weights_load_into_an_fp32_model():
    def build():
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
        )
        model[2].weight = model[0].weight
        return model

    model = build().bfloat16()
    opt = train(lp.AdamW(model.parameters(), extra_weight_bits=16), 2)
    exported = lp.master_weights(opt, model)
    assert {t.dtype for t in exported.values()} == {torch.float32, torch.int64}
    assert not torch.equal(exported["2.weight"], model[2].weight.float())
    wide = build()
    wide.load_state_dict(exported)
    torch.testing.assert_close(wide[0].weight, model[0].weight.float(), rtol=2**-8, atol=0)


def test_master_weights_needs_every_optimizer_that_has_extra_bits():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in "abc")).bfloat16()
    ours = [train(lp.SGD(layer.parameters(), extra_weight_bits=16), 2) for layer in model[:2]]
    with pytest.raises(ValueError, match=r"extra bits of 2 parameters, such as '1\.weight'"):
        lp.master_weights(ours[0], model)
    found = lp.master_weights([*ours, torch.optim.SGD(model[2].parameters())], model)
    for index, opt in enumerate(ours):
        alone = lp.master_weights(opt, model[index])["weight"]
        assert torch.equal(found[f"{index}.weight"], alone)
        assert not torch.equal(alone, model[index].weight.float())
