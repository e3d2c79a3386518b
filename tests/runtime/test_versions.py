"""An old array library is refused by name, before any code that needs a newer one is imported."""

import re
import subprocess
import sys
from pathlib import Path

import cupy
import pytest

from opgen.errors import BackendError
from opgen.runtime import arrays, versions
from opgen.runtime.cuda import nvrtc

ROOT = Path(__file__).parents[2]

# The library has nothing but its version and an array class, so that any other use of it fails.
OLD = """
import sys, types
import opgen as og
from opgen.specs.norms import rms_norm

old = [("torch", "torch", "2.8.0+cu128"), ("jax", "jaxlib._jax", "0.9.2"), ("cupy", "cupy", "13.6.0")]
for library, home, version in old:
    sys.modules[library] = types.SimpleNamespace(__version__=version, __spec__=None)
    for attempt in range(2):
        try:
            rms_norm(type("Array", (), {"__module__": home})())
        except og.BackendError as error:
            print(error)
"""


def test_the_first_array_of_an_old_library_is_refused():
    lines = subprocess.run([sys.executable, "-c", OLD], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[::2] == lines[1::2] and all("pip install" in line for line in lines)
    assert [line.partition(". ")[0] for line in lines[::2]] == [
        "opgen needs PyTorch 2.10 or later, and this is PyTorch 2.8.0+cu128",
        "opgen needs JAX 0.10 or later, and this is JAX 0.9.2",
        "opgen needs CuPy 14.2 or later, and this is CuPy 13.6.0",
    ]


def test_an_old_autograd_is_refused(tmp_path, monkeypatch):
    (tmp_path / "autograd-1.8.0.dist-info").mkdir()
    (tmp_path / "autograd-1.8.0.dist-info/METADATA").write_text("Name: autograd\nVersion: 1.8.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    arrays.adapter_module.cache_clear()
    with pytest.raises(BackendError, match=r"HIPS autograd 1\.9 or later, and this is HIPS autograd 1\.8\.0"):
        arrays.adapter_module("autograd")


def test_compiling_refuses_an_old_cupy(monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "14.1.1")
    with pytest.raises(BackendError, match=r"CuPy 14\.2 or later"):
        nvrtc.compile_source("// an old CuPy", "sm_90")


@pytest.mark.parametrize("version", ["14.2.0a0+git1", "14.10.0", "15.0"])
def test_versions_compare_as_numbers(version, monkeypatch):
    monkeypatch.setattr(cupy, "__version__", version)
    assert nvrtc.import_cupy() is cupy


@pytest.mark.parametrize("module", versions.FLOORS)
def test_each_floor_is_the_one_that_is_tested_and_stated(module):
    name, floor, _ = versions.FLOORS[module]
    tested = "".join(file.read_text() for file in ROOT.glob("tests/compat/*.txt"))
    assert re.search(rf"^{module}\S*=={floor}\.0$", tested, re.MULTILINE)
    assert f"| {name} | {floor} |" in (ROOT / "docs/install.md").read_text()
