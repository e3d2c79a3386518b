"""Keeps opgen usable in a forked child, which inherits what other threads held but not those threads."""

import _imp
import functools
import os
import sys
import threading
import time
import traceback
import weakref
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_WAIT = 30.0  # seconds

# A child would get a module half imported and locked, or the end of a pipe whose closing the parent waits for.
_UNFORKABLE = ("_find_and_load", "Popen.__init__")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def lock() -> "threading.RLock":
    """A reentrant lock that no other thread holds in a forked child. Every lock in opgen is one of these."""
    _locks.add(made := threading.RLock())
    return made


def _unforkable() -> bool:
    """Whether another thread is inside opgen, and is importing a module or starting a program."""
    for thread, innermost in sys._current_frames().items():
        stack = [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
        start = next((depth for depth, code in enumerate(stack) if code.co_qualname in _UNFORKABLE), len(stack))
        if thread != threading.get_ident() and any(code.co_filename.startswith(_PACKAGE) for code in stack[start:]):
            return True
    return False


def _before() -> None:
    """Waits for such threads, and takes the interpreter's import lock so that no new import starts."""
    deadline = time.monotonic() + _LONGEST_WAIT
    _imp.acquire_lock()
    while _unforkable() and time.monotonic() < deadline:
        _imp.release_lock()
        try:
            time.sleep(0.005)
        finally:
            _imp.acquire_lock()


def _property_locks() -> list[Any]:
    """Before Python 3.12, each cached property has one lock for all instances."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("opgen.") and module]
    classes = {value for module in modules for value in vars(module).values() if type(value) is type}
    members = (member for cls in classes for member in vars(cls).values())
    return [member.lock for member in members if type(member) is functools.cached_property]  # type: ignore[attr-defined]


def _in_child() -> None:
    _imp.release_lock()
    for each in (*_locks, *(_property_locks() if sys.version_info < (3, 12) else ())):
        if each.acquire(blocking=False):  # it is free, or this thread holds it and will release it
            each.release()
        else:
            each._at_fork_reinit()  # as `threading` and `logging` do with theirs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_imp.release_lock, after_in_child=_in_child)
