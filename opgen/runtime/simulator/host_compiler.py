"""Builds C++ text into a loaded shared library with the host's compiler, through the disk cache."""

import _ctypes
import ctypes
import dataclasses
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from opgen.errors import BackendError
from opgen.runtime import store

_USUAL_NAMES = ("c++", "g++", "clang++")
_INSTALL = "g++ 11 or clang 9, or later (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`)"
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti")
_MOST_DIAGNOSTIC_LINES = 60


@dataclasses.dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # changes with the compiler or the machine, and is known without starting a process


def find() -> Compiler | None:
    """The compiler that CXX names or, if that is not set, the first usual one on PATH."""
    return _find(os.environ.get("CXX", "").strip(), os.environ.get("PATH"))


@functools.cache
def _find(chosen: str, path: str | None) -> Compiler | None:
    try:
        candidates = [[chosen], shlex.split(chosen)] if chosen else [[name] for name in _USUAL_NAMES]
    except ValueError:  # unbalanced quotes
        candidates = [[chosen]]
    for name, *arguments in candidates:
        if program := shutil.which(name, path=path):
            status = os.stat(program)
            machine = (sys.platform, platform.machine(), platform.libc_ver())
            identity = (os.path.realpath(program), status.st_size, status.st_mtime_ns, arguments, machine)
            return Compiler((os.path.abspath(program), *arguments), repr(identity))
    return None


def require() -> Compiler:
    """As `find`, but raises a `BackendError` that says what to install."""
    if compiler := find():
        return compiler
    if chosen := os.environ.get("CXX", "").strip():
        raise BackendError(f"CXX={chosen} is not a program. Unset it, or point it at {_INSTALL}.")
    raise BackendError(
        f"The simulator needs a C++ compiler, and none of {', '.join(_USUAL_NAMES)} is on PATH. "
        f"Install {_INSTALL}, or set CXX. The back end 'reference' needs no compiler."
    )


def build(compiler: Compiler, files: Mapping[str, str], arguments: Sequence[str], subject: str) -> ctypes.CDLL:
    """Runs the compiler with `arguments` in a folder that holds `files`. Errors call the result `subject`.

    The library is unloaded when the last reference to it goes.
    """
    arguments = (*_FLAGS, *arguments)
    key = store.digest("host library", compiler.identity, repr(arguments), *files.keys(), *files.values())
    try:
        return _open(store.fetch(key, lambda: _compile(compiler, files, arguments, subject)))
    except OSError as error:
        raise BackendError(
            f"Cannot build and load {subject}: {error}. Check that {compiler.command[0]} builds for this machine, "
            "and that TMPDIR names a folder with free space from which programs may run."
        ) from error


def _compile(compiler: Compiler, files: Mapping[str, str], arguments: Sequence[str], subject: str) -> bytes:
    folder = tempfile.mkdtemp(prefix="opgen-")  # a child that is forked meanwhile would remove a TemporaryDirectory
    try:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        command = [*compiler.command, *arguments, "-o", "library.so"]
        finished = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if finished.returncode:
            diagnostics = "\n".join(finished.stderr.decode(errors="replace").splitlines()[:_MOST_DIAGNOSTIC_LINES])
            raise BackendError(
                f"{compiler.command[0]} cannot compile {subject} (exit status {finished.returncode}):\n{diagnostics}"
            )
        return Path(folder, "library.so").read_bytes()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _open(binary: bytes) -> ctypes.CDLL:
    """Loads a private copy, so the cache folder may be unwritable, and its entries may vanish at any time."""
    # The loader takes a path that it has seen before for the library that it found there, hence the digest.
    with tempfile.NamedTemporaryFile(prefix=f"opgen-{store.digest(binary)[:16]}-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        library = ctypes.CDLL(file.name)
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library
