"""`step_in_backward` beside code that uses the gradients after backward."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import lowprec_optim as lp

from ..helpers import assert_same, weights
from .test_backward import Network, assert_same_training, fit, holding, twins

ADVICE = 'grad_dtype="int8"'


def each(action):
    return lambda model, _: [action(p) for p in model.parameters() if p.grad is not None]


USES = {
    "clip_grad_norm_": lambda model, _: clip_grad_norm_(model.parameters(), 1e9),
    "clip_grad_value_": lambda model, _: clip_grad_value_(model.parameters(), 1.0),
    "norm": each(lambda p: p.grad.norm()),
    "isnan": each(lambda p: p.grad.isnan()),
    "data": each(lambda p: p.grad.data.mul_(2)),
    "set data": each(lambda p: setattr(p.grad, "data", torch.ones_like(p))),
    "index": each(lambda p: p.grad[0].zero_()),
    "numpy": each(lambda p: p.grad.numpy()),
    "deepcopy": each(lambda p: copy.deepcopy(p.grad)),
    "replace": each(lambda p: setattr(p, "grad", torch.ones_like(p))),
    "drop": each(lambda p: setattr(p, "grad", None)),
    "zero_grad": lambda _, opt: opt.zero_grad(),
    "zero_grad to zeros": lambda _, opt: opt.zero_grad(set_to_none=False),
    "the model's zero_grad": lambda model, _: model.zero_grad(),
    "pre-hook": lambda model, opt: opt.register_step_pre_hook(
        lambda *_: model.once.weight.grad.neg_()
    ),
    "edit of a weight": each(lambda p: p.detach()[0, 1].mul_(0.5)),
    "edit through data": each(lambda p: p.data.mul_(0.5)),
    "weight put back": each(lambda p: setattr(p, "data", torch.ones_like(p))),
    "share_memory": lambda model, _: model.share_memory(),
    "dlpack": each(lambda p: torch.from_dlpack(p.grad)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_using_a_gradient_that_is_gone_raises(use, steps_before):
    (model, opt), _ = twins()
    opt.step_in_backward()
    fit(model, opt, range(steps_before))
    model(0).backward()
    with pytest.raises(RuntimeError, match=ADVICE):
        USES[use](model, opt)
        opt.step()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_skipping_a_step_raises_at_the_next_backward(set_to_none):
    (model, opt), _ = twins()
    opt.step_in_backward()
    model(0).backward()
    opt.zero_grad(set_to_none)
    with pytest.raises(RuntimeError, match=ADVICE):
        model(0).backward()


def test_a_later_gradient_hook_raises_and_an_earlier_one_acts():
    ours, ordinary = twins()
    for model, _ in (ours, ordinary):
        model.once.weight.register_post_accumulate_grad_hook(lambda p: p.grad.neg_().sum() and None)
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, range(2))
    ours[0].twice.weight.register_post_accumulate_grad_hook(lambda p: p.grad.neg_())
    with pytest.raises(RuntimeError, match=f"'twice.weight'.*{ADVICE}"):
        ours[0](0).backward()


def test_a_gradient_that_was_zeroed_steps_as_it_does_in_ordinary_steps():
    ours, ordinary = twins()
    ours[1].step_in_backward()
    for model, opt in (ours, ordinary):
        for number, set_to_none in enumerate([False, False, False, True, False, False]):
            model(1 if number == 1 else 0).backward()
            opt.step()
            opt.zero_grad(set_to_none)
    assert ours[1].state[ours[0].rare]["step"] == 3
    assert_same(ours[1], ordinary[1])


def test_weights_that_are_views_of_one_tensor_are_not_taken_for_edited():
    flat = torch.ones(6)
    params = list(map(nn.Parameter, flat.split(3)))
    opt = lp.SGD(params, lr=0.5)
    opt.step_in_backward()
    (params[0].sum() + params[1].sum()).backward()
    opt.step()
    assert flat.tolist() == [0.5] * 6


@pytest.mark.parametrize("through_a_file", [False, True])
def test_after_an_error_in_backward_a_reload_lets_training_go_on(through_a_file, tmp_path):
    (model, opt), ordinary = ours, _ = twins()
    opt.step_in_backward()
    assert_same_training(ours, ordinary, [0])
    saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
    lp.save(opt, tmp_path / "file")
    with model.twice.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(1).backward()
    assert not torch.equal(model.once.weight, saved[0]["once.weight"])
    opt.zero_grad(set_to_none=False)
    model.load_state_dict(saved[0])
    lp.load(opt, tmp_path / "file") if through_a_file else opt.load_state_dict(saved[1])
    assert_same_training(ours, ordinary, [1, 2])


@pytest.mark.parametrize("swap", [False, True])
def test_the_saving_survives_a_conversion_of_the_model(swap):
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        (model, opt), _ = twins()
        opt.step_in_backward()
        for dtype in (torch.bfloat16, torch.float32, torch.float32):
            before = weights(opt)
            model.to(dtype)(0).backward()
            assert holding(model) == set() and not torch.equal(weights(opt), before)
            opt.step()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_the_joint_norm_is_left_for_logging():
    model, twin = Network(), Network()
    opt = lp.AdamW(model.parameters())
    opt.step_in_backward(max_tensor_norm=math.inf)
    fit(model, opt, [1])
    twin(1).backward()
    torch.testing.assert_close(opt.grad_norm, clip_grad_norm_(twin.parameters(), 1.0))


@pytest.mark.parametrize("scale", [2.0**16, 3e38], ids=["fits", "overflows"])
def test_grad_scaler_is_refused_at_the_first_step(scale):
    (model, opt), _ = twins()
    opt.step_in_backward()
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(opt)


def test_a_scaler_that_serves_another_model_is_no_obstacle():
    ours, ordinary = twins()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, [0, 1])


def test_trainer_works_unless_it_clips(tmp_path):
    from ..integrations.test_hf import trainer

    def build(limit):
        run = trainer(tmp_path, moment_dtype="fp16")
        run.args.max_grad_norm, run.args.save_strategy = limit, "no"
        return run, run.create_optimizer()

    (run, opt), (other, ordinary) = build(0.0), build(0.0)
    opt.step_in_backward()
    run.train()
    other.train()
    assert_same(opt, ordinary)
    run, opt = build(1e9)
    opt.step_in_backward()
    with pytest.raises(RuntimeError, match="Trainer that clips"):
        run.train()


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
def test_lightning_is_refused_if_it_clips(tmp_path, monkeypatch):
    from ..integrations import test_frameworks as frameworks

    def adamw(model):
        opt = lp.AdamW(model.parameters())
        opt.step_in_backward()
        return opt, torch.optim.lr_scheduler.ConstantLR(opt)

    monkeypatch.setattr(frameworks, "adamw", adamw)
    with pytest.raises(RuntimeError, match="Trainer that clips"):
        frameworks.fit(tmp_path, frameworks.BATCHES, epochs=1)
