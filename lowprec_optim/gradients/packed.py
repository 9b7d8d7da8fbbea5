"""The tensor that stands in `param.grad` for an 8-bit gradient.

Autograd, clipping and GradScaler work on the packed sum itself. Any other operation runs on a dense
copy, which is packed again if the operation wrote to it. A view is another `PackedGrad` of the same
sum, so a write to a view reaches the gradient too.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..formats.base import GRAD
from ..tensors import memory, shards
from ..torch_private import tree_leaves, tree_map_only
from .sums import PackedSum


class PackedGrad(Tensor):
    """Its shape, strides and offset say which elements of the sum's dense copy it shows."""

    packed: PackedSum

    @torch.inference_mode(False)
    def __new__(cls, packed: PackedSum, like: Tensor) -> "PackedGrad":
        device = packed.tensors[GRAD].device
        tensor: PackedGrad = torch_private.wrapper_view(cls, like, device)
        tensor.packed = packed
        return tensor

    def __init__(self, packed: PackedSum, like: Tensor) -> None:
        pass

    @classmethod
    def of(cls, packed: PackedSum, dtype: torch.dtype) -> "PackedGrad":
        return cls(packed, packed.meta.to(dtype))

    @property
    def is_whole(self) -> bool:
        return self.shape == self.packed.meta.shape and self.stride() == self.packed.meta.stride()

    def within(self, dense: Tensor) -> Tensor:
        """The elements that this tensor shows, as a view of a dense copy of the whole sum."""
        return dense.as_strided(self.shape, self.stride(), self.storage_offset())

    def dense(self) -> Tensor:
        return self.within(self.packed.dense(self.dtype))

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = torch_private.operator_name(func), kwargs or {}
        # In inference mode, operators such as `to` and `reshape` have not been broken down yet.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if "foreach" in name:
            return _one_at_a_time(func, name, args, kwargs)
        if torch.Tag.inplace_view in func.tags and name != "detach_":
            raise RuntimeError(f"{name} cannot change the shape of an 8-bit gradient. {_CLONE}")
        if name.startswith("recv_"):
            raise RuntimeError(f"An 8-bit gradient cannot be a buffer to receive into. {_CLONE}")
        if func.is_view and isinstance(args[0], PackedGrad):
            return _view(func, args, kwargs)
        result = _shortcut(name, args, kwargs)
        return _on_dense_copies(func, args, kwargs) if result is NotImplemented else result

    # The rest bypass `__torch_dispatch__`, and would read the tensor's memory directly.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        """`Module.to` assigns here, with another dtype or device."""
        if packed_sum_of(tensor) is self.packed and self.is_whole:
            return
        if not (self.is_whole and tensor.is_floating_point()) or memory.is_slice(tensor):
            raise RuntimeError(f"An 8-bit gradient cannot share another tensor's memory. {_ASSIGN}")
        packed = PackedSum(tensor, self.packed.kernels, self.packed.step)
        packed.overwrite(tensor)
        torch_private.set_data(self, PackedGrad.of(packed, tensor.dtype))
        self.packed = packed

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError(f"An 8-bit gradient has no dense memory to point to or share. {_CLONE}")

    data_ptr = share_memory_ = __dlpack__ = _refuse

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False  # A write would not reach the gradient.
        return array

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dense())


_CLONE = "Its clone() is an ordinary tensor."
_ASSIGN = "Assign to param.grad itself."


def packed_sum_of(grad: object) -> PackedSum | None:
    """The sum behind a gradient, or behind this rank's shard of it, if it shows the whole sum."""
    shard = shards.local(grad)
    return shard.packed if isinstance(shard, PackedGrad) and shard.is_whole else None


def stored_tensor_of(grad: Tensor) -> Tensor:
    """The tensor that a kernel reads a gradient's elements from: its codes, if it is packed."""
    packed = packed_sum_of(grad)
    return shards.wrap_like(packed.tensors[GRAD], grad) if packed else grad


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, *others = args
    whole = tensor.packed.meta.to(tensor.dtype)

    def wrap(view: Tensor) -> Tensor:
        if view.dtype != tensor.dtype or view.is_neg():
            raise RuntimeError(f"An 8-bit gradient has no {view.dtype} bits to view. {_CLONE}")
        return PackedGrad(tensor.packed, view)

    return tree_map_only(Tensor, wrap, func(tensor.within(whole), *others, **kwargs))


