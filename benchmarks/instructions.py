"""An ESTIMATE of the GPU kernel's cost: machine instructions an element, on its short path.

Triton and NVIDIA's assembler compile the kernel, so no card is needed. The count says whether
arithmetic could hold a step back. It is not a time. Exits with 1 if a goal is missed.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import triton

import lowprec_optim as lp
from lowprec_optim.backends.gpu import kernel, launch, tiles

from .peers import print_table

ARCHITECTURES = {"A100": 80, "H100": 90}
ISSUE_RATES = {"A100": 108 * 128 * 1.41 / (0.9 * 2039), "H100": 132 * 128 * 1.755 / (0.9 * 3350)}
"""Instructions for each byte: multiprocessors x lanes x GHz, over 90% of the bandwidth in GB/s."""
STATE_BYTES = {"fp16": 4, "int8": 2.09, "int4": 1.09}
REGISTERS = 96


def goal(weights: torch.dtype, moments: str) -> int:
    return 95 if moments == "fp16" else 110 if weights == torch.float32 else 70


def machine_code(weights: torch.dtype, moments: str, architecture: int) -> tuple[str, int]:
    """The listing of AdamW's `update` kernel, and the elements of a tile that a thread takes."""
    param = torch.ones(32, 128, dtype=weights, requires_grad=True)
    param.grad = torch.ones_like(param)
    opt = lp.AdamW([param], moment_dtype=moments, backend="torch")
    opt.step()
    ((program, _),) = opt._stepper.runner._compiled
    source = triton.compiler.ASTSource(launch.kernels(program, True)["update"], kernel.ARGUMENTS)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(
            triton.compile(source, target, launch.options(program, "update", True, 32)).asm["cubin"]
        )
        file.flush()
        command = [tool, "-sass", "-res-usage", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return listing, tiles.TILE // kernel.threads(program, "update")


def loop_over_tiles(listing: str) -> list[str]:
    """The opcodes of the longest loop, without the calls that a division makes for subnormals."""
    code = {int(at, 16): line for at, line in re.findall(r"/\*(\w{4,})\*/\s+(.*?);", listing)}
    targets = {at: re.search(r"\bBRA\b.*0x(\w+)", line) for at, line in code.items()}
    jumps = [(at, int(target[1], 16)) for at, target in targets.items() if target]
    last, first = max(jumps, key=lambda jump: jump[0] - jump[1])
    loop = {at: line for at, line in code.items() if first <= at <= last}
    for start, stop in jumps:
        skipped = [at for at in loop if start < at < stop]
        if len(skipped) < 10 and any("CALL" in loop[at] for at in skipped):
            loop = {at: line for at, line in loop.items() if at not in skipped}
    return [re.sub(r"^@\S+\s+", "", line).split()[0].split(".")[0] for line in loop.values()]


def main() -> int:
    rows, met = [], True
    for weights in (torch.float32, torch.bfloat16):
        for moments, state in STATE_BYTES.items():
            for card, architecture in ARCHITECTURES.items():
                listing, elements = machine_code(weights, moments, architecture)
                opcodes = loop_over_tiles(listing)
                count = len(opcodes) / elements
                registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0])
                time_for = ISSUE_RATES[card] * (3 * weights.itemsize + 2 * state)
                met &= count <= goal(weights, moments) and registers <= REGISTERS and not spilled
                case = f"{str(weights).removeprefix('torch.')}, {moments}, sm_{architecture}"
                rows.append((case, f"{count:.0f}", f"{time_for:.0f}", registers, spilled))
                if "--opcodes" in sys.argv:
                    print(case, dict(Counter(opcodes).most_common()))
    header = "instructions an element", "memory leaves time for", "registers", "bytes spilled"
    print_table(("estimate for weights, moments", *header), rows)
    print("All goals met." if met else "A goal was missed.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
