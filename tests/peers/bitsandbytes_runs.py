"""Short runs of the real bitsandbytes, and what its own decoder makes of their state."""

import copy

import bitsandbytes as bnb
import torch

from ..helpers import params_of, randn, train
from ..takeover import SHAPES

OTHERS = {
    "RMSprop": {"momentum": 0.9},
    "Adagrad": {},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "LAMB": {},
    "LARS": {"momentum": 0.9},
}


def decoded(stored, absmax, code):
    if stored.dtype != torch.uint8:
        return stored.clone()
    if absmax.ndim == 2:
        return torch.stack([decoded(*each, code) for each in zip(stored, absmax, strict=True)])
    return bnb.functional.dequantize_blockwise(stored, absmax=absmax, code=code, blocksize=256)


def moments_of(state, param):
    found = {
        f"moment{n}": decoded(*(state.get(f"{key}{n}") for key in ("state", "absmax", "qmap")))
        for n in (1, 2)
        if f"state{n}" in state
    }
    if found["moment1"].shape == param.shape:
        return found
    return {**dict(zip(("moment1", "slow_mean"), found.pop("moment1"), strict=True)), **found}


def record(name, shapes=SHAPES):
    """The state dict and the moments after three steps, and the weights after a fourth."""
    params = [t.requires_grad_() for t in randn(shapes)]
    betas = (0.8, 0.95, 0.99) if "AdEMAMix" in name else (0.8, 0.95)
    opt = train(getattr(bnb.optim, name)(params, lr=0.01, betas=betas, weight_decay=0.3), 3)
    moments = [moments_of(opt.state[param], param) for param in params]
    result = {"optimizer": copy.deepcopy(opt.state_dict()), "moments": moments}
    with torch.no_grad():
        for param, start in zip(params, randn(shapes), strict=True):
            param.copy_(start)
    return result | {"weights": [p.detach() for p in params_of(train(opt, 1, first=4))]}


def other(name, suffix="", shape=(3,)):
    params = [torch.ones(shape, requires_grad=True)]
    return train(getattr(bnb.optim, name + suffix)(params, lr=0.1, **OTHERS[name]), 1).state_dict()
