"""The public base of element-wise optimizers. docs/adding-an-optimizer.md has an example."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..backends.composite import Untraceable
from ..backends.program import Form
from ..formats.options import Options
from ..rules import declared
from ..rules.base import Group, Moments, Progress, Rule, Update, rule_of
from . import update_checks
from .base import Optimizer
from .settings import GradDtype, MomentDtype


class Elementwise(Optimizer):
    """Subclass this with `buffers`, `coefficients` and `update`, to get a fused optimizer.

    Args:
        defaults: The settings of a param group, as for `torch.optim.Optimizer`. The other
            arguments are those of `Adam`.
    """

    buffers: ClassVar[Mapping[str, str]] = {}
    """Each moment's name and kind: "squares" for one that is never negative, "mean" for one with a
    sign, "mean / <name>" if the update divides that by the root of some squares, and "weight" for a
    copy of the weight. A copy begins as the weight, and the others as zeros.
    """

    @staticmethod
    def coefficients(group: Group, step: int) -> Mapping[str, Any]:
        """The numbers and bools that `update` needs, by name. `step` counts from 1."""
        raise NotImplementedError("A subclass of Elementwise defines `coefficients`.")

    @staticmethod
    def update(weight: Tensor, grad: Tensor, moments: Moments, k: Any) -> Update:
        """The new weight, and a dict of the new moments. `k` has the coefficients as attributes."""
        raise NotImplementedError("A subclass of Elementwise defines `update`.")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).keys().isdisjoint(("buffers", "coefficients", "update")):
            return
        algorithm, update = declared.declare(cls.__name__, cls.buffers), cls.update

        def function(weight: Tensor, grad: Tensor, moments: Moments, k: Any) -> Update:
            new, kept = update(weight, grad, moments, k)
            # Copied, since a moment may be the old weight, which is overwritten first.
            return new, {name: x * 1 for name, x in kept.items()}

        own, checked = rule_of(update, cls.coefficients), set[tuple[Form, bool]]()

        def rule(group: Group, progress: Progress) -> Rule:
            made, has_blocks = own(group, progress), Options.of(group).asks_for_blocks
            if (key := (Form.of(made), has_blocks)) not in checked:
                rules = [made, *update_checks.rules_ahead(own, group)]
                try:
                    update_checks.check_operations(rules, algorithm.buffers)
                except Untraceable as error:
                    raise TypeError(f"In {cls.__name__}.update: {error}") from error
                if has_blocks:
                    update_checks.check_ratios(rules, algorithm.buffers, cls.__name__)
                checked.add(key)
            return made._replace(function=function)

        cls._algorithm = replace(algorithm, rule=rule)
        cls._fixed = {declared.DECLARATION: cls._algorithm.identity}

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        *,
        moment_dtype: MomentDtype = None,
        second_moment: str | None = None,
        extra_weight_bits: int | None = None,
        backend: str | None = None,
        max_grad_norm: float | None = None,
        grad_dtype: GradDtype = None,
    ) -> None:
        if not self._fixed:
            raise TypeError("Subclass Elementwise, with `buffers`, `coefficients` and `update`.")
        storage = moment_dtype, second_moment, extra_weight_bits
        super().__init__(
            params, {**defaults, **self._fixed}, storage, backend, max_grad_norm, grad_dtype
        )

    def _check_group(self, group: Group) -> None:
        self._algorithm.rule(group, Progress(1, True))

    def _check_loaded(self, group: Group, own: Group) -> None:
        if group.get("maximize") and "maximize" not in own:
            raise ValueError(f"maximize=True is a setting that {type(self).__name__} lacks.")
        super()._check_loaded(group, own)
