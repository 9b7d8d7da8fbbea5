"""One parameter's live state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..formats.base import Extent, Spec
from ..formats.layout import LOW, Layout
from ..rules.base import Algorithm, Group, Role
from ..tensors import memory, pieces, shards, xla
from ..tensors.complex_views import as_real
from . import checks, reading, stock, variance
from .entry import Entry, Moment, Source, State
from .keys import COMPLEX, MEAN_SQUARE_WEIGHT, STAMP, STEP, flat_key
from .stamp import Stamp


def new_count(steps: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(steps, dtype=torch.int64, device="cpu")


@dataclass(eq=False)
class Record:
    """A parameter's stored tensors, and the layout that says what they mean.

    A step changes the tensors in place. Any other change makes a new record.
    """

    algorithm: Algorithm
    layout: Layout
    count: Any
    """The number of steps so far. It is an int64 tensor on the CPU, unless a user replaced it."""
    tensors: Mapping[str, Any]
    """Everything else, under our keys: the layout's tensors, any scalars, and the stamp."""

    @classmethod
    def parse(
        cls, name: str, count: Any, tensors: State, algorithm: Algorithm, group: Group
    ) -> "Record":
        """The record of tensors that someone else has put into a live state."""
        (state,) = reading.fetch_scales([{STEP: count, **tensors}], [algorithm])
        entry = reading.read(name, state, algorithm, group, live=True) or Entry(0)
        return cls(algorithm, entry.layout, count, tensors)

    @property
    def is_intact(self) -> bool:
        """Whether no tensor has been cast through `.data`, and the stamp has not been zeroed."""
        tensors, specs = self.tensors, self.layout.tensors.items()
        typed = all(getattr(tensors[key], "dtype", None) is spec.dtype for key, spec in specs)
        return typed and bool(tensors.get(STAMP))

    @property
    def is_zeroed(self) -> bool:
        """Whether someone has zeroed every stored tensor, which means that the state is reset."""
        return STAMP in self.tensors and not self.tensors[STAMP] and not self.count

    @property
    def stamp(self) -> Stamp:
        return Stamp.unpack(int(self.tensors.get(STAMP, 0)))

    @property
    def mean_square_weight(self) -> float:
        """How a mean of squares is stored. `variance` explains the number."""
        if MEAN_SQUARE_WEIGHT in self.tensors:
            return float(self.tensors[MEAN_SQUARE_WEIGHT])
        if STAMP in self.tensors and not self.tensors[STAMP]:
            return variance.weight_for(self.layout.buffers)
        return float(self.stamp.variance)

    def as_dict(self) -> State:
        return {STEP: self.count, **self.tensors}

    def with_own_count(self, name: str) -> "Record":
        """This record, with a count that a step can advance through its address."""
        count = self.count
        plain = isinstance(count, Tensor) and memory.has_address(count) and count.is_cpu
        if plain and (count.dtype, count.ndim) == (torch.int64, 0) and int(count) >= 0:
            return self
        return replace(self, count=new_count(checks.step(flat_key(name, STEP), count)))

    def entry(self, name: str) -> Entry:
        """The state at rest. Its sources are the live tensors, and only the scales are fetched."""

        def source(key: str) -> Source:
            return Source.of(flat_key(name, key), self.tensors[key])

        entry = Entry(checks.step(flat_key(name, STEP), self.count))
        for fmt in self.layout.formats:
            scale = checks.scale(flat_key(name, fmt.scale_key), self.tensors[fmt.scale_key])
            sources = {key: source(key) for key in fmt.reads}
            entry.moments[fmt.buffer.name] = Moment(fmt, sources, scale, scale)
        entry.low = source(LOW) if self.layout.low else None
        entry.scalars = stock.scalars_of(name, self.tensors, {k: k for k in self.algorithm.scalars})
        entry.is_template = self.stamp.is_template and entry.step <= 1
        entry.mean_square_weight = self.mean_square_weight
        entry.complex_dtype = (
            source(COMPLEX).dtype.to_complex() if COMPLEX in self.tensors else None
        )
        return entry

    def can_step(self, layout: Layout, param: Tensor) -> bool:
        """Whether a kernel for this layout may write to the tensors through their addresses."""
        weight = shards.local(param := as_real(param))

        def fits(key: str, spec: Spec, shape: tuple[int, ...], like_weight: bool) -> bool:
            tensor, shard = self.tensors[key], shards.local(self.tensors[key])
            if tensor.shape != spec.shape(shape) or shard.device != weight.device:
                return False
            return not like_weight or (
                shards.same_sharding(tensor, param)
                and pieces.dense_like(shard, weight, layout.memory_format)
            )

        shape = tuple(param.shape)
        return (
            self.is_intact
            and set(layout.formats) <= set(self.layout.formats)
            and layout.low == self.layout.low
            and self.mean_square_weight == variance.weight_for(layout.buffers)
            and MEAN_SQUARE_WEIGHT not in self.tensors
            and (not layout.low or fits(LOW, layout.tensors[LOW], shape, True))
            and all(
                fits(f.scale_key, layout.tensors[f.scale_key], (), False) for f in layout.formats
            )
            and all(
                fits(key, spec, fmt.buffer.shape(shape), fmt.buffer.role is not Role.FACTOR)
                for fmt in layout.formats
                for key, spec in fmt.tensors.items()
            )
        )

    def per_element(self) -> list[Tensor]:
        """The tensors that have a number for each element."""
        specs = self.layout.tensors.items()
        return [self.tensors[key] for key, spec in specs if spec.extent is Extent.ELEMENT]

    def copy_to(self, device: torch.device) -> "Record":
        """A copy on a device. The count, and what describes the tensors, stay on the CPU."""

        def copy(key: str, tensor: Tensor) -> Tensor:
            where = tensor.device if key in (STAMP, MEAN_SQUARE_WEIGHT, COMPLEX) else device
            return shards.wrap_like(xla.copyable(shards.local(tensor)).to(where, copy=True), tensor)

        tensors = {key: copy(key, torch.as_tensor(value)) for key, value in self.tensors.items()}
        return Record(self.algorithm, self.layout, new_count(int(self.count)), tensors)
