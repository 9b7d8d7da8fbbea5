"""`step_in_backward`, against the ordinary step."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import lowprec_optim as lp

from ..family import every_optimizer
from ..helpers import assert_same, error, snapshot, weights


class Network(nn.Module):
    """Its head is tied, it uses one block twice, one weight now and then, and one never."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.embedding = reentrant, nn.Embedding(40, 128)
        self.twice, self.once = (nn.Linear(128, 128, bias=False) for _ in "ab")
        self.rare, self.unused = (nn.Parameter(torch.randn(1, 128)) for _ in "ab")

    def forward(self, number):
        x = self.embedding(torch.arange(number, number + 5, device=self.rare.device))
        for layer in (self.twice, self.once, self.twice):
            if self.reentrant is None:
                x = layer(x).tanh()
            else:
                x = checkpoint(nn.Sequential(layer, nn.Tanh()), x, use_reentrant=self.reentrant)
        x = x * self.rare if number % 2 else x
        return (x @ self.embedding.weight.T).square().mean()


def twins(cls=lp.AdamW, make=Network, **options):
    options = {"moment_dtype": "fp16", **options}
    return [(model, cls(model.named_parameters(), **options)) for model in (make(), make())]


def fit(model, opt, numbers):
    for number in numbers:
        opt.zero_grad()
        model(number).backward()
        opt.step()


def holding(model):
    return {name for name, p in model.named_parameters() if type(p.grad) is torch.Tensor}


def assert_same_training(ours, ordinary, numbers, left=frozenset()):
    """Backward leaves a gradient only in `left`, and each step equals the ordinary one."""
    model, opt = ours
    for number in numbers:
        opt.zero_grad()
        model(number).backward()
        assert holding(model) == left
        opt.step()
        fit(*ordinary, [number])
        assert_same(opt, ordinary[1])


@pytest.fixture
def eager(target):
    if target.device == "xla":
        pytest.skip("XLA rounds differently in each graph")
    return target


@every_optimizer
def test_it_equals_the_ordinary_step_to_the_bit(case, eager):
    if case.name == "Prodigy":
        pytest.skip("it is refused")
    ours, ordinary = twins(
        case.cls, lambda: Network().to(eager.device), backend=eager.backend, **case.options
    )
    for _, opt in (ours, ordinary):
        getattr(opt, "train", list)()
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, range(4))


@pytest.mark.parametrize("storage", [{"extra_weight_bits": 8}, {"moment_dtype": "int8"}], ids=str)
def test_so_it_does_on_bf16_weights(eager, storage):
    ours, ordinary = twins(
        make=lambda: Network().to(eager.device, torch.bfloat16), backend=eager.backend, **storage
    )
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, range(4))


def test_each_gradient_is_freed_before_the_next_layer_needs_memory():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    grads, alive = [], []

    def count(param):
        grads.append(weakref.ref(param.grad.untyped_storage()))
        alive.append(sum(grad() is not None for grad in grads))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count)
    opt = lp.AdamW(model.parameters(), moment_dtype="fp16")
    opt.step_in_backward()
    for _ in range(4):
        model(torch.ones(8)).sum().backward()
        opt.step()
    assert alive == [1] * 16


def test_groups_that_count_their_steps_and_state_that_was_edited():
    ours, ordinary = twins(lp.AdamWScheduleFree, backend="torch", warmup_steps=3)
    ours[1].step_in_backward()
    for _, opt in (ours, ordinary):
        opt.train()
    assert_same_training(ours, ordinary, range(3))
    for model, opt in (ours, ordinary):
        opt.state[model.once.weight]["exp_avg_sq"].mul_(9)
    assert_same_training(ours, ordinary, [3])


