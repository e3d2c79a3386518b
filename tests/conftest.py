"""Gives the whole run throwaway caches and a CUDA device: a real GPU if there is one, and otherwise the stand-in."""

import importlib
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Idle BLAS and OpenMP threads spin, and take the cores from the simulator. They read this when they are loaded.
for _variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(_variable, "1")

# Inductor's pool of compilers takes longer to start than it saves, and on the stand-in can hang at exit for 5 minutes.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# JAX would take three quarters of a GPU's memory in each process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest  # noqa: E402
import standin  # noqa: E402

from opgen.runtime.simulator import host_compiler  # noqa: E402

pytest_plugins = ["commands"]


def pytest_configure(config: pytest.Config) -> None:
    # pytest-xdist starts its workers after this, so they inherit the variables and share the folders.
    for variable in ("OPGEN_CACHE_DIR", "CUPY_CACHE_DIR"):
        if not os.environ.get(variable):
            folder = tempfile.TemporaryDirectory(prefix="opgen-tests-")
            config.add_cleanup(folder.cleanup)
            os.environ[variable] = folder.name
    if not standin.gpu_present():
        standin.install()


def pytest_report_header() -> str:
    return f"CUDA device: {'the stand-in driver, not a GPU' if standin.active() else 'a real GPU'}"


@pytest.fixture(autouse=True)
def quick_builds(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """The simulator's own tests, the fuzzer and the examples that train get kernels as a user does."""
    optimized = request.path.parent.name in ("simulator", "fuzz") or request.path.stem == "test_training_examples"
    if not optimized and (compiler := host_compiler.find()):
        if "torch" in sys.modules:  # Inductor reads CXX when it is imported, and takes no command with arguments
            importlib.import_module("torch._inductor.config")
        script = Path(__file__).with_name("quick_build.sh")
        monkeypatch.setenv("CXX", shlex.join(["/bin/sh", str(script), *compiler.command]))


@pytest.fixture
def launches() -> Iterator[list[standin.Launch]]:
    """The kernels that opgen has launched during the test, in order."""
    with standin.recording() as recorded:
        yield recorded
