"""What `torch.compile` reads in place of an op's call.

Dynamo sees only `call` and `write`, which turn the arguments into tensors, numbers and strings, and guard on the rest.
`_call` enters the graph whole. It rebuilds the arguments and makes an ordinary call, on fake tensors while compiling.
"""

import contextlib
import dataclasses
import enum
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opgen import containers, options, random
from opgen.errors import ArgumentError
from opgen.interop import HANDLES
from opgen.ir.keys import Key
from opgen.ops import Op
from opgen.runtime.arrays import Adapter, adapter_module, register

# The adapter refuses an old PyTorch, and registers the symbolic numbers, which may come before any tensor.
torch_keys = adapter_module("torch").torch_keys

Encoded = tuple[Any, ...]  # a kind, then its parts

# What every release of Dynamo passes to a function that it runs while compiling. From 2.13 it passes any object.
_CONSTANTS = (type, enum.Enum, types.FunctionType, torch.dtype, frozenset, bytes, complex)
_PASSES_OBJECTS = torch.__version__ >= "2.13"

_pinned: dict[str, Any] = {}  # what the graphs name, by handle


@torch.compiler.assume_constant_result
def _pin(handle: str) -> str:
    """Keeps an op or a Generator alive for the graph, which is guarded on the handle."""
    _pinned[handle] = HANDLES[handle]
    return handle


@torch.compiler.assume_constant_result
def _pin_other(value: Any) -> str:
    _pinned[handle := f"{id(value):x}"] = value
    return handle


def _handle(value: Any) -> str:
    if _PASSES_OBJECTS or isinstance(value, type):
        id(value)  # makes Dynamo guard on the object's identity
    return _pin_other(value)


@torch.compiler.assume_constant_result
def _field_names(cls: type) -> str | None:
    """A structure's fields, between spaces. Dynamo cannot look for them in every class."""
    names = containers.field_names(cls)
    return None if names is None else " ".join(names)


@torch.compiler.assume_constant_result
def _outer_scope() -> random.Generator | None:
    """Dynamo runs this and does not read it, so it misses a scope that the compiled code opens."""
    return random._scope.generator


@dataclasses.dataclass
class _SymbolicKey:
    """A key that changes between runs of a graph. `Key` would pin its bits."""

    bits: Any


class _SymbolicKeys(Adapter):
    def key_bits(self, array: _SymbolicKey) -> Any:
        return array.bits - array.bits // 2**63 * 2**64  # to Inductor, a shift by 63 is infinite


register(_SymbolicKey, _SymbolicKeys())


def _encode(value: Any, obstacles: list[Any], depth: int = 0) -> Encoded:
    """Adds to `obstacles` whatever keeps the call out of the graph."""
    cls = type(value)

    def each(items: Any) -> Any:
        return [_encode(item, obstacles, depth + 1) for item in items]

    if value is None or isinstance(value, torch.Tensor) or cls in (bool, int, float, str):
        return ("plain", value)
    if isinstance(value, (np.ndarray, np.generic)):  # Dynamo cannot read their union
        if value.ndim:
            obstacles.append(value)
        return ("plain", torch.as_tensor(value))
    if cls is Key:
        return ("key", value.bits)
    if isinstance(value, _CONSTANTS):
        return ("object", _handle(value))
    if depth > containers.MAX_DEPTH + 2:
        obstacles.append(value)  # for the ordinary call to refuse
        return ("plain", None)
    if (names := _field_names(cls)) is not None:
        return ("fields", _handle(cls), names, each([getattr(value, name) for name in names.split()]))
    if isinstance(value, dict):
        return ("dict", each(value.items()))
    if isinstance(value, list | tuple):
        return ("list" if isinstance(value, list) else "tuple", each(value))
    if isinstance(value, (random.Generator, Op)):
        if value._handle:
            return ("object", _pin(value._handle))
    elif _PASSES_OBJECTS:
        return ("object", _handle(value))
    obstacles.append(value)
    return ("plain", None)


def _decode(encoded: Encoded) -> Any:
    kind, *parts = encoded
    if kind == "plain":
        return parts[0]
    if kind == "object":
        value = _pinned[parts[0]]
        return torch_keys.Pinned(value) if isinstance(value, random.Generator) else value
    if kind == "key":
        return Key(parts[0]) if isinstance(parts[0], int) else _SymbolicKey(parts[0])
    items = map(_decode, parts[-1])
    if kind == "fields":
        cls = _pinned[parts[0]]
        blank = tuple.__new__(cls) if issubclass(cls, tuple) else object.__new__(cls)
        return containers.rebuild(blank, parts[1].split(), items)
    return {"dict": dict, "list": list, "tuple": tuple}[kind](items)


@torch.compiler.disable(
    reason="The op is given a NumPy array, a Generator that the compiled function makes, or, before PyTorch 2.13, "
    "a comptime object of a class of your own."
)
def _outside(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


@torch.compiler.allow_in_graph
def _call(op: str, encoded: Encoded, chosen: Sequence[Any] | None) -> Any:
    args, kwargs, scope = _decode(encoded)
    drawing = random.rng(scope) if scope else contextlib.nullcontext()
    with drawing, options.using(options.Options(*chosen) if chosen else options.current()):
        return _outside(_pinned[op], args, kwargs)


def call(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    o = options._scope.options
    chosen = None if o is None else (o.backend, o.sanitize, o.batch_invariant, o.cache_dir, o.cache_size)
    scope = random._scope.generator
    inner = None if scope is None or scope is _outer_scope() else scope
    obstacles: list[Any] = []
    encoded = _encode((args, kwargs, inner), obstacles)
    return _outside(op, args, kwargs) if obstacles else _call(_pin(op._handle), encoded, chosen)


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
