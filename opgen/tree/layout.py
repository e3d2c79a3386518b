"""Takes a tree apart into its trainables and all the rest, puts it together again, and matches other trees to it."""

import functools
import importlib
import itertools
import re
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opgen import containers
from opgen.errors import ArgumentError, SpecError
from opgen.ir import dtypes
from opgen.language import annotations
from opgen.language.annotations import Accepts, TensorType
from opgen.runtime.arrays import Adapter, Device, Shape, adapter_of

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


def _is_fixed(accepts: Accepts | None, value: Any) -> bool:
    """Whether an op gives this leaf no gradient: it is frozen, or it is a run-time scalar."""
    if accepts is None:
        return False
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

    def __init__(self, name: str, template: Any, trainables: list[Trainable]) -> None:
        self.name, self.trainables = name, trainables
        self._template = template  # a copy of the containers, with a _Place for each leaf

    def build(self, arrays: Sequence[Any]) -> Any:
        """The tree, with these arrays as its trainables."""

        def fill(node: Any) -> Any:
            if type(node) is _Place:
                return node.value if node.number is None else arrays[node.number]
            keys, items = containers.children(node) or ((), ())
            return containers.rebuild(node, keys, [fill(item) for item in items])

        return fill(self._template)

    def match(self, tree: Any, name: str) -> list[list[tuple[str, Any]]]:
        """For each trainable, the path and the array at each of its places in `tree`, but for those that hold None.

        Each array is a float array of its trainable's shape. None may stand for a whole container.
        """
        found: list[list[tuple[str, Any]]] = [[] for _ in self.trainables]

        def refuse(path: str, has: str, wanted: str) -> ArgumentError:
            return ArgumentError(f"{name}{path} {has}, but {self.name}{path} {wanted}. The two trees must match.")

        def visit_leaf(place: _Place, value: Any, path: str) -> None:
            adapter = adapter_of(value) if containers.field_names(type(value)) is None else None
            dtype, shape, _ = adapter.describe(value) if adapter else ("", (), None)
            if place.number is None:
                if dtypes.is_float(dtype) if place.value is None else containers.children(value) is not None:
                    raise refuse(path, f"is {_a(value)}", f"is {_a(place.value)}")
                return
            wanted = self.trainables[place.number]
            if not dtypes.is_float(dtype):
                raise refuse(path, f"has dtype {dtype}" if adapter else f"is {_a(value)}", "is a float array")
            if shape != wanted.shape:
                raise refuse(path, f"has shape {shape}", f"has shape {wanted.shape}")
            found[place.number].append((path, value))

        def visit(node: Any, value: Any, path: str, parents: tuple[Any, ...]) -> None:
            if value is None:
                return
            opened = containers.children(value := _unboxed(value))
            if opened is not None:
                containers.check_depth(value, name + path, parents)
            if type(node) is _Place:
                if node.value is None and node.number is None and not node.fixed and opened is not None:
                    raise refuse(path, f"is {_a(value)}", "is None")
                if not node.fixed:
                    visit_leaf(node, value, path)
                return
            if opened is None or _kind(value) != _kind(node):
                raise refuse(path, f"is {_a(value)}", f"is {_a(node)}")
            (keys, items), (given, values) = containers.children(node) or ((), ()), opened
            if keys != given:
                known, present = set(keys), set(given)
                odd = next(key for key in (*keys, *given) if (key in known) != (key in present))
                states = ("is missing", "exists") if odd in known else ("exists", "does not")
                raise refuse(containers.extend(path, node, odd), *states)
            inner = (*parents, value)
            for key, item, other in zip(keys, items, values):
                visit(item, other, containers.extend(path, node, key), inner)

        visit(self._template, tree, "", ())
        return found

    def match_here(self, tree: Any, name: str) -> list[list[tuple[str, Any]]]:
        """`match`, where each array must also be of its trainable's library, and on its device."""
        found = self.match(tree, name)
        for wanted, places in zip(self.trainables, found):
            for path, array in places:
                adapter = adapter_of(array)
                assert adapter
                if (device := adapter.describe(array)[2]) != wanted.device or not same_library(adapter, wanted.adapter):
                    raise ArgumentError(
                        f"{name}{path} is {home(adapter, device)}, but {self.name}{path} is {wanted.home}. "
                        "Move one of them: opgen never does."
                    )
        return found


def same_library(a: Adapter, b: Adapter) -> bool:
    """HIPS autograd traces only some of a tree's arrays, and leaves the others as they are."""
    return a is b or {a.name, b.name} in ({"traced autograd", "NumPy"}, {"traced autograd", "CuPy"})


def _unboxed(value: Any) -> Any:
    """A container that HIPS autograd traces, as a plain one of traced items. Anything else is returned as it is."""
    if type(value).__name__ not in ("DictBox", "SequenceBox"):
        return value
    from opgen.interop.autograd_boxes import opened

    return opened(value, "")


def take_apart(tree: Any, name: str) -> tuple[Layout, list[Any]]:
    """A tree's layout and its trainables. Messages call the tree `name`."""
    trainables: list[Trainable] = []
    arrays: list[Any] = []
    numbers: dict[int, int] = {}  # by the array's id
    fixed: list[_Place] = []

    def visit(value: Any, accepts: Accepts | None, path: str, parents: tuple[Any, ...]) -> Any:
        opened = containers.children(value := _unboxed(value))
        if opened is not None:
            containers.check_depth(value, name + path, parents)
            (keys, items), inner = opened, (*parents, value)
            places = [
                visit(item, declared, containers.extend(path, value, key), inner)
                for key, item, declared in zip(keys, items, _declared(value, keys, accepts))
            ]
            return containers.rebuild(value, keys, places)
        if _is_fixed(accepts, value):
            fixed.append(_Place(value, None, True))
            return fixed[-1]
        if id(value) not in numbers:
            adapter = adapter_of(value)
            if adapter is None or not dtypes.is_float((described := adapter.describe(value))[0]):
                return _Place(value, None, False)
            numbers[id(value)] = len(arrays)
            arrays.append(value)
            trainables.append(Trainable(path, adapter, *described))
        return _Place(None, numbers[id(value)], False)

    template = visit(tree, None, "", ())
    for place in fixed:
        if id(place.value) in numbers:  # frozen here and trained elsewhere: it stays tied
            place.number, place.value = numbers[id(place.value)], None
    return Layout(name, template, trainables), arrays
