"""The error of Adam's update against fp64, on recorded gradients."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from .peers import ADAMW, OURS, PlainScheme, print_table, record

TRACES = Path(__file__).parent.parent / "tests/data/distilgpt2_gradients.safetensors"
CONTENDERS = {
    "ours fp16": (ADAMW[OURS], torch.float32),
    "ours bf16": (ADAMW["ours bf16"], torch.float32),
    "Paddle's plain scheme": (PlainScheme, torch.float32),
    "torch, all in bf16": (torch.optim.AdamW, torch.bfloat16),
}


def updates(make: type[torch.optim.Optimizer], grads: torch.Tensor) -> torch.Tensor:
    """The last 100 updates."""
    p = torch.zeros_like(grads[0])
    opt, history = make([p], lr=1.0, weight_decay=0.0), []
    for p.grad in grads:
        p.zero_()
        opt.step()
        history.append(p.double().clone())
    return torch.stack(history[-100:])


def main() -> None:
    torch.manual_seed(0)
    order = torch.cat([torch.arange(150), *(torch.randperm(150) for _ in range(19))])
    results: dict[str, dict[str, float]] = {name: {} for name in CONTENDERS}
    for tensor, trace in (traces := load_file(TRACES)).items():
        exact = updates(torch.optim.AdamW, trace[order].double())
        for name, (make, dtype) in CONTENDERS.items():
            error = updates(make, trace[order].to(dtype)) - exact
            results[name][tensor] = float(error.norm() / exact.norm())
    print_table(
        ("", *traces),
        [(name, *(f"{e:.2g}" for e in row.values())) for name, row in results.items()],
    )
    record("accuracy", results, torch.device("cpu"))


if __name__ == "__main__":
    main()
