"""Hugging Face's Trainer on two ranks."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import fully_shard

from ..helpers import assert_same, error, snapshot, weights
from ..integrations.test_hf import enabled, finish, logged_norms, trainer
from .ranks import on_ranks
from .sharding import mesh


@contextmanager
def as_torchrun_sets_it():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, ranks | {"MASTER_ADDR": "127.0.0.1"}):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@on_ranks(2)
def test_replicas_agree_clip_as_trainer_does_and_resume_exactly(tmp_path):
    settings, options = {"max_grad_norm": 0.1}, {"moment_dtype": "fp16", "clip_in_step": True}
    with as_torchrun_sets_it():
        stock = trainer(tmp_path / "stock", settings)
        start, expected = weights(stock.create_optimizer()), weights(finish(stock))
        opt = finish(run := enabled(tmp_path, settings, **options))
        assert type(run.model_wrapped).__name__ == "DistributedDataParallel"
        assert error(weights(opt) - start, expected - start) < 2e-3
        assert logged_norms(run) == pytest.approx(logged_norms(stock), rel=1e-3)
        dist.all_gather_object(replicas := [None, None], snapshot(opt))
        assert_same(*replicas)
        again = enabled(tmp_path / "again", settings, **options)
        assert_same(finish(again, tmp_path / "checkpoint-3"), opt)
        with pytest.raises(ValueError, match="DDP averages the gradients after backward"):
            enabled(tmp_path, {"max_grad_norm": 0}, step_in_backward=True)


@on_ranks(2)
def test_the_groups_follow_trainers_where_only_some_parameters_are_sharded(tmp_path):
    with as_torchrun_sets_it():
        groups = []
        for run in (trainer(tmp_path), enabled(tmp_path)):
            fully_shard(run.model.model.layers[0], mesh=mesh())
            names = {param: name for name, param in run.model.named_parameters()}
            made = run.create_optimizer().param_groups
            groups.append([(g["weight_decay"], [names[p] for p in g["params"]]) for g in made])
        assert (groups[1], len(groups[1])) == (groups[0], 4)
