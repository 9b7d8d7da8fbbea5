"""What can be measured only in a new process: the first step, and peak memory."""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from examples.batches import open_device, wait_for

from .peers import ADAMW, FAMILY
from .workloads import parameters


def state_bytes(opt: torch.optim.Optimizer) -> int:
    def size(value: object) -> int:
        if hasattr(value, "__tensor_flatten__"):
            return sum(size(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        return value.nbytes if isinstance(value, torch.Tensor) else 0

    # Our live state shows decoded moments, so the state dict is what tells the stored size.
    states = opt.state_dict()["state"] if hasattr(opt, "active_backends") else opt.state
    return sum(size(value) for state in states.values() for value in state.values())


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def _measure(
    name: str, shapes: list[tuple[int, ...]], dtype: str, device_name: str
) -> dict[str, float]:
    device = open_device(device_name)
    optimizer, _, side = name.partition(": ")
    make = FAMILY[optimizer].sides()[side] if side else ADAMW[name]
    params = parameters(shapes, getattr(torch, dtype), device)
    opt = make(params, lr=1e-3)
    start, empty = time.perf_counter(), _resident("VmRSS")
    opt.step()
    wait_for(device)
    first = time.perf_counter() - start
    # The compiler is loaded now. The peak is that of a new optimizer's first three steps.
    del opt
    gc.collect()
    kept = _resident("VmRSS") - empty
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
    opt = make(params, lr=1e-3)
    for _ in range(3):
        opt.step()
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else _resident("VmHWM")
    return {"first_step": first, "state": state_bytes(opt), "peak": peak - before, "kept": kept}


def measure(
    name: str, shapes: list[tuple[int, ...]], dtype: str, device: str, **variables: str
) -> dict[str, float]:
    """Seconds for the first step; bytes of state, at the peak beyond weights and gradients, and
    kept by the process once the optimizer is gone. `name` is of `ADAMW`, or as "Lion: stock".
    """
    # A fixed threshold makes glibc return freed tensors, so that resident memory follows use.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", **variables}
    command = [sys.executable, "-m", __spec__.name, json.dumps([name, shapes, dtype, device])]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
