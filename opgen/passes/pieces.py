"""Cuts a long reduction of comptime size into pieces, so that a few long rows still fill the device.

Each piece gets a block, and a second reduction merges the pieces in a fixed order. The signature alone decides the
pieces, so a row has the same bits in any batch.
"""

import itertools
import math
from collections.abc import Callable, Mapping

from opgen.ir import build
from opgen.ir.graph import Graph, inherit
from opgen.ir.naming import candidates
from opgen.ir.nodes import POINTWISE, Axes, Axis, Kind, Node, Op, volume
from opgen.passes import statistics, tuning
from opgen.passes.arithmetic import is_softmax_total
from opgen.passes.indexing import COMBINES, index, term_by_term
from opgen.passes.order import AxisOrder
from opgen.passes.spread import Spreader
from opgen.passes.terms import region


class _Pieces:
    """The axes `outer` count the pieces of a reduction, and `inner` run within one.

    One axis is cut into windows of equal length. The last window starts early, so that none passes the axis's end, and
    its elements that the one before has already taken are masked.
    """

    def __init__(self, over: Axes, elements: int, *, in_columns: bool = False) -> None:
        self.in_columns = in_columns
        number = next(n for n in range(len(over)) if volume(over[n + 1 :]) <= elements)
        self.axis, inside = over[number], over[number + 1 :]
        count = -(-self.axis.length // max(elements // volume(inside), 1))
        length = -(-self.axis.length // count)
        while not inside and math.gcd(length, tuning.WIDEST_VECTOR) != math.gcd(self.axis.length, tuning.WIDEST_VECTOR):
            length += 1  # so that every window is as aligned as the row
        self.counts = Axis(f"{self.axis.name}'piece", -(-self.axis.length // length), Kind.PIECES)
        self.within = Axis(f"{self.axis.name}'within", length)
        self.outer, self.inner = (*over[:number], self.counts), (self.within, *inside)[length == 1 :]
        first = build.mul(build.iota(self.counts), length)
        self.start = build.apply(Op.MINIMUM, first, self.axis.length - length)
        self.position = build.add(build.iota(self.within), self.start, attr="window")
        self.taken = build.sub(first, self.start) if self.start is not first else build.const(0, "int64")

    def of(self, x: Node) -> Node:
        return index(x, {self.axis: self.position}, always_push=True)

    def masked(self, x: Node, kind: str) -> Node:
        return build.where(build.less(build.iota(self.within), self.taken), build.identity(kind, x.dtype), x)

    def reduce(self, kind: str, x: Node) -> Node:
        return build.reduce(kind, self.masked(x, kind), self.inner)

    def size(self, dtype: str) -> Node:
        return build.cast(
            build.mul(build.sub(self.within.length, self.taken), volume(self.inner) // self.within.length), dtype
        )

    def merge(self, kind: str, partial: Node) -> Node:
        """Few pieces are merged term by term, which the kernel that needs the result can do for itself.

        Not so the pieces of columns: each thread would read every piece of its own column.
        """
        if volume(self.outer) > tuning.SHORT_AXIS or self.in_columns or kind not in COMBINES:
            return build.reduce(kind, partial, self.outer)
        return term_by_term(kind, partial, self.outer)


def _down_columns(node: Node, along: Axes, order: AxisOrder) -> _Pieces | None:
    """Pieces for a reduction whose result has the contiguous axis, or has it but for a few neighbours, as a group."""
    axes = order(node.args[0].axes)
    group = tuple(itertools.takewhile(along.__contains__, reversed(axes)))[::-1]
    down = tuple(axis for axis in along if axis not in group)
    if volume(down, run_time=0) <= tuning.LONGEST_WHOLE_COLUMN or volume(group) > tuning.WIDEST_GROUP:
        return None
    read = (part for part in region(node.args[0], along) if part.op not in POINTWISE)
    whole = any(part.axes >= node.axes and not part.axes.isdisjoint(along) for part in read)  # else it reduces pairs
    if not whole or volume(axes[-1 - len(group) :]) < tuning.WARP:
        return None
    pieces = _Pieces(down, tuning.column_piece(volume(down)), in_columns=True)
    pieces.outer += group
    return pieces


def split_long_rows(graph: Graph) -> Graph:
    order, spreader, names = AxisOrder(graph), Spreader(graph), graph.names
    done: dict[Node, Node] = {}

    def named(partial: Node, whole: Node) -> Node:
        names.setdefault(partial, f"piece_{candidates(whole, names)[0]}")
        return partial

    def cut(node: Node) -> Node | None:
        across = spreader.across(node.over, node.axes) if node.op is Op.REDUCE else ()
        along = order(axis for axis in node.over if axis not in across)
        length, rows = volume(along, run_time=0), volume(node.axes.difference(node.into), run_time=1)
        if not node.args[0].axes.issuperset(node.over) or length <= tuning.LONGEST_WHOLE_COLUMN:
            return None
        few_rows = node.op is Op.REDUCE and not across and rows < tuning.WARP * tuning.ENOUGH_ROWS
        if few_rows and (pieces := _down_columns(node, along, order)):
            return _reduction(node, done, pieces, named)
        if node.op is Op.TOP_K:
            long = length > tuning.LONGEST_RANKED and 8 * node.into[0].length <= tuning.RANKED_PIECE
            return _top_k(done[node], named) if long and rows < tuning.ENOUGH_ROWS else None
        if length <= tuning.LONGEST_WHOLE_ROW or rows >= tuning.ENOUGH_ROWS:
            return None
        pieces = _Pieces(along, tuning.piece(length), in_columns=order(node.args[0].axes)[-1] in node.axes)
        if not across:
            return _reduction(node, done, pieces, named)
        each = named(pieces.reduce(node.attr, pieces.of(done[node.args[0]])), node)
        return build.reduce(node.attr, each, pieces.outer + across)

    for node in graph.nodes():
        done[node] = build.rebuild(node, [done[arg] for arg in node.args])
        if node.op in (Op.REDUCE, Op.TOP_K) and not node.holes:
            done[node] = cut(node) or done[node]
        inherit(names, node, done[node])
    return graph.mapped(done, names)


def _reduction(node: Node, done: Mapping[Node, Node], pieces: _Pieces, named: Callable[[Node, Node], Node]) -> Node:
    """A softmax's total and a variance are taken around each piece's own peak or mean, and so need no second pass."""
    term = node.args[0]
    if is_softmax_total(node):
        x, peak = term.args[0].args
        own = pieces.masked(pieces.of(done[x]), "peak")
        own_peak = build.reduce("peak", own, pieces.inner)
        total = named(build.reduce("sum", build.apply(term.op, build.sub(own, own_peak)), pieces.inner), node)
        rescaled = build.mul(total, build.apply(term.op, build.sub(own_peak, done[peak])))
        return pieces.merge("sum", build.where(build.equal(own_peak, -math.inf), 0, rescaled))
    squares = node.attr == "sum" and term.op is Op.MUL and term.args[0] is term.args[1] and term.args[0].op is Op.SUB
    if squares and statistics.is_mean_of(term.args[0].args[1], term.args[0].args[0], node.over):
        x, mean = (done[arg] for arg in term.args[0].args)
        own, count = pieces.of(x), pieces.size(node.dtype)
        highest, lowest = pieces.reduce("max", own), pieces.reduce("min", own)
        own_mean = build.where(build.equal(highest, lowest), highest, build.div(pieces.reduce("sum", own), count))
        deviation, shift = build.sub(own, own_mean), build.sub(own_mean, mean)
        within = named(pieces.reduce("sum", build.mul(deviation, deviation)), node)
        return pieces.merge("sum", build.add(within, build.mul(count, build.mul(shift, shift))))
    return pieces.merge(node.attr, named(pieces.reduce(node.attr, pieces.of(done[term])), node))


def _top_k(node: Node, named: Callable[[Node, Node], Node]) -> Node:
    """The best of each piece's best. Equal candidates stand in the order of their indices."""
    if len(node.over) > 1 or volume(node.over) <= tuning.LONGEST_RANKED:
        return node
    (x,), (slot,), pieces = node.args, node.into, _Pieces(node.over, tuning.RANKED_PIECE)
    rank = Axis(f"{node.over[0].name}'rank", slot.size)
    own = named(build.top_k(pieces.masked(pieces.of(x), "max"), pieces.inner, rank), node)
    ids = build.add(own, pieces.start)
    values = index(x, {pieces.axis: ids}, always_push=True)
    values = build.where(build.less(own, pieces.taken), build.identity("max", x.dtype), values)
    best = build.top_k(values, (pieces.counts, rank), slot)
    return index(ids, build.unflatten(best, (pieces.counts, rank)), always_push=True)
