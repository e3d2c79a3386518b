"""Takes a tree apart into its trainables and all the rest, puts it together again, and matches other trees to it."""

import functools
import importlib
import io
import itertools
import re
import sys
import types
from collections import UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, NamedTuple

import numpy as np

from opgen import containers
from opgen.errors import ArgumentError, SpecError
from opgen.ir import dtypes
from opgen.language import annotations
from opgen.language.annotations import Accepts, TensorType
from opgen.runtime.arrays import Adapter, Device, Shape, adapter_of

_BOXES = ("DictBox", "SequenceBox")
_COLLECTIONS = (Mapping, ValuesView, Set, deque, UserList)

# For og.Frozen on something that is no tensor annotation, as in Annotated[Encoder, og.Frozen].
_ALL_FROZEN = Accepts(tensor=TensorType(annotations.Float, ("...",), frozen=True))


class Trainable(NamedTuple):
    """All of a trainable but its data. `path` is its first place, without the tree's name."""

    path: str
    adapter: Adapter
    dtype: str
    shape: Shape
    device: Device

    @property
    def home(self) -> str:
        return home(self.adapter, self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        """Adapters are compared by identity, so a copy or a pickle refers to the original."""
        return _restored, (type(self.adapter).__module__, self.path, self.dtype, self.shape, self.device)


def _restored(module: str, path: str, dtype: str, shape: Shape, device: Device) -> Trainable:
    return Trainable(path, importlib.import_module(module).ADAPTER, dtype, shape, device)


def home(adapter: Adapter, device: Device) -> str:
    return f"a {adapter.name} array on {'the host' if device is None else f'device {device}'}"


class _Place:
    """A leaf's position. It holds the trainable `number`, or else `value`. A `fixed` place has no gradient."""

    __slots__ = ("fixed", "number", "value")

    def __init__(self, value: Any, number: int | None, fixed: bool) -> None:
        self.value, self.number, self.fixed = value, number, fixed

    def build(self, arrays: Sequence[Any]) -> Any:
        return self.value if self.number is None else arrays[self.number]


class _Branch:
    """A container's position. Its `shell` is a copy with None for each item, so the original may change or die."""

    __slots__ = ("items", "keys", "shell")

    def __init__(self, container: Any, keys: Sequence[Any], items: "list[_Branch | _Place]") -> None:
        plain = type(container) is dict
        self.shell = dict.fromkeys(container) if plain else containers.rebuild(container, keys, [None] * len(keys))
        self.keys, self.items = keys, items

    def build(self, arrays: Sequence[Any]) -> Any:
        items = [item.build(arrays) for item in self.items]
        if type(self.shell) is not dict:
            return containers.rebuild(self.shell, self.keys, items)
        filled = self.shell.copy()  # most containers are plain dicts, for which this is quicker
        filled.update(zip(self.keys, items))
        return filled


@functools.cache
def _fields(cls: type) -> dict[str, Accepts]:
    """What a structure's fields accept. Unlike an op's argument, a tree may have annotations that we cannot read."""
    found: dict[str, Accepts] = {}
    for base in reversed(cls.__mro__):
        scope = {**getattr(sys.modules.get(base.__module__), "__dict__", {}), base.__name__: base}
        for name, annotation in getattr(base, "__annotations__", {}).items():
            field = types.SimpleNamespace(__name__=f"{cls.__name__}.{name}", __annotations__={name: annotation})
            try:
                found[name] = _accepts(annotations.hints(field, scope)[name])
            except SpecError:
                if re.search(r"\b(Frozen|FROZEN)\b", str(annotation)):  # it must not be trained by accident
                    raise
                found.pop(name, None)
    return found


def _accepts(annotation: Any) -> Accepts:
    accepts = annotations.parse(annotation, field=True)
    extras = (getattr(option, "__metadata__", ()) for option in annotations.alternatives(annotation))
    marked = any(extra is annotations.Frozen for group in extras for extra in group)
    return _ALL_FROZEN if marked and accepts.tensor is None else accepts


def _declared(container: Any, keys: Sequence[Any], accepts: Accepts | None) -> Iterable[Accepts | None]:
    """What each item of a container accepts, given what the container itself does."""
    cls: type = type(container)
    if accepts is _ALL_FROZEN:
        return itertools.repeat(accepts)
    if containers.field_names(cls) is not None:
        return map(_fields(cls).get, keys)
    return itertools.repeat(accepts and accepts.item)


def _is_fixed(accepts: Accepts, value: Any) -> bool:
    """Whether an op gives this leaf no gradient: it is frozen, or it is a run-time scalar."""
    if accepts.scalar and not getattr(value, "shape", ()):
        return True
    return accepts.tensor is not None and accepts.tensor.frozen


def _kind(container: Any) -> type:
    """Containers of one kind match: a list and a tuple do, and so do a dict and an OrderedDict."""
    if containers.field_names(type(container)) is not None:
        return type(container)
    return dict if isinstance(container, dict) else list


def _a(value: Any) -> str:
    return "None" if value is None else "an array" if adapter_of(value) else f"a {type(value).__name__}"


class Layout:
    """A tree without its trainables' data. Make one with `take_apart`."""

    def __init__(self, name: str, root: _Branch | _Place, trainables: list[Trainable]) -> None:
        self.name, self._root, self.trainables = name, root, trainables

    def build(self, arrays: Sequence[Any]) -> Any:
        """The tree, with these arrays as its trainables."""
        return self._root.build(arrays)

    def match(self, tree: Any, name: str, *, same_home: bool = False) -> list[list[tuple[str, Any]]]:
        """For each trainable, the path and the array at each of its places in `tree`, but for those that hold None.

        Each is a float array of its trainable's shape, and with `same_home` of its library and on its device. None may
        stand for a whole container.
        """
        matcher = _Matcher(self, name, same_home)
        matcher.visit(self._root, tree, "", ())
        return matcher.found


def same_library(a: Adapter, b: Adapter) -> bool:
    """HIPS autograd traces only some of a tree's arrays, and leaves the others as they are."""
    return a is b or {a.name, b.name} in ({"traced autograd", "NumPy"}, {"traced autograd", "CuPy"})


def _is_container(cls: type) -> bool:
    return issubclass(cls, list | tuple | dict) or containers.field_names(cls) is not None or cls.__name__ in _BOXES


_may_open: Callable[[type], bool] = functools.cache(_is_container)


def _unboxed(value: Any) -> Any:
    """A container that HIPS autograd traces, as a plain one of traced items. Anything else is returned as it is."""
    if type(value).__name__ not in _BOXES:
        return value
    from opgen.interop.autograd_boxes import opened

    return opened(value, "")


def _refuse_closed(value: Any, path: str) -> None:
    """A collection that the walk does not open would pass for a leaf, and its arrays for none."""
    if not _hides_arrays(value):
        return
    way_out = f"{'dict' if isinstance(value, Mapping) else 'list'}(...) of it"
    raise ArgumentError(
        f"{path} is a {type(value).__name__}. Only dicts, lists, tuples, dataclasses and NamedTuples are searched for "
        f"arrays: pass {'dict(module.named_parameters())' if _is_module(value) else way_out}."
    )


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "named_parameters")


