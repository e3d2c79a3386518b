"""What opgen needs of an array library, and the look-up of an array's adapter."""

import ctypes
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.runtime import versions

if TYPE_CHECKING:
    from opgen.runtime.binding import Arguments
    from opgen.runtime.calls import Match
    from opgen.runtime.function import Function

Shape = tuple[int, ...]
Device = int | None  # a CUDA device's number, or None for the host
Pullback = Callable[[Sequence[Any]], list[Any]]
Changed = Callable[[], bool]

# A library's adapter is imported when one of its arrays first appears. Each module has `adapter_for(cls)`.
_MODULES = {
    "numpy": "opgen.interop.numpy",
    "ml_dtypes": "opgen.interop.numpy",
    "cupy": "opgen.interop.cupy",
    "torch": "opgen.interop.torch",
    "jax": "opgen.interop.jax",
    "jaxlib": "opgen.interop.jax",
    "autograd": "opgen.interop.autograd_boxes",
}
_adapters: dict[type, "Adapter | None"] = {}

# The classes of a framework's symbolic numbers, each with the class that it stands for. Calling that pins the value.
SYMBOLIC: dict[type, type] = {}


class Region(NamedTuple):
    """Memory that a checked launch may touch. `must_write` marks an output, which starts unset and must be filled."""

    name: str
    address: int
    nbytes: int
    writable: bool = False
    must_write: bool = False


class MemoryAdapter:
    """One array library's memory: where its arrays lie, how to make and copy them, and the stream that orders that."""

    name: str
    mutable = True

    def describe(self, array: Any) -> tuple[str, Shape, Device]:
        """The dtype's name, which need not be one of ours, the shape and the device."""
        raise NotImplementedError

    def memory(self, array: Any) -> tuple[int, Shape | None]:
        """The address of the first element, and the strides in elements, or None if they are not whole."""
        raise NotImplementedError

    def strides(self, array: Any) -> Shape | None:
        """The strides in elements, if a view's are known. Those of a traced array are examples."""
        return None

    def address(self, array: Any) -> int:
        """The address alone, of an array that has a layout. It is 0 if the array has lost its memory."""
        return self.memory(array)[0]

    def layout(self, array: Any) -> Hashable | None:
        """A key that decides the dtype, the shape, the strides and the device. With None, no call of it is warm."""
        return None

    def layouts(self, arrays: Sequence[Any]) -> Any:
        """For arrays of classes that have a `layout`, a value that is quick to make and to compare, or None.

        It decides their dtypes, shapes and devices, and which of them are contiguous and can be written.
        """
        return list(map(self.layout, arrays))

    def empty(self, shape: Shape, dtype: str, device: Device) -> Any:
        """A contiguous array, aligned to 16 bytes."""
        raise NotImplementedError

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        raise NotImplementedError

    def copy_into(self, target: Any, source: Any) -> None:
        raise NotImplementedError

    def copy(self, array: Any) -> Any:
        dtype, shape, device = self.describe(array)
        twin = self.empty(shape, dtype, device)
        self.copy_into(twin, array)
        return twin

    def reshape(self, array: Any, shape: Shape) -> Any:
        """A view where the strides allow one, and else a copy on the same device."""
        return array.reshape(shape)

    def view(self, owner: Any, address: int, shape: Shape, strides: Shape) -> Any:
        """Some of the elements in the memory of `owner`, which must outlive the view."""
        raise NotImplementedError

    def astype(self, array: Any, dtype: str) -> Any:
        return array.astype(dtypes.to_numpy(dtype))

    def concatenate(self, arrays: Sequence[Any], dtype: str) -> Any:
        """The elements of one or more arrays, end to end in a new vector on their device."""
        raise NotImplementedError

    def split(self, vector: Any, shapes: Sequence[Shape]) -> list[Any]:
        """Consecutive pieces of a vector, as views where the library has them."""
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return [vector[start:stop].reshape(shape) for (start, stop), shape in zip(ends, shapes)]

    def to_numpy(self, array: Any) -> np.ndarray:
        """A copy on the host. Only for what a user asks to move, such as an optimizer's `state_dict`."""
        raise NotImplementedError

    def from_numpy(self, array: np.ndarray, device: Device) -> Any:
        """A copy in this library, on `device`."""
        raise NotImplementedError

    def stream(self, device: int) -> int:
        """The handle of the caller's current stream."""
        raise NotImplementedError

    def using_stream(self, device: int, stream: int) -> AbstractContextManager[Any]:
        """A context in which the library queues its work on this stream. `device` must be the current one."""
        raise NotImplementedError

    def sort(self, keys: Any, order: Any, begin: Any, end: Any) -> None:
        """On a device, fills `order` with the keys' stable sort, and `begin` and `end` with each key's run in it."""
        raise NotImplementedError

    def written(self, arrays: Sequence[Any]) -> None:
        """Called after opgen has written into the caller's own arrays."""

    def watch(self, array: Any) -> Changed | None:
        """A function that tells whether the array has been changed in place since now; None if it cannot change."""
        return None


