"""SGD."""

from torch import Tensor
from torch.optim import SGD as TorchSGD
from torch.optim.optimizer import ParamsT

from ..rules import sgd
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, arguments_in, stock_defaults


class SGD(Optimizer, TorchSGD):
    """`torch.optim.SGD`, with the storage options of `Adam`."""

    _algorithm = sgd.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        moment_dtype: MomentDtype = None,
        second_moment: str | None = None,
        extra_weight_bits: int | None = None,
        backend: str | None = None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        defaults = stock_defaults(
            TorchSGD,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_arguments(self, group: Group) -> None:
        stock_defaults(TorchSGD, **arguments_in(group, TorchSGD))
