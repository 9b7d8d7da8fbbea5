"""Compiling a program's kernel for this processor, through numba and its disk cache."""

import platform
import types
from functools import cache
from typing import Any

import numba
import xxhash
from llvmlite import ir
from numba.core import codegen, config
from numba.extending import intrinsic

from ..program import Program
from . import kernel
from .emitter import I8, Halves


def _halves() -> Halves:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return Halves.NATIVE
    features = (
        codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    )
    present = features.split(",")
    if "+f16c" not in present:
        return Halves.SOFTWARE
    return Halves.F16C if "+avx" in present else Halves.NATIVE


def _fingerprint(program: Program, halves: Halves) -> str:
    """A hash of the instructions themselves, which covers the rule, the formats and every flag."""
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer()])
    function = ir.Function(ir.Module(), signature, "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    kernel.emit(builder, function.args[0], program, halves)
    return xxhash.xxh3_128_hexdigest(str(function.module).encode())


body: Any = None
"""Stands for each kernel's own body, in its own copy of `_entry`."""


def _entry(task: int) -> None:
    body(task)


@cache
def compiled(program: Program) -> Any:
    """The kernel, as a numba `cfunc` of one pointer."""
    if config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    halves = _halves()
    signature = numba.void(numba.types.voidptr)

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        kernel.emit(builder, args[0], program, halves)
        return context.get_dummy_value()

    namespace = {"__name__": __name__, "body": intrinsic(lambda context, task: (signature, lower))}
    entry = types.FunctionType(_entry.__code__, namespace)
    # numba's cache ignores globals, and tells functions apart by this name alone.
    entry.__qualname__ = f"{program.form.function.__name__}_{_fingerprint(program, halves)}"
    try:
        return numba.cfunc(signature, cache=True)(entry)
    except Exception:
        # No folder is writable, or the cache is damaged. A fault of the kernel raises again.
        return numba.cfunc(signature)(entry)
