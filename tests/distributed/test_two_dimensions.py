"""Meshes of 2 x 2 ranks."""

import pytest
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lowprec_optim as lp

from ..helpers import params_of, randn
from .ranks import on_ranks
from .sharding import (
    assert_identical,
    assert_same_on_all_ranks,
    collectives,
    everything,
    fit,
    load_folder,
    mesh,
    pair,
    plain_model,
    save_folder,
    sharded_model,
    state,
    step,
)
from .test_fitting import assert_clips_as_torch
from .test_sharded_steps import assert_follows, hard_gradients, scales, twins


def hybrid():
    return fully_shard(plain_model(), mesh=mesh(2, 2))


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(plain_model(), mesh(2, 2)["inner"], plan)
    return fully_shard(model, mesh=mesh(2, 2)["outer"])


every_model = pytest.mark.parametrize("make", [hybrid, tensor_parallel])


def train(model, opt, steps, first=1):
    return fit(model, opt, steps, first, batch=dist.get_rank() // 2)


@pytest.mark.parametrize(
    ("placements", "count"),
    [((Shard(0), Shard(1)), 2), ((Shard(0), Shard(0)), 2), ((Replicate(), Shard(1)), 1)],
    ids=["grid", "rows", "replicated"],
)
@pytest.mark.parametrize("backend", ["torch", "numba"])
@on_ranks(4)
def test_shards_share_scales_for_one_collective_a_dimension(placements, count, backend):
    shapes = [(33, 47), (1, 9), (1, 1)]
    sharded, unsharded = twins(placements=placements, on=(2, 2), shapes=shapes, backend=backend)
    assert_follows(sharded, unsharded, hard_gradients(shapes))
    assert len(collectives(lambda: step(sharded, randn(shapes)))) == count


@pytest.mark.parametrize(("make", "count"), [(hybrid, 1), (tensor_parallel, 2)])
@on_ranks(4)
def test_fsdp2_steps_as_one_process_does(make, count):
    (_, opt), (_, unsharded) = pair(make), pair(plain_model)
    shapes = [p.shape for p in params_of(opt)]
    assert_follows(opt, unsharded, hard_gradients(shapes))
    assert len(collectives(lambda: step(opt, randn(shapes)))) == count


@every_model
@on_ranks(4)
def test_resume_from_a_folder_and_from_a_file(tmp_path, make):
    model, opt = pair(make)
    train(model, opt, 3)
    assert_same_on_all_ranks(scales(opt))
    save_folder(model, opt, tmp_path / "folder")
    lp.save(opt, tmp_path / "file")
    for other in (plain_model, sharded_model):
        _, reader = pair(other)
        lp.load(reader, tmp_path / "file")
        assert_identical(state(reader), state(opt))
    expected = everything(train(model, opt, 3, 4))
    for from_file in (False, True):
        new_model, new = pair(make)
        load_folder(new_model, new, tmp_path / "folder")
        if from_file:
            new.state.clear()
            lp.load(new, tmp_path / "file")
        assert_identical(everything(train(new_model, new, 3, 4)), expected)


@every_model
@on_ranks(4)
def test_a_failure_reaches_the_far_corner(tmp_path, make):
    model, opt = pair(make)
    lp.save(train(model, opt, 1), tmp_path / "file")
    before = everything(train(model, opt, 1))
    with pytest.raises(FileNotFoundError, match="absent"):
        lp.load(opt, tmp_path / ("absent" if dist.get_rank() == 3 else "file"))
    with pytest.raises(FileNotFoundError, match="absent"):
        lp.save(opt, tmp_path / "absent" / "file")
    assert_identical(everything(opt), before)


@on_ranks(4)
def test_the_gradient_norm_counts_each_element_once():
    assert_clips_as_torch(list(hybrid().parameters()), 3.0, reductions=1)
    assert_clips_as_torch(list(tensor_parallel().parameters()), 3.0, reductions=2)
