"""Train on the same batches with fp32 state and with each alternative; compare held-out loss.

Each run is saved to results/ as it ends. The tables cover every run that is there.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

import lowprec_optim as lp
from examples.language import evaluate, loss_of

from . import tasks
from .peers import (
    ADAMW,
    BNB,
    FUSED,
    INT4,
    INT8,
    OURS,
    RESULTS,
    TORCHAO4,
    Factory,
    lazy,
    print_table,
    record,
)

Losses = dict[str, float]
FP32, BF16 = torch.float32, torch.bfloat16
BASE = "fp32"


def _muon(params: Iterable[torch.Tensor], **options: Any) -> torch.optim.Optimizer:
    """Muon for the small model's hidden matrices. Two tables come before them, and a head after."""
    params = list(params)
    hidden = [p for p in params if p.ndim == 2][2:-1]
    rest = [p for p in params if not any(p is each for each in hidden)]
    groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]
    return lp.MuonAdamW(groups, adjust_lr_fn="match_rms_adamw", **options)


_ADAFACTOR = {"relative_step": False, "scale_parameter": False, "beta1": 0.9}
ADAMW_RUNS: dict[str, tuple[Factory, torch.dtype]] = {
    BASE: (ADAMW[FUSED], FP32),
    **{name: (ADAMW[name], FP32) for name in (OURS, INT8, INT4, BNB, TORCHAO4)},
    **{f"{name}, bf16 weights": (ADAMW[name], BF16) for name in (INT8, BNB, "torch default")},
    f"{INT4}, int8 gradients, bf16 weights": (partial(ADAMW[INT4], grad_dtype="int8"), BF16),
}
ADAFACTOR_RUNS = {
    BASE: (lazy("transformers.optimization", "Adafactor", **_ADAFACTOR), FP32),
    OURS: (partial(lp.Adafactor, moment_dtype="fp16", **_ADAFACTOR), FP32),
    INT8: (partial(lp.Adafactor, moment_dtype="int8", **_ADAFACTOR), FP32),
}
MUON_RUNS: dict[str, tuple[Factory, torch.dtype]] = {
    run: (partial(_muon, moment_dtype=run.removeprefix("ours ")), FP32)
    for run in (BASE, OURS, INT8, INT4)
}


class Study(NamedTuple):
    task: Callable[[int], tasks.Task]
    runs: dict[str, tuple[Factory, torch.dtype]]
    steps: int
    lr: float
    seeds: int
    micro_batches: int = 1
    """If there are several, the norm of their mean gradient is clipped to 1."""


STUDIES = {
    "distilgpt2": Study(tasks.distilgpt2, ADAMW_RUNS, 60, 5e-5, 1),
    "high-learning-rate": Study(tasks.small_language_model, ADAMW_RUNS, 800, 1e-2, 3),
    "low-learning-rate": Study(tasks.small_language_model, ADAMW_RUNS, 2000, 5e-5, 1),
    "long-run": Study(tasks.small_language_model, ADAMW_RUNS, 6000, 2e-3, 1),
    "accumulation": Study(tasks.small_language_model, ADAMW_RUNS, 400, 3e-3, 3, micro_batches=8),
    "rare-tokens": Study(tasks.word_model, ADAMW_RUNS, 800, 3e-3, 3),
    "digits": Study(tasks.digits, ADAMW_RUNS, 600, 1e-3, 3),
    "muon": Study(tasks.small_language_model, MUON_RUNS, 800, 3e-3, 3),
    "t5-small": Study(tasks.t5_small, ADAFACTOR_RUNS, 100, 3e-4, 1),
}


def train(study: Study, run: str, seed: int) -> Losses:
    """The held-out losses after one run. The learning rate warms up, then falls linearly."""
    torch.manual_seed(seed)
    (make, dtype), task = study.runs[run], study.task(seed)
    model = task.model.to(dtype)
    opt = make(model.parameters(), lr=study.lr, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        opt, lambda step: min(20 * (step + 1) / study.steps, 1 - step / study.steps)
    )
    for step in range(study.steps):
        torch.manual_seed(seed * study.steps + step)  # The same dropout, whoever else draws.
        for index in range(step * study.micro_batches, (step + 1) * study.micro_batches):
            (loss_of(model, task.batch(index)) / study.micro_batches).backward()
        if study.micro_batches > 1:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        schedule.step()
    parts = {"all tokens": task.held_out, "rare tokens": task.rare}
    return {part: evaluate(model, batches) for part, batches in parts.items() if batches}


def saved(name: str) -> dict[str, list[Losses]]:
    file = RESULTS / f"quality-{name}.json"
    return json.loads(file.read_text())["results"] if file.exists() else {}


def _cell(losses: list[float], base: list[float]) -> str:
    """The mean, and how far each seed ends from fp32's run with that seed."""
    gaps = ", ".join(f"{loss / fp32 - 1:+.2%}" for loss, fp32 in zip(losses, base, strict=False))
    return f"{statistics.mean(losses):.4f}" + f" ({gaps})" * (losses is not base and bool(base))


def report(name: str) -> None:
    results = saved(name)
    runs = [run for run in STUDIES[name].runs if run in results]
    if not runs:
        return
    columns = {
        part: {run: [losses[part] for losses in results[run]] for run in runs}
        for part in results[runs[0]][0]
    }
    rows = [(run, *(_cell(c[run], c.get(BASE, [])) for c in columns.values())) for run in runs]
    print_table((name, *columns), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--runs", nargs="+", default=[""], help="only those whose names begin so")
    args = parser.parse_args()
    for name in args.studies:
        study = STUDIES[name]
        for run in (run for run in study.runs if run.startswith(tuple(args.runs))):
            losses = [train(study, run, seed) for seed in range(study.seeds)]
            print(f"{name}: {run}: {losses}", flush=True)
            record(f"quality-{name}", saved(name) | {run: losses}, torch.device("cpu"))
    for name in STUDIES:
        report(name)


if __name__ == "__main__":
    main()
