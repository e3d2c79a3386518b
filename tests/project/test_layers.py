"""Imports point one way through the package, and the compiler knows no op by name."""

import ast
import re
from pathlib import Path

import networkx as nx
import pytest

import opgen

PACKAGE = Path(opgen.__file__).parent
COMPILER = ("ir", "language", "autodiff", "passes", "schedule", "lower", "emit", "compiler")
LAYERS = (
    *("errors", "support", "options", *COMPILER, "runtime", "random", "ops", "interop", "inspection", "checking"),
    *("packages", "specs", "generated", "tree", "optim", "nn", "transformers", "bench", "cli", "__init__", "__main__"),
)
# An op's methods and a draw reach up when they are called: to what shows an op, and to the framework that calls them.
LATE = {("ops", "inspection"), ("ops", "interop"), ("random", "interop")}
HOMES = {"sympy": {"autodiff"}, "networkx": {"passes", "schedule"}, "jinja2": {"emit"}}
FILES = sorted(PACKAGE.rglob("*.py"))


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def module_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports(file, *, late=True):
    tree = ast.parse(file.read_text("utf-8"))
    for node in ast.walk(tree) if late else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def upward(*, late):
    used = {(file, name.split(".")[1]) for file in FILES for name in imports(file, late=late) if name[:6] == "opgen."}
    return {(layer_of(file), name) for file, name in used if name in LAYERS[LAYERS.index(layer_of(file)) + 1 :]}


def test_a_layer_imports_only_earlier_ones():
    assert upward(late=False) == set() and upward(late=True) == LATE


def test_no_modules_import_each_other():
    modules = {module_of(file): file for file in FILES}
    edges = [
        (module, name if name in modules else name.rpartition(".")[0])
        for module, file in modules.items()
        for name in imports(file, late=False)
    ]
    assert len(edges) > 1000 and list(nx.simple_cycles(nx.DiGraph(edge for edge in edges if edge[1] in modules))) == []


@pytest.mark.parametrize(("library", "homes"), HOMES.items())
def test_each_heavy_library_has_its_home(library, homes):
    assert {layer_of(file) for file in FILES if library in {name.split(".")[0] for name in imports(file)}} == homes


def test_the_compiler_names_no_library_op():
    names = r"rout(e|er)\b|router_|(rms|layer)_norm\b|entropy|dropout|attention|\b(glu|rope|moe|rnn|gru|lstm|adamw?)\b"
    files = [file for file in FILES if layer_of(file) in COMPILER]
    files += (PACKAGE.parent / "templates" / "cuda").iterdir()
    assert [(file.name, found[0]) for file in files if (found := re.search(names, file.read_text("utf-8"), re.I))] == []


def test_no_python_is_built_as_text():
    assert [file.name for file in FILES if re.search(r"(?<![\w.])exec\(", file.read_text("utf-8"))] == []


def test_every_lock_is_freed_in_a_forked_child():
    assert [file.name for file in FILES if re.search(r"threading\.R?Lock\(", file.read_text("utf-8"))] == ["forks.py"]
