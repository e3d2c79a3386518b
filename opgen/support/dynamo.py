"""What opgen needs to get along with torch.compile, without importing PyTorch."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from opgen.support.scopes import compiling

_F = TypeVar("_F", bound=Callable[..., Any])

HANDLES: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def new_handle(value: Any) -> str:
    """A string that stands for `value` in a graph of torch.compile, where an object cannot go.

    It is random, so that no graph in PyTorch's disk cache takes it for another process's object.
    """
    HANDLES[handle := os.urandom(8).hex()] = value
    return handle


def eager(function: _F) -> _F:
    """Marks a function that torch.compile must run as it is: it would take opgen's own NumPy for tensors."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (uncompiled(function) if compiling() else function)(*args, **kwargs)

    return cast(_F, call)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """While `compiling()`: the same function, which torch.compile runs between two graphs and does not read."""
    return sys.modules["torch"].compiler.disable(function, reason="opgen compiles only plain calls of an op")
