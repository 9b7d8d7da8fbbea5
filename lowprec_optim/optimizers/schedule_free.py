"""Schedule-Free AdamW."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..engine import weight_swap
from ..rules import schedule_free
from ..rules.base import Group
from .base import Optimizer
from .settings import GradDtype, MomentDtype, check_betas, check_range


class AdamWScheduleFree(Optimizer):
    """`schedulefree.AdamWScheduleFree`, with the storage options of `Adam`.

    Call `train()` before training, and `eval()` before evaluating or saving the model.
    """

    _algorithm = schedule_free.ALGORITHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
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
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "foreach": foreach,
            "k": 0,
            "train_mode": False,
            "weight_sum": 0.0,
            "lr_max": -1.0,
            "scheduled_lr": 0.0,
        }
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(params, defaults, storage, backend, max_grad_norm, grad_dtype)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group["train_mode"] = self.param_groups[0]["train_mode"]

    def _check_group(self, group: Group) -> None:
        check_betas(group["betas"], 2)
        if not group["betas"][0]:
            raise ValueError("Invalid beta parameter at index 0: 0. eval() divides by it.")
        for key in ("lr", "eps", "weight_decay", "warmup_steps"):
            check_range(key, group[key])

    def train(self) -> None:
        """Set the weights to the point at which gradients are taken."""
        self._switch(True)

    def eval(self) -> None:
        """Set the weights to their average, which is the trained model."""
        self._switch(False)

    def _switch(self, training: bool) -> None:
        groups = [group for group in self.param_groups if group["train_mode"] != training]
        fractions = [(group, schedule_free.fraction_toward_z(group, training)) for group in groups]
        weight_swap.move_weights(self._store, fractions, {"train_mode": training})
