"""Finds the Python values that a spec may read, beside the arguments that binding takes apart.

The survey starts at the spec's function and at the objects among its arguments. It follows each chain in a function's
code, such as `settings.gain`. What a chain ends in may be passed anywhere, so it is opened: all the items of a
container, the code of a function, and each attribute that any of the surveyed code names. Libraries' code is not read.
"""

import collections
import contextvars
import enum
import functools
import importlib.util
import inspect
import operator
import os
import random
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.language import bytecode
from opgen.language.bytecode import Step
from opgen.language.reads import (
    ARRAY_LIBRARIES,
    COLLECTIONS,
    MISSING,
    WRAPPERS,
    Read,
    attribute,
    cached_objects,
    called,
    contents,
    context_value,
    data,
    entry,
    is_array,
    is_atom,
    item,
    lacks,
    own,
    public_names,
    variables_of,
)
from opgen.support import containers

_LIBRARIES = frozenset({*ARRAY_LIBRARIES, "jax", "jaxlib", "autograd", "ml_dtypes", "scipy", "sympy", "opgen"})
_TORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson")
_TORCH_SETTINGS = ("get_default_dtype", "get_float32_matmul_precision", "are_deterministic_algorithms_enabled")
_CACHED_FUNCTION = type(functools.cache(print))
_STANDARD_FOLDER = os.path.dirname(inspect.__file__)

# What Python and its libraries call without the spec's code naming it.
_OPERATORS = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_PROTOCOLS = ("call", "get", "getattr", "getattribute", "getitem", "missing", "iter", "next", "len", "contains")
_CONVERSIONS = ("bool", "int", "float", "index", "neg", "abs", "invert", "enter", "exit", "eq", "lt", "le", "gt", "ge")
_IMPLICIT = frozenset(
    {f"__{name}__" for name in (*_PROTOCOLS, *_CONVERSIONS, *_OPERATORS, *(f"r{name}" for name in _OPERATORS))}
    | {"forward"}
)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


def _is_getter(value: Any) -> bool:
    """Whether a library's callable takes no argument, and gives a value that may change."""
    torch = sys.modules.get("torch")
    return isinstance(value, weakref.ref) or any(value is getattr(torch, name, MISSING) for name in _TORCH_SETTINGS)


def _generator_of(value: Any) -> Any:
    """The random generator that `value` is, or that it draws from as a function of PyTorch's; else None."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, types.BuiltinFunctionType) and value.__module__ == "torch":
        return torch.default_generator if value.__name__.startswith(_TORCH_DRAWS) else None
    kinds = (random.Random, np.random.RandomState, np.random.Generator, getattr(torch, "Generator", ()))
    return value if isinstance(value, kinds) and not isinstance(value, random.SystemRandom) else None


class Held(NamedTuple):
    """An object among a call's arguments. Of a structure, a list or a dict, binding has read the fields or items."""

    value: Any
    taken_apart: bool


@functools.lru_cache(maxsize=4096)
def is_library_module(module: str, specs: str = "opgen.specs") -> bool:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:  # unless a module of the user's has taken the name
        return (getattr(sys.modules.get(top), "__file__", None) or _STANDARD_FOLDER).startswith(_STANDARD_FOLDER)
    return top in _LIBRARIES and not f"{module}.".startswith(f"{specs}.")


