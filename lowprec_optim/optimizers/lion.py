"""Lion."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules import lion
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, check_range


class Lion(Optimizer):
    """`lion_pytorch.Lion`, with the storage options of `Adam`. `use_triton` changes nothing."""

    _algorithm = lion.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        moment_dtype: MomentDtype = None,
        second_moment: str | None = None,
        extra_weight_bits: int | None = None,
        backend: str | None = None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        defaults = {"lr": lr, "betas": tuple(betas), "weight_decay": weight_decay}
        self._check_arguments(defaults)
        if decoupled_weight_decay:
            if not lr:
                raise ValueError("decoupled_weight_decay divides by the first lr, which is 0.")
            defaults[lion.DECAY_LR] = float(lr)
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_arguments(self, group: Group) -> None:
        check_range("learning rate", group["lr"])
        check_range("weight_decay value", group["weight_decay"])
        beta1, beta2 = group["betas"]
        check_range("beta parameter at index 0", beta1, 1.0)
        check_range("beta parameter at index 1", beta2, 1.0)
