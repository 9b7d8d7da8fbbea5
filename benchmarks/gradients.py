"""The error of gradients that are summed in 8 bits, on distilgpt2, beside summing them in bf16.

Goals: no bias, and an error of at most 3% at 8 micro-batches and 8% at 64. Exits with 1 if one is
missed.
"""

import sys

import torch
from torch import Tensor

import lowprec_optim as lp
from examples.language import loss_of

from . import tasks
from .peers import print_table, record

GOALS = {8: 0.03, 64: 0.08}
PACKED = 'grad_dtype="int8"'


def compare(sums: list[Tensor], exact: list[Tensor]) -> dict[str, float]:
    """The gain is the sum's projection on the exact one, less 1. Unbiased rounding leaves it 0."""
    rows = []
    for found, true in zip(sums, exact, strict=True):
        gap = found.double() - true
        rows.append(torch.stack([gap.square().sum(), (gap * true).sum(), true.square().sum()]))
    gaps, products, squares = torch.stack(rows).T
    return {
        "error": float((gaps.sum() / squares.sum()).sqrt()),
        "worst tensor": float((gaps / squares).max().sqrt()),
        "gain": float(products.sum() / squares.sum()),
    }


def main() -> bool:
    torch.manual_seed(0)
    task, results = tasks.distilgpt2(0), {}
    params = [param for param in task.model.parameters() if param.ndim == 2]
    exact = [torch.zeros_like(param, dtype=torch.float64) for param in params]
    # Autograd sums each micro-batch's gradient into these, as it would into bf16 weights.
    twins = {
        name: [torch.empty_like(p, dtype=torch.bfloat16, requires_grad=True) for p in params]
        for name in (PACKED, "bf16")
    }
    _optimizer = lp.SGD(twins[PACKED], grad_dtype="int8")
    for count in range(1, max(GOALS) + 1):
        grads = torch.autograd.grad(loss_of(task.model, task.batch(count)), params)
        for total, grad in zip(exact, grads, strict=True):
            total += grad
        for name, own in twins.items():
            torch.autograd.backward(own, [grad.bfloat16() for grad in grads])
            if count in GOALS:
                results[f"{count}, {name}"] = compare([twin.grad for twin in own], exact)
    rows = [(key, *(f"{value:.3%}" for value in row.values())) for key, row in results.items()]
    print_table(("micro-batches, summed in", "error", "worst tensor", "gain"), rows)
    record("gradients", results, torch.device("cpu"))
    packed = [(results[f"{count}, {PACKED}"], goal) for count, goal in GOALS.items()]
    return all(row["error"] <= goal and abs(row["gain"]) < 1e-3 for row, goal in packed)


if __name__ == "__main__":
    sys.exit(not main())
