"""The walk over structures: dataclasses, NamedTuples, lists, tuples and dicts."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opgen.errors import ArgumentError

MAX_DEPTH = 32


def _field_names(cls: type) -> tuple[str, ...] | None:
    """The fields of a dataclass or NamedTuple, in declared order; None for any other class."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", None) if issubclass(cls, tuple) else None


field_names: Callable[[type], tuple[str, ...] | None] = functools.cache(_field_names)


def children(value: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """A container's keys and items, dict keys sorted; None for a leaf. A structure that looks like an array opens."""
    names = field_names(type(value))
    if names is not None:
        return names, [getattr(value, name) for name in names]
    if isinstance(value, list | tuple):
        return range(len(value)), value
    if isinstance(value, dict):
        try:
            keys = sorted(value)
        except TypeError:
            keys = sorted(value, key=lambda key: (type(key).__name__, repr(key)))
        return keys, [value[key] for key in keys]
    return None


def rebuild(like: Any, keys: Sequence[Any], items: Iterable[Any]) -> Any:
    """A container of the same class with other items. A dataclass's __init__ is not run: it may expect arrays."""
    cls = type(like)
    if isinstance(like, tuple):
        return tuple.__new__(cls, items)
    twin = copy.copy(like)
    if field_names(cls) is not None:
        for key, item in zip(keys, items):
            object.__setattr__(twin, key, item)
    else:
        for key, item in zip(keys, items):
            twin[key] = item
    return twin


def extend(path: str, container: Any, key: Any) -> str:
    """The path of a container's item, as Python would write it."""
    return f"{path}.{key}" if field_names(type(container)) is not None else f"{path}[{key!r}]"


def check_depth(value: Any, path: str, parents: Sequence[Any]) -> None:
    """Refuses a container that holds itself, or that lies too deep among its `parents`."""
    if any(parent is value for parent in parents):
        raise ArgumentError(f"{path} contains itself. Containers must have no cycles.")
    if len(parents) >= MAX_DEPTH:
        raise ArgumentError(f"{path} is nested more than {MAX_DEPTH} containers deep. Flatten the structure.")


def map_leaves(function: Callable[[str, Any], Any], value: Any, path: str, parents: tuple[Any, ...] = ()) -> Any:
    """The same structure with `function(path, leaf)` in place of each leaf."""
    opened = children(value)
    if opened is None:
        return function(path, value)
    check_depth(value, path, parents)
    keys, items = opened
    inner = (*parents, value)
    return rebuild(value, keys, [map_leaves(function, x, extend(path, value, k), inner) for k, x in zip(keys, items)])
