"""A loop over `opt.state[p]` does what it does on the stock class, in every format."""

import copy
import io
import weakref

import pytest
import torch
from safetensors.torch import load, save

import lowprec_optim as lp
from lowprec_optim.state import stock

from ..family import BY_NAME, every_optimizer
from ..helpers import Target, assert_same, error, params_of, randn, stored, train, weights

CPU = Target("torch", "cpu")
SHAPES = [(40, 130), (40, 3)]
ERRORS = {None: 0.01, "fp16": 0.01, "bf16": 0.05, "int8": 0.05}
"""How far the next updates may be from the stock class's. An ignored edit gives more than 0.2."""

every_format = pytest.mark.parametrize("moment_dtype", ERRORS)


def build(case, moment_dtype, **options):
    opt = CPU.build(case.cls, randn(SHAPES), **case.options, moment_dtype=moment_dtype, **options)
    return train(opt, 4)


def next_move(opt):
    before = weights(opt)
    return weights(train(opt, 2, first=50)) - before


def zero_the_moments(state):
    for key, value in state.items():
        if key.startswith(("exp_avg", "momentum", "square", "grad_avg", "sum")):
            value.zero_()


def zero_everything(state):
    for value in state.values():
        value.zero_()


def reorder_rows(state):
    for key, value in state.items():
        if value.ndim:
            state[key] = value[torch.arange(40).flip(0)]


def scale_through_a_plain_dict(state):
    for value in dict(state).values():
        value.data.mul_(3 if value.ndim else 1)


def scale_through_numpy(state):
    for value in state.values():
        value.numpy()[...] *= 3 if value.ndim else 1


def cast_and_back(state):
    for dtype in (torch.bfloat16, torch.float32):
        state.update({key: value.to(dtype) for key, value in state.items()})


LOOPS = [
    zero_the_moments,
    zero_everything,
    reorder_rows,
    scale_through_a_plain_dict,
    scale_through_numpy,
    cast_and_back,
]


@every_format
@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Lion"])
def test_a_loop_acts_as_on_the_stock_class(name, moment_dtype):
    case = BY_NAME[name]
    for loop in LOOPS:
        opt = build(case, moment_dtype)
        theirs = case.build_stock(params_of(opt), **case.options)
        theirs.load_state_dict(lp.to_torch_state_dict(opt))
        for state in (*opt.state.values(), *theirs.state.values()):
            if not (name == "RMSprop" and "scale" in loop.__name__):  # Its variance would be < 0.
                loop(state)
        allowed = 0.15 if name == "Lion" else ERRORS[moment_dtype]  # A few of its signs flip.
        assert error(next_move(opt), next_move(theirs)) < allowed, loop.__name__


@every_optimizer
@every_format
def test_iterating_shows_the_stock_keys_and_decodes_nothing(case, moment_dtype, monkeypatch):
    opt = build(case, moment_dtype)
    theirs = train(case.build_stock(randn(SHAPES), **case.options), 4)
    monkeypatch.delattr(stock, "tensor_of")
    for p, q in zip(params_of(opt), params_of(theirs), strict=True):
        state, expected = opt.state[p], theirs.state[q]
        assert (state.keys(), len(state)) == (expected.keys(), len(expected))
        for key, value in state.items():
            assert value.shape == torch.as_tensor(expected[key]).shape
            assert value.device == p.device and not value.requires_grad


def by_assignment(opt, to):
    for state in opt.state.values():
        for key, value in state.items():
            state[key] = to(value)


def by_data(opt, to):
    for state in opt.state.values():
        for value in state.values():
            value.data = to(value.data)


def by_new_dicts(opt, to):
    for p, state in opt.state.items():
        opt.state[p] = {key: to(value) for key, value in state.items()}


@every_optimizer
@pytest.mark.parametrize("move", [by_assignment, by_data, by_new_dicts])
@pytest.mark.parametrize("moment_dtype", ["int8", "fp16"])
def test_moving_the_state_decodes_nothing_and_keeps_every_bit(
    case, move, moment_dtype, monkeypatch
):
    storage = {"dtype": torch.bfloat16, "extra_weight_bits": 8}
    opt, expected = (build(case, moment_dtype, **storage) for _ in "ab")
    old = [weakref.ref(t) for state in opt.state.values() for t in stored(state).values() if t.ndim]
    monkeypatch.delattr(stock, "tensor_of")
    move(opt, lambda tensor: tensor.to("cpu", copy=True))
    assert [reference() for reference in old] == [None] * len(old)
    assert_same(train(opt, 2, first=5), train(expected, 2, first=5))


@pytest.mark.parametrize("moment_dtype", ["int8", "fp16"])
def test_the_stored_tensors_are_what_moves(moment_dtype):
    opt = build(BY_NAME["AdamW"], moment_dtype)
    state = opt.state[params_of(opt)[0]]
    before = {key: (t.dtype, t.shape) for key, t in stored(state).items() if t.ndim}
    lightning = pytest.importorskip("lightning.fabric.utilities.optimizer")
    lightning._optimizer_to_device(opt, torch.device("meta"))
    assert {
        key: (t.dtype, t.shape) for key, t in stored(state).items() if t.is_meta and t.ndim
    } == before


def test_a_copy_on_another_device_is_a_snapshot():
    opt = build(BY_NAME["AdamW"], "int8")
    state = opt.state[params_of(opt)[0]]
    expected = state["exp_avg"].clone()
    first, second = (state["exp_avg"].to("cpu", copy=True) for _ in "ab")
    state.update(exp_avg=second, exp_avg_sq=state["exp_avg_sq"].to("cpu", copy=True))
    train(opt, 1, first=5)
    assert torch.equal(first, expected) and not torch.equal(second, expected)


@every_format
def test_a_value_that_is_held_stays_the_moment_until_it_is_replaced(moment_dtype):
    opt = build(BY_NAME["AdamW"], moment_dtype)
    p = params_of(opt)[0]
    held = opt.state[p]["exp_avg"]
    held.sum()
    assert torch.equal(held, train(opt, 1, first=5).moments(p)["moment1"])
    held.zero_()
    assert not opt.moments(p)["moment1"].any()
    before = train(opt, 1, first=6).moments(p)["moment1"]
    opt.state[p]["exp_avg"] = torch.ones_like(p)
    train(opt, 1, first=7)
    assert torch.equal(held, before)


def test_values_are_saved_and_copied_as_ordinary_tensors():
    opt = build(BY_NAME["AdamW"], "int8")
    state, expected = opt.state[params_of(opt)[0]], opt.moments(params_of(opt)[0])["moment2"]
    torch.save(dict(state), stream := io.BytesIO())
    stream.seek(0)
    for found in (torch.load(stream), load(save(dict(state))), copy.deepcopy(dict(state))):
        assert type(found["exp_avg_sq"]) is torch.Tensor
        assert torch.equal(found["exp_avg_sq"], expected)


def test_torchs_own_step_can_run_on_the_state():
    opt = build(BY_NAME["AdamW"], "fp16")
    expected = copy.deepcopy(opt)
    theirs = torch.optim.AdamW(params_of(opt), lr=0.01, foreach=True)
    before = weights(opt)
    with lp.torch_state(opt):
        theirs.state = opt.state
        train(theirs, 1, first=5)
    train(opt, 1, first=6)
    assert error(weights(opt) - before, weights(train(expected, 2, first=5)) - before) < 0.01
