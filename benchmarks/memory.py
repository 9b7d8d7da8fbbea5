"""Making a model fit: the peak memory of training, and the time that saving it takes.

Each step sums 8 micro-batches and clips their norm, unless it steps in backward. Goals, in bytes a
parameter beyond the largest gradient: with 8-bit moments and gradients, 5.3 on bf16 weights and 7.3
on fp32 ones, for a step at most 10% slower; in backward, 4.3 for 5%. Exits with 1 if one is missed.
On a CPU, memory is read from /proc, so this needs Linux.

    python -m benchmarks.memory bytes [--tokens 64] [--device cuda]
    python -m benchmarks.memory time [--tokens 64] [--layers 16] [--weights fp32] [--device cuda]
"""

import argparse
import gc
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import lowprec_optim as lp
from examples.batches import open_device
from examples.language import CONTEXT, Block, TinyLM

from .peers import Factory, lazy, print_table, record
from .workloads import alternate

WIDTH, LAYERS = 1024, 16


class Recipe(NamedTuple):
    weights: torch.dtype
    make: Factory
    micro_batches: int = 8
    in_backward: bool = False


_FUSED = partial(torch.optim.AdamW, fused=True)
_PEER = lazy("bitsandbytes.optim", "AdamW8bit")
_INT8 = partial(lp.AdamW, moment_dtype="int8")
_INT4 = partial(lp.AdamW, moment_dtype="int4")
_BOTH = partial(_INT8, grad_dtype="int8")
WEIGHTS = {"fp32": torch.float32, "bf16": torch.bfloat16}
MOMENTS, BOTH = "ours, int8 moments", "ours, int8 moments and gradients"
IN_BACKWARD = f"{MOMENTS}, one batch, in backward"
RECIPES = {
    f"{weights}, {name}": Recipe(dtype, *recipe)
    for weights, dtype in WEIGHTS.items()
    for name, *recipe in [
        ("torch, fused", _FUSED),
        ("bitsandbytes, 8-bit", _PEER),
        (MOMENTS, _INT8),
        (BOTH, _BOTH),
        (IN_BACKWARD, _INT8, 1, True),
        ("ours, int4 moments and int8 gradients", partial(_INT4, grad_dtype="int8")),
        ("ours, int4 moments, one batch, in backward", _INT4, 1, True),
    ]
}
BYTE_GOALS = {f"fp32, {BOTH}": 7.3, f"bf16, {BOTH}": 5.3, f"bf16, {IN_BACKWARD}": 4.3}


def training(
    recipe: Recipe, device: torch.device, layers: int = LAYERS, length: int = CONTEXT
) -> tuple[nn.Module, Callable[[], None]]:
    """A transformer that was never in a wider dtype, and a step on batches of `length` tokens."""
    with torch.device("meta"):
        model = TinyLM(WIDTH)
        model.blocks = nn.Sequential(*(Block(WIDTH) for _ in range(layers)))
    model.to(recipe.weights).to_empty(device=device)
    for param in model.parameters():
        nn.init.uniform_(param, -0.03, 0.03)
    opt = recipe.make(model.parameters(), lr=1e-4)
    tokens = torch.randint(256, (max(1, length // CONTEXT), min(length, CONTEXT)))
    if recipe.in_backward:
        opt.step_in_backward()

    def step() -> None:
        for _ in range(recipe.micro_batches):
            model(tokens.to(device), tokens.to(device), None)["loss"].backward()
        if recipe.micro_batches > 1:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()

    return model, step


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak(name: str, device_name: str, length: int) -> dict[str, int]:
    """The rise in peak memory from before the model exists, over two steps.

    A model of one layer goes first, so that loading the libraries and compilers is not counted.
    """
    device, cold = open_device(device_name), _resident("VmRSS")
    training(RECIPES[name], device, layers=1, length=length)[1]()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    before = torch.cuda.memory_allocated() if device.type == "cuda" else _resident("VmRSS")
    libraries = _resident("VmRSS") - cold
    model, step = training(RECIPES[name], device, length=length)
    for _ in range(2):
        step()
    top = torch.cuda.max_memory_allocated() if device.type == "cuda" else _resident("VmHWM")
    return {
        "rise": top - before,
        "libraries": libraries,
        "parameters": sum(param.numel() for param in model.parameters()),
        "largest": max(param.nbytes for param in model.parameters()),
    }


def measure_bytes(device: torch.device, length: int) -> bool:
    # A fixed threshold makes glibc return freed tensors, so that resident memory follows use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    results = {}
    for name in RECIPES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[name] = pool.apply(peak, (name, str(device), length))
    rows = [
        [
            name,
            f"{r['rise'] / 1e6:,.0f}",
            f"{r['rise'] / r['parameters']:.2f}",
            f"{r['libraries'] / 1e6:,.0f}",
        ]
        for name, r in results.items()
    ]
    record("memory", results, device)
    print_table(["weights, AdamW", "peak, MB", "bytes a parameter", "libraries, MB"], rows)
    count = results[name]["parameters"]
    print(f"{count:,} parameters")
    return all(
        results[n]["rise"] <= goal * count + results[n]["largest"] for n, goal in BYTE_GOALS.items()
    )


def measure_time(device: torch.device, weights: str, layers: int, length: int) -> bool:
    met = True
    for name, goal in ((BOTH, 0.1), (IN_BACKWARD, 0.05)):
        recipe = RECIPES[f"{weights}, {name}"]
        pair = {"ordinary": recipe._replace(make=_INT8, in_backward=False), name: recipe}
        steps = {key: training(each, device, layers, length)[1] for key, each in pair.items()}
        timings = alternate(steps, device, rounds=51, budget=40)
        slower = timings[name].median / timings["ordinary"].median - 1
        print_table([f"a training step on {weights} weights", "ms"], timings.items())
        print(f"{slower:+.1%}\n")
        met &= slower <= goal
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["bytes", "time"])
    parser.add_argument("--tokens", type=int, default=CONTEXT, help="in each micro-batch")
    parser.add_argument("--layers", type=int, default=LAYERS, help="for `time`")
    parser.add_argument("--weights", choices=WEIGHTS, default="bf16", help="for `time`")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    device = open_device(args.device)
    if args.what == "bytes":
        met = measure_bytes(device, args.tokens)
    else:
        met = measure_time(device, args.weights, args.layers, args.tokens)
    print("All goals met." if met else "A goal was missed.")
    sys.exit(not met)
