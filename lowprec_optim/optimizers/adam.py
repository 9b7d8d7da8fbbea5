"""Adam and AdamW."""

from typing import ClassVar

from torch import Tensor
from torch.optim import Adam as TorchAdam
from torch.optim import AdamW as TorchAdamW
from torch.optim.optimizer import ParamsT

from ..rules import adam
from ..rules.base import Group
from .base import Optimizer
from .settings import (
    PADDLE_VARIABLE,
    VARIABLE,
    GradDtype,
    MomentDtype,
    arguments_in,
    stock_defaults,
)


class Adam(Optimizer, TorchAdam):
    """`torch.optim.Adam`, with a choice of how its moments are stored.

    Args:
        moment_dtype: "int4", "int8", "fp16", "bf16" or "fp32". Unset: `LOWPREC_MOMENT_DTYPE`, then
            `xpu_adamw_moment_dtype`, then the weight's own dtype.
        second_moment: "root" stores its square root, "linear" the moment. Unset: root for fp16.
        extra_weight_bits: 8 or 16 keeps that many more bits of each bf16 weight. Unset or 0:
            updates to 16-bit weights are dithered.
        backend: "auto", "torch", "numba" or "triton". Unset: `LOWPREC_BACKEND`, then "auto".
        max_grad_norm: Clip the gradients of all groups to this joint norm inside the step, as
            `clip_grad_norm_` would before it. `.grad` is not changed.
        grad_dtype: "int8" keeps each gradient in 8 bits from the moment that autograd delivers it.

    The first three are valid in a param group too. `foreach` and `fused` change nothing.
    """

    _algorithm = adam.ALGORITHM
    _variables = (VARIABLE, PADDLE_VARIABLE)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        moment_dtype: MomentDtype = None,
        second_moment: str | None = None,
        extra_weight_bits: int | None = None,
        backend: str | None = None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        defaults = stock_defaults(
            TorchAdam,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_arguments(self, group: Group) -> None:
        stock_defaults(TorchAdam, **arguments_in(group, TorchAdam))


class AdamW(Adam, TorchAdamW):
    """`torch.optim.AdamW`, with the storage options of `Adam`."""

    _fixed: ClassVar[Group] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        moment_dtype: MomentDtype = None,
        second_moment: str | None = None,
        extra_weight_bits: int | None = None,
        backend: str | None = None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            moment_dtype=moment_dtype,
            second_moment=second_moment,
            extra_weight_bits=extra_weight_bits,
            backend=backend,
            max_grad_norm=max_grad_norm,
            grad_dtype=grad_dtype,
        )
