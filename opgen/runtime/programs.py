"""Finds the program for a graph and a variant on disk, and calls the compiler only if it is not there."""

import functools
import importlib.resources
from pathlib import Path

from opgen.ir.graph import Graph
from opgen.ir.plan import Program, Variant
from opgen.runtime import store


@functools.cache
def _compiler_digest() -> str:
    """Covers every source file of the package, so that an upgrade or an edit never meets a stale entry."""
    templates = Path(str(importlib.resources.files("opgen.templates")))
    files = [*Path(__file__).parent.parent.rglob("*.py"), *(templates / "cuda").iterdir()]
    return store.digest(*(file.read_bytes() for file in sorted(files)))


def fetch(graph: Graph, variant: Variant) -> Program:
    def compile_it() -> bytes:
        from opgen import compiler

        return compiler.compile_program(graph, variant).to_json().encode()

    key = store.digest("program", _compiler_digest(), graph.digest(), repr(variant))
    return Program.from_json(store.fetch(key, compile_it))
