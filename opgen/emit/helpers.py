"""Picks, from `templates/cuda/*.cuh`, the device helpers that a text uses.

A line `//@ a b` starts a helper that is needed wherever `a` or `b` is used. With `//@ a & c`, `c` must be used too.
"""

import functools
import importlib.resources
import re
from collections.abc import Iterable
from typing import NamedTuple

# Each may use those before it. Files that are not listed come last.
_ORDER = ("memory.cuh", "math.cuh", "float8.cuh", "ragged.cuh")
_FUNCTION = re.compile(r"^((?:template <.*>\s)?DEVICE [^{]*?\)) \{", re.MULTILINE)


class Helper(NamedTuple):
    provides: frozenset[str]
    only_with: frozenset[str]
    uses: frozenset[str]
    text: str

    @property
    def is_function(self) -> bool:
        """Anything else is a macro or a type, which must be complete before a kernel uses it."""
        return not re.search(r"^(#define|(template <.*> )?struct) ", self.text, re.MULTILINE)

    @property
    def prototypes(self) -> list[str]:
        return [f"{found[1]};" for found in _FUNCTION.finditer(self.text)]

    @property
    def after_prototypes(self) -> str:
        """C++ lets only one declaration give default arguments."""
        return _FUNCTION.sub(lambda found: re.sub(r" = ~?\w+(?=[,>)])", "", found[0]), self.text)


def words(code: str) -> set[str]:
    """The identifiers of some C++, without those in comments and strings."""
    found = set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r'//.*|"[^"]*"', "", code)))
    return found | ({"float"} if re.search(r"\d\.\d*f\b", code) else set())


@functools.cache
def _helpers() -> list[Helper]:
    folder = importlib.resources.files("opgen.templates") / "cuda"
    names = sorted(file.name for file in folder.iterdir() if file.name.endswith(".cuh"))
    found = []
    for name in dict.fromkeys((*_ORDER, *names)):
        _, *parts = re.split(r"^//@(.*)\n", (folder / name).read_text(encoding="utf-8"), flags=re.MULTILINE)
        for marker, text in zip(parts[::2], parts[1::2]):
            provides, _, only_with = (frozenset(part.split()) for part in marker.partition("&"))
            found.append(Helper(provides, only_with, frozenset(words(text)), text.strip()))
    return found


@functools.cache
def types() -> frozenset[str]:
    """The names of the helpers' types and macros."""
    return frozenset().union(*(helper.provides for helper in _helpers() if not helper.is_function))


def needed(used: Iterable[str]) -> list[Helper]:
    """Each helper that these identifiers need, in an order that compiles."""
    wanted, chosen = set(used), set()
    while more := {h for h in _helpers() if h not in chosen and h.provides & wanted and h.only_with <= wanted}:
        chosen |= more
        wanted.update(*(helper.uses for helper in more))
    return [helper for helper in _helpers() if helper in chosen]


def joined(texts: Iterable[str]) -> str:
    """With blank lines between them, but for runs of one-line macros and types."""
    return re.sub(r"^((?:#define|struct) .*\n)\n(?=#define|struct .*;$)", r"\1", "\n\n".join(texts), flags=re.MULTILINE)
