"""A hash of the user's code and values that a call's trace may read, which tells whether a shipped kernel fits it.

It is the same in every process, folder and version of Python. Nothing of opgen's own takes part but its names, so a new
release, which may expand `og.gelu` differently, still runs the kernels that a user has edited.
"""

import ast
import enum
import functools
import hashlib
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from opgen.language import annotations, reads
from opgen.language.reads import MISSING, Read
from opgen.language.survey import Survey
from opgen.runtime.binding import Arguments
from opgen.runtime.describe import without_address
from opgen.support import containers

_UNREAD = frozenset({"ctx", "kind", "type_comment", "decorator_list", "returns", "annotation"})
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def fingerprint(arguments: Arguments, specs: str) -> str:
    """`specs` is the package that holds the spec's module, under whatever name it was imported."""
    survey = Survey(arguments.spec.function, arguments.held, specs=specs)
    writer = _Writer(survey, specs)
    lines = [*_declarations(arguments), *(writer.text(held.value) for held in arguments.held)]
    lines += [writer.listed(held.value) for held in arguments.held if isinstance(held.value, dict)]  # their order
    lines += [writer.line(read) for read in survey.reads if read.portable and read.value is not MISSING]
    return hashlib.sha256(ascii(lines).encode()).hexdigest()[:32]


def _declarations(arguments: Arguments) -> Iterator[str]:
    """An annotation may come from another module, as any value may."""
    spec = arguments.spec
    declared: list[annotations.TensorType] = [*(given.type for given in arguments.given), *spec.output_types]
    yield from (f"{each.kind.__name__} {each.axes} {each.frozen} {each.like}" for each in declared)
    yield " ".join(sorted(spec.dynamic))
    yield from (f"static {axis}" for axis in sorted(spec.static))
    yield from (f"{number} {each.sizes} {each.when}" for number, each in enumerate(declared) if each.sizes or each.when)


class _Writer:
    """Writes reads as text. An object is its kind and a number, and the reads of it say what it holds."""

    def __init__(self, survey: Survey, specs: str) -> None:
        self._survey, self._specs = survey, specs
        self._numbers: dict[int, int] = {}

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(id(value), len(self._numbers))

    def line(self, read: Read) -> str:
        if read.get is reads.contents:
            unordered = isinstance(read.owner, set | frozenset)
            value = self.listed(sorted(read.value, key=repr) if unordered else read.value)
        elif read.key == "__code__":
            value = _code(read.owner)
        else:
            value = ascii(read.value) if read.get is reads.data else self.text(read.value)
        # Whether equal tuples are one object is up to Python's compiler.
        return f"{'' if type(read.owner) in (tuple, frozenset) else self._number(read.owner)} {read.key} {value}"

    def listed(self, values: Any) -> str:
        return f"({' '.join(map(self.text, values))})"

    def text(self, value: Any) -> str:
        cls = type(value)
        if isinstance(value, np.generic):
            return f"{value.dtype} {value.item()!a}"
        if reads.is_atom(value):
            return ascii(value)
        if cls in (tuple, frozenset):
            return self.listed(value if cls is tuple else sorted(value, key=repr))
        if isinstance(value, enum.Enum):
            return f"{cls.__name__}.{value.name}"
        if isinstance(value, PurePath):
            return value.name
        if isinstance(value, types.ModuleType):
            return f"{value.__name__ if self._survey.is_library(value) else 'module'} {self._number(value)}"
        if callable(value) and isinstance(name := reads.attribute(value, "__name__"), str):
            return f"{name} {self._number(value)}"
        if base := next((base for base in (int, float, str) if isinstance(value, base)), None):
            return f"{cls.__name__} {base.__repr__(value)!a} {self._number(value)}"
        opened = isinstance(value, (*reads.COLLECTIONS, types.SimpleNamespace)) or reads.is_array(value)
        compared = cls.__eq__ is not object.__eq__ and containers.field_names(cls) is None
        if cls.__module__.startswith("jax") and hasattr(value, "__array__"):
            return ascii(reads.data(np.asarray(value), None))
        if self._survey.is_library(cls) and not opened and (compared or cls.__module__ == "operator"):
            return without_address(repr(value)).replace(f"{self._specs}.", "")  # a Fraction, a dtype, an itemgetter
        return f"{cls.__name__} {self._number(value)}"


def _code(function: types.FunctionType) -> str:
    """A function's syntax, without its layout, comments and docstring. Its bytecode serves if its source is gone."""
    code, scope = function.__code__, function.__globals__
    try:
        source = scope["__loader__"].get_source(scope["__name__"])
        definitions, compiled = _parsed(source)
    except (AttributeError, ImportError, KeyError, SyntaxError, TypeError):
        return _bytecode(code)
    fitting = [node for node in definitions if _defines(node, code)] if code in compiled else []
    return _syntax(fitting[-1]) if fitting else _bytecode(code)


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> tuple[list[_Definition], set[types.CodeType]]:
    """A module's functions, outer ones first, and their code. A file may have changed since it was imported."""
    tree = ast.parse(source)
    codes = [compile(tree, "", "exec", dont_inherit=True)]
    for code in codes:
        codes += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [node for node in ast.walk(tree) if isinstance(node, _Definition)], set(codes)


def _defines(node: _Definition, code: types.CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first = min(each.lineno for each in (node, *node.decorator_list))
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    body = node.body  # a line may have several lambdas, and one's last operation spans its body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
    inside = all(start <= first and last <= end for first, last in spans if first != (node.lineno, node.col_offset))
    return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and inside


def _syntax(node: Any) -> str:
    """Unlike `ast.dump`, it leaves out the empty fields that each version of Python adds."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in sorted(vars(node).items()) if name in node._fields)
        kept = (f"{name}={_syntax(value)}" for name, value in fields if name not in _UNREAD and value not in (None, []))
        return f"{type(node).__name__}({' '.join(kept)})"
    if isinstance(node, list):
        strings = [each for each in node if isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)]
        return f"[{' '.join(_syntax(each) for each in node if each not in strings)}]"
    return ascii(node)


def _bytecode(code: types.CodeType) -> str:
    constants = [_bytecode(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return ascii((code.co_code, constants, code.co_names))
