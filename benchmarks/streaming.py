"""The limit: moving the bytes of a step, and computing nothing."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch


@cache
def _loop() -> Callable[..., None]:
    import numba  # Only the CPU needs it.

    @numba.njit(parallel=True)
    def stream(weight: np.ndarray, grad: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        for i in numba.prange(len(weight)):
            weight[i] ^= grad[i]
            first[i] += 1
            second[i] += 1

    threads = torch.get_num_threads()
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # numba's pool has overwritten it.
    return stream


def streaming(params: Sequence[torch.Tensor], moment_bytes: int = 2) -> Callable[[], None]:
    """One loop over as many elements. On an accelerator, one copy of as many bytes."""
    count, size, device = sum(p.numel() for p in params), params[0].element_size(), params[0].device
    if device.type != "cpu":
        half = count * (3 * size + 4 * moment_bytes) // 2
        source, target = (torch.ones(half, dtype=torch.uint8, device=device) for _ in "ab")
        return lambda: target.copy_(source)
    arrays = [np.ones(count, f"i{each}") for each in (size, size, moment_bytes, moment_bytes)]
    stream = _loop()
    return lambda: stream(*arrays)
