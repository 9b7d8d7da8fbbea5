"""The public class `Audit`."""

import copy
import numbers
import warnings
import weakref
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from ...engine.stepper import Observation
from ...rules.base import Group
from ...state.store import unwrap
from ...torch_private import disable_dynamo
from .. import bitsandbytes, extras, observing
from . import results, verdict, whole
from .following import Follower, reader_of
from .results import COLUMNS, MAX_ERROR, Result
from .track import RuleInputs
from .verdict import Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Audit:
    """Measures how far each `moment_dtype` would move each tensor's update, on your own run.

    It follows a small sample of each tensor, exactly and in each format; for Muon and Adafactor, a
    few whole tensors. Training stays the same to the bit. Print it, or show it in a notebook. If
    parameters are sharded, every rank needs one, and any rank can read its own.

    Args:
        optimizer: Ours, the class that it replaces or bitsandbytes', wrapped or not, at any point
            of a run. For bitsandbytes it also measures the error that the run has now.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._reader = reader_of(inner := unwrap(optimizer))
        if self._reader is observing:
            observing.followed(optimizer, "Audit")
        else:
            self._reader.check_state(inner, "Audit", stepped=False)
        self._name = type(inner).__name__
        # Weak, so that dropping the optimizer frees its state. The results stay.
        self._optimizer, self._follower = weakref.ref(inner), Follower()
        self._groups, self._algorithms = inner.param_groups, self._reader.algorithms(inner)
        self._names = observing.name_tracker_of(inner)
        self._check(inner)
        self._checked = False
        """Whether the state has been seen after a step."""
        self._hooks = [
            observing.before_updates(inner, self._observe),
            inner.register_step_post_hook(self._after_step).remove,
            inner.register_load_state_dict_post_hook(self._restart).remove,
        ]

    def _check(self, optimizer: torch.optim.Optimizer) -> None:
        buffers = []
        for algorithm, given in zip(self._algorithms, self._groups, strict=True):
            group = self._reader.settings_of(algorithm, given)
            try:
                with suppress(RuntimeError):  # Schedule-Free has no rule until train() is called.
                    RuleInputs(algorithm, group, step=1, fresh=True).rule()
                buffers += [algorithm.buffers_of(group, p.ndim) for p in group["params"]]
            except KeyError:
                raise observing.unreadable(optimizer, "Audit") from None
        if not any(buffers):
            raise ValueError(f"There is nothing to audit: this {self._name} keeps no moments.")
        params = (param for group in self._groups for param in group["params"])
        if all(a.whole for a in self._algorithms) and min(map(torch.numel, params)) > whole.BUDGET:
            raise ValueError(
                f"Audit follows whole tensors of {self._name}, and each of these has more than "
                f"{whole.BUDGET:,} elements."
            )

    def close(self) -> None:
        """Stop following. The results stay."""
        while self._hooks:
            self._hooks.pop()()

    def __enter__(self) -> "Audit":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _restart(self, _: object) -> None:
        self._follower = Follower()

    def _observe(self, observation: Observation) -> None:
        if (optimizer := self._optimizer()) is not None:
            self._follower.observe(optimizer, observation)

    @disable_dynamo
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self._checked:
            self._reader.check_state(optimizer, "Audit", stepped=True)
        self._groups, self._checked = optimizer.param_groups, True
        if len(self._groups) != len(self._algorithms):
            self._algorithms = self._reader.algorithms(optimizer)
        with torch.no_grad():
            self._follower.advance(optimizer)

    def _results(self) -> dict[int, Result]:
        """The results by the `id` of their parameter, in the optimizer's order."""
        named, tracks = (
            observing.named_parameters(self._groups, self._names),
            self._follower.tracks,
        )
        return results.of((name, tracks[id(p)]) for name, p in named if id(p) in tracks)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each tensor that has moved and each format, "bitsandbytes" among them if the
        optimizer is that library's.

        It has `param`, `moment_dtype`, `error`, `bytes`, the `steps` that were seen, and whether
        those were enough for the error to have `settled`.
        """
        return [record for result in self._results().values() for record in result.records()]

    def to_pandas(self) -> Any:
        """The records as a `pandas.DataFrame`."""
        return extras.data_frame(self.to_records(), COLUMNS)

    def aggregates(self) -> dict[str, float]:
        """Each format's worst and median error, as `{"<format>/worst_error": value, ...}`."""
        return results.aggregates(list(self._results().values()))

    def param_groups(self, max_error: float = MAX_ERROR) -> list[dict[str, Any]]:
        """The optimizer's groups with their present settings, split so that each tensor has the
        smallest `moment_dtype` whose error is at most `max_error`.

        Tensors that were not audited keep their group's.
        """
        if isinstance(max_error, bool) or not (
            isinstance(max_error, numbers.Real) and max_error >= 0
        ):
            raise ValueError(f"max_error should be a fraction such as 0.1, not {max_error!r}.")
        if not (found := self._results()):
            raise ValueError("The audit has seen no update yet. Train for a while first.")
        if note := verdict.too_early(list(found.values())):
            warnings.warn(note, stacklevel=2)
        named, groups = iter(observing.named_parameters(self._groups, self._names)), []
        for group in self._groups:
            by_format: dict[str | None, list[Any]] = {}
            for name, param in (next(named) for _ in group["params"]):
                result = found.get(id(param))
                choice = result.choice(max_error) if result else group.get("moment_dtype")
                item = (name, param) if "param_names" in group else param
                by_format.setdefault(choice, []).append(item)
            settings: Group = group
            if self._reader is bitsandbytes:
                settings = bitsandbytes.settings_of(self._algorithms[0], group)
            own = {k: v for k, v in settings.items() if k not in ("params", "param_names")}
            groups += [
                copy.deepcopy(own) | {"params": params, "moment_dtype": choice}
                for choice, params in by_format.items()
            ]
        return groups

    def plot(self, top: int = 40) -> "Figure":
        """Each tensor's error in each format, as a matplotlib figure.

        Of more than `top` parameters it shows those with the largest errors.
        """
        extras.require("matplotlib")
        from . import plot

        if not (found := self._results()):
            raise ValueError("There is nothing to plot: the audit has seen no update yet.")
        return plot.draw(list(found.values()), top)

    def _verdict(self) -> Verdict:
        found, left_out = self._results(), Counter[str]()
        sampled: dict[str, list[str]] = {}
        for algorithm, group in zip(self._algorithms, self._groups, strict=False):
            for param in group["params"]:
                if algorithm.whole and id(param) in found:
                    sampled.setdefault(algorithm.name, []).append(found[id(param)].param)
                elif found and id(param) not in found and param.requires_grad:
                    passed_over = algorithm.whole and id(param) not in self._follower.wholes
                    why = f"of {algorithm.name} outside the sample"
                    left_out[why if passed_over else "with no moments or no update so far"] += 1
        return Verdict(self._name, list(found.values()), left_out, sampled)

    def __repr__(self) -> str:
        return self._verdict().as_text()

    def _repr_html_(self) -> str:
        return self._verdict().as_html()
