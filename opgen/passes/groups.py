"""A product with a gathered matrix becomes a grouped product: entries that pick the same matrix are multiplied at once.

The matrices' gradient, a scatter of outer products, becomes the transposed grouped product.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from opgen.ir import build
from opgen.ir.graph import Graph, Names, inherit, substitute
from opgen.ir.nodes import POINTWISE, Axes, Axis, Grouping, Node, Op, Precision, make, volume, walk
from opgen.ir.printer import formula
from opgen.passes import prepare, terms, tuning
from opgen.passes.order import AxisOrder


class _UngroupableError(Exception):
    """Says why, in words for `--plan`."""


class _Outer(NamedTuple):
    """The outer product of a and b for each entry, and 0 unless the guards hold."""

    a: Node
    b: Node
    guards: tuple[Node, ...] = ()
    summed: frozenset[Axis] = frozenset()


def group_products(graphs: Sequence[Graph], names: Names) -> tuple[list[Graph], list[str]]:
    """The first graph is the forward. Also gives a note on each of its products that it had to leave."""
    grouper = _Grouper(AxisOrder(graphs[0]), names)
    forward = grouper.rewrite(graphs[0])
    notes = list(dict.fromkeys(grouper.notes))
    return [forward, *(_through_transposes(grouper.rewrite(graph)) for graph in graphs[1:])], notes


class _Grouper:
    def __init__(self, order: AxisOrder, names: Names) -> None:
        self.order, self.names, self.notes = order, names, list[str]()
        self.done: dict[Node, Node] = {}
        self.matrices: dict[tuple[Node, Axes], dict[Grouping, None]] = {}  # what each gather's products were

    def rewrite(self, graph: Graph) -> Graph:
        ends = zip(graph.outputs, graph.values)
        self.layouts = {node: port.axes for port, value in ends for node in terms.region(value, value.axes)}
        self.sensitive = _sensitive(graph)
        for node in graph.nodes():
            if node not in self.done:
                self.done[node] = self._convert(node, [self.done[arg] for arg in node.args])
                inherit(self.names, node, self.done[node])
        return graph.mapped(self.done, self.names)

    def _convert(self, node: Node, args: list[Node]) -> Node:
        if node.op is Op.SCATTER and node.attr == "sum" and not node.holes:
            known = self.matrices.get((args[1], node.into), ())
            found = (self._transposed(node, args[0], args[1], grouping) for grouping in known)
            return next(filter(None, found), None) or build.rebuild(node, args)
        product = build.rebuild(node, args)
        if product.op is not Op.DOT or product.holes:
            return product
        for x, matrix in (product.args, product.args[::-1]):
            if gather := build.gathered_matrix(matrix, x, frozenset(product.over)):
                is_matrix = bool(x.axes - matrix.axes)  # so that the library can take it, with a copy of the gather
                try:
                    if not (is_matrix and all(axis.static for axis in gather.args[1].axes)):
                        return self._grouped(node, x, matrix, gather)
                except _UngroupableError as reason:
                    self.notes.append(f"{formula(node, self.names)[:100]} is not a grouped product: {reason}.")
                return product if is_matrix else prepare.expanded(product)
        return product

    def _keys(self, ids: Node, gathered: Axes, shared: Axes) -> Node:
        """Matrices that also differ along other axes, such as heads, are further groups."""
        if volume(gathered + shared) > tuning.MOST_GROUPS or not all(axis.static for axis in gathered + shared):
            raise _UngroupableError(f"the number of matrices is not comptime, or is above {tuning.MOST_GROUPS}")
        return build.add(build.mul(ids, build.size(shared)), build.iota(*shared))

    def _grouped(self, node: Node, x: Node, matrix: Node, gather: Node) -> Node:
        if not node.attr:
            raise _UngroupableError(terms.why_not_half(node))
        (source, ids), half = gather.args, node.attr.operands
        x, stack, fills = self._ungathered(x, matrix, gather)
        own = stack.axes.difference(gather.over)
        rows, columns = self.order(own.intersection(node.over) - ids.axes), self.order(own - x.axes - ids.axes)
        for side in (rows, columns):
            if not side or not all(axis.static for axis in side) or volume(side) % 8:
                raise _UngroupableError(f"the size of {', '.join(map(str, side))} is not a comptime multiple of 8")
        shared, entries = self.order(own.difference(rows, columns)), self.order((x.axes | ids.axes).difference(rows))
        summed = [axis for axis in node.over if axis not in rows]
        narrow = half == "bfloat16" and (node.attr.result or node not in self.sensitive)
        grouping = Grouping(Precision(half, half if narrow else None), gather.over + shared, entries, rows, columns)
        x, scale = _unscaled(x, rows, half)
        args = x, stack, self._keys(ids, gather.over, shared)
        product = make(Op.GROUPED_DOT, args, node.dtype, grouping, rows, entries + columns)
        self.matrices.setdefault((ids, gather.over), {})[grouping] = None
        label = self.names.get(matrix) or self.names.get(source)
        self.names.setdefault(
            product, self.names[node] if node in self.names else f"{self._name(x)}_dot_{label or self._name(source)}"
        )
        product = build.mul(product, scale)
        for valid, fill in fills:
            product = build.where(valid, product, fill)
        total = build.reduce("sum", product, summed)
        return build.apply(Op.NARROW, total, attr=half) if node.attr.result and build.storage(total) != half else total

    def _name(self, x: Node) -> str:
        return next(self.names.get(n) or n.attr[0] for n in reversed(walk([x])) if n in self.names or n.op is Op.INPUT)

    def _ungathered(self, x: Node, matrix: Node, gather: Node) -> tuple[Node, Node, list[tuple[Node, Node]]]:
        """The other operand, the stack that a matrix is gathered from, and the result for each kind of invalid id."""
        (source, ids), over = gather.args, gather.over
        entries = ids.axes - source.axes
        if terms.is_guard(matrix) and matrix.args[0].axes & entries and matrix.args[0].axes - ids.axes:
            guard = matrix.args[0]  # shields x's masked elements from NaN. As in any product, one entry's use counts.
            if guard.axes <= x.axes | ids.axes:
                x, stack, fills = self._ungathered(x, matrix.args[1], gather)
                uses = build.scatter(build.cast(guard, x.dtype), ids, entries | (guard.axes - matrix.axes), over)
                x = x if terms.masks(x, guard, x.axes) else build.where(guard, x, 0)
                return x, build.where(build.less(0, uses), stack, 0), fills
        parts = terms.region(matrix, entries)
        tests = dict.fromkeys(n.args[0] for n in parts if n.op is Op.WHERE)
        valid = [test for test in tests if test.axes <= ids.axes and test.axes & entries]
        sources = {n: n.args[0] for n in parts if n.op is Op.GATHER and n.args[1] is ids and n.over == over}
        (stack,) = substitute([matrix], sources | dict.fromkeys(valid, build.TRUE))
        fills = [(test, fill) for test in valid if (fill := _constant(substitute([matrix], {test: build.FALSE})[0]))]
        if stack.axes & entries or not ids.axes.isdisjoint(over) or len(fills) < len(valid):
            raise _UngroupableError("its matrix differs between entries that have the same id")
        return x, stack, fills

    def _transposed(self, node: Node, x: Node, ids: Node, forward: Grouping) -> Node | None:
        layout = self.layouts.get(node, ())
        layout = layout if set(layout) == node.axes else self.order(node.axes)
        rows, columns = sorted((forward.rows, forward.columns), key=lambda side: layout[-1] in side)
        shared = forward.groups[len(node.into) :]
        if node.axes != {*forward.groups, *rows, *columns} or not (outers := _outers(x, set(rows), set(columns))):
            return None
        totals, half = [], forward.precision.operands
        for a, b, guards, summed in outers:
            (a, first), (b, second) = terms.unguarded(a, rows), terms.unguarded(b, columns)
            counted = []
            for guard in dict.fromkeys(c for whole in (*guards, *first, *second) for c in terms.conjuncts(whole)):
                if guard.axes & set(rows) and guard.axes & set(columns):
                    return None
                a, b = (
                    _masked(side, guard) if guard.axes & set(axes) else side for side, axes in ((a, rows), (b, columns))
                )
                counted.append(build.reduce("any", guard, guard.axes & {*rows, *columns}))
            a, b = _scale_moved(a, b, rows, half)
            b, a = _scale_moved(b, a, columns, half)
            a, b = (self._rounded(side, half) for side in (a, b))
            entries = self.order({*node.over, *summed, *shared})
            grouping = Grouping(Precision(half), forward.groups, entries, rows, columns)
            args = a, b, self._keys(ids, node.into, shared), build.all_of(counted)
            over = tuple(axis for axis in entries if axis not in shared)
            totals.append(make(Op.GROUPED_OUTER, args, x.dtype, grouping, over, forward.groups + rows + columns))
        return functools.reduce(build.add, totals)

    def _rounded(self, x: Node, half: str) -> Node:
        narrow = x if build.storage(x) == half else build.apply(Op.NARROW, x, attr=half)
        inherit(self.names, x, narrow)
        return narrow


def _sensitive(graph: Graph) -> set[Node]:
    """The values whose rounding to bfloat16 could show: those that reach more than sums, products and such outputs."""
    exposed = [value for port, value in zip(graph.outputs, graph.values) if port.dtype != "bfloat16"]

    def linear(node: Node) -> bool:
        return node.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.WHERE) or (node.op is Op.REDUCE and node.attr == "sum")

    exposed += [arg for node in graph.nodes() if not linear(node) and node.op is not Op.DOT for arg in node.args]
    return set(walk(exposed, lambda node: node.args if linear(node) else ()))


def _constant(matrix: Node) -> Node | None:
    """NaN or 0, if every element is."""
    if build.is_const(matrix, 0):
        return matrix
    reached = walk([matrix], lambda node: node.args if node.op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NARROW) else ())
    return next((node for node in reached if build.is_const(node, math.nan)), None)


def _outers(x: Node, rows: set[Axis], columns: set[Axis]) -> list[_Outer] | None:
    """A value as a sum of outer products, if it is one."""
    if terms.is_guard(x):
        inner = _outers(x.args[1], rows, columns)
        return inner and [outer._replace(guards=(*outer.guards, x.args[0])) for outer in inner]
    if x.op is Op.WHERE and build.is_const(x.args[1], 0):
        inner = _outers(x.args[2], rows, columns)
        return inner and [o._replace(guards=(*o.guards, build.apply(Op.NOT, x.args[0]))) for o in inner]
    if x.op is Op.REDUCE and x.attr == "sum":
        inner = _outers(x.args[0], rows, columns)
        return inner and [outer._replace(summed=outer.summed.union(x.over)) for outer in inner]
    if x.op in (Op.ADD, Op.SUB, Op.NEG):
        found = [_outers(arg, rows, columns) or [] for arg in x.args]
        found[-1] = [outer._replace(a=outer.a if x.op is Op.ADD else build.neg(outer.a)) for outer in found[-1]]
        return [outer for part in found for outer in part] if all(found) else None
    for p, q in (x.args, x.args[::-1]) if x.op in (Op.MUL, Op.DOT) else ():
        if rows <= p.axes and columns <= q.axes and p.axes.isdisjoint(columns) and q.axes.isdisjoint(rows):
            return [_Outer(p, q, (), frozenset(x.over))]
        if x.op is Op.MUL and q.axes.isdisjoint(columns) and (inner := _outers(p, rows, columns)):
            return [outer._replace(a=build.mul(outer.a, q)) for outer in inner]
        if x.op is Op.MUL and q.axes.isdisjoint(rows) and (inner := _outers(p, rows, columns)):
            return [outer._replace(b=build.mul(outer.b, q)) for outer in inner]
    return None


def _masked(x: Node, guard: Node) -> Node:
    return x if terms.masks(x, guard, x.axes) else build.where(guard, x, 0)


def _unscaled(x: Node, width: Axes, half: str) -> tuple[Node, Node]:
    """An operand as an array in memory, which then needs no copy, and a factor for each entry; or itself and 1."""
    scaled = x.args[0] if x.op is Op.NARROW else x
    for array, scale in (scaled.args, scaled.args[::-1]) if scaled.op is Op.MUL else ():
        if array.op is Op.INPUT and build.storage(array) == half and scale.axes.isdisjoint(width):
            return array, scale
    return x, build.const(1, x.dtype)


def _scale_moved(x: Node, other: Node, width: Axes, half: str) -> tuple[Node, Node]:
    """Gives the factor of one operand to the other, if that one is computed anyway."""
    array, scale = _unscaled(x, width, half)
    if array is x or other.op not in POINTWISE:
        return x, other
    return array, build.mul(other.args[0] if other.op is Op.NARROW else other, scale)


def _through_transposes(graph: Graph) -> Graph:
    """sum(a * dot(x, w)) is sum(x * dot(a, w)). A backward that has the second product need not save the first."""
    products = {(*node.args, node.over): node for node in graph.nodes() if node.op is Op.GROUPED_DOT}

    def swapped(a: Node, y: Node, over: Axes) -> Node | None:
        if y.op is Op.WHERE and y.args[0].axes.isdisjoint(over) and _constant(y.args[2]):
            total = swapped(a, y.args[1], over)
            return total and build.where(y.args[0], total, y.args[2])
        if y.op is not Op.GROUPED_DOT or set(y.attr.columns) != set(over):
            return None
        other = products.get((a, *y.args[1:], y.attr.columns))
        return other and build.reduce("sum", build.mul(y.args[0], other), y.attr.rows)

    def rule(node: Node) -> Node | None:
        if node.op is not Op.REDUCE or node.attr != "sum" or node.args[0].op is not Op.MUL:
            return None
        a, b = node.args[0].args
        return swapped(a, b, node.over) or swapped(b, a, node.over)

    return graph.rewrite(rule, graph.names) if products else graph
