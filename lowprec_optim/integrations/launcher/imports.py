"""Acting on a module once the script imports it.

Importing it for the script would take seconds, and could start CUDA before the script has chosen
its devices.
"""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._busy = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self._busy:
            return None
        self._busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._busy = False
        if spec is not None:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                self._action()

            spec.loader.exec_module = exec_module
        return spec


def after(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))
