"""Following an optimizer's moments through a run."""

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.compiler import is_compiling

from ...files import PathLike
from ...state.keys import STEP
from ...state.store import is_ours
from ...tensors import shards
from ...torch_private import disable_dynamo
from .. import extras, observing, words
from . import journal, peaks, signals
from .timeline import SMALLEST_SPIKE, USUAL_FACTOR, Timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = ("step", "param", "moment", "scale", "absmax", "nonfinite")


def parse_every(every: object) -> int:
    if isinstance(every, bool) or not isinstance(every, numbers.Integral) or int(every) < 1:
        raise ValueError(f"every should be a positive number of steps, not {every!r}.")
    return int(every)


class History:
    """Records each moment's scale, largest element and count of inf and NaN after steps.

    Where the optimizer clips, it also records each gradient's norm before clipping.
    Memory is bounded: from 1,024 samples on, neighbours merge and keep the more alarming one.
    If the state is sharded, every rank needs a History with the same `every`. Step numbers follow
    the optimizer's state, also after a load. A state that cannot be read raises `TypeError`, at the
    first step at the latest.

    Args:
        optimizer: Ours or the class that it replaces, wrapped or not.
        every: Record the steps whose number is a multiple of this.
        path: A JSON Lines file to append every sample to, for `History.load`.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, every: int = 1, path: PathLike | None = None
    ) -> None:
        inner = observing.followed(optimizer, "History")
        self._every = parse_every(every)
        self._writer: journal.Writer | None = None if path is None else journal.Writer(path)
        self._timeline: Timeline = Timeline()
        self._step: int | None = None
        self._recorder = signals.Recorder()
        self._hooks: list[observing.Remove] = [
            inner.register_step_post_hook(self._after_step).remove,
            inner.register_load_state_dict_post_hook(self._after_load).remove,
        ]
        if is_ours(inner):
            self._hooks.append(observing.before_updates(inner, self._recorder.observe))

    @classmethod
    def load(cls, path: PathLike) -> "History":
        """The history in a file, which may end in a cut line. It follows no optimizer."""
        history = cls.__new__(cls)
        history._timeline, history._hooks = Timeline(), []
        for step, sample in journal.read(path):
            history._timeline.add(step, sample)
        return history

    def close(self) -> None:
        """Stop recording. What was recorded stays."""
        while self._hooks:
            self._hooks.pop()()

    def add_loss(self, loss: torch.Tensor | float) -> None:
        """Give the loss of the step that is coming, before `optimizer.step()`. Several losses for
        one step are averaged. Nothing waits for the device.
        """
        if self._hooks:
            self._recorder.add_loss(loss)

    def __enter__(self) -> "History":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _after_load(self, _: torch.optim.Optimizer) -> None:
        self._step = None

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # Most steps are only counted. Turning dynamo off for that would cost more than the count.
        if is_compiling() or self._step is None or (self._step + 1) % self._every == 0:
            self._advance(optimizer)
        else:
            self._step += 1
            self._recorder.end_step(self._step)

    @disable_dynamo
    def _advance(self, optimizer: torch.optim.Optimizer) -> None:
        if self._step is None:
            observing.check_state(optimizer, "History", stepped=True)
            counts = (state.get(STEP, 1) for state in optimizer.state.values())
            self._step = max((int(shards.local(count)) for count in counts), default=1)
        else:
            self._step += 1
        self._recorder.end_step(self._step)
        if self._step % self._every == 0:
            sample = peaks.sample(optimizer, *self._recorder.collect())
            self._timeline.add(self._step, sample)
            if self._writer:
                self._writer.append(self._step, sample)

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each sample of each moment.

        Where they were recorded, it has the largest `loss` since the last sample, and the
        parameter's `grad_norm` in the step that had the largest joint norm since then.
        """
        table = self._timeline.table()
        slots, columns = np.nonzero(table["step"] >= 0)
        cells, keys = table[slots, columns], np.array(list(self._timeline.keys), "O")
        param, moment = keys.reshape(-1, 2)[columns].T
        data = {field: cells[field] for field in ("step", "absmax", "nonfinite")}
        data |= {"param": param, "moment": moment, "scale": cells["scale"].astype(float)}
        more = [field for field in ("grad_norm", "loss") if not np.isnan(cells[field]).all()]
        data |= {field: cells[field].astype(float) for field in more}
        return extras.data_frame(data, (*COLUMNS, *more))

    def spikes(self, factor: float = USUAL_FACTOR) -> list[dict[str, Any]]:
        """What stood out by `factor` or more, worst first.

        Each is a dict of `step`, `param`, `moment`, `factor`, `absmax` and `nonfinite`. First come
        the first inf or NaN, with the factor inf. Then come steps at which the loss or the
        gradients' norm rose by so many times its usual spread; these also have `causes`,
        `grad_norm` and `loss`, and their `param` is the first cause or None. Last come moments
        whose largest element rose to so many times the upper quartile of its last 32 samples.
        """
        if not factor >= SMALLEST_SPIKE:
            raise ValueError(f"factor should be at least {SMALLEST_SPIKE:g}, not {factor!r}.")
        return self._timeline.spikes(factor)

    def scalars(self) -> dict[str, float]:
        """The latest sample as `{"<field>/<param>/<moment>": value}`, for TensorBoard or W&B."""
        if (sample := self._timeline.latest) is None:
            return {}
        return {
            f"{field}/{param}/{moment}": float(value)
            for field in COLUMNS[3:]
            for (param, moment), value in zip(sample.keys, getattr(sample, field), strict=True)
        }

    def aggregates(self) -> dict[str, float]:
        """A few numbers for the whole model, for a logger: the count of `spikes`, and from the
        latest sample the count of `nonfinite` elements, each moment's `absmax` and any `grad_norm`.
        """
        if (sample := self._timeline.latest) is None:
            return {}
        steps = {spike["step"] for spike in self.spikes()}
        found = {"spikes": float(len(steps)), "nonfinite": float(sample.nonfinite.sum())}
        for (_, moment), size in zip(sample.keys, sample.absmax.tolist(), strict=True):
            found[f"absmax/{moment}"] = max(size, found.get(f"absmax/{moment}", 0.0))
        if norms := [each.grad_norm for each in sample.readings if each.grad_norm >= 0]:
            found["grad_norm"] = max(norms)
        return found

    def plot(self, top: int = 40) -> "Figure":
        """A heat map of parameters by steps, as a matplotlib figure.

        Of more than `top` parameters it shows those that jumped the most.
        """
        extras.require("matplotlib")
        from . import heat_map

        if not self._timeline.keys:
            raise ValueError("There is nothing to plot: no moment has been recorded yet.")
        return heat_map.draw(self._timeline, self.spikes(), top)

    def __repr__(self) -> str:
        moments, spikes = len(self._timeline.keys), len(self.spikes())
        return f"<History of {words.count(moments, 'moment')}, {words.count(spikes, 'spike')}>"
