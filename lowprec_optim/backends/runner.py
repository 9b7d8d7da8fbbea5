"""Choosing a backend for each program."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import is_out_of_memory
from ..tensors import pieces
from ..tensors.xla import on_xla
from .joined import JoinedLaunch, can_join
from .program import WEIGHT, Job, Launch, Program, Send
from .torch_ops import TorchLaunch

BACKENDS = ("auto", "torch", "numba", "triton")
"""The backend that users know as "numba" is our own CPU kernel, compiled with llvmlite."""
_MODULES = {"numba": ".cpu.launch", "triton": ".gpu.launch"}
_FUSED = {"cpu": "numba", "cuda": "triton"}


class Backend(NamedTuple):
    name: str
    launch: Callable[..., Any]
    """Makes a `FusedLaunch` from a table, or else launches as `_torch_launches` does."""

    @property
    def fused(self) -> bool:
        """Whether its launch is a `FusedLaunch`."""
        return self.name != "torch"


def _torch_launches(
    program: Program, jobs: Sequence[Job], sharded: bool, send: Send
) -> Iterator[Launch]:
    """`sharded` says whether other ranks have a say in the jobs' peaks."""
    weight = jobs[0].tensors[WEIGHT]
    if on_xla(weight) and program.weight_dtype != torch.float64 and not sharded:
        from .xla_ops import XlaLaunch

        yield from (XlaLaunch(program, job, send) for job in jobs)
        return
    # Ranks exchange their peaks job by job, and the sizes of their shards differ.
    alike: dict[object, list[Job]] = {}
    for index, job in enumerate(jobs):
        apart = sharded or on_xla(weight) or not can_join(job)
        alike.setdefault(index if apart else (job.step, job.coefficients), []).append(job)
    for each in alike.values():
        for run in pieces.runs(each, lambda job: job.tensors[WEIGHT].numel(), pieces.limit(weight)):
            if len(run) > 1:
                yield JoinedLaunch(program, run, send)
            else:
                yield TorchLaunch(program, run[0], sharded, send)


TORCH = Backend("torch", _torch_launches)


def _prepare(name: str, program: Program, device: torch.device) -> Any:
    """A backend's launch class for a program, or the exception that says why it has none."""
    outcome = []

    def prepare() -> None:
        try:
            module = importlib.import_module(_MODULES[name], __package__)
            outcome.append(module.prepare(program, device))
        except Exception as error:
            outcome.append(error)

    if name == "numba":
        # Ctrl-C reaches only the main thread, where it would leave llvmlite half imported for good.
        thread = threading.Thread(target=prepare)
        thread.start()
        thread.join()
    else:
        prepare()
    return outcome[0]


def parse_backend(backend: object) -> str:
    source = "backend"
    if backend is None:
        source = "LOWPREC_BACKEND"
        backend = os.environ.get(source, "").strip() or "auto"
    if not isinstance(backend, str) or backend.lower() not in BACKENDS:
        choices = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"Invalid {source}: {backend!r}. Choose one of {choices}.")
    return backend.lower()


class Runner:
    """Chooses an optimizer's backends. Pickled optimizers name this class and its module."""

    def __init__(self, backend: object) -> None:
        self.backend = parse_backend(backend)
        self.active: dict[torch.device, str] = {}
        self._compiled: dict[tuple[Program, torch.device], Backend] = {}
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[type["Runner"], tuple[str]]:
        return Runner, (self.backend,)

    def choose(self, program: Program, device: torch.device, addressable: bool) -> Backend:
        """The backend for a program, compiled. Raises if a named one cannot run."""
        backend = TORCH
        if addressable and program.weight_dtype != torch.float64:
            backend = self._compiled.get((program, device)) or self._compile(program, device)
        if backend.fused or device not in self.active:
            self.active[device] = backend.name
        return backend

    def _compile(self, program: Program, device: torch.device) -> Backend:
        name = _FUSED.get(device.type, "torch") if self.backend == "auto" else self.backend
        backend = TORCH
        if name != "torch":
            launch = _prepare(name, program, device)
            if isinstance(launch, Exception):
                self._cannot_use(name, device, launch)
            else:
                backend = Backend(name, launch)
        self._compiled[program, device] = backend
        return backend

    def _cannot_use(self, name: str, device: torch.device, error: Exception) -> None:
        if is_out_of_memory(error):
            raise error  # This says nothing of the kernel, so the next step tries it again.
        problem = f"The {name!r} backend cannot run on {device}: {error}"
        if self.backend != "auto":
            raise RuntimeError(f"{problem}. Use backend='auto' or 'torch'.") from error
        if name not in self._warned:
            warnings.warn(
                f"{problem}. Using the slower 'torch' backend.", RuntimeWarning, stacklevel=2
            )
            self._warned.add(name)
