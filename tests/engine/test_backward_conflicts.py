"""`step_in_backward` beside tools that change the gradients after backward."""

import pytest
import torch

import lowprec_optim as lp

from ..helpers import assert_same, snapshot
from .test_backward import assert_same_training, twins


@pytest.mark.parametrize("scale", [2.0**16, 3e38], ids=["fits", "overflows"])
def test_grad_scaler_is_refused_before_anything_changes(scale):
    (model, opt), _ = twins()
    opt.step_in_backward()
    before, scaler = snapshot(opt), torch.amp.GradScaler("cpu", init_scale=scale)
    with pytest.raises(RuntimeError, match="GradScaler"):
        for _ in range(2):
            opt.zero_grad()
            scaler.scale(model(0)).backward()
            scaler.step(opt)
            scaler.update()
    assert_same(opt, before)


def test_a_scaler_that_is_disabled_or_serves_another_model_is_no_obstacle():
    ours, ordinary = twins()
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    scaler.scale(torch.ones(()))
    handle = ours[1].step_in_backward()
    assert_same_training(ours, ordinary, [0])
    handle.remove()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, [0], {"embedding.weight", "twice.weight", "once.weight"})
    assert_same_training(ours, ordinary, [1, 2])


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
    with pytest.raises(RuntimeError, match="Trainer clips"):
        run.train()
    assert not opt.state


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
def test_lightning_is_refused_if_it_clips(tmp_path, monkeypatch):
    from ..integrations import test_frameworks as frameworks

    def adamw(model):
        opt = lp.AdamW(model.parameters())
        opt.step_in_backward()
        return opt, torch.optim.lr_scheduler.ConstantLR(opt)

    monkeypatch.setattr(frameworks, "adamw", adamw)
    with pytest.raises(RuntimeError, match="Trainer clips"):
        frameworks.fit(tmp_path, frameworks.BATCHES, epochs=1)
