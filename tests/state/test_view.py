"""Code that reads and edits the state under the stock class's keys, against that class."""

import copy
import io
import pickle
import weakref

import pytest
import torch

import lowprec_optim as lp

from ..family import BY_NAME, every_optimizer
from ..helpers import (
    Target,
    assert_same,
    error,
    params_of,
    randn,
    snapshot,
    step,
    stored,
    train,
    weights,
)

CPU = Target("torch", "cpu")
LARGE = [(40, 130), (5,)]


def pair(case, steps=4, **storage):
    ours = train(case.build(CPU, **{"moment_dtype": "fp16", **storage}), steps)
    return ours, train(case.build_stock(randn(case.shapes), **case.options), steps)


def moment_keys(state):
    return [key for key, value in state.items() if torch.is_tensor(value) and value.ndim]


def next_move(opt, steps=2):
    before = weights(opt)
    return weights(train(opt, steps, first=50)) - before


def adamw(moment_dtype="fp16", steps=3, dtype=None, **options):
    opt = CPU.build(lp.AdamW, randn(LARGE), dtype, lr=0.01, moment_dtype=moment_dtype, **options)
    return train(opt, steps), params_of(opt)[0]


@every_optimizer
def test_reading_gives_the_stock_state_and_changes_no_bit(case):
    (opt, stock), (unread, _) = pair(case), pair(case)
    copies = []
    for p, q in zip(params_of(opt), params_of(stock), strict=True):
        state, keys = opt.state[p], list(opt.state[p])
        for key, expected in stock.state[q].items():
            assert key in state
            assert state.get(key) is state[key]
            actual, expected = (torch.as_tensor(x).detach() for x in (state[key], expected))
            assert actual.shape == expected.shape
            assert error(actual, expected) < 0.01
            copies.append(weakref.ref(state[key]))
        assert list(state) == keys
        assert "other" not in state and state.get("other", 3) == 3
    del actual
    assert_same(train(opt, 2, first=5), train(unread, 2, first=5))
    live = {id(tensor) for state in opt.state.values() for tensor in stored(state).values()}
    assert all(ref() is None or id(ref()) in live for ref in copies)


EDITS = {
    "assign": lambda state, key: state.__setitem__(key, state[key] * 3),
    "update": lambda state, key: state.update({key: state.pop(key) * 3}),
    "in place": lambda state, key: state[key].detach().mul_(3),
    "data": lambda state, key: state[key].data.mul_(3),
    "new data": lambda state, key: setattr(state[key], "data", state[key].data * 3),
}


@every_optimizer
def test_each_kind_of_edit_counts_as_in_the_stock_class(case):
    for name, edit in EDITS.items():
        opt, stock = pair(case)
        for p, q in zip(params_of(opt), params_of(stock), strict=True):
            key = moment_keys(stock.state[q])[:1]
            for state in (opt.state[p], stock.state[q]) if key else ():
                edit(state, *key)
        resumed = CPU.build(case.cls, params_of(opt))
        resumed.load_state_dict(opt.state_dict())
        unpickled = pickle.loads(pickle.dumps(opt))
        assert error(next_move(opt), next_move(stock)) < case.movement, name
        for other in (resumed, unpickled):
            assert_same(train(other, 2, first=50), opt, ["weights", "state"])


@pytest.mark.parametrize("moment_dtype", ["int8", "fp16", "bf16", "fp32"])
def test_an_edit_of_one_moment_leaves_the_other(moment_dtype):
    opt, p = adamw(moment_dtype)
    before = opt.moments(p)
    opt.state[p]["exp_avg"][:20] = 0
    assert torch.equal(opt.state[p]["exp_avg_sq"], before["moment2"])
    p.grad = None
    opt.step()
    after = opt.moments(p)
    assert torch.equal(after["moment2"], before["moment2"])
    assert not after["moment1"][:20].any()
    assert error(after["moment1"][20:], before["moment1"][20:]) < 1e-6


def test_a_copy_that_was_only_read_follows_the_stored_state():
    opt, p = adamw()
    state = opt.state[p]
    first = state["exp_avg"].clone()
    lp.set_scale_value(state["moment1"], 2 * lp.get_scale_value(state["moment1"]))
    assert torch.equal(opt.moments(p)["moment1"], first / 2)
    assert torch.equal(state["exp_avg"], first / 2)


