import copy
import importlib
import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch

from lowprec_optim.state.view import StateView

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"

PROCESSES = multiprocessing.get_context("forkserver")
"""Starts processes that have torch imported already, which saves each some seconds."""
PROCESSES.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
)


class Target(NamedTuple):
    backend: str
    device: str

    def params(self, tensors, dtype=None):
        if self.device == "xla":
            importlib.import_module("torch_xla")
        return [
            t.detach().to(dtype or t.dtype, copy=True).to(self.device).requires_grad_()
            for t in tensors
        ]

    def build(self, cls, tensors, dtype=None, **options):
        """An optimizer over copies of some tensors."""
        return training(cls(self.params(tensors, dtype), backend=self.backend, **options))


def training(opt):
    """Schedule-Free steps only in this mode."""
    if hasattr(opt, "train"):
        opt.train()
    return opt


def params_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def step(opt, grads):
    params = params_of(opt)
    for p, grad in zip(params, grads, strict=True):
        p.grad = None if grad is None else grad.to(p.dtype, copy=True).to(p.device)
    training(opt).step()
    if params[0].is_xla:
        importlib.import_module("torch_xla").sync()


def randn(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]


def train(opt, steps, first=1):
    """Take steps with gradients that depend only on the step's number."""
    for number in range(first, first + steps):
        step(opt, randn([p.shape for p in params_of(opt)], seed=number))
    return opt


def on_cpu(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


def flat(tensors):
    return torch.cat([t.detach().cpu().double().flatten() for t in tensors])


def weights(opt):
    return flat(params_of(opt))


def moments(opt, index=0):
    return {key: value.cpu() for key, value in opt.moments(params_of(opt)[index]).items()}


def error(actual, expected):
    """Relative L2 error."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def stored(state):
    """A parameter's state under our keys. Iterating over it would show the stock class's."""
    return {**state.own(), **state.extras()} if isinstance(state, StateView) else dict(state)


def snapshot(opt):
    """Copies of the weights, the state and the settings."""
    params = params_of(opt)
    return {
        "weights": [p.detach().cpu().clone() for p in params],
        "state": [
            {k: v.cpu().clone() for k, v in stored(opt.state.get(p, {})).items()} for p in params
        ],
        "groups": copy.deepcopy(
            [{k: v for k, v in g.items() if k != "params"} for g in opt.param_groups]
        ),
    }


def assert_same(a, b, parts=("weights", "state", "groups")):
    """Two optimizers, or snapshots, agree to the bit."""
    a, b = (each if isinstance(each, dict) else snapshot(each) for each in (a, b))
    for part in parts:
        if part == "groups":
            assert a[part] == b[part]
        else:
            torch.testing.assert_close(a[part], b[part], rtol=0, atol=0, equal_nan=True)


def run_python(code, *args, **variables):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
        capture_output=True,
        text=True,
        timeout=300,
    )
