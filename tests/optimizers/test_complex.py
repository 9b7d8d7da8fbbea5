"""Complex parameters, against torch's optimizers and against ours on real pairs."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import lowprec_optim as lp

from ..helpers import assert_same, error, flat, params_of, randn, snapshot, step

SHAPES = [(40, 70), (5,), (), (0, 3)]
SETTINGS = {
    "AdamW": {"lr": 0.01},
    "Adam": {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1, "maximize": True},
    "SGD": {"lr": 0.01, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"initial_accumulator_value": 0.5},
}
every_class = pytest.mark.parametrize("name", SETTINGS)
every_format = pytest.mark.parametrize("moment_dtype", ["int4", "int8", "fp16", "bf16", "fp32"])


def pairs(seed=0):
    return randn([(*shape, 2) for shape in SHAPES], seed)


def values(seed=0):
    return list(map(torch.view_as_complex, pairs(seed)))


def build(cls, tensors=None, dtype=torch.complex64, **options):
    params = [t.detach().to(dtype, copy=True).requires_grad_() for t in tensors or values()]
    backend = {"backend": "torch"} if cls.__module__.startswith("lowprec") else {}
    return cls(params, **SETTINGS[cls.__name__] | backend | options)


def train(opt, steps, first=1):
    for number in range(first, first + steps):
        step(opt, values(number))
    return opt


def weights(opt):
    return flat(torch.view_as_real(p) if p.is_complex() else p for p in params_of(opt))


def assert_close(opt, stock, tolerance=1e-5):
    start = flat(pairs())
    assert error(weights(opt) - start, weights(stock) - start) < tolerance


@every_class
@pytest.mark.parametrize(("dtype", "allowed"), [(torch.complex64, 2e-5), (torch.complex128, 1e-12)])
def test_they_step_and_clip_as_in_torch(name, dtype, allowed):
    opt = build(getattr(lp, name), dtype=dtype, max_grad_norm=30.0)
    stock = build(getattr(torch.optim, name), dtype=dtype)
    norms = []
    stock.register_step_pre_hook(
        lambda *_: norms.append(torch.nn.utils.clip_grad_norm_(params_of(stock), 30.0))
    )
    assert_close(train(opt, 5), train(stock, 5), allowed)
    torch.testing.assert_close(opt.grad_norm, norms[-1])
    for p, q in zip(params_of(opt), params_of(stock), strict=True):
        torch.testing.assert_close(dict(opt.state[p]), stock.state[q], check_dtype=False)


@every_format
def test_every_format_steps_them_as_it_does_real_pairs(target, moment_dtype):
    if target.device == "xla":
        pytest.skip("Complex parameters are refused on XLA.")
    opts = [target.build(lp.AdamW, each(), moment_dtype=moment_dtype) for each in (values, pairs)]
    for number in range(1, 5):
        for opt, each in zip(opts, (values, pairs), strict=True):
            step(opt, each(number))
    assert torch.equal(*map(weights, opts))
    assert lp.inspect(opts[0]).memory == lp.inspect(opts[1]).memory
    assert lp.inspect(opts[0]).torch_memory == lp.inspect(opts[1]).torch_memory
    assert list(opts[0].active_backends.values()) == [target.backend]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_steps_as_fp16_pairs_do():
    opt, twin = build(lp.AdamW, dtype=torch.complex32), build(lp.AdamW, pairs(), torch.float16)
    for number in (1, 2, 3):
        step(twin, pairs(number))
    assert torch.equal(weights(train(opt, 3)), weights(twin))
    assert opt.state[params_of(opt)[0]]["exp_avg"].dtype == torch.complex64
    with pytest.raises(ValueError, match="needs bf16 weights"):
        build(lp.AdamW, dtype=torch.complex32, extra_weight_bits=8)


def test_conjugated_and_transposed_tensors_are_read_right():
    opts = [
        cls([values()[0].T.requires_grad_()], weight_decay=0)
        for cls in (lp.AdamW, torch.optim.AdamW)
    ]
    for number, lazy in enumerate([True, True, False, False, True, False], 1):
        grad = values(number)[0].T.conj()
        params_of(opts[0])[0].grad = grad if lazy else grad.resolve_conj()
        params_of(opts[1])[0].grad = grad.resolve_conj()
        for opt in opts:
            opt.step()
    torch.testing.assert_close(*map(params_of, opts), rtol=0, atol=1e-6)
    (param,) = params_of(opts[0])
    param.data = param.data.conj()
    with pytest.raises(RuntimeError, match="lazily conjugated"):
        opts[0].step()


@pytest.mark.parametrize("cls", [lp.SGD, lp.Adagrad])
def test_a_sparse_gradient_steps_as_its_dense_form_does(cls):
    options = {"momentum": 0, "weight_decay": 0} if cls is lp.SGD else {}
    sparse, dense = (build(cls, values()[:2], max_grad_norm=1.0, **options) for _ in "ab")
    for number in (1, 2):
        grads = [grad.index_fill(0, torch.tensor(number), 0) for grad in values(number)[:2]]
        step(sparse, [grad.to_sparse(1) for grad in grads])
        step(dense, grads)
    torch.testing.assert_close(params_of(sparse), params_of(dense))


@every_class
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_checkpoints_go_to_torch_and_back(name, dtype, tmp_path):
    stock = train(build(getattr(torch.optim, name), dtype=dtype), 2)
    saved = copy.deepcopy(stock.state_dict())
    opt = build(getattr(lp, name), params_of(stock), dtype)
    opt.load_state_dict(stock.state_dict())
    train(opt, 2, first=3)
    torch.testing.assert_close(stock.state_dict()["state"], saved["state"], rtol=0, atol=0)
    train(stock, 2, first=3)
    lp.save(opt, tmp_path / "ours")
    lp.convert(tmp_path / "ours", tmp_path / "back.pt", "torch")
    torch.save(stock.state_dict(), tmp_path / "stock.pt")
    lp.convert(tmp_path / "stock.pt", tmp_path / "small.pt", "fp16")
    lp.convert(tmp_path / "small.pt", tmp_path / "rounded.pt", "torch")
    train(stock, 2, first=5)
    for state_dict, allowed in (
        (lp.to_torch_state_dict(opt), 2e-5),
        (torch.load(tmp_path / "back.pt"), 2e-5),
        (torch.load(tmp_path / "rounded.pt"), 1e-3),
    ):
        again = build(getattr(torch.optim, name), params_of(opt), dtype)
        again.load_state_dict(state_dict)
        assert_close(train(again, 2, first=5), stock, allowed)


@every_format
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_they_resume_to_the_bit(moment_dtype, tmp_path):
    opt = train(build(lp.AdamW, moment_dtype=moment_dtype), 2)
    others = [build(lp.AdamW, params_of(opt), moment_dtype=moment_dtype) for _ in range(3)]
    others[0].load_state_dict(opt.state_dict())
    lp.save(opt, tmp_path / "file")
    lp.load(others[1], tmp_path / "file")
    models = [torch.nn.Module(), torch.nn.Module()]
    for model, each in zip(models, (opt, others[2]), strict=True):
        model._parameters.update({f"p{i}": p for i, p in enumerate(params_of(each))})
    dcp.save({"opt": get_state_dict(models[0], opt)[1]}, checkpoint_id=tmp_path / "folder")
    model_state, state = get_state_dict(models[1], others[2])
    dcp.load(loaded := {"opt": state}, checkpoint_id=tmp_path / "folder")
    set_state_dict(
        models[1], others[2], model_state_dict=model_state, optim_state_dict=loaded["opt"]
    )
    sizes = {lp.inspect(each).bytes for each in (opt, tmp_path / "file", tmp_path / "folder")}
    assert len(sizes) == 1
    others.append(pickle.loads(pickle.dumps(opt)))
    train(opt, 2, first=3)
    for other in others:
        assert_same(train(other, 2, first=3), opt, ("weights", "state"))


def test_a_real_checkpoint_of_the_same_shape_is_refused():
    real, opt = build(lp.AdamW, randn(SHAPES), torch.float32), train(build(lp.AdamW), 1)
    step(real, randn(SHAPES))
    for loader, saver in ((real, opt), (opt, real)):
        before = snapshot(loader)
        with pytest.raises(lp.CheckpointError, match="complex tensor's two parts"):
            loader.load_state_dict(saver.state_dict())
        assert_same(loader, before)


def test_edits_of_the_state_act_as_in_torch():
    opts = [train(build(cls), 2) for cls in (lp.AdamW, torch.optim.AdamW)]
    for opt in opts:
        param = params_of(opt)[0]
        opt.state[param]["exp_avg"].imag[:10] = 0
        opt.state[param]["exp_avg_sq"] = torch.full_like(param, 0.1 + 0.2j)
    assert_close(*(train(opt, 2, first=3) for opt in opts))
    opt, param = opts[0], params_of(opts[0])[0]
    opt.set_moments(param, moment1=values(9)[0])
    assert torch.equal(opt.moments(param)["moment1"], values(9)[0])
    with pytest.raises(ValueError, match="must be complex"):
        opt.set_moments(param, moment1=values(9)[0].real)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("way", ["int8", "backward"])
def test_8_bit_gradients_and_steps_in_backward_change_nothing(dtype, way):
    opt, plain = (build(lp.AdamW, dtype=dtype) for _ in "ab")
    if way == "int8":
        opt.grad_dtype = "int8"
    else:
        opt.step_in_backward()
    for each in (opt, plain) * 3:
        before = weights(each)
        sum((p.conj() * (1 + 2j)).abs().pow(3).sum() for p in params_of(each)).backward()
        assert torch.equal(weights(each), before) != (each is opt and way == "backward")
        each.step()
        each.zero_grad()
    assert_same(opt, plain)


@pytest.mark.parametrize("cls", [lp.AdamW, torch.optim.AdamW])
def test_the_reports_see_what_they_see_of_real_pairs(cls):
    records = []
    for dtype, each in ((torch.complex64, values), (torch.float32, pairs)):
        opt = build(cls, each(), dtype)
        audit, history = lp.Audit(opt), lp.History(opt, every=1)
        for number in (1, 2, 3):
            step(opt, each(number))
        records.append([audit.to_records(), history.scalars(), lp.inspect(opt).to_records()])
    assert records[0] == records[1] and all(records[0])