def test_sparse_gradients_step_and_are_clipped():
    def make():
        torch.manual_seed(0)
        return nn.Embedding(9, 4, sparse=True)

    (model, opt), (twin, ordinary) = twins(lp.Adagrad, make, backend="torch")
    opt.step_in_backward(max_tensor_norm=0.5)
    for rows in torch.tensor([[1, 1, 2], [2, 5, 5], [0, 1, 8]]):
        model(rows).square().sum().backward()
        opt.step()
        twin(rows).square().sum().backward()
        twin.weight.grad = twin.weight.grad.to_dense()
        clip_grad_norm_(twin.weight, 0.5)
        ordinary.step()
        ordinary.zero_grad()
    start = make().weight.detach().flatten()
    assert error(weights(opt) - start, weights(ordinary) - start) < 2e-3


def test_prodigy_is_refused():
    with pytest.raises(ValueError, match="sums over all gradients"):
        twins(lp.Prodigy)[0][1].step_in_backward()


def test_checkpointing():
    ours, ordinary = twins(make=lambda: Network(reentrant=False))
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, range(4))


def test_reentrant_checkpointing_waits_for_every_part_of_a_shared_gradient():
    ours, ordinary = twins(make=lambda: Network(reentrant=True))
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, [0], {"embedding.weight", "twice.weight", "once.weight"})
    assert_same_training(ours, ordinary, range(1, 4))


def test_a_part_that_was_not_foreseen_raises():
    (model, opt), _ = twins()
    opt.step_in_backward()
    fit(model, opt, [0])
    model.reentrant = True
    with pytest.raises(RuntimeError, match=r"'twice.weight'.*use_reentrant=False"):
        model(0).backward()


def test_weights_that_share_memory_wait_for_the_end():
    def make():
        model = Network()
        model.once.weight.data = model.twice.weight.data
        return model

    ours, ordinary = twins(make=make)
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, range(4), {"twice.weight", "once.weight"})


def test_paused_accumulates():
    (model, opt), (twin, ordinary) = twins()
    handle = opt.step_in_backward()
    for _ in range(3):
        before = snapshot(opt)
        with handle.paused():
            with handle.paused():
                model(0).backward()
            model(1).backward()
        assert_same(opt, before)
        model(2).backward()
        assert holding(model) == {"rare"}
        opt.step()
        assert holding(model) == set()
        twin(0).backward()
        twin(1).backward()
        twin(2).backward()
        ordinary.step()
        ordinary.zero_grad()
        assert_same(opt, ordinary)


@pytest.mark.parametrize("paused", [False, True])
def test_a_second_backward_raises_and_steps_nothing(paused):
    ours, ordinary = twins()
    handle = ours[1].step_in_backward()
    ours[0](0).backward()
    context = handle.paused() if paused else contextlib.nullcontext()
    with pytest.raises(RuntimeError, match=r"step it twice.*paused"), context:
        ours[0](0).backward()
    ours[1].step()
    fit(*ordinary, [0])
    assert_same_training(ours, ordinary, [1])


def test_max_tensor_norm_clips_each_tensor_alone():
    model, twin = Network(), Network()
    opt, stock = lp.SGD(model.parameters(), lr=0.1), torch.optim.SGD(twin.parameters(), lr=0.1)
    handle, start, norms = opt.step_in_backward(max_tensor_norm=2.0), weights(opt), []
    for number in range(3):
        with handle.paused() if number == 1 else contextlib.nullcontext():
            fit(model, opt, [number])
        stock.zero_grad()
        twin(number).backward()
        norms += [clip_grad_norm_(p, 2.0) for p in twin.parameters() if p.grad is not None]
        stock.step()
    assert any(norm > 2 for norm in norms) and any(norm < 2 for norm in norms)
    assert error(weights(opt) - start, weights(stock) - start) < 2e-5


