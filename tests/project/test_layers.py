"""Imports point one way through the pipeline, and the compiler knows no op by name."""

import ast
import re
from pathlib import Path

import pytest

import opgen

PACKAGE = Path(opgen.__file__).parent
COMPILER = ("ir", "language", "autodiff", "schedule", "emit", "compiler")
LAYERS = ("errors", "forks", "scopes", "options", "containers", *COMPILER, "runtime")
HOMES = {"sympy": "autodiff", "networkx": "schedule", "jinja2": "emit"}
FILES = sorted(PACKAGE.rglob("*.py"))


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_ones(layer):
    files = [file for file in FILES if layer_of(file) == layer]
    used = {(file.name, name.split(".")[1]) for file in files for name in imports(file) if name.startswith("opgen.")}
    assert files
    assert {(file, name) for file, name in used if name not in LAYERS[: LAYERS.index(layer) + 1]} == set()


@pytest.mark.parametrize(("library", "home"), HOMES.items())
def test_each_heavy_library_lives_in_one_layer(library, home):
    assert {layer_of(file) for file in FILES if library in {name.split(".")[0] for name in imports(file)}} == {home}


def test_the_compiler_names_no_library_op():
    ops = re.compile(r"rout(e|er)\b|router_|_norm\b|cross_entropy|dropout|\b(glu|rope|rnn|gru|lstm|adamw?)\b", re.I)
    files = [file for file in FILES if layer_of(file) in COMPILER]
    files += (PACKAGE.parent / "templates" / "cuda").iterdir()
    assert [(file.name, found[0]) for file in files if (found := ops.search(file.read_text("utf-8")))] == []


def test_every_lock_is_freed_in_a_forked_child():
    assert [file.name for file in FILES if re.search(r"threading\.R?Lock\(", file.read_text("utf-8"))] == ["forks.py"]
