"""Tables that remember what a call's shapes or scalars decide, and stay small when those keep changing."""

from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


def kept(table: dict[_K, _V], key: _K, value: _V, most: int = 1024) -> _V:
    """Files `value`, unless another thread was first, and gives the one that is filed. A full table starts anew."""
    if len(table) >= most:
        table.clear()
    return table.setdefault(key, value)
