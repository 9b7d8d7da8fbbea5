"""Confirming quickly that the tensors behind a kernel's pointers have not moved or changed form."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import torch_private
from . import memory, shards

_address = Tensor.data_ptr


def _describe(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple(
        (type(t), t.dtype, t.device, t.shape, t.stride(), t.is_neg(), t.is_conj()) for t in tensors
    )


def _shardings(tensors: Sequence[Tensor]) -> list[tuple[type, object]]:
    return [(type(tensor), torch_private.sharding_of(tensor)) for tensor in tensors]


def _never(*_: Tensor) -> bool:
    return False


class _Shapes:
    """The types, dtypes, devices, shapes and strides of some tensors.

    Parameters that are alike share one, which then stays in the processor's cache during a step.
    """

    def __init__(self, description: tuple[Any, ...]) -> None:
        self._description = description
        self.match_quickly: Any = _never

    def match(self, tensors: Sequence[Tensor]) -> bool:
        """torch's guard also objects to what does not matter here, such as autocast being on."""
        if not all(map(memory.has_address, tensors)) or _describe(tensors) != self._description:
            return False
        self.match_quickly = torch_private.tensor_guard(tensors) or _never
        return True


_shapes: "weakref.WeakValueDictionary[object, _Shapes]" = weakref.WeakValueDictionary()


class Fingerprint:
    """Everything about one parameter's weight, state and gradient, except their contents and the
    gradient's address. It keeps the state alive, but neither the weight nor the gradient.
    """

    __slots__ = (
        "_addresses",
        "_aliases",
        "_arrays",
        "_grad_offset",
        "_if_freed",
        "_shapes",
        "_shardings",
        "_state",
    )

    def __init__(self, weight: Tensor, state: Sequence[Tensor], grad: Tensor) -> None:
        self._state, self._arrays = tuple(state), tuple(t for t in state if t.ndim)
        self._aliases = [tensor.detach() for tensor in state if not tensor.ndim]
        """While an alias holds the memory of a scalar, its address alone identifies it."""
        given = weight, *state, grad
        self._shardings = _shardings(given) if any(map(shards.is_dtensor, given)) else None
        description = _describe([*map(shards.local, (weight, *self._arrays, grad))])
        self._shapes = _shapes.setdefault(description, _Shapes(description))
        self._addresses = [_address(shards.local(tensor)) for tensor in (*state, weight)]
        grad = shards.local(grad)
        self._grad_offset = grad.storage_offset()
        self._if_freed = self._grad_offset * grad.element_size() if grad.numel() else -1
        """The address that the gradient has once its storage is freed."""

    @classmethod
    def of(cls, weight: Tensor, state: Sequence[Tensor], grad: Tensor) -> "Fingerprint | None":
        """None if some tensor has no address that a later step could compare, or if the kernel
        reads a copy of the gradient because that is lazily conjugated.
        """
        has_addresses = all(memory.has_address(shards.local(t)) for t in (weight, grad))
        alike = has_addresses and shards.same_sharding(grad, weight)
        return cls(weight, state, grad) if alike and not shards.local(grad).is_conj() else None

    def grad_address(self, weight: Tensor, grad: Tensor) -> int | None:
        """The address of a new gradient, or None if anything else has changed.

        On small tensors, this is most of a step's time.
        """
        state, tensors = self._state, (weight, *self._arrays, grad)
        if self._shardings:
            if _shardings((weight, *state, grad)) != self._shardings:
                return None
            state, tensors = tuple(map(shards.local, state)), tuple(map(shards.local, tensors))
            weight, grad = tensors[0], tensors[-1]
        if not (self._shapes.match_quickly(*tensors) or self._shapes.match(tensors)):
            return None
        if [*map(_address, state), _address(weight)] != self._addresses:
            return None
        address = _address(grad)
        in_place = grad.storage_offset() == self._grad_offset and address != self._if_freed
        return address if in_place else None
