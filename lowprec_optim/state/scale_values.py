"""Paddle's scale of a tensor."""

from torch import Tensor

from ..formats.options import possible
from . import checks
from .entry import Moment, Source
from .store import LEDGERS

_UNSET = -1.0
_ATTRIBUTE = "_lowprec_scale"
"""Where a tensor that is no moment keeps its scale."""


def _live(tensor: Tensor) -> tuple[Tensor, Moment] | None:
    """The scale of a live optimizer's moment buffer, and that moment."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Only a tensor has a scale, not {type(tensor).__name__}.")
    for optimizer, ledger in list(LEDGERS.items()):
        buffers = {b for g in optimizer.param_groups for b in ledger.algorithm_of(g).buffers}
        formats = [fmt for b in buffers for fmt in possible(b) if fmt.dtype == tensor.dtype]
        for state in [s for s in optimizer.state.values() if isinstance(s, dict)]:
            for fmt in formats:
                if state.get(fmt.key) is tensor and fmt.reads.keys() <= state.keys():
                    sources = {key: Source.of(key, state[key]) for key in fmt.reads}
                    return state[fmt.scale_key], Moment(fmt, sources)
    return None


def get_scale_value(tensor: Tensor) -> float:
    """The scale of an optimizer's moment buffer. Of any other tensor: what was set, or -1."""
    live = _live(tensor)
    return float(live[0] if live else getattr(tensor, _ATTRIBUTE, _UNSET))


def set_scale_value(tensor: Tensor, value: float) -> None:
    """Set a tensor's scale, rounded to fp32. The next step decodes a moment buffer with it."""
    live, scale = _live(tensor), checks.scale("scale", value)
    if live is None:
        setattr(tensor, _ATTRIBUTE, scale)
        return
    live[1].scale = scale
    checks.stays_finite("scale", live[1])
    live[0].fill_(scale)
