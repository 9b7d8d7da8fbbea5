"""Sparse gradients, and tensors that are not plain memory."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import Target, error, params_of, randn, run_python, step, train, weights


@pytest.fixture
def eager(target):
    if target.device == "xla":
        pytest.skip("XLA has no such tensors")
    return target


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1, "eps": 0})],
)
@pytest.mark.parametrize(
    ("moment_dtype", "allowed"), [(None, 1e-5), ("fp16", 0.002), ("int8", 0.05)]
)
def test_sparse_gradients_step_as_in_torch(eager, name, options, moment_dtype, allowed):
    (start,), (scales,) = randn([(64, 70)]), randn([(12,)])
    opt = eager.build(getattr(lp, name), [start], lr=0.1, moment_dtype=moment_dtype, **options)
    stock = getattr(torch.optim, name)([start.clone().requires_grad_()], lr=0.1, **options)
    for number, scale in enumerate(scales.exp()):
        torch.manual_seed(number)
        rows, values = torch.randint(50, (1, 9)), scale * torch.randn(9, 70)
        for each in (opt, stock):
            step(each, [torch.sparse_coo_tensor(rows, values, start.shape, check_invariants=True)])
        if number == 8 and moment_dtype is None:
            opt.load_state_dict(stock.state_dict())
    assert error(weights(opt) - start.flatten(), weights(stock) - start.flatten()) < allowed
    assert torch.equal(params_of(opt)[0][50:].cpu(), start[50:])


def test_a_sparse_step_reads_only_its_rows_while_the_scale_holds(eager, monkeypatch):
    opt = train(eager.build(lp.Adagrad, randn([(64, 8)]), moment_dtype="fp16"), 2)
    before = opt.moments(*params_of(opt))["moment2"].cpu()
    grad = torch.zeros(64, 8).index_fill(0, torch.tensor(3), 1e-3).to_sparse(1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to_dense", None)
        step(opt, [grad])
    step(opt, [grad * 1e9])
    after = opt.moments(*params_of(opt))["moment2"].cpu()
    torch.testing.assert_close(after[3], torch.full((8,), 1e12), rtol=2e-3, atol=0)
    assert error(after[4:], before[4:]) < 0.01


@every_optimizer
def test_negated_views_and_zero_tensors_step_as_plain_ones(case, eager):
    opt, expected = (train(case.build(eager, moment_dtype="fp16"), 4) for _ in "ab")
    first, second, third, *_ = params_of(opt)
    first.data = torch._neg_view(-first.data)
    second.grad = torch._neg_view(-second.grad)
    third.grad = torch._efficientzerotensor(third.shape, device=third.device)
    params_of(expected)[2].grad.zero_()
    opt.step()
    expected.step()
    torch.testing.assert_close(weights(opt), weights(expected))


@pytest.mark.parametrize("key", ["step", "moment1", "moment1_scale"])
def test_a_zero_tensor_in_the_state_is_refused(eager, key):
    opt = train(eager.build(lp.SGD, randn([(9,)]), momentum=0.5, moment_dtype="fp16"), 4)
    (state,), before = opt.state.values(), weights(opt)
    old = state[key]
    state[key] = torch._efficientzerotensor(old.shape, dtype=old.dtype, device=old.device)
    with pytest.raises(RuntimeError, match=f"The {key} of .* is a ZeroTensor"):
        opt.step()
    assert torch.equal(weights(opt), before)


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize("freed", ["weight", "gradient"])
def test_a_view_into_freed_storage_is_refused(eager, freed, steps):
    memory = {key: torch.ones(99, device=eager.device) for key in ("weight", "gradient")}
    p = memory["weight"][40:].requires_grad_()
    p.grad = memory["gradient"][40:]
    opt = lp.AdamW([("w", p)], backend=eager.backend)
    for _ in range(steps):
        opt.step()
    memory[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{freed} of 'w' has had its storage freed"):
        opt.step()
    assert opt.state[p].get("step", 0) == steps


class Opaque(torch.Tensor):
    """A weight that, like a quantized one, allows only a few operations."""

    allowed = ("detach", "clone", "copy_")

    def __new__(cls, inner):
        tensor = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if (name := function.overloadpacket.__name__) not in cls.allowed:
            raise NotImplementedError(name)
        result = function(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))
        return args[0] if name == "copy_" else cls(result)


@every_optimizer
def test_a_subclass_weight_steps_as_a_plain_one(case):
    expected = train(case.build(Target("torch", "cpu"), moment_dtype="fp16"), 4)
    params = [Opaque(t).requires_grad_() for t in randn(case.shapes)]
    train(case.cls(params, **case.options, moment_dtype="fp16"), 4)
    torch.testing.assert_close([p.inner for p in params], params_of(expected))


def test_a_subclass_that_cannot_be_copied_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(Opaque, "allowed", ("detach", "clone"))
    opt = lp.AdamW([("w", Opaque(torch.ones(3)).requires_grad_())])
    with pytest.raises(RuntimeError, match="'w' is a Opaque"):
        train(opt, 1)
    assert not opt.state


def test_a_tiny_eps_gives_no_nan_where_subnormals_are_flushed(eager):
    opt = eager.build(lp.AdamW, [torch.zeros(2)], eps=torch.finfo(torch.float32).tiny)
    torch.set_flush_denormal(True)
    try:
        step(opt, [torch.tensor([1.0, 0.0])])
    finally:
        torch.set_flush_denormal(False)
    assert weights(opt).tolist() == pytest.approx([-1e-3, 0])


def test_ctrl_c_while_llvm_is_imported_does_not_disable_the_kernel():
    result = run_python("""
        import signal, sys, torch, lowprec_optim as lp
        class Interrupt:
            def find_spec(self, name, *_):
                if name == "llvmlite.binding.targets":
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, Interrupt())
        p = torch.zeros(4, requires_grad=True)
        p.grad = torch.ones(4)
        opt = lp.SGD([p])
        try:
            opt.step()
        except KeyboardInterrupt:
            opt.step()
            print(*opt.active_backends.values(), int(opt.state[p]["step"]))
    """)
    assert result.stdout.split() == ["numba", "1"], result.stderr
