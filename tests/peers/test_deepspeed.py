"""DeepSpeed's ZeRO on two CPU ranks."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lowprec_optim as lp

from ..distributed.conftest import stop_ranks  # noqa: F401
from ..distributed.ranks import on_ranks
from ..distributed.test_trainer import as_torchrun_sets_it
from ..helpers import error, flat, randn, stored
from ..integrations.test_hf import enabled, finish

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@functools.cache
def deepspeed():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, DS_ACCELERATOR="cpu")
    import deepspeed

    # Its collectives in shared memory need a compiler. Without them it uses gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def engine_of(cls, zero, config=None, named=False, prepare=lambda opt: None, **options):
    ds = deepspeed()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(65, 200), nn.Tanh(), nn.Linear(200, 77))
    items = [(name, p) if named else p for name, p in model.named_parameters()]
    groups = [{"params": items[::2]}, {"params": items[1::2], "weight_decay": 0.0}]
    prepare(opt := cls(groups, lr=1e-3, **options))
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.1,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5} | zero,
        **(config or {}),
    }
    return ds.initialize(model=model, optimizer=opt, config=config)[0]


def weights_of(engine):
    return flat(map(deepspeed().utils.safe_get_full_fp32_param, engine.module.parameters()))


def train(engine, steps, first=0):
    dtype = engine.module[0].weight.dtype
    for number in range(first, first + steps):
        x, y = randn([(16, 65), (16, 77)], seed=2 * number + dist.get_rank())
        engine.backward((engine(x.to(dtype)).float() - y).square().mean())
        engine.step()
    return weights_of(engine)


ZEROS = {
    "stage1": ({"stage": 1}, None),
    "stage1-offload": ({"stage": 1, **OFFLOAD}, None),
    "stage2-offload": ({"stage": 2, **OFFLOAD}, None),
    "stage2-offload-bf16": ({"stage": 2, **OFFLOAD}, {"bf16": {"enabled": True}}),
    "stage3": ({"stage": 3}, None),
    "stage3-offload": ({"stage": 3, **OFFLOAD}, None),
    "stage3-offload-bf16": ({"stage": 3, **OFFLOAD}, {"bf16": {"enabled": True}}),
}


@pytest.mark.parametrize(
    ("dtype", "size", "tolerance"), [("int4", 1.13, 0.3), ("int8", 2.1, 0.03), ("fp16", 4.01, 0.01)]
)
@pytest.mark.parametrize("name", ZEROS)
@on_ranks(2)
def test_partitions_train_like_torchs_in_fewer_bytes(name, dtype, size, tolerance):
    stock = engine_of(torch.optim.AdamW, *ZEROS[name])
    start, expected = weights_of(stock), train(stock, 10)
    engine = engine_of(lp.AdamW, *ZEROS[name], moment_dtype=dtype)
    assert error(train(engine, 10) - start, expected - start) < tolerance
    opt = engine.basic_optimizer
    partition = max(opt.state, key=torch.numel)
    assert (partition.ndim, partition.numel() < 0.51 * start.numel()) == (1, True)
    assert sum(t.nbytes for t in stored(opt.state[partition]).values()) < size * partition.numel()
    assert list(opt.active_backends.values()) == ["numba"]


@pytest.mark.parametrize("named", [False, True], ids=["unnamed", "named"])
@pytest.mark.parametrize("dtype", ["int4", "int8", "fp16"])
@pytest.mark.parametrize("name", ["stage1", "stage2-offload-bf16", "stage3-offload"])
@on_ranks(2)
def test_resume_is_exact(tmp_path, name, dtype, named):
    first, second = (
        engine_of(lp.AdamW, *ZEROS[name], named=named, moment_dtype=dtype) for _ in range(2)
    )
    train(first, 3)
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    assert torch.equal(train(second, 3, first=3), train(first, 3, first=3))


@pytest.mark.parametrize("name", ["stage2-offload", "stage3"])
@on_ranks(2)
def test_it_takes_over_from_torchs_adamw(tmp_path, name):
    stock = engine_of(torch.optim.AdamW, *ZEROS[name])
    start = train(stock, 5)
    stock.save_checkpoint(tmp_path)
    engine = engine_of(lp.AdamW, *ZEROS[name], moment_dtype="int8")
    engine.load_checkpoint(tmp_path)
    assert error(train(engine, 3, first=5) - start, train(stock, 3, first=5) - start) < 0.03


@pytest.mark.parametrize("cls", [torch.optim.AdamW, lp.AdamW], ids=["torchs", "ours"])
@pytest.mark.parametrize("name", ["stage1", "stage2-offload-bf16", "stage3"])
@on_ranks(2)
def test_a_ranks_file_opens_without_deepspeeds_objects(tmp_path, name, cls):
    train(engine := engine_of(cls, *ZEROS[name]), 3)
    engine.save_checkpoint(tmp_path)
    (path,) = tmp_path.glob(f"global_step3/*rank_{dist.get_rank()}_mp_rank_00_optim_states.pt")
    lp.convert(path, converted := tmp_path / f"{dist.get_rank()}.pt", "torch")
    states = torch.load(converted)["state"].values()
    for saved, live in zip(states, engine.basic_optimizer.state.values(), strict=True):
        assert torch.equal(saved["exp_avg"], live["exp_avg"]) and saved["step"] == 3
    with pytest.raises(lp.CheckpointError, match="several optimizers"):
        lp.inspect(tmp_path)


def swapping():
    """Real offload to NVMe needs libaio and a compiler, so this only sets its flag."""
    engine = engine_of(lp.AdamW, {"stage": 3, **OFFLOAD})
    assert engine.optimizer.swap_optimizer is False
    engine.basic_optimizer.register_step_pre_hook(
        lambda *_: setattr(engine.optimizer, "swap_optimizer", True)
    )
    return engine


REFUSED = {
    "elastic_checkpoint": lambda: engine_of(lp.AdamW, {"stage": 2, "elastic_checkpoint": True}),
    "NVMe": swapping,
    "Adafactor gets flat": lambda: engine_of(lp.Adafactor, {"stage": 3}, relative_step=False),
    "Muon gets flat": lambda: engine_of(lambda groups, lr: lp.Muon(groups[:1]), {"stage": 1}),
    "Prodigy sees one": lambda: engine_of(lp.Prodigy, {"stage": 2}),
    "Free sees one": lambda: engine_of(lp.AdamWScheduleFree, {"stage": 3}),
    "max_grad_norm": lambda: engine_of(lp.AdamW, {"stage": 2, **OFFLOAD}, max_grad_norm=1.0),
    "grad_dtype": lambda: engine_of(lp.AdamW, {"stage": 2}, grad_dtype="int8"),
    "step_in_backward": lambda: engine_of(lp.Lion, {"stage": 2}, prepare=lp.Lion.step_in_backward),
}


@pytest.mark.parametrize("message", REFUSED)
@on_ranks(2)
def test_what_would_go_wrong_is_refused_at_the_first_step(message):
    with pytest.raises(RuntimeError, match=message):
        train(REFUSED[message](), 1)


@on_ranks(2)
def test_trainer_keeps_ours_under_offload_and_resumes_exactly(tmp_path):
    def settings(**extra):
        zero = {"stage": 2, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5, **OFFLOAD}
        config = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
        return {"deepspeed": config | {"zero_optimization": zero} | extra}

    deepspeed()
    with as_torchrun_sets_it():
        runs = []
        for checkpoint in (None, tmp_path / "checkpoint-3"):
            finish(run := enabled(tmp_path, settings(), moment_dtype="fp16"), checkpoint)
            assert type(run.model_wrapped.basic_optimizer) is lp.AdamW
            runs.append(flat(run.model.parameters()))
        assert torch.equal(*runs)
        for extra, options, message in (
            ({"optimizer": {"type": "AdamW"}}, {}, "Remove that section"),
            ({"zero_force_ds_cpu_optimizer": True}, {}, "DeepSpeedCPUAdam"),
            ({}, {"clip_in_step": True}, "clips them itself"),
        ):
            with pytest.raises(ValueError, match=message):
                enabled(tmp_path, settings(**extra), **options)


@pytest.mark.parametrize(
    ("cls", "options", "outcome"),
    [
        (lp.AdamW, {}, True),
        (lp.Adam, {"weight_decay": 0.1}, False),
        (lp.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}, None),
        (lp.AdamW, {"amsgrad": True}, None),
        (lp.AdamW, {"max_grad_norm": 1.0}, None),
        (lp.Lion, {}, None),
    ],
)
def test_accelerates_swap_under_offload_keeps_the_steps_or_raises(
    cls, options, outcome, monkeypatch
):
    from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed
    from deepspeed.ops import adam

    # The real class compiles C++ when it is created.
    monkeypatch.setattr(adam, "DeepSpeedCPUAdam", lambda groups, **settings: settings)
    opt = cls([torch.ones(2, requires_grad=True)], **options)
    if outcome is None:
        with pytest.raises(RuntimeError, match="zero_force_ds_cpu_optimizer"):
            map_pytorch_optim_to_deepspeed(opt)
    else:
        assert map_pytorch_optim_to_deepspeed(opt).get("adamw_mode", True) is outcome
