"""The `torch` backend on XLA: a tensor's whole step as one cached computation.

torch_xla records every operation anew at each step, and a step has over a hundred for each tensor.
Traced once into XLA's builder, they are recorded as one.
"""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch_xla import runtime
from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, mkop

from ..formats import blocks, dither
from ..formats.base import Extent
from ..formats.bits import finite_size, from_bits, to_bits
from ..formats.blocks import BLOCK
from ..tensors import xla
from ..transaction import Work, Write
from .program import WEIGHT, Job, Program, Send
from .tracing import Symbol

_OPS = {"shr": "ShifRight", "where": "Select"}  # torch_xla spells it so.
_FOLDS, _LEAST_FOLDED = 8, 256


class _Emitter:
    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def constant(self, number: float, dtype: torch.dtype) -> Any:
        return Op.constant(self._builder, torch.tensor(number, dtype=dtype, device="cpu"))

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> Any:
        if op == "usually":
            return operands[0].handle
        if op in ("bitcast", "convert"):
            return (Op.bitcast if op == "bitcast" else Op.cast)(
                operands[0].handle, Op.from_torch_type(dtype)
            )
        handles = [operand.handle for operand in operands]
        if op == "where":
            handles = _broadcast(handles)
        return mkop(_OPS.get(op, op.title()), [handle.op for handle in handles])

    def symbol(self, op: Any) -> Any:
        return Symbol(self, op, Op.to_torch_type(op.shape().dtype))

    def unpack(self, vector: Any) -> list[Any]:
        (count,) = vector.shape().sizes
        return [self.symbol(vector.slice([i], [i + 1]).reshape([])) for i in range(count)]

    def largest(self, sizes: Any) -> Any:
        bits: Any = to_bits(sizes)
        op, shape = bits.handle, list(bits.handle.shape().sizes)
        if max(shape, default=0) >= _LEAST_FOLDED and not runtime.is_spmd():
            op = _folded(op, shape.index(max(shape)), Op.max)
        return from_bits(self.symbol(op.reduce_all(self.constant(0, torch.int32), Op.max)))


def _broadcast(ops: list[Any]) -> list[Any]:
    """XLA's `Select` takes scalars as they are, but not a block's number beside its elements."""
    shapes = [tuple(op.shape().sizes) for op in ops]
    full = list(torch.broadcast_shapes(*shapes))
    return [
        op.broadcast_in_dim(full, list(range(len(full)))) if shape and list(shape) != full else op
        for op, shape in zip(ops, shapes, strict=True)
    ]


def _folded(op: Any, dim: int, combine: Any) -> Any:
    """On a CPU, the extreme of some slices that cover `op` along a dimension.

    XLA's CPU compiler writes all of a reduction's operand to memory, but it fuses this.
    """
    if runtime.device_type() != "CPU":
        return op
    length = op.shape().sizes[dim]
    width = -(-length // _FOLDS)
    starts = (min(fold * width, length - width) for fold in range(_FOLDS))
    return reduce(combine, (op.slice_in_dim(start, start + width, dim) for start in starts))


def _in_blocks(op: Any) -> Any:
    """[row, block, element]. A short block is filled with copies of its last element."""
    count, length = blocks.rows(op.shape().sizes)
    op = op.reshape([count, length])
    if missing := -length % BLOCK:
        last = op.slice_in_dim(length - 1, length, 1).broadcast_in_dim([count, missing], [0, 1])
        op = Op.concat_in_dim([op, last], 1)
    return op.reshape([count, blocks.per_row(length), BLOCK])


class _Step:
    """The `Ops` of one computation. No dimension is merged with the first, which SPMD would pay
    for with an all-gather.
    """

    def __init__(self, program: Program, offsets: Any, operands: dict[str, Any]) -> None:
        self.e, self._program, self._operands = _Emitter(offsets.builder()), program, operands
        self._count, self._length = blocks.rows(operands[WEIGHT].shape().sizes)
        self.tensors = {key: self._load(key, op) for key, op in operands.items()}
        like, stride = operands[WEIGHT], None
        if program.blocked:
            stride = blocks.per_row(self._length) * BLOCK
            like = like.reshape([self._count, self._length])
        self._walk = dither.walk(self._load(WEIGHT, xla.build_indices(like, stride)))
        self._offsets = self.e.unpack(offsets)

    def _load(self, key: str, op: Any) -> Any:
        extent = self._program.tensors[key].extent
        if extent is Extent.BLOCK:
            op = op.reshape([self._count, blocks.per_row(self._length), 1])
        elif extent is Extent.ELEMENT and self._program.blocked:
            op = _in_blocks(op)
        return self.e.symbol(op)

    def stored(self, key: str, result: Any) -> Any:
        op = result.handle
        if self._program.tensors[key].extent is Extent.ELEMENT and self._program.blocked:
            op = op.reshape([self._count, blocks.per_row(self._length) * BLOCK])
            op = op.slice_in_dim(0, self._length, 1)
        return op.reshape(self._operands[key].shape().sizes)

    def phase(self, stream: int) -> Any:
        return self._walk + self._offsets[stream]

    def _reduce(self, sizes: Any, start: float, combine: Any) -> Any:
        op = _folded(sizes.handle, 2, combine)
        op = op.reduce(self.e.constant(start, torch.float32), combine, [2])
        return self.e.symbol(op.reshape([*op.shape().sizes, 1]))

    def block_max(self, sizes: Tensor) -> Any:
        return self._reduce(sizes, 0.0, Op.max)

    def block_min(self, sizes: Tensor) -> Any:
        return self._reduce(sizes, math.inf, Op.min)

    def shift(self, fmt: Any, value: Tensor) -> Any:
        peak = self.e.largest(finite_size(value))
        return fmt.final_shift(peak, fmt.first_shift(self.tensors[fmt.scale_key]))


def _build(program: Program, coefficients: Any, offsets: Any, *operands: Any) -> Any:
    """The new contents of `program.written`."""
    step = _Step(program, offsets, dict(zip(reversed(program.tensors), operands, strict=True)))
    update = program.advance(step.tensors, step.e.unpack(coefficients))
    results: dict[str, Any] = program.encode(update, step.tensors, step)
    one = step.e.symbol(step.e.constant(1.0, torch.float32))
    return Op.tuple([step.stored(key, results.get(key, one)) for key in program.written])


@cache
def _computation(program: Program) -> Callable[..., Any]:
    name = f"lowprec_{program.form.function.__name__}"
    computation: Callable[..., Any] = xla_op_registry.register(name, partial(_build, program))
    return computation


class XlaLaunch:
    """One job that is neither sharded across processes nor fp64."""

    peaks: Tensor

    def __init__(self, program: Program, job: Job, send: Send) -> None:
        self._program, self._job, self._send = program, job, send

    def start(self) -> Work:
        program, job, send = self._program, self._job, self._send
        device = job.tensors[WEIGHT].device
        # XLA pairs a graph's outputs with its inputs of the same size in order, and copies those
        # that it pairs wrongly. It lists a call's operands last first. It lists outputs by age,
        # which `alias_copy` renews and `copy_` does not.
        results = _computation(program)(
            send(job.coefficients, torch.float32, device),
            send(dither.offsets(job.step), torch.int32, device),
            *map(job.tensors.__getitem__, reversed(program.tensors)),
        )
        results = results if len(program.written) > 1 else [results]
        return [
            Write(torch.alias_copy, result, out=job.tensors[key])
            for key, result in zip(program.written, results, strict=True)
        ]

    def finish(self) -> Work:
        return []
