"""The error of each optimizer's update on recorded gradients."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from examples.language import loss_of

from . import tasks
from .peers import (
    ADAMW,
    BNB,
    FAMILY,
    INT4,
    INT8,
    OURS,
    RESULTS,
    TORCHAO,
    TORCHAO4,
    Factory,
    PlainScheme,
    print_table,
    record,
)

DATA = Path(__file__).parent.parent / "tests/data"
STEPS, ELEMENTS, RUN = 150, 4096, 256
CONTENDERS = {
    **{
        name: (ADAMW[name], torch.float32)
        for name in (OURS, "ours bf16", INT8, INT4, BNB, TORCHAO, TORCHAO4)
    },
    "Paddle's plain scheme": (PlainScheme, torch.float32),
    "torch, all in bf16": (torch.optim.AdamW, torch.bfloat16),
}

Traces = dict[str, Tensor]
"""For each tensor, gradients as [step, row, neighbours in that row]."""


def distilgpt2() -> Traces:
    traces = load_file(DATA / "distilgpt2_runs.safetensors")
    return {name: trace.view(STEPS, -1, RUN) for name, trace in traces.items()}


def recorded(
    make: Callable[[int], tasks.Task], lr: float, *names: str, whole: bool = False
) -> Traces:
    """Train with torch's AdamW, and keep the gradients of some random rows, or of all rows."""
    file = RESULTS / f"gradients-{make.__name__}.safetensors"
    if not file.exists():
        torch.manual_seed(0)
        task = make(0)
        opt = torch.optim.AdamW(task.model.parameters(), lr=lr, fused=True)
        params = {name: task.model.get_parameter(name) for name in names}
        rows = {n: torch.randperm(len(p))[: ELEMENTS // len(p[0, :RUN])] for n, p in params.items()}
        grads: dict[str, list[Tensor]] = {name: [] for name in names}
        for step in range(STEPS):
            loss_of(task.model, task.batch(step)).backward()
            for name, param in params.items():
                grads[name].append(param.grad if whole else param.grad[rows[name], :RUN])
            opt.step()
            opt.zero_grad()
        RESULTS.mkdir(exist_ok=True)
        save_file({name: torch.stack(each) for name, each in grads.items()}, file)
    return load_file(file)


_T5 = (
    "decoder.block.2.layer.2.DenseReluDense.wi",
    "encoder.block.3.layer.0.SelfAttention.o",
    "shared",
    "decoder.block.2.layer.2.DenseReluDense.wo",
    "encoder.block.1.layer.1.DenseReluDense.wo",
)
_WORDS = "blocks.1.down", "blocks.0.qkv", "tokens", "head"
_HIDDEN = "blocks.0.qkv", "blocks.0.out", "blocks.1.up"
MODELS: dict[str, Callable[[], Traces]] = {
    "distilgpt2": distilgpt2,
    "t5-small": partial(recorded, tasks.t5_small, 3e-4, *(f"{n}.weight" for n in _T5)),
    "word-model": partial(recorded, tasks.word_model, 3e-3, *(f"{n}.weight" for n in _WORDS)),
}


def updates(make: Factory, grads: Tensor) -> Tensor:
    """The last 100 updates, in learning rates."""
    p = torch.zeros_like(grads[0])
    opt, history = make([p], lr=1.0, weight_decay=0.0), []
    for number, p.grad in enumerate(grads):
        p.zero_()
        opt.step()
        if number >= len(grads) - 100:
            history.append(p.double().clone())
    return torch.stack(history)


def replayed(trace: Tensor) -> Tensor:
    """The steps in their order, and then 19 more times in random orders."""
    torch.manual_seed(0)
    return trace[torch.cat([torch.arange(STEPS), *(torch.randperm(STEPS) for _ in range(19))])]


def measure(trace: Tensor, contenders: list[str], amsgrad: bool) -> dict[str, dict[str, float]]:
    grads = replayed(trace)
    settings, results = {"amsgrad": True} if amsgrad else {}, {}
    exact = updates(partial(torch.optim.AdamW, **settings), grads.double())
    for name in contenders:
        make, dtype = CONTENDERS[name]
        found = updates(partial(make, **settings), grads.to(dtype))
        error, largest = (found - exact).norm() / exact.norm(), (found - exact).abs().max()
        gain = (found * exact).sum() / exact.square().sum()
        results[name] = {"error": float(error), "largest": float(largest), "gain": float(gain)}
    return results


def movements(make: Factory, grads: Tensor) -> Tensor:
    """The last 100 changes of a weight that runs free, as some optimizers need it to."""
    p = torch.zeros_like(grads[0], dtype=torch.float32)
    opt, history = make([p]), []
    for grad in grads:
        p.grad, before = grad.float(), p.clone()
        opt.step()
        history.append(p - before)
    return torch.stack(history[-100:])


def family() -> None:
    """Each optimizer in each format against its fp32 moments, as a range over three tensors."""
    formats, rows = ("int4", "int8", "bf16", "fp16"), []
    samples = [replayed(trace) for trace in distilgpt2().values()]
    # Orthogonalising depends on the whole matrix, which a sample of its rows does not show.
    hidden = recorded(
        tasks.small_language_model, 2e-3, *(f"{n}.weight" for n in _HIDDEN), whole=True
    )
    pairs = {name: pair for name, pair in FAMILY.items() if name not in ("Adafactor", "MuonAdamW")}
    pairs["AdamW with amsgrad"] = FAMILY["AdamW"]._replace(options={"amsgrad": True})
    # Replayed gradients never turn, so Prodigy's step size would grow without end.
    pairs["Prodigy"] = FAMILY["Prodigy"]._replace(options={"growth_rate": 1.0})
    for name, pair in pairs.items():
        make = partial(pair.sides()["ours fp32"], lr=1e-3, weight_decay=0.0)
        errors: dict[str, list[float]] = {each: [] for each in formats}
        for grads in hidden.values() if name == "Muon" else samples:
            exact = movements(make, grads)
            for each, found in errors.items():
                gap = movements(partial(make, moment_dtype=each), grads) - exact
                found.append(float(gap.norm() / exact.norm()))
        rows.append((name, *(f"{min(e):.2g} to {max(e):.2g}" for e in errors.values())))
    print_table(("update error", *formats), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", default="", help="the contenders whose names begin so")
    parser.add_argument("--amsgrad", action="store_true", help="bitsandbytes has none")
    parser.add_argument("--family", action="store_true", help="every optimizer, and no peer")
    args = parser.parse_args()
    if args.family:
        return family()
    names = [n for n in CONTENDERS if n.startswith(args.only) and not (args.amsgrad and n == BNB)]
    for model in args.models:
        results = {key: measure(t, names, args.amsgrad) for key, t in MODELS[model]().items()}
        cell = "{error:.2g} ({largest:.2g}, {gain:.2f})".format_map
        rows = [(name, *(cell(each[name]) for each in results.values())) for name in names]
        print_table((model, *(key.removesuffix(".weight") for key in results)), rows)
        record(f"accuracy-{model}", results, torch.device("cpu"))


if __name__ == "__main__":
    main()
