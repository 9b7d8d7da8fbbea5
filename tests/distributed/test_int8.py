"""8-bit and 4-bit moments on shards."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import lowprec_optim as lp

from ..helpers import error, flat, params_of, randn
from .ranks import on_ranks
from .sharding import (
    adamw,
    assert_identical,
    assert_same_on_all_ranks,
    checkpoint,
    collectives,
    everything,
    install,
    load_folder,
    mesh,
    moments,
    save_folder,
    state,
    step,
    weights,
)


def plain():
    """On two ranks the second weight's shards are uneven, and one of the third's is empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(130, 64), nn.Linear(256, 33), nn.Linear(4100, 1))


def sharded():
    return fully_shard(plain(), mesh=mesh())


def train(opt, steps, first=1):
    for number in range(first, first + steps):
        step(opt, randn([p.shape for p in params_of(opt)], number))
    opt.zero_grad()
    return opt


def pair(make, steps=0, **options):
    model = make()
    return model, train(adamw(model, **{"moment_dtype": "int8", **options}), steps)


def blocked(opt):
    return ["moment2_block_min" in opt.state[p] for p in params_of(opt)]


def assert_steps_and_resumes(make, folder, moment_dtype="int8", **options):
    options["moment_dtype"], allowed = moment_dtype, {"int8": 0.01, "int4": 0.12}[moment_dtype]
    (model, opt), (_, exact) = pair(make, 3, **options), pair(plain, 3, moment_dtype="fp32")
    assert blocked(opt) == [True, False] * 3
    start = flat(plain().parameters())
    assert error(flat(weights(opt)) - start, flat(weights(exact)) - start) < allowed
    assert_same_on_all_ranks(everything(opt))
    save_folder(model, opt, folder / "folder")
    lp.save(opt, folder / "file")
    for other in (plain, sharded):
        (new_model, new), (_, reader) = (pair(other, **options) for _ in "ab")
        load_folder(new_model, new, folder / "folder", alone=other is plain)
        lp.load(reader, folder / "file")
        assert_identical([moments(new), moments(reader)], [moments(opt)] * 2)
    assert lp.inspect(opt).to_records() == lp.inspect(folder / "file").to_records()
    expected = everything(train(opt, 2, 4))
    for from_file in (False, True):
        new_model, new = pair(make, **options)
        load_folder(new_model, new, folder / "folder")
        if from_file:
            new.state.clear()
            lp.load(new, folder / "file")
        assert_identical(everything(train(new, 2, 4)), expected)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("moment_dtype", ["int8", "int4"])
@on_ranks(2)
def test_uneven_and_empty_shards(tmp_path, backend, moment_dtype):
    assert_steps_and_resumes(sharded, tmp_path, moment_dtype, backend=backend)


@pytest.mark.parametrize("moment_dtype", ["int8", "int4"])
@on_ranks(2)
def test_one_process_to_two_ranks(tmp_path, moment_dtype):
    single_model, single = pair(plain, 3, moment_dtype=moment_dtype)
    if dist.get_rank() == 0:
        save_folder(single_model, single, tmp_path, alone=True)
    dist.barrier()
    load_folder(*(new := pair(sharded, moment_dtype=moment_dtype)), tmp_path)
    assert_identical(everything(new[1]), everything(single))


@on_ranks(2)
def test_full_state_dicts():
    model, opt = pair(sharded, 3)
    for options in ({}, {"broadcast_from_rank0": True}):
        saved = checkpoint(model, opt, full_state_dict=True, cpu_offload=bool(options))
        install(*(new := pair(sharded)), saved, full_state_dict=True, **options)
        assert_identical(everything(new[1]), everything(opt))


@on_ranks(2)
def test_blocks_need_no_collective():
    model = fully_shard(nn.Linear(130, 64, bias=False), mesh=mesh())
    opt = train(adamw(model, moment_dtype="int8"), 1)
    assert collectives(lambda: step(opt, randn([(64, 130)]))) == []


