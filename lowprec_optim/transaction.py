"""Changing many tensors as one, although a signal handler may run between any two lines.

Python runs handlers only between its own instructions, so a series of calls into C cannot be
interrupted. Work is therefore given as two kinds of item:

- A `Write` changes state by one call into C. Neighbouring writes run together, exactly once.
- An action is any other function. It returns more work, and is harmless to repeat or abandon.

Whoever interrupts a transaction can then finish it, and the interrupted code finds nothing left.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat, takewhile
from typing import Any


class Write(partial[Any]):
    """A call that changes state."""


_is_write = Write.__instancecheck__

Action = Callable[[], "Work"]
Work = Sequence[Write | Action]


def commit(writes: Iterable[Write]) -> None:
    """Run writes, with no signal handler in between."""
    deque(map(Write.__call__, writes), maxlen=0)


class _Turn:
    """An action, and its writes once it has run."""

    def __init__(self, action: Action, optional: bool = False) -> None:
        self.action, self.optional = action, optional
        self.writes: list[Write] = []
        self.unwritten = iter(self.writes)  # Once exhausted, it ignores whatever is added.


class Transaction:
    """Runs `tasks` and then `last`. A task that has returned its work is carried to its end."""

    def __init__(self, tasks: Sequence[Action], last: Action | None = None) -> None:
        self._stack = [_Turn(last)] if last else []
        self._stack += map(_Turn, reversed(tasks), repeat(True))
        self._begun = False

    def __bool__(self) -> bool:
        """Whether any of it is left."""
        return bool(self._stack)

    def finish(self) -> None:
        stack = self._stack
        while top := stack[-1:]:
            (turn,) = top
            if not turn.writes:
                work = turn.action()
                writes: list[Any] = list(takewhile(_is_write, work))
                rest = work[len(writes) :]
                later = [_Turn(partial(list, rest[1:])), _Turn(rest[0])] if rest else []
                begin, end = Write(setattr, self, "_begun", True), Write(stack.pop)
                turn.writes[:] = begin, *writes, end, Write(stack.extend, later)
            commit(turn.unwritten)

    def run(self) -> None:
        """Finish. After an error, do nothing if nothing has changed, and else all that works."""
        try:
            self.finish()
        except BaseException:
            if not self._begun:
                self._stack.clear()
            while self._stack:
                self._finish_without_failures()
            raise

    def _finish_without_failures(self) -> None:
        try:
            self.finish()
        except Exception:
            failed = self._stack[-1]
            if not failed.writes:  # A write that failed is not tried again.
                if not failed.optional:
                    raise
                self._stack.pop()


def run_now(work: Work) -> None:
    """Carry out work that nobody else will have to finish, since it writes only to temporaries."""
    Transaction([], partial(list, work)).finish()