class Survey:
    """The reads of `function` and of the `held` objects, in an order that depends on the code and the values alone.

    With no function, only the objects' own state is read: no global, module or class. `names` are attributes that other
    code reads, with "*" for all. Of opgen's modules, only those in `specs` count as the user's code.
    """

    def __init__(
        self, function: Any, held: Sequence[Held], names: Collection[str] = (), specs: str = "opgen.specs"
    ) -> None:
        self.names, self._specs, self._whole = {*names, *_IMPLICIT}, specs, function is not None
        count = 0
        while count != len(self.names):  # code that is found late may name an attribute of an object found early
            count = len(self.names)
            self._start(function, held)

    def _start(self, function: Any, held: Sequence[Held]) -> None:
        self.reads: list[Read] = []
        self.generators: list[Any] = []
        self.stored: set[str] = set()
        self.mutates = False
        self._seen: dict[tuple[Any, ...], Any] = {}
        self._pending: collections.deque[tuple[Any, bool]] = collections.deque()
        self._shared = True
        self._visit(function)
        self._shared = False
        for value, taken_apart in held:
            if taken_apart:
                self._open_instance(value, containers.field_names(type(value)) or ())
            else:
                self._visit(value)
        while self._pending:
            value, self._shared = self._pending.popleft()
            self._open(value)

    def is_library(self, value: Any) -> bool:
        """Whether a module, a class or a function is a library's."""
        if isinstance(value, types.FunctionType):
            module = value.__globals__.get("__name__")
        else:
            module = value.__module__ if isinstance(value, type) else variables_of(value).get("__name__")
        return is_library_module(str(module), self._specs)

    def may_write(self, read: Read) -> bool:
        """Whether the surveyed code may itself change what `read` gives."""
        in_container = not read.name and self.mutates
        return in_container or read.name in self.stored or read.value is MISSING or not read.portable

    def _read(self, get: Any, owner: Any, key: Any, name: str = "", portable: bool = True) -> Any:
        value = get(owner, key)
        if self._first(owner, get, key):
            self.reads.append(Read(get, owner, key, value, name, self._shared, portable))
        return value

    def _first(self, owner: Any, *what: Any) -> bool:
        count = len(self._seen)
        self._seen[id(owner), self._shared, *what] = owner
        return len(self._seen) > count

    def _visit(self, value: Any) -> None:
        if type(value) is str:
            if value.isupper():  # it may name a variable of the environment
                self.names.add(value)
        elif not is_atom(value) and value is not MISSING:
            shared = self._shared or isinstance(value, type | types.ModuleType | enum.Enum)
            if (self._whole or not shared) and self._first(value):
                self._pending.append((value, shared))

    def _open(self, value: Any) -> None:
        if (generator := _generator_of(value)) is not None:
            self.generators.append(generator)
        if isinstance(value, _CACHED_FUNCTION) and cached_objects(value, None):
            for result in self._read(cached_objects, value, None, portable=False):
                self._visit(result)
        if _is_getter(value):
            self._visit(self._read(called, value, None))
        elif wrapped := next((names for cls, names in WRAPPERS.items() if isinstance(value, cls)), None):
            for name in wrapped:
                self._visit(self._read(attribute, value, name, name))
        elif isinstance(value, types.FunctionType):
            self._open_function(value)
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            if not isinstance(value.__self__, types.ModuleType):
                self._visit(self._read(attribute, value, "__self__"))
        elif isinstance(value, types.ModuleType):
            self._open_variables(value, every=not self.is_library(value))
        elif isinstance(value, enum.EnumType):
            self._open_collection(value)
            self._open_class(value)
        elif isinstance(value, type):
            self._open_class(value, _CONSTRUCTORS)
            self._open_class(type(value))
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self.names.add("*")
        elif value is os.environ:
            for name in sorted(filter(str.isupper, self.names)):
                self._read(entry, value, name)
        elif isinstance(value, contextvars.ContextVar):
            self._visit(self._read(context_value, value, None))
        elif is_array(value):
            self._read(data, value, None)
        else:
            if isinstance(value, COLLECTIONS):
                self._open_collection(value)
            self._open_instance(value)

    def _open_collection(self, collection: Any) -> None:
        members = self._read(contents, collection, None)
        for member in sorted(members, key=repr) if isinstance(collection, set | frozenset) else members:
            self._visit(member)

    def _open_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if self.is_library(function):
            if function is os.getenv:
                self._visit(os.environ)
            elif not self._open_wrapper(function):
                for name, cell in cells.items():
                    self._visit(self._read(attribute, cell, "cell_contents", name))
            return
        found = bytecode.uses(self._read(attribute, function, "__code__", "__code__"))
        self.names |= found.names | ({"*"} if found.reflects else set())
        self.stored |= found.stored
        self.mutates |= found.mutates
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._visit(self._read(attribute, function, name, name))
        if vars(function):
            self._open_variables(function)
        shared = self._shared
        for is_global, root, steps in found.chains:
            self._shared = shared or is_global
            if not is_global:
                self._follow(self._read(attribute, cells[root], "cell_contents", root), steps)
            elif self._whole and root in ("globals", "eval"):
                self._open_globals(function.__globals__)
            elif self._whole:
                self._follow(self._read(entry, function.__globals__, root, root, not root.startswith("__")), steps)
        self._shared = shared
        for name in found.imports:
            package = function.__globals__.get("__package__")
            if package or not name.startswith("."):
                self._visit(sys.modules.get(importlib.util.resolve_name(name, package)))
                self._visit(sys.modules.get(name.partition(".")[0]))

    def _open_globals(self, scope: dict[str, Any]) -> None:
        """`globals()` and `eval` may be asked for any number or function."""
        for name, value in sorted(scope.items()):
            if name in self.names or (not name.startswith("_") and (is_atom(value) or inspect.isfunction(value))):
                self._visit(self._read(entry, scope, name, name))

    def _open_wrapper(self, value: Any) -> bool:
        """Opens what a library's decorator wraps, as an op does its spec. False if `value` is no such thing."""
        if own(value, "__wrapped__") is MISSING:
            return False
        self._visit(self._read(own, value, "__wrapped__", "__wrapped__"))
        if own(value, "registry") is not MISSING:  # of functools.singledispatch
            self._visit(self._read(own, value, "registry", "registry"))
        return True

    def _wanted(self, names: Iterable[str], every: bool = True) -> list[str]:
        every = every and "*" in self.names
        return sorted(n for n in names if n in self.names or (every and type(n) is str and not n.startswith("__")))

    def _open_variables(self, owner: Any, skipped: Collection[str] = (), every: bool = True) -> None:
        variables = variables_of(owner)
        portable = not (isinstance(owner, types.ModuleType) and self.is_library(owner))
        for name in self._wanted(list(variables), every):
            if name not in skipped and not _is_generated(owner, name):
                value = self._read(own, owner, name, name, portable)
                if portable or not isinstance(value, types.ModuleType):
                    self._visit(value)
        if self._shared and portable:
            self._read(lacks, owner, frozenset(self.names.difference(variables)), portable=False)
            if "*" in self.names:
                self._read(public_names, owner, None, portable=False)

    def _open_class(self, cls: type, implicit: Sequence[str] = ()) -> None:
        shared, self._shared = self._shared, True
        for base in cls.__mro__ if self._whole else ():
            if not self.is_library(base) and self._first(base, "class", implicit):
                self._open_variables(base)
                for name in implicit:
                    if name in vars(base) and not _is_generated(base, name):
                        self._visit(self._read(own, base, name, name))
                for member in vars(base).get("__dataclass_fields__", {}).values() if implicit else ():
                    self._visit(member.default_factory if callable(member.default_factory) else None)
        self._shared = shared

    def _open_instance(self, value: Any, fields: Collection[str] = ()) -> None:
        cls: type = type(value)
        library = self.is_library(cls)
        if library and self._open_wrapper(value):
            return
        if isinstance(value, enum.Enum):
            self._visit(self._read(own, value, "_value_", "_value_"))
        if cls.__dictoffset__ or variables_of(value) or cls.__name__ in _NAMESPACES:
            self._open_variables(value, fields)
        if cls.__module__ in ("ctypes", "multiprocessing.sharedctypes") and "value" in self.names:
            self._read(attribute, value, "value", "value")
        if not library:
            for name in self._wanted(slots(cls)):
                if name not in fields:
                    self._visit(self._read(attribute, value, name, name))
            self._open_class(cls)
        elif isinstance(value, collections.defaultdict):
            self._visit(self._read(attribute, value, "default_factory", "default_factory"))
        else:  # its methods, which are not surveyed, may read any of its variables
            for name, member in list(variables_of(value).items()) if cls.__name__ not in _NAMESPACES else ():
                if is_atom(member) or is_array(member) or isinstance(member, types.FunctionType):
                    self._visit(self._read(own, value, name, name, not name.startswith("_")))
        for store in ("_parameters", "_buffers", "_modules"):  # where a torch.nn.Module keeps attributes
            if type(members := own(value, store)) is dict:
                for name in sorted(self._wanted(members) + list(filter(str.isdigit, members))):
                    self._visit(self._read(entry, members, name, name))

    def _follow(self, value: Any, steps: Sequence[Step]) -> None:
        for place, (kind, key) in enumerate(steps):
            if isinstance(value, types.ModuleType) and value.__name__ == "opgen":
                return  # the vocabulary
            if kind == "attribute" and type(value) in (list, set) and key in ("append", "add", "extend"):
                return  # it is only written
            following = self._attribute(value, key) if kind == "attribute" else self._item(value, key)
            if following is _STUCK:
                self.names.update(key if kind != "get" else "get" for kind, key in steps[place:] if type(key) is str)
                break
            value = following
        self._visit(value)

    def _item(self, owner: Any, key: Any) -> Any:
        if type(owner) in (dict, collections.OrderedDict, types.MappingProxyType) or owner is os.environ:
            return self._read(entry, owner, key)
        if type(key) is int and (type(owner) in (list, tuple) or (type(owner) is np.ndarray and owner.ndim == 1)):
            return self._read(item, owner, key)
        return _STUCK

    def _attribute(self, owner: Any, name: str) -> Any:
        """The value of a plain attribute. Any other, such as a method or a property, may read all of `owner`."""
        if is_array(owner):
            return self._read(attribute, owner, name, name) if name in ("shape", "ndim", "dtype") else _STUCK
        if isinstance(owner, types.ModuleType):
            if not self._whole:
                return MISSING
            self._shared = True
            if name not in vars(owner):
                attribute(owner, name)  # a lazy module makes it now
            found = self._read(entry, vars(owner), name, name)
            return _STUCK if found is MISSING else found
        if isinstance(owner, type):
            return self._class_attribute(owner, name)
        cls: type = type(owner)
        if is_atom(owner) or not _plain_lookup(cls, name):
            return _STUCK
        if name in slots(cls):
            return self._read(attribute, owner, name, name)
        return _STUCK if own(owner, name) is MISSING else self._read(own, owner, name, name)

    def _class_attribute(self, cls: type, name: str) -> Any:
        if not self._whole:
            return MISSING
        self._shared = True
        if isinstance(cls, enum.EnumType):
            return self._read(attribute, cls, name, name) if name in cls.__members__ else _STUCK
        found = (self._read(own, base, name, name) for base in cls.__mro__ if not self.is_library(base))
        value = next((each for each in found if each is not MISSING), _STUCK)
        plain = isinstance(value, types.FunctionType | staticmethod) or not hasattr(type(value), "__get__")
        return value if plain else _STUCK


_STUCK = object()
_NAMESPACES = ("SimpleNamespace", "Namespace", "_local")


def _plain_lookup(cls: type, name: str) -> bool:
    """Whether no code runs to give this attribute of an instance that has it."""
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    computed = hasattr(type(found), "__set__") and not isinstance(found, types.MemberDescriptorType)
    return not computed and not isinstance(cls.__getattribute__, types.FunctionType)


@functools.lru_cache(maxsize=1024)
def slots(cls: type) -> frozenset[str]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return frozenset(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _is_generated(owner: Any, name: str) -> bool:
    """Whether it is an attribute that Python writes for a structure or an enum, differently in each version."""
    member = own(owner, name)
    if isinstance(owner, enum.Enum | enum.EnumType):
        reserved = name.startswith("_") and name.endswith("_") and not isinstance(member, types.FunctionType)
        return reserved or name in getattr(owner, "__members__", ())
    if not isinstance(owner, type) or containers.field_names(owner) is None:
        return False
    function = member.__func__ if isinstance(member, staticmethod) else member
    written = isinstance(function, types.FunctionType) and function.__code__.co_filename == "<string>"
    return written and name in ("__new__", "__init__", "__eq__", "__lt__", "__le__", "__gt__", "__ge__")
