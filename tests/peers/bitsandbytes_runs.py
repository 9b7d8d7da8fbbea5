"""Short runs of the real bitsandbytes, and what its own decoder makes of their state."""

import copy

import bitsandbytes as bnb
import torch

from ..helpers import params_of, randn, train
from ..takeover import SHAPES

OTHERS = {
    "AdEMAMix": {},
    "RMSprop": {"momentum": 0.9},
    "Adagrad": {},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "LAMB": {},
    "LARS": {"momentum": 0.9},
}


def decoded(state, number):
    stored = state[f"state{number}"]
    if stored.dtype != torch.uint8:
        return stored.clone()
    absmax, code = state[f"absmax{number}"], state[f"qmap{number}"]
    return bnb.functional.dequantize_blockwise(stored, absmax=absmax, code=code, blocksize=256)


def moments_of(opt):
    states = [opt.state[p] for p in params_of(opt)]
    return [{f"moment{n}": decoded(s, n) for n in (1, 2) if f"state{n}" in s} for s in states]


def record(name, shapes=SHAPES):
    """The state dict and the moments after three steps, and the weights after a fourth."""
    params = [t.requires_grad_() for t in randn(shapes)]
    opt = train(getattr(bnb.optim, name)(params, lr=0.01, betas=(0.8, 0.95), weight_decay=0.3), 3)
    result = {"optimizer": copy.deepcopy(opt.state_dict()), "moments": moments_of(opt)}
    with torch.no_grad():
        for param, start in zip(params, randn(shapes), strict=True):
            param.copy_(start)
    return result | {"weights": [p.detach() for p in params_of(train(opt, 1, first=4))]}


def other(name, suffix="", shape=(3,)):
    params = [torch.ones(shape, requires_grad=True)]
    return train(getattr(bnb.optim, name + suffix)(params, lr=0.1, **OTHERS[name]), 1).state_dict()
