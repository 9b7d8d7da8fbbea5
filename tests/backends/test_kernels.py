"""What a kernel that works through pointers can get wrong."""

import copy
import os
import threading
import weakref

import numpy as np
import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.backends.cpu import launch, threads
from lowprec_optim.engine.plan import Plan
from lowprec_optim.engine.rows import Row
from lowprec_optim.tensors import pieces

from ..family import every_elementwise, every_optimizer
from ..helpers import (
    Target,
    assert_same,
    error,
    moments,
    params_of,
    randn,
    run_python,
    step,
    stored,
    train,
    weights,
)

VIEWS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "sliced": lambda t: t.repeat_interleave(2, dim=3)[..., ::2],
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.fixture
def eager(target):
    if target.device == "xla":
        pytest.skip("XLA tensors have no strides or pointers")
    return target


@pytest.mark.parametrize("weight_view", VIEWS)
@pytest.mark.parametrize("grad_view", [*VIEWS, "expanded"])
def test_any_layouts(eager, weight_view, grad_view, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "limit", lambda _: 50)
    (start,) = randn([(3, 4, 5, 6)])
    p = VIEWS[weight_view](start.to(eager.device, copy=True)).detach().requires_grad_()
    opt = lp.AdamW([p], lr=0.1, moment_dtype="fp16", backend=eager.backend)
    stock = torch.optim.AdamW([start.clone().requires_grad_()], lr=0.1)
    for number in range(3):
        grad = randn([start.shape], number)[0].to(eager.device)
        p.grad = (
            grad[:1].expand(3, -1, -1, -1) if grad_view == "expanded" else VIEWS[grad_view](grad)
        )
        opt.step()
        step(stock, [p.grad])
        lp.save(opt, tmp_path / "f")
        lp.load(opt, tmp_path / "f")
    torch.testing.assert_close(weights(opt), weights(stock), rtol=0, atol=1e-3)
    assert error(moments(opt)["moment1"], stock.state_dict()["state"][0]["exp_avg"]) < 2e-3


@every_optimizer
def test_empty_tensors_anywhere(case, target, tmp_path):
    shapes = [(0, 3), *case.shapes[:2], (4, 0), *case.shapes[2:], (0, 0)]
    start = randn(shapes)
    opt = target.build(case.cls, start, **case.options, moment_dtype="fp16")
    plain = target.build(
        case.cls, [t for t in start if t.numel()], **case.options, moment_dtype="fp16"
    )
    for number in range(2):
        step(opt, randn(shapes, number))
        step(plain, [g for g in randn(shapes, number) if g.numel()])
        lp.save(opt, tmp_path / "f")
        lp.load(opt, tmp_path / "f")
    assert torch.equal(weights(opt), weights(plain))


@pytest.mark.parametrize(
    ("weight", "grad"),
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float64),
    ],
)
def test_gradients_of_another_dtype(eager, weight, grad):
    opt = eager.build(lp.SGD, [torch.zeros(20)], weight, lr=1.0, momentum=0.5, moment_dtype="fp32")
    (p,) = params_of(opt)
    values = torch.randn(20).to(grad)
    if hasattr(p, "grad_dtype"):
        p.grad_dtype = None
    p.grad = torch.zeros_like(p)
    p.grad.data = values.to(eager.device)
    opt.step()
    assert torch.equal(moments(opt)["moment1"], values.float())


@every_optimizer
def test_a_step_leaves_gradients_and_the_rng_alone(case, target):
    opt, grads = case.build(target, moment_dtype="fp16"), randn(case.shapes)
    before = torch.get_rng_state()
    step(opt, grads)
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close([p.grad.cpu() for p in params_of(opt)], grads, rtol=0, atol=0)


