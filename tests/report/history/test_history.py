import copy
import json
import math
import signal

import numpy as np
import pytest
import torch

import lowprec_optim as lp
from lowprec_optim.report.history import timeline

from ...family import every_optimizer
from ...helpers import assert_same, params_of, randn, run_python, step, train

SHAPES = [(6, 5), (7,), (3, 3)]


def small(cls=torch.optim.AdamW, **options):
    return cls(
        [(name, torch.zeros(s, requires_grad=True)) for name, s in zip("abc", SHAPES, strict=True)],
        **options,
    )


def run(opt, steps, spikes, first=1):
    """Train, with `{step: (parameter's index, value)}` written into the gradients."""
    for number in range(first, first + steps):
        grads = randn(SHAPES, seed=number)
        if number in spikes:
            grads[spikes[number][0]].view(-1)[0] = spikes[number][1]
        step(opt, grads)


def steps_of(history):
    return list(history.to_pandas().query("param == 'a' and moment == 'moment1'")["step"])


@every_optimizer
def test_it_records_the_state_and_changes_nothing(case, target):
    watched, plain = (case.build(target, moment_dtype="fp16") for _ in range(2))
    history, random_state = lp.History(watched, every=2), torch.get_rng_state()
    assert not watched.state
    assert_same(train(watched, 4), train(plain, 4))
    assert torch.equal(torch.get_rng_state(), random_state)
    frame = history.to_pandas().set_index(["step", "param", "moment"])
    assert set(frame.index.levels[0]) == {2, 4}
    report = lp.inspect(plain).to_pandas().set_index(["param", "moment"])
    assert len(frame) == 2 * len(report)
    for index, param in enumerate(params_of(plain)):
        for moment, value in plain.moments(param).items():
            row = frame.loc[4, f"param_{index}", moment]
            if case.options.get("centered") and moment == "moment2":  # The variance is stored.
                assert row["absmax"] == report.loc[f"param_{index}", moment]["absmax"]
            else:
                assert row["absmax"] == value.cpu().abs().max().item()
            assert row["scale"] == float(plain.state[param][f"{moment}_scale"])
            assert history.scalars()[f"absmax/param_{index}/{moment}"] == row["absmax"]


def test_it_reads_every_tensor_of_a_stock_optimizer():
    opt = small()
    history = lp.History(opt)
    states = train(opt, 1).state.values()
    sizes = [float(s[key].abs().max()) for s in states for key in ("exp_avg", "exp_avg_sq")]
    assert list(history.to_pandas()["absmax"]) == sizes


@pytest.mark.parametrize("size", [30, 300])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_inf_and_nan_are_counted_and_kept_out_of_the_largest(dtype, size, target):
    grads = [torch.ones(40 * size), torch.ones(40, size).T, torch.ones(0), torch.ones(3)]
    grads += [torch.ones(40 * size), torch.ones(40 * size)]
    grads[4][9], grads[5][9] = -8, 16
    opt = target.build(lp.SGD, grads, momentum=0.9, moment_dtype=dtype)
    history = lp.History(opt)
    grads[0][[500, 700]] = torch.tensor([math.nan, -4])
    grads[1][0, :3] = torch.tensor([math.nan, math.inf, 2])
    grads[3][1] = -math.inf
    step(opt, grads)
    frame = history.to_pandas()
    assert list(frame["nonfinite"]) == [1, 2, 0, 1, 0, 0]
    assert list(frame["absmax"]) == [4, 2, 0, 1, 8, 16]


@pytest.mark.parametrize(("every", "seen_at"), [(1, 43), (20, 60)])
def test_a_spike_is_found_once(every, seen_at):
    opt = small(lp.AdamW, moment_dtype="fp16", backend="torch")
    history = lp.History(opt, every)
    run(opt, 42, {})
    assert history.spikes() == []
    run(opt, 60, {43: (1, 1e4)}, first=43)
    found = [(spike["step"], spike["param"], spike["moment"]) for spike in history.spikes()]
    assert found == [(seen_at, "b", "moment2"), (seen_at, "b", "moment1")]
    assert history.spikes(factor=1e30) == []


