"""Refuses a spec that reads what no call can watch, since its trace would keep the first value for good."""

import contextlib
import gc
import os
import pickle
import random
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from opgen.errors import SpecError
from opgen.language.survey import is_library_module

_DRAW = "Draw with og.uniform or og.normal. For fixed numbers, make a seeded generator inside the spec."
_PASS = "Read it outside the spec, and pass the value as a parameter or keep it in a global."

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_MODES = ("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled")

# Built-in functions by name: the modules that they may be of, what they read, and the way out.
_SOURCES: dict[str, tuple[tuple[str | None, ...], str, str]] = {
    **dict.fromkeys([*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS)], ((time.__name__,), "the clock", _PASS)),
    **{f"datetime.{name}": ((None,), "the clock", _PASS) for name in ("now", "utcnow", "today")},
    "date.today": ((None,), "the clock", _PASS),
    "open": ((open.__module__,), "a file", _PASS),
    "urandom": ((os.urandom.__module__,), "the system's randomness", _DRAW),
    **dict.fromkeys(_MODES, (("torch", "torch._C"), "PyTorch's mode", _PASS)),
}
_BYSTANDERS = frozenset({"importlib", "linecache", "logging", "warnings"})  # what they read does not reach the spec


def _position(generator: Any) -> bytes:
    if type(generator).__module__.startswith("torch"):
        return bytes(generator.get_state().tolist())
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


@contextlib.contextmanager
def refusing_draws(name: str, generators: Iterable[Any]) -> Iterator[None]:
    """Raises if the trace of the spec `name` advances one of the generators that its code can reach."""
    before = [(generator, _position(generator)) for generator in generators]
    yield
    for generator, position in before:
        if _position(generator) != position:
            kind = f"{type(generator).__module__.partition('.')[0]}'s {type(generator).__name__}"
            raise SpecError(f"{name} draws from {kind}, and would keep those numbers in every call. {_DRAW}")


@contextlib.contextmanager
def refusing_sources() -> Iterator[None]:
    """Raises where a spec reads one of the sources. It needs the thread's profile hook, and leaves a profiler's."""
    if sys.getprofile() is not None:
        yield
        return
    found: list[str] = []

    def notice(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and (source := _SOURCES.get(name := function.__qualname__)):
            modules, what, way_out = source
            if function.__module__ in modules and _for_the_spec(frame):
                found.append(f"the spec reads {what} through {name}(), and would keep its first value. {way_out}")
                raise SpecError(found[0])

    sys.setprofile(notice)
    try:
        yield
    finally:
        sys.setprofile(None)
    if found:  # the spec caught it
        raise SpecError(found[0])


def _for_the_spec(frame: FrameType) -> bool:
    """Whether the user's code makes this call, itself or through a library, and not for a bystander."""
    stack = [each for each, _ in traceback.walk_stack(frame)]
    collecting = {getattr(callback, "__code__", None) for callback in gc.callbacks}  # these run at any allocation
    if any(each.f_code in collecting for each in stack):
        return False
    modules = [str(each.f_globals.get("__name__")) for each in stack]
    inside = modules[: modules.index("opgen.language.trace")]
    caller = next((name for name in inside if name.startswith("opgen.") or not is_library_module(name)), "opgen.")
    return not caller.startswith("opgen.") and _BYSTANDERS.isdisjoint(name.partition(".")[0] for name in inside)
