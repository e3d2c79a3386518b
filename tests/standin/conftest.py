"""The tests of the stand-in itself need it even beside a real GPU; there, each runs in a child process that has it."""

import subprocess

import pytest

import standin


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if standin.active():
        return None
    command = [*standin.python(force=True), "-m", "pytest", "-q", pyfuncitem.nodeid]
    child = subprocess.run(command, cwd=pyfuncitem.config.rootpath, capture_output=True, text=True)
    if child.returncode:
        pytest.fail(child.stdout + child.stderr, pytrace=False)
    return True
