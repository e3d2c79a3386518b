"""The annotations of a spec's parameters, fields and outputs, and what each of them accepts."""

import collections.abc
import dataclasses
import enum
import functools
import itertools
import keyword
import re
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from opgen.errors import SpecError
from opgen.ir import dtypes, keys
from opgen.support import containers

RESERVED = ("wrt", "tangents", "inputs")
MAX_AXIS = 2**31 - 1


class Kind:
    """The base of the dtype names. To a type checker those are `Any`, so that any array fits."""

    dtypes: ClassVar[tuple[str, ...]]


def _kind(name: str, *accepted: str) -> Any:
    return type(name, (Kind,), {"dtypes": accepted, "__module__": "opgen"})


class _Marker(enum.Enum):
    COMPTIME = "Comptime"
    FROZEN = "Frozen"


_T = TypeVar("_T")
Comptime: TypeAlias = Annotated[_T, _Marker.COMPTIME]
Frozen = _Marker.FROZEN

if TYPE_CHECKING:
    Float: TypeAlias = Any
    WideFloat: TypeAlias = Any
    Int: TypeAlias = Any
    Bool: TypeAlias = Any
    Float16: TypeAlias = Any
    BFloat16: TypeAlias = Any
    Float32: TypeAlias = Any
    Float64: TypeAlias = Any
    Float8E4M3: TypeAlias = Any
    Float8E5M2: TypeAlias = Any
    Int8: TypeAlias = Any
    Int16: TypeAlias = Any
    Int32: TypeAlias = Any
    Int64: TypeAlias = Any
    UInt8: TypeAlias = Any
    UInt16: TypeAlias = Any
    UInt32: TypeAlias = Any
    UInt64: TypeAlias = Any
    Key: TypeAlias = Any  # a Generator or a JAX key fits the same parameter
else:
    Float, WideFloat = _kind("Float", *dtypes.FLOATS), _kind("WideFloat", "float32", "float64")
    Int, Bool = _kind("Int", *dtypes.INTS), _kind("Bool", "bool")
    Float16, BFloat16 = _kind("Float16", "float16"), _kind("BFloat16", "bfloat16")
    Float32, Float64 = _kind("Float32", "float32"), _kind("Float64", "float64")
    Float8E4M3, Float8E5M2 = _kind("Float8E4M3", "float8_e4m3fn"), _kind("Float8E5M2", "float8_e5m2")
    Int8, Int16, Int32, Int64 = (_kind(f"Int{bits}", f"int{bits}") for bits in (8, 16, 32, 64))
    UInt8, UInt16, UInt32, UInt64 = (_kind(f"UInt{bits}", f"uint{bits}") for bits in (8, 16, 32, 64))
    Key = keys.Key


@dataclass(frozen=True)
class Like:
    parameter: str


def like(parameter: str) -> Like:
    """In an output's annotation: take the dtype of this parameter."""
    return Like(parameter)


@dataclass(frozen=True)
class When:
    flags: tuple[tuple[str, Any], ...]


def when(**flags: Any) -> When:
    """In one of a union's tensor annotations: it is the one that applies where these flags have these values."""
    return When(tuple(flags.items()))


@dataclass(frozen=True)
class TensorType:
    kind: type[Kind]
    axes: tuple[str, ...]  # names, with at most one "..."
    frozen: bool = False
    like: str | None = None
    sizes: tuple[tuple[str, int], ...] = ()  # of the axes that are written as in "xyz=3"
    when: tuple[tuple[str, Any], ...] = ()  # the flags under which it applies

    def __str__(self) -> str:
        sizes = dict(self.sizes)
        axes = (f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in self.axes)
        return f'{self.kind.__name__} "{" ".join(axes)}"'

    def names_for(self, rank: int) -> tuple[str, ...] | None:
        """A name for each dimension of an array, `...0` and so on for those of `...`; None if the rank cannot fit."""
        if "..." not in self.axes:
            return self.axes if rank == len(self.axes) else None
        place, count = self.axes.index("..."), rank - len(self.axes) + 1
        dots = tuple(f"...{number}" for number in range(count))
        return self.axes[:place] + dots + self.axes[place + 1 :] if count >= 0 else None


def applying(options: Sequence[TensorType], arguments: Mapping[str, Any]) -> list[TensorType]:
    """The options whose `when` holds for these arguments; or, if there is none, those that have no `when`."""

    def holds(name: str, value: Any) -> bool:
        return not getattr(arguments.get(name), "shape", ()) and bool(arguments.get(name) == value)

    chosen = [option for option in options if option.when and all(holds(*pair) for pair in option.when)]
    return chosen or [option for option in options if not option.when]


