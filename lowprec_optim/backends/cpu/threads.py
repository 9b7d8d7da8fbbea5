"""Running one native function on several threads.

torch's OpenMP threads are used where they can be reached, since they spin for a while after each
operation and would slow any others down. A forked process starts threads of its own, because
OpenMP would wait there for ever for those of the parent.
"""

import _thread
import ctypes
import os
from functools import cache
from typing import Any

import torch

from ...torch_private import native_library
from ...transaction import Work, Write
from .. import IMPORTED_BY


@cache
def _openmp() -> Any:
    if not torch.backends.openmp.is_available():
        return None
    try:
        parallel = native_library().GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def run(kernel: Any, argument: Any, count: int) -> Work:
    """Work that calls the kernel on up to `count` threads. Each call waits for the others."""
    if count == 1:
        return [Write(kernel.call, argument)]
    if os.getpid() == IMPORTED_BY and (parallel := _openmp()):
        return [Write(parallel, kernel.address, argument, count, 0)]
    helper = Write(_thread.start_new_thread, kernel.call, (argument,))
    return [*[helper] * (count - 1), Write(kernel.call, argument)]
