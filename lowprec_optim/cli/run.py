"""`lowprec-optim run`: an unchanged script, with our optimizers in place of torch's."""

import argparse
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from ..formats.options import parse_option
from ..optimizers.adam import Adam, AdamW
from ..optimizers.muon import Muon
from ..optimizers.rmsprop import RMSprop
from ..optimizers.sgd import SGD
from ..state.settings import PADDLE_VARIABLE, VARIABLE

# torch.optim.Adafactor is another algorithm than ours, which follows transformers.
_CLASSES = (AdamW, Adam, SGD, RMSprop, Muon)
_STARTUP = Path(__file__).absolute().with_name("distributed_startup")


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
        help=f"int8, fp16, bf16 or fp32 (default: {VARIABLE}, else each weight's own dtype)",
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
        name = cls.__name__
        for home in ("torch.optim", f"torch.optim.{name.lower()}", f"torch.optim._{name.lower()}"):
            if home in sys.modules:
                setattr(sys.modules[home], name, cls)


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
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    runpy.run_path(os.path.abspath(script), run_name="__main__")
    return 0