@dataclass(frozen=True)
class Accepts:
    """The alternatives of one annotation."""

    tensor: TensorType | None = None
    other_tensors: tuple[TensorType, ...] = ()  # of the same kind, for other ranks or flags
    scalar: str | None = None  # float, int or key
    flag: tuple[Any, ...] = ()  # the types and literals that a comptime value may be
    structures: tuple[Any, ...] = ()  # classes and Protocols
    item: "Accepts | None" = None  # of a list, tuple or dict
    optional: bool = False

    @property
    def tensors(self) -> tuple[TensorType, ...]:
        return (self.tensor, *self.other_tensors) if self.tensor else ()

    def tensor_for(self, rank: int | None, arguments: Mapping[str, Any]) -> TensorType:
        """The annotation for an array of this rank. If none fits, the first that applies."""
        options = applying(self.tensors, arguments) if self.other_tensors else self.tensors
        return next((each for each in options if rank is None or each.names_for(rank) is not None), options[0])

    def __str__(self) -> str:
        words = [f"an array of {tensor}" for tensor in self.tensors]
        words += [{"float": "a number", "int": "an integer", "key": "a key", None: ""}[self.scalar]]
        words += [option.__name__ if isinstance(option, type) else _plain(option) for option in self.flag]
        words += [f"a {cls.__name__}" for cls in self.structures]
        words += ["a list, tuple or dict"] * (self.item is not None) + ["None"] * self.optional
        return " or ".join(filter(None, words))


def _plain(annotation: Any) -> str:
    literal = typing.get_origin(annotation) is Literal
    return " or ".join(map(repr, typing.get_args(annotation))) if literal else str(annotation)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(option for member in typing.get_args(annotation) for option in alternatives(member))
    return (annotation,)


def check_axis_name(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name) or name in RESERVED:
        raise SpecError(
            f"{name!r} cannot name an axis. Use an identifier that is no keyword, and none of {', '.join(RESERVED)}."
        )
    return name


def tensor_type(annotation: Any) -> TensorType | None:
    """The tensor that an annotation describes, if it describes one."""
    kind, *extras = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else (annotation,)
    if not (isinstance(kind, type) and issubclass(kind, Kind)):
        return None
    if not extras or not isinstance(extras[0], str):
        raise SpecError(f'og.{kind.__name__} needs its axes, as in Annotated[og.{kind.__name__}, "... feature"].')
    words = [word.partition("=") for word in re.sub(r"\s*=\s*", "=", extras[0]).split()]
    axes = tuple(name if name == "..." else check_axis_name(name) for name, _, _ in words)
    sizes = tuple((name, _declared_size(name, size)) for name, equals, size in words if equals)
    if len(set(axes)) < len(axes):
        raise SpecError(f"{extras[0]!r} names an axis twice. Give each dimension its own name.")
    source = next((extra.parameter for extra in extras if isinstance(extra, Like)), None)
    flags = tuple(pair for extra in extras if isinstance(extra, When) for pair in extra.flags)
    return TensorType(kind, axes, Frozen in extras, source, sizes, flags)


def _check_alternatives(tensors: Sequence[TensorType]) -> None:
    if tensors and all(tensor.when for tensor in tensors):
        raise SpecError("each of these tensor annotations has og.when. Add one with none, for all other cases.")
    for a, b in itertools.combinations(tensors, 2):
        same_rank = len(a.axes) == len(b.axes) or "..." in a.axes + b.axes
        if (a.kind, a.frozen) != (b.kind, b.frozen) or (same_rank and a.when == b.when):
            raise SpecError(
                f"{a} and {b} cannot be alternatives. Tensor annotations in a union need one dtype, and must differ in "
                "rank or in og.when. Use `...` for any rank."
            )


def _declared_size(name: str, text: str) -> int:
    if name == "..." or not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > MAX_AXIS:
        raise SpecError(f'"{name}={text}" must be a name and a whole number under 2^31, as in "... xyz=3".')
    return int(text)


_FROZEN_SCALARS = (Annotated[float, Frozen], Annotated[int, Frozen])  # the mark is for og.tree and og.optim
_SEQUENCES = (list, tuple, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)


