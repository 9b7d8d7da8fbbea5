"""Replaces torch's optimizers in the processes that a script under `lowprec-optim run` starts.

Lightning's other ranks and `mp.spawn`'s are new interpreters. With torch's optimizer there and ours
in the first, replicas would drift apart unnoticed. The launcher puts this folder on `PYTHONPATH`.
Nothing happens until torch is imported, so other Python programs start as fast as ever.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


class Finder:
    """Hooks the import of torch, or of the library if that comes first, since it imports torch."""

    busy = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("torch", "lowprec_optim") or self.busy:
            return None
        self.busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
            installed = importlib.util.find_spec("lowprec_optim") is not None
        finally:
            self.busy = False
        if spec is None or spec.loader is None or not installed:
            return None
        load = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            self.busy = True
            load(module)
            importlib.import_module("lowprec_optim.integrations.launcher").install()

        spec.loader.exec_module = exec_module
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Finder())
    # Run the `sitecustomize` that this one hides.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
