"""The cost of sharding: `python benchmarks/sharded.py`.

Times a step of lp.AdamW and of torch's fused AdamW on the CPU, one thread a process:
on FSDP2's shards over two ranks, and in one process on plain tensors of a shard's size.
"""

import argparse
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowprec_optim as lp

RANKS = 2


def step_times(params, steps, synchronize):
    """Median milliseconds of torch's step and of ours, taken in turns."""
    for param in params:
        param.grad = torch.empty_like(param).copy_(param.detach())
    optimizers = [torch.optim.AdamW(params, fused=True)]
    optimizers += [lp.AdamW(params, moment_dtype=name) for name in ("fp16", "int8")]
    times = [[] for _ in optimizers]
    for _ in range(3 + steps):
        for opt, record in zip(optimizers, times, strict=True):
            synchronize()
            start = time.perf_counter()
            opt.step()
            # A step is over when its slower rank is done.
            synchronize()
            record.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(record[3:]) for record in times]


def measure(rank, args, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    layers = [nn.TransformerEncoderLayer(args.width, 1, 4 * args.width) for _ in range(args.layers)]
    model = fully_shard(nn.Sequential(*layers), mesh=init_device_mesh("cpu", (RANKS,)))
    params = list(model.parameters())
    rows = {"FSDP2 on two ranks": step_times(params, args.steps, dist.barrier)}
    if rank == 0:
        plain = [nn.Parameter(param.to_local().detach().clone()) for param in params]
        rows["one process"] = step_times(plain, args.steps, lambda: None)
        count = sum(p.numel() for p in plain) / 1e6
        print(f"| {count:.1f}M elements a rank | torch fused | ours fp16 | ours int8 |")
        print("| --- | --- | --- | --- |")
        for name, (stock, *ours) in rows.items():
            cells = (f"{each:.1f}, {stock / each:.2f}x" for each in ours)
            print(f"| {name} | {stock:.1f} | {' | '.join(cells)} |")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=30)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (parser.parse_args(), Path(folder, "store")), nprocs=RANKS)
