"""Making a model fit: the peak memory of training, and the time that saving it takes.

Goals: with bf16 weights, int8 moments and step_in_backward, at most 4.3 bytes a parameter plus the
largest gradient, and a training step at most 5% slower than the ordinary one. Exits with 1 if
one is missed. On a CPU, memory is read from /proc, so this needs Linux.

    python -m benchmarks.memory bytes [--tokens 64] [--device cuda]
    python -m benchmarks.memory time [--device cuda]
"""

import argparse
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
    in_backward: bool = False


_FUSED = partial(torch.optim.AdamW, fused=True)
_PEER = lazy("bitsandbytes.optim", "AdamW8bit")
_INT8 = partial(lp.AdamW, moment_dtype="int8")
_EXTRA = partial(_INT8, extra_weight_bits=8)
ORDINARY, SMALLEST = "bf16, ours int8", "bf16, ours int8, in backward"
RECIPES = {
    "fp32, torch fused": Recipe(torch.float32, _FUSED),
    "fp32, ours fp16": Recipe(torch.float32, partial(lp.AdamW, moment_dtype="fp16")),
    "fp32, bitsandbytes": Recipe(torch.float32, _PEER),
    "fp32, ours int8": Recipe(torch.float32, _INT8),
    "fp32, ours int8, in backward": Recipe(torch.float32, _INT8, True),
    "bf16, torch fused": Recipe(torch.bfloat16, _FUSED),
    "bf16, ours int8, 8 extra bits": Recipe(torch.bfloat16, _EXTRA),
    "bf16, bitsandbytes": Recipe(torch.bfloat16, _PEER),
    ORDINARY: Recipe(torch.bfloat16, _INT8),
    "bf16, ours int8, 8 extra bits, in backward": Recipe(torch.bfloat16, _EXTRA, True),
    SMALLEST: Recipe(torch.bfloat16, _INT8, True),
}


def training(
    recipe: Recipe, device: torch.device, layers: int = LAYERS, length: int = CONTEXT
) -> tuple[nn.Module, Callable[[], None]]:
    """A transformer that was never in a wider dtype, and one step on a batch of one sequence."""
    with torch.device("meta"):
        model = TinyLM(WIDTH)
        model.blocks = nn.Sequential(*(Block(WIDTH) for _ in range(layers)))
    model.to(recipe.weights).to_empty(device=device)
    for param in model.parameters():
        nn.init.uniform_(param, -0.03, 0.03)
    opt, tokens = recipe.make(model.parameters(), lr=1e-4), torch.randint(256, (1, length))
    if recipe.in_backward:
        opt.step_in_backward()

    def step() -> None:
        model(tokens.to(device), tokens.to(device), None)["loss"].backward()
        opt.step()
        opt.zero_grad()

    return model, step


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak(name: str, device_name: str, length: int) -> dict[str, int]:
    """The rise in peak memory from before the model exists, over three steps.

    A model of one layer goes first, so that loading the libraries and compilers is not counted.
    """
    device, cold = open_device(device_name), _resident("VmRSS")
    training(RECIPES[name], device, layers=1)[1]()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    before = torch.cuda.memory_allocated() if device.type == "cuda" else _resident("VmRSS")
    libraries = _resident("VmRSS") - cold
    model, step = training(RECIPES[name], device, length=length)
    for _ in range(3):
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
    smallest = results[SMALLEST]
    print(f"{smallest['parameters']:,} parameters")
    return smallest["rise"] <= 4.3 * smallest["parameters"] + smallest["largest"]


def measure_time(device: torch.device, rounds: int = 51) -> bool:
    steps = {name: training(RECIPES[name], device)[1] for name in (ORDINARY, SMALLEST)}
    whole = alternate(steps, device, rounds, budget=60)
    slower = whole[SMALLEST].median / whole[ORDINARY].median - 1
    print_table(["training step", "ms"], whole.items())
    print(f"In backward: {slower:+.1%}")
    return slower <= 0.05


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["bytes", "time"])
    parser.add_argument("--tokens", type=int, default=CONTEXT, help=f"at most {CONTEXT}")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    device = open_device(args.device)
    met = measure_bytes(device, args.tokens) if args.what == "bytes" else measure_time(device)
    print("All goals met." if met else "A goal was missed.")
    sys.exit(not met)
