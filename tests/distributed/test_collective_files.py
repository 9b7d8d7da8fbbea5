"""lp.save, lp.load and load_state_dict on sharded state."""

import copy
import errno
import math
import resource
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import lowprec_optim as lp

from ..helpers import params_of
from .ranks import on_ranks
from .sharding import (
    adamw,
    assert_identical,
    collectives,
    everything,
    fit,
    mesh,
    moments,
    pair,
    plain_model,
    sharded_model,
    state,
)

KEY = "2.weight_moment1_0.SCALE_VALUE"
either_rank = pytest.mark.parametrize("culprit", [0, 1])


def partly_sharded():
    model = plain_model()
    fully_shard(model[2], mesh=mesh())
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_the_file_is_that_of_one_process_and_resumes_exactly(tmp_path, dtype):
    model, opt = pair(lambda: sharded_model(dtype), 3, extra_weight_bits=8)
    lp.save(opt, tmp_path / "file")
    _, single = pair(lambda: plain_model(dtype))
    lp.load(single, tmp_path / "file")
    assert_identical(state(single), state(opt))
    own = tmp_path / f"rank{dist.get_rank()}"
    lp.save(single, own)
    new_model, new = pair(lambda: sharded_model(dtype))
    new_model.load_state_dict(model.state_dict())
    lp.load(new, own)
    lp.save(new, tmp_path / "file")
    assert own.read_bytes() == (tmp_path / "file").read_bytes()
    for param in params_of(new):
        part = new.state[param]["moment1"].to_local()
        assert part.untyped_storage().nbytes() == 2 * part.numel()
    assert_identical(everything(fit(new_model, new, 3, 4)), everything(fit(model, opt, 3, 4)))


@on_ranks(2)
def test_saving_gathers_one_tensor_at_a_time(tmp_path):
    model = fully_shard(
        torch.nn.Sequential(*(torch.nn.Linear(100, 100, bias=False) for _ in range(3))), mesh=mesh()
    )
    opt = adamw(model)
    model(torch.ones(100)).sum().backward()
    opt.step()
    sizes = [size for _, size in collectives(lambda: lp.save(opt, tmp_path / "file"))]
    assert [size for size in sizes if size > 500] == [50 * 100] * 6


@on_ranks(2)
def test_a_load_converts_shards_as_it_does_whole_tensors(tmp_path):
    _, opt = pair(steps=3, moment_dtype="fp32", backend="torch")
    lp.save(opt, tmp_path / "file")
    (_, single), (_, from_file), (_, from_dict) = pair(plain_model), pair(), pair()
    lp.load(single, tmp_path / "file")
    lp.load(from_file, tmp_path / "file")
    from_dict.load_state_dict(opt.state_dict())
    assert_identical([state(from_file), state(from_dict)], [state(single)] * 2)


@on_ranks(2)
def test_sharded_state_goes_to_torchs_optimizer_and_back():
    model, opt = pair(steps=3)
    stock, new = torch.optim.AdamW(model.parameters()), adamw(model)
    stock.load_state_dict(lp.to_torch_state_dict(opt))
    assert_identical(moments(stock), moments(opt))
    new.load_state_dict(stock.state_dict())
    assert_identical(moments(new), moments(opt))


@on_ranks(2)
def test_a_scale_that_every_rank_edits_is_used():
    _, opt = pair(steps=3)
    before, saved = moments(opt)[2]["moment1"], opt.state_dict()
    saved[KEY] *= 2
    opt.load_state_dict(saved)
    assert_identical(moments(opt)[2]["moment1"], before / 2)


@on_ranks(2)
def test_a_full_disk_raises_on_every_rank_and_keeps_the_old_file(tmp_path):
    model, opt = pair(steps=1)
    lp.save(opt, tmp_path / "file")
    old = (tmp_path / "file").read_bytes()
    # Large enough to pass the stream's buffer, and so to fail between two gathers.
    model = fully_shard(torch.nn.Linear(300, 300), mesh=mesh())
    opt = adamw(model)
    model(torch.ones(300)).sum().backward()
    opt.step()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            lp.save(opt, tmp_path / "file")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


