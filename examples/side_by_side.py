"""Training one model with torch's AdamW and with ours, with a save and a resume halfway."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import nn

import lowprec_optim as lp

from .batches import DEVICES, wait_for
from .language import Windows, evaluate, loss_of


def parser(description: str | None, steps: int, lr: float) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", choices=DEVICES, default="cpu")
    formats = ("fp16", "bf16", "fp32", "int8", "int4")
    result.add_argument("--moment-dtype", nargs="+", choices=formats, default=["fp16", "int8"])
    about = "with int8, the last moment dtype runs again with 8-bit gradients"
    result.add_argument("--grad-dtype", choices=("none", "int8"), default="none", help=about)
    result.add_argument("--weights", choices=("fp32", "bf16"), default="fp32")
    result.add_argument("--steps", type=_steps, default=steps)
    result.add_argument("--lr", type=float, default=lr)
    return result


def _steps(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("at least 2 are needed, to resume halfway")
    return int(text)


def _optimizer(options: dict[str, Any], model: nn.Module, lr: float) -> torch.optim.Optimizer:
    if options:
        return lp.AdamW(model.named_parameters(), lr=lr, **options)
    return torch.optim.AdamW(model.parameters(), lr=lr)


def _resume(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> int:
    """Carry the state over through a file. Returns its size."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimizer")
        if isinstance(old, lp.AdamW):
            lp.save(old, path)
            lp.load(new, path)
        else:
            torch.save(
                torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, old.state_dict()),
                path,
            )
            new.load_state_dict(torch.load(path, weights_only=True))
        return path.stat().st_size


def _run(
    options: dict[str, Any],
    model: nn.Module,
    text: Windows,
    args: argparse.Namespace,
    advance: Callable[[], None],
) -> tuple[dict[str, str], torch.optim.Optimizer]:
    """Returns the run's row of the table, and its optimizer."""
    device, held_out = next(model.parameters()).device, text.held_out(16)
    opt, times = _optimizer(options, model, args.lr), []
    row = {"loss at start": f"{evaluate(model, held_out):.4f}"}
    for step in range(args.steps):
        if step == args.steps // 2:
            row["loss at resume"] = f"{evaluate(model, held_out):.4f}"
            size = _resume(opt, opt := _optimizer(options, model, args.lr))
        loss_of(model, text.training(step)).backward()
        wait_for(device)
        start = time.perf_counter()
        opt.step()
        wait_for(device)
        times.append(time.perf_counter() - start)
        opt.zero_grad()
        advance()
    memory = lp.inspect(opt, scales_only=True).memory
    return row | {
        "loss at end": f"{evaluate(model, held_out):.4f}",
        "state kB": f"{memory['state'] / 1e3:,.0f}",
        "grads kB": f"{memory['gradients'] / 1e3:,.0f}",
        "file kB": f"{size / 1e3:,.0f}",
        "step ms": f"{1000 * statistics.median(times):.2f}",
    }, opt


def _notes(title: str, opt: lp.AdamW) -> str:
    scales = [f"{k} = {v:.4g}" for k, v in opt.state_dict().items() if k.endswith("SCALE_VALUE")]
    backends = ", ".join(opt.active_backends.values())
    return "\n  ".join([f"{title} ran on the backend {backends}. Its first scales:", *scales[:4]])


def compare(build: Callable[[], nn.Module], text: Windows, args: argparse.Namespace) -> None:
    """Train what `build` returns with each optimizer, on the same batches; print the results."""
    console, results, notes = Console(markup=False, highlight=False), {}, ""
    dtype = torch.bfloat16 if args.weights == "bf16" else torch.float32
    runs = {f"torch {args.weights}": {}}
    runs |= {f"ours {name}": {"moment_dtype": name} for name in args.moment_dtype}
    if args.grad_dtype != "none" and args.device != "xla":  # XLA cannot pack gradients.
        last = args.moment_dtype[-1]
        title = f"ours {last}, {args.grad_dtype} grads"
        runs[title] = {"moment_dtype": last, "grad_dtype": args.grad_dtype}
    with Progress(console=console) as progress:
        for title, options in runs.items():
            torch.manual_seed(0)
            model, task = (
                build().to(text.collate.device, dtype),
                progress.add_task(title, total=args.steps),
            )
            results[title], opt = _run(options, model, text, args, partial(progress.advance, task))
            if isinstance(opt, lp.AdamW) and not notes:
                notes = _notes(title, opt)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("AdamW", no_wrap=True)
    for column in results[title]:
        table.add_column(column.replace(" ", "\n", 1), justify="right")
    for title, row in results.items():
        table.add_row(title, *row.values())
    console.print(table)
    console.print("Losses are on held-out text. A step's time is the optimizer's median.")
    console.print(notes)
