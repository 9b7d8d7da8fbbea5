"""PyTorch optimizers that keep their moments in 8 or 16 bits, with editable scales.

Only the names below are public.
"""

from . import callbacks, hf
from .checkpoint.convert import convert
from .checkpoint.live import load, save
from .errors import CheckpointError
from .interop.paddle import load_paddle, to_paddle_state_dict
from .interop.paddle_names import paddle_names
from .interop.torch import master_weights, name_parameters, to_torch_state_dict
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
from .report.history import History
from .report.inspection import Report, inspect
from .state.expanded import torch_state
from .state.scale_values import get_scale_value, set_scale_value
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
