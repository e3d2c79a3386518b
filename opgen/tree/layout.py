"""Takes a tree apart into its trainables and all the rest, puts it together again, and matches other trees to it."""

import functools
import importlib
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from opgen.errors import ArgumentError, SpecError
from opgen.ir import dtypes
from opgen.language import annotations
from opgen.language.annotations import Accepts, TensorType
from opgen.runtime.arrays import Adapter, Device, Shape, adapter_of
from opgen.support import containers
from opgen.tree import leaves

_BOXES = ("DictBox", "SequenceBox")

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
    """A leaf's position. It holds the trainable `number`, or else `value`. A `fixed` one is frozen or a `scalar`."""

    __slots__ = ("fixed", "number", "scalar", "value")

    def __init__(self, value: Any, number: int | None, fixed: bool, *, scalar: bool = False) -> None:
        self.value, self.number, self.fixed, self.scalar = value, number, fixed, scalar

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


def declared_items(container: Any, keys: Sequence[Any], accepts: Accepts | None) -> Iterable[Accepts | None]:
    """What each item of a container accepts, given what the container itself does."""
    cls: type = type(container)
    if accepts is _ALL_FROZEN:
        return itertools.repeat(accepts)
    if containers.field_names(cls) is not None:
        return map(_fields(cls).get, keys)
    return itertools.repeat(accepts and accepts.item)


def is_fixed(accepts: Accepts, value: Any) -> bool:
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


class Number(NamedTuple):
    """A Python float that has a gradient. To build the tree with another value, set `place.value`."""

    path: str
    place: _Place
    gradient: Any


class Layout:
    """A tree without its trainables' data. Make one with `take_apart`."""

    def __init__(self, name: str, root: _Branch | _Place, trainables: list[Trainable], others: dict[str, str]) -> None:
        self.name, self._root, self.trainables = name, root, trainables
        self.others = others  # by path, the dtype of each array that is complex or of another float, and not frozen

    def build(self, arrays: Sequence[Any]) -> Any:
        """The tree, with these arrays as its trainables."""
        return self._root.build(arrays)

    def match(self, tree: Any, name: str, *, same_home: bool = False) -> list[list[tuple[str, Any]]]:
        """For each trainable, the path and the array at each of its places in `tree`, but for those that hold None.

        Each is a float array of its trainable's shape, and with `same_home` of its library and on its device. None may
        stand for a whole container. A gradient for any other leaf is refused, unless it is zero or the leaf is fixed.
        """
        matcher = _Matcher(self, name, same_home, None)
        matcher.visit(self._root, tree, "", ())
        return matcher.found

    def gradients(self, tree: Any, name: str) -> tuple[list[list[tuple[str, Any]]], list[Number]]:
        """For an optimizer: `match` in the same home, and the Python floats that have a gradient."""
        numbers: list[Number] = []
        matcher = _Matcher(self, name, True, numbers)
        matcher.visit(self._root, tree, "", ())
        return matcher.found, numbers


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


# The walks are classes: a nested function that calls itself is a cycle, and would keep arrays until a collection.


