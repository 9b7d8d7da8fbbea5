"""From `TrainingArguments` to one of our classes and its arguments."""

import ast
import inspect
import os
import re
import warnings
from typing import Any

from ...formats import registry
from ...optimizers.adafactor import Adafactor
from ...optimizers.adagrad import Adagrad
from ...optimizers.adam import AdamW
from ...optimizers.ademamix import AdEMAMix
from ...optimizers.base import Optimizer
from ...optimizers.lion import Lion
from ...optimizers.rmsprop import RMSprop
from ...optimizers.schedule_free import AdamWScheduleFree
from ...optimizers.settings import VARIABLE
from ...optimizers.sgd import SGD

_NAMES: dict[type[Optimizer], str] = {
    AdamW: "adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_anyprecision "
    "adamw_torch_4bit adamw_torch_8bit adamw_8bit adamw_bnb_8bit paged_adamw_8bit "
    "paged_adamw_32bit",
    AdamWScheduleFree: "schedule_free_adamw",
    AdEMAMix: "ademamix ademamix_8bit paged_ademamix_8bit paged_ademamix_32bit",
    Adafactor: "adafactor",
    Adagrad: "adagrad",
    Lion: "lion_8bit lion_32bit paged_lion_8bit paged_lion_32bit",
    RMSprop: "rmsprop rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit",
    SGD: "sgd",
}
CLASSES = {name: cls for cls, names in _NAMES.items() for name in names.split()}
"""The values of `args.optim` whose algorithm we have."""

_OF_BITSANDBYTES = re.compile("32bit|bnb|ademamix")
_OTHERS_STORAGE = (
    "block_size",
    "bf16_stochastic_round",
    "use_kahan_summation",
    "momentum_dtype",
    "variance_dtype",
    "compensation_buffer_dtype",
)
"""Keys of `optim_args` that only say how another library stores its state."""
_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _WORDS.get(text.lower(), text)


def _parse(optim_args: str | None) -> dict[str, Any]:
    """Trainer's "key=value,key=value"."""
    pairs = [item.split("=") for item in (optim_args or "").replace(" ", "").split(",") if item]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"Invalid optim_args: {optim_args!r}. Write 'key=value,key=value'.")
    return {key: _value(value) for key, value in pairs if key not in _OTHERS_STORAGE}


def _parameters(cls: type) -> dict[str, Any]:
    """The defaults of a class's arguments, and of those that it passes on to its base."""
    found = inspect.signature(cls).parameters.values()
    passes_on = any(each.kind is each.VAR_KEYWORD for each in found)
    return (_parameters(cls.__mro__[1]) if passes_on else {}) | {p.name: p.default for p in found}


def _from_trainer(args: Any, cls: type[Optimizer], given: dict[str, Any]) -> dict[str, Any]:
    """What Trainer passes to such an optimizer. `given` is the parsed `optim_args`."""
    takes = _parameters(cls)
    settings = {"lr": args.learning_rate}
    if args.weight_decay or "weight_decay" in takes:
        settings["weight_decay"] = args.weight_decay
    if isinstance(takes.get("betas"), tuple):
        betas = (args.adam_beta1, args.adam_beta2, *takes["betas"][2:])
        settings["betas"] = tuple(given.pop(f"beta{n}", beta) for n, beta in enumerate(betas, 1))
        if "eps" in takes:
            settings["eps"] = args.adam_epsilon
    if issubclass(cls, Adafactor):
        settings |= {"scale_parameter": False, "relative_step": False}
    if issubclass(cls, AdamWScheduleFree):
        settings["warmup_steps"] = args.warmup_steps
    if given.pop("weight_decay", args.weight_decay) != args.weight_decay:
        warnings.warn(
            "As in Trainer, weight_decay in optim_args has no effect. Set args.weight_decay.",
            stacklevel=2,
        )
    if unknown := sorted(given.keys() - takes.keys()):
        raise ValueError(f"optim_args has {unknown}, which lp.{cls.__name__} does not take.")
    return settings | given


def _moment_dtype_of(name: str) -> str | None:
    if not (bits := re.search(r"(?<!\d)\dbit", name)):
        return "fp32" if _OF_BITSANDBYTES.search(name) else None
    return registry.canonical(bits[0])


def resolve(
    args: Any, cls: type[Optimizer] | None, options: dict[str, Any]
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The class, and all its arguments but the parameters."""
    name = str(getattr(args.optim, "value", args.optim))
    if cls is None and (cls := CLASSES.get(name)) is None:
        raise ValueError(
            f"lowprec_optim does not have the algorithm of optim={name!r}. Pass one of its "
            f"classes, or choose from {', '.join(CLASSES)}."
        )
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"Expected a class of lowprec_optim, such as lp.AdamW, not {cls!r:.100}.")
    settings = _from_trainer(args, cls, _parse(args.optim_args)) | options
    if settings.get("moment_dtype") is None and not os.environ.get(VARIABLE, "").strip():
        settings["moment_dtype"] = _moment_dtype_of(name)
    return cls, settings
