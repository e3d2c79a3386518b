"""Builds a kernel's statements: nested scopes, arrays in registers, and unrolled loops over those."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opgen.ir.nodes import Axes, Axis, Op
from opgen.lower.expressions import ZERO, Const, Expr, Item, Registers, Var, all_of, integer, item
from opgen.lower.shared import SharedMemory
from opgen.lower.statements import Assign, Barrier, Comment, Declare, For, If, Statement, Text
from opgen.passes import tuning
from opgen.passes.order import AxisOrder
from opgen.schedule.placement import Placement

Element = Mapping[Axis, Expr]  # which of a thread's registers, along each axis that has several
Names = str | tuple[str, ...]

_COUNTERS = ("i", "j", "k", "l", "m", "n", "ii", "jj", "kk")


class Array(NamedTuple):
    """A value in registers, with a dimension for each axis along which a thread holds several elements."""

    var: Var
    axes: Axes = ()

    @property
    def type(self) -> str:
        return self.var.type

    def at(self, element: Element) -> Var | Item:
        return item(self.var, tuple(element[axis] for axis in self.axes))

    def registers(self, element: Mapping[Axis, Expr] = {}) -> Registers:
        """From this element on. An axis that it lacks starts at 0."""
        return Registers(self.at({**dict.fromkeys(self.axes, ZERO), **element}), self.type)

    def named(self, pattern: str) -> tuple[str, ...]:
        """Names for a variable that goes with this one."""
        return tuple(pattern.format(name) for name in self.var.names)


@dataclass
class Scope:
    loop: Axis | None
    body: list[Statement]
    arrays: dict[object, Array] = field(default_factory=dict)
    firsts: dict[Axis, Expr] = field(default_factory=dict)  # the index of the thread's first element
    left: dict[Axis, Expr] = field(default_factory=dict)  # from there to the end of a run-time axis, if that is near
    phase: Comment | None = None  # heads the statements since the last phase ended


def variable(names: Names, dtype: str, shape: tuple[int, ...] = ()) -> Var:
    return Var((names,) if isinstance(names, str) else names, dtype, shape)


class Builder:
    def __init__(self, placement: Placement, order: AxisOrder, shared: SharedMemory) -> None:
        self.placement, self.roles, self.places = placement, placement.roles, dict(placement.places)
        self.order, self.shared = order, shared
        self.loops: Axes = (*self.roles.spread[:1], *self.roles.serial, *placement.loops)
        self.scopes = [Scope(None, [])]
        self._nested: list[list[Statement]] = []

    @property
    def body(self) -> list[Statement]:
        return self.scopes[0].body

    # Statements

    def add(self, statement: Statement) -> None:
        scope = self.scopes[-1]
        if not self._nested and scope.phase is None:
            scope.phase = Comment()
            scope.body.append(scope.phase)
        (self._nested[-1] if self._nested else scope.body).append(statement)

    def assign(self, target: Var | Item, value: Expr, op: Op | None = None) -> None:
        self.add(Assign(target, value, op))

    def let(self, names: Names, value: Expr, dtype: str | None = None) -> Var:
        var = variable(names, dtype or value.type)
        self.add(Declare(var, value, constant=True))
        return var

    def end_phase(self, text: str | Text) -> None:
        """Gives the statements since the last phase their comment. A loop over a row has one, above the loop."""
        scope = self.scopes[-1]
        if scope.phase and scope.loop not in self.placement.loops:
            scope.phase.text, scope.phase = ((text,) if text else ()) if isinstance(text, str) else text, None

    @contextlib.contextmanager
    def inside(self, statement: If | For) -> Iterator[None]:
        self.add(statement)
        self._nested.append(statement.body)
        yield
        self._nested.pop()

    def when(self, conditions: Iterable[Expr]) -> contextlib.AbstractContextManager[None]:
        conditions = [condition for condition in conditions if condition != Const(True, "bool")]
        return self.inside(If(all_of(conditions))) if conditions else contextlib.nullcontext()

    @contextlib.contextmanager
    def counting(self, count: int, step: int = 1, *, unroll: bool | None = True) -> Iterator[Expr]:
        if count <= step:
            yield ZERO
            return
        counter = Var(_COUNTERS, "int32")
        with self.inside(For(counter, ZERO, integer(count), integer(step), unroll)):
            yield counter

    @contextlib.contextmanager
    def each(self, axes: Iterable[Axis], steps: Mapping[Axis, int] = {}) -> Iterator[dict[Axis, Expr]]:
        """Unrolled loops over a thread's registers."""
        with contextlib.ExitStack() as stack:
            yield {
                axis: stack.enter_context(self.counting(self.places[axis].registers, steps.get(axis, 1)))
                for axis in self.held(axes)
            }

    def barrier(self) -> None:
        """Among the threads of one tile."""
        self.add(Barrier(tuning.WARP if self.placement.tile_mask < tuning.WARP else self.group))

    @property
    def group(self) -> int:
        """How many threads a barrier here waits for, or 0 for the whole block."""
        return self.placement.group if any(scope.loop in self.roles.spread for scope in self.scopes) else 0

    # Arrays

    def held(self, axes: Iterable[Axis]) -> Axes:
        """Those of the axes along which a thread holds several elements. A tuple keeps its order."""
        return tuple(a for a in (axes if isinstance(axes, tuple) else self.order(axes)) if self.places[a].registers > 1)

    def declare(self, names: Names, dtype: str, axes: Iterable[Axis], start: Expr | None = None) -> Array:
        held = self.held(axes)
        array = Array(variable(names, dtype, tuple(self.places[axis].registers for axis in held)), held)
        zero = isinstance(start, Const) and start.value == 0 and math.copysign(1, start.value) > 0
        self.add(Declare(array.var, start if zero or not held else None))
        if start is not None and held and not zero:
            self.fill(array, lambda _: start)
        return array

    def fill(self, array: Array, value: Callable[[Element], Expr], op: Op | None = None) -> Array:
        with self.each(array.axes) as element:
            self.assign(array.at(element), value(element), op)
        return array

    def start(self, names: Names, dtype: str, axes: Iterable[Axis], value: Callable[[Element], Expr]) -> Array:
        """An array with its first value."""
        held = self.held(axes)
        return self.fill(self.declare(names, dtype, held), value) if held else self.declare(names, dtype, (), value({}))

    def define(self, names: Names, dtype: str, axes: Iterable[Axis], value: Callable[[Element], Expr]) -> Array:
        """An array that is never assigned to again."""
        held = self.held(axes)
        return self.fill(self.declare(names, dtype, held), value) if held else Array(self.let(names, value({}), dtype))

    def find(self, key: object) -> Array | None:
        return next((scope.arrays[key] for scope in reversed(self.scopes) if key in scope.arrays), None)

    def keep(self, key: object, array: Array) -> None:
        self.scopes[-1].arrays[key] = array

    # Loops that are not unrolled

    def loops_of(self, axes: frozenset[Axis]) -> set[Axis]:
        spread = self.roles.spread
        return {axis for axis in self.loops if axis in axes or (axis in spread and not axes.isdisjoint(spread))}

    @property
    def open_loops(self) -> set[Axis]:
        return {scope.loop for scope in self.scopes if scope.loop}

    @contextlib.contextmanager
    def hoisted(self, axes: frozenset[Axis]) -> Iterator[None]:
        """Adds statements before the open loops that a value of these axes does not vary along."""
        loops, scopes = self.loops_of(axes), self.scopes
        assert loops <= self.open_loops and not self._nested, "a value is needed outside its loops"
        loops |= set(self.roles.spread if self.placement.lean else ())
        self.scopes = scopes[: 1 + max((n for n, scope in enumerate(scopes) if scope.loop in loops), default=0)]
        yield
        self.scopes = scopes

    @contextlib.contextmanager
    def before_loop(self) -> Iterator[None]:
        innermost = self.scopes.pop()
        yield
        self.scopes.append(innermost)

    @contextlib.contextmanager
    def looping(self, axis: Axis | None, loop: For | If, outer: For | If | None = None) -> Iterator[None]:
        """The loop, or the one around it, joins its scope when it closes, after whatever was hoisted out of it."""
        self.scopes.append(Scope(axis, loop.body))
        yield
        self.scopes.pop()
        self.add(outer or loop)
