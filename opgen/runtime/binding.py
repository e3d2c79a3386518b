"""Takes a call's arguments apart into arrays, scalars and a key for all the rest, and checks them against the spec."""

import numbers
import reprlib
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

from opgen.errors import ArgumentError, suggest
from opgen.ir import dtypes
from opgen.language import annotations
from opgen.language.annotations import MAX_AXIS, Accepts, TensorType
from opgen.language.reads import ATOMS
from opgen.language.spec import ScalarLeaf, Spec, TensorLeaf
from opgen.language.survey import Held
from opgen.runtime.arrays import SYMBOLIC, Adapter, Device, Shape, adapter_module, adapter_of
from opgen.support import containers

MAX_TENSORS = 256

_ANYTHING = annotations.parse(Any, field=True)


class Given(NamedTuple):
    """An array among the arguments."""

    path: str
    type: TensorType
    scope: str
    adapter: Adapter
    dtype: str
    device: Device


class _Boxed(Exception):
    """An argument is a container that HIPS autograd traces."""


class Arguments:
    """One call's arguments. Calls with equal `key` differ only in shapes, data, scalars and the state of `held`."""

    def __init__(self, spec: Spec, values: dict[str, Any]) -> None:
        self.spec, self.values = spec, values
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self.shapes: list[Shape] = []
        self.given: list[Given] = []
        self.scalars: dict[str, Any] = {}  # a number; a 0-d array that only a kernel can read; or whatever is a key
        self.flags: dict[str, Any] = {}
        self.held: list[Held] = []  # the objects, which may hold more than the key says
        self._kinds: dict[str, str] = {}
        try:
            for name, accepts in spec.parameters.items():
                self._visit(accepts, values[name], name, "", ())
        except _Boxed:
            opened = adapter_module("autograd").opened
            Arguments.__init__(self, spec, {name: opened(value, name) for name, value in values.items()})

    def holding(self, values: dict[str, Any]) -> "Arguments":
        """The arguments of another call with the same key and shapes. Its arrays and scalars are in no container."""
        twin = object.__new__(Arguments)  # `copy.copy` takes as long as a launch
        twin.__dict__ = self.__dict__.copy()
        twin.values, twin.arrays = values, [values[given.path] for given in self.given]
        twin.scalars = {name: values[name] for name in self.scalars}
        return twin

    def _refuse(self, path: str, accepts: Accepts, value: Any) -> ArgumentError:
        text = reprlib.repr(value) if isinstance(value, list | tuple | dict) else repr(value)  # of any depth
        shown = f"a {type(value).__name__}" if adapter_of(value) or len(text) > 40 else text
        literals = [str(item) for option in accepts.flag if get_origin(option) is Literal for item in get_args(option)]
        hint = f" {suggest(value, literals, 'values')}" if isinstance(value, str) and literals else ""
        if accepts.structures and containers.field_names(type(value)) is None and hasattr(value, "__dict__"):
            hint += " A structure must be a dataclass or a NamedTuple."
        return ArgumentError(f"{self.spec.name}: {path} must be {accepts}, not {shown}.{hint}")

    def _visit(self, accepts: Accepts, value: Any, path: str, scope: str, parents: tuple[Any, ...]) -> None:
        if accepts.scalar == "key":
            self._scalar(path, "key", value)
        elif value is None:
            if not (accepts.optional or any(annotations.fits_flag(None, option) for option in accepts.flag)):
                raise self._refuse(path, accepts, value)
            self.key.append(None)
        elif containers.field_names(type(value)) is not None and accepts.structures:
            self._structure(accepts, value, path, parents)
        elif accepts.tensor and (adapter := adapter_of(value)) and not (accepts.scalar and not value.shape):
            dtype, shape, device = adapter.describe(value)
            self.key.append((adapter, dtype, len(shape), device, adapter.default_int))
            self.arrays.append(value)
            self.shapes.append(shape)
            self.given.append(Given(path, accepts.tensor_for(len(shape), self.values), scope, adapter, dtype, device))
        elif isinstance(value, list | tuple | dict) and (accepts.item or object in accepts.structures):
            containers.check_depth(value, path, parents)
            keys, items = containers.children(value) or ((), ())
            self.key.append((type(value), *map(_exact, value if isinstance(value, dict) else keys)))  # in its own order
            if type(value) not in (list, tuple):
                self.held.append(Held(value, taken_apart=True))
            if isinstance(value, dict):
                self.held += [Held(key, taken_apart=False) for key in keys if not is_literal(key)]
            for key, item in zip(keys, items):
                inner = containers.extend(path, value, key)
                self._visit(accepts.item or _ANYTHING, item, inner, inner, (*parents, value))
        elif accepts.scalar and (number := self._number(accepts.scalar, value, path)) is not None:
            self._scalar(path, accepts.scalar, number)
        else:
            self._flag(accepts, value, path)

    def _structure(self, accepts: Accepts, value: Any, path: str, parents: tuple[Any, ...]) -> None:
        if not any(_is_instance(value, cls) for cls in accepts.structures):
            raise self._refuse(path, accepts, value)
        containers.check_depth(value, path, parents)
        self.key.append(type(value))
        self.held.append(Held(value, taken_apart=True))
        for name, field in annotations.fields(type(value)).items():  # type: ignore[arg-type]
            item = getattr(value, name)
            if item is None and not field.scalar:
                self.key.append(None)
            else:
                self._visit(field, item, f"{path}.{name}", path, (*parents, value))

    def _scalar(self, path: str, kind: str, value: Any) -> None:
        self.key.append(kind)
        self.scalars[path], self._kinds[path] = value, kind

    def _number(self, kind: str, value: Any, path: str) -> Any:
        """A run-time scalar's value, or None if this is not one."""
        if type(value) is float:
            return value if kind == "float" else None
        if type(value) in SYMBOLIC:
            return value if SYMBOLIC[type(value)] in (int, float if kind == "float" else int) else None
        if adapter := adapter_of(value):
            dtype, shape, _ = adapter.describe(value)
            if shape or not (dtype in dtypes.INTS or (kind == "float" and dtype in dtypes.FLOATS)):
                return None
            if adapter.differentiates(value) or (number := adapter.number(value)) is None:
                return value
            value = number
        if isinstance(value, bool) or not isinstance(value, numbers.Real if kind == "float" else numbers.Integral):
            return None
        low, high = dtypes.INT64 if kind == "int" else (-sys.float_info.max, sys.float_info.max)
        if isinstance(value, numbers.Integral) and not low <= int(value) <= high:
            raise ArgumentError(f"{self.spec.name}: {path} is an integer that does not fit 64 bits.")
        return float(value) if kind == "float" else int(value)  # type: ignore[call-overload]

    def _flag(self, accepts: Accepts, value: Any, path: str) -> None:
        if type(value).__module__ == "autograd.builtins" and hasattr(value, "_trace"):
            raise _Boxed
        flag = _plain(value, path)
        if not any(annotations.fits_flag(flag, option) for option in accepts.flag):
            raise self._refuse(path, accepts, value)
        if adapter_of(flag) or type(flag).__hash__ is None:
            raise ArgumentError(
                f"{self.spec.name}: {path} is a {type(value).__name__} that has no tensor annotation and cannot be a "
                'comptime value. If it is an array, annotate it, as in Annotated[og.Float, "fan_out fan_in"].'
            )
        self.flags[path] = flag
        self.key.append((_exact(flag),))
        if not is_literal(flag):
            self.held.append(Held(flag, taken_apart=False))

    def check(self) -> None:
        """Checks what the key and the shapes decide, so that it is needed once for each."""
        name = self.spec.name
        if len(self.given) > MAX_TENSORS:
            raise ArgumentError(
                f"{name} is given {len(self.given)} tensors, over the limit of {MAX_TENSORS}. Split the op."
            )
        sizes: dict[tuple[str, str], tuple[Any, str]] = {}
        for given, shape in zip(self.given, self.shapes):
            path, declared, first = given.path, given.type, self.given[0]
            if given.dtype not in declared.kind.dtypes:
                raise ArgumentError(
                    f"{name}: {path} has dtype {given.dtype}, and must be {_either(declared.kind.dtypes)}."
                )
            if given.device != first.device:
                raise ArgumentError(
                    f"{name}: {path} is on {_place(given.device)}, but {first.path} is on {_place(first.device)}. "
                    "Move one of them: opgen never does."
                )
            axes = declared.names_for(len(shape))
            if axes is None:
                others = self.spec.parameters[path].tensors if path in self.spec.parameters else ()
                options = annotations.applying(others, self.values) or [declared]
                written = " or ".join(f'"{" ".join(option.axes)}"' for option in options)
                raise ArgumentError(f"{name}: {path} has shape {shape}, which does not fit its axes {written}.")
            found: dict[tuple[str, str], Any] = {(given.scope, a): n for a, n in zip(axes, shape) if a[0] != "."}
            if "..." in declared.axes:
                found["", "..."] = tuple(n for a, n in zip(axes, shape) if a[0] == ".")
            for (scope, axis), size in found.items():
                if isinstance(size, int) and size > MAX_AXIS:
                    raise ArgumentError(
                        f"{name}: axis {axis!r} of {path} has size {size}; a named axis must be under 2^31."
                    )
                other, owner = sizes.setdefault((scope, axis), (size, path))
                if other != size:
                    raise ArgumentError(
                        f"{name}: axis {axis!r} has size {size} in {path}, but {other} in {owner}. They must agree: "
                        "a size of 1 does not broadcast."
                    )

    def adapter(self) -> Adapter:
        """The adapter that runs the call, and whose kind of array it returns."""
        adapters = [given.adapter for given in self.given]
        adapters += [
            found for path, x in self.scalars.items() if self._kinds[path] != "key" and (found := adapter_of(x))
        ]
        default = adapter_of(np.empty(0))
        assert default
        return max(adapters, key=lambda adapter: adapter.priority, default=default)

    def leaves(self) -> tuple[dict[str, Any], list[TensorLeaf | ScalarLeaf]]:
        """The arguments with a description in place of each run-time value, and a list of those."""
        found: dict[str, Any] = {
            given.path: TensorLeaf(given.path, given.type, given.dtype, shape, given.scope)
            for given, shape in zip(self.given, self.shapes)
        }
        found |= {path: ScalarLeaf(path, kind) for path, kind in self._kinds.items()}
        described = {name: _substituted(x, name, found | self.flags) for name, x in self.values.items()}
        return described, list(found.values())


