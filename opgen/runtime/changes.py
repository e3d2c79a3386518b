"""Notices that an array has changed in place between a forward and its pullback, without keeping a copy of it.

An adapter's `watch` picks the means: PyTorch's version counter, a checksum on the host, or on a device the record of
opgen's own writes.
"""

import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir.nodes import Op
from opgen.ir.transforms import Vjp
from opgen.runtime.arrays import Changed, MemoryAdapter, Shape, adapter_of, host_view
from opgen.runtime.function import Function

_CHUNK = 1 << 16  # elements of a strided array that are summed at a time


def by_checksum(array: np.ndarray) -> Changed:
    """For host memory. It sees every write, and one pass over the array is small beside a simulated kernel."""
    before = _checksum(array)
    return lambda: _checksum(array) != before


def _checksum(array: np.ndarray) -> int:
    total = 0
    for piece in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=_CHUNK):
        total = zlib.crc32(np.ascontiguousarray(piece).view(np.uint8).data, total)
    return total


@dataclasses.dataclass(eq=False)
class _Writes:
    """The last write to each view of one allocation: its time, and a NumPy array at the view's addresses."""

    views: dict[tuple[int, Shape, Shape], tuple[int, np.ndarray]] = dataclasses.field(default_factory=dict)


_clock = itertools.count()
_watched: weakref.WeakValueDictionary[int, _Writes] = weakref.WeakValueDictionary()  # by the allocation's address


def by_own_writes(adapter: MemoryAdapter, array: Any, allocation: int) -> Changed:
    """For device memory that has no version counter. It sees the writes that are passed to `note_write`."""
    writes, start = _watched.setdefault(allocation, _Writes()), next(_clock)

    def changed() -> bool:
        later = [view for time, view in list(writes.views.values()) if time > start]
        # NumPy judges by addresses and strides, and reads nothing.
        return any(np.shares_memory(view, host_view(adapter, array)) for view in later)

    return changed


def note_write(adapter: MemoryAdapter, array: Any, allocation: int) -> None:
    if writes := _watched.get(allocation):
        view = host_view(adapter, array)
        writes.views[view.ctypes.data, view.shape, view.strides] = next(_clock), view


def guard(function: Function, inputs: Iterable[Any]) -> Callable[[Sequence[int], Sequence[Any]], None]:
    """A check to run before the pullback of these inputs, given its `wrt` and a cotangent or None for each output."""
    watches = [adapter.watch(array) if (adapter := adapter_of(array)) else None for array in inputs]

    def check(wrt: Sequence[int], cotangents: Sequence[Any]) -> None:
        for number, changed in enumerate(watches):
            if changed and changed() and _is_read(function, number, wrt, cotangents):
                raise ArgumentError(
                    f"{function.graph.name}: {function.inputs[number].name} was changed in place after the forward, "
                    "and the pullback needs its old values. Run the pullback first, or change a copy."
                )

    return check


def _is_read(function: Function, number: int, wrt: Sequence[int], cotangents: Sequence[Any]) -> bool:
    """Whether a gradient depends on this input. Dropout's does not depend on x."""
    present = tuple(output for output in function.floats if cotangents[output] is not None)
    if not (reached := function.reached(wrt, present)):
        return False
    backward = function.transformed(Vjp(reached, present)).reference_graph
    return any(node.op is Op.INPUT and node.attr[0] == function.inputs[number].name for node in backward.nodes())
