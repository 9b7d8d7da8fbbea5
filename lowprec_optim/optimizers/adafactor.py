"""Adafactor."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules import adafactor
from ..rules.base import Group
from ..state.entry import State
from ..state.keys import STEP
from .base import Optimizer
from .settings import GradDtype, MomentDtype, check_range


class Adafactor(Optimizer):
    """`transformers.optimization.Adafactor`, with the storage options of `Adam`."""

    _algorithm = adafactor.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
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
        if lr is not None and relative_step:
            raise ValueError("Cannot combine manual `lr` and `relative_step=True` options")
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        self._check_arguments(defaults)
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def _check_arguments(self, group: Group) -> None:
        if group["warmup_init"] and not group["relative_step"]:
            raise ValueError("`warmup_init=True` requires `relative_step=True`")
        check_range("learning rate", 0.0 if group["lr"] is None else group["lr"])
        check_range("epsilon value", group["eps"][0])
        check_range("epsilon value", group["eps"][1])
        check_range("beta1 value", group["beta1"] or 0.0, 1.0)
        check_range("weight_decay value", group["weight_decay"])
        if not (threshold := group["clip_threshold"]) > 0:
            raise ValueError(f"Invalid clip_threshold value: {threshold}. It must be above 0.")
        if not (rate := group["decay_rate"]) <= 0:
            raise ValueError(f"Invalid decay_rate value: {rate}. It must be 0 or less.")

    def _check_group(self, group: Group) -> None:
        if group["lr"] is None and not group["relative_step"]:
            raise ValueError("`relative_step=False` requires an `lr`")

    @staticmethod
    def _get_lr(group: Group, state: State) -> Tensor | float:
        """The last step size. transformers' `AdafactorSchedule` calls this."""
        if not state:
            return 0.0
        base = adafactor.base_step_size(group, int(state[STEP]))
        size: Tensor | float = adafactor.step_size(base, state["_rms"], adafactor.least_rms(group))
        return size
