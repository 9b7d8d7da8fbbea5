"""Numbers and users' names as short, harmless text."""

import math

from ..terminal import printable


def shortened(name: str, width: int) -> str:
    """A name with its middle left out, if it is too long."""
    name = printable(name)
    return (
        name if len(name) <= width else f"{name[: width // 3]}...{name[width // 3 + 3 - width :]}"
    )


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def percent(fraction: float) -> str:
    """A percentage that reads 0% or 100% only if that is exact."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}".replace(".0%", "%")


def scale(value: float) -> str:
    mantissa, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if mantissa == 0.5 and value != 1 else f"{value:.6g}"


def factor(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
