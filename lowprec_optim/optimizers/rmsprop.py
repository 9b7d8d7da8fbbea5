"""RMSprop."""

from torch import Tensor
from torch.optim import RMSprop as TorchRMSprop
from torch.optim.optimizer import ParamsT

from ..rules import rmsprop
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, arguments_in, stock_defaults


class RMSprop(Optimizer, TorchRMSprop):
    """`torch.optim.RMSprop`, with the storage options of `Adam`."""

    _algorithm = rmsprop.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        moment_dtype: MomentDtype = None,
        second_moment: str | None = None,
        extra_weight_bits: int | None = None,
        backend: str | None = None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        defaults = stock_defaults(
            TorchRMSprop,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_arguments(self, group: Group) -> None:
        stock_defaults(TorchRMSprop, **arguments_in(group, TorchRMSprop))
