"""What a rule or a format can tell the fused kernels about its values."""

from typing import Any

from torch import Tensor


def usually(condition: Any) -> Any:
    """Mark a condition that holds for nearly every element, such as that a value is finite.

    This changes no result. A kernel's short path takes the condition as true, and so leaves out the
    other side of a `torch.where`. It checks the condition before it stores anything, and leaves the
    tile to the full path if any element fails.
    """
    return condition if isinstance(condition, Tensor) else condition.usually()
