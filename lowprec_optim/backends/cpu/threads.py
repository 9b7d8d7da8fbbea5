"""Running one native function on several threads.

numba's own thread pool is left alone: it overwrites torch's thread count, and is either unsafe
after a fork or unsafe from two threads. torch's OpenMP threads are used where they can be
reached, since they spin for a while after each operation and would slow any others down.
"""

import ctypes
import threading
from functools import cache
from typing import Any

import torch


@cache
def _openmp() -> Any:
    if not torch.backends.openmp.is_available():
        return None
    try:
        # A lookup through torch's own library finds the runtime that it is linked to.
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def run(kernel: Any, argument: int, count: int) -> None:
    """Call `kernel(argument)` on up to `count` threads, and wait for all."""
    if count > 1 and (parallel := _openmp()):
        parallel(kernel.address, argument, count, 0)
        return
    helpers = [threading.Thread(target=kernel.ctypes, args=(argument,)) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    kernel.ctypes(argument)
    for helper in helpers:
        helper.join()
