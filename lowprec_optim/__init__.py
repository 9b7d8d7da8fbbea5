"""PyTorch optimizers that keep their moments in 8 or 16 bits, with editable scales.

Only the names below are public.
"""

from . import callbacks, hf, integrations  # noqa: F401
from .checkpoint.convert import convert
from .checkpoint.foreign.paddle_names import paddle_names
from .checkpoint.loading import load
from .checkpoint.paddle import load_paddle, to_paddle_state_dict
from .checkpoint.saving import save
from .checkpoint.to_stock import to_torch_state_dict
from .engine.average import ema_multi_avg_fn
from .errors import CheckpointError
from .optimizers.adafactor import Adafactor
from .optimizers.adagrad import Adagrad
from .optimizers.adam import Adam, AdamW
from .optimizers.ademamix import AdEMAMix
from .optimizers.elementwise import Elementwise
from .optimizers.lion import Lion
from .optimizers.muon import Muon
from .optimizers.muon_adamw import MuonAdamW
from .optimizers.prodigy import Prodigy
from .optimizers.rmsprop import RMSprop
from .optimizers.schedule_free import AdamWScheduleFree
from .optimizers.sgd import SGD
from .report.audit import Audit
from .report.history.history import History
from .report.inspect.report import Report, inspect
from .state.access import get_scale_value, set_scale_value
from .state.master_weights import master_weights
from .state.store import name_parameters
from .state.torch_state import torch_state
from .version import __version__

__all__ = [
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Audit",
    "CheckpointError",
    "Elementwise",
    "History",
    "Lion",
    "Muon",
    "MuonAdamW",
    "Prodigy",
    "RMSprop",
    "Report",
    "__version__",
    "callbacks",
    "convert",
    "ema_multi_avg_fn",
    "get_scale_value",
    "hf",
    "inspect",
    "load",
    "load_paddle",
    "master_weights",
    "name_parameters",
    "paddle_names",
    "save",
    "set_scale_value",
    "to_paddle_state_dict",
    "to_torch_state_dict",
    "torch_state",
]
