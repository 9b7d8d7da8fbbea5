"""What Schedule-Free and Prodigy do beyond a step of each element, against their packages."""

import pytest
import torch

import lowprec_optim as lp

from ..family import BY_NAME
from ..helpers import (
    Target,
    assert_same,
    error,
    flat,
    params_of,
    randn,
    snapshot,
    step,
    train,
    weights,
)

FREE, PRODIGY, CPU = BY_NAME["AdamWScheduleFree"], BY_NAME["Prodigy"], Target("torch", "cpu")


def masters(opt):
    model = torch.nn.Module()
    for index, p in enumerate(params_of(opt)):
        model.register_buffer(f"p{index}", p)
    return flat(lp.master_weights(opt, model).values())


@pytest.mark.parametrize(
    ("dtype", "storage"), [(torch.float32, {}), (torch.bfloat16, {"extra_weight_bits": 16})]
)
def test_schedule_free_evaluates_at_the_average_and_trains_on(target, dtype, storage):
    start = [t.to(dtype).float() for t in randn(FREE.shapes)]
    opt = target.build(FREE.cls, start, dtype, lr=0.05, moment_dtype="fp32", **storage)
    stock = FREE.build_stock(start, lr=0.05)
    for first in (1, 6):
        for number in range(first, first + 5):
            for each in (opt, stock):
                step(each, [g.to(dtype) for g in randn(FREE.shapes, number)])
        for each in (opt, opt, stock):
            each.eval()
        assert error(masters(opt) - flat(start), weights(stock) - flat(start)) < 1e-4
    for key in ("k", "lr_max", "weight_sum", "scheduled_lr", "train_mode"):
        assert opt.param_groups[0][key] == pytest.approx(stock.param_groups[0][key])


def test_schedule_free_takes_a_new_group_while_it_trains():
    opt = train(FREE.build(CPU), 1)
    opt.add_param_group({"params": [p := torch.zeros(3, requires_grad=True)]})
    p.grad = torch.ones(3)
    opt.step()
    assert p.tolist() == pytest.approx([-0.01] * 3)


def test_schedule_free_refuses_to_step_in_eval_mode():
    opt = train(FREE.build(CPU), 3)
    opt.eval()
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match=r"eval mode.*optimizer\.train\(\)"):
        opt.step()
    assert_same(opt, before)


def test_prodigy_finds_its_references_step_size_from_the_default(target):
    (goal,) = randn([(64, 64)], seed=5)
    opt = target.build(lp.Prodigy, [torch.zeros(64, 64)], moment_dtype="fp32")
    stock = PRODIGY.build_stock([torch.zeros(64, 64)])
    for number in range(25):
        for each in (opt, stock):
            step(each, [params_of(each)[0].detach().cpu() - goal + randn([(64, 64)], number)[0]])
    (ours,), (theirs,) = opt.param_groups, stock.param_groups
    assert theirs["d"] > 1e-2
    for key in ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-3)
    opt.load_state_dict(stock.state_dict())  # Its `p0` of zeros is a single number.
    assert not opt.moments(*params_of(opt))["p0"].any()


def test_prodigy_waits_for_a_gradient_and_freezes_a_group_at_lr_0():
    live, frozen, late = CPU.params(randn([(5,)] * 3))
    groups = [{"params": [live]}, {"params": [frozen], "lr": 0}]
    opt = lp.Prodigy(groups, d0=0.01, weight_decay=0.1, backend="torch")
    start = weights(opt)
    step(opt, [torch.zeros(5)] * 2)
    assert torch.equal(weights(opt), start) and opt.param_groups[0]["k"] == 0
    for _ in range(6):
        step(opt, [torch.ones(5)] * 2)
    assert (weights(opt) != start).tolist() == [True] * 5 + [False] * 5
    opt.add_param_group({"params": [late], "lr": 0.5})
    assert opt.param_groups[2]["d"] == opt.param_groups[0]["d"] > 0.01
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match="lr must be equal or 0"):
        train(opt, 1)
    assert_same(opt, before)
