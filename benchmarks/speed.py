"""Step time, memory and checkpoints, beside the alternatives. Run it on a quiet machine."""

import argparse
import gc
import itertools
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lowprec_optim as lp
from examples.batches import DEVICES, open_device

from . import footprint
from .peers import (
    ADAMW,
    BF16_ONLY,
    BNB,
    FAMILY,
    FORMATS,
    FUSED,
    INT4,
    INT8,
    OURS,
    RESULTS,
    STOCK,
    TORCHAO,
    print_table,
    record,
)
from .streaming import streaming
from .workloads import WIDE, WORKLOADS, Timing, alternate, parameters

STREAM, CLIPPED = "streaming only", "`clip_grad_norm_`, torch fused"
MATRICES = [(128, 7808)] * 32
"""32M parameters. Muon's slow bf16 products, and the peaks, are measured on four of them."""
WEIGHTS = {"fp32 weights": torch.float32, "bf16 weights": torch.bfloat16}


def megabytes(count: float) -> str:
    return f"{count / 1e6:.1f}"


def _ratio(timings: dict[str, Timing], name: str, base: str) -> str:
    """A contender's time, and its speed as a multiple of another's."""
    if name not in timings or name == base:
        return str(timings.get(name, ""))
    speed = timings[base].median / timings[name].median
    return f"{timings[name]}, {speed:.{2 if speed > 0.1 else 3}f}x"


def _plain(results: dict[str, dict[str, Timing]]) -> dict[str, Any]:
    return {key: {name: t._asdict() for name, t in row.items()} for key, row in results.items()}


def steps(device: torch.device) -> dict[str, Any]:
    results, names = {}, (FUSED, OURS, INT8, INT4, STREAM)
    for weights, dtype in WEIGHTS.items():
        for work, shapes in WORKLOADS.items():
            params = parameters(shapes, dtype, device, wide=work == WIDE)
            contenders = {name: ADAMW[name](params, lr=1e-3).step for name in names[:-1]}
            contenders[STREAM] = streaming(params)
            rounds = 301 if len(shapes) < 10 and params[0].numel() < 10**6 else 31
            results[f"{work}, {weights}"] = alternate(contenders, device, rounds, budget=1.5)
            del params, contenders
            gc.collect()
    rows = [(title, *(_ratio(row, n, FUSED) for n in names)) for title, row in results.items()]
    print_table(("AdamW step", *names), rows)
    chart(results)
    return _plain(results)


def peers(device: torch.device) -> dict[str, Any]:
    """Every AdamW that is installed."""
    results = {}
    for weights, dtype in WEIGHTS.items():
        params, contenders = parameters(WORKLOADS["32M"], dtype, device), {}
        for name, make in ADAMW.items():
            if (name in BF16_ONLY and dtype != torch.bfloat16) or (
                "CPU" in name and device.type != "cpu"
            ):
                continue
            try:
                contenders[name] = make(params, lr=1e-3).step
            except (ImportError, RuntimeError) as error:  # DeepSpeed builds its kernel now.
                print(f"{name} did not run: {error!r:.200}", file=sys.stderr)
        results[weights] = alternate(contenders, device, rounds=15, budget=1)
    rows = [(name, *(_ratio(row, name, FUSED) for row in results.values())) for name in ADAMW]
    print_table(("32M parameters", *results), [row for row in rows if any(row[1:])])
    return _plain(results)


def clipping(device: torch.device) -> dict[str, Any]:
    results = {}
    for work, weights in itertools.product(("GPT-2 small", "600 LoRA"), WEIGHTS):
        params = parameters(WORKLOADS[work], WEIGHTS[weights], device)
        stock = ADAMW[FUSED](params)

        def clip_and_step(params: Any = params, stock: Any = stock) -> None:
            # Each call scales the gradients, and takes as long whether or not they need it.
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            stock.step()

        ours = {name: ADAMW[name](params, max_grad_norm=0.5).step for name in (OURS, INT8)}
        results[f"{work}, {weights}"] = alternate({CLIPPED: clip_and_step, **ours}, device, 15, 2)
    names = (CLIPPED, OURS, INT8)
    rows = [(title, *(_ratio(row, n, CLIPPED) for n in names)) for title, row in results.items()]
    print_table(("clipping and a step", *names), rows)
    return _plain(results)


def changing(device: torch.device) -> dict[str, Any]:
    """Steps in which other parameters lack a gradient, as with routed experts or layer drop."""

    def contender(shapes: Any, stride: int) -> Any:
        params = parameters(shapes, torch.float32, device)
        opt, grads = ADAMW[INT8](params), [param.grad for param in params]
        idle = itertools.count(0, stride)

        def step() -> None:
            index = next(idle) % len(params)
            params[index].grad = None
            opt.step()
            params[index].grad = grads[index]

        opt.step()
        return step

    results, names = {}, ("the same one", "another one each step")
    for work, shapes in {"200 of 8k": [(64, 128)] * 200, "600 LoRA": WORKLOADS["600 LoRA"]}.items():
        contenders = {name: contender(shapes, stride) for stride, name in enumerate(names)}
        results[work] = alternate(contenders, device, rounds=61, budget=1.5)
    rows = [(work, *(_ratio(row, n, names[0]) for n in names)) for work, row in results.items()]
    print_table(("the tensor without a gradient", *names), rows)
    return _plain(results)


