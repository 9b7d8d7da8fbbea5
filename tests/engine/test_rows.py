"""Each parameter's row lasts, whatever happens to the other parameters."""

import random

import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.engine.rows import Row

from ..family import every_elementwise
from ..helpers import Target, assert_same, params_of, randn, step, train

KERNEL = Target("numba", "cpu")
SHAPES = [(32, 130), (7,), (64, 64), (3, 5), (32, 128)]


@pytest.fixture
def new_rows(monkeypatch):
    """The parameter of each row that is made."""
    made, make = [], Row.__init__
    monkeypatch.setattr(
        Row, "__init__", lambda row, *args: made.append(args[0].param) or make(row, *args)
    )
    return made


@every_elementwise
def test_parameters_that_skip_steps_keep_their_rows_and_step_as_they_do_alone(case, new_rows):
    options = {**case.options, "moment_dtype": "int8"}
    opt = train(KERNEL.build(case.cls, randn(SHAPES), **options), 2)

    expected, chance = train(KERNEL.build(case.cls, randn(SHAPES), **options), 2), random.Random(0)
    for number in range(12):
        grads = [grad if chance.random() < 0.6 else None for grad in randn(SHAPES, number)]
        new_rows.clear()
        step(opt, grads)
        assert new_rows == []
        expected.load_state_dict(expected.state_dict())  # This drops all its rows.
        step(expected, grads)
    assert_same(opt, expected)


def test_a_parameter_that_moved_costs_only_its_own_row(new_rows):
    opt = train(KERNEL.build(lp.AdamW, randn(SHAPES), moment_dtype="int8"), 2)
    moved = params_of(opt)[2]
    moved.data = moved.data.clone()
    new_rows.clear()
    train(opt, 2)
    assert list(map(id, new_rows)) == [id(moved)]


def test_reading_the_state_costs_no_row(new_rows):
    opt = train(KERNEL.build(lp.AdamW, randn(SHAPES), moment_dtype="int8"), 2)
    new_rows.clear()
    assert all(value.isfinite().all() for state in opt.state.values() for value in state.values())
    opt.state_dict()
    train(opt, 1)
    assert new_rows == []


def test_a_parameter_that_moved_while_it_had_no_gradient_gets_no_stale_pointer():
    opt, expected = (train(KERNEL.build(lp.AdamW, randn(SHAPES)), 2) for _ in "ab")
    idle = [None, *randn(SHAPES)[1:]]
    step(opt, idle)
    old = params_of(opt)[0].data
    params_of(opt)[0].data, kept = old.clone(), old.clone()
    step(opt, idle)
    step(expected, idle)
    step(expected, idle)
    assert_same(train(opt, 1), train(expected, 1))
    assert torch.equal(old, kept)
