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
from ...report import bitsandbytes
from . import reporting
from .stand_ins import StandIn, stand_in

_METHODS = {"fill_qmap", "get_config", "get_state_buffer", "init_state", "update_step"}
"""The methods through which bitsandbytes steps. Our step calls none of them."""
_ATTRIBUTES = {"args", "name2qmap", "non_castable_tensor_keys", "optimizer_name", "page_mng"}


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


def _manager() -> Any:
    return sys.modules["bitsandbytes.optim"].GlobalOptimManager.get_instance()


class OfBitsandbytes(OfPeer):
    storage_arguments = bitsandbytes.STORAGE
    initialized, is_paged = True, False

    @classmethod
    def translate(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | str:
        given = cls.given(args, kwargs)
        if not cls.stock.__name__.endswith("8bit") and given["optim_bits"] != 8:
            return ""  # It was not asked for, so there is nothing to warn of.
        for subclass in cls.__mro__[: cls.__mro__.index(OfBitsandbytes)]:
            members = vars(subclass)
            codes = (getattr(inspect.unwrap(m), "__code__", None) for m in members.values())
            named = {name for code in filter(None, codes) for name in code.co_names}
            if used := sorted(_METHODS & {*members, *named}):
                return f"{subclass.__name__}'s use of {used[0]}"
        for key, usual in bitsandbytes.VARIANTS.items():
            if (value := given.pop(key, usual)) != usual:
                return f"{key}={value!r:.40}"
        # bitsandbytes ignores or refuses these, and ours would follow them.
        unfollowed = ["args", "amsgrad", "nesterov", "dampening", "centered", "lr_decay"]
        unfollowed += ["initial_accumulator_value", *["momentum"] * (cls.ours is RMSprop)]
        for key in unfollowed:
            if value := given.pop(key, None):
                return f"{key}={value!r:.40}"
        manager = _manager()
        overrides = [*manager.pid2config.values()]
        overrides += (config for *_, config in manager.module_weight_config_triple)
        if keys := {key for config in overrides for key in config} - {*cls.storage_arguments}:
            return f"GlobalOptimManager's override of {', '.join(sorted(keys))}"
        if cls.ours is Adam:
            given["decoupled_weight_decay"] = True  # Its Adam is AdamW with another default.
        if isinstance(given.get("betas"), str):
            given["betas"] = tuple(map(float, given["betas"].strip("() ").split(",")))
        return cls.keywords(given)

    def __getattr__(self, name: str) -> Any:
        """The rest of bitsandbytes' interface. After a fallback, its own class answers first."""
        if name == "mng":
            return _manager()
        if name in ("to_gpu", "prefetch_state"):
            return lambda *_: None  # Our state is always where its weight is.
        if name == "check_overrides":
            return self._before_update
        if name in _METHODS | _ATTRIBUTES:
            raise AttributeError(
                f"bitsandbytes' {name} belongs to its own kernels, which lowprec-optim has "
                "replaced. Leave bitsandbytes out of --replace."
            )
        return object.__getattribute__(self, name)

    def _before_update(self) -> None:
        """bitsandbytes looks for overrides at each step, so they may follow the constructor."""
        for key, value in () if self.origin else bitsandbytes.overrides(self.param_groups):
            if key not in self.storage_arguments:
                raise RuntimeError(
                    f"GlobalOptimManager's override of {key} came after lowprec-optim had replaced "
                    "the optimizer. Register it before the optimizer is made, or use a param group."
                )
            if (key, value) != ("optim_bits", 8):
                reporting.warn(
                    f"GlobalOptimManager's override of {key}={value!r:.40} is ignored. A param "
                    "group can have its own moment_dtype."
                )

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """bitsandbytes can put off the move until its next step. Ours moves the state at once."""
        options = {"move_to_device": False} if self.origin and not move_to_device else {}
        super().load_state_dict(state_dict, **options)  # type: ignore[misc]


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