@pytest.mark.filterwarnings("error")
def test_schedulers_hooks_closures_history_and_checkpoints(tmp_path):
    def run(model, opt):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, total_steps=9)
        history, calls = lp.History(opt), []
        opt.register_step_pre_hook(lambda *_: calls.append(None))
        for number in range(5):
            opt.zero_grad()
            opt.step(lambda number=number: model(number).backward())
            scheduler.step()
            lp.save(opt, tmp_path / "file")
            lp.load(opt, tmp_path / "file")
        return history.to_pandas().to_dict(), calls

    ours, ordinary = twins()
    ours[1].step_in_backward()
    assert run(*ours) == run(*ordinary)
    assert_same(ours[1], ordinary[1])
    assert_same_training(ours, ordinary, [5])


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
def test_a_learning_rate_that_is_set_too_late_raises(lr):
    (model, opt), _ = twins(lr=copy.deepcopy(lr))
    opt.step_in_backward()
    model(0).backward()
    opt.param_groups[0]["lr"] *= 2
    with pytest.raises(RuntimeError, match=r"\['lr'\] changed.*before backward"):
        opt.step()
    fit(model, opt, [1])


def test_parameters_that_are_added_unfrozen_or_taken_out():
    def build():
        model = Network()
        model.once.requires_grad_(False)
        return model, lp.AdamW([model.twice.weight, model.once.weight], moment_dtype="fp16")

    ours, ordinary = build(), build()
    ours[1].step_in_backward()
    assert_same_training(ours, ordinary, [0], {"embedding.weight"})
    for model, opt in (ours, ordinary):
        model.once.requires_grad_(True)
        opt.add_param_group({"params": model.embedding.weight, "lr": 0.1})
    assert_same_training(ours, ordinary, [2, 4])
    for _, opt in (ours, ordinary):
        del opt.param_groups[0]["params"][0]
    assert_same_training(ours, ordinary, [6], {"twice.weight"})


def test_remove_returns_to_ordinary_steps():
    ours, ordinary = twins()
    first = ours[1].step_in_backward()
    assert_same_training(ours, ordinary, [0])
    first.remove()
    assert_same_training(ours, ordinary, [2], {"embedding.weight", "twice.weight", "once.weight"})
    ours[1].step_in_backward()
    first.remove()
    assert_same_training(ours, ordinary, [3])


def test_an_optimizer_that_is_dropped_stops_stepping():
    model = Network()
    opt = lp.AdamW(model.parameters(), moment_dtype="fp16")
    opt.step_in_backward()
    fit(model, opt, [0])
    with pytest.raises(RuntimeError, match="already step in backward"):
        lp.SGD(model.parameters()).step_in_backward()
    del opt
    model(0).backward()
    assert "once.weight" in holding(model)
    lp.SGD(model.parameters()).step_in_backward()


def test_a_joint_norm_and_a_bad_limit_are_refused():
    (model, opt), _ = twins(max_grad_norm=1.0)
    with pytest.raises(ValueError, match="max_tensor_norm"):
        opt.step_in_backward()
    opt.max_grad_norm = None
    with pytest.raises(ValueError, match="Invalid max_tensor_norm"):
        opt.step_in_backward(max_tensor_norm=0)
    model(0).backward()
    assert not opt.state
    opt.step_in_backward()
    with pytest.raises(ValueError, match="max_tensor_norm"):
        opt.max_grad_norm = 1.0


@pytest.mark.parametrize("grad_dtype", [None, "int8"])
def test_a_hook_that_refers_to_the_optimizer_does_not_keep_it_alive(grad_dtype):
    (model, opt), _ = twins(grad_dtype=grad_dtype)
    opt.step_in_backward()
    model.once.weight.register_hook(lambda grad, opt=opt: grad)
    fit(model, opt, [0])
    alive = weakref.ref(opt)
    del model, opt
    gc.collect()
    assert alive() is None


def test_dropping_the_optimizer_frees_the_weights_without_the_garbage_collector():
    param = torch.ones(64, 64, requires_grad=True)
    opt = lp.AdamW([param], grad_dtype="int8")
    opt.step_in_backward()
    param.sum().backward()
    opt.step()
    weight = weakref.ref(param.untyped_storage())
    gc.disable()
    try:
        del param, opt
        assert weight() is None
    finally:
        gc.enable()
