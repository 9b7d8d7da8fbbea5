"""Trainer with accelerate's FSDP2, on two CPU ranks. It is here because it is slow."""

import pytest
from accelerate import DistributedType, FullyShardedDataParallelPlugin

import lowprec_optim as lp

from ..distributed.conftest import stop_ranks  # noqa: F401
from ..distributed.ranks import on_ranks
from ..distributed.sharding import assert_identical, everything
from ..distributed.test_trainer import as_torchrun_sets_it
from ..integrations.test_hf import finish, logged_norms, trainer


def sharded(folder, settings, **options):
    """accelerate turns FSDP on only for GPUs, so that is done here."""
    run = trainer(folder, settings)
    state, run.is_fsdp_enabled = run.accelerator.state, True
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    if options:
        lp.hf.enable(run, **options)
    return run


@on_ranks(2)
def test_resuming_and_stepping_in_backward_change_no_bit(tmp_path):
    settings = {"max_grad_norm": 0, "gradient_accumulation_steps": 2}
    with as_torchrun_sets_it():
        opt = finish(sharded(tmp_path, settings, moment_dtype="fp16"))
        assert opt.param_groups[0]["params"][0].device_mesh.size() == 2
        assert "model.embed_tokens.weight_moment1_0.SCALE_VALUE" in opt.state_dict()
        again = sharded(tmp_path / "again", settings, moment_dtype="fp16", step_in_backward=True)
        assert_identical(everything(finish(again, tmp_path / "checkpoint-3")), everything(opt))


@on_ranks(2)
def test_the_logged_norm_is_that_of_all_shards(tmp_path):
    settings, norms = {"max_grad_norm": 0.1, "save_strategy": "no"}, []
    with as_torchrun_sets_it():
        for options in ({}, {"clip_in_step": True}):
            finish(run := sharded(tmp_path, settings, **options))
            norms.append(logged_norms(run))
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
