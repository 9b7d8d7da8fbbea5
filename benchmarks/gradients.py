"""The error of gradients that are summed in 8 bits, on distilgpt2, beside summing them in bf16.

Goals: no bias, and an error of at most 3% at 8 micro-batches and 8% at 64. Exits with 1 if one is
missed.
"""

import statistics
import sys

import torch
from torch import Tensor

import lowprec_optim as lp
from examples.language import loss_of

from . import tasks
from .peers import print_table, record

GOALS = {8: 0.03, 64: 0.08}
PACKED = 'grad_dtype="int8"'


def errors(sums: list[Tensor], exact: list[Tensor]) -> dict[str, float]:
    """Relative L2 errors."""
    gaps = torch.stack([(found - true).norm() for found, true in zip(sums, exact, strict=True)])
    norms = torch.stack([true.norm() for true in exact])
    return {"all tensors": float(gaps.norm() / norms.norm()), "worst": float((gaps / norms).max())}


def bias(parts: list[Tensor], steps: int = 200) -> tuple[float, float]:
    """By how much the sum is too long in the exact sum's direction, as a mean over many steps with
    the same micro-batches, and the standard error of that mean.
    """
    param, exact, gains = torch.zeros_like(parts[0], requires_grad=True), sum(parts), []
    opt = lp.SGD([param], grad_dtype="int8")
    for _ in range(steps):
        for part in parts:
            param.backward(part)
        gains.append(float(((param.grad - exact) * exact).sum() / (exact * exact).sum()))
        opt.step()
        opt.zero_grad()
    return statistics.mean(gains), statistics.stdev(gains) / steps**0.5


def main() -> bool:
    torch.manual_seed(0)
    task, results, samples, rows = tasks.distilgpt2(0), {}, [], []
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
        rows = rows or [grad.norm(dim=1).topk(4).indices for grad in grads]
        samples.append(torch.cat([g[own, :768] for g, own in zip(grads, rows, strict=True)]))
        for total, grad in zip(exact, grads, strict=True):
            total += grad
        for name, own in twins.items():
            torch.autograd.backward(own, [grad.bfloat16() for grad in grads])
            if count in GOALS:
                results[f"{count}, {name}"] = errors([twin.grad for twin in own], exact)
    table = [(key, *(f"{value:.1%}" for value in row.values())) for key, row in results.items()]
    print_table(("micro-batches, summed in", "all tensors", "worst tensor"), table)
    record("gradients", results, torch.device("cpu"))
    met = True
    for count, goal in GOALS.items():
        mean, error = bias(samples[:count])
        print(f"Bias of each tensor's four largest rows at {count}: {mean:+.3%} +- {error:.3%}")
        met &= results[f"{count}, {PACKED}"]["worst"] <= goal and abs(mean) < 3 * error
    return met


if __name__ == "__main__":
    sys.exit(not main())
