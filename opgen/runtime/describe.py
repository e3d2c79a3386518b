"""A call's signature as text. Package manifests store it, so it changes only with their format."""

import enum
import re
from collections.abc import Iterator, Sequence
from typing import Any

from opgen.runtime.binding import Arguments
from opgen.runtime.function import Function
from opgen.support import containers


def without_address(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def describe(arguments: Arguments, function: Function, specs: str | None) -> str:
    """A call's signature as canonical text. A class is named from within the package `specs`, or with None, bare."""
    ports = {port.name: _array(port.dtype, port.shape) for port in function.inputs}

    def items(path: str, value: Any) -> Iterator[str]:
        if path in ports:
            yield f"{path}={ports[path]}"
        elif path in arguments.flags:
            yield f"{path}={_flag(arguments.flags[path], specs)}"
        elif path in arguments.scalars:
            yield path
        elif opened := containers.children(value):
            if containers.field_names(type(value)) is not None:
                yield f"{path}={_flag(type(value), specs)}"
            elif not opened[0]:
                yield f"{path}={value!r}"
            for key, item in zip(*opened):
                yield from items(containers.extend(path, value, key), item)

    given = [item for name in arguments.spec.parameters for item in items(name, arguments.values[name])]
    return f"{' '.join(given)} -> {' '.join(_array(port.dtype, port.shape) for port in function.outputs)}"


def _array(dtype: str, shape: Sequence[int | str]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def _flag(value: Any, specs: str | None) -> str:
    if isinstance(value, enum.Enum):
        return f"{_flag(type(value), specs)}.{value.name}"
    if isinstance(value, tuple):
        return f"({''.join(_flag(item, specs) + ',' for item in value)})"
    if hasattr(value, "__qualname__"):
        name = f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        if specs is None:
            return value.__qualname__
        return name.removeprefix(specs) if name.startswith(f"{specs}.") else name
    return repr(value) if isinstance(value, str) else without_address(repr(value)).replace(f"{specs}.", ".")
