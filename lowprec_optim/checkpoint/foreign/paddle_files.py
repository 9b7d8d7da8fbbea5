"""Paddle's optimizer state as it comes: the .pdopt pickle, and the keys of the flat dict."""

import io
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import CheckpointError
from ...files import PathLike
from ...formats.base import FLOATS
from ...rules import adam
from ...state import checks
from ...state.entry import Moment, Source
from ...state.keys import SCALE_SUFFIX, is_scale_key
from . import pickles

MOMENTS = {buffer.name: buffer for buffer in adam.ALGORITHM.buffers}
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
MASTERS = "master_weights"
MASTER_SUFFIX = "_fp32_master_0"

_IGNORED = ("LR_Scheduler", "StructuredToParameterName@@")
_KEY = re.compile(rf"(.+?)(?:_fp32_master_\d+)?_({'|'.join([*MOMENTS, *POWERS])})_\d+")
_ALLOWED = {**pickles.NUMPY, "builtins.tuple": pickles.only(tuple, tuple)}
_ADVICE = "A .pdopt file may hold only numpy arrays, saved with paddle.save's default, protocol=4."


def unpickle(path: PathLike) -> Mapping[str, Any]:
    name, data = os.fspath(path), Path(path).read_bytes()
    with pickles.reporting_damage(f"{name!r} is cut short, damaged or not from paddle.save"):
        pickle = pickles.parse(io.BytesIO(data), name, len(data))
        del data
        contents = pickle.build(pickle.contents, _ALLOWED, _ADVICE)
    if not isinstance(contents, Mapping):
        raise CheckpointError(f"{name!r} holds a {type(contents).__name__}, not a dict.")
    return contents


@dataclass
class Accumulators:
    """What Paddle keeps for one parameter, in Paddle's shapes."""

    moments: dict[str, Moment] = field(default_factory=dict)
    powers: dict[str, Source] = field(default_factory=dict)
    master: Source | None = None


def _source(key: str, value: Any) -> Source:
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]
    if not isinstance(value, Tensor):
        if not hasattr(value, "__array__"):
            raise CheckpointError(f"{key!r} should be an array, not {type(value).__name__}.")
        array = np.asarray(value)
        kind = array.dtype.newbyteorder("=")
        if kind not in (np.float16, np.float32, np.float64, np.uint16):
            raise CheckpointError(f"{key!r} is {array.dtype}, not a floating-point array.")
        value = torch.from_numpy(np.require(array, kind, ["C", "W", "A"]))
    if value.dtype == torch.uint16:
        value = value.view(torch.bfloat16)
    if value.dtype not in FLOATS:
        raise CheckpointError(f"{key!r} is {value.dtype}, not a floating-point array.")
    return Source.of(key, value)


def parse(flat: Mapping[str, Any]) -> dict[str, Accumulators]:
    """The accumulators under each parameter's name. Every key must be understood."""
    found: dict[str, Accumulators] = {}
    scales = {}
    for key, value in flat.items():
        if key in (*_IGNORED, MASTERS) or is_scale_key(key):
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
            source, scale = _source(key, value), checks.number(scale_key, flat.get(scale_key, -1))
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