@either_rank
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("moment1_scale", math.nan, f"{KEY}' is nan"),
        ("moment1_scale", 0.75, "'2.weight', the moment1 scale is .* on rank 0, but .* on rank 1"),
        ("step", 7, "'2.weight', the step is"),
    ],
)
@on_ranks(2)
def test_state_that_is_wrong_on_one_rank_is_not_saved(tmp_path, culprit, key, value, message):
    _, opt = pair(steps=2)
    if dist.get_rank() == culprit:
        opt.state[params_of(opt)[2]][key].fill_(value)
    with pytest.raises(lp.CheckpointError, match=message):
        lp.save(opt, tmp_path / "file")
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_unsharded_state_that_differs_between_ranks_is_refused(tmp_path):
    model, opt = pair(partly_sharded)
    fit(model, opt, 2, batch=0)
    lp.save(opt, tmp_path / "file")
    _, new = pair(partly_sharded)
    lp.load(new, tmp_path / "file")
    assert_identical(state(new), state(opt))
    fit(model, opt, 1)
    before = (tmp_path / "file").read_bytes()
    with pytest.raises(lp.CheckpointError, match=r"0\.weight_moment1_0.*only one rank's"):
        lp.save(opt, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == before


@either_rank
@on_ranks(2)
def test_a_file_that_is_wrong_on_one_rank_loads_on_none(tmp_path, culprit):
    model, opt = pair(steps=1)
    lp.save(opt, tmp_path / "stale")
    lp.save(fit(model, opt, 1), tmp_path / "file")
    if dist.get_rank() == culprit:
        tensors = load_file(tmp_path / "file")
        tensors["4.bias_moment2_root_0"] += 64
        save_file(tensors, tmp_path / "damaged")
    before = everything(fit(model, opt, 1))
    for name, kind, message in [
        ("absent", FileNotFoundError, "absent"),
        ("damaged", lp.CheckpointError, "4.bias_moment2_root_0.*checksum"),
        ("stale", lp.CheckpointError, "the step is . on rank 0, but . on rank 1"),
    ]:
        with pytest.raises(kind, match=message):
            lp.load(opt, tmp_path / (name if dist.get_rank() == culprit else "file"))
        assert_identical(everything(opt), before)


@either_rank
@on_ranks(2)
def test_a_state_dict_that_is_wrong_on_one_rank_loads_on_none(culprit):
    model, source = pair(partly_sharded, 2)
    # Of another format, so that loading it runs a collective for each sharded buffer.
    opt = fit(model, adamw(model, moment_dtype="bf16", backend="torch"), 1)
    before = everything(opt)
    for damage, message in [
        (lambda saved: saved.update({KEY: math.nan}), f"{KEY}' is nan"),
        (lambda saved: saved.update({KEY: 0.75}), "moment1 scale is .* on rank 0, but"),
        (lambda saved: saved["state"].pop(3), "'2.bias', .* absent on rank"),
        (lambda saved: saved["state"][0].update(moment1=torch.ones(3)), r"shape \[3\]"),
    ]:
        saved = copy.deepcopy(source.state_dict())
        if dist.get_rank() == culprit:
            damage(saved)
        with pytest.raises(lp.CheckpointError, match=message):
            opt.load_state_dict(saved)
        assert_identical(everything(opt), before)


@on_ranks(2)
def test_a_scale_that_overflows_in_one_shard_only_is_refused_on_both():
    _, opt = pair(steps=1)
    values = torch.zeros(7, 16)
    values[-1] = 1
    opt.set_moments(params_of(opt)[2], moment1=values)
    before = everything(opt)
    with pytest.raises(lp.CheckpointError, match=f"{KEY}.*infinite"):
        opt.load_state_dict({**opt.state_dict(), KEY: 1e-37})
    assert_identical(everything(opt), before)


@on_ranks(2)
def test_a_rank_outside_the_mesh_writes_no_file(tmp_path):
    tensor = distribute_tensor(
        torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)], src_data_rank=None
    )
    param = torch.nn.Parameter(tensor)
    opt = lp.AdamW([param], moment_dtype="fp16", backend="torch")
    param.grad = tensor.clone()
    opt.step()
    if dist.get_rank() == 1:
        with pytest.raises(lp.CheckpointError, match="not in the mesh"):
            lp.save(opt, tmp_path / "file")
    dist.barrier()
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_inspecting_shards_reports_the_whole_tensors(tmp_path):
    (_, opt), (_, single) = pair(steps=3), pair(plain_model)
    lp.save(opt, tmp_path / "file")
    lp.load(single, tmp_path / "file")
    assert str(lp.inspect(opt)) == str(lp.inspect(single))
