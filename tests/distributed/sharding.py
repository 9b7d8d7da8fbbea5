"""Sharded models, and comparing their optimizers across ranks."""

import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import lowprec_optim as lp

from ..helpers import params_of, randn, stored, training


@functools.cache
def mesh(*shape):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def plain_model(dtype=torch.float32):
    """On two ranks the second layer's shards are uneven, and one of the last layer's is empty."""
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 7), nn.Tanh(), nn.Linear(7, 1)]
    return nn.Sequential(*layers).to(dtype)


def sharded_model(dtype=torch.float32):
    return fully_shard(plain_model(dtype), mesh=mesh())


def adamw(model, **options):
    return lp.AdamW(model.named_parameters(), **{"lr": 0.01, "moment_dtype": "fp16", **options})


def pair(make=sharded_model, steps=0, **options):
    model = make()
    return model, fit(model, adamw(model, **options), steps)


def fit(model, opt, steps, first=1, batch=None):
    """Train on data that depends only on the step's number and the rank."""
    batch = (dist.get_rank() if dist.is_initialized() else 0) if batch is None else batch
    for number in range(first, first + steps):
        (x,) = randn([(4, 6)], seed=100 * number + batch)
        training(opt).zero_grad()
        (model(x.to(params_of(opt)[0].dtype)) - 1).square().mean().backward()
        opt.step()
    opt.zero_grad()
    return opt


def like(tensor, param):
    tensor = tensor.to(param.dtype, copy=True)
    if not isinstance(param, DTensor):
        return tensor
    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)


def step(opt, grads):
    for param, grad in zip(params_of(opt), grads, strict=True):
        param.grad = like(grad, param)
    training(opt).step()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(opt):
    return [whole(param) for param in params_of(opt)]


def state(opt):
    return [{k: whole(v) for k, v in stored(opt.state.get(p, {})).items()} for p in params_of(opt)]


def moments(opt):
    if type(opt) is torch.optim.AdamW:
        return [{"moment1": s["exp_avg"], "moment2": s["exp_avg_sq"]} for s in state(opt)]
    return [{k: whole(v) for k, v in opt.moments(p).items()} for p in params_of(opt)]


def everything(opt):
    return {"weights": weights(opt), "state": state(opt), "lr": opt.param_groups[0]["lr"]}


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def assert_same_on_all_ranks(value):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    for other in gathered:
        assert_identical(value, other)


def checkpoint(model, opt, **options):
    model_state, optimizer_state = get_state_dict(model, opt, options=StateDictOptions(**options))
    return {"model": model_state, "optimizer": optimizer_state}


def install(model, opt, saved, **options):
    set_model_state_dict(model, saved["model"], options=StateDictOptions(**options))
    set_optimizer_state_dict(model, opt, saved["optimizer"], options=StateDictOptions(**options))


def save_folder(model, opt, folder, alone=False, **options):
    dcp.save(checkpoint(model, opt, **options), checkpoint_id=folder, no_dist=alone)


def load_folder(model, opt, folder, alone=False, partial=False, **options):
    saved = checkpoint(model, opt, **options)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=partial)
    dcp.load(saved, checkpoint_id=folder, planner=planner, no_dist=alone)
    install(model, opt, saved, **options)


def collectives(run):
    """The number of elements that each collective during `run()` was given, by its name."""
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    return [
        (event.name, sum(torch.Size(shape).numel() for shape in event.input_shapes))
        for event in profile.events()
        if event.name.startswith("gloo:")
    ]
