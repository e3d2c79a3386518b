"""Turns a signature, written as keywords, into a call on arrays with no data, and binds it as any call is bound."""

import ast
import contextlib
import dataclasses
import enum
import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgen.errors import ArgumentError, OpgenError, suggest
from opgen.ir import dtypes
from opgen.language import annotations
from opgen.language.annotations import Accepts, TensorType
from opgen.ops import Op
from opgen.runtime.arrays import Shape, adapter_of
from opgen.runtime.binding import Arguments
from opgen.runtime.calls import Match
from opgen.runtime.describe import describe
from opgen.support import containers

GUESS = 8  # the size of an axis that nothing gives
_MOST_DOTS = 6  # axes of `...` to try for a spec that picks axes by position
_SHAPED = re.compile(r"\s*(\w*)\s*\[([\d\s,]*)\]\s*")
_WORDS = {"true": True, "false": False, "none": None}
_ANYTHING = annotations.parse(Any, field=True)
_ABSENT: Any = dataclasses.MISSING


class Text(str):
    """A value as typed on a command line. What its name accepts decides how it is read."""


class MissingError(ArgumentError):
    """A signature leaves out something that has no default."""


@dataclass(frozen=True)
class Bound:
    """An op at one signature."""

    arguments: Arguments
    match: Match
    sizes: Mapping[str, int]  # those run-time sizes that were asked for, by their names in the ports

    def __str__(self) -> str:
        return describe(self.arguments, self.match.function, None).rpartition(" ->")[0]

    def summary(self) -> str:
        """`brief`, for a table."""
        return " ".join(name if value is ... else f"{name}={value}" for name, value in self.brief())

    def brief(self) -> list[tuple[str, Any]]:
        """What tells this signature from its op's others, mostly: dtypes, sizes, flags, structures and optionals.

        An item has either a name and a value, or a word and `...`.
        """
        arguments, parameters = self.arguments, self.arguments.spec.parameters
        items: list[tuple[str, Any]] = [(dtype, ...) for dtype in dict.fromkeys(g.dtype for g in arguments.given)]
        sizes = ((label.rpartition(".")[2], size) for label, size in self.match.trace.sizes.items())
        items += dict.fromkeys((axis if axis.isidentifier() else "size", size) for axis, size in sizes)
        for name, accepts in parameters.items():
            value = arguments.flags.get(name, arguments.values[name])
            if name in arguments.flags:
                items.append((name, value.name if isinstance(value, enum.Enum) else value))
            elif accepts.optional and value is not None:
                items.append((name, ...))
            elif containers.field_names(type(value)) is not None:
                items.append((type(value).__name__, ...))
        return items


@dataclass(eq=False)
class _Tensor:
    path: str
    scope: str
    type: TensorType
    dtype: str
    shape: Shape | None
    from_example: bool
    accepts: Accepts

    def known(self) -> dict[str, Any]:
        """The size of each named axis, and the shape of `...`."""
        names = self.type.names_for(len(self.shape)) if self.shape is not None else None
        if self.shape is None or names is None:
            return {}
        dots = tuple(size for name, size in zip(names, self.shape) if name.startswith("."))
        return {axis: dots if axis == "..." else self.shape[names.index(axis)] for axis in self.type.axes}


def bind(op: Op[Any], signature: Mapping[str, Any], *, guess: bool = False) -> Bound:
    """What `signature` leaves out comes from the first example. With `guess`, a comptime size may be missing too."""
    reader = _Reader(op, signature)
    reader.check_names()
    open_rank = any("..." in t.type.axes and not reader.size(t, "...")[1] for t in reader.tensors.values())
    errors = []
    for rank in range(1, _MOST_DOTS + 1 if open_rank else 2):
        try:
            return reader.bind(rank, guess)
        except MissingError:
            raise
        except OpgenError as error:
            errors.append(error)
    raise reader.explained(errors[0])


def names(op: Op[Any], signature: Mapping[str, Any]) -> list[str]:
    """The keywords that a signature of `op` may have, beside these."""
    return _Reader(op, signature, complete=False).names()


