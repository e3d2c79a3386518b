"""Turns any name that a user wrote into a C++ identifier that clashes with nothing, and any text into a comment."""

import re
import unicodedata
from collections.abc import Iterable

from opgen.emit import helpers

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq
"""
# What kernels call, and the lower-case macros of the headers that nvcc and g++ include unasked.
_BUILT_IN = """
    threadIdx blockIdx blockDim gridDim warpSize min max abs fabs exp exp2 expm1 log log2 log1p sqrt rsqrt tanh erf erfc
    sin cos floor ceil rint pow fma simt main linux unix errno stdin stdout stderr assert offsetof alloca
    math_errhandling i386 major minor tan asin acos atan atan2 hypot sinh cosh lgamma
"""
RESERVED = frozenset(f"{_KEYWORDS} {_BUILT_IN} {' '.join(f'{name}f' for name in _BUILT_IN.split())}".split())
LOOP_VARIABLES = ("i", "j", "k", *(f"i{number}" for number in range(3, 32)))


def identifier(text: str) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    spelled = "".join(c if c.isascii() else unicodedata.name(c, "x").split()[-1].lower() for c in letters)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
    if len(name) > 1 and (name[0].isupper() or name.startswith("cuda")):  # as macros are
        name = name.lower()
    return name if name[:1].isalpha() else f"v{name}"


def comment(text: str) -> str:
    """One line that cannot end its comment, continue it, or form a trigraph."""
    return re.sub(r"[^ -~]|\\", "?", " ".join(text.split())).replace("??", "?").replace("*/", "* /")


class Namer:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *LOOP_VARIABLES}
        self._counts: dict[str, int] = {}

    def __call__(self, hint: str) -> str:
        stem = identifier(hint)
        stem += "_" * (stem in RESERVED or stem in helpers.names() or stem in LOOP_VARIABLES)
        name = stem
        while name in self.taken or name in RESERVED or name in helpers.names():
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{self._counts[stem]}"
        self.taken.add(name)
        return name
