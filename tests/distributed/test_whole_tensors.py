"""Muon, Adafactor and Prodigy need more than their own shard. Against the unsharded step."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import lowprec_optim as lp

from ..family import BY_NAME
from ..helpers import error, flat, params_of, randn
from ..optimizers.test_muon_adamw import Products
from .ranks import on_ranks
from .sharding import (
    assert_identical,
    assert_same_on_all_ranks,
    collectives,
    fit,
    load_folder,
    moments,
    plain_model,
    save_folder,
    sharded_model,
    state,
    step,
    weights,
)
from .test_sharded_steps import scales, twins
from .test_two_dimensions import hybrid, tensor_parallel

NAMES = ["Muon", "Adafactor", "Prodigy"]
SHAPES = {"Muon": [(33, 47), (33, 47), (1, 9), (40, 7), (64, 128)]}
OTHER_SHAPES = [(33, 47), (1, 9), (3, 5, 2), (64, 128)]


def assert_moves_alike(sharded, unsharded, allowed):
    shapes, start = [p.shape for p in params_of(unsharded)], flat(weights(unsharded))
    for seed in range(4):
        for opt in (sharded, unsharded):
            step(opt, [g + h for g, h in zip(randn(shapes), randn(shapes, seed + 1), strict=True)])
    assert error(flat(weights(sharded)) - start, flat(weights(unsharded)) - start) < allowed
    assert_same_on_all_ranks(scales(sharded))


def check(name, placements, on=(), backend="torch", moment_dtype="fp32", **options):
    options = {"lr": None, **BY_NAME[name].options, **options, "moment_dtype": moment_dtype}
    shapes = SHAPES.get(name, OTHER_SHAPES)
    optimizers = twins(BY_NAME[name].cls, placements, on, shapes, backend=backend, **options)
    assert_moves_alike(*optimizers, 1e-4 if moment_dtype == "fp32" else 0.05)


@pytest.mark.parametrize("name", NAMES)
@on_ranks(2)
def test_uneven_and_empty_shards_step_as_the_whole(name):
    check(name, [Shard(0)], **{"slice_p": 3} if name == "Prodigy" else {})
    check(name, [Shard(1)])
    check(name, [Shard(0)], backend="numba", moment_dtype="int8")


@pytest.mark.parametrize("name", NAMES)
@on_ranks(2)
def test_collectives_do_not_grow_with_the_tensors(name):
    def count(shapes):
        options = {"lr": None, **BY_NAME[name].options}
        opt, _ = twins(BY_NAME[name].cls, shapes=shapes, backend="torch", **options)
        step(opt, randn(shapes))
        return len(collectives(lambda: step(opt, randn(shapes))))

    assert count([(6, 4)] * 2) == count([(6, 4), (5, 3), (9, 9)] * 4) <= 3


@on_ranks(2)
def test_each_matrix_is_orthogonalised_by_one_rank():
    shapes = [(4, size) for size in range(5, 11)]
    opt, _ = twins(lp.Muon, shapes=shapes, backend="torch")
    with Products() as products:
        step(opt, randn(shapes))
    assert products.count == 15 * len(shapes) // 2


@on_ranks(2)
def test_edits_under_torchs_keys_count_and_one_rank_may_read_alone():
    opt, unsharded = twins(shapes=[(6, 4)], backend="torch")
    (p,), (q,) = params_of(opt), params_of(unsharded)
    for edit in (lambda m: m.mul_(1e4), lambda m: m.data.mul_(0.5), lambda m: None):
        for each in (opt, unsharded):
            step(each, randn([(6, 4)], 1))
        if dist.get_rank() == 0:
            assert opt.state[p]["exp_avg_sq"].to_local().shape == (3, 4)
        edit(opt.state[p]["exp_avg"])
        edit(unsharded.state[q]["exp_avg"])
    opt.state[p]["exp_avg"].to_local()[:] *= dist.get_rank()
    unsharded.state[q]["exp_avg"][:3] = 0
    assert_moves_alike(opt, unsharded, 0.002)


def mixed(model):
    return lp.MuonAdamW(model, lr=0.01, moment_dtype="fp16", backend="torch")


def adafactor(model):
    return lp.Adafactor(model.named_parameters(), beta1=0.9, moment_dtype="fp16", backend="torch")


@pytest.mark.parametrize("name", NAMES)
@on_ranks(4)
def test_two_dimensions(name):
    for placements in ([Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(0)]):
        check(name, placements, (2, 2))


@pytest.mark.parametrize("build", [mixed, adafactor])
@on_ranks(4)
def test_fsdp2_steps_as_one_process_and_resumes_resharded(build, tmp_path):
    for make in (tensor_parallel, hybrid, sharded_model):
        model = make()
        assert_moves_alike(opt := build(model), build(plain_model()), 0.02)
    save_folder(model, opt, tmp_path)
    lp.save(opt, tmp_path / "file")
    lp.load(from_file := build(plain_model()), tmp_path / "file")
    load_folder(other := hybrid(), from_folder := build(other), tmp_path)
    for loaded in (from_file, from_folder):
        assert_identical(moments(loaded), moments(opt))
    assert state(fit(other, from_folder, 1))[0]["step"] == torch.tensor(5)
