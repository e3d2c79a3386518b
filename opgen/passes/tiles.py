"""Fuses a product, pointwise work, reductions and a second product, so that the first one's result is never stored.

The first product has an element for each *pair* of a row of one array and a row of another. Pairs are computed a tile
at a time, in every kernel that needs them. Whatever takes pairs and gives something else becomes a *sweep*, which goes
through the tiles along one axis. The backward's graph is rewritten by the same rules as the forward's.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Names, in_tiles, inherit
from opgen.ir.nodes import POINTWISE, SWEEPS, Axes, Axis, Node, Op, Tiling, make, ordered, volume, walk
from opgen.ir.printer import formula
from opgen.passes import chunks, diagonals, intervals, terms, tile_shapes, tuning
from opgen.passes.order import AxisOrder
from opgen.passes.pairs import Sizes

_EXPONENTIALS = (Op.EXP, Op.FAST_EXP, Op.SMALL_EXP)


class _UnfusableError(Exception):
    """Says why, in words for `--plan`."""


def fuse_tiles(graphs: Sequence[Graph], names: Names) -> tuple[list[Graph], list[str]]:
    """The first graph is the forward. Also gives a note on each product that it had to leave."""
    order, fused, notes = AxisOrder(graphs[0]), list(graphs), []
    for product, axes in _candidates(graphs[0], order):
        if not any(node.op is Op.DOT and node.axes >= set(axes) for node in fused[0].nodes()):
            continue
        try:
            _check_sides(product, axes)
            fused = _Fuser(axes, product.attr.operands, order, Sizes(graphs[-1]), names).rewrite(fused)
        except _UnfusableError as reason:
            notes.append(f"{formula(product, names)[:100]} is not fused with the product that follows: {reason}.")
    if fused != list(graphs):
        largest = Sizes(graphs[-1]).largest
        if left := [v for v in chunks.large_values(fused) if volume(v.axes) > tuning.LARGEST_UNCHUNKED * largest]:
            return list(graphs), [f"No products are fused, since {formula(left[0], names)[:100]} needs chunks."]
    return fused, notes


def _candidates(forward: Graph, order: AxisOrder) -> list[tuple[Node, tuple[Axis, Axis]]]:
    """Each product that reaches another through pointwise work, with an axis that this keeps and one that it sums."""

    def longest(axes: frozenset[Axis]) -> Axis:
        return max(reversed(order(axes)), key=lambda axis: volume([axis]))

    found: dict[tuple[Axis, Axis], Node] = {}
    for second in (node for node in forward.nodes() if node.op is Op.DOT and not node.holes):
        for x, other in (second.args, second.args[::-1]):
            for first in (node for node in terms.region(x, x.axes) if node.op is Op.DOT):
                for a, b in (first.args, first.args[::-1]):
                    kept, summed = a.axes - b.axes - other.axes, (b.axes - a.axes).intersection(second.over)
                    gathered = build.gathered_matrix(other, x, summed) and volume(summed) <= tile_shapes.WIDEST
                    if kept and summed and not gathered:  # short gathered matrices make grouped products
                        found.setdefault((longest(kept), longest(summed)), first)
    return sorted(((product, axes) for axes, product in found.items()), key=lambda pair: -volume(pair[0].axes))


def _check_sides(product: Node, axes: tuple[Axis, Axis]) -> None:
    _check_operands(product, product.over)
    for axis in axes:
        if volume([axis]) < tile_shapes.FRAGMENT:
            raise _UnfusableError(f"{axis} is shorter than {tile_shapes.FRAGMENT}")
    for rows in (arg.axes.difference(product.over) for arg in product.args):
        if volume(rows, run_time=tuning.FEWEST_TILED_ROWS) < tuning.FEWEST_TILED_ROWS:
            raise _UnfusableError(
                f"one operand has only {volume(rows)} rows, which would leave most of the device idle"
            )


def _check_operands(product: Node, width: Iterable[Axis]) -> None:
    width, most = tuple(width), tile_shapes.WIDEST
    if not product.attr:
        raise _UnfusableError(terms.why_not_half(product))
    if volume(width, run_time=most + 1) > most or volume(width) % 8:
        sizes = " * ".join(f"{axis}={axis.size}" if axis.static else f"the run-time size {axis}" for axis in width)
        raise _UnfusableError(f"{sizes} is not a comptime multiple of 8 up to {most}")


class _Online(NamedTuple):
    """A maximum along a tiled axis, and exp(x - maximum) as a kernel can compute it while the maximum still grows."""

    peak: Node
    power: Node


class _Fuser:
    def __init__(self, axes: tuple[Axis, Axis], dtype: str, order: AxisOrder, sizes: Sizes, names: Names) -> None:
        self.axes, self.tiling, self.order, self.sizes, self.names = axes, Tiling(axes, dtype), order, sizes, names
        self.done: dict[Node, Node] = {}
        self.pairs: set[Node] = set()  # of the graphs as they were
        self.online: dict[Node, _Online] = {}  # by the operand of the maximum
        self.products: dict[Hashable, Node] = {}  # by `_key`
        self.masks: dict[frozenset[Node], Node] = {}

    def rewrite(self, graphs: Sequence[Graph]) -> list[Graph]:
        for graph in graphs:
            for node in graph.nodes():
                if node not in self.done:
                    self.done[node] = self._convert(node, [self.done[arg] for arg in node.args])
                    inherit(self.names, node, self.done[node])
            if not self.pairs.isdisjoint(graph.requires):
                raise _UnfusableError("a requirement tests each of its elements")
        fused = [graph.mapped(self.done, self.names) for graph in graphs]
        for graph in fused:
            for node in (
                *(n for n in graph.nodes() if n.op in SWEEPS and n.attr.axes == self.axes),
                *in_tiles(graph.nodes()) & {*graph.values},
            ):
                self._check(node)
        return fused

    def _check(self, node: Node) -> None:
        term = node.args[0] if node.op in SWEEPS else node
        if self.sizes.unlike_any_port(node.axes) and node.axes >= set(self.axes):
            raise _UnfusableError(f"{formula(node, self.names)[:100]} would be stored for every pair")
        if not term.axes >= set(self.axes) or term not in in_tiles(terms.region(term, self.axes)):
            raise _UnfusableError(f"{formula(node, self.names)[:100]} does not depend on it where it is not masked")
        if not tile_shapes.fits_alone(node, self.axes):
            raise _UnfusableError("the operands of one tile exceed the shared memory")

    def _convert(self, node: Node, args: list[Node]) -> Node:
        if node.op is Op.REDUCE and node.attr == "sum" and (inner := self._unsummed(node.args[0])):
            joined = make(Op.REDUCE, node.args, node.dtype, "sum", ordered({*node.over, *inner[1]}))
            return self._reduction(joined, inner[0])
        if node.op is Op.SCATTER and node.attr == "sum" and (total := self._by_distance(node, args)):
            return total
        if self.pairs.isdisjoint(node.args):
            if node.op is not Op.DOT or not node.axes >= set(self.axes):
                return build.rebuild(node, args)
            self.pairs.add(node)
            return self._pair_dot(node, args)
        if node.op in POINTWISE and not node.holes:
            self.pairs.add(node)
            return (self._exponential(node) if node.op in _EXPONENTIALS else None) or build.rebuild(node, args)
        if node.op is Op.REDUCE and not node.holes:
            return self._reduction(node, args[0])
        if node.op is Op.DOT and not node.holes and not self.pairs.issuperset(node.args):
            return self._product(node)
        raise _UnfusableError(f"its result goes into {formula(node, self.names)[:100]}, which moves elements")

    def _by_distance(self, node: Node, args: list[Node]) -> Node | None:
        term, summed = (args[0], ()) if node.args[0] in self.pairs else self._unsummed(node.args[0]) or (None, ())
        if term is None or not set(node.over) >= set(self.axes) or not diagonals.can_sum(args[1], self.axes):
            return None
        rest, totals = set(node.over) - set(self.axes), []
        for each in diagonals.triangles(term, args[1], self.tiling, self.names):
            fuser = _Fuser(each.tiling.axes, self.tiling.dtype, self.order, self.sizes, self.names)
            loops = (*self.order({*summed, *rest - each.ids.axes}), each.along)
            tiles = fuser._sweep("sum", *fuser._lift(each.term, 0), loops)
            self.names.setdefault(tiles, "diagonal_sums")
            ids = build.clamp(each.ids, node.into)
            totals.append(build.scatter(tiles, ids, {*rest & ids.axes, each.diagonal, *each.tiling.axes}, node.into))
        return build.add(*totals)

    def _unsummed(self, x: Node) -> tuple[Node, Axes] | None:
        """A multiple of a sum that keeps every pair, as its term and that sum's axes. A further sum can take both."""
        if x in self.pairs or not x.axes >= set(self.axes):
            return None
        if x.op is Op.REDUCE and x.attr == "sum" and x.args[0] in self.pairs:
            return self.done[x.args[0]], x.over
        for operand in terms.multiplied(x):
            inner = self._unsummed(operand)
            if inner and x.args.count(operand) == 1 and x.axes.isdisjoint(inner[1]):
                return build.rebuild(x, [inner[0] if arg is operand else self.done[arg] for arg in x.args]), inner[1]
        return None

    def _width(self, product: Node, axes: Iterable[Axis]) -> Axes:
        _check_operands(product, width := self.order(axes))
        if product.attr.operands != self.tiling.dtype:
            raise _UnfusableError("the products round to different dtypes")
        return width

    def _pair_dot(self, node: Node, args: list[Node]) -> Node:
        """A guard on whole rows of an operand becomes one on the result, which spares a masked copy."""
        if node.holes or any(arg.axes >= set(self.axes) for arg in args):
            raise _UnfusableError(f"{formula(node, self.names)[:100]} is not a product of a row by a row")
        (a, first), (b, second) = (terms.unguarded(arg, node.over) for arg in args)
        product = make(Op.PAIR_DOT, (a, b), node.dtype, self.tiling, self._width(node, node.over))
        inherit(self.names, node, product)
        return build.where(build.all_of(first + second), product, 0)

    def _split(self, over: Axes) -> tuple[Axes, Axes]:
        """The axes that a sweep loops over, the tiled one last, and those that are left to reduce afterwards."""
        tiled = next((axis for axis in reversed(self.axes) if axis in over), None)
        if tiled is None:
            return self.order(over), ()
        operands = (arg for node in self.pairs if node.op is Op.DOT for arg in node.args if tiled not in arg.axes)
        inner = frozenset(over).difference([tiled], *(arg.axes for arg in operands))
        return (*self.order(inner), tiled), tuple(axis for axis in over if axis not in inner and axis != tiled)

    def _lift(self, term: Node, nothing: float) -> tuple[Node, Node]:
        """The term where it is visible, and the mask of positions outside which it is `nothing`."""
        found = [c for c in terms.find_masks(term, self.axes, nothing) if intervals.of_positions(c, self.axes)]
        visible = self.masks.setdefault(frozenset(found), build.all_of(found))
        return terms.assuming(term, found, self.axes, self.names), visible

    def _sweep(self, kind: str, term: Node, visible: Node, loops: Axes) -> Node:
        bounds = term.bounds and dtypes.INT64
        return make(Op.PAIR_REDUCE, (term, visible), term.dtype, self.tiling._replace(kind=kind), loops, (), bounds)

    def _reduction(self, node: Node, x: Node) -> Node:
        kind = {"peak": "max", "unrolled": "sum"}.get(node.attr, node.attr)
        (loops, rest), (term, visible) = self._split(node.over), self._lift(x, build.identity(kind, x.dtype).attr)
        if kind == "max" and dtypes.is_float(x.dtype) and loops[-1] in self.axes and not rest:
            return self._peak(node, term, visible, loops)
        if kind != "sum" or not dtypes.is_float(x.dtype):
            return build.reduce(kind, self._sweep(kind, term, visible, loops), rest)
        if known := self._through_product(term, visible, loops):
            return build.reduce(kind, known, rest)
        outside = [pair for pair in terms.factors(term)[0] if _waits(pair[0], loops)]
        total = self._sweep(kind, terms.without(term, dict(outside), self.names), visible, loops)
        return build.reduce(kind, self._scaled(node, total, outside, term), rest)

    def _peak(self, node: Node, term: Node, visible: Node, loops: Axes) -> Node:
        """A positive constant factor of the term joins the exponential's own. It changes no order, and no rounding."""
        term, scale = _unscaled(term)
        peak = self._sweep("max", term, visible, loops)
        shift = build.apply(Op.MAXIMUM, peak, float(np.finfo(term.dtype).min))  # so that -inf gives 0, and not NaN
        power = build.apply(Op.FAST_EXP2, build.mul(build.sub(term, shift), scale * math.log2(math.e)))
        inherit(self.names, node, peak)
        self.names.setdefault(shift, "shift")
        self.online[node.args[0]] = _Online(node, build.where(visible, power, 0))
        return build.mul(peak, scale)

    def _exponential(self, node: Node) -> Node | None:
        """exp(x - s) is exp(x - peak) * exp(peak - s), where s is made from the peak of x. The last is one per row."""
        x, subtracted = node.args[0], list[Node]()
        while x.op is Op.SUB and x not in self.online:
            x, subtracted = x.args[0], [x.args[1], *subtracted]
        if x not in self.online:
            return None
        peak, power = self.online[x]
        if peak not in walk(subtracted) or any(not s.axes.isdisjoint(peak.over) for s in subtracted):
            return None
        inherit(self.names, node, power.args[1] if power.op is Op.WHERE else power)
        exponent = build.const(-0.0, x.dtype) if subtracted[0] is peak else self.done[peak]
        for shift in subtracted[subtracted[0] is peak :]:
            exponent = build.sub(exponent, self.done[shift])
        return build.mul(power, build.apply(Op.EXP, exponent))

    def _product(self, node: Node) -> Node:
        x, b = map(self.done.__getitem__, node.args if node.args[0] in self.pairs else node.args[::-1])
        (loops, rest), width = self._split(node.over), self._width(node, b.axes - x.axes)
        if loops[-1] not in self.axes or b.axes >= set(self.axes) or not tile_shapes.can_lay_out(width):
            raise _UnfusableError(f"{formula(node, self.names)[:100]} is not a sum of weighted rows")
        x = x.args[0] if x.op is Op.NARROW else x
        shields = terms.unguarded(node.args[node.args[0] in self.pairs], width)[1]
        used = [part for guard in shields for part in self._in_tile(guard, x)]
        b, (term, visible) = terms.unguarded(b, width)[0], self._lift(x, 0)
        found = terms.factors(term)[0]
        outside = [pair for pair in found if _modest(pair[0]) or _waits(pair[0], loops)]
        rest_in_range = all(pair in outside or pair[0].op is Op.FAST_EXP2 or not pair[0].axes for pair in found)
        if self.tiling.dtype == "float16" and not rest_in_range:  # without the factors it could overflow
            outside = []
        inner_term = terms.without(term, dict(outside), self.names)
        product = make(
            Op.PAIR_PRODUCT, (inner_term, visible, b, build.all_of(used)), x.dtype, self.tiling, loops, width
        )
        guards = terms.conjuncts(visible) + used
        if all(not factor.axes for factor, _ in terms.factors(inner_term)[0] if factor.axes.isdisjoint(loops)):
            self.products.setdefault(self._key(terms.factors(inner_term), guards, b, loops), product)
        result = build.reduce("sum", self._scaled(node, product, outside, term), rest)
        return build.apply(Op.NARROW, result, attr=node.attr.result) if node.attr.result else result

    def _in_tile(self, guard: Node, x: Node) -> list[Node]:
        """A row that no pair uses is shielded, as it may hold NaN. A warp need only look at its own pairs for that."""
        if guard.op is Op.REDUCE and guard.attr == "any":
            parts = terms.conjuncts(self.done[guard.args[0]])
            if all(terms.masks(x, part, self.axes) for part in parts):
                return parts
        return terms.conjuncts(self.done[guard])

    def _scaled(self, node: Node, total: Node, outside: Sequence[tuple[Node, int]], term: Node) -> Node:
        """A sum's factors put back. A sum that is all masked, or has no terms, stays 0 whatever they are."""
        scaled = terms.times(total, outside)
        varying = {factor for factor, _ in outside if factor.op is not Op.CONST}
        if scaled is not total and node in self.names:
            self.names.setdefault(total, f"{self.names[node].removesuffix('_sum')}_sum")
        if varying and self._is_guarded(node, varying):
            return build.where(build.equal(total, 0), 0, scaled)
        return build.where(build.less(0, build.size(total.over)), scaled, 0) if varying and total.over else scaled

    def _is_guarded(self, node: Node, factors: set[Node]) -> bool:
        operand = self.done[next((arg for arg in node.args if arg in self.pairs), node.args[0])]
        guarded = (part.args[1] for part in terms.region(operand, self.axes) if terms.is_guard(part))
        return any(not factors.isdisjoint(dict(terms.factors(part)[0])) for part in guarded)

    def _key(
        self, term: tuple[list[tuple[Node, int]], list[Node]], guards: list[Node], b: Node, loops: Axes
    ) -> Hashable:
        """Equal for two products that differ only in factors that their loops do not vary."""
        varying = [pair for pair in term[0] if not pair[0].axes.isdisjoint(loops)]
        bare = terms.times(build.const(1, b.dtype), varying)
        needed = (
            g for g in (*term[1], *guards) if not g.axes.isdisjoint(loops) and not terms.masks(bare, g, self.axes)
        )
        return frozenset(Counter(varying).items()), frozenset(needed), b, loops

    def _through_product(self, term: Node, visible: Node, loops: Axes) -> Node | None:
        """sum(w * dot(a, b)) is sum(a * dot(w, b)), which needs no sweep if that product is known."""
        found, guards = terms.factors(term)
        for place, (factor, power) in enumerate(found):
            others = found[:place] + found[place + 1 :]
            for a, b in (factor.args, factor.args[::-1]) if factor.op is Op.PAIR_DOT and power > 0 else ():
                known = self.products.get(self._key((others, guards), terms.conjuncts(visible), b, loops))
                if known and set(known.into) == set(factor.over) and a.axes.isdisjoint(loops):
                    inside = [(f, -p) for f, p in terms.factors(known.args[0])[0] if not f.axes]
                    outside = [pair for pair in others if pair[0].axes.isdisjoint(loops)]
                    total = build.reduce("sum", build.mul(a, known), known.into)
                    scaled = build.where(build.equal(total, 0), 0, terms.times(total, outside + inside))
                    rows = (g for g in (*guards, *terms.conjuncts(visible)) if g.axes.isdisjoint(loops))
                    return build.where(build.all_of(rows), scaled, 0)
        return None


def _unscaled(x: Node) -> tuple[Node, float]:
    if x.op is Op.WHERE and build.is_const(x.args[2], -math.inf):
        inner, scale = _unscaled(x.args[1])
        return build.where(x.args[0], inner, x.args[2]), scale
    for inner, factor in (x.args, x.args[::-1]) if x.op is Op.MUL else ():
        if _modest(factor) and 0 < factor.attr <= 1:
            return inner, factor.attr
    return x, 1.0


def _modest(factor: Node) -> bool:
    return factor.op is Op.CONST and 2**-8 <= abs(factor.attr) <= 2**8


def _waits(factor: Node, loops: Axes) -> bool:
    """Whether a factor is one for each row, and is known only after a sweep."""
    return factor.axes.isdisjoint(loops) and any(node.op in SWEEPS for node in walk([factor]))
