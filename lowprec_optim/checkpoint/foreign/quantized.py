"""Reading the state dicts of other libraries' 8-bit and 4-bit optimizers.

Their moments become `Source`s, which decode one at a time. Such a checkpoint also gets our
`moment_dtype` of the same width, so that an optimizer without that option keeps the state as small.
"""

from collections.abc import Mapping
from typing import Any

from ...state import names
from . import bitsandbytes, torchao

_EIGHT_BITS = {"moment_dtype": "int8"}


def _of_bitsandbytes(state_dict: Mapping[str, Any], name_of: Mapping[Any, str]) -> dict[str, Any]:
    states = {key: bitsandbytes.unnested(state) for key, state in state_dict["state"].items()}
    keys = {key for state in states.values() for key in state}
    small = any(map(bitsandbytes.has_codes, states.values()))
    groups = []
    for group in state_dict["param_groups"]:
        algorithm = bitsandbytes.algorithm_of(group, keys)
        groups.append(bitsandbytes.stock_group(group, algorithm) | (_EIGHT_BITS if small else {}))
        for key in filter(states.get, group["params"]):
            states[key] = bitsandbytes.stock_state(name_of[key], states[key], algorithm)
    return {"state": states, "param_groups": groups}


def _of_torchao(state_dict: Mapping[str, Any], name_of: Mapping[Any, str]) -> dict[str, Any]:
    states = state_dict["state"].items()
    four = any(torchao.has_four_bits(state.get("exp_avg")) for _, state in states)
    option = {"moment_dtype": "int4"} if four else _EIGHT_BITS
    return {
        "state": {key: torchao.stock_state(name_of.get(key, key), state) for key, state in states},
        "param_groups": [{**group, **option} for group in state_dict["param_groups"]],
    }


def as_stock(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """A peer's state dict in the layout of the stock class. Any other comes back as it is."""
    states, groups = list(state_dict["state"].values()), state_dict["param_groups"]
    if bitsandbytes.wrote(states, groups):
        translate = _of_bitsandbytes
    elif any(torchao.is_quantized(state.get("exp_avg")) for state in states):
        translate = _of_torchao
    else:
        return state_dict
    ids = [key for group in groups for key in group["params"]]
    name_of = dict(zip(ids, names.of_groups(groups), strict=True))
    return {**state_dict, **translate(state_dict, name_of)}