def _hides_arrays(value: Any) -> bool:
    """Whether a float array lies anywhere in it. An iterator cannot be looked into without using it up."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, np.generic | io.IOBase):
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
    return False


# The walks are classes: a nested function that calls itself is a cycle, and would keep arrays until a collection.


class _Matcher:
    def __init__(self, layout: Layout, name: str, same_home: bool) -> None:
        self.layout, self.name, self.same_home = layout, name, same_home
        self.found: list[list[tuple[str, Any]]] = [[] for _ in layout.trainables]

    def refuse(self, path: str, has: str, wanted: str) -> ArgumentError:
        return ArgumentError(f"{self.name}{path} {has}, but {self.layout.name}{path} {wanted}. The trees must match.")

    def visit(self, node: _Branch | _Place, value: Any, path: str, parents: tuple[Any, ...]) -> None:
        if value is None:
            return
        opened = containers.children(value := _unboxed(value)) if _may_open(type(value)) else None
        if opened is not None:
            containers.check_depth(value, self.name + path, parents)
        if isinstance(node, _Place):
            if node.fixed:
                return
            if opened is not None:
                raise self.refuse(
                    path, f"is {_a(value)}", f"is {_a(node.value) if node.number is None else 'an array'}"
                )
            self.visit_leaf(node, value, path)
            return
        if opened is None or _kind(value) != _kind(node.shell):
            raise self.refuse(path, f"is {_a(value)}", f"is {_a(node.shell)}")
        keys, values = opened
        if keys != node.keys:
            known, present = set(node.keys), set(keys)
            odd = next(key for key in (*node.keys, *keys) if (key in known) != (key in present))
            states = ("is missing", "exists") if odd in known else ("exists", "does not")
            raise self.refuse(containers.extend(path, value, odd), *states)
        inner = (*parents, value)
        for key, item, other in zip(keys, node.items, values):
            self.visit(item, other, containers.extend(path, value, key), inner)

    def visit_leaf(self, place: _Place, value: Any, path: str) -> None:
        adapter = adapter_of(value)
        dtype, shape, device = adapter.describe(value) if adapter else ("", (), None)
        if place.number is None:
            if place.value is None and dtypes.is_float(dtype):
                raise self.refuse(path, "is an array", "is None")
            return
        if adapter is None or not dtypes.is_float(dtype):
            raise self.refuse(path, f"has dtype {dtype}" if adapter else f"is {_a(value)}", "is a float array")
        wanted = self.layout.trainables[place.number]
        if shape != wanted.shape:
            raise self.refuse(path, f"has shape {shape}", f"has shape {wanted.shape}")
        if self.same_home and not (device == wanted.device and same_library(adapter, wanted.adapter)):
            raise self.refuse(path, f"is {home(adapter, device)}", f"is {wanted.home}")
        self.found[place.number].append((path, value))


class _Reader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.trainables: list[Trainable] = []
        self.arrays: list[Any] = []
        self.numbers: dict[int, int] = {}  # by the array's id
        self.fixed: list[_Place] = []

    def visit(self, value: Any, accepts: Accepts | None, path: str, parents: tuple[Any, ...]) -> _Branch | _Place:
        opened = containers.children(value := _unboxed(value)) if _may_open(type(value)) else None
        if opened is not None:
            containers.check_depth(value, self.name + path, parents)
            (keys, items), inner = opened, (*parents, value)
            nodes = [
                self.visit(item, declared, containers.extend(path, value, key), inner)
                for key, item, declared in zip(keys, items, _declared(value, keys, accepts))
            ]
            return _Branch(value, keys, nodes)
        if accepts and _is_fixed(accepts, value):
            self.fixed.append(_Place(value, None, True))
            return self.fixed[-1]
        if id(value) not in self.numbers:
            adapter = adapter_of(value)
            if adapter is None and not isinstance(value, int | float | str | None):
                _refuse_closed(value, self.name + path)
            if adapter is None or not dtypes.is_float((described := adapter.describe(value))[0]):
                return _Place(value, None, False)
            self.numbers[id(value)] = len(self.arrays)
            self.arrays.append(value)
            self.trainables.append(Trainable(path, adapter, *described))
        return _Place(None, self.numbers[id(value)], False)


def take_apart(tree: Any, name: str) -> tuple[Layout, list[Any]]:
    """A tree's layout and its trainables. Messages call the tree `name`."""
    reader = _Reader(name)
    root = reader.visit(tree, None, "", ())
    for place in reader.fixed:
        if id(place.value) in reader.numbers:  # frozen here and trained elsewhere: it stays tied
            place.number, place.value = reader.numbers[id(place.value)], None
    return Layout(name, root, reader.trainables), reader.arrays
