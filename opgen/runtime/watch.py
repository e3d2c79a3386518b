"""Notices when a value that a spec has read changes, so that no trace outlives the values that it was made from."""

import contextlib
import enum
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from opgen.language import outside, reads
from opgen.language.reads import MISSING, Read
from opgen.language.survey import Held, Survey, slots
from opgen.support import containers, forks

_PLAIN_FIELDS = ("cell_contents", "__code__", "__defaults__")


class Watch:
    """The globals, closures and classes that some traces have read, with their values at the time."""

    def __init__(self, found: Iterable[Read] = ()) -> None:
        self.names: frozenset[str] = frozenset()  # the attributes that the traces may have read, of any object
        self._spoiled = False  # another thread changed a value during a trace
        self._lock = forks.lock()
        self._keep(found)

    def _keep(self, found: Iterable[Read]) -> None:
        self._reads = list({(read.get, id(read.owner), read.key): read for read in found if read.can_change}.values())
        entries = [read for read in self._reads if read.get is reads.entry and type(read.owner) is dict]
        fields = [read for read in self._reads if read.get is reads.attribute and read.key in _PLAIN_FIELDS]
        plain = set(map(id, entries + fields))
        self._checks = (
            [(read.owner, read.key, read.value) for read in entries],
            [(read.owner, read.key, read.value) for read in fields],
            [(read.get, read.owner, read.key, read.value) for read in self._reads if id(read) not in plain],
        )

    def changed(self) -> bool:
        """This runs at every call, so it compares by identity first."""
        entries, fields, others = self._checks
        try:
            for owner, key, value in entries:
                if owner.get(key, MISSING) is not value:
                    return self._differs()
            for owner, key, value in fields:
                if getattr(owner, key) is not value:
                    return self._differs()
            for get, owner, key, value in others:
                if (now := get(owner, key)) is not value and not reads.same(now, value):
                    return self._differs()
        except Exception:
            return self._differs()
        return self._spoiled

    def _differs(self) -> bool:
        """Some value is another object. If it is an equal number, the next check expects that one."""
        with self._lock:
            now = [read.again() for read in self._reads]
            if not all(reads.same(new.value, old.value) for new, old in zip(now, self._reads)):
                return True
            self._keep(now)
            return self._spoiled

    @contextlib.contextmanager
    def tracing(self, function: Callable[..., Any], held: Sequence[Held]) -> Iterator[None]:
        """Adds the reads of a trace. What the spec's own code writes, such as a cache that it fills, is no change."""
        before = Survey(function, held)
        spoiled = self.changed()
        with outside.refusing_draws(function.__name__, before.generators):
            yield
        after = Survey(function, held)
        with self._lock:
            self._spoiled = spoiled or not all(after.may_write(read) or read.holds() for read in before.reads)
            self.names |= after.names
            earlier = [read.again() if after.may_write(read) else read for read in self._reads]
            self._keep([*earlier, *(read for read in after.reads if read.shared)])


class _Identity:
    """Stands for an object in a key, and keeps it alive so that no other takes its address."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


def state(held: Sequence[Held], names: Collection[str]) -> Hashable:
    """A key for what these objects hold, as far as code that reads the attributes `names` can tell."""
    stateful = {place: each for place, each in enumerate(held) if _has_state(each, names)}
    if not stateful:
        return ()
    numbers = {id(each.value): -1 - place for place, each in stateful.items()}

    def token(value: Any) -> Hashable:
        cls: type = type(value)
        if reads.is_atom(value):
            return cls, value if cls in (str, bytes) else repr(value)
        number = numbers.setdefault(id(value), len(numbers))
        if number < 0 or isinstance(value, _OPENED) or reads.is_array(value) or containers.field_names(cls) is not None:
            return cls, number
        return _Identity(value), number

    key: list[Hashable] = [token(each.value) for each in stateful.values()]
    for read in Survey(None, list(stateful.values()), names).reads:
        key.append((numbers.setdefault(id(read.owner), len(numbers)), read.key))
        if read.get is reads.contents:
            key += map(token, read.value)
        else:
            key.append(read.value if read.get is reads.data else token(read.value))
    return tuple(key)


_OPENED = (*reads.COLLECTIONS, types.SimpleNamespace, types.MethodType)  # the survey reads all that these are


def _has_state(held: Held, names: Collection[str]) -> bool:
    value = held.value
    cls: type = type(value)
    if not held.taken_apart:
        return not isinstance(value, enum.Enum | type)
    others = slots(cls).union(getattr(value, "__dict__", ())).difference(containers.field_names(cls) or ())
    return hasattr(value, "default_factory") or bool(others and ("*" in names or not others.isdisjoint(names)))