def test_the_first_nan_comes_first_and_stands_out():
    opt = small()
    history = lp.History(opt)
    run(opt, 40, {10: (0, 1e6), 20: (2, math.nan), 21: (1, math.nan)})
    found = [(spike["step"], spike["param"]) for spike in history.spikes()]
    assert found == [(20, "c")] * 2 + [(21, "b")] * 2 + [(10, "a")] * 2
    heat, spoiled = (image.get_array() for image in history.plot().axes[0].images)
    assert np.argwhere(heat > 100)[0].tolist() == [0, 9]
    assert heat[1:].max() < 4
    assert (~spoiled.mask).sum(axis=1).tolist() == [0, 20, 21]
    assert [label.get_text() for label in history.plot(top=1).axes[0].get_yticklabels()] == ["c"]


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    opt = small()
    history = lp.History(opt, path=tmp_path / "h.jsonl")
    steps = 2 * timeline.CAPACITY + 50
    run(opt, steps, {1234: (0, 1e5)})
    assert len(steps_of(history)) <= timeline.CAPACITY
    frame = history.to_pandas().query("moment == 'moment1'")
    assert frame.loc[frame["absmax"].idxmax(), "step"] == history.spikes()[0]["step"] == 1234
    assert history.plot().axes[0].images[0].get_array()[0].max() > 1e4
    assert len((tmp_path / "h.jsonl").read_text().splitlines()) == steps


def test_steps_follow_a_load_and_moments_may_come_and_go(tmp_path):
    opt = train(small(lp.AdamW, backend="torch"), 3)
    saved = copy.deepcopy(opt.state_dict())
    opt.reset_state(params_of(opt)[2])
    with lp.History(opt, path=tmp_path / "h.jsonl") as history:
        step(opt, [*randn(SHAPES[:2]), None])
        assert len(opt.state) == 2
        train(opt, 1)
        opt.load_state_dict(saved)
        train(opt, 1)
        train(copy.deepcopy(opt), 1)
    train(opt, 1)
    assert steps_of(history) == [4, 5, 4]
    assert len(history.to_pandas()) == 4 + 6 + 6
    assert lp.History.load(tmp_path / "h.jsonl").to_pandas().equals(history.to_pandas())
    assert [label.get_text() for label in history.plot().axes[0].get_xticklabels()] == list("454")


def test_a_file_cut_anywhere_loads_and_can_be_continued(tmp_path):
    path, opt = tmp_path / "h.jsonl", small()
    with lp.History(opt, path=path):
        run(opt, 2, {2: (0, math.nan)})
    whole = path.read_bytes()
    for line in whole.splitlines():
        json.loads(line, parse_constant=pytest.fail)
    for size in [*range(12), *range(12, len(whole) - 1, 41), whole.index(b"\n") + 1]:
        path.write_bytes(whole[:size])
        kept = list(range(1, 1 + whole[: size + 1].count(b"\n")))
        assert steps_of(lp.History.load(path)) == kept
        again = small()
        lp.History(again, path=path)
        train(again, 2)
        assert steps_of(lp.History.load(path)) == [*kept, 1, 2]


