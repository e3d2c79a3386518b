"""Finds the Python values that a spec may read, beside the arguments that binding takes apart.

The survey starts at the spec's function and at the objects among its arguments. It follows each chain in a function's
code, such as `settings.gain`. What a chain ends in may be passed anywhere, so it is opened: all the items of a
container, the code of a function, and each attribute that any of the surveyed code names. Libraries' code is not read.
"""

import array
import collections
import contextvars
import enum
import functools
import gc
import importlib.util
import inspect
import operator
import os
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opgen.language import bytecode
from opgen.language.bytecode import Step
from opgen.support import containers

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
COLLECTIONS = (list, tuple, set, frozenset, collections.deque, Mapping, collections.UserList, array.array, bytearray)

_ARRAY_LIBRARIES = ("numpy", "torch", "cupy")  # whose arrays can change in place
_LIBRARIES = frozenset({*_ARRAY_LIBRARIES, "jax", "jaxlib", "autograd", "ml_dtypes", "scipy", "sympy", "opgen"})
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

# The attributes through which Python's own wrappers call a function.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING = _Missing.MISSING


def entry(owner: Any, key: Any) -> Any:
    return owner.get(key, MISSING)


def own(owner: Any, name: str) -> Any:
    return _variables(owner).get(name, MISSING)


def attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except Exception:  # an empty cell raises ValueError, and a user's `__getattr__` anything
        return MISSING


def item(owner: Any, index: int) -> Any:
    return owner[index] if -len(owner) <= index < len(owner) else MISSING


def lacks(owner: Any, names: frozenset[str]) -> bool:
    return _variables(owner).keys().isdisjoint(names)


def public_names(owner: Any, _: None) -> tuple[str, ...]:
    return tuple([name for name in _variables(owner) if name[:2] != "__"])


def contents(owner: Any, _: None) -> tuple[Any, ...]:
    return (*owner.keys(), *owner.values()) if isinstance(owner, (dict, Mapping)) else tuple(owner)


def data(owner: Any, _: None) -> tuple[Any, ...]:
    """An array's dtype, shape and elements. Reading a tensor on a device would wait for it, so its version serves."""
    if hasattr(owner, "tobytes"):
        elements = owner.tobytes()
    elif type(owner).__name__ in ("Tensor", "Parameter") and owner.is_cpu and owner.numel() <= 4096:
        elements = repr(owner.tolist())
    else:
        elements = attribute(owner, "_version")
    return str(owner.dtype), tuple(owner.shape), elements


def context_value(variable: contextvars.ContextVar[Any], _: None) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def called(getter: Any, _: None) -> Any:
    return getter()


def cached_objects(function: Any, _: None) -> tuple[Any, ...]:
    """The mutable results that `functools.lru_cache` holds, such as a configuration. Only the collector lists them."""
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    tables = [each for each in held if type(each) is dict and each]
    if function.cache_parameters()["maxsize"] is None:
        held = [result for table in tables for result in table.values()]
    else:  # the results stand beside a table of links
        links = [id(table) for table in tables if type(next(iter(table.values()))).__name__ == "_lru_list_elem"]
        held = [each for each in held if id(each) not in links and function.cache_info().currsize]
    mutable = (x for x in held if isinstance(x, dict | list | set) or _variables(x) or hasattr(x, "__slots__"))
    return tuple(sorted((x for x in mutable if not isinstance(x, type | tuple | types.FunctionType)), key=id))


def _is_getter(value: Any) -> bool:
    """Whether a library's callable takes no argument, and gives a value that may change."""
    torch = sys.modules.get("torch")
    return isinstance(value, weakref.ref) or any(value is getattr(torch, name, MISSING) for name in _TORCH_SETTINGS)


def _variables(owner: Any) -> Mapping[str, Any]:
    try:
        return vars(owner)
    except Exception:  # it has none, and a user's `__getattr__` may say so in any way
        return {}


def is_atom(value: Any) -> bool:
    return type(value) in ATOMS or isinstance(value, np.generic)


def is_array(value: Any) -> bool:
    cls: type = type(value)
    return _is_array_class(cls)


@functools.lru_cache(maxsize=1024)
def _is_array_class(cls: type) -> bool:
    return any(c.__name__ in ("ndarray", "Tensor") and c.__module__ in _ARRAY_LIBRARIES for c in cls.__mro__)


def _generator_of(value: Any) -> Any:
    """The random generator that `value` is, or that it draws from as a function of PyTorch's; else None."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, types.BuiltinFunctionType) and value.__module__ == "torch":
        return torch.default_generator if value.__name__.startswith(_TORCH_DRAWS) else None
    kinds = (random.Random, np.random.RandomState, np.random.Generator, getattr(torch, "Generator", ()))
    return value if isinstance(value, kinds) and not isinstance(value, random.SystemRandom) else None


def same(a: Any, b: Any) -> bool:
    """Whether a spec cannot tell two values apart: 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    if type(a) in (str, bytes, int, types.MethodType):
        return a == b
    return a.tobytes() == b.tobytes() if isinstance(a, np.generic) else is_atom(a) and repr(a) == repr(b)


class Read(NamedTuple):
    """`get(owner, key)` gave `value`."""

    get: Callable[[Any, Any], Any]
    owner: Any
    key: Any
    value: Any
    name: str  # of the variable or the attribute; empty for a container's items
    shared: bool  # every call reaches it, and not only one that is given a certain object
    portable: bool  # it is the user's value, which no version of Python or of a library decides

    @property
    def can_change(self) -> bool:
        if self.get is contents:
            return type(self.owner) not in (tuple, frozenset) and not isinstance(self.owner, enum.EnumType)
        if isinstance(self.owner, enum.Enum | enum.EnumType):
            return self.key != "_value_" and not isinstance(self.value, enum.Enum)
        return type(self.owner) is not tuple and type(self.owner) not in _WRAPPERS

    def holds(self) -> bool:
        return same(self.get(self.owner, self.key), self.value)

    def again(self) -> "Read":
        return self._replace(value=self.get(self.owner, self.key))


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
            module = value.__module__ if isinstance(value, type) else _variables(value).get("__name__")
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
        elif wrapped := next((names for cls, names in _WRAPPERS.items() if isinstance(value, cls)), None):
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
        variables = _variables(owner)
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
        if cls.__dictoffset__ or _variables(value) or cls.__name__ in _NAMESPACES:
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
            for name, member in list(_variables(value).items()) if cls.__name__ not in _NAMESPACES else ():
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
