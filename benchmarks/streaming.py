"""The limit: moving the bytes of a step with 16-bit moments, and computing nothing."""

from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch


@numba.njit(parallel=True)
def _stream(weight: np.ndarray, grad: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for i in numba.prange(len(weight)):
        weight[i] ^= grad[i]
        first[i] += 1
        second[i] += 1


def streaming(params: Sequence[torch.Tensor]) -> Callable[[], None]:
    """One loop over as many elements. On an accelerator, one copy of as many bytes."""
    count, size, device = sum(p.numel() for p in params), params[0].element_size(), params[0].device
    if device.type != "cpu":
        source, target = (
            torch.ones(count * (3 * size + 8) // 2, dtype=torch.uint8, device=device) for _ in "ab"
        )
        return lambda: target.copy_(source)
    arrays = [np.ones(count, f"i{each}") for each in (size, size, 2, 2)]
    threads = torch.get_num_threads()
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
    return lambda: _stream(*arrays)
