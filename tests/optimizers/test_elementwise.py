"""Optimizers that users define."""

import math
import pickle
from typing import ClassVar

import pytest
import torch

import lowprec_optim as lp

from ..helpers import assert_same, error, flat, params_of, randn, run_python, step, train, weights

SHAPES = [(40, 130), (7,)]


class Cautious(lp.Elementwise):
    """The example of docs/adding-an-optimizer.md."""

    buffers: ClassVar = {"exp_avg": "mean / exp_avg_sq", "exp_avg_sq": "squares"}

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, **options):
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)

    @staticmethod
    def coefficients(group, step):
        beta1, beta2 = group["betas"]
        return {
            "rest1": 1 - beta1,
            "rest2": 1 - beta2,
            "rate": group["lr"] / (1 - beta1**step),
            "correction": 1 / (1 - beta2**step),
            "eps": group["eps"],
            "decay": group["lr"] * group["weight_decay"],
        }

    @staticmethod
    def update(weight, grad, moments, k):
        m = torch.lerp(moments["exp_avg"], grad, k.rest1)
        v = torch.lerp(moments["exp_avg_sq"], grad**2, k.rest2)
        change = k.rate * m * (m * grad > 0) / ((v * k.correction).sqrt() + k.eps)
        return weight - k.decay * weight - change, {"exp_avg": m, "exp_avg_sq": v}


def cautious_in_fp64(steps, lr, decay):
    w = flat(randn(SHAPES))
    m = v = torch.zeros_like(w)
    for t in range(1, steps + 1):
        g = flat(randn(SHAPES, seed=t))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
        w = w * (1 - lr * decay) - lr * torch.where(u.sign() == g.sign(), u, 0)
    return w


@pytest.mark.parametrize(
    ("moment_dtype", "allowed"), [("fp32", 1e-5), ("fp16", 1e-3), ("int8", 0.02)]
)
def test_the_example_follows_fp64(target, moment_dtype, allowed):
    opt = target.build(
        Cautious, randn(SHAPES), lr=0.01, weight_decay=0.1, moment_dtype=moment_dtype
    )
    start = weights(opt)
    assert error(weights(train(opt, 12)) - start, cautious_in_fp64(12, 0.01, 0.1) - start) < allowed
    assert list(opt.active_backends.values()) == [target.backend]


def test_it_has_checkpoints_a_view_clipping_and_a_report(tmp_path):
    def build(tensors):
        params = [t.detach().clone().requires_grad_() for t in tensors]
        return Cautious(params, moment_dtype="int8", max_grad_norm=1.0, backend="torch")

    opt = train(build(randn(SHAPES)), 3)
    p = params_of(opt)[0]
    assert torch.equal(opt.state[p]["exp_avg"], opt.moments(p)["exp_avg"])
    assert "param_0_exp_avg_0.SCALE_VALUE" in opt.state_dict()
    assert opt.moments(p)["exp_avg"].norm() < 0.3 < opt.grad_norm
    lp.save(opt, tmp_path / "f")
    others = [build(params_of(opt)), build(params_of(opt)), pickle.loads(pickle.dumps(opt))]
    lp.load(others[0], tmp_path / "f")
    others[1].load_state_dict(opt.state_dict())
    train(opt, 2, first=4)
    for other in others:
        assert_same(train(other, 2, first=4), opt)
    with pytest.raises(lp.CheckpointError, match="Cautious cannot be loaded into AdamW"):
        lp.load(lp.AdamW(params_of(opt)), tmp_path / "f")
    with pytest.raises(lp.CheckpointError, match="AdamW cannot be loaded into Cautious"):
        opt.load_state_dict(train(torch.optim.AdamW(params_of(opt)), 1).state_dict())

    code = """
        import sys, lowprec_optim as lp
        lp.convert(*sys.argv[1:], "bf16")
        print(lp.inspect(sys.argv[2]))
    """
    result = run_python(code, tmp_path / "f", tmp_path / "g")
    assert "Cautious" in result.stdout and "exp_avg_sq" in result.stdout, result.stderr
    lp.load(opt, tmp_path / "g")
    assert opt.state[p]["step"] == 3


