"""8-bit moments on meshes of 2 x 2 ranks."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lowprec_optim as lp

from .ranks import on_ranks
from .sharding import assert_same_on_all_ranks, everything, mesh
from .test_int8 import assert_steps_and_resumes, blocked, plain, train


def hybrid():
    return fully_shard(plain(), mesh=mesh(2, 2))


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    return fully_shard(
        parallelize_module(plain(), mesh(2, 2)["inner"], plan), mesh=mesh(2, 2)["outer"]
    )


@pytest.mark.parametrize("make", [hybrid, tensor_parallel])
@on_ranks(4)
def test_two_dimensions(tmp_path, make):
    assert_steps_and_resumes(make, tmp_path)


@on_ranks(4)
def test_replicas_of_a_shard_agree():
    param = distribute_tensor(torch.zeros(33, 130), mesh(2, 2), [Replicate(), Shard(0)])
    opt = train(lp.AdamW([param.requires_grad_()], moment_dtype="int8"), 3)
    assert all(blocked(opt))
    assert_same_on_all_ranks(everything(opt))
