"""Wrote this folder, with release 0.1.0 installed. Never run it again: the files are the record.

Each optimizer took three steps. `<name>.moments.safetensors` has its decoded moments then, and the
weights before and after a fourth step.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import lowprec_optim as lp

HERE = Path(__file__).parent
RUNS = {
    "AdamW": (torch.bfloat16, {"moment_dtype": "fp16", "extra_weight_bits": 8}),
    "Adam": (torch.float32, {"moment_dtype": "bf16", "amsgrad": True, "weight_decay": 0.1}),
    "SGD": (torch.float32, {"moment_dtype": "fp32", "momentum": 0.9}),
    "RMSprop": (torch.float32, {"moment_dtype": "fp16", "momentum": 0.9, "centered": True}),
    "Lion": (torch.float16, {}),
    "Adafactor": (torch.float32, {"moment_dtype": "fp16", "beta1": 0.9}),
    "Muon": (torch.bfloat16, {"moment_dtype": "bf16", "extra_weight_bits": 16}),
}


def step(opt, params, number):
    torch.manual_seed(number)
    for p in params.values():
        p.grad = torch.randn(p.shape).to(p.dtype)
    opt.step()
    opt.zero_grad()


def decoded(opt, params):
    return {f"{n}/{key}": m for n, p in params.items() for key, m in opt.moments(p).items()}


def single(name, dtype, options):
    torch.manual_seed(0)
    shapes = {"w": (4, 6), "b": (5, 2) if name == "Muon" else (5,)}
    params = {n: torch.nn.Parameter(torch.randn(s).to(dtype)) for n, s in shapes.items()}
    opt = getattr(lp, name)(params.items(), **options)
    with lp.History(opt, path=HERE / "history.jsonl" if name == "AdamW" else None):
        for number in (1, 2, 3):
            step(opt, params, number)
    lp.save(opt, HERE / f"{name}.safetensors")
    torch.save(opt.state_dict(), HERE / f"{name}.pt")
    torch.save(opt, HERE / f"{name}.pickle")
    record = decoded(opt, params) | {f"{n}/before": p.detach().clone() for n, p in params.items()}
    step(opt, params, 4)
    record |= {f"{n}/after": p.detach() for n, p in params.items()}
    save_file(record, HERE / f"{name}.moments.safetensors")


def sharded(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(4, 5))
    opt = lp.AdamW(model.named_parameters(), moment_dtype="fp16")
    for _ in range(3):
        model(torch.randn(2, 4)).square().sum().backward()
        opt.step()
        opt.zero_grad()
    os.chdir(HERE)
    dcp.save({"optimizer": get_optimizer_state_dict(model, opt)}, checkpoint_id="folder")
    record = {k: m.full_tensor() for k, m in decoded(opt, dict(model.named_parameters())).items()}
    if rank == 0:
        save_file(record, "folder.moments.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    for name, run in RUNS.items():
        single(name, *run)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(sharded, (f"{folder}/store",), nprocs=2)
