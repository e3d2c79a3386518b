"""Turns every gather, reshape and window into a look-up, and picks each scatter's and sort's method."""

import functools

from opgen.ir import build
from opgen.ir.graph import Names
from opgen.ir.nodes import Node, Op, fresh, volume
from opgen.passes import tuning, windows
from opgen.passes.indexing import COMBINES, index, term_by_term
from opgen.passes.sorting import library_sort, sorted_groups, sorted_scatter
from opgen.passes.spread import Spreader


def lower(node: Node, spreader: Spreader, names: Names) -> Node | None:
    match node.op:
        case Op.GATHER:
            return index(node.args[0], build.unflatten(node.args[1], node.over))
        case Op.RESHAPE:
            return index(node.args[0], build.unflatten(build.iota(*node.into), node.over))
        case Op.WINDOW:
            (over,), (into,) = node.over, node.into
            return build.where(build.inside_window(over, into, node.attr), windows.moved(node), 0)
        case Op.REDUCE if node.attr == "unrolled":
            return term_by_term(node.attr, node.args[0], node.over)
        case Op.REDUCE if node.attr in COMBINES and windows.is_stencil(node):
            return build.apply(Op.STOP, term_by_term(node.attr, node.args[0], node.over), attr="stencil")
        case Op.REDUCE if single := {axis: build.const(0, "int64") for axis in node.over if axis.size == 1}:
            return build.reduce(node.attr, index(node.args[0], single, always_push=True), set(node.over) - set(single))
        case Op.SCATTER:
            return _scatter(node, spreader, names)
        case Op.GROUPED_DOT | Op.GROUPED_OUTER:
            return sorted_groups(node, names)
        case Op.ARGSORT if not node.holes and volume(node.over, run_time=2**31) > tuning.LONGEST_SORTED:
            return library_sort(node, names)
    return None


def _scatter(node: Node, spreader: Spreader, names: Names) -> Node:
    (x, ids), into, kind = node.args, node.into, node.attr
    across = () if node.holes else spreader.across(node.over, node.axes.difference(into))
    within = tuple(axis for axis in node.over if axis not in across)
    entries, targets = (volume(axes, run_time=2**31) for axes in (within, into))
    carries_rows = bool(x.axes - ids.axes)  # each id moves a whole row, which shares one comparison
    if across and (
        targets > (tuning.SHORT_AXIS if carries_rows else tuning.WIDEST_HISTOGRAM) or set(across) & set(into)
    ):
        return _gathered(node, spreader, names) or sorted_scatter(node, names)
    if not carries_rows and tuning.scatters_through_shared(entries, targets):
        row = build.scatter(x, ids, within, into, kind)  # stays a SCATTER, which goes through shared memory
    elif entries <= tuning.SHORT_AXIS:
        picks = [build.unflatten(build.const(number, "int64"), within) for number in range(entries)]
        terms = (build.scatter(index(x, pick), index(ids, pick), (), into, kind) for pick in picks)
        row = functools.reduce(functools.partial(build.apply, Op.ADD if kind == "sum" else Op.MAXIMUM), terms)
    elif node.holes:
        twins = {axis: fresh(axis, node.axes.union(within)) for axis in within}
        x, ids = (index(arg, {axis: build.iota(twin) for axis, twin in twins.items()}) for arg in (x, ids))
        row = build.reduce(kind, build.scatter(x, ids, (), into, kind), twins.values())
    else:
        return _gathered(node, spreader, names) or sorted_scatter(node, names)
    return build.reduce(kind, row, across)


def _gathered(scatter: Node, spreader: Spreader, names: Names) -> Node | None:
    found = None if scatter.holes else windows.sources(scatter)
    if found is None:
        return None
    kind, term = scatter.attr, index(scatter.args[0], found.indices, always_push=True)
    total = build.reduce(kind, build.where(found.exists, term, build.identity(kind, term.dtype)), found.taps)
    return (total.op is Op.REDUCE and lower(total, spreader, names)) or total
