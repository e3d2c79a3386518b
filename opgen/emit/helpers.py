"""Picks, from `templates/cuda/*.cuh`, the device helpers that a text uses.

A line `//@ a b` starts a helper that is needed wherever `a` or `b` is used. With `//@ a & c`, `c` must be used too.
"""

import functools
import importlib.resources
import re
from collections.abc import Iterable
from typing import NamedTuple

from opgen.lower.statements import identifiers

# Each may use those before it.
_FILES = ("memory.cuh", "ragged.cuh", "math.cuh", "special.cuh", "collectives.cuh", "random.cuh")


class _Helper(NamedTuple):
    provides: frozenset[str]
    only_with: frozenset[str]
    uses: frozenset[str]
    text: str


@functools.cache
def _helpers() -> list[_Helper]:
    folder = importlib.resources.files("opgen.templates") / "cuda"
    found = []
    for name in _FILES:
        _, *parts = re.split(r"^//@(.*)\n", (folder / name).read_text(encoding="utf-8"), flags=re.MULTILINE)
        for marker, text in zip(parts[::2], parts[1::2]):
            provides, _, only_with = marker.partition("&")
            uses = identifiers(re.sub(r'//.*|"[^"]*"', "", text))
            found.append(
                _Helper(frozenset(provides.split()), frozenset(only_with.split()), frozenset(uses), text.strip())
            )
    return found


@functools.cache
def names() -> frozenset[str]:
    return frozenset().union(*(helper.provides for helper in _helpers()))


def needed(used: Iterable[str]) -> str:
    """The text of each helper that these identifiers need, in an order that compiles."""
    wanted, chosen = set(used), set()
    while more := {h for h in _helpers() if h not in chosen and h.provides & wanted and h.only_with <= wanted}:
        chosen |= more
        wanted.update(*(helper.uses for helper in more))
    text = "\n\n".join(helper.text for helper in _helpers() if helper in chosen)
    text = text.replace("#endif\n\n#ifndef OPGEN_SIM\n", "")
    return re.sub(r"^((?:#define|struct) .*\n)\n(?=#define|struct \w+ .*;$)", r"\1", text, flags=re.MULTILINE)