class Adapter(MemoryAdapter):
    """The hooks through which a framework sees an op's call. The defaults suit a library that has only memory.

    One whose arrays hide their memory overrides `apply` and `vjp` instead of using it.
    """

    default_int = "int64"
    priority = 0  # among the arrays of a call, the adapter with the highest adopts the others
    sharded = False  # an array is spread over processes, and `call_sharded` runs its ops

    def placement(self, array: Any) -> tuple[Any, int | None, Shape | None]:
        """Like `memory`, also for an array that a framework only traces: a storage, an address in it, and strides."""
        return None, *self.memory(array)

    def number(self, array: Any) -> float | int | None:
        """The value of a 0-d array if it can be read without waiting for a device, and else None."""
        return array.item() if self.describe(array)[2] is None else None

    def differentiates(self, scalar: Any) -> bool:
        """Whether the framework may want a derivative by this 0-d array, which its `number` would lose."""
        return False

    def by_value(self, scalar: Any) -> bool:
        """Whether `apply` takes this 0-d array among its scalars. A kernel reads any other from memory."""
        return False

    def example_size(self, size: Any) -> int:
        """A number that a symbolic size may be, without pinning it."""
        return size

    def adopt(self, array: Any, owner: "Adapter", path: str) -> Any:
        """An array of another library, as one that this adapter can take."""
        raise ArgumentError(
            f"{path} is a {owner.name} array, and another argument is a {self.name} array. Convert one of them."
        )

    def draw_key(self, arrays: Sequence[Any]) -> Any:
        """The key for an op that is given none and is in no `og.rng` scope; None for the default generator's."""
        return None

    def stateful_key(self, draw: Callable[[], Any], arrays: Sequence[Any]) -> Any:
        """The key for a call that takes it from a Generator with `draw()`: a Key, or a 0-d int64 array.

        A framework that runs a call twice, or replays its launches, keeps the keys right here.
        """
        return draw()

    def key_bits(self, array: Any) -> Any:
        """A key that is given as an array of this library, as a Key or as an array that `apply` takes."""
        raise ArgumentError(f"A {self.name} array is no random key. Pass og.key(seed), an og.Generator or a JAX key.")

    def apply(self, function: "Function", arrays: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
        """Runs an op. A framework records it for its own differentiation here."""
        return function.run(self, arrays, scalars)

    def vjp(
        self, function: "Function", arrays: Sequence[Any], scalars: Sequence[float], wrt: tuple[int, ...]
    ) -> tuple[list[Any], Pullback]:
        outputs, saved = function.call(self, arrays, scalars, wrt)
        return outputs, lambda cotangents: function.pullback(self, arrays, scalars, wrt, saved, cotangents)

    def call_sharded(self, arguments: "Arguments", match: "Match") -> Any:
        """An op's results, from arrays that cannot be given their ports' shapes as a whole."""
        raise NotImplementedError

    def autocast(self, device: Device) -> str | None:
        """The dtype to which the framework now rounds the float32 operands of matrix products, if it does."""
        return None

    def watches(self, arrays: Sequence[Any]) -> bool:
        """Whether the framework must see each write to or from these arrays, so that `assign` has to make it."""
        return False

    def assign(self, target: Any, source: Any) -> None:
        """Like `copy_into`, for a caller's array."""
        self.copy_into(target, source)


@functools.cache
def adapter_module(library: str) -> ModuleType:
    versions.require("jax" if library == "jaxlib" else library)
    return importlib.import_module(_MODULES[library])


def adapter_of(value: Any) -> Adapter | None:
    """The adapter of an array; None for anything else."""
    cls = type(value)
    try:
        return _adapters[cls]
    except KeyError:
        libraries = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
        modules = (adapter_module(name) for name in libraries if name in _MODULES)
        return _adapters.setdefault(cls, next(filter(None, (module.adapter_for(cls) for module in modules)), None))


def register(cls: type, adapter: Adapter) -> None:
    _adapters[cls] = adapter


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[place + 1 :]) for place in range(len(shape)))


def is_contiguous(shape: Shape, strides: Shape | None) -> bool:
    wanted = contiguous_strides(shape)
    return 0 in shape or (strides is not None and all(a == b or n == 1 for a, b, n in zip(strides, wanted, shape)))


def extent(address: int, shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The lowest address of an array's elements, and how many bytes they span."""
    reaches = [(size - 1) * stride * itemsize for size, stride in zip(shape, strides)]
    low = sum(min(reach, 0) for reach in reaches)
    return address + low, 0 if 0 in shape else sum(map(abs, reaches)) + itemsize


def host_view(adapter: MemoryAdapter, array: Any) -> np.ndarray:
    """A NumPy array on the memory of a host array, valid while that array lives."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    (dtype, shape, _), (address, strides) = adapter.describe(array), adapter.memory(array)
    assert strides is not None
    return view_at(address, dtype, shape, strides)


def view_at(address: int, name: str, shape: Shape, strides: Shape) -> np.ndarray:
    """A NumPy array on host memory that something else keeps alive. Strides are in elements."""
    dtype = dtypes.to_numpy(name)
    low, size = extent(address, shape, strides, dtype.itemsize)
    memory: Any = (ctypes.c_char * size).from_address(low) if size else None
    return np.ndarray(shape, dtype, memory, address - low if size else 0, [s * dtype.itemsize for s in strides])
