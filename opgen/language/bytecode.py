"""What a function's code may read from outside itself, found in its bytecode."""

import dis
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_FILLERS = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")

# Functions and attributes that read attributes which the code does not name.
_REFLECTIVE = frozenset(
    {"getattr", "hasattr", "vars", "dir", "eval", "__dict__", "asdict", "astuple", "replace", "attrgetter"}
)
_MUTATORS = frozenset({"append", "add", "extend", "insert", "update", "setdefault", "pop", "clear", "setattr"})


class Step(NamedTuple):
    kind: str  # "attribute", "item", or "get" for a mapping's method of that name
    key: Any


class Chain(NamedTuple):
    """A variable, and the attributes and constant subscripts that follow it at once, as in `settings.gains["low"]`."""

    is_global: bool  # or else a variable of an enclosing function
    root: str
    steps: tuple[Step, ...]


@dataclass
class Uses:
    chains: list[Chain] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)  # a relative one starts with its dots
    names: set[str] = field(default_factory=set)  # attributes of anything else, and strings that may name one
    stored: set[str] = field(default_factory=set)  # the variables and attributes that it assigns
    reflects: bool = False  # it may read any attribute
    mutates: bool = False  # it may change a container


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> Uses:
    """Covers the functions that are defined inside. The order does not depend on the version of Python."""
    found = Uses()
    _scan(code, set(code.co_freevars), found)
    found.chains, found.imports = sorted(set(found.chains), key=ascii), sorted(set(found.imports))
    found.reflects |= not _REFLECTIVE.isdisjoint(found.names)
    return found


def _scan(code: CodeType, free: set[str], found: Uses) -> None:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _scan(inner, free.intersection(inner.co_freevars), found)
    found.mutates |= not _MUTATORS.isdisjoint(code.co_names)
    program, place = list(_instructions(code)), 0
    while place < len(program):
        name, value = program[place]
        place += 1
        if name in _GLOBALS or (name in _CELLS and value in free):
            steps, place = _steps(program, place)
            found.chains.append(Chain(name in _GLOBALS, value, steps))
            if value in ("getattr", "hasattr"):
                found.reflects |= not _names_its_attribute(program[place:])
            else:
                found.reflects |= not _REFLECTIVE.isdisjoint([value, *(step.key for step in steps)])
        elif name in (*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            found.names.add(value)
        elif name in _CONSTANTS:
            constants = value if isinstance(value, tuple) else (value,)
            found.names.update(text for text in constants if isinstance(text, str) and text.isidentifier())
        elif name == "IMPORT_NAME":
            found.imports.append("." * program[place - 3][1] + value)
        elif name == "MATCH_CLASS" and value:
            found.reflects = True
        elif name in _STORES:
            found.stored.add(value)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            found.mutates = True


Instruction = tuple[str, Any]


def _instructions(code: CodeType) -> Iterator[Instruction]:
    """Each name and argument. A mark stands where branches join, since a chain ends there."""
    for instruction in dis.get_instructions(code):
        if instruction.is_jump_target:
            yield "JOIN", None
        if instruction.opname == "BINARY_OP" and instruction.argrepr == "[]":
            yield "BINARY_SUBSCR", None
        elif instruction.opname not in _FILLERS:
            yield "LOAD_CONST" if instruction.opname in _CONSTANTS else instruction.opname, instruction.argval


def _steps(program: Sequence[Instruction], place: int) -> tuple[tuple[Step, ...], int]:
    """The steps that start at `place`, and the place after them."""
    steps: list[Step] = []
    while True:
        (name, value), *following = program[place : place + 4]
        kinds = [kind for kind, _ in following]
        if name in _ATTRIBUTES and value == "get" and _calls_with_constants(following):
            return (*steps, Step("get", following[0][1])), place + 1
        if name in _ATTRIBUTES:
            steps.append(Step("attribute", value))
            place += 1
        elif name == "LOAD_CONST" and kinds[:1] == ["BINARY_SUBSCR"] and isinstance(value, str | int):
            steps.append(Step("item", value))
            place += 2
        else:
            return tuple(steps), place


def _calls_with_constants(program: Sequence[Instruction]) -> bool:
    count = next((place for place, (name, _) in enumerate(program) if name != "LOAD_CONST"), 0)
    return count > 0 and program[count] == ("CALL", count) and isinstance(program[0][1], str | int)


def _names_its_attribute(arguments: Sequence[Instruction]) -> bool:
    """Whether the arguments of a `getattr` are a variable or its attribute, then a string, then perhaps a constant."""
    rest = [(name, value) for name, value in arguments[1:12] if name not in _ATTRIBUTES]
    constants = next((place for place, (name, _) in enumerate(rest) if name != "LOAD_CONST"), 0)
    return constants > 0 and rest[constants] == ("CALL", constants + 1)
