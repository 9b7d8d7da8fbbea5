"""The base of optimizers that need a whole tensor at once.

Their step is a sequence of element-wise rules, which run on any backend and are all that touches
16-bit storage, with torch's reductions in between.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..rules.base import Group, Rule
from ..rules.sgd import descend
from ..storage import shards
from ..storage.formats import compute_dtype
from .base import Optimizer
from .work import Batches, Item


def _without_autocast(device: str) -> AbstractContextManager[object]:
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


class Staged(Optimizer):
    def _update(self, item: Item, grad: Tensor) -> None:
        """Step one parameter."""
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        for param in group["params"]:
            if shards.process_groups(param) or getattr(param, "_fsdp_flattened", False):
                raise ValueError(
                    f"{self._algorithm.name} needs each tensor whole, and does not support "
                    "sharded parameters. Use it with DDP, or use an element-wise optimizer."
                )

    def _prepare(self, items: Sequence[Item]) -> Callable[[], None]:
        # A trial run of the last stage's preparation finds a backend that cannot run.
        trial = Batches()
        for item in items:
            self._check_group({**item.group, "params": [item.param]})
            trial.add(Rule(descend, (0.0, 0.0)), item, item.param, ())
        self._runner.prepare(trial.all())

        def run() -> None:
            for item in items:
                with _without_autocast(item.param.device.type):
                    self._update(item, shards.part_like(item.grad, item.param))

        return run

    @staticmethod
    def _scratch(item: Item) -> Tensor:
        return torch.empty_like(shards.local(item.param), dtype=compute_dtype(item.param.dtype))

    def _apply(
        self,
        rule: Rule,
        item: Item,
        grad: Tensor,
        moment: str | None = None,
        out: Tensor | None = None,
    ) -> None:
        """Run a rule on one moment or none, and on the weight or on `out` in its place."""
        batches = Batches()
        batches.add(
            rule, item, grad, tuple(s for s in item.layout.slots if s.moment == moment), out
        )
        self._runner.prepare(batches.all())()
