"""`lowprec-optim inspect`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ..files import replacing
from ..report import extras
from ..report.inspect.report import Report, inspect
from .common import add_source, source_of, with_plain_errors

_IMAGES = ("png", "svg", "pdf", "jpg", "jpeg", "webp")


def add_to(subparsers: Any) -> None:
    about = "Show a checkpoint's scales and moments, and which tensors are in trouble."
    parser = subparsers.add_parser("inspect", help=about, description=about)
    add_source(parser, "PATH")
    parser.add_argument("--match", metavar="GLOB", help="only the parameters with such a name")
    parser.add_argument("--all", action="store_true", help="fold no rows of a long table")
    parser.add_argument("--json", action="store_true", help="print the rows as a JSON list")
    parser.add_argument("--plot", metavar="FILE", help="also draw the ranges: .png, .svg or .pdf")
    parser.add_argument("--scales-only", action="store_true", help="read no buffer")
    parser.add_argument("--force", action="store_true", help="replace the plot's file")
    parser.set_defaults(handler=run)


def _image_format(path: Path, force: bool) -> str:
    extras.require("matplotlib")
    if (kind := path.suffix.lower().removeprefix(".")) not in _IMAGES:
        raise ValueError(f"Cannot draw {str(path)!r}: end its name in .png, .svg or .pdf.")
    if path.exists() and not force:
        raise FileExistsError(f"{str(path)!r} exists. To replace it, use --force.")
    return kind


def _show(report: Report) -> None:
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(report)
    else:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        print(report)


@with_plain_errors
def run(args: argparse.Namespace) -> int:
    kind = None if args.plot is None else _image_format(Path(args.plot), args.force)
    report = inspect(source_of(args), args.match, args.scales_only)
    if kind:
        figure = report.plot()
        with replacing(args.plot) as stream:
            figure.savefig(stream, format=kind)
    if args.json:
        rows = ",\n ".join(json.dumps(row, allow_nan=False) for row in report.to_records())
        print(f"[{rows}]")
        if not len(report):
            print(report, file=sys.stderr)
    else:
        _show(report.unfolded() if args.all else report)
    return 0
