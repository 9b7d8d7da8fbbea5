"""Train on the same batches with fp32 state and with each alternative; compare held-out loss."""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import lowprec_optim as lp
from examples.language import evaluate, loss_of

from . import tasks
from .peers import ADAMW, FUSED, OURS, RESULTS, Factory, PlainScheme, lazy, print_table, record

Run = tuple[Factory, torch.dtype]
Curves = dict[str, list[list[float]]]
POINTS = 10
FP32, BF16 = torch.float32, torch.bfloat16

ADAMW_RUNS: dict[str, Run] = {
    "fp32": (ADAMW[FUSED], FP32),
    "ours fp16": (ADAMW[OURS], FP32),
    "ours bf16": (ADAMW["ours bf16"], FP32),
    "ours, bf16 weights": (ADAMW[OURS], BF16),
    "torch, bf16 weights": (ADAMW["torch default"], BF16),
    "Paddle's plain scheme": (partial(PlainScheme, fused=True), FP32),
    "bitsandbytes 8-bit": (ADAMW["bitsandbytes 8-bit"], FP32),
}
_ADAFACTOR = {"relative_step": False, "scale_parameter": False, "beta1": 0.9}
ADAFACTOR_RUNS: dict[str, Run] = {
    "fp32": (lazy("transformers.optimization", "Adafactor", **_ADAFACTOR), FP32),
    "ours fp16": (partial(lp.Adafactor, moment_dtype="fp16", **_ADAFACTOR), FP32),
    "ours bf16": (partial(lp.Adafactor, moment_dtype="bf16", **_ADAFACTOR), FP32),
}
LOW_LR_RUNS = {
    name: run for name, run in ADAMW_RUNS.items() if name == "fp32" or run[1] == BF16
} | {"ours, bf16 weights + 8 bits": (partial(ADAMW[OURS], extra_weight_bits=8), BF16)}


class Study(NamedTuple):
    task: Callable[[int], tasks.Task]
    runs: dict[str, Run]
    steps: int
    lr: float
    seeds: int


STUDIES = {
    "language-model": Study(tasks.language_model, ADAMW_RUNS, 3000, 2e-3, 3),
    "low-learning-rate": Study(tasks.language_model, LOW_LR_RUNS, 2000, 5e-5, 1),
    "digits": Study(tasks.digits, ADAMW_RUNS, 600, 1e-3, 3),
    # bitsandbytes takes seconds a step at this size on a CPU.
    "distilgpt2": Study(
        tasks.distilgpt2,
        {k: v for k, v in ADAMW_RUNS.items() if "bitsandbytes" not in k},
        200,
        5e-5,
        1,
    ),
    "t5-small": Study(tasks.t5_small, ADAFACTOR_RUNS, 100, 3e-4, 1),
}


def train(study: Study, run: Run, seed: int) -> list[float]:
    """The held-out loss along one run. The learning rate warms up, then falls linearly."""
    torch.manual_seed(seed)
    (make, dtype), task = run, study.task(seed)
    model = task.model.to(dtype)
    opt = make(model.parameters(), lr=study.lr, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        opt, lambda step: min(20 * (step + 1) / study.steps, 1 - step / study.steps)
    )
    curve = []
    for step in range(study.steps):
        torch.manual_seed(seed * study.steps + step)  # The same dropout, whoever else draws.
        loss_of(model, task.batch(step)).backward()
        opt.step()
        opt.zero_grad()
        schedule.step()
        if (step + 1) % (study.steps // POINTS) == 0:
            curve.append(evaluate(model, task.held_out))
    return curve


def report(name: str, curves: Curves) -> None:
    finals = {run: [curve[-1] for curve in seeds] for run, seeds in curves.items()}
    base = statistics.mean(finals["fp32"])
    several = len(finals["fp32"]) > 1
    low, high = (
        (min(finals["fp32"]), max(finals["fp32"])) if several else (0.995 * base, 1.005 * base)
    )
    rows = [
        (
            run,
            f"{(mean := statistics.mean(losses)):.4f}",
            f"{min(losses):.4f} to {max(losses):.4f}" if several else "",
            f"{mean / base - 1:+.2%}",
            "yes" if low <= mean <= high else "lower" if mean < low else "no",
        )
        for run, losses in finals.items()
    ]
    print_table((name, "held-out loss", "over seeds", "against fp32", "within target"), rows)


def plot(results: dict[str, Curves]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(results), 6.4), layout="constrained")
    colours = {run: f"C{i}" for i, run in enumerate(ADAMW_RUNS | LOW_LR_RUNS)}
    lines = {}
    for (top, bottom), (name, curves) in zip(
        figure.subplots(2, len(results), squeeze=False).T, results.items(), strict=True
    ):
        steps = [STUDIES[name].steps * (point + 1) // POINTS for point in range(POINTS)]
        base = torch.tensor(curves["fp32"]).mean(0)
        for run, seeds in curves.items():
            mean = torch.tensor(seeds).mean(0)
            (lines[run],) = top.plot(steps, mean, color=colours[run])
            bottom.plot(steps, 100 * (mean / base - 1), color=colours[run])
        top.set(title=name, ylabel="held-out loss")
        bottom.set(xlabel="step", ylabel="% above fp32")
        bottom.set_yscale("symlog", linthresh=0.1)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(RESULTS / "quality.png", dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=list(STUDIES))
    for name in parser.parse_args().studies:
        study = STUDIES[name]
        curves = {}
        for label, run in study.runs.items():
            curves[label] = [train(study, run, seed) for seed in range(study.seeds)]
            print(
                f"{name}: {label}: {[round(curve[-1], 4) for curve in curves[label]]}", flush=True
            )
        record(f"quality-{name}", curves, torch.device("cpu"))
    # The report covers every study that has results, from this run or an earlier one.
    files = {name: RESULTS / f"quality-{name}.json" for name in STUDIES}
    results = {
        name: json.loads(file.read_text())["results"]
        for name, file in files.items()
        if file.exists()
    }
    for name, curves in results.items():
        report(name, curves)
    plot(results)


if __name__ == "__main__":
    main()