@on_ranks(2)
def test_changing_format_and_watching_on_shards():
    (_, opt), (_, single) = pair(sharded, 2, moment_dtype="fp32"), pair(plain)
    for moment_dtype in ("int8", "fp16", "int4", "int8"):
        single.param_groups[0]["moment_dtype"] = opt.param_groups[0]["moment_dtype"] = moment_dtype
        opt.load_state_dict(opt.state_dict())
        single.load_state_dict({**opt.state_dict(), "state": dict(enumerate(state(opt)))})
        assert blocked(opt) == [moment_dtype != "fp16", False] * 3
        assert_identical(moments(opt), moments(single))
        with lp.History(opt) as history:
            train(opt, 1)
        peak = float(moments(opt)[4]["moment1"].abs().max())
        assert history.scalars()["absmax/2.weight/moment1"] == pytest.approx(peak)


@on_ranks(2)
def test_shards_that_would_cut_a_block_keep_fp16_and_meet_blocks_through_a_file(tmp_path):
    shapes, dims = [(64, 130), (8192,), (64, 256), (16, 4, 64)], [1, 0, 1, 1]
    whole = [t.requires_grad_() for t in randn(shapes)]
    parts = [distribute_tensor(t, mesh(), [Shard(d)]) for t, d in zip(whole, dims, strict=True)]
    opt, single = (train(lp.AdamW(each, moment_dtype="int8"), 2) for each in (parts, whole))
    assert blocked(opt) == [False, False, True, True] and all(blocked(single))
    assert lp.inspect(opt).to_records()[0]["why_not_int8"] == "shards would cut a block"
    for source, destination in ((single, opt), (opt, single)):
        if source is opt or dist.get_rank() == 0:
            lp.save(source, tmp_path / "file")
        dist.barrier()
        lp.load(destination, tmp_path / "file")
        for ours, theirs in zip(moments(destination), moments(source), strict=True):
            assert all(error(ours[key], theirs[key]) < 2e-3 for key in ours)
        assert_identical(moments(opt)[2:], moments(single)[2:])


@on_ranks(2)
def test_damage_in_one_shard_stops_all_ranks():
    _, opt = pair(sharded, 1)
    saved, before = opt.state_dict(), everything(opt)
    numbers = saved["state"][0]["moment2_block_min"].clone()
    if dist.get_rank() == 1:
        numbers.to_local()[0, 0] = torch.nan
    saved["state"][0] = {**saved["state"][0], "moment2_block_min": numbers}
    with pytest.raises(lp.CheckpointError, match="moment2_block_min"):
        opt.load_state_dict(saved)
    assert_identical(everything(opt), before)


def of_format(name, steps=0):
    if name != "stock":
        options = {"amsgrad": True} if name == "amsgrad" else {"moment_dtype": name}
        return pair(sharded, steps, backend="torch", **options)
    model = sharded()
    return model, train(torch.optim.AdamW(model.named_parameters()), steps)


@pytest.mark.parametrize("other", ["stock", "fp32", "fp16", "bf16", "int4", None, "amsgrad"])
@on_ranks(2)
def test_a_folder_of_another_format_loads_rightly_or_not_at_all(tmp_path, other):
    runs = {name: of_format(name, 3) for name in ("int8", other)}
    for name, run in runs.items():
        save_folder(*run, tmp_path / str(name))
    for (saver, loader), partial in itertools.product(itertools.permutations(runs), (False, True)):
        if loader == "stock" and partial:
            continue  # No code of ours runs in it.
        model, new = of_format(loader)
        try:
            load_folder(model, new, tmp_path / str(saver), partial=partial)
        except (lp.CheckpointError, CheckpointException):
            continue
        for ours, theirs in zip(moments(new), moments(runs[saver][1]), strict=True):
            assert all(error(ours[key], theirs[key]) < 0.02 for key in theirs), (saver, partial)
    # The way that always works.
    if dist.get_rank() == 0:
        lp.convert(tmp_path / str(other), tmp_path / "file", "int8")
    dist.barrier()
    lp.load(new := of_format("int8")[1], tmp_path / "file")
    for ours, theirs in zip(moments(new), moments(runs[other][1]), strict=True):
        assert all(error(ours[key], theirs[key]) < 0.03 for key in theirs)
