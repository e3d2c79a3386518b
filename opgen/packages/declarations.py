"""An op's signature and docstring as Python text, for editors and type checkers."""

import enum
import inspect
import json
import math
import typing
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from opgen.emit.package import Declaration
from opgen.language.annotations import Accepts, TensorType, alternatives
from opgen.ops import Op

_WIDEST_RETURN = 100


def declare(name: str, op: Op[Any], classes: Collection[type], sources: Sequence[str]) -> Declaration:
    """Of the spec's own types, only `classes` can be named; any other is `Any`."""
    spec = op._spec
    options = [
        member[0] if shape.single else f"tuple[{', '.join(member)}]"
        for shape in spec.returns
        for member in [[_union(map(_tensor, options)) for options in shape.members]]
    ]
    returns = _union(options)
    docstring = inspect.getdoc(op) or f"The op {name}."
    docstring = docstring.replace("\\", "\\\\").replace('"""', '\\"\\"\\"').replace("\0", "\\0")
    docstring += "\n" if "\n" in docstring else " " * docstring.endswith('"')
    short = returns if len(returns) <= _WIDEST_RETURN else "Any"
    return Declaration(name, list(_parameters(op, classes)), short, docstring, sources)


def _parameters(op: Op[Any], classes: Collection[type]) -> Iterator[str]:
    previous = None
    for name, parameter in op._spec.signature.parameters.items():
        if previous is parameter.POSITIONAL_ONLY and parameter.kind is not previous:
            yield "/"
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.kind is not previous:
            yield "*"
        default = "" if parameter.default is parameter.empty else f" = {_value(parameter.default, classes) or '...'}"
        yield f"{name}: {_accepted(op._spec.parameters[name], classes)}{default}"
        previous = parameter.kind
    if previous is inspect.Parameter.POSITIONAL_ONLY:
        yield "/"


def _union(options: Any) -> str:
    distinct = list(dict.fromkeys(options))
    return "Any" if "Any" in distinct else " | ".join(distinct)


def _tensor(declared: TensorType) -> str:
    frozen = ", og.Frozen" * declared.frozen
    return f'Annotated[og.{declared.kind.__name__}, "{" ".join(declared.axes)}"{frozen}]'


def _accepted(accepts: Accepts, classes: Collection[type]) -> str:
    options = [_tensor(tensor) for tensor in accepts.tensors]
    options += [{"key": "og.Key"}.get(accepts.scalar, accepts.scalar)] if accepts.scalar else []
    options += [_type(option, classes) for option in accepts.flag + accepts.structures]
    return _union(options + ["Any"] * (accepts.item is not None) + ["None"] * accepts.optional)


def _type(annotation: Any, classes: Collection[type]) -> str:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal and all(values := [_value(arg, classes) for arg in args]):
        return f"Literal[{', '.join(values)}]"
    if origin is tuple and args:
        items = ("..." if arg is Ellipsis else _union(_type(a, classes) for a in alternatives(arg)) for arg in args)
        return f"tuple[{', '.join(items)}]"
    if annotation is None or annotation is type(None):
        return "None"
    return annotation.__name__ if annotation in (bool, int, float, str, *classes) else "Any"


def _value(value: Any, classes: Collection[type]) -> str:
    """A value as a literal, or "" if it has none."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}" if type(value) in classes else ""
    if type(value) is tuple and all(items := [_value(item, classes) for item in value]):
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if type(value) is str:
        return json.dumps(value, ensure_ascii=False)
    plain = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    return repr(value).replace("e+", "e") if plain else ""
