"""Time and test the library on a GPU, and write a report to send to us. Installs nothing."""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import lowprec_optim as lp
from examples.batches import open_device, wait_for

from .footprint import state_bytes
from .peers import ADAMW, FUSED, RESULTS, Factory, machine, print_table
from .workloads import WORKLOADS, Shapes, alternate, parameters

ROOT = Path(__file__).parent.parent
PEERS = {"bitsandbytes 8-bit": "bitsandbytes", "torchao 8-bit": "torchao"}
QUEUED = 5
"""Steps for each wait, so that the host can run ahead of the device, as it does in training."""
GRACE = 8
"""Seconds that a program gets to sum up after it is interrupted."""


def _repeat(function: Callable[[], object]) -> None:
    for _ in range(QUEUED):
        function()


def _host_seconds(step: Callable[[], object], device: torch.device) -> float:
    """Until a step returns. On the CPU that includes the kernel."""
    times = []
    for _ in range(5):
        wait_for(device)
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(
    title: str,
    shapes: Shapes,
    dtype: torch.dtype,
    device: torch.device,
    factories: Mapping[str, Factory],
) -> None:
    """Print a table. Bandwidth counts each weight and moment twice, and each gradient once."""
    params = parameters(shapes, dtype, device)
    size = sum(p.nbytes for p in params)
    source, target = (torch.ones(size, dtype=torch.uint8, device=device) for _ in "ab")
    steps, moved = {"device copy": partial(target.copy_, source)}, {"device copy": 2 * size}
    for name, make in factories.items():
        opt = make(params, lr=1e-3)
        opt.step()
        steps[name], moved[name] = opt.step, 3 * size + 2 * state_bytes(opt)
    timings = alternate({n: partial(_repeat, s) for n, s in steps.items()}, device, 15, budget=1)
    seconds = {name: timing.median / QUEUED for name, timing in timings.items()}
    rates = {name: moved[name] / seconds[name] for name in steps}
    print_table(
        (f"{title}, {dtype}", "ms", "host ms", "fused / this", "GB/s", "of a copy"),
        [
            (
                name,
                f"{1e3 * seconds[name]:.3f}",
                f"{1e3 * _host_seconds(step, device):.3f}",
                f"{seconds[FUSED] / seconds[name]:.2f}",
                f"{rates[name] / 1e9:.0f}",
                f"{rates[name] / rates['device copy']:.0%}",
            )
            for name, step in steps.items()
        ],
    )


def benchmark(device: torch.device) -> None:
    """The peers come last, since they may compile for minutes."""
    backend = (
        "triton" if device.type == "cuda" else "numba"
    )  # By name, so that it cannot fall back.
    factories = {FUSED: ADAMW[FUSED]} | {
        f"ours {name}": partial(lp.AdamW, moment_dtype=name, backend=backend)
        for name in ("fp16", "int8", "int4")
    }
    rows = 32768 if device.type == "cuda" else 1024
    large = f"one {rows} x 4096 tensor", [(rows, 4096)]
    workloads = [large, ("600 LoRA", WORKLOADS["600 LoRA"]), ("300 tensors", [(32, 128)] * 300)]
    if device.type == "cuda":
        workloads += [(name, WORKLOADS[name]) for name in ("GPT-2 small", "ResNet-50")]
    for dtype in (torch.float32, torch.bfloat16):
        for workload in workloads:
            compare(*workload, dtype, device, factories)
    for name, module in PEERS.items():
        if find_spec(module) is None:
            print(f"{module} is not installed.\n", flush=True)
            continue
        try:
            compare(*large, torch.float32, device, factories | {name: ADAMW[name]})
        except Exception as error:
            print(f"{name} did not run: {error!r:.300}\n", flush=True)