def test_a_killed_run_leaves_its_history(tmp_path):
    code = """
        import os, signal, sys, torch
        import lowprec_optim as lp
        weight = torch.ones(3, requires_grad=True)
        opt, weight.grad = lp.AdamW([("a", weight)], backend="torch"), torch.ones(3)
        lp.History(opt, path=sys.argv[1])
        for _ in range(3):
            opt.step()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(code, tmp_path / "h.jsonl").returncode == -signal.SIGKILL
    assert steps_of(lp.History.load(tmp_path / "h.jsonl")) == [1, 2, 3]


def test_a_failing_write_warns_once_and_training_goes_on(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    opt = small()
    history = lp.History(opt, path=folder / "h.jsonl")
    folder.rename(tmp_path / "away")
    with pytest.warns(UserWarning, match="cannot write") as caught:
        train(opt, 2)
    assert len(caught) == 1
    folder.mkdir()
    train(opt, 1)
    assert (steps_of(history), steps_of(lp.History.load(folder / "h.jsonl"))) == ([1, 2, 3], [3])


def test_bad_input(tmp_path):
    path, opt = tmp_path / "h.jsonl", small()
    for every in (0, 1.5, True):
        with pytest.raises(ValueError, match="every"):
            lp.History(opt, every)
    for other in (torch.nn.Linear(1, 1), small(torch.optim.Rprop)):
        with pytest.raises(TypeError, match=type(other).__name__):
            lp.History(other)
    with pytest.raises(FileNotFoundError):
        lp.History(opt, path=tmp_path / "absent" / "h.jsonl")
    for text in ("my notes\n", '{"step": 1, "loss": 2.5}\n'):
        path.write_text(text)
        with pytest.raises(ValueError, match="not a history"):
            lp.History(opt, path=path)
        with pytest.raises(ValueError, match="Line 1"):
            lp.History.load(path)
        assert path.read_text() == text
    path.unlink()
    history = lp.History(opt, path=path)
    assert (history.scalars(), history.spikes(), len(history.to_pandas())) == ({}, [], 0)
    with pytest.raises(ValueError, match="nothing to plot"):
        history.plot()
    train(opt, 3)
    first, second, third = path.read_text().splitlines()
    path.write_text(f"{first}\n{second[:30]}\n{third}\n")
    with pytest.raises(ValueError, match="Line 2"):
        lp.History.load(path)


def test_a_compiled_step_is_recorded_and_compiled_once():
    opt = train(small(lp.AdamW, backend="torch"), 1)
    history = lp.History(opt, every=3)
    compiled = torch.compile(opt.step, backend="eager")
    compiled()
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(7):
            compiled()
    assert steps_of(history) == [3, 6, 9]


def noisy_run(opt, history, steps=60, bad=45, prepare=None):
    """At the bad step, b's gradient is 100 times its usual size and the loss is 3 times."""
    for number in range(1, steps + 1):
        grads = randn(SHAPES, number)
        grads[1] *= 100 if number == bad else 1
        for param, grad in zip(params_of(opt), grads, strict=True):
            param.grad = grad
        if prepare:
            prepare(history, 9.0 if number == bad else 3 + 0.1 * grads[0][0, 0])
        opt.step()


@pytest.mark.parametrize("every", [1, 20])
def test_a_spike_that_was_clipped_is_found_at_its_step_and_in_its_tensor(every, tmp_path):
    opt = small(lp.AdamW, backend="torch", max_grad_norm=1.0)
    history = lp.History(opt, every, tmp_path / "h.jsonl")
    noisy_run(opt, history)
    grads = randn(SHAPES, 45)
    norms = [grads[0].norm(), 100 * grads[1].norm(), grads[2].norm()]
    (spike,) = history.spikes()
    assert (spike["step"], spike["param"], spike["moment"]) == (45, "b", "grad_norm")
    assert spike["grad_norm"] == pytest.approx(math.hypot(*norms))
    assert spike["causes"] == {"b": pytest.approx(float(norms[1] / spike["grad_norm"]) ** 2)}
    assert history.to_pandas().groupby("param")["grad_norm"].max()["b"] == pytest.approx(norms[1])
    assert "step 45, most of all in b" in history.plot().get_suptitle()
    loaded = lp.History.load(tmp_path / "h.jsonl")
    assert loaded.spikes() == history.spikes()
    assert loaded.to_pandas().equals(history.to_pandas())


def test_when_someone_else_clips_only_the_loss_shows_it():
    def clip(history, loss):
        torch.nn.utils.clip_grad_norm_(params_of(opt), 1.0)
        history.add_loss(loss)

    opt = small()
    history, blind = lp.History(opt, every=10), lp.History(opt)
    noisy_run(opt, history, prepare=clip)
    (spike,) = history.spikes()
    assert (spike["step"], spike["param"], spike["loss"], spike["grad_norm"]) == (45, None, 9, None)
    assert "loss 9 at step 45" in history.plot().get_suptitle()
    assert blind.spikes() == []
    with pytest.raises(ValueError, match="one number"):
        history.add_loss(torch.ones(2))


