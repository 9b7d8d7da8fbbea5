"""Training one model with torch's AdamW and with ours, with a save and a resume halfway."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text
from torch import nn

import lowprec_optim as lp

from .batches import DEVICES, wait_for
from .language import Windows, evaluate, loss_of


def parser(description: str | None, steps: int, lr: float) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", choices=DEVICES, default="cpu")
    formats = ("fp16", "bf16", "fp32", "int8", "int4")
    result.add_argument("--moment-dtype", nargs="+", choices=formats, default=["fp16", "int8"])
    result.add_argument("--weights", choices=("fp32", "bf16"), default="fp32")
    result.add_argument("--steps", type=_steps, default=steps)
    result.add_argument("--lr", type=float, default=lr)
    return result


def _steps(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("at least 2 are needed, to resume halfway")
    return int(text)


def _optimizer(moment_dtype: str | None, model: nn.Module, lr: float) -> torch.optim.Optimizer:
    if moment_dtype:
        return lp.AdamW(model.named_parameters(), lr=lr, moment_dtype=moment_dtype)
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
    moment_dtype: str | None,
    model: nn.Module,
    text: Windows,
    args: argparse.Namespace,
    advance: Callable[[], None],
) -> dict[str, str]:
    device, held_out = next(model.parameters()).device, text.held_out(16)
    opt, times = _optimizer(moment_dtype, model, args.lr), []
    rows = {"held-out loss, start": f"{evaluate(model, held_out):.4f}"}
    for step in range(args.steps):
        if step == args.steps // 2:
            rows["held-out loss, at the resume"] = f"{evaluate(model, held_out):.4f}"
            size = _resume(opt, opt := _optimizer(moment_dtype, model, args.lr))
        loss_of(model, text.training(step)).backward()
        wait_for(device)
        start = time.perf_counter()
        opt.step()
        wait_for(device)
        times.append(time.perf_counter() - start)
        opt.zero_grad()
        advance()
    state = lp.inspect(opt, scales_only=True).bytes
    scales = [
        (key, value) for key, value in opt.state_dict().items() if key.endswith("SCALE_VALUE")
    ]
    return rows | {
        "held-out loss, end": f"{evaluate(model, held_out):.4f}",
        "state bytes": f"{state:,}",
        "checkpoint bytes": f"{size:,}",
        "optimizer step, median": f"{1000 * statistics.median(times):.2f} ms",
        "backend": ", ".join(opt.active_backends.values()) if isinstance(opt, lp.AdamW) else "",
        **{key: f"{value:.4g}" for key, value in scales[:4]},
    }


def compare(build: Callable[[], nn.Module], text: Windows, args: argparse.Namespace) -> None:
    """Train what `build` returns with each optimizer, on the same batches; print the results."""
    console, results = Console(), {}
    dtype = torch.bfloat16 if args.weights == "bf16" else torch.float32
    with Progress(console=console) as progress:
        for moment_dtype in (None, *args.moment_dtype):
            title = f"ours, {moment_dtype}" if moment_dtype else f"torch, {args.weights}"
            torch.manual_seed(0)
            model, task = (
                build().to(text.collate.device, dtype),
                progress.add_task(title, total=args.steps),
            )
            results[title] = _run(moment_dtype, model, text, args, partial(progress.advance, task))
    table = Table("", *results)
    table.columns[0].overflow = "fold"
    for row in results[title]:
        table.add_row(Text(row), *(column.get(row, "") for column in results.values()))
    console.print(table)
