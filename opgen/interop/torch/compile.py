"""What `torch.compile` reads in place of an op's call.

Dynamo sees only `call` and `write`, which turn the arguments into tensors, numbers and strings, and guard on the rest.
`_call` enters the graph whole. It rebuilds the arguments and makes an ordinary call, on fake tensors while compiling.

Dynamo can read neither a context variable nor a `Watch`. But it guards on a module's attribute by getting it anew at
each call, so the attributes of `_live` are computed from those.
"""

import contextlib
import dataclasses
import enum
import inspect
import itertools
import json
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opgen import options, random
from opgen.errors import ArgumentError
from opgen.interop.torch import assignments
from opgen.ir.keys import Key
from opgen.language.survey import Held, Survey, slots
from opgen.ops import Op
from opgen.runtime.arrays import SYMBOLIC, Adapter, adapter_module, register
from opgen.runtime.targets import check_apart
from opgen.runtime.watch import Watch
from opgen.support import containers
from opgen.support.dynamo import HANDLES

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
def _has_state(function: types.FunctionType) -> bool:
    """Whether another function may have the same code, which is all that Dynamo guards on before 2.13."""
    defaults = function.__defaults__ or function.__kwdefaults__
    return bool(function.__closure__ or (defaults and function.__globals__.get("__package__") != "opgen.language"))


@torch.compiler.assume_constant_result
def _field_names(cls: type) -> str | None:
    """A structure's fields, between spaces. Dynamo cannot look for them in every class."""
    names = containers.field_names(cls)
    return None if names is None else " ".join(names)


@torch.compiler.assume_constant_result
def _slots(cls: type) -> str:
    return " ".join(sorted(slots(cls)))


@torch.compiler.assume_constant_result
def _has_dict(cls: type) -> bool:
    return bool(cls.__dictoffset__)


@torch.compiler.assume_constant_result
def _settable(cls: type, attributes: str) -> str:
    """Those of the attributes that an instance may come to have, and that no code runs to give."""
    names = {*attributes.split(), *(dir(cls) if "*" in attributes else ())}
    found = {name: inspect.getattr_static(cls, name, None) for name in sorted(names) if name[:2] not in ("__", "*")}
    return " ".join(name for name, each in found.items() if inspect.isfunction(each) or not hasattr(each, "__get__"))


@torch.compiler.disable  # after a graph break, Dynamo would read it as a frame of its own
def _survey(op: str, handles: str) -> Survey:
    return Survey(_pinned[op].__wrapped__, [Held(_pinned[handle], taken_apart=False) for handle in handles.split()])


@torch.compiler.assume_constant_result
def _attributes(op: str, handles: str) -> str:
    """The attributes that an op may read when it is given these objects, between spaces."""
    return " ".join(sorted(_survey(op, handles).names))


@torch.compiler.assume_constant_result
def _watch(op: str, handles: str) -> str:
    """The name of an attribute of `_live` that is true while the values that the op reads stay as they are now."""
    _watches[name := f"unchanged{next(_numbers)}"] = Watch(_survey(op, handles).reads)
    return name


@torch.compiler.assume_constant_result
def _is_overwritten(op: str, handles: str) -> bool:
    return assignments.overwrite(_survey(op, handles).reads)


def _now(name: str) -> Any:
    if name == "options":
        chosen = options.SCOPE.get()
        return "" if chosen is None else json.dumps(_fields(chosen))
    if name == "drawing":
        return random.SCOPE.get() is not None
    if name in _watches:
        return not _watches[name].changed()
    raise AttributeError(name)


def _fields(chosen: options.Options) -> list[Any]:
    return [getattr(chosen, name) for name in _OPTIONS]


_OPTIONS = tuple(field.name for field in dataclasses.fields(options.Options))
_numbers = itertools.count()
_watches: dict[str, Watch] = {}
_live: Any = types.ModuleType(f"{__name__}.live")
_live.__getattr__ = _now


@dataclasses.dataclass
class _SymbolicKey:
    """A key that changes between runs of a graph. `Key` would pin its bits."""

    bits: Any


class _SymbolicKeys(Adapter):
    def key_bits(self, array: _SymbolicKey) -> Any:
        return array.bits - array.bits // 2**63 * 2**64  # to Inductor, a shift by 63 is infinite


register(_SymbolicKey, _SymbolicKeys())


