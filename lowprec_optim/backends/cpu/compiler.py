"""Compiling a program's kernel for this processor, with llvmlite.

A kernel compiles in a fraction of a second, so nothing is cached on disk.
"""

import ctypes
import re
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir

from ..program import Program
from . import kernel
from .emitter import I8, LLVMEmitter
from .processor import Processor, host


class Kernel(NamedTuple):
    """A native function of one pointer."""

    address: int
    call: Any
    engine: Any
    """Owns the code."""


def _machine(processor: Processor) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = binding.get_process_triple()
    # Addressing constants by their distance from the code frees registers.
    near = {"codemodel": "small", "reloc": "pic"} if re.match("x86_64.*linux", triple) else {}
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(processor.name, processor.features, jit=True, **near)


@cache
def compiled(program: Program) -> Kernel:
    processor = host()
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I8.as_pointer()]), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    kernel.emit(LLVMEmitter(builder, processor), function.args[0], program)
    builder.ret_void()
    machine = _machine(processor)
    module = binding.parse_assembly(str(function.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The loops are written as they should run. LLVM's other passes would take longer, and move
    # comparisons to bytes, which slows them.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    # llvmlite's own memory manager keeps the constants next to the code.
    engine = binding.create_mcjit_compiler(module, machine, use_lmm=True)
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    return Kernel(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)
