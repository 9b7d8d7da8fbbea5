"""PyTorch optimizers that keep their moments in fp16 or bf16, with one scale per tensor.

Only the names below are public.
"""

from . import hf
from .checkpoint.convert import convert
from .checkpoint.live import load, save
from .errors import CheckpointError
from .interop.paddle import load_paddle, to_paddle_state_dict
from .interop.paddle_names import paddle_names
from .interop.torch import master_weights, name_parameters, to_torch_state_dict
from .optimizers.adafactor import Adafactor
from .optimizers.adam import Adam, AdamW
from .optimizers.lion import Lion
from .optimizers.muon import Muon
from .optimizers.rmsprop import RMSprop
from .optimizers.sgd import SGD
from .report.audit import Audit
from .report.history import History
from .report.inspection import Report, inspect
from .state.scale_values import get_scale_value, set_scale_value
from .version import __version__

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "Audit",
    "CheckpointError",
    "History",
    "Lion",
    "Muon",
    "RMSprop",
    "Report",
    "__version__",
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
]
