"""Where an op's random key comes from."""

from collections.abc import Sequence
from typing import Any

from opgen.errors import ArgumentError
from opgen.ir.keys import Key
from opgen.runtime.arrays import Adapter


def key_of(given: Any, adapter: Adapter, arrays: Sequence[Any]) -> Any:
    """The 64 bits for one call's draws: a signed Python integer, or a 0-d integer array that a kernel reads."""
    key = adapter.draw_key(arrays) if given is None else given
    if not isinstance(key, Key):
        raise ArgumentError("This op draws random numbers: pass key=og.key(seed).")
    return key.bits - (key.bits >> 63 << 64)
