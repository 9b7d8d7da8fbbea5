"""Being told whenever autograd has accumulated the gradient of one of an optimizer's parameters."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Container
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import torch_private
from ..state.store import Store
from ..tensors import shards

_MARKER = "_lowprec_marker"
_all_hooks: "weakref.WeakSet[GradientHooks]" = weakref.WeakSet()


def _keep_hooks_working(param: Tensor) -> None:
    """`Module.to` may call `torch.utils.swap_tensors`, after which a parameter's hooks are silent.

    The swap moves the parameter's attributes to a temporary tensor. So when a marker among them is
    freed, a swap has happened. An `OrderedDict` takes weak references, and any pickle may hold one.
    """
    torch_private.reattach_gradient_hooks(param)
    swaps = shards.is_dtensor(param) or torch.__future__.get_swap_module_params_on_conversion()
    if swaps and _MARKER not in vars(param):
        marker = vars(param)[_MARKER] = OrderedDict[object, object]()
        weakref.finalize(marker, _after_swap, id(param))


def _after_swap(key: int) -> None:
    for hooks in list(_all_hooks):
        if (param := hooks.params.get(key)) is not None:
            _keep_hooks_working(param)


def _remove(handles: dict[int, RemovableHandle], keep: Container[int] = ()) -> None:
    for key in [key for key in handles if key not in keep]:
        handles.pop(key).remove()


def _call_if_alive(method: Callable[[], Callable[[Tensor], None] | None], param: Tensor) -> None:
    if call := method():
        call(param)


class GradientHooks:
    """The hooks go away with the optimizer. `on_gradient` is a method of this object's owner."""

    def __init__(self, store: Store, on_gradient: Callable[[Tensor], None]) -> None:
        self._store, self._on_gradient = store, weakref.WeakMethod(on_gradient)
        self.params: dict[int, Tensor] = {}
        """The hooked parameters by their `id`. A weak reference would make a swap raise."""
        self._handles: dict[int, RemovableHandle] = {}
        # It must not hold the parameters, whose other hooks may refer to the optimizer.
        self._finalizer = weakref.finalize(store.optimizer, _remove, self._handles)
        _all_hooks.add(self)

    @property
    def active(self) -> bool:
        return self._finalizer.alive

    def remove(self) -> None:
        self._finalizer()

    def refresh(self) -> None:
        """Follow the groups as they now are. Frozen parameters get a hook too, for later."""
        params = self._store.params() if self.active else ()
        floats = (p for p in params if p.is_leaf and (p.is_floating_point() or p.is_complex()))
        self.params = {id(param): param for param in floats if not param.is_inference()}
        _remove(self._handles, keep=self.params)
        # The garbage collector cannot see through a hook, so it must not hold the parameters.
        hook = partial(_call_if_alive, weakref.WeakMethod(self._call))
        for key, param in self.params.items():
            if key not in self._handles:
                requires_grad = param.requires_grad
                param.requires_grad_()
                self._handles[key] = param.register_post_accumulate_grad_hook(hook)
                param.requires_grad_(requires_grad)
            _keep_hooks_working(param)

    @torch_private.disable_dynamo
    def _call(self, param: Tensor) -> None:
        if param.grad is None or not self._store.has(param):
            return
        # Up to torch 2.12, FSDP2 calls the hooks while it is still offloading the gradient.
        if (device := shards.mesh_device(param)) != "cpu" and shards.local(param).is_cpu:
            torch.get_device_module(device).current_stream().synchronize()
        _call_if_alive(self._on_gradient, param)
