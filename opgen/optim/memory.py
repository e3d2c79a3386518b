"""Where parameters lie, and whether they can be updated there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.runtime.arrays import extent, host_view, is_contiguous
from opgen.tree.layout import Trainable
from opgen.tree.vectors import owner


def local_parts(trainables: Sequence[Trainable], arrays: Sequence[Any]) -> tuple[list[Trainable], list[Any]]:
    """Each sharded trainable as this process's shard: the updates are elementwise, so they need no other."""
    described, parts = list(trainables), list(arrays)
    for number, t in enumerate(trainables):
        if t.adapter.sharded:
            part = parts[number] = arrays[number].detach().to_local()
            described[number] = Trainable(t.path, owner(part), *owner(part).describe(part))
    return described, parts


def local_gradient(grad: Any, param: Any) -> Any:
    """The part of a sharded gradient that belongs to this process's shard of `param`."""
    part = grad.detach().redistribute(param.device_mesh, param.placements).to_local()
    return part.wait() if hasattr(part, "wait") else part


def read_only(array: Any) -> bool:
    return isinstance(array, np.generic) or (isinstance(array, np.ndarray) and not array.flags.writeable)


class Guard:
    """Refuses parameters that share memory, whose updates would race. It remembers the last layout that it passed."""

    def __init__(self) -> None:
        self._passed: dict[int, Any] = {}
        self._scattered: set[int] = set()

    def check(self, trainables: Sequence[Trainable], arrays: Sequence[Any], active: Sequence[int]) -> set[int]:
        """The numbers of those among the `active` arrays that are written in place and are not contiguous."""
        written = (n for n in active if trainables[n].adapter.mutable and not read_only(arrays[n]))
        places = {n: trainables[n].adapter.memory(arrays[n]) for n in written if 0 not in trainables[n].shape}
        if places != self._passed:
            _refuse_overlap(trainables, arrays, places)
            self._scattered = {
                n for n, (_, strides) in places.items() if not is_contiguous(trainables[n].shape, strides)
            }
            self._passed = places
        return self._scattered


def _refuse_overlap(trainables: Sequence[Trainable], arrays: Sequence[Any], places: dict[int, Any]) -> None:
    spans = []
    for number, (address, strides) in places.items():
        t = trainables[number]
        if strides is None:
            continue
        if any(stride == 0 and size > 1 for stride, size in zip(strides, t.shape)):
            raise ArgumentError(f"params{t.path} is broadcast, so it cannot be updated. Give it memory of its own.")
        low, size = extent(address, t.shape, strides, dtypes.itemsize(t.dtype))
        spans.append((low, low + size, number))
    reaching: list[tuple[int, int]] = []  # the end and the number of each earlier span that reaches this far
    for low, high, number in sorted(spans):
        reaching = [span for span in reaching if span[0] > low]
        for _, other in reaching:
            pair = sorted((other, number))
            a, b = (host_view(trainables[n].adapter, arrays[n]) for n in pair)
            # NumPy judges by addresses and strides, and reads nothing: that serves for device arrays too.
            if np.shares_memory(a, b):
                first, second = (trainables[n].path for n in pair)
                raise ArgumentError(
                    f"params{first} and params{second} are different arrays that share memory. To tie them, put the "
                    "same array in both places, and transpose or slice it where it is used; otherwise copy one."
                )
        reaching.append((high, number))