def parse(annotation: Any, *, field: bool = False) -> Accepts:
    """What a parameter accepts. In a structure, a `field` that is nothing else is a comptime value."""
    found: dict[str, Any] = {"flag": (), "structures": ()}
    tensors = []
    for option in alternatives(annotation):
        if option in _FROZEN_SCALARS:
            option = typing.get_args(option)[0]
        origin, args = typing.get_origin(option), typing.get_args(option)
        if tensor := tensor_type(option):
            tensors.append(tensor)
        elif origin is Annotated and _Marker.COMPTIME in args:
            found["flag"] += tuple(kind for kind in alternatives(args[0]) if kind is not type(None))
            found["optional"] = found.get("optional", False) or type(None) in alternatives(args[0])
        elif option is None or option is type(None):
            found["optional"] = True
        elif option in (float, int, Key):
            found["scalar"] = "float" if found.get("scalar") == "float" else option.__name__.lower()
        elif (origin or option) in _SEQUENCES + _MAPPINGS:
            items = [arg for arg in args[origin in _MAPPINGS :] if arg is not Ellipsis]
            found["item"] = parse(typing.Union[tuple(items)] if items else Any, field=True)  # noqa: UP007
        elif isinstance(origin or option, type) and (
            containers.field_names(origin or option) is not None or getattr(origin or option, "_is_protocol", False)
        ):
            found["structures"] += (origin or option,)
        elif field:
            found["flag"] += (option if option in (bool, str) or origin is Literal else object,)
            found["structures"] += (object,) * (option not in (bool, str) and origin is not Literal)
        else:
            name = getattr(option, "__name__", option)
            if origin is Annotated or name in ("Tensor", "ndarray", "Array"):
                shown = f"Annotated[{getattr(args[0], '__name__', args[0])}, ...]" if origin is Annotated else name
                raise SpecError(f'{shown} is no tensor annotation. Give a kind and axes: Annotated[og.Float, "... n"].')
            raise SpecError(
                f"{name} is not something an op can take. Use og.Comptime[{name}] for a flag, float or int for a "
                'run-time scalar, or Annotated[og.Float, "... feature"] for a tensor.'
            )
    _check_alternatives(tensors)
    return Accepts(tensors[0] if tensors else None, tuple(tensors[1:]), **found)


def hints(owner: Any, scope: dict[str, Any] | None = None) -> dict[str, Any]:
    """The annotations of a function or class, evaluated if they are strings."""
    try:
        return typing.get_type_hints(owner, localns=scope, include_extras=True)
    except Exception as error:
        raise SpecError(
            f"the annotations of {owner.__name__} cannot be evaluated: {error}. Define what they name at module level."
        ) from error


@functools.cache
def fields(cls: type) -> dict[str, Accepts]:
    """What each field of a structure accepts."""
    known = hints(cls, {cls.__name__: cls})
    return {name: parse(known.get(name, Any), field=True) for name in containers.field_names(cls) or ()}


def fits_flag(value: Any, option: Any) -> bool:
    origin, args = typing.get_origin(option), typing.get_args(option)
    if origin is Literal:
        return any(type(value) is type(literal) and value == literal for literal in args)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        kinds = args[:1] * len(value) if args[-1:] == (Ellipsis,) else args
        fitting = (any(fits_flag(x, kind) for kind in alternatives(kinds_)) for x, kinds_ in zip(value, kinds))
        return len(kinds) == len(value) and all(fitting)
    if option in (int, float):
        return isinstance(value, int | option) and not isinstance(value, bool)
    return option is Any or isinstance(value, origin or option)


@dataclass(frozen=True)
class Returns:
    """One shape that a spec may return: a tensor, or a tuple whose members each have alternatives."""

    members: tuple[tuple[TensorType, ...], ...]
    single: bool


def parse_returns(annotation: Any) -> tuple[Returns, ...]:
    def members(options: tuple[Any, ...]) -> tuple[TensorType, ...]:
        found = tuple(map(tensor_type, options))
        if not all(found):
            raise SpecError(
                'the return annotation must give each output\'s dtype and axes, as in -> Annotated[og.Float, "..."], '
                "with tuple[...] for several."
            )
        return tuple(filter(None, found))

    options = alternatives(annotation)
    tuples = [option for option in options if typing.get_origin(option) is tuple]
    singles = tuple(option for option in options if option not in tuples)
    shapes = [Returns(tuple(members(alternatives(arg)) for arg in typing.get_args(t)), False) for t in tuples]
    return (*shapes, *([Returns((members(singles),), True)] if singles else []))


def with_default(accepts: Accepts, default: Any) -> Accepts:
    """A parameter whose default is None takes None, whatever its annotation says."""
    return dataclasses.replace(accepts, optional=True) if default is None else accepts
