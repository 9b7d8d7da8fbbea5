"""Optimizers that users define."""

import copy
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
        opt.load_state_dict(train(lp.AdamW(params_of(opt)), 1).state_dict())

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
        (lambda w, g, m, k: (w - k.cc * g, {}), r"no coefficient 'cc'.*\['c', 'on'\]"),
        (lambda w, g, m, k: (w - m["mean"], {}), "no buffer 'mean'"),
        (lambda w, g, m, k: (w if k.on else g.exp(), {}), "'on': False.*`exp`"),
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


class RAdam(Cautious):
    @staticmethod
    def coefficients(group, step):
        k, beta2 = Cautious.coefficients(group, step), group["betas"][1]
        most = 2 / (1 - beta2) - 1
        rho = most - 2 * step * beta2**step / (1 - beta2**step)
        if rho > 5:  # From step 6.
            k["rect"] = ((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho)) ** 0.5
        return k | {"rectified": rho > 5}

    @staticmethod
    def update(weight, grad, moments, k):
        m = torch.lerp(moments["exp_avg"], grad, k.rest1)
        v = torch.lerp(moments["exp_avg_sq"], grad**2, k.rest2)
        factor = k.rect * k.correction.rsqrt() / (v.sqrt() + k.eps) if k.rectified else 1.0
        return weight - k.rate * m * factor, {"exp_avg": m, "exp_avg_sq": v}


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda w, moments, k: (w * k.rect.exp(), moments), "`exp`"),
        (lambda w, moments, k: (w * k.rectt, moments), "no coefficient 'rectt'.*'rect'"),
        (lambda w, moments, k: (w, {}), "must return"),
    ],
)
def test_a_fault_of_later_steps_is_named_when_the_optimizer_is_made(late, message):
    class Late(RAdam):
        update = staticmethod(lambda w, g, m, k: late(w, m, k) if k.rectified else (w - g, m))

    for _ in range(2):
        with pytest.raises(TypeError, match=f"In Late.update.*{message}"):
            Late([torch.ones(3, requires_grad=True)])


def test_bools_that_exclude_each_other_and_a_short_schedule_are_no_fault():
    class Phases(lp.Elementwise):
        @staticmethod
        def coefficients(group, step):
            return {"lr": (1.0, 2.0)[step - 1], "early": step == 1, "late": step > 1}

        @staticmethod
        def update(weight, grad, moments, k):
            assert k.early != k.late
            return weight - getattr(k, "gain", 1) * k.lr * grad, {}

    opt = Phases([torch.zeros(1, requires_grad=True)], {}, backend="torch")
    for _ in range(2):
        step(opt, [torch.ones(1)])
    assert weights(opt) == -3


def test_a_coefficient_that_is_no_number_is_named():
    class Tuple(Cautious):
        coefficients = staticmethod(lambda group, step: {"betas": group["betas"]})

    with pytest.raises(TypeError, match=r"coefficient 'betas' is \(0.9, 0.999\), not a number"):
        Tuple([torch.ones(3, requires_grad=True)])


def normalized(kind, of):
    def update(w, g, moments, k):
        v = moments["v"].lerp(g * g, 0.01)
        m = moments["m"].lerp(of(g, v.sqrt() + 1e-8), 0.1)
        return w - 0.01 * m, {"m": m, "v": v}

    return defined(update, m=kind, v="squares")


@pytest.mark.parametrize(
    "of", [torch.div, lambda g, root: (g / root).clamp(-1, 1), lambda g, root: g.sign()]
)
def test_a_normalized_mean_is_not_stored_as_a_ratio(of):
    def trained(kind, moment_dtype):
        params = [torch.zeros(40, 130, requires_grad=True)]
        opt = normalized(kind, of)(params, moment_dtype=moment_dtype, backend="torch")
        for number in range(10):
            step(opt, [randn([(40, 130)], number)[0] * torch.logspace(-4, 0, 130)])
        return opt

    for moment_dtype in ("int8", "int4"):
        with pytest.raises(ValueError, match=r'\'m\' as "mean / v".*declare it as "mean"'):
            trained("mean / v", moment_dtype)
    exact = trained("mean / v", "fp32")
    assert error(weights(trained("mean", "int8")), weights(exact)) < 0.03
    exact.param_groups[0]["moment_dtype"] = "int8"
    with pytest.raises(ValueError, match="normalized already"):
        exact.step()


def test_a_mean_that_is_clipped_by_its_root_is_still_a_ratio():
    make = normalized("mean / v", lambda g, root: g.clamp(-3 * root, 3 * root))
    opt = train(
        make([torch.ones(40, 130, requires_grad=True)], moment_dtype="int8", backend="torch"), 1
    )
    assert "m_block_ratio" in opt.state_dict()["state"][0]


def copies(opt):
    return [p.detach().clone().requires_grad_() for p in params_of(opt)]


@pytest.mark.parametrize(("moment_dtype", "allowed"), [("fp32", 1e-4), ("int8", 0.03)])
@pytest.mark.parametrize("steps", [0, 4])
def test_it_takes_over_from_a_torch_optimizer_with_the_same_keys(moment_dtype, allowed, steps):
    stock = train(torch.optim.RAdam([t.requires_grad_() for t in randn(SHAPES)], lr=0.1), steps)
    opt, start = RAdam(copies(stock), moment_dtype=moment_dtype, backend="torch"), weights(stock)
    opt.load_state_dict(copy.deepcopy(stock.state_dict()))
    train(opt, 4, first=5)
    back = torch.optim.RAdam(copies(opt))
    back.load_state_dict(lp.to_torch_state_dict(opt))
    train(stock, 6, first=5)
    assert error(weights(train(back, 2, first=9)) - start, weights(stock) - start) < allowed


def test_a_state_without_a_count_is_past_its_first_step():
    class Momentum(lp.Elementwise):
        buffers: ClassVar = {"momentum_buffer": "mean"}
        coefficients = staticmethod(lambda group, step: {"first": step == 1})

        @staticmethod
        def update(weight, grad, moments, k):
            m = grad if k.first else 0.9 * moments["momentum_buffer"] + grad
            return weight - m, {"momentum_buffer": m}

    stock = train(torch.optim.SGD([torch.ones(3, requires_grad=True)], 1.0, 0.9), 2)
    (opt := Momentum(copies(stock), {}, backend="torch")).load_state_dict(stock.state_dict())
    torch.testing.assert_close(*(params_of(train(each, 2, first=3)) for each in (opt, stock)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"amsgrad": True}, "'max_exp_avg_sq'.*into Cautious"), ({"maximize": True}, "maximize")],
)
def test_a_torch_state_that_the_class_would_ignore_is_refused(options, message):
    stock = train(torch.optim.AdamW([torch.ones(3, requires_grad=True)], **options), 1)
    with pytest.raises(lp.CheckpointError, match=message):
        Cautious(copies(stock)).load_state_dict(stock.state_dict())
