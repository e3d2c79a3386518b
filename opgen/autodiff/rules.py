"""How a cotangent passes from a node to one of its operands. The sweep itself handles scans."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Generic, NamedTuple

from opgen.autodiff import derivatives, masks
from opgen.autodiff.cotangents import Algebra, C, Masked, anywhere
from opgen.autodiff.derivatives import Product
from opgen.ir import build, permutations
from opgen.ir.graph import substitute
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, Scan, fresh, walk

WIDEST_PAIRWISE_PRODUCT = 32  # a longer product's gradient takes two scans


class Edge(NamedTuple):
    """One operand of a node. In a scan's step, `args` and `result` are the forward's values as it recorded them."""

    node: Node
    operand: int
    args: Sequence[Node]
    result: Node


def _by(*factors: tuple[Node, int], sign: int = 1) -> Product:
    return Product(Fraction(sign), factors)


class Rules(Generic[C]):
    def __init__(
        self, algebra: Algebra[C], new_hole: Callable[[str, frozenset[Axis]], Node], forward: Sequence[Node]
    ) -> None:
        self.algebra, self.new_hole, self._scalings = algebra, new_hole, masks.scalings(forward)

    def pull(self, edge: Edge, cotangent: C) -> C:
        """The operand's share of the cotangent, summed over the axes along which the operand was broadcast."""
        node = edge.node
        target = node.args[edge.operand].axes
        if node.op in POINTWISE:
            return self.narrow(self._pointwise(edge, cotangent), node.axes - target)
        if node.op is Op.REDUCE:
            return self.narrow(self._reduction(edge, cotangent), frozenset(node.over) - target)
        if node.op is Op.SCATTER and node.attr == "max":
            return self.narrow(self._scattered_maximum(edge, cotangent), edge.args[1].axes - target)
        weights = None
        if node.op is Op.WINDOW:  # the taps of a filter then all shift one value
            cotangent, weights = self.algebra.split(cotangent, frozenset(node.into))
        masked = self.algebra.freeze(cotangent)
        match node.op:
            case Op.GATHER if back := permutations.inverse(edge.args[1], node.over):
                share, covers = _mapped(masked, lambda x: build.gather(x, node.over, back)), node.axes
            case Op.GATHER:
                share, covers = _scatter_back(edge, masked), target.union(node.over)
            case Op.SCATTER:
                share = _mapped(masked, lambda x: build.gather(x, node.into, edge.args[1]))
                covers = target | edge.args[1].axes
            case Op.RESHAPE:
                share, covers = (
                    _mapped(masked, lambda x: build.reshape(x, node.into, node.over)),
                    target.union(node.over),
                )
            case Op.WINDOW:
                (over,), (into,) = node.over, node.into
                inside = Masked(masked.value, (*masked.guards, build.TRUE))  # once moved, TRUE is "in the window"
                share, covers = _mapped(inside, lambda x: build.window(x, into, over, -node.attr)), target
            case Op.DOT:
                share, covers = _through_dot(edge, masked), target
            case _:
                raise AssertionError(f"{node} has no gradient rule")
        moved = self.algebra.of(share)
        return self.narrow(self.algebra.times(moved, weights) if weights else moved, covers - target)

    def narrow(self, cotangent: C, axes: frozenset[Axis]) -> C:
        return self.algebra.sum(cotangent, axes) if axes else cotangent

    def _pointwise(self, edge: Edge, cotangent: C) -> C:
        algebra, (node, operand, args, result) = self.algebra, edge
        if node.op is Op.POW:  # x**0 and 0**y are constant
            other = build.negate(build.equal(args[1 - operand], 0))
            cotangent = algebra.guard(cotangent, other)
        if node.op in (Op.ATAN2, Op.HYPOT):  # at the origin they have no slope, and get none
            cotangent = algebra.guard(cotangent, build.negate(build.all_of(build.equal(arg, 0) for arg in args)))
        if (node, operand) in self._scalings:
            infinite = build.equal(build.apply(Op.ABS, args[1 - operand]), math.inf)
            left_out = build.all_of([infinite, build.equal(algebra.freeze(cotangent).value, 0)])
            cotangent = algebra.guard(cotangent, build.negate(left_out))
        if node.op in derivatives.DEFINITIONS:
            return algebra.times(cotangent, derivatives.derivative(node.op, operand, args, result))
        match node.op:
            case Op.WHERE:
                return algebra.guard(cotangent, args[0] if operand == 1 else build.negate(args[0]))
            case Op.CAST:  # between a float64 scalar and the compute dtype
                masked = algebra.freeze(cotangent)
                return algebra.of(Masked(build.cast(masked.value, args[0].dtype), masked.guards))
            case Op.ABS:
                return algebra.times(cotangent, _by((build.apply(Op.SIGN, args[0]), 1)))
            case Op.MOD if operand == 1:
                return algebra.times(cotangent, _by((build.apply(Op.FLOORDIV, *args), 1), sign=-1))
            case Op.MAXIMUM | Op.MINIMUM:
                mine, other = args[operand], args[1 - operand]
                loses = build.less(mine, other) if node.op is Op.MAXIMUM else build.less(other, mine)
                share = build.where(build.equal(*args), 0.5, 1.0, dtype=node.dtype)
                return algebra.times(algebra.guard(cotangent, build.negate(loses)), _by((share, 1)))
        assert node.op in (Op.MOD, Op.NARROW, Op.OR_ELSE), f"{node} has no gradient rule"
        return cotangent

    def _reduction(self, edge: Edge, cotangent: C) -> C:
        node, _, (x,), result = edge
        if node.attr == "sum":
            return cotangent
        if node.attr == "prod":
            factors = []
            for axis in reversed(node.over):
                factors.append((self._product_of_others(x, axis, in_step=bool(node.holes)), 1))
                x = build.reduce("prod", x, [axis])
            return self.algebra.times(cotangent, _by(*factors))
        wins = build.negate(build.less(x, result) if node.attr == "max" else build.less(result, x))
        ties = build.reduce("sum", build.cast(wins, node.dtype), node.over)
        return self.algebra.times(self.algebra.guard(cotangent, wins), _by((ties, -1)))

    def _scattered_maximum(self, edge: Edge, cotangent: C) -> C:
        algebra, (node, _, (x, ids), result) = self.algebra, edge

        def at_entries(value: Node) -> Node:
            return build.gather(value, node.into, ids)

        wins = build.negate(build.less(x, at_entries(result)))
        ties = build.scatter(build.cast(wins, node.dtype), ids, node.over, node.into)
        share = algebra.of(_mapped(algebra.freeze(cotangent), at_entries))
        return algebra.times(algebra.guard(share, wins), _by((at_entries(ties), -1)))

    def _product_of_others(self, x: Node, axis: Axis, *, in_step: bool) -> Node:
        """Without a division, so that it and its own derivatives hold where elements are 0."""
        if in_step or x.holes or (axis.static and axis.length <= WIDEST_PAIRWISE_PRODUCT):
            twin = fresh(axis, x.axes | {axis})
            itself = build.equal(build.iota(axis), build.iota(twin))
            return build.reduce("prod", build.where(itself, 1, build.reshape(x, (axis,), (twin,))), [twin])
        sides = []
        for reverse in (False, True):
            carry, one = self.new_hole(x.dtype, x.axes | {axis}), build.const(1, x.dtype)
            loop = build.scan(Scan(axis, reverse, build.size((axis,)), (carry,), (one,), (build.mul(carry, x),)))
            sides.append(build.trace(loop, carry))
        return build.mul(*sides)