class _Reader:
    def __init__(self, op: Op[Any], given: Mapping[str, Any], complete: bool = True) -> None:
        self.op, self.spec, self.given, self.complete = op, op._spec, given, complete
        example = op.examples[0] if op.examples else {}
        self.example = {key: value for key, value in example.items() if re.split(r"[.\[]", key)[0] not in given}
        self.tensors: dict[str, _Tensor] = {}
        self.paths: list[str] = []
        self.axes: list[str] = []
        self.values = {}
        for name, accepts in self.spec.parameters.items():
            parameter = self.spec.signature.parameters[name]
            default = _ABSENT if parameter.default is parameter.empty else parameter.default
            self.values[name] = self._read(accepts, name, "", _ABSENT, default, True, ())
        for tensor in self.tensors.values():  # once the flags are known
            tensor.type = tensor.accepts.tensor_for(None if tensor.shape is None else len(tensor.shape), self.values)

    def _error(self, message: str, kind: type[ArgumentError] = ArgumentError) -> ArgumentError:
        return kind(f"{self.spec.name}: {message}")

    def names(self) -> list[str]:
        return list(dict.fromkeys(self.paths + self.axes))

    def check_names(self) -> None:
        known = self.names()
        # The example's sizes may be those of a structure that the signature replaces.
        replaced = any(name in self.given and (a.structures or a.item) for name, a in self.spec.parameters.items())
        for name in (*self.given, *(() if replaced else self.example)):
            if name not in known:
                who = "" if name in self.given else ", which its first example names"
                short = [key for key in known if "." not in key or "." in name]
                raise ArgumentError(
                    f"{self.spec.name} has no parameter or axis {name!r}{who}. {suggest(name, short, 'names')}"
                )

    def _read(
        self, accepts: Accepts, path: str, scope: str, value: Any, default: Any, weak: bool, parents: tuple[Any, ...]
    ) -> Any:
        """The argument at `path`, with a `_Tensor` for each array. A `weak` value is not the caller's own."""
        self.paths.append(path)
        if path in self.given:
            value, weak = self.given[path], False
        elif weak and path in self.example:
            value = self.example[path]
        elif value is _ABSENT:
            value, weak = default, True
        if accepts.tensor:
            axes = [axis for tensor in accepts.tensors for axis in tensor.axes if axis != "..."]
            self.axes += axes + [f"{scope}.{axis}" for axis in axes if scope]
        if isinstance(value, Text):
            value = self._from_text(accepts, path, str(value))
        if value is _ABSENT:
            value = self._default(accepts, path)
        if value is None or accepts.scalar == "key":
            return value
        cls: Any = value if isinstance(value, type) else type(value)
        if accepts.structures and containers.field_names(cls) is not None:
            containers.check_depth(value, path, parents)
            return self._structure(cls, path, value, weak, (*parents, value))
        if isinstance(value, list | tuple | dict) and (accepts.item or object in accepts.structures):
            containers.check_depth(value, path, parents)
            keys, items = containers.children(value) or ((), ())
            paths = [containers.extend(path, value, key) for key in keys]
            item, inner = accepts.item or _ANYTHING, (*parents, value)
            read = [self._read(item, at, at, x, _ABSENT, weak, inner) for at, x in zip(paths, items)]
            return containers.rebuild(value, keys, read)
        if accepts.scalar and (value in (float, int) if isinstance(value, type) else _names_a_number(value)):
            return default if isinstance(default, numbers.Real) else _any_scalar(accepts)
        if accepts.tensor and not (accepts.scalar and isinstance(value, numbers.Real)) and not _is_flag(value, accepts):
            dtype, shape = self._dtype_and_shape(accepts.tensor, path, value)
            self.tensors[path] = _Tensor(path, scope, accepts.tensor, dtype, shape, weak, accepts)
            return None
        return value

    def _default(self, accepts: Accepts, path: str) -> Any:
        concrete = [cls for cls in accepts.structures if containers.field_names(cls) is not None]
        if accepts.tensor:
            return _default_dtype(accepts.tensor)
        if accepts.scalar:
            return _any_scalar(accepts)
        if concrete:
            return concrete[0]
        if not self.complete:
            return None
        raise self._error(f"the signature needs {path}, which is {accepts} and has no default.", MissingError)

    def _structure(self, cls: Any, path: str, value: Any, weak: bool, parents: tuple[Any, ...]) -> Any:
        """A class stands for an instance whose fields all have their defaults."""
        fields, defaults = annotations.fields(cls), _field_defaults(cls) if value is cls else {}
        items = []
        for name, field in fields.items():
            item = _ABSENT if value is cls else getattr(value, name)
            items.append(self._read(field, f"{path}.{name}", path, item, defaults.get(name, _ABSENT), weak, parents))
        if issubclass(cls, tuple):
            return tuple.__new__(cls, items)
        return containers.rebuild(object.__new__(cls) if value is cls else value, list(fields), items)

    def _dtype_and_shape(self, declared: TensorType, path: str, value: Any) -> tuple[str, Shape | None]:
        shape = None
        if adapter := adapter_of(value):
            value, shape, _ = adapter.describe(value)
        elif isinstance(value, str) and (shaped := _SHAPED.fullmatch(value)):
            value, shape = shaped[1] or _default_dtype(declared), tuple(map(int, re.findall(r"\d+", shaped[2])))
        dtype = dtypes.canonical(value)
        if dtype is None:
            known = suggest(str(value), declared.kind.dtypes, "dtypes")
            raise self._error(f"{path} is a tensor, and {value!r} is not a dtype. {known}")
        return dtype, shape

    def _from_text(self, accepts: Accepts, path: str, text: str) -> Any:
        value = _literal(text)
        enums = [option for option in accepts.flag if isinstance(option, enum.EnumType)]
        members: dict[str, Any] = {}
        for cls in enums:
            for member in cls.__members__.values():  # type: ignore[var-annotated]
                members |= dict.fromkeys((member.name, str(member.value)), member)
        for candidate in (value, members.get(text.rpartition(".")[2], value), text, (value,)):
            if _is_flag(candidate, accepts):
                return candidate
        if value is not None and enums:
            raise self._error(f"{path} cannot be {text!r}. {suggest(text, members, 'values')}")
        if isinstance(value, str) and accepts.structures and not (dtypes.canonical(text) or _SHAPED.fullmatch(text)):
            visible = [*accepts.structures, *self.spec.function.__globals__.values()]
            classes = {c.__name__: c for c in visible if isinstance(c, type) and containers.field_names(c) is not None}
            if text not in classes:
                known = [*classes, *(accepts.tensor.kind.dtypes if accepts.tensor else ())]
                raise self._error(f"{path} cannot be {text!r}. {suggest(text, known, 'values')}")
            return classes[text]
        return text if accepts.tensor and _SHAPED.fullmatch(text) else value

    def _keyword(self, source: Mapping[str, Any], tensor: _Tensor, axis: str) -> int | None:
        name = next((name for name in (f"{tensor.scope}.{axis}", axis) if name in source), None)
        if name is None or name in self.paths:
            return None
        size = _literal(source[name]) if isinstance(source[name], Text) else source[name]
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise self._error(f"{name} is an axis, so it takes a size, not {source[name]!r}.")
        return int(size)

    def _candidates(self, tensor: _Tensor, axis: str) -> Iterator[tuple[Any, bool]]:
        """The sizes that an axis could have, best first, each with whether it was asked for."""
        others = sorted(self.tensors.values(), key=lambda other: other.scope != tensor.scope)
        own = tensor.known().get(axis)
        if not tensor.from_example:
            yield own, True
        yield self._keyword(self.given, tensor, axis), True
        yield from ((other.known().get(axis), True) for other in others if not other.from_example)
        named_alike = (other for other in others if other.scope == tensor.scope)
        yield from ((dict(other.type.sizes).get(axis), True) for other in named_alike)
        yield own, False
        yield self._keyword(self.example, tensor, axis), True
        yield from ((other.known().get(axis), False) for other in others)
        yield from ((dict(output.sizes).get(axis), True) for output in self.spec.output_types)

    def size(self, tensor: _Tensor, axis: str) -> tuple[Any, bool]:
        size, asked = next((found for found in self._candidates(tensor, axis) if found[0] is not None), (None, False))
        if not tensor.scope and self._keyword(self.given, tensor, axis) not in (None, size):
            raise self._error(f"{axis}={self.given[axis]}, but axis {axis!r} has size {size} in {tensor.path}.")
        return size, asked

    def _dims(self, tensor: _Tensor, rank: int) -> list[tuple[int, bool, str]]:
        """For each dimension: its size, whether that was asked for, and the axis's name if the size is a guess."""
        if tensor.shape is not None and tensor.type.names_for(len(tensor.shape)) is None:
            return [(size, True, "") for size in tensor.shape]  # binding says what is wrong
        dims = []
        for axis in tensor.type.axes:
            size, asked = self.size(tensor, axis)
            if axis == "...":
                shape = size if asked else (GUESS,) * (rank - 1) + ((GUESS,) if size is None else size)
                dims += [(each, asked, "") for each in shape]
            else:
                dims.append((GUESS, False, axis) if size is None else (size, asked, ""))
        return dims

    def bind(self, rank: int, guess: bool) -> Bound:
        dims = {path: self._dims(tensor, rank) for path, tensor in self.tensors.items()}
        arrays = {path: self._stand_in(path, tuple(dim[0] for dim in found)) for path, found in dims.items()}
        values = {name: containers.map_leaves(arrays.get, value, name) for name, value in self.values.items()}
        declared = self.spec.signature.parameters.values()
        args = [values.pop(p.name) for p in declared if p.kind is p.POSITIONAL_ONLY]
        arguments, match = self.op._bind(args, values)
        by_number = [dims[given.path] for given in arguments.given]
        missing = list(dict.fromkeys(filter(None, (by_number[i][d][2] for (i, d), _ in match.trace.pinned))))
        if missing and not guess:
            sample = " ".join(f"{axis}=128" for axis in missing)
            raise self._error(
                f"the signature needs the size of {_listed(missing)}, as in {sample}. Give it here, or in "
                "@og.op(examples=[...]).",
                MissingError,
            )
        sizes = {}
        for port, groups, shape, found in zip(
            match.function.inputs, match.trace.input_groups, match.port_shapes, by_number
        ):
            for name, group, size in zip(port.shape, groups, shape):
                if isinstance(name, str) and all(found[dim][1] for dim in group):
                    sizes[name] = size
        return Bound(arguments, match, sizes)

    def _stand_in(self, path: str, shape: Shape) -> np.ndarray:
        try:
            return np.broadcast_to(np.zeros((), dtypes.to_numpy(self.tensors[path].dtype)), shape)
        except ValueError:
            raise self._error(f"{path} would have shape {shape}, which no array can have.") from None

    def explained(self, error: OpgenError) -> OpgenError:
        """The error, with the sizes that the caller did not choose, if it is about sizes or comes from the spec."""
        taken = {
            axis: self.size(tensor, axis)[0]
            for tensor in self.tensors.values()
            for axis in tensor.type.axes
            if axis != "..." and axis not in self.given and (tensor.from_example or tensor.shape is None)
        }
        if taken and (re.match(r".*\.py:\d+: ", str(error)) or "size" in str(error).partition("\n")[0]):
            sizes = " ".join(f"{axis}={GUESS if size is None else size}" for axis, size in taken.items())
            error.args = (f"{error}\nThe sizes that the signature leaves out were taken as {sizes}.",)
        return error


def _listed(axes: list[str]) -> str:
    return f"axis {axes[0]!r}" if len(axes) == 1 else "axes " + " and ".join(map(repr, axes))


def _default_dtype(declared: TensorType) -> str:
    accepted = declared.kind.dtypes
    return next((dtype for dtype in ("float32", "int64") if dtype in accepted), accepted[0])


def _any_scalar(accepts: Accepts) -> float | None:
    return {"float": 0.5, "int": 1}.get(accepts.scalar or "")


def _names_a_number(value: Any) -> bool:
    return isinstance(value, str) and value in ("float", "int")


def _is_flag(value: Any, accepts: Accepts) -> bool:
    return any(option is not object and annotations.fits_flag(value, option) for option in accepts.flag)


def _field_defaults(cls: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(cls):
        return cls._field_defaults
    fields = dataclasses.fields(cls)
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}


def _literal(text: str) -> Any:
    """The Python value that `text` spells, with `true` and `none` in any case; else the text itself."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for read in (ast.literal_eval, int, float):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            value = read(text)
            return tuple(value) if isinstance(value, list) else value
    return str(text)
