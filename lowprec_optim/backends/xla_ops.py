"""The `torch` backend on XLA: a tensor's whole step as one cached computation.

torch_xla records every operation anew at each step, and a step has over a hundred for each tensor.
Traced once into XLA's builder, they are recorded as one.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op, mkop

from ..formats import dither, piecewise
from ..formats.bits import finite_size, from_bits, to_bits
from ..formats.piecewise import Piece
from ..tensors import xla
from ..transaction import Work, Write
from .program import WEIGHT, Batch, Program
from .tracing import Symbol

_OPS = {"shr": "ShifRight", "where": "Select"}  # torch_xla spells it so.


class _Emitter:
    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def constant(self, number: float, dtype: torch.dtype) -> Any:
        return Op.constant(self._builder, torch.tensor(number, dtype=dtype, device="cpu"))

    def apply(self, op: str, dtype: torch.dtype, *operands: Symbol) -> Any:
        if op in ("bitcast", "convert"):
            return (Op.bitcast if op == "bitcast" else Op.cast)(
                operands[0].handle, Op.from_torch_type(dtype)
            )
        return mkop(_OPS.get(op, op.title()), [operand.handle.op for operand in operands])

    def symbol(self, op: Any) -> Any:
        return Symbol(self, op, Op.to_torch_type(op.shape().dtype))

    def unpack(self, vector: Any) -> list[Any]:
        (count,) = vector.shape().sizes
        return [self.symbol(vector.slice([i], [i + 1]).reshape([])) for i in range(count)]

    def largest(self, sizes: Any) -> Any:
        bits: Any = to_bits(sizes)
        op = bits.handle.reshape([math.prod(bits.handle.shape().sizes)])
        return from_bits(self.symbol(op.reduce_all(self.constant(0, torch.int32), Op.max)))


class _Step:
    """The `Ops` of one computation."""

    def __init__(self, program: Program, offsets: Any, operands: Any) -> None:
        self.e = _Emitter(offsets.builder())
        self.tensors = dict(zip(program.tensors, map(self.e.symbol, operands), strict=True))
        self._walk = dither.walk(self.e.symbol(xla.build_indices(self.tensors[WEIGHT].handle)))
        self._offsets = self.e.unpack(offsets)

    def phase(self, stream: int) -> Any:
        return self._walk + self._offsets[stream]

    def _reduce(self, sizes: Any, start: float, combine: Any) -> Any:
        op = sizes.handle.reduce(self.e.constant(start, torch.float32), combine, [1])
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
    step = _Step(program, offsets, operands)
    update = program.advance(step.tensors, step.e.unpack(coefficients))
    results: dict[str, Any] = program.encode(update, step.tensors, step)
    one = step.e.symbol(step.e.constant(1.0, torch.float32))
    return Op.tuple([results.get(key, one).handle for key in program.written])


@cache
def _computation(program: Program) -> Callable[..., Any]:
    name = f"lowprec_{program.form.function.__name__}"
    computation: Callable[..., Any] = xla_op_registry.register(name, partial(_build, program))
    return computation


class XlaLaunch:
    """One job that is neither sharded across processes nor fp64."""

    peaks: Tensor

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def start(self) -> Work:
        program, device, (job,), _, send = self._batch
        # XLA takes a tensor as one piece. An empty one has none, but still has scales.
        whole = Piece(0, job.tensors, program.tensors)
        piece = next(piecewise.split(job.tensors, program.tensors), whole)
        results = _computation(program)(
            send(job.coefficients, torch.float32, device),
            send(dither.offsets(job.step), torch.int32, device),
            *map(piece.loaded, program.tensors),
        )
        results = results if len(program.written) > 1 else [results]
        return [
            Write(job.tensors[key].copy_, piece.shaped(key, result).reshape(job.tensors[key].shape))
            for key, result in zip(program.written, results, strict=True)
        ]

    def finish(self) -> Work:
        return []
