"""Finding out which other library is calling ours, where that library gives no other sign."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames_of(module: str) -> Iterator[FrameType]:
    """The running functions of a module or package, the innermost first."""
    frame = sys._getframe(1) if module in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__", "").startswith(module):
            yield frame
        frame = frame.f_back
