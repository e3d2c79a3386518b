"""Leaves that are not trainables: whether they hide arrays, and whether a gradient for one would be lost."""

import enum
import io
import types
from collections import UserList, deque
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any

import numpy as np

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.runtime.arrays import adapter_of
from opgen.support import containers

_COLLECTIONS = (Mapping, ValuesView, Set, deque, UserList)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_ATOMS = (int, float, str, bytes, types.NoneType, np.generic, io.IOBase)


def is_inexact(dtype: str) -> bool:
    """Whether arrays of this dtype can have a gradient in some library. JAX's float0 has no such name."""
    return "float" in dtype or "complex" in dtype


def is_zero(gradient: Any) -> bool:
    """Waits for the array's device. A traced array may hold anything."""
    try:
        differs = gradient != 0
        return not (differs if isinstance(differs, bool) else differs.any())
    except (TypeError, RuntimeError):
        return False


def refuse_closed(value: Any, path: str, *, objects: bool) -> None:
    """What the walk does not open would pass for a leaf, and its arrays for none.

    With `objects`, the attributes of instances of other classes are searched too.
    """
    if not _hides_arrays(value, objects):
        return
    if _is_module(value):
        way_out = "pass dict(module.named_parameters())"
    elif isinstance(value, (Iterator, np.ndarray, *_COLLECTIONS)):
        way_out = f"pass {'dict' if isinstance(value, Mapping) else 'list'}(...) of it"
    else:
        way_out = "make its class a dataclass, or put it in a field that is marked og.Frozen"
    raise ArgumentError(
        f"{path} is a {type(value).__name__}. Only dicts, lists, tuples, dataclasses and NamedTuples are searched for "
        f"arrays: {way_out}."
    )


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "named_parameters")


def _attributes(value: Any) -> Iterable[Any]:
    """Of an instance, in its dict or its slots. An iterator among them, such as a counter, is its own business."""
    found = object.__getstate__(value)
    parts = found if isinstance(found, tuple) else (found,)
    return [item for part in parts if part for item in part.values() if not isinstance(item, Iterator)]


def _hides_arrays(value: Any, objects: bool) -> bool:
    """Whether a float array lies anywhere in it. An iterator cannot be looked into without using it up."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if isinstance(item, _ATOMS) or id(item) in seen:
            continue
        seen[id(item)] = item  # kept alive, so that no other takes its id
        adapter = adapter_of(item)
        if isinstance(item, Iterator) or (adapter and dtypes.is_float(adapter.describe(item)[0])):
            return True
        if _is_module(item):
            pending += item.parameters()
        elif isinstance(item, _COLLECTIONS):
            pending += item.values() if isinstance(item, Mapping) else item
        elif opened := containers.children(item):
            pending += opened[1]
        elif objects and isinstance(item, np.ndarray) and item.dtype == object:
            pending += item.ravel().tolist()
        elif objects and not adapter and not isinstance(item, _CODE) and not hasattr(item, "__wrapped__"):
            pending += _attributes(item)
    return False
