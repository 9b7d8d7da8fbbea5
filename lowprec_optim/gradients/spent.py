"""The tensor that stands in `param.grad` once the parameter has stepped in backward."""

from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..tensors import shards

INSTEAD = 'To save memory and still have the gradients, use grad_dtype="int8" with ordinary steps.'

_AGAIN = (
    "would get another gradient before optimizer.step(), and step_in_backward would step it twice. "
    "To accumulate gradients, run every backward but the last inside `with handle.paused():`. "
    "If this is one backward through reentrant checkpoints, use use_reentrant=False."
)
_USED = (
    "has already stepped in backward, and its gradient is gone. So step_in_backward does not work "
    "with code that reads or edits gradients after backward: clip_grad_norm_ (use "
    "max_tensor_norm), a Trainer that clips, GradScaler (use bf16), or averaging as in DDP (use "
    "FSDP2)."
)


class SpentGrad(Tensor):
    """It has no memory, and any operation on it raises."""

    param_name: str
    is_zeroed = False
    """Zeroing does not raise at once, since code that recovers from an error may begin with it."""

    @torch.inference_mode(False)
    def __new__(cls, weight: Tensor, dtype: torch.dtype, name: str) -> "SpentGrad":
        like = torch.empty_strided(weight.shape, weight.stride(), dtype=dtype, device="meta")
        tensor: SpentGrad = torch_private.wrapper_view(cls, like, weight.device)
        tensor.param_name = name
        return tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype, name: str) -> None:
        pass

    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = torch_private.operator_name(func)
        spent = [t for t in torch_private.tree_leaves((args, kwargs)) if isinstance(t, SpentGrad)]
        if name == "zero_":
            spent[0].is_zeroed = True
            return spent[0]
        in_backward = name == "add_" and torch_private.current_backward() != -1
        raise spent[0].error(_AGAIN if in_backward else _USED)

    def error(self, problem: str = _USED) -> RuntimeError:
        return RuntimeError(f"{self.param_name!r} {problem} {INSTEAD}")

    # The rest bypass `__torch_dispatch__`, and would read the tensor's memory directly.

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise self.error()

    data: Any = property(_refuse, _refuse)
    data_ptr = share_memory_ = numpy = tolist = __dlpack__ = __reduce_ex__ = __deepcopy__ = _refuse

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.param_name!r}, which step_in_backward has used>"


def spend(param: Tensor, name: str) -> SpentGrad:
    """Free a parameter's gradient, and return what stands for this rank's shard of it."""
    assert param.grad is not None
    spent = SpentGrad(shards.local(param), param.grad.dtype, name)
    param.grad = shards.wrap_like(spent, param)
    return spent
