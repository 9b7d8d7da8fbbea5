"""Prodigy."""

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules import prodigy
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, check_betas, check_range


class Prodigy(Optimizer):
    """`prodigyopt.Prodigy`, with the storage options of `Adam`.

    `fsdp_in_use` changes nothing: FSDP2's shards are found and summed over. `slice_p` samples the
    same elements for the estimate, but saves no memory.
    """

    _algorithm = prodigy.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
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
        defaults = {
            "lr": lr,
            "betas": tuple(betas),
            "beta3": beta3,
            "eps": eps,
            "weight_decay": weight_decay,
            "decouple": decouple,
            "use_bias_correction": use_bias_correction,
            "safeguard_warmup": safeguard_warmup,
            "d0": d0,
            "d_coef": d_coef,
            "growth_rate": growth_rate,
            "fsdp_in_use": fsdp_in_use,
            "slice_p": slice_p,
            **dict(zip(prodigy.SHARED, (d0, d0, 0.0, 0.0, d0, 0), strict=True)),
        }
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group.update({key: self.param_groups[0][key] for key in prodigy.SHARED})

    def _check_group(self, group: Group) -> None:
        check_betas(group["betas"], 2)
        for key in ("lr", "weight_decay", "d_coef", "growth_rate"):
            check_range(key, group[key])
        check_range("beta3", group["beta3"] or 0, 1.0)
        for key in ("d0", "eps"):
            if not group[key] > 0:
                raise ValueError(f"Invalid {key}: {group[key]}. It must be above 0.")
        if type(group["slice_p"]) is not int or group["slice_p"] < 1:
            raise ValueError(f"Invalid slice_p: {group['slice_p']!r}. Give a count from 1.")
