"""Wrote this folder, with release 0.2.0 installed. Never run it again: the files are the record.

Each optimizer took three steps. `<name>.record.safetensors` has every 13th element of its decoded
moments then, and of the weights after a fourth step that began from weights of 0.5.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

import lowprec_optim as lp

HERE = Path(__file__).absolute().parent
RUNS = {
    "AdamW": (torch.bfloat16, {"extra_weight_bits": 8, "max_grad_norm": 50.0}),
    "Adam": (torch.float32, {"amsgrad": True, "weight_decay": 0.1}),
    "SGD": (torch.float32, {"lr": 0.1, "momentum": 0.9}),
    "RMSprop": (torch.float32, {"momentum": 0.9, "centered": True}),
    "Adagrad": (torch.float32, {"initial_accumulator_value": 0.1}),
    "Lion": (torch.float16, {"lr": 0.01}),
    "Adafactor": (torch.float32, {"beta1": 0.9}),
    "Muon": (torch.bfloat16, {"lr": 0.1, "extra_weight_bits": 16}),
    "MuonAdamW": (torch.float32, {"lr": 0.1}),
    "AdEMAMix": (torch.float32, {"t_alpha": 10}),
    "AdamWScheduleFree": (torch.bfloat16, {"lr": 0.1}),
    "Prodigy": (torch.bfloat16, {"d0": 0.01}),
}


def parameters(name, dtype):
    torch.manual_seed(0)
    shapes = {"w": (32, 130), "b": (5, 2) if name == "Muon" else (5,)}
    return {n: torch.nn.Parameter(torch.randn(shape).to(dtype)) for n, shape in shapes.items()}


def step(opt, params, number):
    torch.manual_seed(number)
    for p in params.values():
        p.grad = torch.randn(p.shape).to(p.dtype)
    opt.step()
    opt.zero_grad()


def sample(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().flatten()[::13].clone()


def decoded(opt, params):
    if not hasattr(opt, "moments"):
        return {}
    return {f"{n}/{k}": sample(m) for n, p in params.items() for k, m in opt.moments(p).items()}


def finish(stem, opt, params):
    torch.save(opt, HERE / f"{stem}.pickle")
    record = decoded(opt, params)
    for p in params.values():
        p.detach().fill_(0.5)
    step(opt, params, 4)
    record |= {f"{n}/after": sample(p) for n, p in params.items()}
    save_file(record, HERE / f"{stem}.record.safetensors")


def single(name, moment_dtype):
    (dtype, options), stem = RUNS[name], f"{name}-{moment_dtype}"
    params = parameters(name, dtype)
    given = list(params.items())
    if name == "MuonAdamW":
        given = [{"params": [pair], "use_muon": pair[0] == "w"} for pair in given]
    opt = getattr(lp, name)(given, moment_dtype=moment_dtype, **options)
    if name == "AdamWScheduleFree":
        opt.train()
    with lp.History(opt, path=HERE / "history.jsonl" if stem == "AdamW-int8" else None) as history:
        for number in (1, 2, 3):
            history.add_loss(1 / number)
            step(opt, params, number)
    lp.save(opt, HERE / f"{stem}.safetensors")
    torch.save(opt.state_dict(), HERE / f"{stem}.pt")
    finish(stem, opt, params)


def launched():
    """A stand-in for torch's class, one for bitsandbytes', and one that fell back to torch's."""
    import bitsandbytes

    def fallen(params):
        opt = torch.optim.Adagrad(params)
        opt.share_memory()
        return opt

    makers = {"torch": torch.optim.AdamW, "bitsandbytes": bitsandbytes.optim.AdamW8bit}
    for stem, make in (makers | {"fallen": fallen}).items():
        params = parameters("", torch.float32)
        opt = make(params.values())
        for number in (1, 2, 3):
            step(opt, params, number)
        finish(f"launcher-{stem}", opt, params)


def sharded(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(HERE)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(130, 32))
    params = dict(model.named_parameters())
    optimizers = {
        "AdamW": lp.AdamW(params.items(), moment_dtype="int8"),
        "SGD": lp.SGD(params.items(), momentum=0.9, moment_dtype="fp16"),
    }
    for _ in range(3):
        model(torch.randn(2, 130)).square().sum().backward()
        for opt in optimizers.values():
            opt.step()
        model.zero_grad()
    saved = {name: get_optimizer_state_dict(model, opt) for name, opt in optimizers.items()}
    dcp.save(saved, checkpoint_id="folder")
    for name, opt in optimizers.items():
        record = decoded(opt, params)
        if rank == 0:
            save_file(record, f"folder-{name}.record.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__" and sys.argv[1:]:
    launched()
elif __name__ == "__main__":
    for name in RUNS:
        for moment_dtype in ("int8", "fp16"):
            single(name, moment_dtype)
    launcher = "-m lowprec_optim run --moment-dtype int8 --replace torch,bitsandbytes"
    subprocess.run([sys.executable, *launcher.split(), __file__, "launched"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(sharded, (f"{folder}/store",), nprocs=2)
