"""FSDP2 with fp16 moments, saved both ways. It runs on the CPU if there is no GPU.

torchrun --nproc-per-node 2 examples/fsdp2.py FOLDER
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowprec_optim as lp

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint")
device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)), mesh=mesh)
opt = lp.AdamW(model.named_parameters(), lr=1e-2, moment_dtype="fp16")


def checkpoint():
    return dict(zip(("model", "optimizer"), get_state_dict(model, opt), strict=True))


if folder.joinpath(".metadata").exists():  # Run it again to resume, with any number of ranks.
    saved = checkpoint()
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

torch.manual_seed(dist.get_rank())
for step in range(30):
    x = torch.randn(32, 16, device=device)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"loss {loss.item():.3f}")

dcp.save(checkpoint(), checkpoint_id=folder)
lp.save(opt, folder / "optimizer.safetensors")  # Every rank calls it, and one writes.
dist.destroy_process_group()
