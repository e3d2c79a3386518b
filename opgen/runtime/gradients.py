"""Between a call's parameters and its flat arrays, for `wrt`, cotangents, tangents and gradients."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opgen.errors import ArgumentError, suggest
from opgen.ir import dtypes
from opgen.runtime.arrays import Shape
from opgen.runtime.binding import Arguments
from opgen.runtime.calls import Match, reshaped
from opgen.runtime.targets import like
from opgen.support import containers


def _parameter(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


def select(arguments: Arguments, wrt: Iterable[str] | None, what: str = "wrt") -> tuple[list[str], tuple[int, ...]]:
    """The parameters that get a gradient, and the numbers of their differentiable arrays."""
    spec = arguments.spec
    owners = {
        number: _parameter(given.path)
        for number, given in enumerate(arguments.given)
        if dtypes.is_float(given.dtype) and not given.type.frozen
    }
    names = list(dict.fromkeys(owners.values() if wrt is None else [wrt] if isinstance(wrt, str) else wrt))
    for name in names:
        if name not in spec.parameters:
            known = suggest(str(name), owners.values(), "float tensors")
            raise ArgumentError(f"{what} names {name!r}, which is no parameter of {spec.name}. {known}")
        absent = arguments.values[name] is None or containers.children(arguments.values[name]) is not None
        if name not in owners.values() and not (absent and not spec.parameters[name].flag):
            raise ArgumentError(
                f"{what} names {name!r}, which has no gradient: only float tensors that are not og.Frozen do. "
                'To differentiate by a scalar, make it an Annotated[og.Float, ""], or use PyTorch, JAX or autograd.'
            )
    return names, tuple(number for number, owner in owners.items() if owner in names)


def cotangents(arguments: Arguments, match: Match, given: Any, shapes: Sequence[Shape]) -> list[Any]:
    """One cotangent or None for each output, in the function's `shapes`. A number serves for a 0-d output."""
    name, ports = arguments.spec.name, match.function.outputs
    items = given if isinstance(given, tuple | list) else (given,)
    if len(items) != len(ports):
        raise ArgumentError(
            f"{name} has {len(ports)} outputs, so its pullback takes a tuple of as many cotangents or None."
        )
    found: list[Any] = []
    for item, port, shape, flat in zip(items, ports, match.output_shapes, shapes):
        if item is None or not dtypes.is_float(port.dtype):
            found.append(None)
        elif type(item) in (float, int) and not shape:
            found.append(match.adapter.full(flat, item, port.dtype, match.device))
        else:
            checked = like(match, item, port.dtype, shape, f"{name}: the cotangent of {port.name}")
            found.append(reshaped(match.adapter, checked, flat))
    return found


def tangents(arguments: Arguments, match: Match, given: Mapping[str, Any]) -> dict[int, Any]:
    """Each tangent, under the number of the array that it belongs to."""
    name = arguments.spec.name
    if not isinstance(given, Mapping):
        raise ArgumentError(f'{name}.jvp takes tangents by parameter, as in tangents={{"x": t}}.')
    _, numbers = select(arguments, given, "tangents")
    leaves: dict[str, Any] = {}
    for parameter, tangent in given.items():
        containers.map_leaves(leaves.setdefault, tangent, parameter)
    found = {}
    for number in numbers:
        array, shape = arguments.given[number], arguments.shapes[number]
        if (leaf := leaves.pop(array.path, None)) is not None:
            checked = like(match, leaf, array.dtype, shape, f"{name}: the tangent of {array.path}")
            found[number] = reshaped(match.adapter, checked, match.port_shapes[number])
    known = {array.path for array in arguments.given}
    for path, leaf in leaves.items():
        if hasattr(leaf, "shape") and path not in known:
            raise ArgumentError(f"{name}: there is a tangent for {path}, which is no array of this call.")
    return found


def assemble(arguments: Arguments, match: Match, names: Sequence[str], found: Mapping[int, Any]) -> dict[str, Any]:
    """The gradients by parameter, each shaped and structured like its argument."""
    by_path = {
        arguments.given[number].path: reshaped(match.adapter, gradient, arguments.shapes[number])
        for number, gradient in found.items()
    }
    return {name: _like_argument(arguments, by_path, arguments.values[name], name) for name in names}


def _like_argument(arguments: Arguments, by_path: Mapping[str, Any], value: Any, path: str) -> Any:
    opened = None if path in by_path or path in arguments.flags else containers.children(value)
    if opened is None or path in arguments.scalars:
        return by_path.get(path)
    items = [_like_argument(arguments, by_path, x, containers.extend(path, value, key)) for key, x in zip(*opened)]
    return containers.rebuild(value, opened[0], items)