@every_optimizer
def test_autograd_notices_the_step(case, eager):
    opt = case.build(eager, moment_dtype="fp16")
    loss = params_of(opt)[0].square().sum()
    train(opt, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_replaced_tensors_are_noticed(eager):
    opt, expected = (
        train(eager.build(lp.AdamW, randn([(50,)]), moment_dtype="fp16"), 2) for _ in "ab"
    )
    (p,) = params_of(opt)
    old = p.detach()
    kept, p.data = old.clone(), old.clone()
    opt.state[p] = {key: value.clone() for key, value in stored(opt.state[p]).items()}
    train(opt, 1)
    new = p.detach().clone().requires_grad_()
    opt.param_groups[0]["params"], opt.state[new] = [new], opt.state.pop(p)
    assert_same(train(opt, 1), train(train(expected, 1), 1))
    assert torch.equal(old, kept)
    new.data = torch.zeros(60, device=eager.device)
    with pytest.raises(RuntimeError, match="does not fit"):
        opt.step()
    with pytest.raises(ValueError, match="shape"):
        train(opt, 1)


def test_freed_storage_is_refused():
    opt = train(lp.AdamW([torch.ones(9, requires_grad=True)], backend="numba"), 1)
    params_of(opt)[0].grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        opt.step()


def test_parameters_that_share_memory_both_step(eager):
    memory = torch.zeros(70_000, device=eager.device)
    opt = lp.SGD(
        [torch.nn.Parameter(memory), torch.nn.Parameter(memory[5:])], lr=1.0, backend=eager.backend
    )
    for _ in range(3):
        step(opt, [torch.ones(70_000), torch.ones(69_995)])
    assert (memory[5:] == -6).all()


def spiky_run(case, target, size=150_001):
    opt = target.build(
        case.cls, randn([(size,), (7,)]), torch.bfloat16, **case.options, moment_dtype="fp16"
    )
    for number in range(4):
        grads = randn([(size,), (7,)], number)
        grads[0][number * size // 4] *= 1e3**number
        step(opt, grads)
    return opt


@every_elementwise
@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_thread_counts_give_the_same_bits(case, backend):
    runs = []
    for count in (1, 3):
        torch.set_num_threads(count)
        runs.append(spiky_run(case, Target(backend, "cpu")))
        assert torch.get_num_threads() == count
    assert_same(*runs)


@every_elementwise
def test_backends_agree(case, target):
    other = Target("numba" if target == ("torch", "cpu") else "torch", "cpu")
    ours, reference = (spiky_run(case, each, 9001) for each in (target, other))
    assert error(weights(ours), weights(reference)) < 2**-8
    for a, b in zip(moments(ours).values(), moments(reference).values(), strict=True):
        assert error(a, b) < 2**-9


def big_run():
    return train(lp.AdamW([torch.ones(200_000, requires_grad=True)], moment_dtype="fp16"), 5)


def test_threads_without_openmp(monkeypatch):
    torch.set_num_threads(3)
    expected = big_run()
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    assert_same(big_run(), expected)


def test_two_optimizers_in_two_threads():
    results = []
    workers = [threading.Thread(target=lambda: results.append(big_run())) for _ in range(2)]
    for worker in workers:
        worker.start()
    expected = big_run()
    for worker in workers:
        worker.join()
    assert len(results) == 2
    for opt in results:
        assert_same(opt, expected)


def test_forked_data_loader_workers():
    expected = weights(big_run())
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=1,
        collate_fn=lambda _: weights(big_run()),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert [torch.equal(result, expected) for result in loader] == [True, True]


FORK = """
import os, signal, sys, torch, lowprec_optim as lp
torch.set_num_threads(2)
params = [torch.ones(32, 32, requires_grad=True) for _ in range(100)]
for p in params:
    p.grad = torch.ones(32, 32)
opt = lp.SGD(params, lr=0.25)
steps = int(sys.argv[1])
opt.step() if steps else torch.ones(10**6).sum()  # Either one starts OpenMP's threads.
if not os.fork():
    signal.alarm(60)
    opt.step()
    os._exit(not all((p == 0.75 - 0.25 * steps).all() for p in params))
sys.exit(os.wait()[1] != 0)
"""


@pytest.mark.parametrize("steps_before", ["0", "1"])
def test_a_forked_process_steps_on_several_threads(steps_before):
    result = run_python(FORK, steps_before)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize(
    "failure",
    [torch.OutOfMemoryError(), MemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")],
    ids=repr,
)
def test_a_kernel_is_tried_again_after_memory_ran_out(monkeypatch, backend, failure):
    def prepare(*_):
        raise failure

    opt, expected = (Target(backend, "cpu").build(lp.AdamW, randn([(50,)])) for _ in "ab")
    with monkeypatch.context() as patch, pytest.raises(type(failure)) as raised:
        patch.setattr(launch, "prepare", prepare)
        train(opt, 1)
    assert raised.value is failure and not opt.state
    assert_same(train(opt, 2), train(expected, 2))
    assert list(opt.active_backends.values()) == ["numba"]


def test_a_steady_run_obeys_a_new_thread_count(monkeypatch):
    torch.set_num_threads(2)
    opt, counts, run = big_run(), [], threads.run
    monkeypatch.setattr(threads, "run", lambda *args: counts.append(args[-1]) or run(*args))
    torch.set_num_threads(1)
    train(opt, 1)
    assert counts == [1, 1]


def test_slices_that_share_memory_both_step(eager):
    memory = torch.zeros(4, 4, device=eager.device)
    opt = lp.SGD([torch.nn.Parameter(memory[:, :2]) for _ in "ab"], lr=1.0, backend=eager.backend)
    step(opt, [torch.ones(4, 2)] * 2)
    assert memory[0].tolist() == [-2, -2, 0, 0]


@pytest.mark.long
def test_more_than_2_to_the_31_elements():
    """The gradient is untouched zero pages but for its ends, so this takes 8 GB."""
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16 * 2**30:
        pytest.skip("needs 16 GB of memory")
    size = 2**31 + 1003
    p = torch.zeros(size, dtype=torch.bfloat16, requires_grad=True)
    p.grad = torch.from_numpy(np.zeros(size, np.int16)).view(torch.bfloat16)
    p.grad[:2000] = p.grad[-2000:] = 1
    opt = lp.SGD([p], lr=0.5, momentum=0.5, moment_dtype="fp16", backend="numba")
    opt.step()
    p.grad[:2000], p.grad[-2000:] = 63.5, -0.25  # The scale changes, so the last tiles move.
    opt.step()
    buffer, scale = opt.state[p]["moment1"], opt.state[p]["moment1_scale"]
    assert (buffer[:2000] == 64 * scale).all() and (buffer[-2000:] == 0.25 * scale).all()
    assert (p[:2000] == -32.5).all() and (p[-2000:] == -0.625).all()
    assert not p[-9000:-2000].any() and not buffer[-9000:-2000].any()


def transpose(tensor):
    tensor.data = tensor.data.t()


def move(tensor):
    tensor.data = tensor.data * 2


def swap_moments(opt, p):
    state = opt.state[p]
    state["moment1"], state["moment1_scale"] = state["moment1"] * 2, state["moment1_scale"].clone()


CHANGES = {
    "nothing": lambda opt, p: None,
    "weight moved": lambda opt, p: setattr(p, "data", p.data.clone()),
    "weight transposed in place": lambda opt, p: transpose(p),
    "weight cast": lambda opt, p: (setattr(p, "grad", None), setattr(p, "data", p.data.bfloat16())),
    "buffer replaced": swap_moments,
    "buffer transposed in place": lambda opt, p: transpose(opt.state[p]["moment1"]),
    "scale moved": lambda opt, p: move(opt.state[p]["moment1_scale"]),
    "step moved": lambda opt, p: move(opt.state[p]["step"]),
    "step edited": lambda opt, p: opt.state[p]["step"].fill_(100),
    "state zeroed": lambda opt, p: [t.zero_() for t in stored(opt.state[p]).values()],
    "buffer shared": lambda opt, p: opt.state[p]["moment1"].share_memory_(),
    "clipped": lambda opt, p: setattr(opt, "max_grad_norm", 0.1),
    "state reset": lambda opt, p: opt.reset_state(p),
    "loaded": lambda opt, p: opt.load_state_dict(opt.state_dict()),
    "flag": lambda opt, p: opt.param_groups[0].update(weight_decay=0.5),
    "moments": lambda opt, p: opt.param_groups[0].update(amsgrad=True),
    "format": lambda opt, p: opt.param_groups[0].update(moment_dtype="bf16"),
    "regrouped": lambda opt, p: opt.param_groups[1]["params"].insert(
        0, opt.param_groups[0]["params"].pop()
    ),
    "gradient transposed": lambda opt, p: opt.register_step_pre_hook(lambda *_: transpose(p.grad)),
    "gradient missing": lambda opt, p: opt.register_step_pre_hook(
        lambda *_: setattr(p, "grad", None)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_a_steady_run_takes_effect(eager, change, monkeypatch):
    """Steady steps reuse their rows and their plan. A copy of the optimizer has none to reuse."""
    a, b, c = eager.params(randn([(8, 8)] * 3))
    groups = [{"params": [a, b]}, {"params": [c], "lr": 0.1}]
    opt = train(lp.Adam(groups, moment_dtype="fp16", backend=eager.backend), 4)
    with monkeypatch.context() as patch:
        patch.delattr(Plan, "__init__")
        patch.delattr(Row, "__init__")
        train(opt, 1)
    results = []
    for each in (copy.deepcopy(opt), opt):
        CHANGES[change](each, params_of(each)[0])
        results.append(train(each, 3, first=5))
    assert_same(*results)


def test_an_optimizer_keeps_no_dropped_tensor_alive():
    opt = train(lp.AdamW([torch.ones(9, requires_grad=True)], moment_dtype="fp16"), 4)
    (p,) = params_of(opt)
    dropped = [weakref.ref(p.grad), weakref.ref(opt.state[p]["moment1"])]
    opt.zero_grad()
    opt.state.clear()
    assert [reference() for reference in dropped] == [None, None]
