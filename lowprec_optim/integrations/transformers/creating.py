"""Having a Trainer create our optimizer, from the param groups that it would give its own."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer
from transformers.training_args import OptimizerNames

from ...optimizers.base import Optimizer
from ...optimizers.muon_adamw import MuonAdamW
from ...state.store import is_ours, store_of
from . import arguments


@contextmanager
def overriding(target: object, **attributes: Any) -> Iterator[None]:
    """Give an object some attributes of its own for a while."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _names(trainer: Any, model: nn.Module) -> dict[Tensor, str]:
    """Those in the model, and else those in the trainer's other modules, such as a loss."""
    modules = {"": model}
    for attribute, value in vars(trainer).items():
        members = value.items() if isinstance(value, dict) else ()
        modules |= {f"{attribute}.{key}": m for key, m in members if isinstance(m, nn.Module)}
        modules |= {attribute: value} if isinstance(value, nn.Module) else {}
    names: dict[Tensor, str] = {}
    for prefix, module in modules.items():
        for name, param in module.named_parameters(prefix):
            names.setdefault(param, name)
    return names


def _split_for_muon(params: Any, model: nn.Module) -> list[dict[str, Any]]:
    """Split each group as `MuonAdamW` splits the model. What is not in the model goes to AdamW."""
    params = list(params)
    groups = params if params and isinstance(params[0], dict) else [{"params": params}]
    groups = [{**group, "params": list(group["params"])} for group in groups]
    of_muon = [group for group in MuonAdamW(model).param_groups if group["use_muon"]]
    marks = {param: (True, group["flatten"]) for group in of_muon for param in group["params"]}
    parts = []
    for use_muon, flatten in ((True, False), (False, False), (True, True)):
        for group in groups:
            kind = use_muon, flatten
            if members := [p for p in group["params"] if marks.get(p, (False, False)) == kind]:
                parts.append({**group, "params": members, "use_muon": use_muon, "flatten": flatten})
    return parts


def _splitting(cls: type[Optimizer], model: nn.Module) -> type[Optimizer]:
    """A class whose call makes a `cls` from groups that do not say which algorithm they are for.

    It has to be a class of optimizer, since Trainer gives any other callable no groups.
    """

    def create(_: type, params: Any, **settings: Any) -> Optimizer:
        return cls(_split_for_muon(params, model), **settings)

    return type(cls.__name__, (cls,), {"__new__": create})


@dataclass
class Creator:
    """Stands in for a trainer's `create_optimizer`, and changes the class, storage and names."""

    trainer: Any
    create: Callable[..., Any]
    """The method that it stands in for."""
    cls: type[Optimizer] | None
    options: Mapping[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer, given = self.trainer, next(iter((*args, *kwargs.values())), None)
        if trainer.optimizer is not None:
            return self.create(*args, **kwargs)
        model = given if isinstance(given, nn.Module) else trainer.model
        choose = partial(self._choose, trainer.get_optimizer_cls_and_kwargs)
        # Trainer writes this setting into the groups, where it would beat the optimizer's own.
        decay = self.options.get("weight_decay", trainer.args.weight_decay)
        with (
            overriding(trainer, optimizer_cls_and_kwargs=None, get_optimizer_cls_and_kwargs=choose),
            overriding(trainer.args, weight_decay=decay),
        ):
            result = self.create(*args, **kwargs)
        made: Any = trainer.optimizer
        if is_ours(made) and "param_names" not in made.param_groups[0]:
            store_of(made).set_names(_names(trainer, model))
        return result

    def _choose(
        self, original: Callable[..., Any], args: Any, model: nn.Module | None = None
    ) -> tuple[type[Optimizer], dict[str, Any]]:
        """Stands in for `get_optimizer_cls_and_kwargs`."""
        model = self.trainer.model if model is None else model
        changes = self._changes_by_subclass(original, args, model)
        cls, settings = arguments.resolve(args, self.cls, {**changes, **self.options})
        return (_splitting(cls, model) if issubclass(cls, MuonAdamW) else cls), settings

    def _changes_by_subclass(
        self, original: Callable[..., Any], args: Any, model: Any
    ) -> dict[str, Any]:
        """The settings that a subclass changes or adds, such as its own param groups."""
        # With this optimizer, neither call needs another package to be installed.
        args = copy.copy(args)
        args.optim, args.optim_args = OptimizerNames.ADAMW_TORCH, None
        usual_class, usual = Trainer.get_optimizer_cls_and_kwargs(args, model)
        own_class, own = original(args, model)
        if own_class is not usual_class and self.cls is None:
            raise ValueError(
                f"{type(self.trainer).__name__} chooses its own optimizer, {own_class!r:.100}, "
                "whatever args.optim is. Name the class of ours that is to replace it."
            )
        return {key: value for key, value in own.items() if key not in usual or value != usual[key]}
