"""Following an optimizer's moments through a run."""

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from ..checkpoint import identify
from ..checkpoint.atomic import PathLike
from ..errors import CheckpointError
from ..state.entry import STEP
from ..state.store import unwrap
from ..tensors import shards
from . import extras, journal, peaks, words
from .timeline import SMALLEST_SPIKE, Timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = ("step", "param", "moment", "scale", "absmax", "nonfinite")


class History:
    """Records each moment's scale, largest element and count of inf and NaN after steps.

    Memory is bounded: from 1,024 samples on, neighbours merge and keep the more alarming one.
    If the state is sharded, every rank needs a History with the same `every`.

    Args:
        optimizer: Ours or the class that it replaces, wrapped or not.
        every: Record the steps whose number is a multiple of this.
        path: A JSON Lines file to append every sample to, for `History.load`.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, every: int = 1, path: PathLike | None = None
    ) -> None:
        inner = unwrap(optimizer)
        if not isinstance(inner, torch.optim.Optimizer):
            raise TypeError(f"Expected an optimizer, not {type(optimizer).__name__}.")
        try:
            keys = {key for state in inner.state.values() for key in state}
            algorithms = identify.algorithms(inner.param_groups, keys)
        except CheckpointError:
            raise TypeError(
                f"History follows lowprec_optim's optimizers and those that they replace, not "
                f"{type(inner).__name__}."
            ) from None
        self._buffers = {buffer for algorithm in algorithms for buffer in algorithm.buffers}
        if isinstance(every, bool) or not isinstance(every, numbers.Integral) or every < 1:
            raise ValueError(f"every should be a positive number of steps, not {every!r}.")
        self._every: int = int(every)
        self._writer: journal.Writer | None = None if path is None else journal.Writer(path)
        self._timeline: Timeline = Timeline()
        self._step: int | None = None
        self._hooks: list[RemovableHandle] = [
            inner.register_step_post_hook(self._after_step),
            inner.register_load_state_dict_post_hook(self._after_load),
        ]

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
        for hook in self._hooks:
            hook.remove()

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

    @_disable_dynamo
    def _advance(self, optimizer: torch.optim.Optimizer) -> None:
        if self._step is None:
            counts = (state.get(STEP, 1) for state in optimizer.state.values())
            self._step = max((int(shards.local(count)) for count in counts), default=1)
        else:
            self._step += 1
        if self._step % self._every == 0:
            sample = peaks.sample(optimizer, self._buffers)
            self._timeline.add(self._step, sample)
            if self._writer:
                self._writer.append(self._step, sample)

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each sample of each moment."""
        table = self._timeline.table()
        slots, columns = np.nonzero(table["step"] >= 0)
        cells, keys = table[slots, columns], np.array(list(self._timeline.keys), "O")
        param, moment = keys.reshape(-1, 2)[columns].T
        data = {field: cells[field] for field in ("step", "absmax", "nonfinite")}
        data |= {"param": param, "moment": moment, "scale": cells["scale"].astype(float)}
        return extras.data_frame(data, COLUMNS)

    def spikes(self, factor: float = 10.0) -> list[dict[str, Any]]:
        """When a moment's largest element rose to `factor` times its usual size, worst first.

        Each is a dict of `step`, `param`, `moment`, `factor`, `absmax` and `nonfinite`. The first
        inf or NaN in a moment has the factor inf, and the earliest of those comes first.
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