def _substituted(value: Any, path: str, known: dict[str, Any]) -> Any:
    opened = None if path in known else containers.children(value)
    if opened is None:
        return known.get(path, value)
    items = [_substituted(item, containers.extend(path, value, key), known) for key, item in zip(*opened)]
    return containers.rebuild(value, opened[0], items)


def _is_instance(value: Any, cls: type) -> bool:
    if getattr(cls, "_is_protocol", False):
        return all(hasattr(value, name) for name in vars(cls) if not name.startswith("_"))
    return isinstance(value, cls)


def _plain(value: Any, path: str, parents: tuple[Any, ...] = ()) -> Any:
    """A flag as the Python value that it stands for."""
    if type(value) in (list, tuple):
        containers.check_depth(value, path, parents)
        return tuple(_plain(item, path, (*parents, value)) for item in value)
    if type(value) in SYMBOLIC:
        return SYMBOLIC[type(value)](value)
    return value.item() if isinstance(value, np.generic) else value


def is_literal(value: Any) -> bool:
    """Whether its repr says all there is to it."""
    return all(map(is_literal, value)) if type(value) is tuple else type(value) in ATOMS


def _exact(value: Any) -> Any:
    """A key for a flag or a dict's key, by which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if is_literal(value):
        return repr(value)
    if isinstance(value, tuple):
        return type(value), *map(_exact, value)
    return type(value), value if isinstance(value, Hashable) else None  # the rest of a list is in `held`


def _either(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"


def _place(device: Device) -> str:
    return "the host" if device is None else f"device {device}"
