"""What `torch.compile` reads in place of an op's call.

Dynamo sees only `call` and `write`, which turn the arguments into tensors, numbers and strings, and guard on the rest.
`_call` enters the graph whole. It rebuilds the arguments and makes an ordinary call, on fake tensors while compiling.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import opgen.interop.torch  # noqa: F401  (it registers the symbolic numbers, which may come before any tensor)
from opgen import containers, options, random
from opgen.errors import ArgumentError
from opgen.ir.keys import Key

Encoded = tuple[Any, ...]  # a kind, then its parts

_pinned: dict[str, Any] = {}  # kept alive, so that no id is used twice


@torch.compiler.assume_constant_result
def _pin(value: Any) -> str:
    _pinned[token := f"{id(value):x}"] = value
    return token


def _token(value: Any) -> str:
    id(value)  # makes Dynamo guard on the object's identity
    return _pin(value)


@torch.compiler.assume_constant_result
def _scope_at_entry() -> int:
    """Dynamo runs this, and does not read it, so it misses the scopes that the compiled code opens."""
    return id(random._scope.generator)


def _encode(value: Any, depth: int = 0) -> Encoded:
    if depth > containers.MAX_DEPTH + 1:
        raise ArgumentError(f"An argument is nested more than {containers.MAX_DEPTH} containers deep.")
    cls = type(value)
    if value is None or isinstance(value, torch.Tensor) or cls in (bool, int, float, str):
        return ("plain", value)
    if cls is Key:
        return ("key", value.bits)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(value)]
        return ("fields", _token(cls), names, [_encode(getattr(value, name), depth + 1) for name in names])
    if isinstance(value, dict):
        return ("dict", [_encode(item, depth + 1) for item in value.items()])
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return ("named", _token(cls), [_encode(item, depth + 1) for item in value])
    if isinstance(value, list | tuple):
        return ("list" if isinstance(value, list) else "tuple", [_encode(item, depth + 1) for item in value])
    return ("object", _token(value))


def _decode(encoded: Encoded) -> Any:
    kind, *parts = encoded
    if kind == "plain":
        return parts[0]
    if kind == "object":
        return _pinned[parts[0]]
    if kind == "key":
        key = object.__new__(Key)
        key._bits = parts[0]  # perhaps symbolic, which `Key()` would pin
        return key
    items = map(_decode, parts[-1])
    if kind == "named":
        return tuple.__new__(_pinned[parts[0]], items)
    if kind == "fields":
        return containers.rebuild(object.__new__(_pinned[parts[0]]), parts[1], items)
    return {"dict": dict, "list": list, "tuple": tuple}[kind](items)


@torch.compiler.allow_in_graph
def _call(op: str, encoded: Encoded, chosen: Sequence[Any] | None) -> Any:
    args, kwargs = _decode(encoded)
    with options.using(options.Options(*chosen) if chosen else options.current()):
        return _pinned[op](*args, **kwargs)


def call(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    o = options._scope.options
    chosen = None if o is None else (o.backend, o.sanitize, o.batch_invariant, o.cache_dir, o.cache_size)
    return _call(_token(op), _encode((args, kwargs)), chosen)


def write(op: Any, targets: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`op.into(*targets)(*args, **kwargs)`, as a call and copies that the compiler can see."""
    outputs = call(op, args, kwargs)
    results = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if len(targets) != len(results):
        raise ArgumentError(f"The op has {len(results)} outputs, and into is given {len(targets)}.")
    for number, (target, result) in enumerate(zip(targets, results)):
        if target is not None:
            if (target.dtype, target.shape, target.device) != (result.dtype, result.shape, result.device):
                raise ArgumentError(f"Target {number} must have the dtype, the shape and the device of its output.")
            results[number] = target.copy_(result)
    return tuple(results) if isinstance(outputs, tuple) else results[0]
