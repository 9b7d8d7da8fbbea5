"""A step is whole whatever interrupts it, and takes any of the parameters."""

import faulthandler
import signal
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec_optim as lp
from lowprec_optim.tensors import pieces

from ..family import BY_NAME, CASES, every_optimizer
from ..helpers import ROOT, assert_same, params_of, randn, snapshot, step, stored, train

SOURCE = str(ROOT / "lowprec_optim")


@pytest.fixture
def compiled(target):
    if target.device == "xla" or target == ("triton", "cpu"):
        pytest.skip("XLA defers its work, and Triton's interpreter is itself Python")
    return target


def two_tensors(name, target, steps):
    """About to take a step that changes every scale. One gradient is in another layout."""
    options = {**BY_NAME[name].options, "moment_dtype": "fp16"}
    opt = train(target.build(BY_NAME[name].cls, randn([(6, 5), (4, 4)]), **options), steps)
    for p in params_of(opt):
        p.grad = 1e6 * randn([p.shape[::-1]])[0].T.to(p.device)
    params_of(opt)[1].grad = params_of(opt)[1].grad.contiguous()
    return opt


def interrupted(opt, at, handler):
    """Step, calling a handler before one line of the library, as a signal would."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if event == "line" and lines == at:
            handler()
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with torch.enable_grad():  # Unlike a signal, a trace can skip the exit of a `with`.
            opt.step()
    finally:
        sys.settrace(previous)
    return lines


def is_one_of(found, *candidates):
    for index, candidate in enumerate(candidates):
        try:
            assert_same(found, candidate)
        except AssertionError:
            continue
        return index
    raise AssertionError("The state is neither that before the step nor that after it.")


@pytest.mark.parametrize(("name", "steps"), [("AdamW", 0), ("AdamW", 4), ("Adafactor", 2)])
@pytest.mark.parametrize("stops", [False, True], ids=["returns", "raises"])
def test_a_handler_at_lines_throughout_sees_a_whole_step(compiled, name, steps, stops, monkeypatch):
    monkeypatch.setattr(pieces, "limit", lambda _: 20)
    opt = two_tensors(name, compiled, steps)
    before = snapshot(opt)
    opt.step()
    after, outcomes = snapshot(opt), set()
    lines = interrupted(two_tensors(name, compiled, steps), None, None)
    for line in [*range(1, lines, lines // 25), *range(lines - 8, lines - 60, -3)]:
        opt = two_tensors(name, compiled, steps)

        def handler(opt=opt):
            if stops:
                raise KeyboardInterrupt
            outcomes.add(is_one_of(snapshot(opt), before, after))

        if stops:
            with pytest.raises(KeyboardInterrupt):
                interrupted(opt, line, handler)
            outcomes.add(is_one_of(opt, before, after))
        else:
            interrupted(opt, line, handler)
            assert_same(opt, after)
    assert outcomes == {0, 1}


def test_real_signals_save_files_that_resume(compiled, tmp_path):
    def build():
        return compiled.build(lp.AdamW, randn([(50_000,), (9,)]), moment_dtype="fp16")

    def grads(number):
        return [g * 100.0 ** (number % 3) for g in randn([(50_000,), (9,)], number)]

    def save(*_):
        lp.save(opt, path := tmp_path / str(len(saved)))
        saved.append(path)
        signal.setitimer(signal.ITIMER_REAL, 7e-4)

    opt, states, saved = build(), [], []
    for number in range(30):
        step(opt, grads(number))
        states.append(snapshot(opt))
    opt = build()
    step(opt, grads(0))
    previous = signal.signal(signal.SIGALRM, save)
    try:
        save()
        for number in range(1, 30):
            step(opt, grads(number))
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_same(opt, states[-1])
    assert len(saved) > 5
    for path in saved:
        lp.load(opt, path)
        assert_same(opt, states[opt.state[params_of(opt)[0]]["step"] - 1], ["state"])


def test_a_step_leaves_native_signal_handlers_in_place(tmp_path):
    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    with open(tmp_path / "dump", "wb") as dump:
        faulthandler.register(signal.SIGUSR1, dump, chain=True)
        train(lp.SGD([torch.ones(3, requires_grad=True)]), 1)
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)
    assert b"most recent call first" in (tmp_path / "dump").read_bytes()


class MemoryLimit(TorchDispatchMode):
    def __init__(self, elements):
        super().__init__()
        self.elements = elements

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        allocates = not (function._schema.is_mutable or function.is_view)
        result = function(*args, **(kwargs or {}))
        if allocates and torch.is_tensor(result) and result.numel() > self.elements:
            raise torch.OutOfMemoryError("out of memory")
        return result


@every_optimizer
@pytest.mark.parametrize("steps", [0, 3])
def test_running_out_of_memory_changes_nothing(case, compiled, steps):
    shapes = [(4, 4), (30, 20), (5, 5)]
    opt, expected = (
        train(compiled.build(case.cls, randn(shapes), **case.options, moment_dtype="fp16"), steps)
        for _ in "ab"
    )
    for each in (opt, expected):
        for p in params_of(each):
            p.grad = torch.ones(p.shape[::-1], device=p.device).T  # A kernel needs a copy.
    with pytest.raises(torch.OutOfMemoryError), MemoryLimit(100):
        opt.step()
    assert_same(opt, expected)
    opt.step()
    expected.step()
    assert_same(opt, expected)


@pytest.mark.parametrize(
    "case", [c for c in CASES if not c.cls._algorithm.advance], ids=lambda case: case.name
)
def test_any_subset_steps_as_in_the_whole(case, target):
    opt, expected = (case.build(target, moment_dtype="fp16") for _ in "ab")
    (group,) = opt.param_groups
    for number in range(5):
        grads = randn(case.shapes, number)
        step(expected, grads)
        for p, grad in zip(params_of(opt), grads, strict=True):
            p.grad = grad.to(p.device)
        for subset in (group["params"][1::2], group["params"][::2]):
            opt._stepper.step([(group, subset)])
    assert_same(opt, expected)


ALIKE = {
    "Adafactor": [(6, 5), (7,), (2, 6, 5), (5, 6), (), (0, 3)] * 3,
    "Muon": [(6, 5), (5, 6)] * 3,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ALIKE)
def test_tensors_of_one_shape_step_together_as_they_do_alone(name, dtype):
    """Their small operations are done on stacks, whatever their counts and learning rates."""
    options = {"relative_step": False} if name == "Adafactor" else {}

    def build(some):
        groups = [{"params": [params[i]], "lr": 0.01 * (1 + i)} for i in some]
        return BY_NAME[name].cls(groups, moment_dtype="fp16", **options)

    runs, places = [], range(len(ALIKE[name]))
    for optimizers in ([places], zip(places)):
        params = [start.to(dtype).requires_grad_() for start in randn(ALIKE[name])]
        opts = list(map(build, optimizers))
        for number in range(5):
            for i, (p, grad) in enumerate(zip(params, randn(ALIKE[name], number), strict=True)):
                p.grad = (grad * (1 + i)).to(p) if number >= i % 3 else None
            for opt in opts:
                opt.step()
        runs.append((params, [stored(opt.state[p]) for opt in opts for p in params_of(opt)]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


class Counting(TorchDispatchMode):
    """Counts the operations that would be launches on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or "empty" in function.__name__)
        return function(*args, **(kwargs or {}))


