"""What looking costs: `lp.inspect` on a large file, and `lp.History` beside a step.

Goals: inspecting takes under 10 times as long as reading the file, with memory near its largest
tensor, and int8 at most twice as long as fp16; History(every=50) adds under 2% to the optimizer's
time. Exits with 1 if one is missed. Memory is read from /proc, so this needs Linux.

    python benchmarks/inspect_cost.py [--gigabytes 1] [--device cpu]
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import lowprec_optim as lp

TENSORS = 16
EVERY = 50
STATE_BYTES = {"int4": 1.09, "int8": 2.09, "fp16": 4, "fp32": 8}
"""For each parameter of AdamW."""
MODELS = {
    "GPT-2 block x 4": [(768, 2304), (768, 768), (768, 3072), (3072, 768), *[(768,)] * 8] * 4,
    "MLP of 784-256-10": [(256, 784), (256,), (10, 256), (10,)],
    "500 tensors of 256": [(256,)] * 500,
}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def write_file(path: Path, dtype: str, size: int) -> int:
    """A file of about `size` bytes. Returns the size of its largest tensor."""
    weight = torch.zeros(int(size / TENSORS / STATE_BYTES[dtype]), requires_grad=True)
    optimizer = lp.AdamW([weight], moment_dtype=dtype)
    for _ in range(5):  # After a single step, all first moments have the same code but for a sign.
        weight.grad = torch.randn_like(weight)
        optimizer.step()
    state = optimizer.state_dict()
    groups = [{**state["param_groups"][0], "params": list(range(TENSORS))}]
    repeated = {"state": dict.fromkeys(range(TENSORS), state["state"][0]), "param_groups": groups}
    lp.convert(repeated, path, dtype, force=True)
    return max(value.nbytes for value in state["state"][0].values() if torch.is_tensor(value))


def measure_file(path: Path) -> tuple[float, float, int]:
    """Seconds to read, seconds to inspect, and the memory that inspecting adds."""
    block = bytearray(2**24)

    def read() -> None:
        with open(path, "rb", buffering=0) as stream:
            while stream.readinto(block):
                pass

    reading = min(seconds(read) for _ in range(3))
    before = memory("VmRSS")
    inspecting = min(seconds(lambda: lp.inspect(path)) for _ in range(3))
    return reading, inspecting, memory("VmHWM") - before


def history_share(shapes: list[tuple[int, ...]], device: str, path: Path | None) -> float:
    """History's time over the optimizer's, from hooks that run just before and after its own."""
    params = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = lp.AdamW(params, moment_dtype="fp16")
    marks: list[float] = []

    def mark(*_: object) -> None:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter())

    optimizer.register_step_post_hook(mark)
    lp.History(optimizer, every=EVERY, path=path)
    optimizer.register_step_post_hook(mark)
    shares = []
    for _ in range(6):
        stepping = recording = 0.0
        for _ in range(EVERY):
            mark()
            optimizer.step()
            stepping += marks[-2] - marks[-3]
            recording += marks[-1] - marks[-2]
        shares.append(recording / stepping)
    return statistics.median(shares[1:])  # The first round compiles the kernel.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--device", default="cpu", help="where History's optimizer runs")
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    met, times = [], {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimizer.safetensors")
        print("\n| `lp.inspect` on | s | against reading the file | more memory, MB |")
        print("| --- | --- | --- | --- |")
        for dtype in STATE_BYTES:
            largest = write_file(path, dtype, int(args.gigabytes * 1e9))
            # In a new process, whose peak memory is that of inspecting alone.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                reading, inspecting, added = pool.apply(measure_file, (path,))
            times[dtype] = inspecting
            met += [inspecting < 10 * reading, added < 2 * largest + 32e6]
            print(
                f"| {path.stat().st_size / 1e9:.1f} GB of {dtype} | {inspecting:.2f} | "
                f"{inspecting / reading:.1f}x | {added / 1e6:.0f} |"
            )
        met.append(times["int8"] <= 2 * times["fp16"])
        print(f"\n| `History(every={EVERY})` on | share of the optimizer's time | with `path` |")
        print("| --- | --- | --- |")
        for name, shapes in MODELS.items():
            logs = None, Path(folder, "history.jsonl")
            shares = [history_share(shapes, args.device, log) for log in logs]
            met += (share < 0.02 for share in shares)
            print(f"| {name} | {shares[0]:.1%} | {shares[1]:.1%} |")
        print()
    print("All goals met." if all(met) else "A goal was missed.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