def _mapped(masked: Masked, move: Callable[[Node], Node]) -> Masked:
    return Masked(move(masked.value), tuple(map(move, masked.guards)))


def _scatter_back(edge: Edge, masked: Masked) -> Masked:
    node, ids = edge.node, edge.args[1]
    entries = node.axes - node.args[0].axes.difference(node.over)

    def scatter(x: Node) -> Node:
        return build.scatter(x, ids, entries, node.over)

    outer = [guard for guard in masked.guards if not guard.axes & entries]
    inner = build.all_of(guard for guard in masked.guards if guard.axes & entries)
    if entries & ids.axes:  # an element that nothing selects is a branch not taken
        selected: Sequence[Node] = [build.less(0, scatter(build.cast(inner, node.dtype)))]
    else:
        selected = [*anywhere([inner], entries), build.equal(build.iota(*node.over), ids)]
    return Masked(scatter(masked.value), (*outer, *selected))


def _through_dot(edge: Edge, masked: Masked) -> Masked:
    """A guard masks both operands, or a NaN in a masked row of one would reach the other's gradient.

    That costs a reduction and a copy. It is left out for a guard that lets a NaN product through, as a ReLU's does.
    """
    mine, other = edge.node.args[edge.operand], edge.args[1 - edge.operand]
    over = edge.node.axes - mine.axes
    given = [guard for guard in masked.guards if guard.axes and not masks.holds_at_nan(guard, edge.result)]
    free = not build.gathered_matrix(other, masked.value, over)  # a mask for each entry would rule out grouping
    whole = [guard for guard in masked.guards if guard in given or (free and guard.axes <= other.axes)]
    for guard in whole:
        if guard.axes & over:
            wider = guard if guard.axes <= other.axes else _once_reached(guard)
            other = build.where(masks.somewhere(wider, wider.axes - other.axes), other, 0)
    outer = tuple(guard for guard in masked.guards if not guard.axes & over)
    value = build.where(build.all_of(outer), build.dot(masked.value, other, over, edge.node.attr), 0)
    return Masked(value, outer)


def _once_reached(guard: Node) -> Node:
    """A guard in a scan's backward, taking its sequence to have a cotangent. Only this can be reduced over steps."""
    carried = (node for node in walk([guard], lambda node: node.args if node.holes else ()) if node.op is Op.HOLE)
    return substitute([guard], dict.fromkeys(carried, build.TRUE))[0]


def through_custom(target: Node, gradient: Node, bound: Collection[int], cotangents: Mapping[Node, Masked]) -> Masked:
    """A custom gradient at the cotangents of its holes. Any other of the holes `bound` is 0."""
    nodes = walk([gradient])
    guards: tuple[Node, ...] = ()
    if len(cotangents) == 1:
        ((hole, masked),) = cotangents.items()
        mixed = [axis for node in nodes if hole.attr in node.holes for axis in node.over]
        guards = anywhere(masked.guards, (hole.axes - target.axes - gradient.axes).union(mixed))
    # A scan that the pullback reads may hold this very node, whose holes are bound there.
    known = {node: node for node in nodes if node.holes.isdisjoint(bound)}
    known |= {node: build.const(0, node.dtype) for node in nodes if node.op is Op.HOLE and node.attr in bound}
    (value,) = substitute([gradient], known | {hole: masked.value for hole, masked in cotangents.items()})
    return Masked(build.where(build.all_of(guards), value, 0), guards)