class _Matcher:
    def __init__(self, layout: Layout, name: str, same_home: bool, numbers: list[Number] | None) -> None:
        self.layout, self.name, self.same_home, self.numbers = layout, name, same_home, numbers
        self.found: list[list[tuple[str, Any]]] = [[] for _ in layout.trainables]

    def refuse(self, path: str, has: str, wanted: str) -> ArgumentError:
        return ArgumentError(f"{self.name}{path} {has}, but {self.layout.name}{path} {wanted}. The trees must match.")

    def lost(self, path: str, leaf: str, way_out: str) -> ArgumentError:
        return ArgumentError(
            f"{self.name}{path} would be ignored, because {self.layout.name}{path} is {leaf}. To train it, {way_out}. "
            f"To leave it alone, put None at {self.name}{path}."
        )

    def visit(self, node: _Branch | _Place, value: Any, path: str, parents: tuple[Any, ...]) -> None:
        if value is None:
            return
        opened = containers.children(value := _unboxed(value)) if _may_open(type(value)) else None
        if opened is not None:
            containers.check_depth(value, self.name + path, parents)
        if isinstance(node, _Place):
            if node.fixed:
                if node.scalar and value is not node.value:
                    self.visit_scalar(node.value, value, path)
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

    def visit_scalar(self, scalar: Any, value: Any, path: str) -> None:
        """JAX differentiates by every float, so a gradient does not tell a setting from what is to be learned."""
        if self.numbers is None and not getattr(scalar, "requires_grad", False):
            return
        adapter = adapter_of(value)
        inexact = leaves.is_inexact(adapter.describe(value)[0]) if adapter else isinstance(value, float)
        if inexact and not leaves.is_zero(value) and (adapter or repr(value) != repr(scalar)):  # or else it is a copy
            raise ArgumentError(
                f"{self.name}{path} would be ignored, because {self.layout.name}{path} is a run-time scalar. To train "
                'it, make it a 0-d array in a field annotated Annotated[og.Float, ""]. To keep it fixed, annotate the '
                "field as Annotated[float, og.Frozen]."
            )

    def visit_leaf(self, place: _Place, value: Any, path: str) -> None:
        adapter = adapter_of(value)
        dtype, shape, device = adapter.describe(value) if adapter else ("", (), None)
        if place.number is None:
            if place.value is None and dtypes.is_float(dtype):
                raise self.refuse(path, "is an array", "is None")
            if value is not place.value:  # og.tree's results hold the very leaves that they have passed through
                self.visit_other(place, value, path, dtype)
            return
        if adapter is None or not dtypes.is_float(dtype):
            raise self.refuse(path, f"has dtype {dtype}" if adapter else f"is {_a(value)}", "is a float array")
        wanted = self.layout.trainables[place.number]
        if shape != wanted.shape:
            raise self.refuse(path, f"has shape {shape}", f"has shape {wanted.shape}")
        if self.same_home and not (device == wanted.device and same_library(adapter, wanted.adapter)):
            raise self.refuse(path, f"is {home(adapter, device)}", f"is {wanted.home}")
        self.found[place.number].append((path, value))

    def visit_other(self, place: _Place, value: Any, path: str, dtype: str) -> None:
        """What stands against a leaf that is no trainable. `dtype` is empty if it is no array."""
        leaf, owner = place.value, adapter_of(place.value)
        if self.numbers is not None and isinstance(leaf, float) and dtypes.is_float(dtype):
            if value.shape:
                raise self.refuse(path, f"has shape {tuple(value.shape)}", "is a float")
            self.numbers.append(Number(path, place, value))
        elif leaves.is_inexact(dtype):
            if not leaves.is_zero(value):
                kind = f"of dtype {owner.describe(leaf)[0]}" if owner else _a(leaf)
                raise self.lost(path, kind, "make it an array of float16, bfloat16, float32 or float64")
        elif isinstance(value, float | complex):
            # It may be a copy of an earlier value of the leaf, so it cannot be taken for a gradient.
            if self.numbers is not None and value != 0 and repr(value) != repr(leaf):
                raise self.lost(path, _a(leaf), "make it and its gradient float arrays")
        else:
            leaves.refuse_closed(value, self.name + path, objects=True)


class _Reader:
    def __init__(self, name: str, objects: bool) -> None:
        self.name, self.objects = name, objects
        self.others: dict[str, str] = {}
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
                for key, item, declared in zip(keys, items, declared_items(value, keys, accepts))
            ]
            return _Branch(value, keys, nodes)
        if accepts and is_fixed(accepts, value):
            self.fixed.append(_Place(value, None, True, scalar=bool(accepts.scalar)))
            return self.fixed[-1]
        if id(value) not in self.numbers:
            adapter = adapter_of(value)
            described = adapter.describe(value) if adapter else ("", (), None)
            if adapter is None or not dtypes.is_float(described[0]):
                leaves.refuse_closed(value, self.name + path, objects=self.objects)
                if leaves.is_inexact(described[0]):
                    self.others[path] = described[0]
                return _Place(value, None, False)
            self.numbers[id(value)] = len(self.arrays)
            self.arrays.append(value)
            self.trainables.append(Trainable(path, adapter, *described))
        return _Place(None, self.numbers[id(value)], False)


def take_apart(tree: Any, name: str, *, has_gradients: bool = False) -> tuple[Layout, list[Any]]:
    """A tree's layout and its trainables. Messages call the tree `name`.

    An object that hides arrays is refused. If the tree `has_gradients` to match, only a gradient for it is.
    """
    reader = _Reader(name, objects=not has_gradients)
    root = reader.visit(tree, None, "", ())
    for place in reader.fixed:
        if id(place.value) in reader.numbers:  # frozen here and trained elsewhere: it stays tied
            place.number, place.value = reader.numbers[id(place.value)], None
    return Layout(name, root, reader.trainables, reader.others), reader.arrays
