"""Moments as they were computed."""

from torch import Tensor

from .base import Format, Ops, Tensors


class Plain(Format):
    """fp32 or fp64. An edited scale is multiplied in as soon as it is loaded."""

    shows_scale = False

    def encode(self, value: Tensor, tensors: Tensors, ops: Ops) -> dict[str, Tensor]:
        return {self.key: value.to(self.dtype)}
