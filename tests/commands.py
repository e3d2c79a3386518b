"""Spec files in a scratch folder, the command line in this process, and packages imported from anywhere."""

import importlib.util
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

from opgen.cli import app

HEADER = "from typing import Annotated\n\nimport opgen as og\n\nRow = Annotated[og.Float, '... feature']\n\n"
SCALED = '''
@og.op(examples=[{"feature": 8}])
def scaled(x: Row, gain: float = 1.0, *, center: og.Comptime[bool] = False) -> Row:
    """Each row over its sum of squares."""
    total = og.sum(x * x, "feature")
    y = 123.0 * x / total * gain
    return y - og.mean(y, "feature") if center else y
'''
_numbers = itertools.count()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The current folder. What commands add to the import system goes away after the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return tmp_path


@pytest.fixture
def write(scratch):
    """Writes a spec file: the usual imports, then `body`, which is the op `scaled` by default."""

    def write(name="spec.py", body=SCALED, before=""):
        path = scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(before + HEADER + textwrap.dedent(body), encoding="utf-8")
        return path

    return write


@pytest.fixture
def opgen(scratch):
    """Runs a command, checks its exit status, and gives its result. An exception that escapes fails the test."""

    def run(*words, status=0):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def load():
    """Imports the package in a folder, under a name that no other import has had."""

    def load(folder):
        name = f"generated_package_{next(_numbers)}"
        spec = importlib.util.spec_from_file_location(name, Path(folder).absolute() / "__init__.py")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def python(scratch):
    """Runs Python in a new process, with these environment variables, and gives its result."""

    def run(*words, status=0, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        result = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def contents():
    """Every file under a folder, with its bytes."""

    def contents(folder):
        files = (path for path in Path(folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    return contents
