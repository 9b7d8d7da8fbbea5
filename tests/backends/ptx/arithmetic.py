"""The PTX instructions that compute a value in each thread.

A register is a uint64 array with an item for each thread. As on NVIDIA's cards, arithmetic gives a
NaN with all bits set, conversions to integers saturate, and `min` and `max` pass over NaN.
"""

import operator

import numpy as np

U64 = np.uint64
TYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "ub" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    "f16": np.dtype("f2"),
    "f32": np.dtype("f4"),
    "pred": np.dtype("u1"),
}
NORMAL = np.float32(2.0**-126)


def typed(register, kind):
    return register.astype(f"u{TYPES[kind].itemsize}").view(TYPES[kind])


def bits(values, kind):
    return np.asarray(values).astype(TYPES[kind]).view(f"u{TYPES[kind].itemsize}").astype(U64)


def _result(values, kind):
    if kind == "pred":
        return values.astype(U64) & U64(1)
    if kind[0] != "f":
        return bits(values, kind)
    return np.where(np.isnan(values), U64(2 ** (int(kind[1:]) - 1) - 1), bits(values, kind))


def _flushed(values):
    return np.where(abs(values) < NORMAL, values * np.float32(0), values)


def _approximately(function, values):
    """An error of up to one last place, which depends on the operand's mantissa and on whether its
    exponent is odd, as a table's would. Subnormals are flushed on the way in and out.
    """
    exact = _flushed(function(_flushed(values)))
    error = ((values.view("u4") << 8) * np.uint32(0x9E3779B9) >> 16) % 3
    moved = (exact.view("u4") + error - np.uint32(1)).view("f4")
    return np.where(np.isfinite(exact) & (abs(exact) > NORMAL), moved, exact)


def _fma(a, b, c):
    """fp64 holds the product exactly, so this differs from one rounding only in rare ties."""
    return (a.astype("f8") * b + c).astype(a.dtype)


def _integer_quotient(a, b):
    b = np.where(b == 0, 1, b).astype(a.dtype)
    return (a - np.fmod(a, b)) // b


_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "mov": lambda a: a,
}
_INTEGER = _PLAIN | {
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": _integer_quotient,
    "rem": lambda a, b: a - _integer_quotient(a, b) * b,
}
_FLOAT = _PLAIN | {
    "add.rn": np.add,
    "sub.rn": np.subtract,
    "mul.rn": np.multiply,
    "div.rn": np.divide,
    "fma.rn": _fma,
    "sqrt.rn": np.sqrt,
    "sqrt.rn.ftz": lambda a: np.sqrt(_flushed(a)),
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "sqrt.approx.ftz": lambda a: _approximately(np.sqrt, a),
    "rcp.approx.ftz": lambda a: _approximately(np.reciprocal, a),
}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _compare(modifiers, a, b):
    name, kind = modifiers
    name, a, b = _UNSIGNED_COMPARISONS.get(name, name), typed(a, kind), typed(b, kind)
    unordered = (a != a) | (b != b)
    if name in ("num", "nan"):
        return (unordered == (name == "nan")).astype(U64)
    holds = getattr(operator, name[:2])(a, b)
    return np.where(unordered, name.endswith("u"), holds).astype(U64)


def _convert(modifiers, *sources):
    *rounding, target, kind = modifiers
    if target == "f16x2":
        high, low = (_convert([*rounding, "f16", kind], source) for source in sources)
        return high << U64(16) | low
    (values,) = (typed(source, kind) for source in sources)
    if target[0] == "f" and rounding in ([], ["rn"]):
        return _result(values.astype(TYPES[target]), target)
    if kind[0] == "f" and rounding == ["rzi"]:
        limits = np.iinfo(TYPES[target])
        values = np.nan_to_num(np.trunc(values.astype("f8"))).clip(limits.min, limits.max)
    elif rounding:
        raise NotImplementedError(modifiers)
    return values.astype(TYPES[target]).astype(np.int64).astype(U64)


def _permute(_, low, high, selectors):
    source, result = bits(low, "u32") | high << U64(32), np.zeros_like(low)
    for position in range(4):
        selector = selectors >> U64(4 * position) & U64(15)
        byte = source >> (selector & U64(7)) * U64(8) & U64(255)
        result |= np.where(selector > 7, (byte >> U64(7)) * U64(255), byte) << U64(8 * position)
    return result


def _shift(direction):
    def shift(modifiers, values, counts):
        (kind,) = modifiers
        counts = np.minimum(typed(counts, "u32"), int(kind[1:])).astype(TYPES[kind])
        return bits(direction(typed(values, kind), counts), kind)

    return shift


def _extract_field(modifiers, values, start, length):
    (kind,) = modifiers
    top = (values >> start << U64(64) - length).view(f"{'i' if kind[0] == 's' else 'u'}8")
    return bits(top >> (U64(64) - length).astype(top.dtype), kind)


def _insert_field(_, field, values, start, length):
    mask = (U64(1) << length) - U64(1) << start
    return values & ~mask | field << start & mask


def _widening(modifiers, a, b, addend=None):
    half, kind = modifiers
    wide = f"{kind[0]}{2 * int(kind[1:])}"
    product = typed(a, kind).astype(TYPES[wide]) * typed(b, kind).astype(TYPES[wide])
    product, kind = (product >> int(kind[1:]), kind) if half == "hi" else (product, wide)
    return bits(product if addend is None else product + typed(addend, kind), kind)


_SPECIAL = {
    "setp": _compare,
    "cvt": _convert,
    "prmt": _permute,
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "bfe": _extract_field,
    "bfi": _insert_field,
    "selp": lambda _, yes, no, condition: np.where(condition != 0, yes, no),
    "copysign": lambda _, sign, size: sign & U64(2**31) | size & U64(2**31 - 1),
}


def compute(opcode, *sources):
    """The result of an instruction such as `["add", "s32"]`. An unknown one raises."""
    name, *modifiers = opcode
    kind = modifiers[-1]
    if name in _SPECIAL:
        return _SPECIAL[name](modifiers, *sources)
    if modifiers[0] in ("wide", "hi"):
        return _widening(modifiers, *sources)
    if opcode == ["mov", "f32"]:
        return sources[0]
    function = (_FLOAT if kind == "f32" else _INTEGER)[".".join(opcode[:-1])]
    return _result(function(*(typed(source, kind) for source in sources)), kind)
