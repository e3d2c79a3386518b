"""One read of a Python value that a spec depends on: how to repeat it, and whether it still gives the same."""

import array
import collections
import contextvars
import enum
import functools
import gc
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
COLLECTIONS = (list, tuple, set, frozenset, collections.deque, Mapping, collections.UserList, array.array, bytearray)

ARRAY_LIBRARIES = ("numpy", "torch", "cupy")  # whose arrays can change in place

# The attributes through which Python's own wrappers call a function.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING = _Missing.MISSING


def entry(owner: Any, key: Any) -> Any:
    return owner.get(key, MISSING)


def own(owner: Any, name: str) -> Any:
    return variables_of(owner).get(name, MISSING)


def attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except Exception:  # an empty cell raises ValueError, and a user's `__getattr__` anything
        return MISSING


def item(owner: Any, index: int) -> Any:
    return owner[index] if -len(owner) <= index < len(owner) else MISSING


def lacks(owner: Any, names: frozenset[str]) -> bool:
    return variables_of(owner).keys().isdisjoint(names)


def public_names(owner: Any, _: None) -> tuple[str, ...]:
    return tuple([name for name in variables_of(owner) if name[:2] != "__"])


def contents(owner: Any, _: None) -> tuple[Any, ...]:
    return (*owner.keys(), *owner.values()) if isinstance(owner, (dict, Mapping)) else tuple(owner)


def data(owner: Any, _: None) -> tuple[Any, ...]:
    """An array's dtype, shape and elements. Reading a tensor on a device would wait for it, so its version serves."""
    if hasattr(owner, "tobytes"):
        elements = owner.tobytes()
    elif type(owner).__name__ in ("Tensor", "Parameter") and owner.is_cpu and owner.numel() <= 4096:
        elements = repr(owner.tolist())
    else:
        elements = attribute(owner, "_version")
    return str(owner.dtype), tuple(owner.shape), elements


def context_value(variable: contextvars.ContextVar[Any], _: None) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def called(getter: Any, _: None) -> Any:
    return getter()


def cached_objects(function: Any, _: None) -> tuple[Any, ...]:
    """The mutable results that `functools.lru_cache` holds, such as a configuration. Only the collector lists them."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    tables = [each for each in held if type(each) is dict and each]
    if function.cache_parameters()["maxsize"] is None:
        held = [result for table in tables for result in table.values()]
    else:  # the results stand beside a table of links
        links = [id(table) for table in tables if type(next(iter(table.values()))).__name__ == "_lru_list_elem"]
        held = [each for each in held if id(each) not in links and function.cache_info().currsize]
    mutable = (x for x in held if isinstance(x, dict | list | set) or variables_of(x) or hasattr(x, "__slots__"))
    return tuple(sorted((x for x in mutable if not isinstance(x, type | tuple | types.FunctionType)), key=id))


def variables_of(owner: Any) -> Mapping[str, Any]:
    try:
        return vars(owner)
    except Exception:  # it has none, and a user's `__getattr__` may say so in any way
        return {}


def is_atom(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, np.generic)


def is_array(value: Any) -> bool:
    cls: type = type(value)
    return _is_array_class(cls)


@functools.lru_cache(maxsize=1024)
def _is_array_class(cls: type) -> bool:
    return any(c.__name__ in ("ndarray", "Tensor") and c.__module__ in ARRAY_LIBRARIES for c in cls.__mro__)


def same(a: Any, b: Any) -> bool:
    """Whether a spec cannot tell two values apart: 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if type(a) in (str, bytes, int, types.MethodType):
        return a == b
    return a.tobytes() == b.tobytes() if isinstance(a, np.generic) else is_atom(a) and repr(a) == repr(b)


class Read(NamedTuple):
    """`get(owner, key)` gave `value`."""

    get: Callable[[Any, Any], Any]
    owner: Any
    key: Any
    value: Any
    name: str  # of the variable or the attribute; empty for a container's items
    shared: bool  # every call reaches it, and not only one that is given a certain object
    portable: bool  # it is the user's value, which no version of Python or of a library decides

    @property
    def can_change(self) -> bool:
        if self.get is contents:
            return type(self.owner) not in (tuple, frozenset) and not isinstance(self.owner, enum.EnumType)
        if isinstance(self.owner, enum.Enum | enum.EnumType):
            return self.key != "_value_" and not isinstance(self.value, enum.Enum)
        return type(self.owner) is not tuple and type(self.owner) not in WRAPPERS

    def holds(self) -> bool:
        return same(self.get(self.owner, self.key), self.value)

    def again(self) -> "Read":
        return self._replace(value=self.get(self.owner, self.key))
