"""`lp.master_weights`."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import weights
from ..formats.base import HALVES
from ..formats.layout import LOW
from ..tensors import shards
from .store import Store, is_ours, store_of, unwrap


def _extra_bits(store: Store) -> dict[Tensor, Tensor]:
    views = {param: store.view(param, group) for param, group in store.with_state()}
    return {param: view[LOW] for param, view in views.items() if LOW in view}


def _check_no_other_has_bits(model: nn.Module, covered: set[Tensor]) -> None:
    def left_out() -> list[str]:
        held = {param for store in list(Store.alive) for param in _extra_bits(store)} - covered
        return [name for name, param in model.named_parameters() if param in held]

    if left_out():
        gc.collect()  # The other optimizer may be garbage.
    if names := left_out():
        raise ValueError(
            f"Another optimizer has the extra bits of {len(names)} parameters, such as "
            f"{names[0]!r}. Pass all of the model's optimizers, as a list."
        )


@torch.no_grad()
def master_weights(
    optimizer: torch.optim.Optimizer | Iterable[torch.optim.Optimizer], model: nn.Module
) -> dict[str, Any]:
    """A copy of `model.state_dict()` with 16-bit tensors in fp32, extra weight bits included.

    Args:
        optimizer: One, or a list of those that train the model. Raises `ValueError` if another
            optimizer has extra bits of the model's weights.
    """
    given = list(map(unwrap, optimizer)) if isinstance(optimizer, Iterable) else [optimizer]
    stores = [store_of(each) for each in given if is_ours(each) or len(given) == 1]
    bits = {param: low for store in stores for param, low in _extra_bits(store).items()}
    _check_no_other_has_bits(model, {p for store in stores for p in store.params()})
    copies = dict[int, Tensor]()

    def master(tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALVES:
            return tensor.detach().clone()
        low = bits.get(tensor) if tensor.dtype == torch.bfloat16 else None
        low = None if low is None else shards.part_like(low, tensor).to(tensor.device)
        return shards.wrap_like(weights.widen(shards.local(tensor), low), tensor)

    result = model.state_dict(keep_vars=True)
    tensors = {key: value for key, value in result.items() if isinstance(value, Tensor)}
    for key, tensor in tensors.items():
        if id(tensor) not in copies:
            copies[id(tensor)] = master(tensor)
        result[key] = copies[id(tensor)]
    return result
