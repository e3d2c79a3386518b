"""Gives variables C++ identifiers that clash with nothing, and turns any text into a comment."""

import re
from collections.abc import Iterable, Sequence

from opgen.emit import helpers
from opgen.ir.naming import first_free, identifier
from opgen.lower.expressions import BLOCK, THREAD, Var
from opgen.lower.statements import Declare, For, If, KernelCode, Statement

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq
"""
# CUDA's variables, and the lower-case macros of the headers that nvcc and g++ include unasked.
_BUILT_IN = """
    threadIdx blockIdx blockDim gridDim warpSize sets simt main linux unix errno stdin stdout stderr assert offsetof
    alloca math_errhandling i386 major minor
"""
RESERVED = frozenset(f"{_KEYWORDS} {_BUILT_IN}".split())


def comment(text: str) -> str:
    """One line that cannot end its comment, continue it, or form a trigraph."""
    return re.sub(r"[^ -~]|\\", "?", " ".join(text.split())).replace("??", "?").replace("*/", "* /")


def name_variables(kernel: KernelCode, functions: Iterable[str]) -> dict[Var, str]:
    """No variable hides another, or one of the `functions` that the kernel calls."""
    names = {THREAD: THREAD.names[0], BLOCK: BLOCK.names[0]}
    reserved = {*RESERVED, *functions, *helpers.types()}

    def name(var: Var, taken: set[str]) -> None:
        spelled = (identifier(hint) for hint in var.names)
        names[var] = first_free((f"{word}_" if word in reserved else word for word in spelled), taken)
        taken.add(names[var])

    def scope(body: Sequence[Statement], taken: set[str]) -> None:
        for statement in body:
            if isinstance(statement, Declare):
                name(statement.var, taken)
            elif isinstance(statement, If | For):
                inner = set(taken)
                if isinstance(statement, For):
                    name(statement.var, inner)
                scope(statement.body, inner)

    outermost: set[str] = set()
    for var in (*(parameter.var for parameter in kernel.parameters), *(array.var for array in kernel.shared)):
        name(var, outermost)
    scope(kernel.body, outermost)
    for column in kernel.columns:
        if column.var not in names:
            name(column.var, outermost)
    return names
