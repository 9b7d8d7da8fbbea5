"""Reading a pickle without importing or calling anything that it names.

`parse` turns a pickle into plain containers, with an inert `Symbolic` for every other object.
`Pickle.build` then makes real values of the part that is wanted, from an allow-list.

Python's unpickler with an allow-list would not be enough, and neither would `weights_only=True`.
In both, a file of a few hundred bytes can ask for any amount of time or memory.
"""

import pickletools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ...errors import CheckpointError

MAX_EXPANSION = 64
"""How many times its size in the file a value may have, once every shared part is written out."""
MAX_DEPTH = 32

AllowList = Mapping[str, Any]
"""What each allowed name stands for. Where the pickle calls a name, we call this with the same
arguments, and with `state=` if the pickle goes on to set the result's state."""

PERSISTENT_ID = "persistent id"
"""The name in an allow-list of the function that resolves references to outside the pickle."""

_DICTS = ("collections.OrderedDict", "collections.defaultdict")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")


@dataclass(eq=False, repr=False)
class Symbolic:
    """A name in a pickle or, if it has `args`, the result of calling that name."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name:.100}>"


@contextmanager
def reporting_damage(problem: str) -> Iterator[None]:
    """Raise `CheckpointError` for whatever goes wrong: damaged data can fail in any way."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{problem}: {type(error).__name__}: {error!s:.300}") from None


def _is_quick_to_hash(key: object) -> bool:
    if isinstance(key, tuple):
        return len(key) <= 8 and all(type(x) is not tuple and _is_quick_to_hash(x) for x in key)
    return not isinstance(key, int) or key.bit_length() <= 64


def _call(function: Symbolic, args: tuple[Any, ...]) -> Any:
    return {} if function.name in _DICTS else Symbolic(function.name, args)


def _add_items(target: Any, items: list[Any]) -> None:
    """The items of an object that is no plain list or dict are dropped: no allowed one has any."""
    if isinstance(target, list):
        target += items
    elif isinstance(target, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[key if _is_quick_to_hash(key) else Symbolic("a nested key")] = value
    elif target.name == "builtins.set":
        target.args[0].extend(items)


def parse(stream: Any, name: str, size: int) -> "Pickle":
    """The next pickle of a stream. `name` and `size` are those of the file that holds it."""
    stack, marks, memo, opcodes = list[Any](), list[int](), dict[Any, Any](), 0
    persistent_ids = []

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(stream):
        opcodes += 1
        match opcode.name:
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "EMPTY_LIST" | "EMPTY_DICT" as kind:
                stack.append([] if kind == "EMPTY_LIST" else {})
            case "EMPTY_SET" | "FROZENSET" as kind:
                items = pop(len(stack) - marks.pop()) if kind == "FROZENSET" else []
                stack.append(Symbolic("builtins.set", (items,)))
            case "TUPLE1" | "TUPLE2" | "TUPLE3" as kind:
                stack.append(tuple(pop(int(kind[-1]))))
            case "TUPLE":
                stack.append(tuple(pop(len(stack) - marks.pop())))
            case "APPEND" | "SETITEM" as kind:
                items = pop(1 if kind == "APPEND" else 2)
                _add_items(stack[-1], items)
            case "APPENDS" | "SETITEMS" | "ADDITEMS":
                items = pop(len(stack) - marks.pop())
                _add_items(stack[-1], items)
            case "GLOBAL" | "STACK_GLOBAL":
                parts = pop(2) if argument is None else argument.split(" ")
                dotted = ".".join(part[:200] for part in parts)
                stack.append(Symbolic(dotted.replace("__builtin__.", "builtins.")))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX" as kind:
                stack.append(_call(*pop(3 if kind == "NEWOBJ_EX" else 2)[:2]))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Symbolic):  # A dict's attributes are of no use here.
                    stack[-1].state = state
            case "BINPERSID":
                persistent_ids.append(stack[-1])
                stack.append(Symbolic(PERSISTENT_ID, (stack.pop(),)))
            case "POP" | "POP_MARK" as kind:
                pop(1 if kind == "POP" else len(stack) - marks.pop())
            case "PROTO" | "FRAME" | "STOP":
                pass
            case kind if kind in _CONSTANTS:
                stack.append(_CONSTANTS[kind])
            case kind if any(literal in kind for literal in _LITERALS):
                stack.append(argument)
            case kind:
                raise ValueError(f"The opcode {kind} is not supported.")
    return Pickle(stack.pop(), persistent_ids, name, MAX_EXPANSION * opcodes, MAX_EXPANSION * size)


@dataclass
class Pickle:
    contents: Any
    persistent_ids: list[Any]
    name: str
    values_left: int
    bytes_left: int

    def build(self, part: Any, allowed: AllowList, advice: str = "") -> Any:
        """The real value of a part of `contents`. `advice` ends the refusal of a name."""

        def build(value: Any, depth: int) -> Any:
            if depth > MAX_DEPTH:
                raise CheckpointError(
                    f"{self.name!r} is nested deeper than the limit of {MAX_DEPTH} levels."
                )
            if isinstance(value, list | tuple):
                value = type(value)([build(item, depth + 1) for item in value])
            elif isinstance(value, dict):
                value = {build(k, depth + 1): build(v, depth + 1) for k, v in value.items()}
            elif isinstance(value, Symbolic):
                value = construct(value, depth)
            self._charge(value)
            return value

        def construct(value: Symbolic, depth: int) -> Any:
            if value.name not in allowed:
                raise CheckpointError(
                    f"{self.name!r} holds {value.name!r}, which is refused because loading it "
                    f"could run code. {advice}".strip()
                )
            if value.args is None:
                return allowed[value.name]
            function: Callable[..., Any] = allowed[value.name]
            state = {} if value.state is None else {"state": build(value.state, depth + 1)}
            return function(*(build(each, depth + 1) for each in value.args), **state)

        return build(part, 0)

    def _charge(self, value: object) -> None:
        self.values_left -= 1
        if isinstance(value, Tensor):
            self.bytes_left -= value.numel() * value.element_size()
        elif isinstance(value, str | bytes):
            self.bytes_left -= len(value)
        elif isinstance(value, int):
            self.bytes_left -= value.bit_length() // 8
        if min(self.values_left, self.bytes_left) < 0:
            raise CheckpointError(
                f"{self.name!r} unfolds to more than the limit of {MAX_EXPANSION} times its size: "
                "it repeats shared values, or has an expanded tensor."
            )


def only(kind: type, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function` for an allow-list, where another kind of argument could cost any time."""

    def checked(argument: object) -> Any:
        if type(argument) is not kind:
            raise TypeError(f"Expected a {kind.__name__}, not {type(argument).__name__}.")
        return function(argument)

    return checked


def _numpy_dtype(code: str, *_: object, state: tuple[Any, ...]) -> np.dtype[Any]:
    if code[0] not in "biufc":
        raise ValueError(f"An array has the dtype {code:.20}, which is no number.")
    return np.dtype(f"{state[1]:.1}{code}")


def _numpy_array(*_: object, state: tuple[Any, ...]) -> Any:
    shape, dtype, fortran, data = state[-4:]
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def _numpy_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


NUMPY: AllowList = {
    "numpy.dtype": _numpy_dtype,
    "numpy.ndarray": "ndarray",  # Only ever an argument of `_reconstruct`.
    **{f"numpy.{core}.multiarray._reconstruct": _numpy_array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _numpy_scalar for core in ("core", "_core")},
}