def _on_dense_copies(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copies: dict[PackedSum, Tensor] = {}
    originals: dict[int, PackedGrad] = {}

    def dense(tensor: PackedGrad) -> Tensor:
        if tensor.packed not in copies:
            copies[tensor.packed] = tensor.packed.dense(tensor.dtype)
        view = tensor.within(copies[tensor.packed])
        originals[id(view)] = tensor
        return view

    dense_args, dense_kwargs = tree_map_only(PackedGrad, dense, (args, kwargs))
    result = func(*dense_args, **dense_kwargs)
    torch_private.wait_for_collective(func, result)
    written = tree_leaves(torch_private.written_arguments(func, args, kwargs))
    for packed in dict.fromkeys(each.packed for each in written if isinstance(each, PackedGrad)):
        packed.overwrite(copies[packed])
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _one_at_a_time(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on lists of tensors, with no more than one dense copy alive."""
    results, count = [], next(len(arg) for arg in args if isinstance(arg, list))
    if name.startswith("_foreach_addc") and isinstance(args[-1], Tensor):
        return _on_dense_copies(func, args, kwargs)  # That tensor has a number for each item.
    for index in range(count):
        items = [arg[index] if isinstance(arg, list) else arg for arg in args]
        result = _shortcut(name, items, kwargs)
        if result is NotImplemented:
            lists = [arg[index : index + 1] if isinstance(arg, list) else arg for arg in args]
            (result,) = _on_dense_copies(func, lists, kwargs) or [None]
        results.append(result)
    return None if name.endswith("_") else results


# Each shortcut has the arguments of its operator, and returns NotImplemented if it cannot serve.


def _add(grad: PackedGrad, other: Any, alpha: Any = 1) -> Any:
    dense = isinstance(other, Tensor) and other.layout == torch.strided
    if not (dense and other.is_floating_point() and alpha == 1):
        return NotImplemented
    if (other.shape, other.device) != (grad.shape, grad.device):
        return NotImplemented
    grad.packed.add(other)
    return grad


def _multiply(grad: PackedGrad, factor: Any) -> Any:
    if not _is_number(factor):
        return NotImplemented
    grad.packed.multiply(factor)
    return grad


def _divide(grad: PackedGrad, divisor: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode or not _is_number(divisor):
        return NotImplemented
    return _multiply(grad, torch.as_tensor(divisor, dtype=torch.float32).reciprocal())


def _is_number(value: object) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, numbers.Real)


def _clamp_min(grad: PackedGrad, least: Any) -> Any:
    if not isinstance(least, numbers.Real):
        return NotImplemented
    grad.packed.clamp_min(float(least))
    return grad


def _clamp_max(grad: PackedGrad, most: Any) -> Any:
    if not isinstance(most, numbers.Real):
        return NotImplemented
    grad.packed.clamp_max(float(most))
    return grad


def _zero(grad: PackedGrad) -> Any:
    grad.packed.zero()
    return grad


def _copy(grad: PackedGrad, source: Tensor, non_blocking: bool = False) -> Any:
    grad.packed.overwrite(source.to(grad.device, grad.dtype).expand(grad.shape))
    return grad


def _vector_norm(
    grad: PackedGrad, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if dim is not None or keepdim or not (order > 0 and grad.numel()):
        return NotImplemented
    return grad.packed.norm(order).to(dtype or grad.dtype)


def _foreach_norm(grad: PackedGrad, order: Any = 2, dtype: Any = None) -> Any:
    return _vector_norm(grad, order, dtype=dtype)


def _unscale(grad: PackedGrad, found_inf: Tensor, inverse_scale: Tensor) -> Any:
    if grad.numel():
        found_inf.masked_fill_(~grad.packed.norm(math.inf).isfinite(), 1.0)
    return _multiply(grad, inverse_scale.reshape(()))


_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "add_": _add,
    "mul_": _multiply,
    "div_": _divide,
    "clamp_min_": _clamp_min,
    "clamp_max_": _clamp_max,
    "zero_": _zero,
    "copy_": _copy,
    "linalg_vector_norm": _vector_norm,
    "_foreach_norm": _foreach_norm,
    torch_private.UNSCALE_OPERATOR: _unscale,
}


def _shortcut(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    shortcut = _SHORTCUTS.get(name) or _SHORTCUTS.get(name.removeprefix("_foreach_"))
    if shortcut is None or not isinstance(args[0], PackedGrad) or not args[0].is_whole:
        return NotImplemented
    return shortcut(*args, **kwargs)