def test_a_nan_in_a_copy_is_no_edit():
    opt, p = adamw()
    step(opt, [torch.full(LARGE[0], torch.nan), None])
    buffer = opt.state[p]["moment1"]
    assert opt.state[p]["exp_avg"].isnan().all()
    assert opt.state_dict()["state"][0]["moment1"] is buffer


def test_a_dict_that_someone_holds_stays_the_state():
    opt, p = adamw(steps=0)
    state = opt.state[p]
    train(opt, 1).param_groups[0]["moment_dtype"] = "bf16"
    assert train(opt, 1).state[p] is state
    assert state["exp_avg"].any() and state["step"] == 2


def test_copies_of_a_state_keep_its_view_and_its_edits():
    opt, p = adamw()
    opt.state[p]["exp_avg"].fill_(2)
    for state in (opt.state[p].copy(), copy.copy(opt.state[p]), copy.deepcopy(opt.state[p])):
        assert (state["exp_avg"] == 2).all()
    torch.save(opt.state[p], stream := io.BytesIO())
    stream.seek(0)
    opt.state[p] = torch.load(stream, weights_only=True)
    assert (opt.moments(p)["moment1"] == 2).all()


def test_dropping_sgds_momentum_starts_it_again():
    for drop in (lambda s: s.pop("momentum_buffer"), lambda s: s.update(momentum_buffer=None)):
        opt, stock = pair(BY_NAME["SGD"])
        for state in (*opt.state.values(), *stock.state.values()):
            drop(state)
        assert error(next_move(opt), next_move(stock)) < 1e-3


@pytest.mark.parametrize(
    ("value", "message"), [(torch.ones(3), r"exp_avg.*shape \[3\]"), (1.0, "exp_avg.*tensor")]
)
def test_a_wrong_assignment_is_named_by_the_step_and_by_saving(value, message):
    opt, p = adamw()
    before = snapshot(opt)
    opt.state[p]["exp_avg"] = value
    for use in (opt.step, opt.state_dict):
        with pytest.raises(ValueError, match=message):
            use()
    assert_same(opt, before)


@every_optimizer
@pytest.mark.parametrize("moment_dtype", ["int8", "fp16"])
def test_zeroing_every_stored_tensor_is_a_reset(case, moment_dtype):
    def build(tensors):
        return CPU.build(case.cls, tensors, **case.options, moment_dtype=moment_dtype)

    opt, expected = (train(build(randn([(64, 64)])), 4) for _ in "ab")
    (state,) = opt.state.values()
    for tensor in stored(state).values():
        tensor.zero_()
    expected.reset_state(params_of(expected)[0])
    resumed = build(params_of(opt))
    resumed.load_state_dict(opt.state_dict())
    train(expected, 3)
    for each in (opt, resumed):
        assert_same(train(each, 3), expected, ["weights"])


@pytest.mark.parametrize("moment_dtype", ["int8", "fp16"])
@pytest.mark.parametrize("zeroed", [lambda k, _: k != "step", lambda _, t: t.is_floating_point()])
def test_zeroing_all_but_the_count_zeroes_the_moments(moment_dtype, zeroed):
    (opt, p), (expected, q) = adamw(moment_dtype), adamw(moment_dtype)
    for key, tensor in stored(opt.state[p]).items():
        if zeroed(key, tensor):
            tensor.zero_()
    expected.set_moments(q, moment1=torch.zeros_like(q), moment2=torch.zeros_like(q))
    assert_same(train(opt, 1), train(expected, 1), ["weights"])
    expected.load_state_dict(opt.state_dict())
    assert_same(train(opt, 1), train(expected, 1), ["weights"])


def densify_by_key(opt, p, new, rows):
    state = opt.state.pop(p)
    for key in ("exp_avg", "exp_avg_sq"):
        state[key] = torch.cat([state[key][rows], torch.zeros(9, 130)])
    opt.param_groups[0]["params"][0], opt.state[new] = new, state


def densify_every_key(opt, p, new, rows):
    state = opt.state.pop(p)
    for key, value in state.items():
        if key != "step":
            state[key] = torch.cat([value[rows], torch.zeros(9, 130)])
    opt.param_groups[0]["params"][0], opt.state[new] = new, state