def chart(results: dict[str, dict[str, Timing]]) -> None:
    from matplotlib.figure import Figure

    colours = {FUSED: "#6b6b6b", OURS: "C0", INT8: "C1", INT4: "C4", STREAM: "#b5d5ee"}
    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(colours.items()):
        rows = [
            (y, row[FUSED].median / row[name].median)
            for y, row in enumerate(results.values())
            if name != STREAM or row[FUSED].median < 3 * row[STREAM].median
        ]
        bars = axes.barh(
            [y + 0.18 * (place - 2) for y, _ in rows],
            [x for _, x in rows],
            0.18,
            color=colour,
            label=name,
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks(range(len(results)), results)
    axes.invert_yaxis()
    axes.set_xlabel("speed of an AdamW step, relative to torch's fused one")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    RESULTS.mkdir(exist_ok=True)
    figure.savefig(RESULTS / "speed.png", dpi=90)


def _footprint(name: str, device: torch.device, **more: Any) -> dict[str, float]:
    given = {"shapes": WORKLOADS["32M"], "dtype": "float32", "device": device.type, **more}
    return footprint.measure(name, **given)


def first_step(device: torch.device) -> dict[str, Any]:
    """On a GPU, Triton starts with an empty cache."""
    results = {}
    for name in (OURS, INT8):
        with tempfile.TemporaryDirectory() as cache:
            run = _footprint(name, device, shapes=[(128, 128)], TRITON_CACHE_DIR=cache)
        results[name] = run["first_step"]
    rows = [(name, f"{seconds:.1f}") for name, seconds in results.items()]
    print_table(("the first step in a process", "s"), rows)
    return results


def memory(device: torch.device) -> dict[str, Any]:
    """Bytes, which do not need a quiet machine."""
    results = {}
    for name in (INT8, OURS):
        results[name] = _footprint(name, device)
        results[f'{name}, `backend="torch"`'] = _footprint(name, device, LOWPREC_BACKEND="torch")
    for name in (FUSED, "torch default", BNB, TORCHAO):
        try:
            results[name] = _footprint(name, device)
        except RuntimeError as error:
            print(f"{name} did not run: {str(error)[-200:]!r}", file=sys.stderr)
    rows = [
        (name, *map(megabytes, (r["state"], max(0, r["peak"] - r["state"]), r["kept"])))
        for name, r in results.items()
    ]
    print_table(("32M fp32 parameters, MB", "state", "peak beyond it", "code and caches"), rows)
    peaks = {
        name: [
            _footprint(f"{name}: {side}", device, shapes=MATRICES[:4])["peak"]
            for side in (OURS, STOCK)
        ]
        for name in FAMILY
        if name in ("Adafactor", "Muon")
    }
    rows = [(name, *map(megabytes, row)) for name, row in peaks.items()]
    print_table(("four matrices of 1M, peak MB", OURS, STOCK), rows)
    return results | peaks


def checkpoints(device: torch.device) -> dict[str, Any]:
    params, results = parameters(WORKLOADS["GPT-2 small"], torch.float32, device), {}

    def torch_save(opt: torch.optim.Optimizer, path: Path) -> None:
        with path.open("wb") as stream:
            torch.save(opt.state_dict(), stream)
            stream.flush()
            os.fsync(stream.fileno())  # As `lp.save` does.

    def torch_load(opt: torch.optim.Optimizer, path: Path) -> None:
        opt.load_state_dict(torch.load(path))

    for name in (INT8, OURS, FUSED):
        (opt := ADAMW[name](params)).step()
        save, load = (torch_save, torch_load) if name == FUSED else (lp.save, lp.load)
        with tempfile.TemporaryDirectory(dir=".") as folder:
            path = Path(folder, "optimizer")
            contenders = {"save": partial(save, opt, path), "load": partial(load, opt, path)}
            timings = alternate(contenders, device, rounds=3, budget=0)
            results[name] = (megabytes(path.stat().st_size), *timings.values())
    rows = [(name, *row) for name, row in results.items()]
    print_table(("GPT-2 small", "file, MB", "save", "load"), rows)
    return results


def family(device: torch.device) -> dict[str, Any]:
    formats = FORMATS if device.type == "xla" else ("fp16", "int8")
    results, names = {}, (STOCK, *(f"ours {name}" for name in formats))
    for name, pair in FAMILY.items():
        shapes = MATRICES[:4] if "Muon" in name else MATRICES
        params = parameters(shapes, torch.float32, device)
        try:
            contenders = {side: pair.sides()[side](params, lr=1e-3).step for side in names}
        except ImportError as error:
            print(f"{name} did not run: {error}", file=sys.stderr)
            continue
        results[name] = alternate(contenders, device, rounds=15, budget=1)
    rows = [(title, *(_ratio(row, n, STOCK) for n in names)) for title, row in results.items()]
    print_table(("matrices of 1M", *names), rows)
    return _plain(results)


PARTS = {
    part.__name__: part
    for part in (steps, peers, clipping, changing, family, first_step, checkpoints, memory)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all; on XLA, family")
    parser.add_argument("--optimizers", nargs="+", choices=FAMILY, help="for the part `family`")
    args = parser.parse_args()
    device = open_device(args.device)
    for name in set(FAMILY) - set(args.optimizers or FAMILY):
        del FAMILY[name]
    for name in args.parts or (["family"] if args.device == "xla" else PARTS):
        record(f"{name}-{args.device}", PARTS[name](device), device)


if __name__ == "__main__":
    main()
