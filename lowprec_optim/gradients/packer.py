"""`grad_dtype="int8"`: packing each gradient as soon as autograd has delivered it."""

import math
import weakref
from functools import partial

import torch
from torch import Tensor

from .. import torch_private
from ..backends.runner import Runner
from ..formats import blocks, gradient
from ..formats.base import HALVES
from ..state.store import Store
from ..tensors import memory, shards, xla
from .hooks import GradientHooks
from .packed import PackedGrad, packed_sum_of
from .sums import Kernels, PackedSum

_owners: "weakref.WeakValueDictionary[int, Packer]" = weakref.WeakValueDictionary()
"""By a parameter's `id`, the packer of the optimizer that was last used with it."""


def parse_grad_dtype(value: object) -> bool:
    """Whether a value of `grad_dtype` asks for 8 bits."""
    if value is not None and str(value).strip().lower() not in ("int8", "8bit", "torch.int8"):
        raise ValueError(f"Invalid grad_dtype: {value!r}. Choose 'int8' or None.")
    return value is not None


def _check(param: Tensor, error: type[Exception]) -> None:
    if xla.on_xla(param):
        problem = "on XLA, whose compiler decides itself how long a gradient lives"
    elif torch_private.is_fsdp1_flat(param):
        problem = "with FSDP1. Use FSDP2: torch.distributed.fsdp.fully_shard"
    elif memory.is_capturing():
        problem = "in a CUDA graph, whose every replay would repeat the dither"
    else:
        return
    raise error(f'grad_dtype="int8" does not work {problem}.')


def _is_worth_packing(param: Tensor) -> bool:
    """The answer is the same on all ranks."""
    narrow = param.dtype in (torch.float32, *HALVES)
    return narrow and not blocks.obstacle(param.shape, param)


def _is_in_use(param: Tensor) -> bool:
    """Whether the program holds a parameter's dense gradient, or a flat buffer that contains it.
    Such a gradient has to stay, since it may be zeroed or averaged through that reference.
    """
    assert param.grad is not None
    alias, original = param.grad.detach(), weakref.ref(param.grad)
    param.grad = None
    param.grad = alias if (held := original()) is None else held
    return held is not None or memory.is_slice(alias)


def _is_plain(grad: Tensor | None) -> bool:
    """Whether a gradient is an ordinary dense tensor, with no graph to differentiate again."""
    shard = shards.local(grad)
    is_dense = type(shard) is Tensor and memory.has_address(shard)
    return is_dense and not getattr(grad, "requires_grad", False)


def _can_pack(param: Tensor) -> bool:
    """No variable may hold the gradient here, or `_is_in_use` would find that reference."""
    if not (_is_plain(param.grad) and _is_worth_packing(param)):
        return False
    if shards.is_dtensor(param):
        return shards.same_sharding(param.grad, param)
    return not _is_in_use(param)


class Packer:
    def __init__(self, store: Store, runner: Runner) -> None:
        for param in store.params():
            _check(param, ValueError)
        self._store, self._kernels = store, Kernels(runner)
        self._last_backward = -1
        self.hooks = GradientHooks(store, self.pack)
        self.refresh()

    def refresh(self) -> None:
        self.hooks.refresh()
        for key, param in self.hooks.params.items():
            _owners[key] = self
            if packed := packed_sum_of(param.grad):
                packed.step = self._store.step_count(param)

    def nbytes(self, param: Tensor) -> int:
        """The size of a parameter's gradient over all ranks. If it has none, that of the next."""
        grad = shards.local(param.grad)
        is_dense = grad is not None and memory.addressable(grad)
        if is_dense or not _is_worth_packing(param):
            return param.nbytes
        specs = gradient.SPECS.values()
        return sum(math.prod(spec.shape(param.shape)) * spec.dtype.itemsize for spec in specs)

    def pack(self, param: Tensor) -> None:
        """Once a gradient is packed, autograd adds to it without our help."""
        if _owners.setdefault(id(param), self) is not self:
            return
        _check(param, RuntimeError)
        if packed := self._new_sum(param):
            packed.add(shards.local(param.grad))
            self._install(param, packed)
        elif shards.is_dtensor(param.grad) and memory.is_slice(shard := shards.local(param.grad)):
            # FSDP2 cuts a module's gradients from one buffer, which a small one would keep alive.
            param.grad = shards.wrap_like(shard.clone(), param.grad)
        backward = torch_private.current_backward()
        if shards.world_size() > 1 and backward not in (-1, self._last_backward):
            self._last_backward = backward
            # One callback queues another, which then runs after DDP has written the averages.
            torch_private.after_backward(partial(torch_private.after_backward, self._pack_others))

    def _pack_others(self) -> None:
        """DDP gives a dense gradient to a parameter that only other ranks have used. It must be
        rounded as it is there, or the replicas would drift apart.
        """
        for param in self.hooks.params.values():
            if packed := self._new_sum(param):
                packed.overwrite(shards.local(param.grad))
                self._install(param, packed)

    def _new_sum(self, param: Tensor) -> PackedSum | None:
        """An empty sum, if the parameter has a dense gradient that should be packed."""
        if not _can_pack(param):
            return None
        return PackedSum(shards.local(param.grad), self._kernels, self._store.step_count(param))

    def _install(self, param: Tensor, packed: PackedSum) -> None:
        assert param.grad is not None
        param.grad = shards.wrap_like(PackedGrad.of(packed, param.grad.dtype), param.grad)
