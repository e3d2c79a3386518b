"""Where an op's random key comes from: its argument, a scope, a framework, or the default generator."""

import contextlib
import functools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from opgen.errors import ArgumentError
from opgen.ir import keys
from opgen.ir.keys import Key
from opgen.runtime.arrays import Adapter, adapter_of
from opgen.support import forks
from opgen.support.dynamo import eager, new_handle
from opgen.support.scopes import Scope, compiling

__all__ = ["Generator", "rng", "seed"]

_STATE_VERSION = 1

_lock = forks.lock()


class Generator:
    """A sequence of keys, for arrays of any library and device. Threads may share one: no key is given twice."""

    def __init__(self, seed: int | Key) -> None:
        if not isinstance(seed, Key) and not hasattr(seed, "__index__"):
            raise ArgumentError(f"A seed is an integer or an og.key, not {_shown(seed)}.")
        self._root = seed if isinstance(seed, Key) else keys.key(seed)
        self._position = 0
        self._handle = None if compiling() else new_handle(self)  # one that compiled code makes stays out of graphs

    @eager
    def next_key(self) -> Key:
        """The next key. Where a PyTorch checkpoint recomputes, it is the key that the forward got."""
        if "torch.utils.checkpoint" not in sys.modules:
            return self._advance()
        return _checkpoints().direct_key(self._advance)

    def _advance(self) -> Key:
        with _lock:
            root, position = self._root, self._position
            self._position = (position + 1) % 2**64
        return keys.in_sequence(root, position)

    @property
    def state(self) -> dict[str, int]:
        """A snapshot, as plain data. Setting it makes the generator go on from there."""
        with _lock:
            return {"version": _STATE_VERSION, "key": self._root.bits, "position": self._position}

    @state.setter
    def state(self, state: Mapping[str, int]) -> None:
        root, position = _read_state(state)
        with _lock:
            self._root, self._position = root, position

    def __getstate__(self) -> dict[str, int]:
        return self.state

    def __setstate__(self, state: Mapping[str, int]) -> None:
        self.state, self._handle = state, new_handle(self)

    def __repr__(self) -> str:
        return f"<Generator of {self._root!r} at position {self._position}>"


def _read_state(state: Any) -> tuple[Key, int]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ArgumentError(
            f'A generator\'s state is a dict that `generator.state` gave, with a "version", not {_shown(state)}.'
        )
    version = keys.whole_number(state["version"], "A generator state's version", 0)
    if version > _STATE_VERSION:
        raise ArgumentError(
            f"This generator state has format version {version}, and this opgen reads up to version "
            f"{_STATE_VERSION}. Upgrade opgen."
        )
    bits, position = (keys.whole_number(state.get(n), f"A generator state's {n}", 0) for n in ("key", "position"))
    return Key(bits), position


def _shown(value: Any) -> str:
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    return f"a {type(value).__module__.partition('.')[0]}.{type(value).__name__}".replace("builtins.", "")


SCOPE: Scope[Generator] = Scope("opgen.rng")
_default = Generator(0)
_seeded = False


def rng(seed_or_generator: int | Key | Generator) -> contextlib.AbstractContextManager[Generator]:
    """Inside a `with` block, ops that are given no key draw from this generator, or from a new one.

    Other threads and asyncio tasks do not, except for the tasks that start inside the block.
    """
    given = seed_or_generator
    return SCOPE.holding(given if isinstance(given, Generator) else Generator(given))


def seed(n: int) -> None:
    """Resets the default generator, which all threads share. Until then each process draws differently."""
    global _seeded
    _default.state, _seeded = Generator(n).state, True


def _start_process() -> None:
    if not _seeded:
        _default.state = Generator(int.from_bytes(os.urandom(8))).state


_start_process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_process)


@functools.cache
def _checkpoints() -> Any:
    """An import statement would take a tenth of a warm call."""
    from opgen.interop.torch import checkpoints

    return checkpoints


def key_of(given: Any, adapter: Adapter, arrays: Sequence[Any]) -> Any:
    """The 64 bits for one call's draws: a signed Python integer, or a 0-d integer array that a kernel reads."""
    if given is None:
        source = SCOPE.get() or adapter.draw_key(arrays)
        source = _default if source is None else source
    elif isinstance(given, Key | Generator):
        source = given
    elif owner := adapter_of(given):
        source = owner.key_bits(given)
    else:
        raise ArgumentError(
            f"key must be og.key(seed), an og.Generator or a JAX key, not {_shown(given)}. "
            "opgen has one generator for all libraries and devices, and draws from no other."
        )
    key = adapter.stateful_key(source.next_key, arrays) if isinstance(source, Generator) else source
    return signed(key)


def signed(key: Any) -> Any:
    """A Key as the int64 that a kernel takes. An array stays as it is."""
    return key.bits - (key.bits >> 63 << 64) if isinstance(key, Key) else key
