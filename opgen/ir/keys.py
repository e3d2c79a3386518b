"""Random keys: 64 bits that name a stream of draws, the same on every back end."""

import functools
import operator
from typing import Any

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir import philox

# The counter's last word, which is 0 in every draw. Saved keys and generators rest on these numbers.
_SEED, _SPLIT, _FOLD, _SEQUENCE = 1, 2, 3, 4
_WORD = 0xFFFFFFFF
_BATCH = 256


def whole_number(value: Any, what: str, lowest: int = -(2**63)) -> int:
    """`value`, which must be an integer from `lowest` that fits 64 bits, signed or not."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not lowest <= number < 2**64:
        kind = "an integer" if lowest else "a non-negative integer"
        raise ArgumentError(f"{what} must be {kind} of at most 64 bits, not {value!r}.")
    return number


def _mixed(bits: int, index: Any, purpose: int) -> Any:
    """`index` is below 2^64, or an array of uint64."""
    low, high, _, _ = philox.block((index & _WORD, index >> 32, 0, purpose), (bits & _WORD, bits >> 32))
    return high << 32 | low


def _derive(bits: int, number: int, purpose: int) -> "Key":
    return Key(_mixed(bits, number % 2**64, purpose))


class Key:
    """An immutable random key. Make one with `og.key(seed)`; the same key always gives the same draws."""

    __slots__ = ("_bits",)

    def __init__(self, bits: int) -> None:
        self._bits = whole_number(bits, "bits") % 2**64

    @property
    def bits(self) -> int:
        return self._bits

    def split(self, n: int = 2) -> tuple["Key", ...]:
        """`n` keys, independent of each other and of this one."""
        return tuple(_derive(self._bits, index, _SPLIT) for index in range(whole_number(n, "n", 0)))

    def fold(self, i: int) -> "Key":
        """The key for item `i`, such as a step or a layer."""
        return _derive(self._bits, whole_number(i, "i"), _FOLD)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and other._bits == self._bits

    def __hash__(self) -> int:
        return hash(self._bits)

    def __reduce__(self) -> tuple[type["Key"], tuple[int]]:
        return Key, (self._bits,)

    def __repr__(self) -> str:
        return f"Key({self._bits:#018x})"


def key(seed: int) -> Key:
    """The key of an integer seed."""
    return _derive(0, whole_number(seed, "seed"), _SEED)


def in_sequence(root: Key, position: int) -> Key:
    """A generator's key at `position`. It is none of the keys that `root` splits or folds into."""
    batch, place = divmod(position, _BATCH)
    return Key(_batch(root.bits, batch)[place]) if batch else _derive(root.bits, position, _SEQUENCE)


@functools.lru_cache(maxsize=256)
def _batch(bits: int, number: int) -> list[int]:
    """One key takes as long as two launches, so a generator that is much used derives many at once."""
    return _mixed(bits, np.arange(_BATCH, dtype=np.uint64) + np.uint64(number * _BATCH), _SEQUENCE).tolist()
