"""The places where `integrations` plugs in, so that the rest of the library names no framework."""

from collections.abc import Callable
from typing import Any

before_step: list[Callable[[Any], None]] = []
"""Each is called with the optimizer at the start of `step()`, and may raise."""

defaults_checks: dict[str, Callable[[Any], None]] = {}
"""When a module that is named here reads `optimizer.defaults`, its check runs on the optimizer."""

stored_key_readers: list[str] = ["torch.distributed.checkpoint.state_dict"]
"""The modules and packages that expect `optimizer.state[p]` to list the keys of the state dict."""
