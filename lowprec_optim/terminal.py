"""Writing to a terminal, where users' text must stay text."""

import sys

PROGRAM = "lowprec-optim"


def printable(text: object) -> str:
    """The text with every character that a terminal would act on, or hide, spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(message: object) -> None:
    """Write one line to stderr, after the program's name."""
    line = printable(" ".join(str(message).splitlines()))
    print(f"{PROGRAM}: {line}", file=sys.stderr, flush=True)
