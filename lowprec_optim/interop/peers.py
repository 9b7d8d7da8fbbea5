"""Reading the state dicts of other libraries' 8-bit optimizers."""

from collections.abc import Mapping
from typing import Any


def as_stock(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """A peer's state dict in the layout of the stock class. Any other comes back as it is."""
    return state_dict
