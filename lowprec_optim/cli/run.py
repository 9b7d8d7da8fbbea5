"""`lowprec-optim run`: an unchanged script, with our optimizers in place of torch's."""

import argparse
import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..backends.runner import parse_backend
from ..formats.options import parse_option
from ..formats.registry import MOMENT_DTYPES
from ..integrations import launcher
from ..integrations.launcher import peers, reporting, stand_ins
from ..integrations.launcher.options import LaunchOptions
from ..optimizers.settings import VARIABLE

_STARTUP = Path(launcher.__file__).absolute().with_name("startup")
_REPLACEABLE = ("torch", *stand_ins.OF_TORCH, *peers.LIBRARIES, "none")


def add_to(subparsers: Any) -> None:
    about = "Run an unchanged Python program, with our optimizers in place of torch's."
    parser = subparsers.add_parser("run", help=about, description=about)
    add = parser.add_argument
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    add(
        "--moment-dtype",
        type=_checked(partial(parse_option, "moment_dtype")),
        metavar="DTYPE",
        help=f"{', '.join(MOMENT_DTYPES)} (default: {VARIABLE}, else the width of the 8-bit or "
        "4-bit class that is replaced, else each weight's own dtype)",
    )
    add("--second-moment", type=str.lower, choices=("root", "linear"), help="how it is stored")
    add("--extra-weight-bits", type=int, choices=(0, 8, 16), help="to keep of each bf16 weight")
    add(
        "--grad-dtype", type=str.lower, choices=("int8", "8bit"), help="to keep gradients in 8 bits"
    )
    add("--backend", type=_checked(parse_backend), help="auto, torch, numba or triton")
    add(
        "--replace",
        type=_checked(_to_replace),
        action="extend",
        metavar="NAMES",
        help=f"a list with commas, of {', '.join(_REPLACEABLE)} (default: torch, which is all "
        "of its classes here)",
    )
    add("--audit", action="store_true", help="at the end, print each format's error on this run")
    # One argument for both, since argparse drops a "--" that follows a positional.
    add(
        "script",
        nargs=argparse.PARSER,
        metavar="SCRIPT",
        help="a file or a console script, and its arguments",
    )
    parser.set_defaults(handler=_run, refuse=parser.error)


def _checked(parse: Callable[[str], object]) -> Callable[[str], object]:
    def checked(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None

    return checked


def _to_replace(text: str) -> list[str]:
    known = {name.lower(): name for name in _REPLACEABLE}
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name.lower() not in known]:
        raise ValueError(f"Cannot replace {unknown[0]!r}. Choose from {', '.join(_REPLACEABLE)}")
    return [known[name.lower()] for name in names]


def _search_first(folder: Path) -> None:
    """As Python has it: the program's folder, in place of the launcher's."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(folder)


def _is_python(path: str) -> bool:
    with open(path, "rb") as stream:
        start = stream.read(512)
    return start.startswith(b"#!") and b"python" in start.partition(b"\n")[0]


def _module(name: str) -> Callable[[], object] | None:
    _search_first(Path.cwd())
    # Looking for a submodule would run its package, before torch's classes are replaced.
    top = name.partition(".")[0]
    found = top and importlib.util.find_spec(top)
    return partial(runpy.run_module, name, run_name="__main__", alter_sys=True) if found else None


def _script(name: str) -> Callable[[], object] | None:
    """A file, else a console script of this environment, else a Python program on PATH."""
    if not Path(name).is_file():
        if entries := importlib.metadata.entry_points(group="console_scripts", name=name):
            _search_first(Path(sys.executable).parent)
            return lambda: sys.exit(entries[name].load()())
        if not ((name := shutil.which(name) or "") and _is_python(name)):
            return None
    _search_first(Path(name).resolve().parent)
    return partial(runpy.run_path, os.path.abspath(name), run_name="__main__")


def _run(args: argparse.Namespace) -> int:
    command = args.script[args.script[0] == "--" :]
    program = (_module if args.module else _script)(command[0])
    if program is None:
        kind = "a module" if args.module else "a file or a console script. Name a Python program"
        return int(args.refuse(f"{command[0]!r} is not {kind}"))
    if args.moment_dtype:
        os.environ[VARIABLE] = args.moment_dtype
    keywords = ("second_moment", "extra_weight_bits", "grad_dtype", "backend")
    options = {key: vars(args)[key] for key in keywords}
    replace = [name for name in dict.fromkeys(args.replace or ["torch"]) if name != "none"]
    descriptor, stepped_marker = tempfile.mkstemp(prefix="lowprec-optim-")
    os.close(descriptor)
    LaunchOptions(replace, options, args.audit, stepped_marker).publish()
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    launcher.install()
    sys.argv[:] = command
    process = os.getpid()
    try:
        program()
    finally:
        if os.getpid() == process:  # A fork of the script ends here too.
            reporting.finish(stepped_marker)
            Path(stepped_marker).unlink(missing_ok=True)
    return 0
