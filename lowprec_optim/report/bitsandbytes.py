"""Reading a live optimizer of bitsandbytes, with the functions that `observing` has for others."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.foreign import bitsandbytes as saved
from ..errors import CheckpointError
from ..formats.stored import Stored
from ..rules import adagrad, adam, ademamix, lion, rmsprop, sgd
from ..rules.base import Algorithm, Buffer, Group
from ..state.entry import Source
from . import observing

STORAGE = ("optim_bits", "min_8bit_size", "is_paged")
"""Its settings that say how to store the state, and change no mathematics."""
VARIANTS = {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100, "block_wise": True}
"""Settings that vary its algorithms, and the values that leave them as ours. Version 0.50 has
dropped the last two."""
_MODULES = {"adam": adam, "ademamix": ademamix, "lion": lion}
_MODULES |= {"adagrad": adagrad, "momentum": sgd, "rmsprop": rmsprop}
"""By the `optimizer_name` that its classes have."""


def made(optimizer: object) -> bool:
    module = sys.modules.get("bitsandbytes.optim.optimizer")
    return module is not None and isinstance(optimizer, module.Optimizer8bit)


def overrides(groups: Sequence[Group]) -> Iterator[tuple[str, Any]]:
    """The settings that its `GlobalOptimManager` overrides for any parameter of some groups."""
    manager = sys.modules["bitsandbytes.optim"].GlobalOptimManager.get_instance()
    of_modules = {id(getattr(m, name)): own for m, name, own in manager.module_weight_config_triple}
    for i, group in enumerate(groups):
        for j, key in enumerate(map(id, group["params"])):
            yield from manager.index2config.get((i, j), {}).items()
            yield from (manager.pid2config.get(key, {}) | of_modules.get(key, {})).items()


def algorithms(optimizer: Any) -> list[Algorithm]:
    return [_MODULES[optimizer.optimizer_name].ALGORITHM] * len(optimizer.param_groups)


def settings_of(algorithm: Algorithm, group: Group) -> Group:
    """A group as our class has it. Those with one decay keep it first in `betas`."""
    decay, own = group["betas"][0], {key: group[key] for key in group if key != "betas"}
    if algorithm is sgd.ALGORITHM:
        return own | {"momentum": decay, "dampening": 0, "nesterov": False, "maximize": False}
    if algorithm is rmsprop.ALGORITHM:
        return own | {"alpha": decay, "momentum": 0, "centered": False, "maximize": False}
    if algorithm is adagrad.ALGORITHM:
        return own | {"lr_decay": 0, "initial_accumulator_value": 0, "maximize": False}
    return observing.settings_of(algorithm, saved.stock_group(group, algorithm))


def check_state(optimizer: Any, follower: str, stepped: bool) -> None:
    """Raise if its updates are not those of one of our algorithms."""
    if getattr(optimizer, "optimizer_name", None) not in _MODULES:
        raise observing.unreadable(optimizer, follower)
    own = [(key, getattr(optimizer.args, key, usual)) for key, usual in VARIANTS.items()]
    for key, value in (*own, *overrides(optimizer.param_groups)):
        if key not in STORAGE and (key, value) not in VARIANTS.items():
            raise TypeError(f"{follower} cannot follow bitsandbytes' {key}={value!r:.40}.")
    try:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            state = optimizer.state.get(param)
            if state and _sources(state)[-1].shape != param.shape:  # As in GaLore.
                raise observing.unreadable(optimizer, follower)
    except CheckpointError:
        raise observing.unreadable(optimizer, follower) from None


def _row_major(state: dict[str, Any]) -> dict[str, Any]:
    """For a weight that was not contiguous, its GPU kernels ignore the strides of the state."""

    def ordered(tensor: Tensor) -> Tensor:
        flat = tensor.flatten() if tensor.is_cpu else tensor.as_strided([tensor.numel()], [1])
        return flat.view(tensor.shape).contiguous()

    return state | {key: ordered(state[key]) for key in ("state1", "state2") if key in state}


def _sources(state: dict[str, Any]) -> list[Source]:
    return [saved.moment("", _row_major(state), n) for n in (1, 2)[: 1 + ("state2" in state)]]


def moments(optimizer: Any, param: Tensor, algorithm: Algorithm, group: Group) -> list[Stored]:
    """A parameter's moments, decoded on its device."""
    if not (state := optimizer.state.get(param)) or not param.numel():
        return []
    found = (each for s in _sources(state) for each in s.read().view(-1, *param.shape))
    pairs = zip(algorithm.buffers_of(group, param.ndim), found, strict=True)
    return [observing.unscaled(Stored.of_floats(*pair)) for pair in pairs]


def sample(
    optimizer: Any, param: Tensor, buffers: Sequence[Buffer], elements: Tensor
) -> dict[str, Tensor]:
    """Some elements of each moment, by its name. Nothing else is decoded."""
    if not (state := _row_major(optimizer.state.get(param, {}))) or not param.numel():
        return {buffer.name: torch.zeros_like(elements, dtype=torch.float32) for buffer in buffers}
    found: list[Tensor] = []
    for number in (1, 2)[: 1 + ("state2" in state)]:
        stored = state[f"state{number}"]
        values = stored.view(-1, param.numel())[:, elements.to(stored.device)]
        if values.dtype == torch.uint8:
            table, maxima, block = saved.codebook_of("", dict(state), number, stored.shape)
            blocks = elements.to(stored.device) // block
            values = table.read()[values.int()] * torch.atleast_2d(maxima.read())[:, blocks]
        found += values.to(elements.device).unbind()
    return {buffer.name: values for buffer, values in zip(buffers, found, strict=True)}


def nbytes(optimizer: Any, param: Tensor) -> int:
    """The size of a parameter's moments, without the tables that all parameters share."""
    items = optimizer.state[param].items()
    return sum(tensor.nbytes for key, tensor in items if key.startswith(("state", "absmax")))
