"""`lowprec-optim run`: an unchanged script, with our optimizers in place of torch's."""

import argparse
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..optimizers.adam import Adam, AdamW
from ..optimizers.muon import Muon
from ..optimizers.rmsprop import RMSprop
from ..optimizers.settings import PADDLE_VARIABLE, VARIABLE
from ..optimizers.sgd import SGD
from ..storage.formats import parse_option

# torch.optim.Adafactor is another algorithm than ours, which follows transformers.
_CLASSES = (AdamW, Adam, SGD, RMSprop, Muon)

# Processes that the script starts (Lightning's other ranks, `mp.spawn`) are new interpreters.
# With torch's optimizer there and ours here, replicas would drift apart unnoticed. This is their
# `sitecustomize`. It waits for the import of torch, which may be part of the import of this
# library, so that other Python programs start as fast as ever.
_STARTUP = """
import importlib, importlib.util, os, sys

class Finder:
    busy = False

    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "lowprec_optim") or self.busy:
            return None
        self.busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec is not None:
            load = spec.loader.exec_module

            def exec_module(module):
                self.busy = True
                load(module)
                importlib.import_module("lowprec_optim.cli.run").replace_classes()

            spec.loader.exec_module = exec_module
        return spec

if sys.prefix == PREFIX:
    sys.meta_path.insert(0, Finder())

# The `sitecustomize` that this one hides.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if hidden is not None and hidden.loader is not None:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""


def add_to(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script with torch.optim's classes replaced",
        description=f"Run a Python script with {_replaced()} replaced by lowprec_optim's.",
    )
    parser.add_argument(
        "--moment-dtype",
        type=_moment_dtype,
        metavar="DTYPE",
        help=f"fp16, bf16 or fp32 (default: {VARIABLE}, else each weight's own dtype)",
    )
    # One argument for both, since argparse drops a "--" that follows a positional.
    parser.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")
    parser.set_defaults(handler=_run, refuse=parser.error)


def _moment_dtype(text: str) -> str:
    try:
        return str(parse_option("moment_dtype", text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _replaced() -> str:
    return "torch.optim's " + ", ".join(cls.__name__ for cls in _CLASSES)


def replace_classes() -> None:
    """Put our classes where `torch.optim` and its submodules have torch's."""
    for cls in _CLASSES:
        home = getattr(torch.optim, cls.__name__).__module__
        for name, module in list(sys.modules.items()):
            private = f"torch.optim._{cls.__name__.lower()}"
            if name in ("torch.optim", home, private, private.replace("._", ".")):
                setattr(module, cls.__name__, cls)


@contextmanager
def _replacing_in_children() -> Iterator[None]:
    folder, owner = tempfile.mkdtemp(prefix="lowprec-optim-"), os.getpid()
    try:
        code = f"import importlib.machinery\nPREFIX = {sys.prefix!r}\n{_STARTUP}"
        Path(folder, "sitecustomize.py").write_text(code, encoding="utf-8")
        paths = filter(None, [folder, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        yield
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


def _announce() -> None:
    if dtype := os.environ.get(VARIABLE, "").strip():
        storage = f"moments in {dtype}"
    elif dtype := os.environ.get(PADDLE_VARIABLE, "").strip():
        storage = f"Adam's and AdamW's moments in {dtype}"
    else:
        storage = "moments in each weight's own dtype; see --moment-dtype"
    if os.environ.get("RANK", "0") == "0":
        print(f"lowprec-optim: replaced {_replaced()} ({storage})", file=sys.stderr, flush=True)


def _run(args: argparse.Namespace) -> int:
    command = args.script[args.script[0] == "--" :]
    script = command[0]
    if not Path(script).is_file():
        args.refuse(f"{script!r} is not a file. Name a Python script.")
    if args.moment_dtype:
        os.environ[VARIABLE] = args.moment_dtype
    replace_classes()
    _announce()
    sys.argv[:] = command
    # As `python script.py` has it: the script's folder, in place of the launcher's.
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(Path(script).resolve().parent)
    with _replacing_in_children():
        runpy.run_path(script, run_name="__main__")
    return 0
