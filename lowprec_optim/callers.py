"""Finding out which other library is calling ours, where that library gives no other sign."""

import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_OURS_OR_MIXINS = (f"{__package__}.", "collections.abc")


def frames_of(module: str) -> Iterator[FrameType]:
    """The running functions of a module or package, the innermost first."""
    frame = sys._getframe(1) if module in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__", "").startswith(module):
            yield frame
        frame = frame.f_back


def calling_module() -> str:
    """The name of the module that has called into this library."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS_OR_MIXINS):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def has_instance(base: type, test: Callable[[Any], object]) -> bool:
    """Whether the program holds an instance of a class that passes a test.

    This asks the garbage collector, which takes some tens of milliseconds.
    """
    classes = [base]
    for each in classes:
        classes += type.__subclasses__(each)

    def search() -> bool:
        return any(type(it) in classes and test(it) for it in gc.get_referrers(*classes))

    if not search():
        return False
    gc.collect()  # The instance may have been garbage.
    return search()
