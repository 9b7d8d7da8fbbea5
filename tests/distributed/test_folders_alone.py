"""A distributed checkpoint folder, read by one process that has no model."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import lowprec_optim as lp
from lowprec_optim.checkpoint import folder as folders

from ..helpers import error, flat
from .ranks import on_ranks
from .sharding import (
    adamw,
    assert_identical,
    checkpoint,
    collectives,
    fit,
    moments,
    pair,
    plain_model,
    save_folder,
    sharded_model,
    state,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def in_groups(params):
    params = list(params)
    return [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.0}]


@pytest.mark.parametrize("flatten", [False, True])
@on_ranks(2)
def test_a_folder_of_ours_reads_as_the_live_state(tmp_path, flatten):
    model, opt = pair(steps=3)
    save_folder(model, opt, tmp_path / "folder", flatten_optimizer_state_dict=flatten)
    lp.save(opt, tmp_path / "live")
    expected = state(opt)

    def alone():
        tables = [str(lp.inspect(tmp_path / name)).splitlines() for name in ("folder", "live")]
        rows = [[line for line in table if "weight" in line] for table in tables]
        assert rows[0] == rows[1] != []
        lp.convert(tmp_path / "folder", tmp_path / "file", "fp16")
        _, single = pair(plain_model)
        lp.load(single, tmp_path / "file")
        assert_identical(state(single), expected)

    if dist.get_rank() == 1:
        assert collectives(alone) == []


@pytest.mark.parametrize("flatten", [False, True])
@on_ranks(2)
def test_a_run_with_torchs_adamw_switches_over(tmp_path, flatten):
    model, new_model = sharded_model(), sharded_model()
    stock = fit(model, torch.optim.AdamW(in_groups(model.parameters()), lr=0.02), 3)
    save_folder(model, stock, tmp_path / "folder", flatten_optimizer_state_dict=flatten)
    if dist.get_rank() == 0:
        lp.convert(tmp_path / "folder", tmp_path / "file", "fp16")
    dist.barrier()
    dcp.load({"model": new_model.state_dict()}, checkpoint_id=tmp_path / "folder")
    new = lp.AdamW(in_groups(new_model.named_parameters()), moment_dtype="fp16")
    lp.load(new, tmp_path / "file")
    assert [(g["lr"], g["weight_decay"]) for g in new.param_groups] == [(0.02, 0.01), (0.02, 0.0)]
    torch.testing.assert_close(moments(new), moments(stock), rtol=2**-9, atol=1e-9)
    start = flat(weights(stock))
    expected = flat(weights(fit(model, stock, 5, 4))) - start
    assert error(flat(weights(fit(new_model, new, 5, 4))) - start, expected) < 2e-3


def saved(folder):
    model = plain_model()
    opt = fit(model, adamw(model, backend="torch"), 2)
    save_folder(model, opt, folder, alone=True)
    return model, opt


def test_an_optimizers_own_state_dict_in_a_folder_keeps_an_edited_scale(tmp_path):
    model, opt = saved(tmp_path / "unused")
    edited = {**opt.state_dict(), "0.bias_moment1_0.SCALE_VALUE": 0.75}
    dcp.save({"app": {"optimizer": edited}}, checkpoint_id=tmp_path / "folder", no_dist=True)
    lp.convert(tmp_path / "folder", tmp_path / "file", "fp16")
    new = adamw(model)
    lp.load(new, tmp_path / "file")
    opt.load_state_dict(edited)
    assert_identical(state(new), state(opt))


def test_a_folder_without_exactly_one_optimizer_is_refused(tmp_path):
    both = checkpoint(*saved(tmp_path / "unused"))
    for contents, message in [
        ({"model": both["model"]}, "holds no optimizer"),
        ({"a": both["optimizer"], "b": both["optimizer"]}, r"several.*\['a'\], \['b'\]"),
    ]:
        folder = tmp_path / "-".join(contents)
        dcp.save(contents, checkpoint_id=folder, no_dist=True)
        with pytest.raises(lp.CheckpointError, match=message):
            folders.read(folder)
    with pytest.raises(FileNotFoundError, match=r"no '\.metadata'"):
        folders.read(tmp_path)


def drop_a_shard(path):
    metadata = pickle.loads(path.read_bytes())
    metadata.state_dict_metadata["optimizer.state.0.bias.moment1"].chunks.clear()
    path.write_bytes(pickle.dumps(metadata))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (".metadata", cut, "cut short or damaged"),
        (".metadata", drop_a_shard, "lacks some shards of .*0.bias.moment1"),
        ("__0_0.distcp", cut, "distcp. is cut short"),
        ("__0_0.distcp", lambda path: path.unlink(), "cannot be read.*distcp"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, damage, message):
    saved(tmp_path / "folder")
    damage(tmp_path / "folder" / name)
    with pytest.raises(lp.CheckpointError, match=message):
        lp.convert(tmp_path / "folder", tmp_path / "file", "bf16")
    assert not (tmp_path / "file").exists()
