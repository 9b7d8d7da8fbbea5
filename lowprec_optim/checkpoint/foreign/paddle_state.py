"""The flat dict of Paddle's Adam and AdamW: what its keys mean."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import CheckpointError
from ...formats.base import FLOATS
from ...rules import adam
from ...state import checks
from ...state.entry import Entry, Moment, Source
from ...state.keys import SCALE_SUFFIX, is_scale_key
from ..contents import Checkpoint
from . import paddle_steps

MOMENTS = {buffer.name: buffer for buffer in adam.ALGORITHM.buffers}
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
MASTERS = "master_weights"
MASTER_SUFFIX = "_fp32_master_0"
IGNORED = ("LR_Scheduler", "StructuredToParameterName@@")

# PaddleNLP's unified checkpoint has a slash after the name.
_KEY = re.compile(rf"(.+?)(?:_fp32_master_\d+)?[_/]({'|'.join([*MOMENTS, *POWERS])})_\d+")
_USUAL_BETAS = ((0.9, 0.999), (0.9, 0.95))


def is_flat_dict(flat: Mapping[Any, Any]) -> bool:
    """Whether a dict has keys that only Paddle's optimizers write."""
    return any(str(key).endswith(f"{POWERS[0]}_0") for key in flat)


@dataclass
class Accumulators:
    """What Paddle keeps for one parameter, in Paddle's shapes."""

    moments: dict[str, Moment] = field(default_factory=dict)
    powers: dict[str, Source] = field(default_factory=dict)
    master: Source | None = None


def viewed(source: Source, view: Callable[[Tensor], Tensor]) -> Source:
    """A view of a tensor. One that is still in its file stays there until the view is read."""
    if source.borrowed is not None:
        return Source.of(source.key, view(source.read()))
    like = view(torch.empty(source.shape, dtype=source.dtype, device="meta"))
    return Source(source.key, tuple(like.shape), like.dtype, lambda: view(source.read()))


def _source(key: str, value: Any) -> Source:
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]
    if not isinstance(value, Tensor | Source):
        if not hasattr(value, "__array__"):
            raise CheckpointError(f"{key!r} should be an array, not {type(value).__name__}.")
        array = np.asarray(value)
        kind = array.dtype.newbyteorder("=")
        if kind not in (np.float16, np.float32, np.float64, np.uint16):
            raise CheckpointError(f"{key!r} is {array.dtype}, not a floating-point array.")
        value = torch.from_numpy(np.require(array, kind, ["C", "W", "A"]))
    source = Source.of(key, value)
    if source.dtype == torch.uint16:
        source = viewed(source, lambda bits: bits.view(torch.bfloat16))
    if source.dtype not in FLOATS:
        raise CheckpointError(f"{key!r} is {source.dtype}, not a floating-point array.")
    return source


def parse(flat: Mapping[str, Any]) -> dict[str, Accumulators]:
    """The accumulators under each parameter's name. Every key must be understood."""
    found: dict[str, Accumulators] = {}
    scales = {}
    for key, value in flat.items():
        if key in (*IGNORED, MASTERS) or is_scale_key(key):
            continue
        if not (parts := _KEY.fullmatch(str(key))):
            raise CheckpointError(
                f"{key!r} is not a key of Paddle's Adam or AdamW, such as "
                "'linear_0.w_0_moment1_0'. Is this another optimizer's state, or a model's?"
            )
        name, kind = parts.groups()
        own = found.setdefault(name, Accumulators())
        if kind in own.moments or kind in own.powers:
            raise CheckpointError(f"{key!r} is a second {kind} for {name!r}.")
        scale_key = scales[key] = key + SCALE_SUFFIX
        if kind in POWERS:  # XPU builds write a scale for these too, and never apply it.
            own.powers[kind] = _source(key, value)
        else:
            source, given = _source(key, value), flat.get(scale_key, -1)
            scale = checks.number(scale_key, given.read() if isinstance(given, Source) else given)
            # Paddle divides by the peak, so a moment of zeros gets the scale inf.
            unscaled = scale == math.inf and not source.read().any()
            scale = checks.scale(scale_key, -1 if unscaled else scale)
            own.moments[kind] = Moment.of_floats(MOMENTS[kind], source, scale)
    known = set(scales.values())
    for key in flat:
        if is_scale_key(key) and key not in known:
            raise checks.unknown_scale(key, sorted(known))
    masters = flat.get(MASTERS, {})
    if not isinstance(masters, Mapping):
        raise CheckpointError(f"{MASTERS!r} should be a dict, not {type(masters).__name__}.")
    for name, value in masters.items():
        if name not in found:
            raise CheckpointError(f"{MASTERS!r} has {name!r}, which has no moments.")
        found[name].master = _source(f"{MASTERS}[{name}]", value)
    if not found:
        raise CheckpointError("The Paddle state has no moments: it was saved before any step.")
    return found


def _usual_betas(found: Mapping[str, Accumulators]) -> tuple[dict[str, Any], list[int]]:
    """The betas as a setting, and each parameter's step count, if usual betas explain every power.

    Otherwise there is no setting, and the counts are 0.
    """
    powers = [
        [checks.number(each.key, each.read()) for each in map(own.powers.get, POWERS) if each]
        for own in found.values()
    ]
    for betas in _USUAL_BETAS if all(len(pair) == len(POWERS) for pair in powers) else ():
        chains = [paddle_steps.Powers(beta) for beta in betas]
        steps = [paddle_steps.step_of(pair, chains) for pair in powers]
        if None not in steps:
            return {"betas": betas}, [step or 0 for step in steps]
    return {}, [0] * len(found)


def checkpoint_of(flat: Mapping[str, Any]) -> Checkpoint:
    """The moments and scales, under Paddle's names and in Paddle's shapes. This is only to look
    at: without the model, nothing tells which moments are transposed.
    """
    found = parse(flat)
    group, steps = _usual_betas(found)
    entries: list[Entry | None] = [
        Entry(step, {key: own.moments[key] for key in MOMENTS if key in own.moments})
        for step, own in zip(steps, found.values(), strict=True)
    ]
    dtypes = {moment.source.dtype for own in found.values() for moment in own.moments.values()}
    group |= {
        "params": list(range(len(found))),
        "param_names": list(found),
        "amsgrad": any("moment2_max" in own.moments for own in found.values()),
        # XPU builds keep fp16 moments for fp32 weights, so these do not show the weights' dtype.
        "moment_dtype": "fp16" if torch.float16 in dtypes else None,
    }
    return Checkpoint([group], [adam.ALGORITHM], list(found), entries)
