"""Choosing a backend for each batch, and running batches as one step."""

import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..storage import shards
from .batch import Batch, Launch, Program
from .torch_ops import TorchLaunch

BACKENDS = ("auto", "torch", "numba", "triton")
_MODULES = {"numba": ".cpu.launch", "triton": ".gpu.launch"}
_FUSED = {"cpu": "numba", "cuda": "triton"}

_Choice = tuple[str, Callable[[Batch], Launch]]


def _torch_launch(batch: Batch) -> Launch:
    if (
        batch.device.type == "xla"
        and batch.program.weight_dtype != torch.float64
        and not batch.process_groups
    ):
        from .xla_ops import XlaLaunch

        return XlaLaunch(batch)
    return TorchLaunch(batch)


_TORCH: _Choice = ("torch", _torch_launch)


def parse_backend(backend: object) -> str:
    source = "backend"
    if backend is None:
        source = "LOWPREC_BACKEND"
        backend = os.environ.get(source, "").strip() or "auto"
    if not isinstance(backend, str) or backend.lower() not in BACKENDS:
        choices = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"Invalid {source}: {backend!r}. Choose one of {choices}.")
    return backend.lower()


def addressable(tensor: Tensor) -> bool:
    """Whether a tensor's elements are simply in memory, as a subclass's need not be."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


class Runner:
    """An optimizer's way to the backends."""

    def __init__(self, backend: object) -> None:
        self.backend = parse_backend(backend)
        self.active: dict[torch.device, str] = {}
        self._choices: dict[tuple[Program, torch.device], _Choice] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[type["Runner"], tuple[str]]:
        return Runner, (self.backend,)

    def choose(self, program: Program, device: torch.device) -> _Choice:
        """The backend for a program, compiled. Raises if a named one cannot run."""
        if choice := self._choices.get((program, device)):
            return choice
        name = _FUSED.get(device.type, "torch") if self.backend == "auto" else self.backend
        choice = _TORCH
        if name != "torch" and program.weight_dtype != torch.float64:
            try:
                module = importlib.import_module(_MODULES[name], __package__)
                choice = (name, module.prepare(program, device))
            except Exception as error:
                self._cannot_use(name, device, error)
        self._choices[program, device] = choice
        return choice

    def _cannot_use(self, name: str, device: torch.device, error: Exception) -> None:
        problem = f"The {name!r} backend cannot run on {device}: {error}"
        if self.backend != "auto":
            raise RuntimeError(f"{problem}. Use backend='auto' or 'torch'.") from error
        if name not in self._warned:
            warnings.warn(
                f"{problem}. Using the slower 'torch' backend.", RuntimeWarning, stacklevel=2
            )
            self._warned.add(name)

    def prepare(self, batches: Sequence[Batch]) -> "Step":
        """Do all that can fail, changing nothing."""
        launches, used, written = [], dict[torch.device, str](), list[Tensor]()
        for batch in batches:
            name, make = self.choose(batch.program, batch.device) if batch.addressable else _TORCH
            launch = make(batch)
            if (table := getattr(launch, "table", None)) and table.stand_ins_collide(batch):
                name, launch = "torch", TorchLaunch(batch)
            launches.append((launch, batch.process_groups))
            if name != "torch" or batch.device not in (*used, *self.active):
                used[batch.device] = name
            if name != "torch":
                written += (tensor for job in batch.jobs for tensor in (job.weight, *job.buffers))
        self.active |= used
        return Step(launches, written, batches)


@dataclass
class Step:
    """Launches that are ready, each with the process groups that it shares its scales across."""

    launches: Sequence[tuple[Launch, tuple[Any, ...]]]
    written: Sequence[Tensor]
    """What kernels change through pointers, where autograd cannot see it."""
    batches: Sequence[Batch] = ()
    """Kept alive: launches have only addresses, and a gradient may be a temporary."""

    def __call__(self) -> None:
        shared, waiting = [], []
        for launch, groups in self.launches:
            peaks = launch.start()
            if groups and peaks is not None:
                shared.append((peaks, groups))
                waiting.append(launch)
            else:
                launch.finish()
        shards.agree_on_peaks(shared)
        for launch in waiting:
            launch.finish()
        torch.autograd.graph.increment_version(self.written)
