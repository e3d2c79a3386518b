"""Whether strided arrays have a byte in common, from their addresses alone. Their memory may be a device's."""

import types
from typing import NamedTuple

import numpy as np

from opgen.runtime.arrays import Shape

_MOST_WORK = 10**6  # the general problem is NP-complete, and views made by slicing take a few steps
_ORIGIN = 2**62  # only the distance between two arrays matters


class Elements(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in elements
    itemsize: int

    def view(self, offset: int = 0) -> np.ndarray:
        """An array that NumPy can reason about, and that nothing may read. A compiler guards on symbolic numbers."""
        interface = {
            "version": 3,
            "data": (_ORIGIN + int(offset), True),
            "shape": tuple(map(int, self.shape)),
            "strides": tuple(int(stride) * self.itemsize for stride in self.strides),
            "typestr": f"|V{self.itemsize}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _share(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlap(a: Elements, b: Elements) -> bool:
    return 0 not in (*a.shape, *b.shape) and _share(a.view(), b.view(b.address - a.address))


def overlaps_itself(elements: Elements) -> bool:
    """Two indices first differ along some axis. Moving both alike makes them 0 before it, and one of them 0 there."""
    if 0 in elements.shape:
        return False
    view = elements.view()
    leading = (view[(0,) * axis] for axis in range(view.ndim))
    return any(_share(part[:1], part[1:]) for part in leading)
