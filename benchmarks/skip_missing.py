"""A pytest plugin for gpu_check.py: a test or a file that imports a missing optional package is skipped, by name."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

OPTIONAL = {
    "autograd",
    "hypothesis",
    "jax",
    "liger_kernel",
    "matplotlib",
    "scipy",
    "sklearn",
    "torch",
    "transformers",
    "triton",
}


def _reason(error: BaseException | None) -> str | None:
    missing = isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL
    return f"needs {error.name}" if missing else None


class _Module(pytest.Module):
    def collect(self) -> Any:
        try:
            return super().collect()
        except self.CollectError as error:
            if reason := _reason(error.__cause__):
                pytest.skip(f"{self.nodeid} {reason}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module:
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if reason := _reason(error):
            pytest.skip(f"{item.nodeid} {reason}")
        raise


pytest_runtest_setup = pytest_runtest_call
