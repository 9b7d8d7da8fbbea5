"""`lowprec-optim convert`."""

import argparse
import os
from typing import Any

from ..checkpoint.convert import LIBRARIES, convert
from ..formats import registry
from ..report import words
from ..terminal import printable
from .common import add_source, source_of, with_plain_errors


def add_to(subparsers: Any) -> None:
    about = "Write a checkpoint, ours or torch's, with its moments in another format."
    parser = subparsers.add_parser("convert", help=about, description=about)
    add_source(parser, "SRC")
    parser.add_argument(
        "destination", metavar="DST", help="safetensors; or a torch file if .pt, .pth or .bin"
    )
    parser.add_argument(
        "--to",
        required=True,
        type=lambda text: registry.canonical(text.lower()) or text.lower(),
        choices=(*registry.MOMENT_DTYPES, *LIBRARIES),
        help="the moments' dtype, or the library whose own optimizer is to resume the run",
    )
    parser.add_argument("--force", action="store_true", help="replace DST if it exists")
    parser.set_defaults(handler=run)


@with_plain_errors
def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(f"Converting to {args.to}", total=1.0)
        convert(
            source_of(args),
            args.destination,
            args.to,
            force=args.force,
            progress=lambda done: bar.update(task, completed=done),
        )
    size = words.size(os.path.getsize(args.destination))
    print(f"Wrote {printable(args.destination)} ({args.to}, {size}).")
    return 0
