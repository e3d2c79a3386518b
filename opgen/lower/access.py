"""Loads and stores, of global and of shared memory, in the widest vectors that the placement allows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen.ir import build, dtypes
from opgen.ir.nodes import Axes, Axis, Node, volume
from opgen.lower import expressions as cpp
from opgen.lower.expressions import STORED, Expr
from opgen.lower.frame import Array, Element, Frame
from opgen.schedule.memory import Access

Evaluate = Callable[[Node, Element], Expr]


class Vector(NamedTuple):
    steps: dict[Axis, int]  # the elements that one access covers along each axis
    width: int
    ragged: Axis | None  # an axis of run-time size, along which one helper reaches all of a thread's vectors


class Accessor:
    """Reaches one buffer at one set of indices. `base` points to the buffer, or to this tile's part of it."""

    def __init__(self, frame: Frame, access: Access, base: Expr, evaluate: Evaluate) -> None:
        self.frame, self.access, self.base, self.evaluate = frame, access, base, evaluate
        self.stored = STORED[access.memory.dtype]
        self._direct = direct = [along[0] for place in range(len(access.indices)) if (along := access.along(place))]
        self.axes: Axes = (*frame.order(access.axes.difference(direct)), *direct)
        self.vector = self._vector()

    def _vector(self) -> Vector:
        steps: dict[Axis, int] = {}
        memory, width = self.access.memory, 1
        for back, stored in enumerate(reversed(memory.dims[-1] if memory.dims else ())):
            along = self.access.along(len(memory.axes) - 1 - back)
            if along is None:
                break
            (axis, offset), vector = along, self.frame.places[along[0]].vector
            if not stored.static and self.frame.unbounded:
                return Vector({axis: vector}, vector, None)
            if not stored.static:
                whole = self.frame.places[axis].registers
                return Vector({axis: whole}, vector, axis) if vector > 1 else Vector({axis: 1}, 1, None)
            if offset % vector or stored.length % vector or not axis.static:
                break
            steps[axis], width = vector, width * vector
            if vector != stored.length:  # only a whole axis joins up with the next factor
                break
        return Vector(steps, width, None)

    @property
    def alignment(self) -> int:
        size = dtypes.itemsize(self.access.memory.dtype)
        return size if self.vector.ragged else min(size * self.vector.width, 16)

    def _address(self, element: Element, *, clamp: bool) -> str:
        frame, memory, address = self.frame, self.access.memory, self.base
        places = [(number, dim, within) for number, dim in enumerate(memory.dims) for within in range(len(dim))]
        for place, (number, dim, within) in enumerate(places):
            if along := self.access.along(place):
                find = frame.clamped if clamp and along[0] != self.vector.ragged else frame.position
                index = cpp.plus(find(along[0], element, aligned=along[0] in self.vector.steps), cpp.integer(along[1]))
            elif axis := build.direct_axis(self.access.indices[place]):
                index = frame.clamped(axis, element)
            else:
                index = self.evaluate(self.access.indices[place], element)
            if index.text != "0":
                stride = cpp.times(frame.parameters.stride(memory, number), cpp.integer(volume(dim[within + 1 :])))
                if index.type == stride.type == "int" and volume(memory.axes[place:], run_time=2**31) >= 2**31:
                    stride = stride if stride.text == "1" else cpp.convert(stride, "long long")
                address = cpp.plus(address, cpp.times(index, stride))
        return address.text

    def _vector_call(self, verb: str, registers: str, element: Element, *, reads: bool) -> str:
        address, width, ragged = self._address(element, clamp=reads), self.vector.width, self.vector.ragged
        args = f"{registers}, {address}" if reads else f"{address}, {registers}"
        if ragged is None:
            return f"{verb}<{width}>({args})"
        frame = self.frame
        return f"{verb}_upto<{width}, {frame.places[ragged].steps}>({args}, {frame.left[ragged]}, {frame.stages})"

    def _one(self, element: Element, ctype: str) -> Expr:
        """Past an axis's end it gives 0 and reads nothing, which leaves the addresses a constant apart."""
        inside = self.frame.within(self._direct, element)
        value = cpp.call("load", self.stored, self._address(element, clamp=False))
        value = cpp.convert(value, "float") if self.stored in cpp.HALVES else value._replace(type=ctype)
        return Expr(f"{' && '.join(inside)} ? {value} : 0", ctype, cpp.CHOICE) if inside else value

    def load(self, hint: str, ctype: str, bounds: tuple[int, int] | None = None) -> Array:
        array = self._load(hint, ctype)
        if not bounds or bounds[0] <= 0 <= bounds[1] or not any(map(self.frame.overhangs, self.axes)):
            return array
        # The 0 that an idle thread gets would break the bounds, which a division or an address may rely on.
        bounded = self.frame.declare(hint, ctype, array.axes)
        with self.frame.each(array.axes) as element:
            self.frame.do(
                f"{bounded.at(element)} = {array.at(element)} ? {array.at(element)} : {cpp.integer(bounds[0])}"
            )
        return bounded

    def _load(self, hint: str, ctype: str) -> Array:
        frame = self.frame
        if not frame.held(self.axes):
            return Array(frame.let(hint, self._one({}, ctype), ctype).text, ctype, ())
        array = frame.declare(hint, ctype, self.axes)
        with frame.each(self.axes, self.vector.steps) as element:
            if self.vector.width > 1:
                verb = "read_halves" if self.stored in cpp.HALVES else "read"
                frame.do(self._vector_call(verb, array.address(element), element, reads=True))
            else:
                frame.do(f"{array.at(element)} = {self._one(element, ctype)}")
        before_rows = frame.placement.resident and frame.roles.spread and len(frame.scopes) == 1
        if before_rows and self.stored in cpp.HALVES and ctype == "float":
            frame.do(f"keep_unpacked<{frame.placement.registers(array.axes)}>({array.start})")
        return array

    def store(self, hint: str, value: Callable[[Element], Expr], held: Array | None, conditions: Sequence[str]) -> None:
        """`held` is the value's own array, if it has one."""
        frame = self.frame
        if self.vector.width > 1 and (held is None or held.axes != frame.held(self.axes)):
            held = frame.declare(hint, value(dict.fromkeys(self.axes, "0")).type, self.axes)
            with frame.each(self.axes) as element:
                frame.do(f"{held.at(element)} = {value(element)}")
        with frame.when(conditions), frame.each(self.axes, self.vector.steps) as element:
            address = self._address(element, clamp=False)
            with frame.when(frame.within(set(self.axes) - {self.vector.ragged}, element, self.vector.steps)):
                if held and self.vector.width > 1:
                    frame.do(self._vector_call("write", held.address(element), element, reads=False))
                else:
                    frame.do(f"store({address}, {cpp.convert(value(element), self.stored)})")

    def add(self, value: Expr, element: Element) -> None:
        address = self._address(element, clamp=False)
        self.frame.do(f"store({address}, {cpp.infix(cpp.call('load', self.stored, address), '+', value, cpp.SUM)})")