class _Encoder:
    """Encodes, beside a structure's fields, those of its other attributes that are among `attributes`."""

    def __init__(self, attributes: str) -> None:
        self.attributes = attributes.split()
        self.obstacles: list[Any] = []  # whatever keeps the call out of the graph
        self.handles: list[str] = []  # of the classes and objects, whose state the spec may read
        self.in_attribute = False

    def _each(self, items: Any, depth: int) -> list[Encoded]:
        return [self.encode(item, depth + 1) for item in items]

    def _object(self, value: Any) -> str:
        self.handles.append(handle := _handle(value))
        return handle

    def _instance_variables(self, value: Any) -> list[str]:
        if not _has_dict(type(value)):
            return []
        if "*" not in self.attributes:
            return [name for name in self.attributes if name in value.__dict__]
        if _PASSES_OBJECTS:
            return [*value.__dict__]
        self.obstacles.append(value)  # an older Dynamo cannot list them
        return []

    def _structure(self, value: Any, names: str, depth: int) -> Encoded:
        fields = names.split()
        for name in _settable(type(value), " ".join(self.attributes)).split():
            getattr(value, name, None)  # for its guard: Dynamo has none on the keys of `__dict__`
        variables = [*self._instance_variables(value), *_slots(type(value)).split()]
        wanted = [name for name in variables if name in self.attributes or "*" in self.attributes]
        others = [name for name in wanted if name not in fields and hasattr(value, name)]
        outer, self.in_attribute = self.in_attribute, True
        attributes = self._each([getattr(value, name) for name in others], depth)
        self.in_attribute = outer
        items = self._each([getattr(value, name) for name in fields], depth)
        return ("fields", self._object(type(value)), names, " ".join(others), attributes, items)

    def encode(self, value: Any, depth: int = 0) -> Encoded:
        cls = type(value)
        if value is None or cls in (bool, int, float, str):
            return ("constant" if self.in_attribute else "plain", value)
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):  # Dynamo cannot read their union
            if self.in_attribute or (not isinstance(value, torch.Tensor) and value.ndim):
                self.obstacles.append(value)
            return ("plain", value if isinstance(value, torch.Tensor) else torch.as_tensor(value))
        if cls is Key:
            return ("key", value.bits)
        if isinstance(value, _CONSTANTS):
            if not _PASSES_OBJECTS and isinstance(value, types.FunctionType) and _has_state(value):
                self.obstacles.append(value)
            return ("object", self._object(value))
        if depth > containers.MAX_DEPTH + 2:
            self.obstacles.append(value)  # for the ordinary call to refuse
            return ("plain", None)
        if (names := _field_names(cls)) is not None:
            return self._structure(value, names, depth)
        if isinstance(value, dict):
            return ("dict", self._each(value.items(), depth))
        if isinstance(value, list | tuple):
            return ("list" if isinstance(value, list) else "tuple", self._each(value, depth))
        if isinstance(value, (random.Generator, Op)):
            if value._handle:
                self.handles += [value._handle] if isinstance(value, Op) else []
                return ("object", _pin(value._handle))
        elif _PASSES_OBJECTS:
            return ("object", self._object(value))
        self.obstacles.append(value)
        return ("plain", None)


def _decode(encoded: Encoded) -> Any:
    kind, *parts = encoded
    if kind == "plain":
        return parts[0]
    if kind == "constant":
        return SYMBOLIC[type(parts[0])](parts[0]) if type(parts[0]) in SYMBOLIC else parts[0]
    if kind == "object":
        value = _pinned[parts[0]]
        return torch_keys.Pinned(value) if isinstance(value, random.Generator) else value
    if kind == "key":
        return Key(parts[0]) if isinstance(parts[0], int) else _SymbolicKey(parts[0])
    items = map(_decode, parts[-1])
    if kind == "fields":
        cls = _pinned[parts[0]]
        blank = tuple.__new__(cls) if issubclass(cls, tuple) else object.__new__(cls)
        structure = containers.rebuild(blank, parts[1].split(), items)
        for name, attribute in zip(parts[2].split(), parts[3]):
            object.__setattr__(structure, name, _decode(attribute))
        return structure
    return {"dict": dict, "list": list, "tuple": tuple}[kind](items)


@torch.compiler.disable(
    reason="The op is given a NumPy array, a Generator that the compiled function makes, or, before PyTorch 2.13, "
    "a closure, a comptime object of your own class, or a structure whose attributes it reads by computed names. "
    "Or it reads an array in a structure's attribute that is no field, or a value that the compiled function assigns."
)
def _outside(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


@torch.compiler.allow_in_graph
def _call(op: str, encoded: Encoded, chosen: str | Sequence[Any]) -> Any:
    args, kwargs, scope = _decode(encoded)
    drawing = random.rng(scope) if scope else contextlib.nullcontext()
    fields = json.loads(chosen) if chosen and isinstance(chosen, str) else chosen
    with drawing, options.using(options.Options(*fields) if fields else options.current()):
        return _outside(_pinned[op], args, kwargs)


def call(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    inner = options.SCOPE.compiled.value
    chosen = _live.options if inner is None else _fields(inner)
    scope = random.SCOPE.compiled.value
    if scope is None and _live.drawing:  # read for its guard: the graph draws from the scope in which it runs
        pass
    handle, attributes = _pin(op._handle), ""
    while True:  # an attribute may hold a function, which reads more of them
        encoder = _Encoder(attributes)
        encoded = encoder.encode((args, kwargs, scope))
        handles = " ".join(encoder.handles)
        if not handles or (found := _attributes(handle, handles)) == attributes:
            break
        attributes = found
    if encoder.obstacles or _is_overwritten(handle, handles):
        return _outside(op, args, kwargs)
    results = _call(handle, encoded, chosen)
    if not getattr(_live, _watch(handle, handles)):
        raise ArgumentError(f"A value that {op.__name__} reads changed while it was compiled. Call it again.")
    return results


@torch.compiler.allow_in_graph
def _check_apart(targets: Sequence[torch.Tensor]) -> None:
    check_apart(adapter_module("torch").ADAPTER, [("A target", target) for target in targets])


def write(op: Any, targets: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`op.into(*targets)(*args, **kwargs)`, as a call and copies that the compiler can see."""
    outputs = call(op, args, kwargs)
    results = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if len(targets) != len(results):
        raise ArgumentError(f"The op has {len(results)} outputs, and into is given {len(targets)}.")
    _check_apart([target for target in targets if target is not None])
    for number, (target, result) in enumerate(zip(targets, results)):
        if target is not None:
            if (target.dtype, target.shape, target.device) != (result.dtype, result.shape, result.device):
                raise ArgumentError(f"Target {number} must have the dtype, the shape and the device of its output.")
            results[number] = target.copy_(result)
    return tuple(results) if isinstance(outputs, tuple) else results[0]
