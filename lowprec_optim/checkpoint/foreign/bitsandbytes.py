"""Reading the state dicts of bitsandbytes' optimizers, without importing it.

All of them call their moments `state1` and `state2`, and none records its name. They are told apart
by the number of moments and by how they fill `betas` and `eps`.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...rules import adam, ademamix, lion
from ...rules.base import Algorithm, Group
from ...state import checks
from ...state.entry import Source
from . import codebook

_NESTED = "__bnb_optimizer_quant_state__"
"""Newer versions put all tensors under this key, to hide them from FSDP."""
BLOCK = 256
_BLOCKS = (BLOCK, 2048)
"""The block size of today's versions, and of older ones."""
_OF_ADEMAMIX = ("alpha", "t_alpha", "t_beta3")
"""Settings that Adam's groups have too, and ignore."""


def has_codes(state: Mapping[str, Any]) -> bool:
    return getattr(state.get("state1"), "dtype", None) is torch.uint8


def wrote(states: Sequence[Mapping[str, Any]], groups: Sequence[Group]) -> bool:
    """Whether a state dict is its own, and not already in the layout of a stock class."""
    if any(_NESTED in state or has_codes(state) for state in states):
        return True
    betas = groups[0].get("betas")
    if isinstance(betas, Sequence) and len(betas) == 3:
        return False  # In 32 bits, its AdEMAMix is the stock class of ours.
    if any(states):
        return any("state1" in state for state in states)
    return groups[0].keys() >= set(_OF_ADEMAMIX)


def unnested(state: Mapping[str, Any]) -> dict[str, Any]:
    own = dict(state)
    if not isinstance(nested := own.pop(_NESTED, {}), Mapping):
        raise CheckpointError(f"{_NESTED!r} should be a dict.")
    return own | dict(nested)


def _refusal(name: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is of bitsandbytes' {name}. Of its optimizers, only Adam, AdamW, "
        "AdEMAMix and Lion can be taken over."
    )


def algorithm_of(group: Group, keys: set[str]) -> Algorithm:
    """The algorithm of a group, given all the keys of the checkpoint's states."""
    if not isinstance(group.get("betas"), list | tuple) or len(group["betas"]) < 2:
        raise CheckpointError("'betas' in 'param_groups' should be a pair of numbers.")
    first, second, *third = (checks.number("betas", beta) for beta in group["betas"])
    two = "state2" in keys or "t_alpha" in group
    if "unorm_vec" in keys:
        raise _refusal("LAMB" if two else "LARS")
    if "max1" in keys:
        raise CheckpointError(
            "The checkpoint is of bitsandbytes with block_wise=False, which cannot be taken over."
        )
    if two:
        return ademamix.ALGORITHM if third else adam.ALGORITHM
    if checks.number("eps", group.get("eps")):
        raise _refusal("RMSprop" if first else "Adagrad")
    # SGD keeps its dampening, which it ignores and which is 0 by default, where Lion has beta2.
    if second < 0.5:
        raise _refusal("SGD")
    return lion.ALGORITHM


def stock_group(group: Group, algorithm: Algorithm) -> dict[str, Any]:
    if algorithm is ademamix.ALGORITHM:
        return dict(group)
    unused = ("eps",) if algorithm is lion.ALGORITHM else _OF_ADEMAMIX
    # Its Adam decays as AdamW does, and ignores `amsgrad`.
    added = (
        {"amsgrad": False, "decoupled_weight_decay": True} if algorithm is adam.ALGORITHM else {}
    )
    return {key: value for key, value in group.items() if key not in unused} | added


def _take(name: str, state: dict[str, Any], key: str) -> Source:
    if key not in state:
        raise CheckpointError(f"{f'{name}.{key}'!r} is missing.")
    checks.has_values(f"{name}.{key}", state[key])
    return Source.of(f"{name}.{key}", state.pop(key))


def _in_rows(maxima: Source, of_squares: Source) -> Source:
    """AdEMAMix's block maxima, with those of the slow mean in the second row.

    Where the last block is short, bitsandbytes' GPU kernels start the slow mean's maxima one place
    early, and its CPU code does not. The two means then share the first row's last place, and the
    GPU leaves a zero at the place of the last block that has ever had a gradient.
    """

    def read() -> Tensor:
        rows, used = maxima.read(), of_squares.read().flatten()[: maxima.shape[1]].nonzero()
        if not len(used) or rows[-1, int(used[-1])] != 0:
            return rows
        return rows.flatten().unfold(0, rows.shape[1], 1)[[0, rows.shape[1] - 1]]

    return maxima._replace(read=read)


def codebook_of(
    name: str, state: dict[str, Any], number: int, shape: Sequence[int]
) -> tuple[Source, Source, int]:
    """Take the table and the block maxima for some codes out of a state, with the block size."""
    table, maxima = (_take(name, state, f"{key}{number}") for key in ("qmap", "absmax"))
    # AdEMAMix stacks two moments, each with blocks of its own.
    stack = shape[:1] if len(maxima.shape) == 2 else ()
    for block in _BLOCKS:
        numel = math.prod(shape[len(stack) :])
        if maxima.shape == (*stack, -(-numel // block)):
            if stack == (2,) and numel % block:
                maxima = _in_rows(maxima, _take(name, dict(state), "absmax2"))
            return table, maxima, block
    raise CheckpointError(
        f"{maxima.key!r} has the shape {list(maxima.shape)}, which fits no block size."
    )


def moment(name: str, state: dict[str, Any], number: int) -> Source:
    """Take `state1` or `state2` out of a state."""
    given = state.get(f"state{number}")
    stored = _take(name, state, f"state{number}")
    if isinstance(given, Tensor) and not given.is_contiguous():
        raise CheckpointError(
            f"{stored.key!r} is not contiguous, as for a channels_last weight, and bitsandbytes "
            "orders such state by device. If it trained on a GPU, replace each such tensor t by "
            "t.as_strided([t.numel()], [1]).view(t.shape); if on a CPU, by t.contiguous()."
        )
    if stored.dtype != torch.uint8:
        if f"absmax{number}" in state:
            raise CheckpointError(f"{stored.key!r} is {stored.dtype}: it was cast on the way.")
        return stored
    return codebook.decoded(stored, *codebook_of(name, state, number, stored.shape))


def stock_state(name: str, state: Mapping[str, Any], algorithm: Algorithm) -> dict[str, Any]:
    """An `unnested` state under the keys of the stock class."""
    rest = dict(state)
    if rest.pop("gnorm_vec", None) is not None:
        warnings.warn(
            "The checkpoint was trained with bitsandbytes' percentile_clipping, which "
            "lowprec_optim does not have. Use max_grad_norm.",
            stacklevel=2,
        )
    keys = dict.fromkeys(b.stock_key for b in algorithm.buffers if b.name != "moment2_max")
    return {key: moment(name, rest, number) for number, key in enumerate(keys, 1)} | rest
