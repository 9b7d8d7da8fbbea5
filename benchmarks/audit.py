"""`lp.Audit`: how near it comes to the true error, and what it costs.

Goals: within a factor of 1.5 of the true error; on GPT-2 small, under 1% of the state's memory and
under 5% of the optimizer's time. Exits with 1 if one is missed.

    python -m benchmarks.audit accuracy [--model NAME] [--steps N]
    python -m benchmarks.audit cost
"""

import argparse
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import lowprec_optim as lp
from examples.language import reference_manual

from .footprint import state_bytes
from .peers import print_table, record
from .workloads import gpt2_small, parameters

CPU = torch.device("cpu")
FORMATS = ("int4", "int8", "fp16", "bf16")
MODELS = {"sentence-transformers/all-MiniLM-L6-v2": 200, "distilbert/distilgpt2": 60}
"""With the steps of each."""
LENGTH = 64


def fine_tune(name: str) -> tuple[nn.Module, Callable[[], Tensor]]:
    """A model and its next loss. An encoder tells the manual's quarters apart, so its table
    has rare rows. GPT-2 predicts the text, and every row of its tied table has a gradient.
    """
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens, causal = tokenizer(reference_manual(), verbose=False)["input_ids"], "gpt" in name
    if causal:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=4)

    def loss() -> Tensor:
        starts = [random.randrange(len(tokens) - LENGTH) for _ in range(2)]
        ids = torch.tensor([tokens[start : start + LENGTH] for start in starts])
        return model(ids, labels=ids if causal else 4 * torch.tensor(starts) // len(tokens)).loss

    return model.train(), loss


def ratios(name: str, steps: int) -> dict[str, dict[str, dict[str, float]]]:
    """For each starting point, format and tensor, the audit's error over the true one.

    The truth is from whole optimizers that get the same gradients, over the last fifth of the
    steps. Their weights are zeroed before each step, so that after it they are the update.
    """
    torch.manual_seed(0)
    random.seed(0)
    model, loss = fine_tune(name)
    names, params = zip(*model.named_parameters(), strict=True)
    adamw = {"lr": 5e-5, "weight_decay": 0.0}
    stock = torch.optim.AdamW(model.named_parameters(), fused=True, **adamw)
    updates = {each: [torch.zeros_like(p) for p in params] for each in ("fp32", *FORMATS)}
    twins = [lp.AdamW(own, moment_dtype=each, **adamw) for each, own in updates.items()]
    audits, squares = {"the first step": lp.Audit(stock)}, torch.zeros(len(updates), len(params))
    for step in range(steps):
        if step == steps // 3:
            audits["a third of the run"] = lp.Audit(stock)
        stock.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        for twin, own in zip(twins, updates.values(), strict=True):
            for update, param in zip(own, params, strict=True):
                update.zero_().grad = param.grad
            twin.step()
        stock.step()
        for place, exact in enumerate(updates["fp32"] if step >= 0.8 * steps else ()):
            for row, each in enumerate(updates):
                gap = updates[each][place].sub_(exact) if row else exact
                squares[row, place] += torch.dot(gap.view(-1), gap.view(-1))
    true = dict(zip(FORMATS, (squares[1:] / squares[0]).sqrt().tolist(), strict=True))
    found: dict[str, dict[str, dict[str, float]]] = {}
    for start, audit in audits.items():
        for row in audit.to_records():
            each, param = row["moment_dtype"], row["param"]
            ratio = row["error"] / true[each][names.index(param)]
            found.setdefault(start, {}).setdefault(each, {})[param] = ratio
    return found


def accuracy(name: str, steps: int) -> bool:
    results, rows, met = ratios(name, steps), [], True
    for start, formats in results.items():
        for each, found in formats.items():
            values = sorted(found.values())
            spread = (
                f"{value:.2f}" for value in (values[0], statistics.median(values), values[-1])
            )
            near = sum(1 / 1.5 < value < 1.5 for value in values)
            rows.append([start, each, *spread, f"{near} of {len(values)}"])
            met &= near == len(values)
    record(f"audit-{Path(name).name}", results, CPU)
    print(f"{name}, {steps} steps")
    print_table(["from", "format", "least", "median", "most", "within 1.5x"], rows)
    return met


def tensor_bytes() -> int:
    gc.collect()
    storages = (t.untyped_storage() for t in gc.get_objects() if type(t) in (Tensor, nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def cost() -> bool:
    """Two optimizers take 100 steps in turn. Memory is that of the tensors that the audit keeps."""
    params, rows, met = parameters(gpt2_small(), torch.float32, CPU), [], True
    makers = {f"ours {each}": partial(lp.AdamW, moment_dtype=each) for each in ("int8", "fp16")}
    for name, make in (makers | {"torch fused": partial(torch.optim.AdamW, fused=True)}).items():
        plain, audited = make(params), make(params)
        plain.step()
        audited.step()
        before = tensor_bytes()
        with lp.Audit(audited):
            for _ in range(12):
                audited.step()
            memory, seconds = tensor_bytes() - before, {plain: [], audited: []}
            for _ in range(100):
                for opt, times in seconds.items():
                    start = time.perf_counter()
                    opt.step()
                    times.append(time.perf_counter() - start)
        base, total = map(statistics.mean, seconds.values())
        usual = statistics.median(b - a for a, b in zip(*seconds.values(), strict=True))
        shares = usual / base, total / base - 1, memory / state_bytes(plain)
        met &= shares[1] < 0.05 and shares[2] < 0.01
        rows.append([name, f"{1e3 * base:.1f}", *(f"{share:.1%}" for share in shares)])
        del plain, audited, seconds, opt
    print_table(["AdamW", "step, ms", "most steps", "mean", "memory"], rows)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["accuracy", "cost"])
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    if args.what == "cost":
        sys.exit(not cost())
    models = [args.model] if args.model else MODELS
    missed = [name for name in models if not accuracy(name, args.steps or MODELS[name])]
    sys.exit(bool(missed))
