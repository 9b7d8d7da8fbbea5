"""AdEMAMix."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules import ademamix
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, check_betas, check_range, moment_dtype_of_bits


class AdEMAMix(Optimizer):
    """`bitsandbytes.optim.AdEMAMix`, with the storage options of `Adam`.

    `optim_bits=8` means `moment_dtype="int8"`. `min_8bit_size` and `is_paged` change nothing.
    """

    _algorithm = ademamix.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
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
        by_bits = moment_dtype_of_bits(optim_bits)
        moment_dtype = by_bits if optim_bits == 8 and moment_dtype is None else moment_dtype
        slow = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "eps": eps,
            "weight_decay": weight_decay,
            **slow,
        }
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_group(self, group: Group) -> None:
        check_betas(group["betas"], 3)
        for key in ("lr", "eps", "weight_decay", "alpha", "t_alpha", "t_beta3"):
            check_range(key, group[key] or 0)
