"""The names of parameters, and the flat keys that are made from them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from ..rules.base import Group

SCALE_SUFFIX = ".SCALE_VALUE"

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def buffer_key(param: str, buffer: str) -> str:
    return f"{param}_{buffer}_0"


def scale_key(param: str, moment: str) -> str:
    return buffer_key(param, moment) + SCALE_SUFFIX


def unique(names: Sequence[str]) -> list[str]:
    """The names, with repeats as `name#2`, `name#3`, ..."""
    taken, seen, result = set(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        if seen[name] > 1:
            while f"{name}#{seen[name]}" in taken:
                seen[name] += 1
            name = f"{name}#{seen[name]}"
        result.append(name)
    return result


def of_groups(groups: Sequence[Group]) -> list[str]:
    """A name for each parameter, in order. Distributed checkpointing has them as the ids."""
    names: list[str] = []
    for group in groups:
        for param, given in zip(
            group["params"], group.get("param_names", group["params"]), strict=True
        ):
            known = "param_names" in group or isinstance(param, str)
            names.append(str(given) if known else f"param_{len(names)}")
    return unique(names)


def unwrapped(name: str) -> str:
    """A name without what DDP, torch.compile and activation checkpointing put into it."""
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), last])


def _paddle_layer(module: nn.Module) -> str:
    name = type(module).__name__
    if transposed := re.fullmatch(r"ConvTranspose(\d)d", name):
        return f"conv{transposed[1]}d_transpose"
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def paddle_names(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield `(name, parameter)` as Paddle names them: `linear_0.w_0`, `linear_0.b_0`, ...

    Layers of each kind are numbered in the order in which the model registered them. A tied
    parameter appears once.
    """
    layers, seen = Counter[str](), set()
    for module in model.modules():
        params = dict(module.named_parameters(recurse=False))
        if not params:
            continue
        layer, kinds = _paddle_layer(module), Counter[str]()
        for name, param in params.items():
            kind = "b" if "bias" in name else "w"
            if param not in seen:
                seen.add(param)
                yield f"{layer}_{layers[layer]}.{kind}_{kinds[kind]}", param
            kinds[kind] += 1
        layers[layer] += 1
