"""Holding signal handlers back while state is half written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_NAMES = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "CONT", "TSTP", "BREAK")
_SIGNALS = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run Python's signal handlers afterwards.

    Between the two phases of a step a buffer does not match its scale. Ctrl-C must not leave it
    so, and a handler that saves a checkpoint before preemption must not see it so.
    """
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n in _SIGNALS if in_main and callable(h := signal.getsignal(n))}
    held: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            signal.signal(number, held.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in held.items():
            handlers[number](number, frame)
