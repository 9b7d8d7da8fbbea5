"""Adafactor."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..backends.torch_ops import on_device
from ..rules import adafactor
from ..rules.base import Group, Rule
from ..rules.sgd import descend
from ..storage import scales, shards, weights
from ..storage.formats import FACTORS
from ..storage.layout import LOW, STEP, State
from .settings import MomentDtype, check_range
from .staged import Staged
from .work import Item


class Adafactor(Staged):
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
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("Cannot combine manual `lr` and `relative_step=True` options")
        if warmup_init and not relative_step:
            raise ValueError("`warmup_init=True` requires `relative_step=True`")
        check_range("learning rate", 0.0 if lr is None else lr)
        check_range("epsilon value", eps[0])
        check_range("epsilon value", eps[1])
        check_range("beta1 value", beta1 or 0.0, 1.0)
        check_range("weight_decay value", weight_decay)
        if not clip_threshold > 0:
            raise ValueError(f"Invalid clip_threshold value: {clip_threshold}. It must be above 0.")
        if not decay_rate <= 0:
            raise ValueError(f"Invalid decay_rate value: {decay_rate}. It must be 0 or less.")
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
        super().__init__(
            params, defaults, (moment_dtype, second_moment, extra_weight_bits), backend
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["lr"] is None and not group["relative_step"]:
            raise ValueError("`relative_step=False` requires an `lr`")

    @staticmethod
    def _get_lr(group: Group, state: State) -> Tensor | float:
        """The last step size. transformers' `AdafactorSchedule` calls this."""
        if not state:
            return 0.0
        base = (
            adafactor.relative_step(group, int(state[STEP]))
            if group["relative_step"]
            else group["lr"]
        )
        return adafactor.step_size(group, base, state["_rms"])

    def _update(self, item: Item, grad: Tensor) -> None:
        group, state, change = item.group, item.state, self._scratch(item)
        weight, low = (
            shards.local(item.param),
            shards.local(state[LOW]) if item.layout.low else None,
        )
        state["_rms"].copy_(adafactor.rms(weights.widen(weight, low)))
        rest2 = item.step ** group["decay_rate"]
        numbers = (1 - rest2, rest2, group["eps"][0])
        base = adafactor.relative_step(group, item.step) if group["relative_step"] else group["lr"]
        *k, sent = on_device(
            [*numbers, 0.0 if isinstance(base, Tensor) else base], change.dtype, change.device
        )
        size = adafactor.step_size(
            group, base.reshape(()).to(sent) if isinstance(base, Tensor) else sent, state["_rms"]
        )
        if grad.ndim < 2:
            self._apply(Rule(adafactor.normalize, numbers), item, grad, "moment2", out=change)
        elif grad.numel():
            adafactor.normalize_factored(change, grad, _unscaled_factors(item), k)
        change.mul_(size / (adafactor.rms(change) / group["clip_threshold"]).clamp(min=1.0))
        if (beta1 := group["beta1"]) is not None:
            self._apply(
                Rule(adafactor.average, (beta1, 1 - beta1)), item, change, "moment1", out=change
            )
        if group["weight_decay"] != 0:
            change.addcmul_(
                weights.widen(weight, low), torch.as_tensor(size * group["weight_decay"])
            )
        self._apply(Rule(descend, (1.0, 0.0)), item, change)


def _unscaled_factors(item: Item) -> list[Tensor]:
    """The row and column means, with any scale that the user gave them folded in."""
    slots = [slot for slot in item.layout.slots if slot.moment in FACTORS]
    for slot in slots:
        item.state[slot.key].mul_(scales.unit(item.state[slot.scale_key], slot.format))
        item.state[slot.scale_key].fill_(1.0)
    return [item.state[slot.key] for slot in slots]
