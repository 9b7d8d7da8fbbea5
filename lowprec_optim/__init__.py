"""PyTorch optimizers that keep their moments in fp16 or bf16, with one scale per tensor.

Only the names below are public.
"""

from . import hf
from .checkpoint.converting import convert
from .checkpoint.names import paddle_names
from .errors import CheckpointError
from .optimizers.adafactor import Adafactor
from .optimizers.adam import Adam, AdamW
from .optimizers.export import master_weights, name_parameters, to_torch_state_dict
from .optimizers.lion import Lion
from .optimizers.muon import Muon
from .optimizers.paddle import load_paddle, to_paddle_state_dict
from .optimizers.rmsprop import RMSprop
from .optimizers.saving import load, save
from .optimizers.scale_values import get_scale_value, set_scale_value
from .optimizers.sgd import SGD
from .report.history import History
from .report.inspection import Report, inspect
from .version import __version__

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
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
