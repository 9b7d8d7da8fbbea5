"""Parameter shapes to step, and timing that alternates between contenders."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from examples.batches import wait_for

Shapes = list[tuple[int, ...]]


def gpt2_small() -> Shapes:
    norm = [(768,), (768,)]
    sizes = ((768, 2304), (768, 768), (768, 3072), (3072, 768))
    linears = [shape for size in sizes for shape in (size, size[1:])]
    return [(50257, 768), (1024, 768), *(2 * norm + linears) * 12, *norm]


def resnet50() -> Shapes:
    def conv(out: int, into: int, size: int) -> Shapes:
        return [(out, into, size, size), (out,), (out,)]

    shapes, into = conv(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += conv(4 * width, into, 1)
        for _ in range(blocks):
            shapes += conv(width, into, 1) + conv(width, width, 3) + conv(4 * width, width, 1)
            into = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


WIDE = "32M, nine decades"
WORKLOADS: dict[str, Shapes] = {
    "32M": [(32_000, 1000)],
    WIDE: [(32_000, 1000)],
    "GPT-2 small": gpt2_small(),
    "ResNet-50": resnet50(),
    "600 LoRA": [(8, 768), (768, 8)] * 300,
    "six tiny": [(32, 16), (32,), (32, 32), (32,), (4, 32), (4,)],
}


def parameters(
    shapes: Shapes, dtype: torch.dtype, device: torch.device, wide: bool = False
) -> list[torch.nn.Parameter]:
    """With gradients. `wide` spreads their sizes over nine decades, as in an embedding table."""
    params = []
    for shape in shapes:
        weight, grad = (torch.empty(shape).uniform_(-0.02, 0.02) for _ in range(2))
        if wide:
            grad *= 10 ** torch.empty(shape[-1]).uniform_(-9, 0)
        params.append(torch.nn.Parameter(weight.to(device, dtype)))
        params[-1].grad = grad.to(device, dtype)
    wait_for(device)
    return params


class Timing(NamedTuple):
    """Seconds."""

    median: float
    low: float
    high: float
    """The quartiles."""

    def __str__(self) -> str:
        digits = 1 if self.median > 1e-3 else 3
        return "{} ({}-{})".format(*(f"{1e3 * seconds:.{digits}f}" for seconds in self))


def alternate(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    rounds: int,
    budget: float = 3.0,
) -> dict[str, Timing]:
    """Time each in turn, round after round. A slow one stops at 3 rounds and `budget` seconds."""

    def timed(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        wait_for(device)
        return time.perf_counter() - start

    # The warm-up takes turns too: XLA compiles again once another contender has had the weights.
    spent = dict.fromkeys(contenders, 0.0)
    for turn in range(3):
        for name, function in contenders.items():
            if turn < 2 or spent[name] < budget:
                spent[name] += timed(function)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            if len(times[name]) < 3 or sum(times[name]) < budget:
                times[name].append(timed(function))
    quartiles = {
        name: statistics.quantiles(each, n=4, method="inclusive") for name, each in times.items()
    }
    return {name: Timing(middle, low, high) for name, (low, middle, high) in quartiles.items()}
