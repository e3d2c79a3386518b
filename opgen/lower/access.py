"""Loads and stores, of global and of shared memory, in the widest vectors that the placement allows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen.ir import build, dtypes
from opgen.ir.nodes import Axes, Axis, Node, Op, volume
from opgen.lower.builder import Array, Element, Names
from opgen.lower.expressions import (
    ONE,
    ZERO,
    Address,
    Apply,
    Expr,
    Load,
    Var,
    address,
    all_of,
    convert,
    integer,
    select,
)
from opgen.lower.statements import Invoke, LoadVector, Ragged, Store, StoreVector
from opgen.lower.values import Values
from opgen.schedule.memory import Access


class Vector(NamedTuple):
    steps: dict[Axis, int]  # the elements that one access covers along each axis
    width: int
    ragged: Axis | None  # an axis of run-time size, along which one helper reaches all of a thread's vectors


class Accessor:
    """Reaches one buffer at one set of indices. `base` points to the buffer, or to this tile's part of it."""

    def __init__(self, values: Values, access: Access, base: Var) -> None:
        self.values, self.code, self.positions = values, values.code, values.positions
        self.access, self.base, self.stored = access, base, access.memory.dtype
        self._direct = direct = [along[0] for place in range(len(access.indices)) if (along := access.along(place))]
        self.axes: Axes = (*self.code.order(access.axes.difference(direct)), *direct)
        self.vector = self._vector()

    def _vector(self) -> Vector:
        steps: dict[Axis, int] = {}
        memory, width, places = self.access.memory, 1, self.code.places
        for back, stored in enumerate(reversed(memory.dims[-1] if memory.dims else ())):
            along = self.access.along(len(memory.axes) - 1 - back)
            if along is None:
                break
            (axis, start), vector = along, places[along[0]].vector
            if not stored.static and self.positions.unbounded:
                return Vector({axis: vector}, vector, None)
            if not stored.static and self.code.placement.tiles:
                break
            if not stored.static:
                return (
                    Vector({axis: places[axis].registers}, vector, axis) if vector > 1 else Vector({axis: 1}, 1, None)
                )
            if (start.op is Op.CONST and start.attr % vector) or stored.length % vector or not axis.static:
                break
            steps[axis], width = vector, width * vector
            if vector != stored.length:  # only a whole axis joins up with the next factor
                break
        return Vector(steps, width, None)

    @property
    def alignment(self) -> int:
        size = dtypes.itemsize(self.stored)
        return size if self.vector.ragged else min(size * self.vector.width, 16)

    def address(self, element: Element, *, clamp: bool = False) -> Address:
        positions, memory, offsets = self.positions, self.access.memory, []
        places = [(number, dim, within) for number, dim in enumerate(memory.dims) for within in range(len(dim))]
        for place, (number, dim, within) in enumerate(places):
            if along := self.access.along(place):
                find = positions.clamped if clamp and along[0] != self.vector.ragged else positions.position
                index = find(along[0], element, aligned=along[0] in self.vector.steps)
                index += integer(along[1].attr) if along[1].op is Op.CONST else self.values.at(along[1], element)
            elif axis := build.direct_axis(self.access.indices[place]):
                index = positions.clamped(axis, element)
            else:
                index = self.values.at(self.access.indices[place], element)
            if index != ZERO:
                stride = positions.parameters.stride(memory, number) * volume(dim[within + 1 :])
                if index.type == "int32" and stride != ONE and volume(memory.axes[place:], run_time=2**31) >= 2**31:
                    stride = convert(stride, "int64")
                offsets.append(index * stride)
        return address(self.base, *offsets)

    def _ragged(self) -> Ragged | None:
        axis, stage = self.vector.ragged, self.code.placement.stage
        if axis is None:
            return None
        assert stage
        place = self.code.places[axis]
        staging = (
            self.code.shared.scratch("staging", "uint8", stage.bytes * self.code.placement.block)
            if place.neighbours > 1 and (place.in_warps or place.lanes > 1)  # else they are not the lanes of one warp
            else None
        )
        return Ragged(place.steps, self.positions.left(axis), staging, place.neighbours, stage.bytes)

    def _one(self, element: Element, guard: Node | None) -> Expr:
        """Past an axis's end it gives 0 and reads nothing, which leaves the addresses a constant apart."""
        inside = self.positions.within(self._direct, element) + ([self.values.at(guard, element)] if guard else [])
        value: Expr = Load(self.address(element), self.stored)
        value = convert(value, "float32") if self.stored in dtypes.NARROW_FLOATS else value
        return select(all_of(inside), value, ZERO) if inside else value

    def load(self, names: Names, dtype: str, bounds: tuple[int, int] | None = None, guard: Node | None = None) -> Array:
        """An element is not needed where `guard` fails."""
        array = self._load(names, dtype, guard)
        if not bounds or bounds[0] <= 0 <= bounds[1] or not any(map(self.positions.overhangs, self.axes)):
            return array
        # The 0 that an idle thread gets would break the bounds, which a division or an address may rely on.
        return self.code.define(
            array.named("safe_{}"), dtype, array.axes, lambda e: select(array.at(e), array.at(e), integer(bounds[0]))
        )

    def _load(self, names: Names, dtype: str, guard: Node | None) -> Array:
        code, vector = self.code, self.vector
        if vector.width == 1:
            array = code.define(names, dtype, self.axes, lambda element: self._one(element, guard))
        else:
            array = code.declare(names, dtype, self.axes)
            with code.each(self.axes, vector.steps) as element:
                source = self.address(element, clamp=True)
                code.add(LoadVector(array.registers(element), source, vector.width, self._ragged()))
        before_rows = code.placement.resident and code.roles.spread and len(code.scopes) == 1
        if before_rows and array.axes and self.stored in dtypes.NARROW_FLOATS and dtype == "float32":
            code.add(Invoke("keep_unpacked", (array.registers(),), (code.placement.registers(array.axes),)))
        return array

    def store(
        self, name: str, value: Callable[[Element], Expr], held: Array | None, conditions: Sequence[Expr]
    ) -> None:
        """`held` is the value's own array, if it has one."""
        code, vector = self.code, self.vector
        if vector.width > 1 and (held is None or held.axes != code.held(self.axes)):
            dtype = value(dict.fromkeys(self.axes, ZERO)).type
            held = code.define((name, f"{name}_out", f"stored_{name}"), dtype, self.axes, value)
        with code.when(conditions), code.each(self.axes, vector.steps) as element:
            target = self.address(element)
            with code.when(self.positions.within(set(self.axes) - {vector.ragged}, element, vector.steps)):
                if held and vector.width > 1:
                    code.add(StoreVector(target, held.registers(element), vector.width, self._ragged()))
                else:
                    code.add(Store(target, convert(value(element), self.stored)))

    def update(self, op: Op, value: Expr, element: Element) -> None:
        target = self.address(element)
        self.code.add(Store(target, Apply(op, (Load(target, self.stored), value), self.stored)))
