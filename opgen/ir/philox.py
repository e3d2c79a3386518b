"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) in NumPy, and how a draw's elements map to its counters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFFFFFF


def block(counter: Sequence[Any], key: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit words from four of counter and two of key, all Python ints or uint64 arrays."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & _LOW, (first >> 32) ^ c3 ^ k1, first & _LOW
        k0, k1 = (k0 + _KEY_STEPS[0]) & _LOW, (k1 + _KEY_STEPS[1]) & _LOW
    return c0, c1, c2, c3


def word(key: np.ndarray, draw: int, index: np.ndarray) -> np.ndarray:
    """Element `index` of a draw: word `index % 4` of the block at counter `(index // 4, draw, 0)`.

    Counters whose last word is not 0 are left for deriving keys.
    """
    key, index = np.broadcast_arrays(key.astype(np.uint64), index.astype(np.uint64))
    quad = index >> 2
    words = block((quad & _LOW, quad >> 32, np.uint64(draw), np.uint64(0)), (key & _LOW, key >> 32))
    return np.choose((index & 3).astype(np.intp), words)
