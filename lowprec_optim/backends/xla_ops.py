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

from ..storage import codec, dither, scales, weights, xla
from ..storage.bits import from_bits, to_bits
from .batch import Batch, Program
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


def _step(program: Program, coefficients: Any, offsets: Any, grad: Any, *written: Any) -> Any:
    """The new values of `written`: the weight, the buffers, their scales, and any low bits."""
    e, formats = _Emitter(grad.builder()), program.formats
    weight, *rest = map(e.symbol, written)
    low = rest.pop() if program.low_dtype else None
    stored, old = rest[: len(formats)], rest[len(formats) :]
    units = [scales.unit(*each) for each in zip(old, formats, strict=True)]
    master, values = program.advance(
        weight, e.symbol(grad), low, stored, units, e.unpack(coefficients)
    )
    walk = dither.walk(e.symbol(xla.build_indices(grad)))
    phases = [walk + offset for offset in e.unpack(offsets)]
    new = [e.symbol(e.constant(1.0, torch.float32)) for _ in formats]
    for slot, fmt in enumerate(formats):
        if fmt.scaled:
            value = codec.bounded(values[slot], fmt)
            shift = scales.settle(
                e.largest(codec.finite_size(value)), scales.trial(old[slot], fmt), fmt
            )
            values[slot] = codec.encode(value, shift, phases[dither.MOMENT_STREAM], fmt)
            new[slot] = scales.from_shift(shift, fmt)
    weight, low = weights.narrow(
        master, phases[dither.WEIGHT_STREAM], program.weight_dtype, program.low_dtype
    )
    results: list[Any] = [weight, *values, *new] + ([] if low is None else [low])
    return Op.tuple([result.handle for result in results])


@cache
def _computation(program: Program) -> Callable[..., Any]:
    name = f"lowprec_{program.function.__name__}"
    computation: Callable[..., Any] = xla_op_registry.register(name, partial(_step, program))
    return computation


class XlaLaunch:
    """For batches that are neither sharded across processes nor fp64."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def start(self) -> None:
        @cache
        def sent(numbers: tuple[float, ...], dtype: torch.dtype) -> Tensor:
            return torch.tensor(numbers, dtype=dtype, device="cpu").to(self._batch.device)

        step = _computation(self._batch.program)
        for job in self._batch.jobs:
            written = [job.weight, *job.buffers, *job.scales] + (
                [] if job.low is None else [job.low]
            )
            numbers = (
                sent(job.coefficients, torch.float32),
                sent(dither.offsets(job.step), torch.int32),
            )
            results = step(*numbers, job.grad, *written)
            for tensor, result in zip(
                written, results if len(written) > 1 else [results], strict=True
            ):
                tensor.copy_(result)

    def finish(self) -> None:
        """Nothing is left."""