@pytest.mark.parametrize(("moment_dtype", "allowed"), [("int8", 0.03), ("fp16", 0.002)])
@pytest.mark.parametrize("inside", [False, True])
def test_exchanging_a_parameter_for_one_of_another_shape(moment_dtype, allowed, inside):
    opt, _ = adamw(moment_dtype)
    stock = train(torch.optim.AdamW(CPU.params(randn(LARGE)), lr=0.01), 3)
    for each in (opt, stock):
        p, rows = params_of(each)[0], torch.arange(3, 40)
        new = torch.cat([p[rows], p[:9]]).detach().requires_grad_()
        if inside and each is opt:
            with lp.torch_state(opt):
                densify_every_key(each, p, new, rows)
        else:
            densify_by_key(each, p, new, rows)
    assert error(next_move(opt), next_move(stock)) < allowed


@every_optimizer
def test_torch_state_has_the_stock_layout_and_returns_every_bit(case):
    storage = {"dtype": torch.bfloat16, "extra_weight_bits": 8}
    (opt, stock), (untouched, _) = pair(case, **storage), pair(case, **storage)
    with pytest.raises(KeyError), lp.torch_state(opt):
        for p, q in zip(params_of(opt), params_of(stock), strict=True):
            assert opt.state[p].keys() == stock.state[q].keys()
            opt.state[p] = dict(opt.state[p]) if p.ndim == 1 else opt.state[p]
        raise KeyError
    assert_same(opt, untouched)


def test_saving_and_stepping_inside_torch_state_lose_nothing():
    (opt, _), (other, _) = (adamw(dtype=torch.bfloat16, extra_weight_bits=8) for _ in "ab")
    with lp.torch_state(opt):
        with lp.torch_state(opt):
            torch.testing.assert_close(
                *(o.state_dict()["state"] for o in (opt, other)), atol=0, rtol=0
            )
        assert all("exp_avg" in state.keys() for state in opt.state.values())  # noqa: SIM118
        train(opt, 1)
    assert_same(opt, train(other, 1))


class OwnStep:
    """A step as written for torch's state."""

    @torch.no_grad()
    def step(self):
        for p in params_of(self):
            if not (state := self.state[p]):
                state.update(step=0, exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
            state["step"] += 1
            state["exp_avg"].lerp_(p.grad, 0.1)
            state["exp_avg_sq"].lerp_(p.grad.square(), 0.01)
            p.addcdiv_(state["exp_avg"], state["exp_avg_sq"].sqrt() + 1, value=-1 / state["step"])


def test_a_subclass_with_its_own_step_saves_and_resumes():
    ours, theirs = (type("Own", (OwnStep, base), {}) for base in (lp.AdamW, torch.optim.AdamW))
    opt, stock = (
        CPU.build(ours, randn(LARGE), moment_dtype="fp16"),
        theirs(CPU.params(randn(LARGE))),
    )
    for number in range(4):
        train(opt, 1, number).state_dict()
        train(stock, 1, number)
    assert torch.equal(weights(opt), weights(stock))
    for _ in range(2):
        opt.load_state_dict(opt.state_dict())
        assert error(next_move(opt), next_move(stock)) < 1e-3


def test_shared_state_stays_shared_or_is_refused():
    opt, p = adamw(steps=0)
    zeros = {key: torch.zeros_like(p).share_memory_() for key in ("exp_avg", "exp_avg_sq")}
    opt.state[p].update(step=0, **zeros)
    with pytest.raises(RuntimeError, match=r"'exp_avg.*' of 'param_0' is in shared memory"):
        train(opt, 1)
    assert torch.equal(p, randn(LARGE)[0])

    opt, p = adamw()
    for tensor in stored(opt.state[p]).values():
        tensor.share_memory_()
    assert all(tensor.is_shared() for tensor in stored(train(opt, 2).state[p]).values())
    opt.param_groups[0]["moment_dtype"] = "bf16"
    with pytest.warns(UserWarning, match="shared memory"):
        train(opt, 1)


@pytest.mark.parametrize("moment_dtype", ["int8", "fp16", "fp32"])
def test_state_made_under_inference_mode_goes_on_outside_it(moment_dtype):
    expected, _ = adamw(moment_dtype, steps=4)
    (opt, p), (loaded, _) = adamw(moment_dtype, steps=0), adamw(moment_dtype, steps=2)
    with torch.inference_mode():
        train(opt, 2).state[p]["exp_avg"].mul_(1)
        loaded.load_state_dict(opt.state_dict())
    for each in (opt, loaded):
        assert_same(train(each, 2, first=3), expected)