def defined(function, **kinds):
    class Defined(lp.Elementwise):
        buffers, update = kinds, staticmethod(function)
        coefficients = staticmethod(lambda group, step: {"c": 0.3, "on": True})

    return lambda params, **options: Defined(params, {}, **options)


def everything(w, g, moments, k):
    mask = torch.logical_and(w.gt(0), ~g.isnan()) | (g.abs() < k.c)
    terms = [
        torch.sign(g)
        + w.sgn().neg()
        + abs(w).pow(1.5)
        + torch.rsqrt(g.square() + 1)
        + (w**2 + 1) ** -1,
        torch.max(w, g) - torch.minimum(w, k.c) + w.clamp(-k.c, k.c) + g.clamp_min(0.1) + g.relu(),
        torch.addcmul(w, g, g, value=k.c).addcdiv(g, w * w + 1, value=2).add(g, alpha=k.c).sub(w),
        mask * g + mask.float() - 2 * mask.to(g.dtype) + w.where(mask, g) + g.masked_fill(mask, 3),
        g * ((g > 0) + (w > 0)) + torch.where((g > 0) * (w > 0), g, w),
        torch.where(g.isfinite(), torch.ones_like(g), torch.zeros_like(g)).mul(w).div(k.c),
    ]
    return 0.1 * sum(terms) if k.on else w, {
        "last": w.detach(),
        "zero": torch.zeros_like(g),
        "g": g,
    }


def test_each_operation_does_in_a_kernel_what_it_does_in_torch(target):
    kinds = {"last": "weight", "zero": "squares", "g": "mean"}
    (w,), (g,) = randn([(4200,)]), randn([(4200,)], seed=1)
    opt = target.build(defined(everything, **kinds), [w], moment_dtype="int8")
    step(opt, [g])
    k = type("K", (), {"c": torch.tensor(0.3), "on": True})
    torch.testing.assert_close(weights(opt).float(), everything(w, g, {}, k)[0])
    found = {key: value.cpu() for key, value in opt.moments(*params_of(opt)).items()}
    assert torch.equal(found["last"], w) and not found["zero"].any()
    assert error(found["g"], g) < 0.02


def subtracts_in_place(w, g, moments, k):
    w -= g
    return w, {}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w, g, m, k: (w if g > 0 else -w, {}), r"branch on a tensor.*torch\.where"),
        (lambda w, g, m, k: (w if k.c else -w, {}), "bool from `coefficients`"),
        (lambda w, g, m, k: (w - torch.tanh(g), {}), "`tanh` cannot be traced.*use arithmetic"),
        (lambda w, g, m, k: (w - g / g.norm(), {}), "`norm`.*on its own"),
        (lambda w, g, m, k: (w - torch.max(g), {}), "`max`.*on its own"),
        (lambda w, g, m, k: (w - g[0], {}), "`indexing`"),
        (lambda w, g, m, k: (w.add_(g), {}), "`add_`.*in place"),
        (subtracts_in_place, "`-=`.*in place"),
        (lambda w, g, m, k: (w - math.sqrt(k.c), {}), "math.*`coefficients`"),
        (lambda w, g, m, k: (w - g**k.c, {}), "power"),
        (lambda w, g, m, k: (w - g.to(torch.float16), {}), "float16"),
        (lambda w, g, m, k: (w - g * torch.ones(3), {}), "tensor from outside"),
        (lambda w, g, m, k: w - g, "return the new weight, and a dict"),
        (lambda w, g, m, k: (k.c, {}), "new weight must be"),
    ],
)
def test_what_cannot_be_traced_is_named_when_the_optimizer_is_made(function, message):
    with pytest.raises(TypeError, match=f"In Defined.update.*{message}"):
        defined(function)([torch.ones(3, requires_grad=True)], backend="torch")


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"m": "average"}, "'average'.*'mean'"),
        ({"m": "mean / v"}, "'mean / v'"),
        ({"step": "mean"}, "reserved"),
    ],
)
def test_a_wrong_declaration_is_refused_with_the_class(kinds, message):
    with pytest.raises(ValueError, match=message):
        defined(subtracts_in_place, **kinds)
