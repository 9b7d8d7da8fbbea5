"""The launcher's options. They travel to a script's child processes in the environment."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any

_VARIABLE = "LOWPREC_RUN"


@dataclass(frozen=True)
class LaunchOptions:
    replace: list[str] = field(default_factory=lambda: ["torch"])
    """Libraries, and single classes of `torch.optim`."""
    keywords: dict[str, Any] = field(default_factory=dict)
    """Keywords for each replaced optimizer."""
    audit: bool = False
    stepped_marker: str | None = None
    """A file that grows when any process steps an optimizer of ours."""

    @classmethod
    def current(cls) -> "LaunchOptions":
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def publish(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))
