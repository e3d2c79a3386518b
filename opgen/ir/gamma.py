"""The gamma function's logarithm and its derivatives, in NumPy float64."""

import math
from typing import Any

import numpy as np

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # the even ones, from B(2)
_STEPS = 16  # of the recurrence, beside one for each order; past them the series is exact to the last place


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, and past 2.5e305
        return math.inf


def lgamma(x: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(_lgamma, 1, 1)(x), np.float64)


def _pole(n: int, x: Any) -> Any:
    """n! / x**(n + 1)"""
    return math.prod((k / x for k in range(1, n + 1)), start=1 / x)


def _series(n: int, x: Any) -> Any:
    """The sum of `_pole(n, x + k)` over every k from 0, for x > -1. For n = 0, it is minus digamma."""
    far = x + (_STEPS + n)
    total = _pole(n, far) / 2 + sum(
        b / math.factorial(2 * k) * _pole(n + 2 * k - 1, far) for k, b in enumerate(_BERNOULLI, 1)
    )
    total = total + (_pole(n - 1, far) if n else -np.log(far))
    return sum((_pole(n, x + k) for k in reversed(range(1, _STEPS + n))), total) + _pole(n, x)


def polygamma(order: Any, x: Any) -> np.ndarray:
    """The derivative of this order of digamma. Left of 0, the poles between x and 0 are a difference of two series."""
    n = int(np.asarray(order).item())
    sign, offset = (-1) ** (n + 1), x - np.rint(x)
    left = _series(n, offset) + sign * (_series(n, 1 - offset) - _series(n, 1 - x))
    left = np.where((offset == 0) & (n == 0), np.nan, left)
    return np.asarray(sign * np.where(x < 0, left, _series(n, x)))
