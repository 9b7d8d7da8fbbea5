"""What the subcommands share: errors and warnings as single lines."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from ..checkpoint.choosing import Choice
from ..terminal import say

Handler = Callable[[argparse.Namespace], int]


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # argparse would take -1e-3 for an option.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf$)")

    def error(self, message: str) -> NoReturn:
        say(f"error: {message}. See '{self.prog} --help'.")
        self.exit(2)


def add_source(parser: argparse.ArgumentParser, metavar: str) -> None:
    """The arguments that `source_of` reads."""
    parser.add_argument("source", metavar=metavar, help="a safetensors or torch file, or a folder")
    parser.add_argument(
        "--optimizer",
        metavar="NAME",
        help="which of several: its keys joined by dots, such as optimizer_states.1, or its "
        "position from 0",
    )


def source_of(args: argparse.Namespace) -> Choice:
    return Choice(args.source, args.optimizer)


def with_plain_errors(handler: Handler) -> Handler:
    """Turn what bad input or a bad file raises into one line and the exit status 1."""

    @wraps(handler)
    def guarded(args: argparse.Namespace) -> int:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
                status = handler(args)
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python flushes once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            say("error: Interrupted.")
            return 130
        except (ValueError, OSError, ImportError, MemoryError) as error:
            say(f"error: {str(error) or type(error).__name__}")
            return 1

    return guarded
