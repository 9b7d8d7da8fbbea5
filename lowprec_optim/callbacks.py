"""A History and an Audit for a Trainer of transformers or Lightning, logged to its own logger.

Neither framework is imported here: a callback's base class comes from the trainer's package.
"""

import importlib
from functools import cache
from typing import Any

from .files import PathLike
from .report.audit import Audit
from .report.history.history import History, parse_every

__all__ = ["attach"]

_PREFIX = "lowprec"
_FRAMEWORKS = {
    "transformers.trainer": ("transformers", "TrainerCallback"),
    "lightning.pytorch.trainer.trainer": ("lightning.pytorch", "Callback"),
    "pytorch_lightning.trainer.trainer": ("pytorch_lightning", "Callback"),
}
"""For the module of each `Trainer`: its package, and the base class of callbacks there."""


class Watcher:
    """What `attach` returns.

    Attributes:
        history, audit: The `History` and `Audit` of the latest training, or None before it starts.
    """

    def __init__(self, module: str, every: int, audit: bool, path: PathLike | None) -> None:
        self._arguments = module, every, audit, path
        self.history: History | None = None
        self.audit: Audit | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, self._arguments  # Lightning pickles callbacks to start other processes.

    def _start(self, optimizer: Any, first_rank: bool) -> None:
        self._stop()
        _, every, audit, path = self._arguments
        self.audit = Audit(optimizer) if audit else None
        self.history = History(optimizer, every, path if first_rank else None)

    def _followers(self) -> list[History | Audit]:
        return [each for each in (self.history, self.audit) if each]

    def _stop(self) -> None:
        for follower in self._followers():
            follower.close()

    def _metrics(self) -> dict[str, float]:
        found = (item for each in self._followers() for item in each.aggregates().items())
        return {f"{_PREFIX}/{key}": value for key, value in found}

    def on_train_end(self, *_: object, **__: object) -> None:
        self._stop()


class _ForTransformers(Watcher):
    def on_train_begin(self, args: Any, state: Any, *_: object, optimizer: Any, **__: Any) -> None:
        self._start(optimizer, state.is_world_process_zero)

    def on_log(self, args: Any, state: Any, *_: object, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:  # Not an evaluation, or the summary at the end.
            metrics = self._metrics()
            logs.update(metrics)
            state.log_history[-1].update(metrics)


class _ForLightning(Watcher):
    _logged = 0

    def on_train_start(self, trainer: Any, _: object) -> None:
        if len(trainer.optimizers) != 1:
            raise ValueError(
                f"This callback follows one optimizer, not {len(trainer.optimizers)}. Give each "
                "its own lp.History and lp.Audit."
            )
        self._start(trainer.optimizers[0], trainer.is_global_zero)
        self._logged = trainer.global_step

    def on_before_backward(self, trainer: Any, _: object, loss: Any) -> None:
        # With a GradScaler this is the scaled loss, which jumps whenever the scale does.
        if self.history and getattr(trainer.precision_plugin, "scaler", None) is None:
            self.history.add_loss(loss * trainer.accumulate_grad_batches)

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        step, every = trainer.global_step, trainer.log_every_n_steps
        if every and step % every == 0 and step != self._logged:
            self._logged, metrics = step, self._metrics()
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step - 1)  # Lightning counts from 0.


@cache
def _class_for(module: str) -> Any:
    package, base = _FRAMEWORKS[module]
    hooks = _ForTransformers if package == "transformers" else _ForLightning
    return type("LowprecCallback", (hooks, getattr(importlib.import_module(package), base)), {})


def _make(module: str, *arguments: Any) -> Watcher:
    callback: Watcher = _class_for(module)(module, *arguments)
    return callback


def attach(
    trainer: Any, every: int = 10, audit: bool = True, path: PathLike | None = None
) -> Watcher:
    """Add a callback that logs a few numbers of a `History` and an `Audit` whenever a trainer logs.

    Args:
        trainer: A `Trainer` of transformers or Lightning, before it trains.
        every, path: As for `History`. Only the first rank writes the file.
        audit: Whether to run an `Audit` too.
    """
    modules = [cls.__module__ for cls in type(trainer).__mro__ if cls.__module__ in _FRAMEWORKS]
    if not modules:
        raise TypeError(
            f"Expected a Trainer of transformers or Lightning, not {type(trainer).__name__}."
        )
    callback = _make(modules[0], parse_every(every), audit, path)
    # First, because transformers' loggers are callbacks too, and see only what came before them.
    getattr(trainer, "callback_handler", trainer).callbacks.insert(0, callback)
    return callback
