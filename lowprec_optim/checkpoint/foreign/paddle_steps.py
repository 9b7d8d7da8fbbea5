"""Step counts, to and from the powers that Paddle keeps in their place.

After t steps a power is beta^(t+1), multiplied up in fp32. Its rounding errors can add up to more
than a step, so the multiplications are repeated here.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_TINY = float(np.finfo(np.float32).smallest_normal)
_TOLERANCE = 3e-7
_LONGEST = 2**24


class Powers:
    """The powers of one beta, as far as fp32 has normal numbers for them."""

    def __init__(self, beta: float) -> None:
        self._beta, self._rounded = beta, float(np.float32(beta))
        reach = math.log(_TINY) / math.log(self._rounded) if 0 < self._rounded < 1 else 0
        factors = np.full(min(int(reach) + 2, _LONGEST), beta, dtype=np.float32)
        with np.errstate(under="ignore"):
            self._chain: NDArray[np.float32] = np.multiply.accumulate(factors)
        self._rising = np.ascontiguousarray(self._chain[::-1])

    def after(self, step: int) -> float:
        """The power that Paddle has after so many steps."""
        return float(self._chain[step]) if step < len(self._chain) else self._rounded ** (step + 1)

    def fits(self, power: float, step: int) -> bool:
        """Whether this is the power of a step, be it multiplied up or worked out at once."""
        expected = (self.after(step), self._rounded ** (step + 1), self._beta ** (step + 1))
        if 0 <= power < _TINY:
            return min(expected) < 2 * _TINY
        return any(abs(power - each) <= _TOLERANCE * each for each in expected)

    def candidates(self, power: float) -> list[int]:
        """The steps that a power could stand for, the likeliest first."""
        if not (_TINY <= power < 1 and 0 < self._rounded < 1):
            return []
        above = len(self._chain) - int(np.searchsorted(self._rising, np.float32(power)))
        direct = [round(math.log(power, beta)) - 1 for beta in (self._rounded, self._beta)]
        return [step for step in (above - 1, above, *direct) if step >= 0]


def exhausted(powers: Sequence[float]) -> bool:
    """Whether the powers have all left fp32's range, and so tell nothing."""
    return all(0 <= power < _TINY for power in powers)


def step_of(powers: Sequence[float], betas: Sequence[Powers]) -> int | None:
    """The step that explains every power, if there is one."""
    pairs = list(zip(powers, betas, strict=True))
    for power, beta in pairs:
        for step in beta.candidates(power):
            if all(each.fits(value, step) for value, each in pairs):
                return step
    return None
