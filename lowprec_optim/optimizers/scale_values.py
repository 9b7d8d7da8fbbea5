"""Paddle's scale of a tensor."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..checkpoint import checks
from ..checkpoint.model import Moment, Source
from ..storage.layout import buffer_key, scale_key
from .base import LIVE

_UNSET = -1.0
_scales = WeakIdKeyDictionary()


def _live_scale(tensor: Tensor) -> tuple[Tensor, bool] | None:
    """The scale of a live optimizer's moment buffer, and whether the buffer holds a root."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Only a tensor has a scale, not {type(tensor).__name__}.")
    for optimizer in list(LIVE):
        moments = optimizer._algorithm.stock_keys
        keys = {
            buffer_key(moment, root): (moment, root) for moment in moments for root in (False, True)
        }
        for state in list(optimizer.state.values()):
            for key, value in state.items():
                if value is tensor and key in keys:
                    moment, root = keys[key]
                    return state[scale_key(moment)], root
    return None


def get_scale_value(tensor: Tensor) -> float:
    """The scale of an optimizer's moment buffer. Of any other tensor: what was set, or -1."""
    live = _live_scale(tensor)
    return float(live[0] if live else _scales.get(tensor, _UNSET))


def set_scale_value(tensor: Tensor, value: float) -> None:
    """Set a tensor's scale, rounded to fp32. The next step decodes a moment buffer with it."""
    live, scale = _live_scale(tensor), checks.scale("scale", value)
    if live is None:
        _scales[tensor] = scale
        return
    checks.stays_finite("scale", Moment(Source.of("tensor", tensor), scale, root=live[1]))
    live[0].fill_(scale)
