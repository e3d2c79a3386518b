"""Finds the line of a spec that a buffer comes from, by the names that the buffer's own is made of."""

import linecache
import re

from opgen.ir.graph import Graph


def line_of(graph: Graph, buffer: str) -> str:
    """As `file:line`: the first line that assigns the longest such name, or else the spec's own first line."""
    file, _, first = graph.location.rpartition(":")
    names = [name for name in set(graph.names.values()) if re.search(rf"(^|_)d?{re.escape(name)}(_|$)", buffer)]
    lines = list(enumerate(linecache.getlines(file), 1))[int(first or 1) - 1 :]
    for name in sorted(names, key=lambda name: (-len(name), name)):
        for number, text in lines:
            if re.match(rf"[\w\s,()*]*\b{re.escape(name)}\b[\w\s,()*]*=(?!=)", text):
                return f"{file}:{number}"
    return graph.location
