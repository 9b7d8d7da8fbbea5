"""The optimizers that the benchmarks compare, and what all benchmarks share."""

import importlib
import json
import platform
from collections.abc import Callable, Iterable
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import lowprec_optim as lp

Factory = Callable[..., torch.optim.Optimizer]
RESULTS = Path("results")


def lazy(module: str, name: str, **options: Any) -> Factory:
    return lambda params, **more: getattr(importlib.import_module(module), name)(
        params, **options, **more
    )


class PlainScheme(torch.optim.AdamW):
    """AdamW with the moments of Paddle's XPU kernel: scaled to 32752, then the nearest fp16."""

    def step(self, closure: None = None) -> None:
        super().step()
        for state in self.state.values():
            for moment in (state["exp_avg"], state["exp_avg_sq"]):
                if peak := float(moment.abs().max()):
                    moment.copy_(moment.mul_(32752 / peak).half()).div_(32752 / peak)


OURS, INT8, INT4, STOCK = "ours fp16", "ours int8", "ours int4", "stock"
FORMATS = ("fp32", "bf16", "fp16", "int8", "int4")
FUSED, BNB, TORCHAO = "torch fused", "bitsandbytes 8-bit", "torchao 8-bit"
TORCHAO4 = "torchao 4-bit"
ADAMW: dict[str, Factory] = {
    OURS: partial(lp.AdamW, moment_dtype="fp16"),
    "ours bf16": partial(lp.AdamW, moment_dtype="bf16"),
    INT8: partial(lp.AdamW, moment_dtype="int8"),
    INT4: partial(lp.AdamW, moment_dtype="int4"),
    FUSED: partial(torch.optim.AdamW, fused=True),
    "torch default": torch.optim.AdamW,
    "torch foreach": partial(torch.optim.AdamW, foreach=True),
    BNB: lazy("bitsandbytes.optim", "AdamW8bit"),
    TORCHAO: lazy("torchao.optim", "AdamW8bit"),
    TORCHAO4: lazy("torchao.optim", "AdamW4bit"),
    "torchao bf16 SR": lazy("torchao.optim", "_AdamW", bf16_stochastic_round=True),
    "optimi Kahan": lazy("optimi", "AdamW", kahan_sum=True),
    "DeepSpeed CPUAdam": lazy("deepspeed.ops.adam", "DeepSpeedCPUAdam"),
}
BF16_ONLY = ("torchao bf16 SR", "optimi Kahan")


def _training(opt: Any) -> Any:
    """A schedule-free optimizer has to be told."""
    if hasattr(opt, "train"):
        opt.train()
    return opt


def _halves(params: list[torch.Tensor]) -> list[dict[str, Any]]:
    return [{"params": params[::2], "use_muon": True}, {"params": params[1::2], "use_muon": False}]


def _muon_and_adamw(params: list[torch.Tensor], lr: float) -> Any:
    first, second = (group["params"] for group in _halves(params))
    both = torch.optim.Muon(first, lr), torch.optim.AdamW(second, lr, fused=True)
    return SimpleNamespace(step=lambda: [opt.step() for opt in both])


class Pair(NamedTuple):
    """One of our classes, and the one that it replaces."""

    name: str
    stock: Factory
    options: dict[str, Any]

    def sides(self) -> dict[str, Factory]:
        def ours(params: list[torch.Tensor], **more: Any) -> Any:
            given = _halves(params) if self.name == "MuonAdamW" else params
            return _training(getattr(lp, self.name)(given, **self.options, **more))

        return {
            **{f"ours {name}": partial(ours, moment_dtype=name) for name in FORMATS},
            STOCK: lambda params, **more: _training(self.stock(params, **self.options, **more)),
        }


def _pair(name: str, module: str, **options: Any) -> Pair:
    return Pair(name, lazy(module, name), options)


_adafactor = partial(_pair, "Adafactor", "transformers.optimization", relative_step=False)
FAMILY = {
    "AdamW": _pair("AdamW", "torch.optim"),
    "SGD with momentum": _pair("SGD", "torch.optim", momentum=0.9),
    "RMSprop": _pair("RMSprop", "torch.optim"),
    "Lion": _pair("Lion", "lion_pytorch"),
    "Adafactor": _adafactor(),
    "Adafactor with beta1": _adafactor(beta1=0.9),
    "Adagrad": _pair("Adagrad", "torch.optim"),
    "AdEMAMix": _pair("AdEMAMix", "bitsandbytes.optim"),
    "AdamWScheduleFree": _pair("AdamWScheduleFree", "schedulefree"),
    "Prodigy": _pair("Prodigy", "prodigyopt"),
    "Muon": _pair("Muon", "torch.optim"),
    "MuonAdamW": Pair("MuonAdamW", _muon_and_adamw, {}),
}


def machine(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = dict(map(str.strip, line.split(":", 1)) for line in lines if ":" in line)
    wanted = {
        "torch",
        "numba",
        "triton",
        "torch-xla",
        "bitsandbytes",
        "torchao",
        "torch-optimi",
        "deepspeed",
        "transformers",
    }
    return {
        "cpu": {
            key: facts.get(key, platform.machine()) for key in ("model name", "cpu family", "model")
        },
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "python": platform.python_version(),
        "versions": {
            d.name: d.version
            for d in metadata.distributions()
            if d.name.replace("_", "-") in wanted
        },
    }


def record(name: str, results: Any, device: torch.device) -> None:
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps({"machine": machine(device), "results": results}, indent=1)
    (RESULTS / f"{name}.json").write_text(text)


def print_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """As Markdown, which reads well enough in a terminal and goes into the docs as it is."""
    header = list(header)
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
