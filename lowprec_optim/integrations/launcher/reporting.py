"""Telling the user which optimizers a script really uses, and auditing them."""

import multiprocessing.util
import os
import weakref
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...report import words
from ...report.audit import Audit, reader_of
from ...state.store import is_ours, store_of, unwrap
from ...tensors import shards
from ...terminal import say
from ...torch_private import disable_dynamo
from .options import LaunchOptions

_MOST_LINES = 8
"""Some scripts make an optimizer for each parameter."""


def is_rank_zero() -> bool:
    """Whether this is the process that prints. A script may never set RANK."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def _name(optimizer: Any) -> str:
    """What the script calls an optimizer's class."""
    cls = getattr(optimizer, "stock", type(optimizer))
    package = cls.__module__.partition(".")[0]
    if package in ("torch", "bitsandbytes", "torchao") and ".optim" in cls.__module__:
        package += ".optim"
    return f"{package}.{cls.__name__}"


def _size(optimizer: Any) -> tuple[int, int]:
    """The bytes of state on this rank, and the elements that they are for."""
    store = store_of(optimizer)
    records = {param: store.record(param, group) for param, group in store.with_state()}
    tensors = [t for record in records.values() if record for t in record.as_dict().values()]
    elements = sum(shards.local(param).numel() for param, record in records.items() if record)
    return sum(shards.local(tensor).nbytes for tensor in tensors), elements


def _describe(optimizer: Any) -> str:
    size, elements = _size(optimizer)
    formats = dict.fromkeys(
        group["moment_dtype"] or "each weight's own dtype" for group in optimizer.param_groups
    )
    stands_in = hasattr(optimizer, "stock")
    what = f"replaced {_name(optimizer)}" if stands_in else f"the script made {_name(optimizer)}"
    return (
        f"{what}: moments in {' and '.join(formats)}, {words.size(size)} of state for "
        f"{words.count(elements, 'parameter')} ({size / max(1, elements):.2f} bytes each)"
    )


class _ProcessLog:
    """The optimizers that one process has made and stepped."""

    def __init__(self, options: LaunchOptions) -> None:
        self.options, self.is_rank_zero = options, is_rank_zero()
        self.started, self.described = weakref.WeakSet[Any](), weakref.WeakSet[Any]()
        self.idle = Counter[str]()
        """Stand-ins that were made, and have not stepped."""
        self.others: dict[str, None] = {}
        """Classes that stepped and keep state, and are not ours."""
        self.warnings: set[str] = set()
        self.audits: dict[weakref.ref[Any], tuple[str, Audit]] = {}
        self.sizes: list[int] = []
        # Unlike atexit, this runs in the workers of multiprocessing too.
        self.finish = multiprocessing.util.Finalize(None, self._summarize, exitpriority=0)

    def warn(self, message: str) -> None:
        if message not in self.warnings and is_rank_zero():
            say(f"warning: {message}")
        self.warnings.add(message)

    def before_first_step(self, optimizer: Any) -> None:
        self.is_rank_zero = is_rank_zero()  # At the end, the process group may be gone.
        self.idle[_name(optimizer)] -= hasattr(optimizer, "stock")
        if self.options.audit and is_ours(optimizer):
            self._audit(optimizer)

    def _audit(self, optimizer: Any) -> None:
        try:
            reader_of(optimizer).check_state(optimizer, "Audit", stepped=True)
            self.audits[weakref.ref(optimizer)] = _name(optimizer), Audit(optimizer)
        except (TypeError, ValueError) as error:
            self.warn(f"{_name(optimizer)} is not audited: {error}")

    def after_first_step(self, optimizer: Any) -> None:
        if not is_ours(optimizer):
            # Only its state shows whether Audit can follow it. A mere wrapper has none.
            if getattr(optimizer, "state", None) and unwrap(optimizer) is optimizer:
                self.others[_name(optimizer)] = None
                if self.options.audit:
                    self._audit(optimizer)
            return
        self.sizes.append(_size(optimizer)[0])
        if self.is_rank_zero and len(self.sizes) <= _MOST_LINES:
            say(_describe(optimizer))
        if len(self.sizes) == 1 and self.options.stepped_marker:
            with suppress(OSError), open(self.options.stepped_marker, "r+") as marker:
                marker.write("stepped")  # On another host the file does not exist.

    def _summarize(self) -> None:
        if not self.is_rank_zero:
            return
        if len(self.sizes) > _MOST_LINES:
            say(f"{len(self.sizes):,} optimizers in all: {words.size(sum(self.sizes))} of state")
        for name in +self.idle:
            say(f"the script made a {name}, and never stepped it")
        if self.others:
            say(f"not replaced: {', '.join(self.others)}")
        for name, audit in self.audits.values():
            say(f"audit of {name}:")
            print(audit, flush=True)


_logs: dict[int, _ProcessLog] = {}
"""By process id, because a forked child inherits its parent's log."""


def _current() -> _ProcessLog:
    if os.getpid() not in _logs:
        _logs[os.getpid()] = _ProcessLog(LaunchOptions.current())
    return _logs[os.getpid()]


@disable_dynamo
def _before_step(optimizer: Any, *_: object) -> None:
    if optimizer not in (log := _current()).started:
        log.started.add(optimizer)
        log.before_first_step(optimizer)


@disable_dynamo
def _after_step(optimizer: Any, *_: object) -> None:
    if optimizer not in (log := _current()).described:
        log.described.add(optimizer)
        log.after_first_step(optimizer)


@cache
def start() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def made(optimizer: Any) -> None:
    _current().idle[_name(optimizer)] += 1


def warn(message: str) -> None:
    _current().warn(message)


def fell_back(optimizer: Any, reason: str) -> None:
    log = _current()
    log.warn(f"{_name(optimizer)} is not replaced, because of {reason}.")
    if audited := log.audits.pop(weakref.ref(optimizer), None):
        audited[1].close()  # It follows our step, which this optimizer no longer takes.


def finish(stepped_marker: str) -> None:
    """Print the summary, once the script and its child processes have ended."""
    log = _current()
    log.finish()
    if log.is_rank_zero and log.options.replace and not os.path.getsize(stepped_marker):
        say("warning: No optimizer was replaced. See --replace in 'lowprec-optim run -h'.")
