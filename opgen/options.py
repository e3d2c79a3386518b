"""Options for the current thread or task, with defaults from `OPGEN_*` environment variables."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Iterator
from typing import Any

from opgen.errors import ArgumentError, suggest
from opgen.support.scopes import JIT_KEY, Scope, compiling

BACKENDS = ("cuda", "sim", "reference")


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str | None = None  # None: cuda for device arrays, sim for host arrays
    sanitize: bool = False
    batch_invariant: bool = False
    workspace: int = 512 << 20  # bytes above which an intermediate is worked through in chunks
    cache_dir: str | None = None  # None: the user's cache folder
    cache_size: int = 1 << 30  # bytes
    autocast: str | None = None  # the dtype of PyTorch's autocast, which its adapter sets; no user does

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            raise ArgumentError(f"backend={self.backend!r} is unknown. {suggest(str(self.backend), BACKENDS, 'ones')}")
        for name in ("sanitize", "batch_invariant"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name in ("workspace", "cache_size"):
            if type(getattr(self, name)) is not int or getattr(self, name) < 0:
                raise ArgumentError(f"{name} must be a whole number of bytes, not {getattr(self, name)!r}.")

    @functools.cached_property
    def key(self) -> str:
        """Stands for the options that decide what a call runs. It is a string, which keeps its hash."""
        return f"{self.backend} {self.sanitize} {self.batch_invariant} {self.workspace} {self.autocast}"


_PUBLIC = [field for field in dataclasses.fields(Options) if field.name != "autocast"]
SCOPE: Scope[Options] = Scope("opgen.config")
_in_scope = SCOPE.get
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@functools.cache
def _defaults() -> Options:
    given: dict[str, Any] = {}
    for field in _PUBLIC:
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
    """The options in force in this thread or asyncio task."""
    return _in_scope() or _defaults()


def using(options: Options) -> contextlib.AbstractContextManager[Options]:
    """Puts `options` in force, whole: a pullback runs under its forward's."""
    return SCOPE.holding(options)


def jit_key(options: Options) -> str | None:
    """What stands for `options` in the key of jax.jit's cache."""
    return None if options.key == _defaults().key else options.key


@contextlib.contextmanager
def _configured(options: Options) -> Iterator[None]:
    if compiling():
        with using(options):
            yield
    else:
        with using(options), JIT_KEY.holding(jit_key(options)):
            yield


def config(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Sets options inside a `with` block, for the current thread or asyncio task.

    The options are `backend`, `sanitize`, `batch_invariant`, `workspace`, `cache_dir` and `cache_size`.
    """
    known = [field.name for field in _PUBLIC]
    for name in changes:
        if name not in known:
            raise ArgumentError(f"config has no option {name!r}. {suggest(name, known, 'options')}")
    for name in ("workspace", "cache_size"):
        if isinstance(changes.get(name), numbers.Real) and type(changes[name]) is not bool and changes[name] % 1 == 0:
            changes[name] = int(changes[name])  # such as 1e9, or a NumPy integer
    if changes.get("cache_dir") is not None:
        changes["cache_dir"] = os.fspath(changes["cache_dir"])
    return _configured(dataclasses.replace(current(), **changes))
