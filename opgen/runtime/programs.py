"""Finds the program for a graph and a variant on disk, and calls the compiler only if it is not there."""

import functools
from pathlib import Path

from opgen.ir.graph import Graph
from opgen.ir.plan import Program, Variant
from opgen.runtime import store


@functools.cache
def _compiler_digest() -> str:
    """Covers every file that the emitted text depends on, so that an upgrade or an edit never meets a stale entry."""
    import importlib.resources

    package = Path(__file__).parent.parent
    files = [package / "compiler.py"]
    files += [file for folder in ("ir", "autodiff", "schedule", "emit") for file in (package / folder).glob("*.py")]
    files += (Path(str(importlib.resources.files("opgen.templates"))) / "cuda").glob("*")
    return store.digest(*(file.read_bytes() for file in sorted(files) if file.is_file()))


def fetch(graph: Graph, variant: Variant) -> Program:
    def compile_it() -> bytes:
        from opgen import compiler

        return compiler.compile_program(graph, variant).to_json().encode()

    key = store.digest("program", _compiler_digest(), graph.digest(), repr(variant))
    return Program.from_json(store.fetch(key, compile_it))