def test_norms_are_recorded_in_backward_and_a_nan_is_valid_json(tmp_path):
    opt = small(lp.AdamW, backend="torch")
    opt.step_in_backward(max_tensor_norm=1.0)
    history = lp.History(opt, path=tmp_path / "h.jsonl")
    for sizes in ([1, 2, 3], [1, 2, math.nan], [1, math.nan, math.nan]):
        sum(p.view(-1)[0] * size for p, size in zip(params_of(opt), sizes, strict=True)).backward()
        opt.step()
    assert list(history.to_pandas()["grad_norm"][:12:2]) == [1, 2, 3, 1, 2, math.inf]
    assert [(s["step"], s["param"]) for s in history.spikes() if "causes" in s] == [(2, "c")]
    for line in (tmp_path / "h.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert lp.History.load(tmp_path / "h.jsonl").spikes() == history.spikes()


def test_a_tensor_that_catches_up_with_the_others_is_no_spike():
    opt = small()
    history = lp.History(opt)
    for number in range(1, 41):
        grads = randn(SHAPES, number)
        grads[0] *= min(1.0, 1e-3 * 2 ** max(0, number - 15))
        step(opt, grads)
    assert history.spikes() == []


def test_a_file_of_the_first_release_opens(tmp_path):
    lines = [{"step": 1, "moments": [["w", "moment1"]]}, *({"step": n} for n in range(2, 9))]
    for line in lines:
        line |= {"scale": [1.0], "absmax": [50.0 if line["step"] == 7 else 1.0], "nonfinite": [0]}
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (tmp_path / "h.jsonl").write_text(text)
    history = lp.History.load(tmp_path / "h.jsonl")
    assert [(s["step"], s["param"], s["factor"]) for s in history.spikes()] == [(7, "w", 50)]
    assert len(history.to_pandas().columns) == 6


@pytest.mark.parametrize("follower", [lp.History, lp.Audit])
@pytest.mark.parametrize("key", [None, "codes"])
def test_a_class_that_keeps_its_moments_in_another_way_is_refused(follower, key):
    class Lookalike(torch.optim.AdamW):
        def step(self):
            for param in params_of(self) if key else ():
                self.state[param][key] = torch.zeros_like(param, dtype=torch.uint8)

    opt = small(Lookalike)
    follower(opt)
    with pytest.raises(TypeError, match=r"cannot read the state of .*Lookalike"):
        train(opt, 1)


@pytest.mark.parametrize("cls", [lp.AdamW, lp.Lion])
def test_the_largest_8_bit_moment_is_exact(cls):
    shapes = [(300, 200), (5000,)]
    opt = cls(
        [torch.zeros(s, requires_grad=True) for s in shapes], moment_dtype="int8", backend="torch"
    )
    history = lp.History(opt, every=3)
    train(opt, 5)
    grads = randn(shapes)
    grads[1][-1] = math.nan
    step(opt, grads)
    frame = history.to_pandas().query("step == 6").sort_values(["param", "moment"])
    values = [value for p in params_of(opt) for _, value in sorted(opt.moments(p).items())]
    assert list(frame["nonfinite"]) == [int(value.isnan().sum()) for value in values]
    assert list(frame["absmax"]) == pytest.approx(
        [v.nan_to_num().abs().max().item() for v in values]
    )


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"loss": [1.0, 0.5]}, indent=2),
        "\nmy notes\n",
        '{"step": 1, "loss": 0.5}\n',
        '{"step":1,"loss":0.5}',
        "step,loss\n1,0.5\n",
    ],
)
def test_a_file_that_is_no_history_is_left_whole_and_does_not_load(text, tmp_path):
    (path := tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match="not a history"):
        lp.History(small(), path=path)
    with pytest.raises(ValueError, match=r"(?i)line \d"):
        lp.History.load(path)
    assert path.read_text() == text


def recorded(path):
    history = lp.History(opt := small(), path=path)
    train(opt, 5)
    return history.scalars(), path.read_bytes()


@pytest.mark.parametrize(("start", "end"), [(b"", b"\r"), (b"\xef\xbb\xbf", b"\r\n")])
def test_a_history_that_an_editor_has_saved_loads(start, end, tmp_path):
    expected, raw = recorded(path := tmp_path / "h.jsonl")
    path.write_bytes(start + raw.replace(b"\n", end))
    assert lp.History.load(path).scalars() == expected


@pytest.mark.parametrize(
    "change", [lambda raw: raw.replace(b"\n", b",\n"), lambda raw: raw.decode().encode("utf-16")]
)
def test_a_history_that_cannot_be_read_is_refused_by_line(change, tmp_path):
    _, raw = recorded(path := tmp_path / "h.jsonl")
    path.write_bytes(change(raw))
    with pytest.raises(ValueError, match=r"(?i)line 1"):
        lp.History.load(path)
