"""Options for the current thread, with defaults from `OPGEN_*` environment variables."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from opgen.errors import ArgumentError, suggest

BACKENDS = ("cuda", "sim", "reference")


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str | None = None  # None: cuda for device arrays, sim for host arrays
    sanitize: bool = False
    batch_invariant: bool = False
    cache_dir: str | None = None  # None: the user's cache folder
    cache_size: int = 1 << 30  # bytes

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            raise ArgumentError(f"backend={self.backend!r} is unknown. {suggest(str(self.backend), BACKENDS, 'ones')}")
        for name in ("sanitize", "batch_invariant"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.cache_size, int) or self.cache_size < 0:
            raise ArgumentError(f"cache_size must be a number of bytes, not {self.cache_size!r}.")

    @functools.cached_property
    def key(self) -> str:
        """Stands for the options that decide what a call runs. It is a string, which keeps its hash."""
        return f"{self.backend} {self.sanitize} {self.batch_invariant}"


class _Scope(threading.local):
    # A thread-local attribute, not a ContextVar: torch.compile can trace and guard only the former.
    def __init__(self) -> None:
        self.options: Options | None = None  # torch.compile would mistake a default in the class for the value


_scope = _Scope()
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@functools.cache
def _defaults() -> Options:
    given: dict[str, Any] = {}
    for field in dataclasses.fields(Options):
        variable = f"OPGEN_{field.name.upper()}"
        text = os.environ.get(variable, "").strip()
        if not text:
            continue
        if field.type is bool:
            if text.lower() not in _SWITCHES:
                raise ArgumentError(f"{variable}={text} is not a switch: set it to 1 or 0.")
            given[field.name] = _SWITCHES[text.lower()]
        elif field.type is int:
            if not text.isdecimal():
                raise ArgumentError(f"{variable}={text} must be a whole number of bytes.")
            given[field.name] = int(text)
        else:
            given[field.name] = text
    return Options(**given)


def current() -> Options:
    """The options in force on this thread."""
    return _scope.options or _defaults()


@contextlib.contextmanager
def using(options: Options) -> Iterator[None]:
    """Puts `options` in force, whole: a pullback runs under its forward's."""
    outer, _scope.options = _scope.options, options
    try:
        yield
    finally:
        _scope.options = outer


def config(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Sets options for the current thread inside a `with` block.

    The options are `backend`, `sanitize`, `batch_invariant`, `cache_dir` and `cache_size`.
    """
    known = [field.name for field in dataclasses.fields(Options)]
    for name in changes:
        if name not in known:
            raise ArgumentError(f"config has no option {name!r}. {suggest(name, known, 'options')}")
    if changes.get("cache_dir") is not None:
        changes["cache_dir"] = os.fspath(changes["cache_dir"])
    return using(dataclasses.replace(current(), **changes))
