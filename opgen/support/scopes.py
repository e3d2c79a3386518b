"""Values that hold inside a `with` block, for one thread or asyncio task, in forms that the compilers can see."""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from opgen.support import forks

_T = TypeVar("_T")


def compiling() -> bool:
    """Whether torch.compile is reading the caller's bytecode. Nothing is imported to find out."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


class _Compiled(threading.local):
    def __init__(self) -> None:
        self.value: Any = None  # torch.compile would mistake a default in the class for the value


class Scope(Generic[_T]):
    """`get()` gives the innermost block's value, or None.

    torch.compile cannot read a context variable, so the blocks inside the code that it reads set `compiled.value`.
    """

    def __init__(self, name: str) -> None:
        self._variable: contextvars.ContextVar[_T | None] = contextvars.ContextVar(name, default=None)
        self.get = self._variable.get
        self.compiled = _Compiled()

    @contextlib.contextmanager
    def holding(self, value: _T) -> Iterator[_T]:
        if compiling():
            outer, self.compiled.value = self.compiled.value, value
            try:
                yield value
            finally:
                self.compiled.value = outer
        else:
            outer = self.get()
            self._variable.set(value)
            try:
                yield value
            finally:
                self._variable.set(outer)  # `reset` fails where a generator is closed by another task


class _Key:
    """A value in the key of jax.jit's cache. An open one takes its value when its thread first looks at it."""

    def __init__(self, value: str | None, open_in: int | None = None) -> None:
        self.value, self.open_in = value, open_in

    def settle(self) -> None:
        if self.open_in == threading.get_ident():
            self.value, self.open_in = JIT_KEY.scope.get(), None
            JIT_KEY.update()

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Key):
            return False
        self.settle()
        other.settle()
        return self.open_in is None and other.open_in is None and self.value == other.value


_closed_key = functools.cache(_Key)  # JAX compares by identity first


class _JitKey:
    """A scope whose value is a part of the key of jax.jit's cache.

    JAX keeps that part by thread, and nothing announces that a thread goes from one asyncio task to another. So inside
    an event loop the thread's key is open. It is settled, and replaced by a new open one, as soon as JAX compares it
    with a cached key or an op is traced. An entry that holds an op is thus filed under the value of its own task.
    """

    def __init__(self) -> None:
        self.scope: Scope[str | None] = Scope("opgen.jit_key")
        self._context: Any = None
        self._lock = forks.lock()

    def settle(self) -> str | None:
        """The value under which JAX files what it traces now."""
        key = self._context.value if self._context else _closed_key(None)
        key.settle()
        return key.value

    @contextlib.contextmanager
    def holding(self, value: str | None) -> Iterator[None]:
        self.settle()
        try:
            with self.scope.holding(value):
                self.update()
                try:
                    yield
                finally:
                    self.settle()
        finally:
            self.update()

    def update(self) -> None:
        """Tells JAX, if it has been imported."""
        if make := getattr(sys.modules.get("jax"), "make_user_context", None):
            with self._lock:
                self._context = self._context or make(_closed_key(None))
            in_loop = "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop()
            key = _Key(None, threading.get_ident()) if in_loop else _closed_key(self.scope.get())
            self._context(key).__enter__()  # until the next update


JIT_KEY = _JitKey()
