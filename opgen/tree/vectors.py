"""A tree's trainables as one vector, and back."""

import functools
import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.runtime.arrays import Adapter, Device, adapter_of
from opgen.support.dynamo import eager
from opgen.tree import kernels
from opgen.tree.layout import Layout, home, same_library, take_apart


def owner(array: Any) -> Adapter:
    adapter = adapter_of(array)
    assert adapter
    return adapter


def common_dtype(names: Iterable[str]) -> str:
    """The narrowest float dtype that holds all of these exactly."""
    present = set(names)
    return present.pop() if len(present) == 1 else "float64" if "float64" in present else "float32"


def whereabouts(path: str, array: Any) -> tuple[str, Adapter, Device]:
    return path, owner(array), owner(array).describe(array)[2]


def common_home(leaves: Iterable[tuple[str, Adapter, Device]], like: Any = None) -> tuple[Adapter, Device]:
    """The library and device of `like`, or else those that all the leaves share; NumPy's if there are none."""
    if like is not None:
        adapter = adapter_of(like)
        if adapter is None:
            raise ArgumentError(
                f"like must be an array of the library and device you want, not a {type(like).__name__}."
            )
        return adapter, adapter.describe(like)[2]
    homes: dict[tuple[Adapter, Device], str] = {}
    for path, library, device in leaves:
        homes.setdefault((library, device), path)
    chosen = max(homes, key=lambda found: found[0].priority, default=(owner(np.empty(0)), None))
    for (adapter, device), path in homes.items():
        if device != chosen[1] or not same_library(adapter, chosen[0]):
            raise ArgumentError(
                f"{path} is {home(adapter, device)}, but {homes[chosen]} is {home(*chosen)}. "
                "Pass like=an array, which picks the library and device that the leaves are copied to."
            )
    return chosen


def moved(array: Any, adapter: Adapter, device: Device) -> Any:
    """`array` in this library and on this device. It passes through the host only if it starts or ends there."""
    source = owner(array)
    start = source.describe(array)[2]
    if start == device and same_library(source, adapter):
        return array
    if source.sharded or adapter.sharded:
        raise ArgumentError(f"like cannot make a {source.name} array a {adapter.name} array. Convert it first.")
    if start is None or device is None:
        return adapter.from_numpy(source.to_numpy(array), device)
    from opgen.interop import cupy

    fetched = cupy.fetch(array, start, device)
    return importlib.import_module("torch").from_dlpack(fetched) if adapter.name == "PyTorch" else fetched


def total(arrays: Sequence[Any]) -> Any:
    """The sum of arrays of one shape, not rounded to half precision."""
    return functools.reduce(kernels.tree_wide_add, arrays)


def gradient_terms(param: Any, places: Sequence[tuple[str, Any]], name: str) -> list[Any]:
    """The arrays that add up to a gradient: one for each place, but PyTorch's `.grad` is a total already."""
    if len(places) < 2 or not getattr(param, "is_leaf", False) or param.grad is None:
        return [array for _, array in places]
    first: dict[int, tuple[str, Any]] = {}
    for path, array in places:
        if id(array) in first and array is not param.grad:
            raise ArgumentError(
                f"{name}{first[id(array)][0]} and {name}{path} are one array, for a tied parameter that has a .grad. "
                "If it was made from .grad, which is a total already, put None in all places but one. To have it "
                "count in each place, set .grad to None first."
            )
        first.setdefault(id(array), (path, array))
    return [array for _, array in first.values()]


def join(adapter: Adapter, device: Device, arrays: Sequence[Any], dtype: str) -> Any:
    return adapter.concatenate(arrays, dtype) if arrays else adapter.full((0,), 0.0, dtype, device)


@eager
def flatten(tree: Any, like: Any = None, *, tied_as: Any = None) -> tuple[Any, Callable[[Any], Any]]:
    """The trainables end to end in a new vector, and a function from such a vector to a tree like this one.

    `like` is an array that picks the vector's library and device. With `tied_as=params`, `tree` holds their gradients
    and the vector lines up with theirs: the gradients of a tied array are summed, and None counts as zeros.
    """
    if tied_as is None:
        layout, arrays = take_apart(tree, "tree")
        adapter, device = common_home(_homes(layout), like)
        if like is not None:
            arrays = [moved(array, adapter, device) for array in arrays]
            # A library may lack a dtype: JAX has float64 only on request.
            leaf_dtypes = [owner(array).describe(array)[0] for array in arrays]
        else:
            leaf_dtypes = [trainable.dtype for trainable in layout.trainables]
    else:
        layout, params = take_apart(tied_as, "tied_as", has_gradients=True)
        adapter, device, arrays = _gradients(layout, params, tree, like)
        leaf_dtypes = [trainable.dtype for trainable in layout.trainables]
    if adapter.sharded:
        raise ArgumentError(
            f"flatten cannot join {adapter.name}s. Map them to their to_local() or full_tensor() first."
        )
    return join(adapter, device, arrays, common_dtype(leaf_dtypes)), _Unflatten(layout, leaf_dtypes)


def _homes(layout: Layout) -> list[tuple[str, Adapter, Device]]:
    return [(layout.name + t.path, t.adapter, t.device) for t in layout.trainables]


def _gradients(layout: Layout, params: Sequence[Any], tree: Any, like: Any) -> tuple[Adapter, Device, list[Any]]:
    found = layout.match(tree, "tree")
    given = [whereabouts(f"tree{path}", array) for places in found for path, array in places]
    adapter, device = common_home(given or _homes(layout), like)
    arrays = []
    for trainable, param, places in zip(layout.trainables, params, found):
        here = [moved(array, adapter, device) for array in gradient_terms(param, places, "tree")]
        arrays.append(total(here) if here else adapter.full(trainable.shape, 0.0, trainable.dtype, device))
    return adapter, device, arrays


class _Unflatten:
    """Gives the tree whose trainables are pieces of a vector, in the vector's library and on its device.

    A piece is a view, unless its dtype is not the vector's.
    """

    def __init__(self, layout: Layout, leaf_dtypes: Sequence[str]) -> None:
        self._layout, self._dtypes = layout, leaf_dtypes
        self._shapes = [trainable.shape for trainable in layout.trainables]
        self._size = sum(map(math.prod, self._shapes))

    @eager
    def __call__(self, vector: Any) -> Any:
        adapter = adapter_of(vector)
        if adapter is None:
            raise ArgumentError(f"unflatten takes an array of shape ({self._size},), not a {type(vector).__name__}.")
        dtype, shape, _ = adapter.describe(vector)
        if shape != (self._size,):
            raise ArgumentError(f"unflatten takes shape ({self._size},), not {shape}. {self._shortfall(shape)}".strip())
        if not dtypes.is_float(dtype):
            raise ArgumentError(f"unflatten takes a vector of floats, not of {dtype}.")
        pieces = adapter.split(vector, self._shapes) if self._shapes else []
        return self._layout.build(
            [piece if has == dtype else adapter.astype(piece, has) for piece, has in zip(pieces, self._dtypes)]
        )

    def _shortfall(self, shape: tuple[int, ...]) -> str:
        """Where in the tree a vector of the wrong length ends."""
        if len(shape) != 1 or not self._shapes:
            return ""
        left = shape[0]
        for trainable in self._layout.trainables:
            left -= math.prod(trainable.shape)
            if left < 0:
                return f"The vector ends before {self._layout.name}{trainable.path} is full."
        return f"The vector has {left} more after the last trainable, {self._layout.name}{trainable.path}."
