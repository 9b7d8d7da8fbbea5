"""Between an optimizer and its model or torch: names, master weights, torch's state dict."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint import live
from ..formats import weights
from ..formats.base import HALVES
from ..formats.layout import LOW
from ..state.store import LEDGERS, store_of, unwrap
from ..state.view import LiveState
from ..tensors import shards
from . import stock


def name_parameters(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """Give an optimizer's parameters the names that they have in `model`."""
    inner = unwrap(optimizer)
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    for index, group in enumerate(inner.param_groups):
        for position, param in enumerate(group["params"]):
            if param not in names:
                raise ValueError(
                    f"Parameter {position} of group {index}, of shape "
                    f"{list(param.shape)}, is not in the model."
                )
    if inner in LEDGERS:
        store_of(inner).set_names(names)
        return
    for group in inner.param_groups:
        group["param_names"] = [names[param] for param in group["params"]]


def to_torch_state_dict(
    optimizer: torch.optim.Optimizer, like: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """The state dict of the class that `optimizer` replaces, with decoded moments.

    Loading it replaces all of that optimizer's settings. Pass it as `like` to have it keep its
    `fused` and `foreach`.
    """
    store = store_of(optimizer)
    result = stock.state_dict_of(live.checkpoint_of(store), store.params())
    if like is not None:
        if len(like.param_groups) != len(store.groups):
            raise ValueError(
                f"`like` has {len(like.param_groups)} param groups, not {len(store.groups)}."
            )
        for group, model in zip(result["param_groups"], like.param_groups, strict=True):
            group |= {key: model[key] for key in ("fused", "foreach") if key in model}
    return result


def _states_with_low(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    store = store_of(optimizer)
    own = [(p, g) for g in store.groups for p in g["params"] if p in store.state]
    states = {p: LiveState.of(store.state[p], store.owner(p, group)) for p, group in own}
    return {param: state for param, state in states.items() if LOW in state}


def _check_no_other_has_bits(model: nn.Module, covered: set[Tensor]) -> None:
    def left_out() -> list[str]:
        held = {param for other in list(LEDGERS) for param in _states_with_low(other)} - covered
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
    stores = [store_of(each) for each in given if each in LEDGERS or len(given) == 1]
    state = {p: s for store in stores for p, s in _states_with_low(store.optimizer).items()}
    _check_no_other_has_bits(model, {p for store in stores for p in store.params()})
    copies = dict[int, Tensor]()

    def master(tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALVES:
            return tensor.detach().clone()
        low = state.get(tensor, {}).get(LOW) if tensor.dtype == torch.bfloat16 else None
        low = None if low is None else shards.part_like(low, tensor).to(tensor.device)
        return shards.wrap_like(weights.widen(shards.local(tensor), low), tensor)

    result = model.state_dict(keep_vars=True)
    tensors = {key: value for key, value in result.items() if isinstance(value, Tensor)}
    for key, tensor in tensors.items():
        if id(tensor) not in copies:
            copies[id(tensor)] = master(tensor)
        result[key] = copies[id(tensor)]
    return result
