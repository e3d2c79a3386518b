"""The one allocator of a kernel's shared memory."""

from collections.abc import Hashable

from opgen.ir import dtypes
from opgen.lower.expressions import KEY128, Var
from opgen.lower.statements import SharedArray

MOST_STATIC = 48 * 1024  # bytes that a kernel may declare; a launch asks for any more
_ALIGNMENT = 16
_KINDS = {"float32": "float", "float64": "double", "uint32": "key", "uint64": "long_key", KEY128: "wide_key"}


class SharedMemory:
    """Unless arrays may be `declared`, all are dynamic, and a loop then finds them from one base address."""

    def __init__(self, *, declared: bool = True) -> None:
        self._most_static = MOST_STATIC * declared
        self.arrays: list[SharedArray] = []
        self.static = self.dynamic = 0  # bytes
        self._scratch: dict[Hashable, Var] = {}

    def allocate(self, names: tuple[str, ...], dtype: str, count: int) -> Var:
        size = -(-count * (16 if dtype == KEY128 else dtypes.itemsize(dtype)) // _ALIGNMENT) * _ALIGNMENT
        var, declared = Var(names, dtype, pointer=True), self.static + size <= self._most_static
        self.arrays.append(SharedArray(var, count, None if declared else self.dynamic))
        if declared:
            self.static += size
        else:
            self.dynamic += size
        return var

    def scratch(self, name: str, dtype: str, count: int) -> Var:
        """An array for reductions to exchange values through.

        Each reduction ends in a barrier, so those that give each thread the same slots can share one.
        """
        key = (name, dtype, count)
        if key not in self._scratch:
            self._scratch[key] = self.allocate(
                (name, f"{name}_{_KINDS.get(dtype, 'index')}", f"other_{name}"), dtype, count
            )
        return self._scratch[key]