def run(arguments: Sequence[str], seconds: float, **variables: str) -> tuple[str, str]:
    """Run Python for at most so long. Returns how it ended, and all that it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ
            | variables
            | {"HF_HUB_OFFLINE": "1"},  # bitsandbytes may fetch a kernel.
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "FAILED" if process.wait(max(1, seconds - GRACE)) else "complete"
        except subprocess.TimeoutExpired:
            outcome = "stopped at the time limit"
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers and compilers too.
            process.wait()
        log.seek(0)
        return outcome, log.read()


def run_tests(selection: Sequence[str], device: torch.device, seconds: float) -> tuple[str, str]:
    if missing := [module for module in ("pytest", "hypothesis") if find_spec(module) is None]:
        return "not run", f"They need {' and '.join(missing)}."
    arguments = ["-m", "pytest", "-v", "--tb=short", "--sample", *selection]
    arguments += ["--continue-on-collection-errors", "-m", "not long"]
    if find_spec("xdist"):  # Most of the time goes into compiling.
        arguments += ["-n", str(min(8, torch.get_num_threads()))]
    variables = {"TEST_TARGETS": f"triton:{device.type}", "OMP_NUM_THREADS": "1"}
    interpreted = {"TRITON_INTERPRET": str(int(device.type == "cpu"))}
    outcome, output = run(arguments, seconds, **variables, **interpreted)
    return summarize(outcome, output)


def summarize(outcome: str, output: str) -> tuple[str, str]:
    """Count from pytest's line for each test, since an interrupted run may print no summary."""
    counts, kept = Counter[str](), []
    for line in output.splitlines():
        verdict = re.search(r" (PASSED|FAILED|ERROR|SKIPPED)\b", line) if "%]" in line else None
        counts.update(verdict.groups() if verdict else ())
        # What is left out is a test's start, or its success.
        routine = verdict[1] == "PASSED" if verdict else re.fullmatch(r"(tests/\S+::.*)?", line)
        if not routine:
            kept.append(line)
    failed = counts["FAILED"] or counts["ERROR"]
    return "FAILED" if failed else outcome, "\n".join([json.dumps(counts), *kept])


def describe(device: torch.device) -> str:
    facts = machine(device) | {"lowprec_optim": lp.__version__}
    facts["runtime"] = torch.version.hip or torch.version.cuda
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["card"] = {"capability": f"{card.major}.{card.minor}", "bytes": card.total_memory}
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            facts["driver"] = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return json.dumps(facts, indent=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: a dry run")
    parser.add_argument("--output", type=Path, default=RESULTS / "gpu-report.md")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit")
    parser.add_argument("--benchmark-only", action="store_true", help="only print the timings")
    args = parser.parse_args()
    deadline, device = time.monotonic() + 60 * args.minutes, open_device(args.device)
    if args.benchmark_only:
        with suppress(KeyboardInterrupt):
            benchmark(device)
        return

    def write(title: str, text: str, mode: str = "a") -> None:
        print(title, flush=True)
        with args.output.open(mode) as report:
            report.write(f"## {title}\n\n````\n{text.strip()}\n````\n\n")

    args.output.parent.mkdir(parents=True, exist_ok=True)
    write("Machine", describe(device), "w")
    timings = ["-m", __spec__.name, "--benchmark-only", "--device", args.device]
    own = "tests/backends/test_triton.py"
    generic = [
        str(path)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if b"target" in path.read_bytes()
        and path.parent.name not in ("distributed", "peers", "xla")
    ]
    parts = {  # Each with its share of the time that is left.
        "Benchmark": (0.4, partial(run, timings)),
        "Tests of the kernel": (0.6, partial(run_tests, [own, "-k", "not compiles"], device)),
        "Generic tests": (
            1.0,
            partial(run_tests, [*generic, "-k", "triton and not test_triton"], device),
        ),
    }
    outcomes = []
    for title, (share, part) in parts.items():
        outcome, output = part(share * (deadline - time.monotonic()))
        write(f"{title}: {outcome}", output)
        outcomes.append(outcome)
    print(f"Wrote {args.output}")
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main()
