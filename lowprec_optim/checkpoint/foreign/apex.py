"""Reading the state dicts of apex's FusedAdam, and of fairseq's two classes around its kernels."""

from collections.abc import Mapping
from typing import Any

import torch

from ...state import checks
from ...state.entry import Source
from ...state.keys import STEP

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _decoded(key: str, stored: object, factor: object) -> Source:
    """With --fp16-adam-stats, fairseq keeps each moment in fp16, divided by a factor."""
    source, number = Source.of(key, stored), checks.number(f"{key}_scale", factor)
    return Source(
        key,
        source.shape,
        torch.float32,
        lambda: source.read().float() * number,
        encoded_bytes=source.nbytes,
    )


def as_stock(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """A FusedAdam's state dict in the layout of torch's Adam. Any other comes back as it is."""
    groups, states = [], dict(state_dict["state"])
    for saved in state_dict["param_groups"]:
        # The LAMB and NovoGrad of apex and timm have the same state, and `grad_averaging`.
        if "bias_correction" not in saved or saved.keys() & {"grad_averaging", "moment_dtype"}:
            return state_dict
        groups.append(group := dict(saved))
        if not group.get("max_grad_norm"):
            group.pop("max_grad_norm", None)
        count = {STEP: group.pop(STEP)} if STEP in group else {}
        for param in filter(states.get, group["params"]):
            state = states[param] = {**count, **states[param]}
            for key in _MOMENTS:
                if f"{key}_scale" in state:
                    state[key] = _decoded(key, state.get(key), state.pop(f"{key}_scale"))
    return {**state_dict, "state": states, "param_groups": groups}
