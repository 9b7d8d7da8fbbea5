"""What torch itself puts round an optimizer: mixed precision, schedulers, hooks and compile."""

import math

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim import lr_scheduler as schedulers

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import Target, assert_same, error, params_of, randn, snapshot, train, weights

CPU = Target("torch", "cpu")
SCHEDULERS = {
    "LambdaLR": lambda opt: (opt, lambda epoch: 0.8**epoch),
    "MultiplicativeLR": lambda opt: (opt, lambda _: 0.9),
    "StepLR": lambda opt: (opt, 2),
    "MultiStepLR": lambda opt: (opt, [2, 5]),
    "ConstantLR": lambda opt: (opt,),
    "LinearLR": lambda opt: (opt,),
    "ExponentialLR": lambda opt: (opt, 0.7),
    "PolynomialLR": lambda opt: (opt,),
    "CosineAnnealingLR": lambda opt: (opt, 6),
    "CosineAnnealingWarmRestarts": lambda opt: (opt, 3),
    "CyclicLR": lambda opt: (opt, 0.001, 0.02, 3),
    "OneCycleLR": lambda opt: (opt, 0.02, 10),
    "ReduceLROnPlateau": lambda opt: (opt, "min", 0.5, 1),
    "SequentialLR": lambda opt: (opt, [schedulers.LinearLR(opt), schedulers.StepLR(opt, 2)], [3]),
    "ChainedScheduler": lambda opt: ([schedulers.LinearLR(opt), schedulers.StepLR(opt, 2)],),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("cls", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_schedulers_move_the_weights_as_with_torchs_class(name, cls, options):
    moved = []
    for module, extra in ((torch.optim, {}), (lp, {"moment_dtype": "fp16", "backend": "torch"})):
        opt = getattr(module, cls)(CPU.params(randn([(9, 7)])), lr=0.01, **options, **extra)
        scheduler, start = getattr(schedulers, name)(*SCHEDULERS[name](opt)), weights(opt)
        for number in range(1, 9):
            train(opt, 1, number)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        moved.append(weights(opt) - start)
    assert error(*moved) < 2e-3


def loss_of(opt, number):
    params = params_of(opt)
    grads = randn([p.shape for p in params], seed=number)
    return sum((p * grad).sum() for p, grad in zip(params, grads, strict=True))


@every_optimizer
def test_grad_scaler_skips_an_inf_step_and_changes_no_other(case):
    opt, plain = (case.build(CPU, moment_dtype="fp16") for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    for number in (1, 2, 3):
        for factor in (math.inf, 1.0):
            opt.zero_grad()
            scaler.scale(loss_of(opt, number) * factor).backward()
            scaler.step(opt)
            scaler.update()
            assert_same(opt, plain if factor == math.inf else train(plain, 1, number))
    assert scaler.get_scale() == 2.0**7


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_does_not_reach_into_a_step(case, dtype):
    opt, plain = (case.build(CPU, moment_dtype="fp16") for _ in range(2))
    with torch.autocast("cpu", dtype):
        train(opt, 3)
    assert_same(opt, train(plain, 3))


@every_optimizer
def test_a_closure_runs_once_with_gradients_between_the_hooks(case):
    opt, plain = (case.build(CPU, moment_dtype="fp16") for _ in range(2))
    events, losses = [], []
    opt.register_step_pre_hook(lambda *_: events.append(("before", len(opt.state))))
    opt.register_step_post_hook(lambda *_: events.append(("after", len(opt.state))))

    def closure():
        events.append("closure")
        losses.append(loss_of(opt, 1))
        losses[0].backward()
        return losses[0]

    with torch.no_grad():
        assert opt.step(closure) is losses[0]
    assert events == [("before", 0), "closure", ("after", len(case.shapes))]
    assert_same(opt, train(plain, 1))


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_a_compiled_training_step_does_not_recompile_as_the_learning_rate_changes(tensor_lr):
    def run(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
        lr = torch.tensor(0.01) if tensor_lr else 0.01
        opt = lp.AdamW(model.parameters(), lr=lr, moment_dtype="fp16")
        scheduler = schedulers.OneCycleLR(opt, 0.02, total_steps=20)

        @compile
        def training_step(batch):
            model(batch).square().mean().backward()
            opt.step()
            opt.zero_grad()

        for number, batch in enumerate(randn([(4, 6)] * 8)):
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                training_step(batch)
            scheduler.step()
        return snapshot(opt)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    assert_same(run(torch.compile(backend=counter)), run(lambda function: function))
    assert counter.frame_count >= 1