class CopiedDtypes(TorchDispatchMode):
    """For each copy of a list of tensors, the dtypes of its pairs."""

    found = ()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._foreach_copy_.default:
            self.found += ({(a.dtype, b.dtype) for a, b in zip(*args[:2], strict=True)},)
        return function(*args, **(kwargs or {}))


def test_lists_of_mixed_dtypes_are_never_copied_at_once():
    """On CUDA, some releases of torch would write every target as the first one's dtype."""
    model = torch.nn.Linear(8, 8).double()
    opt = train(lp.Adafactor(model.parameters(), moment_dtype="fp16"), 2)
    model.float()
    with CopiedDtypes() as copies:
        train(opt, 1)
    assert list(map(len, copies.found)) == [1, 1]


@pytest.mark.parametrize(("name", "each"), [("AdamW", 0), ("Adafactor", 10), ("Muon", 2)])
def test_the_tensor_operations_that_one_more_matrix_takes(name, each):
    counts = []
    for matrices in (3, 4):
        params = [torch.nn.Parameter(start) for start in randn([(6, 5)] * matrices)]
        opt = train(BY_NAME[name].cls(params, backend="numba", moment_dtype="fp16"), 3)
        with Counting() as counting:
            opt.step()
        counts.append(counting.count)
    assert counts[1] - counts[0] == each
