"""The exceptions that the library raises, and those that it must let pass."""

import re

import torch


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit the optimizer that it was given to."""


def is_out_of_memory(error: Exception) -> bool:
    """Triton, the GPU's driver and torch's CPU allocator say so only in their message."""
    said = re.search("out of memory|allocate memory|not enough memory", str(error))
    return bool(said) or isinstance(error, MemoryError | torch.OutOfMemoryError)
