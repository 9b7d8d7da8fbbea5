"""The command line. Each subcommand is a module with `add_to(subparsers)`."""

from collections.abc import Sequence

from ..terminal import PROGRAM
from ..version import __version__
from . import convert, inspect, run, set_scale
from .common import Parser

COMMANDS = (inspect, convert, set_scale, run)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = Parser(prog=PROGRAM, description="Optimizers with 4-bit, 8-bit and 16-bit moments.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_to(subparsers)
    args = parser.parse_args(argv)
    return int(args.handler(args))
