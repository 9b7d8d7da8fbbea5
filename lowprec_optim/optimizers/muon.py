"""Muon."""

from typing import Any

from torch import Tensor
from torch.optim import Muon as TorchMuon
from torch.optim.optimizer import ParamsT

from ..rules import muon
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, arguments_in, stock_defaults


def muon_defaults(adjust_lr_fn: str | None, **arguments: Any) -> dict[str, Any]:
    """torch checks the arguments, but before 2.14 it does not know "spectral_unclamped"."""
    newer = adjust_lr_fn == "spectral_unclamped"
    defaults = stock_defaults(TorchMuon, adjust_lr_fn=None if newer else adjust_lr_fn, **arguments)
    return defaults | {"adjust_lr_fn": adjust_lr_fn}


def check_settings(group: Group) -> None:
    if group["ns_steps"] >= 100:
        raise ValueError("Number of steps must be less than 100 for computational efficiency")
    if len(group["ns_coefficients"]) != 3:
        raise ValueError("Coefficients must be a tuple of exactly 3 values")
    muon.lr_adjustment(group["adjust_lr_fn"], 1, 1)


class Muon(Optimizer, TorchMuon):
    """`torch.optim.Muon`, with the storage options of `Adam`."""

    _algorithm = muon.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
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
        defaults = muon_defaults(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_arguments(self, group: Group) -> None:
        muon_defaults(**arguments_in(group, TorchMuon))

    def _check_group(self, group: Group) -> None:
        check_settings(group)
        for param in group["params"]:
            if param.ndim != 2:
                raise ValueError(
                    "Muon only supports 2D parameters whereas we found a parameter with size: "
                    f"{param.size()}"
                )
