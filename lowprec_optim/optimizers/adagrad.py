"""Adagrad."""

from torch import Tensor
from torch.optim import Adagrad as TorchAdagrad
from torch.optim.optimizer import ParamsT

from ..rules import adagrad
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, arguments_in, stock_defaults


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, with the storage options of `Adam`.

    It is no subclass of torch's, because DeepSpeed replaces every instance of that by a new one.
    """

    _algorithm = adagrad.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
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
            TorchAdagrad,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_arguments(self, group: Group) -> None:
        stock_defaults(TorchAdagrad, **arguments_in(group, TorchAdagrad))

    def share_memory(self) -> None:
        raise RuntimeError(
            "lowprec_optim's state cannot be in shared memory. For Hogwild, use torch's Adagrad."
        )
