"""Random keys: 64 bits that name a stream of draws, the same on every back end."""

import operator

from opgen.errors import ArgumentError
from opgen.ir import philox

_SEED, _SPLIT, _FOLD = 1, 2, 3  # the counter's last word, which is 0 in every draw
_WORD = 0xFFFFFFFF


def _derive(bits: int, number: object, purpose: int, what: str) -> "Key":
    if isinstance(number, bool) or not hasattr(number, "__index__") or not -(2**63) <= operator.index(number) < 2**64:
        raise ArgumentError(f"{what} must be an integer of at most 64 bits, not {number!r}.")
    index = operator.index(number) % 2**64
    low, high, _, _ = philox.block((index & _WORD, index >> 32, 0, purpose), (bits & _WORD, bits >> 32))
    return Key(high << 32 | low)


class Key:
    """An immutable random key. Make one with `og.key(seed)`; the same key always gives the same draws."""

    __slots__ = ("_bits",)

    def __init__(self, bits: int) -> None:
        self._bits = operator.index(bits) % 2**64

    @property
    def bits(self) -> int:
        return self._bits

    def split(self, n: int = 2) -> tuple["Key", ...]:
        """`n` keys, independent of each other and of this one."""
        if isinstance(n, bool) or not hasattr(n, "__index__") or n < 0:
            raise ArgumentError(f"n must be a number of keys, not {n!r}.")
        return tuple(_derive(self._bits, index, _SPLIT, "n") for index in range(n))

    def fold(self, i: int) -> "Key":
        """The key for item `i`, such as a step or a layer."""
        return _derive(self._bits, i, _FOLD, "i")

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
    return _derive(0, seed, _SEED, "seed")
