"""The source of a spec and of the functions that it called, and the statements of it that each name comes from."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from opgen.inspection.signatures import Bound
from opgen.ir.naming import candidates
from opgen.language.origins import Line

Statements = frozenset[int]  # each by the number, in the whole listing, of its first row


@dataclass(frozen=True)
class Function:
    """`statements` has, for each line, the statement or the parameter that it is part of."""

    file: str
    first: int
    text: str
    statements: list[int]

    def statement(self, file: str, line: int) -> int | None:
        inside = file == self.file and 0 <= line - self.first < len(self.statements)
        return self.statements[line - self.first] if inside else None

    @property
    def title(self) -> str:
        return Path(self.file).name


class Listing:
    """`functions` is empty for a spec whose source Python does not have, as at its own prompt."""

    def __init__(self, bound: Bound) -> None:
        origins, code = bound.match.trace.origins, inspect.unwrap(bound.arguments.spec.function).__code__
        named, required = origins.by_name(), [origins.of(node) for node in origins.requires]
        ran = {code for lines in (*named.values(), *required) for code, _ in lines}
        self.functions: list[Function] = []
        trees = [self._add(each) for each in (code, *sorted(ran, key=lambda c: (c.co_filename, c.co_firstlineno)))]
        self.names = {name: self._statements(lines) for name, lines in named.items()}
        self.requires = [self._statements(lines) for lines, node in zip(required, origins.requires) if not node.on_host]
        for node, lines in zip(origins.requires, required):  # by the name that the compiler makes up for it
            self.names.setdefault(candidates(node, origins.names)[0], self._statements(lines))
        self.names.setdefault("valid", frozenset().union(*self.requires))
        if isinstance(tree := trees[0], ast.FunctionDef):
            self._add_interface(bound, tree)

    def _add(self, code: CodeType) -> ast.stmt | None:
        if any(function.statement(code.co_filename, code.co_firstlineno) is not None for function in self.functions):
            return None
        try:
            lines, first = inspect.getsourcelines(code)
        except OSError:
            return None
        text, start = textwrap.dedent("".join(lines)), sum(len(function.statements) for function in self.functions)
        statements = list(range(start, start + len(lines)))
        tree = _parse(text)
        for node in ast.walk(tree) if tree else ():
            if isinstance(node, ast.stmt | ast.arg) and not hasattr(node, "body"):
                for line in range(node.lineno, node.end_lineno or 0):
                    statements[line] = statements[node.lineno - 1]
        self.functions.append(Function(code.co_filename, first, text, statements))
        return tree

    def _statements(self, lines: Iterable[Line]) -> Statements:
        found = (function.statement(code.co_filename, line) for code, line in lines for function in self.functions)
        return frozenset(statement for statement in found if statement is not None)

    def _add_interface(self, bound: Bound, tree: ast.FunctionDef) -> None:
        """Each input comes from its parameter's line, and each output also from the `return`, if there is just one."""
        function, statements = bound.match.function, self.functions[0].statements
        parameters = {node.arg: statements[node.lineno - 1] for node in ast.walk(tree.args) if type(node) is ast.arg}
        returns = [statements[node.lineno - 1] for node in _own_statements(tree) if isinstance(node, ast.Return)]
        for name in (*(port.name for port in function.inputs), *function.scalars):
            if (parameter := name.replace("[", ".").partition(".")[0]) in parameters:
                self.names[name] = self.names.get(name, frozenset()) | {parameters[parameter]}
        for port in function.outputs if len(returns) == 1 else ():
            self.names[port.name] = self.names.get(port.name, frozenset()) | {returns[0]}


def _parse(text: str) -> ast.stmt | None:
    """The lines of a lambda, or of an indented function with a string at the margin, may not parse by themselves."""
    try:
        return ast.parse(text).body[0]
    except SyntaxError:
        return None


def _own_statements(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.expr):
            yield child
            yield from _own_statements(child)
