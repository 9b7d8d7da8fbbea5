"""Step time, memory and checkpoints, beside the alternatives. Run it on a quiet machine."""

import argparse
import gc
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import lowprec_optim as lp
from examples.batches import DEVICES, open_device

from . import footprint
from .peers import ADAMW, BF16_ONLY, FAMILY, FUSED, OURS, RESULTS, print_table, record
from .streaming import streaming
from .workloads import WIDE, WORKLOADS, alternate, parameters

STREAM = "streaming only"
MATRICES = [(128, 7808)] * 32
"""32M parameters. Muon's slow bf16 products, and the peaks, are measured on four of them."""
EIGHT_BIT = ("bitsandbytes 8-bit", "torchao 8-bit")


def megabytes(count: float) -> str:
    return f"{count / 1e6:.1f}"


def peers_for(work: str, dtype: torch.dtype, device: torch.device) -> list[str]:
    """All peers run at 32M. Elsewhere the slow ones would take hours, or not fit."""
    if work == "320M" or work == WIDE:
        return [OURS, FUSED]
    if work != "32M":
        return [OURS, "ours bf16", FUSED, "torch default", "torch foreach"]
    return [
        name
        for name in ADAMW
        if (dtype == torch.bfloat16 or name not in BF16_ONLY)
        and (dtype == torch.float32 or name not in EIGHT_BIT)
        and (device.type == "cpu" or "CPU" not in name)
    ]


def steps(device: torch.device) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for dtype in (torch.float32, torch.bfloat16):
        for work, shapes in WORKLOADS.items():
            params = parameters(shapes, dtype, device, wide=work == WIDE)
            contenders: dict[str, Callable[[], object]] = {}
            for name in peers_for(work, dtype, device):
                try:
                    step = ADAMW[name](params, lr=1e-3).step
                    step()
                    contenders[name] = step
                except Exception as error:
                    if name in (OURS, FUSED):
                        raise
                    print(f"{name} did not run: {error!r:.200}")
            contenders[STREAM] = streaming(params)
            timings = alternate(contenders, device, rounds=31)
            title = f"{work}, {'fp32' if dtype == torch.float32 else 'bf16'} weights"
            rows = [
                (name, t, f"{t.median / timings[OURS].median:.2f}") for name, t in timings.items()
            ]
            print_table((title, "ms (quartiles)", "time / ours"), rows)
            results[title] = {name: t._asdict() for name, t in timings.items()}
            del params, contenders, step
            gc.collect()
    chart(results)
    return results


def chart(results: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    names, figure = (
        ("torch default", FUSED, OURS, STREAM),
        Figure(figsize=(8, 7), layout="constrained"),
    )
    axes = figure.subplots()
    for place, (name, colour) in enumerate(
        zip(names, ("#c9c9c9", "#6b6b6b", "C0", "#b5d5ee"), strict=True)
    ):
        rows = [
            (y, row[FUSED]["median"] / row[name]["median"])
            for y, row in enumerate(results.values())
            if name in row
        ]
        bars = axes.barh(
            [y + 0.22 * (place - 1.5) for y, _ in rows],
            [x for _, x in rows],
            0.22,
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


def memory(device: torch.device) -> dict[str, Any]:
    measure = partial(
        footprint.measure, shapes=WORKLOADS["32M"], dtype="float32", device=device.type
    )
    with tempfile.TemporaryDirectory() as cache:
        caches = {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        results = {f"{OURS}, {kind} cache": measure(OURS, **caches) for kind in ("cold", "warm")}
    results["ours fp16, torch backend"] = measure(OURS, LOWPREC_BACKEND="torch")
    results["the same, on a 1 GB tensor"] = measure(
        OURS, shapes=[(2**28,)], LOWPREC_BACKEND="torch"
    )
    for name in (FUSED, "torch default", "torch foreach", "bitsandbytes 8-bit"):
        try:
            results[name] = measure(name)
        except RuntimeError as error:
            print(f"{name} did not run: {str(error)[-200:]!r}")
    rows = [
        (name, f"{r['first_step']:.2f}", megabytes(r["state"]), megabytes(r["peak"] - r["state"]))
        for name, r in results.items()
    ]
    print_table(
        ("32M, fp32 weights", "first step, s", "state, MB", "peak beyond the state, MB"), rows
    )
    return results


def checkpoints(device: torch.device) -> dict[str, Any]:
    params = parameters(WORKLOADS["GPT-2 small"], torch.float32, device)
    ours, stock = ADAMW[OURS](params), ADAMW[FUSED](params)
    ours.step()
    stock.step()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        our_file, their_file = Path(folder, "ours"), Path(folder, "torch")

        def torch_save(durable: bool) -> None:
            with their_file.open("wb") as stream:
                torch.save(stock.state_dict(), stream)
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())

        contenders = {
            "lp.save": lambda: lp.save(ours, our_file),
            "torch.save": partial(torch_save, False),
            "torch.save and fsync": partial(torch_save, True),
            "lp.load": lambda: lp.load(ours, our_file),
            "torch.load and load_state_dict": lambda: stock.load_state_dict(torch.load(their_file)),
        }
        timings = alternate(contenders, device, rounds=3, budget=0)
        sizes = {
            name: (our_file if name.startswith("lp") else their_file).stat().st_size
            for name in timings
        }
    print_table(
        ("GPT-2 small", "ms (quartiles)", "file, MB"),
        [(n, t, megabytes(sizes[n])) for n, t in timings.items()],
    )
    return {name: {**t._asdict(), "bytes": sizes[name]} for name, t in timings.items()}


def family(device: torch.device) -> dict[str, Any]:
    results, rows = {}, []
    for name, pair in FAMILY.items():
        params = parameters(MATRICES[:4] if name == "Muon" else MATRICES, torch.float32, device)
        contenders = {
            side: make(params, lr=1e-3).step
            for side, make in zip(("ours", "stock"), pair, strict=True)
        }
        ours, stock = alternate(contenders, device, rounds=15).values()
        results[name] = {"ours": ours._asdict(), "stock": stock._asdict()}
        peaks = ["", ""]
        if device.type != "xla" and name.startswith(("Adafactor", "Muon")):
            found = [
                footprint.measure(f"{name} {side}", MATRICES[:4], "float32", device.type)
                for side in contenders
            ]
            results[name]["peaks"] = [each["peak"] for each in found]
            peaks = map(megabytes, results[name]["peaks"])
        rows.append((name, ours, stock, f"{stock.median / ours.median:.2f}", *peaks))
    print_table(
        ("32M, fp16 moments", "ours, ms", "stock, ms", "stock / ours", "peak MB, ours", "stock"),
        rows,
    )
    return results


PARTS = {part.__name__: part for part in (steps, memory, checkpoints, family)}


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
