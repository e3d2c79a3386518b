"""Which elements of each axis a thread holds, and which of those lie past the axis's end."""

from collections.abc import Collection, Iterable

from opgen.ir.nodes import Axis, Op
from opgen.lower.builder import Builder, Element
from opgen.lower.expressions import THREAD, ZERO, Apply, Expr, Var, bits, equal, less, smaller
from opgen.lower.parameters import Parameters


class Positions:
    """If `unbounded`, every element is known to lie inside its arrays, and every vector to be aligned."""

    def __init__(self, code: Builder, parameters: Parameters, *, unbounded: bool = False) -> None:
        self.code, self.parameters, self.unbounded = code, parameters, unbounded
        self.placement, self.places = code.placement, code.places
        self.live: list[Expr] = []  # the conditions under which the thread's row exists

    def first(self, axis: Axis) -> Expr:
        return next((scope.firsts[axis] for scope in reversed(self.code.scopes) if axis in scope.firsts), ZERO)

    def left(self, axis: Axis) -> Expr:
        return next(scope.left[axis] for scope in reversed(self.code.scopes) if axis in scope.left)

    def start_at(self, axis: Axis, first: Expr, left: Expr | None = None) -> None:
        """Sets the thread's first element along an axis, for the innermost open scope."""
        scope = self.code.scopes[-1]
        scope.firsts[axis] = first
        if left is None and not axis.static and self.overhangs(axis):
            names = tuple(f"{name}_left" for name in first.names) if isinstance(first, Var) else "left"
            left = self.code.let(names, smaller(self.parameters.size(axis) - first, self.places[axis].span), "int32")
        if left is not None:
            scope.left[axis] = left

    def position(self, axis: Axis, element: Element, *, aligned: bool = False) -> Expr:
        """An element's index along an axis. An `aligned` one starts a vector."""
        return self.first(axis) + self.offset(axis, element, aligned=aligned)

    def offset(self, axis: Axis, element: Element, *, aligned: bool) -> Expr:
        """From the thread's first element."""
        place, register = self.places[axis], element.get(axis, ZERO)
        if aligned or place.vector == 1:
            return register * place.neighbours
        if place.steps == 1 or place.neighbours == 1:
            return register
        return register // place.vector * (place.neighbours * place.vector) + register % place.vector

    def overhangs(self, axis: Axis) -> bool:
        """Whether some threads hold elements past the axis's end."""
        place = self.places[axis]
        if axis.static:
            return axis.length % place.span != 0
        return not self.unbounded and (place.looped or place.registers > 1)

    def within(self, axes: Iterable[Axis], element: Element, aligned: Collection[Axis] = ()) -> list[Expr]:
        conditions = []
        for axis in filter(self.overhangs, self.code.order(axes)):
            place, offset = self.places[axis], self.offset(axis, element, aligned=axis in aligned)
            if not axis.static:
                conditions.append(less(offset, self.left(axis)))
                continue
            if (
                axis not in aligned and place.vector > 1 and axis.length % place.vector == 0
            ):  # a vector is inside or outside as a whole
                step = element.get(axis, ZERO) // place.vector if place.steps > 1 else ZERO
                offset = step * (place.span // place.steps)
            conditions.append(less(self.first(axis) + offset, axis.length))
        return conditions

    def clamped(self, axis: Axis, element: Element, *, aligned: bool = False) -> Expr:
        """A position that is safe to read: an idle thread reads the last element, or vector, again."""
        position = self.position(axis, element, aligned=aligned)
        if not self.overhangs(axis):
            return position
        last = self.places[axis].vector if aligned and axis.static else 1
        return smaller(position, self.parameters.size(axis) - last)

    def lane(self, threads: int, shift: int, *, bounded: bool = False) -> Expr:
        """Some of the bits of the thread's number. If `bounded`, NVRTC can tell how large the result may be."""
        number = THREAD // (1 << shift)
        return number % threads if threads == 1 or bounded or threads << shift < self.placement.block else number

    def first_replica(self, mask: int) -> list[Expr]:
        """The condition that picks one among the threads that differ in these bits, and so hold the same value."""
        if mask == self.placement.block - 1:
            return [equal(THREAD, 0)]
        own = THREAD % (mask + 1) if mask & (mask + 1) == 0 else Apply(Op.AND, (THREAD, bits(mask)), "int32")
        return [equal(own, 0)] if mask else []

    def tile_number(self) -> Expr:
        """Which of its block's tiles a thread works on."""
        p = self.placement
        high = self.lane(p.tiles_per_block >> p.low_bits, p.low_bits + p.tile_bits)
        return high * (1 << p.low_bits) + self.lane(1 << p.low_bits, 0)
