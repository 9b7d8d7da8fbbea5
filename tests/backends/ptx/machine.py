"""Parsing a kernel's PTX, and running its instances one after another."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np

from .arithmetic import TYPES, U64, bits, compute, typed
from .memory import Accesses, Fault, Memory

WARP = 32
RUNNING, WAITING, DONE = range(3)


class Instruction(NamedTuple):
    guard: str | None
    """The predicate register that switches it on, with a leading "!" if it switches it off."""
    opcode: list[str]
    operands: list
    """Each is a register, a number, an address in brackets, or a list of registers."""


class Kernel(NamedTuple):
    threads: int
    code: list[Instruction]
    labels: dict[str, int]


@cache
def parse(ptx):
    threads, body = re.search(r"\.reqntid (\d+).*?\{(.*)\$L__func_end0", ptx, re.DOTALL).groups()
    code, labels = [], {}
    for line in (line.split("//")[0].strip() for line in body.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif match := re.fullmatch(r"(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*);", line):
            guard, opcode, rest = match.groups()
            operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", rest)
            operands = [re.findall(r"[^{},\s]+", x) if x[0] == "{" else x for x in operands]
            code.append(Instruction(guard, opcode.replace("::cta", "").split("."), operands))
        elif line.strip("{}") and not line.startswith("."):
            raise NotImplementedError(line)
    return Kernel(int(threads), code, labels)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


class Instance:
    """One thread block. The threads that are furthest behind run first, and so run together."""

    def __init__(self, kernel, number, arguments, memory, shared_bytes, between_instances):
        self._kernel, self._number, self._arguments = kernel, number, arguments
        self._threads = np.arange(kernel.threads)
        self._memory = {"global": memory, "shared": Memory.shared(shared_bytes)}
        self._between_warps = {
            space: Accesses(f"warps in {space} memory") for space in self._memory
        }
        self._between_instances = between_instances
        self._registers = {
            "%tid.x": self._threads.astype(U64),
            "%laneid": (self._threads % WARP).astype(U64),
            "%ctaid.x": self._everywhere(number),
            "global_smem": self._everywhere(0),
        }

    def run(self):
        positions, states = (np.zeros(self._kernel.threads, int) for _ in range(2))
        while (states != DONE).any():
            if not (states == RUNNING).any():
                if (states == DONE).any():
                    raise Fault("a barrier that some threads never reach")
                states[:] = RUNNING
                self._settle()
            position = positions[states == RUNNING].min()
            self._run_to_a_branch(
                position, (states == RUNNING) & (positions == position), positions, states
            )
        self._settle()

    def _settle(self):
        for accesses in self._between_warps.values():
            accesses.settle()

    def _run_to_a_branch(self, position, together, positions, states):
        while True:
            guard, opcode, operands = self._kernel.code[position]
            position, self._active = position + 1, together
            if guard:
                self._active = together & (
                    (self._read(guard.lstrip("!")) == 0) == (guard[0] == "!")
                )
            if opcode[:2] == ["bar", "warp"]:
                continue
            if opcode[0] not in ("bra", "ret", "bar"):
                getattr(self, f"_{opcode[0]}", self._compute)(opcode, *operands)
                continue
            positions[together] = position
            if opcode[0] == "bra":
                positions[self._active] = self._kernel.labels[operands[0]]
            else:
                states[self._active] = DONE if opcode[0] == "ret" else WAITING
            return

    def _everywhere(self, number):
        return np.full(self._kernel.threads, number % 2**64, U64)

    def _read(self, operand):
        if operand not in self._registers:
            digits = operand.rstrip("U").replace("0f", "0x", operand.startswith("0f"))
            number = 0xDEADBEEFDEADBEEF if operand[0] in "%_" else int(digits, 0)
            self._registers[operand] = self._everywhere(number)
        return self._registers[operand]

    def _write(self, register, values):
        self._registers[register] = np.where(self._active, values, self._read(register))

    def _compute(self, opcode, target, *sources):
        self._write(target, compute(opcode, *map(self._read, sources)))

    def _mov(self, opcode, target, source):
        """With a list of registers, this packs or unpacks."""
        parts = _listed(target) if isinstance(target, list) else _listed(source)
        if len(parts) == 1:
            return self._compute(opcode, target, source)
        width = int(opcode[-1][1:]) // len(parts)
        shifts, mask = [U64(width * i) for i in range(len(parts))], U64(2**width - 1)
        if parts is source:
            pairs = zip(map(self._read, parts), shifts, strict=True)
            return self._write(target, sum((part & mask) << shift for part, shift in pairs))
        for part, shift in zip(parts, shifts, strict=True):
            self._write(part, self._read(source) >> shift & mask)

    def _addresses(self, operand):
        base, _, offset = operand[1:-1].replace(" ", "").partition("+")
        return self._read(base).astype(np.int64) + int(offset or 0)

    def _locate(self, opcode, addresses, size, is_write):
        space = "shared" if "shared" in opcode else "global"
        addresses = addresses[self._active] & (2**32 - 1 if space == "shared" else -1)
        located = self._memory[space].locate(addresses, size)
        self._between_warps[space].add(located, self._threads[self._active, None] // WARP, is_write)
        if space == "global":
            self._between_instances.add(np.unique(located), self._number, is_write)
        return self._memory[space], located

    def _load(self, opcode, registers, addresses, kind):
        dtype = np.dtype(f"{'i' if kind[0] == 's' else 'u'}{TYPES[kind].itemsize}")
        memory, located = self._locate(opcode, addresses, dtype.itemsize * len(registers), False)
        loaded = np.zeros((self._kernel.threads, len(registers)), np.int64)
        loaded[self._active] = memory[located].view(dtype)
        for register, values in zip(registers, loaded.T, strict=True):
            self._write(register, values.astype(U64))

    def _store(self, opcode, registers, addresses, kind):
        size = TYPES[kind].itemsize
        memory, located = self._locate(opcode, addresses, size * len(registers), True)
        values = np.stack([self._read(register)[self._active] for register in registers], axis=1)
        memory[located] = values.astype(f"u{size}").view("u1")

    def _ld(self, opcode, target, address):
        if "param" in opcode:
            index = int(address[:-1].rpartition("_")[2])
            self._write(target, self._everywhere(self._arguments[index]))
        else:
            self._load(opcode, _listed(target), self._addresses(address), opcode[-1])

    def _st(self, opcode, address, source):
        self._store(opcode, _listed(source), self._addresses(address), opcode[-1])

    def _matrix_rows(self, opcode, registers, address):
        """Eight threads give the rows of each 8 x 8 matrix, and four threads share each row."""
        assert "trans" not in opcode
        first, lane = self._threads // WARP * WARP, self._threads % WARP
        for number, register in enumerate(_listed(registers)):
            yield (
                [register],
                self._addresses(address)[first + 8 * number + lane // 4] + lane % 4 * 4,
            )

    def _ldmatrix(self, opcode, target, address):
        for registers, addresses in list(self._matrix_rows(opcode, target, address)):
            self._load(opcode, registers, addresses, "b32")

    def _stmatrix(self, opcode, address, source):
        for registers, addresses in self._matrix_rows(opcode, source, address):
            self._store(opcode, registers, addresses, "b32")

    def _atom(self, opcode, target, address, source):
        assert opcode[-2:] == ["max", "s32"]
        memory, old = self._memory["global"], np.zeros(self._kernel.threads, np.int32)
        located = memory.locate(self._addresses(address)[self._active], 4)
        for thread, cell in zip(np.flatnonzero(self._active), located, strict=True):
            (old[thread],) = memory[cell].view("i4")
            memory[cell] = np.maximum(old, typed(self._read(source), "s32"))[[thread]].view("u1")
        self._write(target, bits(old, "s32"))

    def _red(self, opcode, address, source):
        self._atom(opcode, "_", address, source)

    def _shfl(self, opcode, target, source, lane, clamp, _):
        assert clamp == "31"
        lanes, threads = self._read(lane).astype(int) % WARP, self._threads
        partners = {"bfly": threads ^ lanes, "idx": threads // WARP * WARP + lanes}[opcode[2]]
        self._write(target, self._read(source)[partners])

    def _redux(self, opcode, target, source, members):
        values = typed(self._read(source), opcode[-1])
        takes_part = self._read(members)[:, None] >> np.arange(WARP, dtype=U64) & U64(1)
        of_warp = values.reshape(-1, WARP)[self._threads // WARP]
        reduced = getattr(np.where(takes_part, of_warp, values[:, None]), opcode[2])(axis=1)
        self._write(target, bits(reduced, opcode[-1]))


def run(ptx, instances, arguments, ranges, shared_bytes):
    """Run a kernel on this process's memory, of which it may touch only the `ranges`."""
    memory, accesses = Memory.of_host(ranges), Accesses("instances")
    with np.errstate(all="ignore"):
        for number in range(instances):
            Instance(parse(ptx), number, arguments, memory, shared_bytes, accesses).run()
    accesses.settle()
