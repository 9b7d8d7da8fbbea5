"""Stand-ins for bitsandbytes' and torchao's low-bit optimizers, with their own arguments."""

import importlib
import inspect
import os
import sys
from functools import cache
from typing import Any, ClassVar

import torch

from ...optimizers.adagrad import Adagrad
from ...optimizers.adam import Adam, AdamW
from ...optimizers.ademamix import AdEMAMix
from ...optimizers.lion import Lion
from ...optimizers.rmsprop import RMSprop
from ...optimizers.settings import VARIABLE
from ...optimizers.sgd import SGD
from .stand_ins import StandIn, stand_in


class OfPeer(StandIn):
    storage_arguments: ClassVar[tuple[str, ...]]
    """They say how to store the state, and change no mathematics."""

    @classmethod
    def given(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = inspect.signature(cls.stock).bind(None, *args, **kwargs)
        bound.apply_defaults()
        return dict(list(bound.arguments.items())[1:])

    @classmethod
    def keywords(cls, given: dict[str, Any]) -> dict[str, Any]:
        same_width = "int4" if cls.stock.__name__.endswith("4bit") else "int8"
        own = {} if os.environ.get(VARIABLE, "").strip() else {"moment_dtype": same_width}
        return own | {key: given[key] for key in given if key not in cls.storage_arguments}


class OfBitsandbytes(OfPeer):
    storage_arguments = ("optim_bits", "min_8bit_size", "is_paged")

    @classmethod
    def translate(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | str:
        given = cls.given(args, kwargs)
        if not cls.stock.__name__.endswith("8bit") and given["optim_bits"] != 8:
            return ""  # It was not asked for, so there is nothing to warn of.
        # bitsandbytes ignores or refuses these, and ours would follow them.
        unfollowed = ["args", "amsgrad", "nesterov", "dampening", "centered", "lr_decay"]
        unfollowed += ["initial_accumulator_value", *["momentum"] * (cls.ours is RMSprop)]
        for key in unfollowed:
            if value := given.pop(key, None):
                return f"{key}={value!r:.40}"
        manager = sys.modules["bitsandbytes.optim"].GlobalOptimManager.get_instance()
        overrides = [*manager.pid2config.values()]
        overrides += (config for *_, config in manager.module_weight_config_triple)
        if keys := {key for config in overrides for key in config} - {*cls.storage_arguments}:
            return f"GlobalOptimManager's override of {', '.join(sorted(keys))}"
        if cls.ours is Adam:
            given["decoupled_weight_decay"] = True  # Its Adam is AdamW with another default.
        return cls.keywords(given)


class OfTorchao(OfPeer):
    storage_arguments = ("block_size", "bf16_stochastic_round")

    @classmethod
    def translate(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | str:
        return cls.keywords(cls.given(args, kwargs))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Scripts for torchao change the learning rate with `group["lr"].fill_`."""
        super().add_param_group(param_group)  # type: ignore[misc]
        if not isinstance(param_group["lr"], torch.Tensor):
            param_group["lr"] = torch.tensor(param_group["lr"], dtype=torch.float32, device="cpu")


_PAGED = {"Adam": Adam, "AdamW": AdamW, "AdEMAMix": AdEMAMix, "Lion": Lion}
_FAMILIES = _PAGED | {f"Paged{name}": ours for name, ours in _PAGED.items()}
_FAMILIES |= {"Adagrad": Adagrad, "RMSprop": RMSprop, "SGD": SGD}

LIBRARIES: dict[str, tuple[type[OfPeer], dict[str, Any]]] = {
    # A class without the suffix has 8 bits if it is given optim_bits=8, as Trainer does.
    "bitsandbytes": (
        OfBitsandbytes,
        {name + suffix: ours for name, ours in _FAMILIES.items() for suffix in ("8bit", "")},
    ),
    "torchao": (OfTorchao, {f"{c.__name__}{n}bit": c for c in (Adam, AdamW) for n in (8, 4)}),
}


@cache
def _stand_in(library: str, name: str) -> Any:
    base, classes = LIBRARIES[library]
    stock = getattr(importlib.import_module(f"{library}.optim"), name)
    if issubclass(stock, StandIn):  # That import has replaced it.
        return stock
    cls = stand_in(base, stock, classes[name], signature_of=stock)
    cls.__qualname__ = f"{library}_{name}"
    return cls


def stand_ins_of(library: str) -> list[type[StandIn]]:
    module = sys.modules[f"{library}.optim"]
    return [_stand_in(library, name) for name in LIBRARIES[library][1] if hasattr(module, name)]


def __getattr__(qualified: str) -> Any:
    """Where pickle finds these classes."""
    library, _, name = qualified.partition("_")
    if library not in LIBRARIES or name not in LIBRARIES[library][1]:
        raise AttributeError(qualified)
    return _stand_in(library, name)
