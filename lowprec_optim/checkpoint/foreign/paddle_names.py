"""The names that Paddle gives to parameters."""

import re
from collections import Counter
from collections.abc import Iterator

from torch import nn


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
