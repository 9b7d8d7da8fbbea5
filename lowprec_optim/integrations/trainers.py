"""The Trainers of transformers and Lightning."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..callers import has_instance


class Framework(NamedTuple):
    package: str
    callback_class: str
    """The name in that package of the class that callbacks extend."""
    clip_limit: Callable[[Any], object]
    """Gives the limit that a Trainer clips the gradients to, if any."""


def _lightning(package: str) -> Framework:
    return Framework(package, "Callback", lambda trainer: vars(trainer).get("gradient_clip_val"))


FRAMEWORKS = {
    "transformers.trainer": Framework(
        "transformers",
        "TrainerCallback",
        lambda trainer: getattr(vars(trainer).get("args"), "max_grad_norm", None),
    ),
    "lightning.pytorch.trainer.trainer": _lightning("lightning.pytorch"),
    "pytorch_lightning.trainer.trainer": _lightning("pytorch_lightning"),
}
"""By the module that defines the framework's `Trainer`."""


def find_clipping() -> str | None:
    for module, framework in FRAMEWORKS.items():
        trainer = getattr(sys.modules.get(module), "Trainer", None)
        if trainer and has_instance(trainer, framework.clip_limit):
            return (
                "The Trainer clips the gradients after backward. Turn that off (max_grad_norm=0 in "
                "transformers, gradient_clip_val=None in Lightning), and use max_tensor_norm."
            )
    return None
