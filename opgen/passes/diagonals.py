"""Adds up pairs by the difference of their positions, as the gradient of a relative-position bias does.

All tiles along one diagonal have the same differences at the same places. So they are summed first, like the tiles of a
batch, and only one tile for each diagonal is stored and scattered.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opgen.ir import build
from opgen.ir.graph import Names, inherit
from opgen.ir.naming import readable
from opgen.ir.nodes import POINTWISE, Axis, Kind, Node, Op, Tiling, make, volume, walk
from opgen.ir.plan import ceiling
from opgen.passes.tuning import DIAGONAL_TILE as TILE


class Triangle(NamedTuple):
    """The tiles on one side of the main diagonal. `term` is 0 where there is no pair."""

    term: Node
    ids: Node
    tiling: Tiling
    along: Axis  # a diagonal
    diagonal: Axis


def _slope(node: Node, axes: tuple[Axis, Axis], known: Mapping[Node, int | None]) -> int | None:
    """How much a value grows if both positions do by one. None if that is no constant."""
    if node.axes.isdisjoint(axes):
        return 0
    if build.direct_axis(node):
        return 1
    slopes = [known.get(arg) for arg in node.args]
    if node.op in (*POINTWISE, Op.GATHER) and set(slopes) == {0}:
        return 0
    if None in slopes:
        return None
    if node.op in (Op.LT, Op.LE, Op.EQ) and len(set(slopes)) == 1:
        return 0
    signs = {Op.ADD: (1, 1), Op.SUB: (1, -1), Op.NEG: (-1,), Op.CAST: (1,)}.get(node.op)
    return sum(sign * (slope or 0) for sign, slope in zip(signs, slopes)) if signs else None


def can_sum(ids: Node, axes: tuple[Axis, Axis]) -> bool:
    """Whether the ids depend on the difference of two positions alone, and there is more than one tile each way."""
    slopes: dict[Node, int | None] = {}
    for node in walk([ids]):
        slopes[node] = _slope(node, axes, slopes)
    return ids.axes >= set(axes) and slopes[ids] == 0 and all(volume([axis]) > TILE for axis in axes)


def triangles(term: Node, ids: Node, tiling: Tiling, names: Names) -> Iterator[Triangle]:
    within = {axis: Axis(f"{axis.name}'within", TILE) for axis in tiling.axes}
    small = tiling._replace(axes=(within[tiling.axes[0]], within[tiling.axes[1]]))
    for nearest, (ahead, behind) in enumerate((tiling.axes, tiling.axes[::-1])):  # the main diagonal counts once
        along, diagonal = (
            Axis(f"{readable(ahead.name)}'{word}", ceiling(ahead.size, TILE), Kind.BLOCKS)
            for word in ("tile", "diagonal")
        )
        start, apart = build.mul(build.iota(along), TILE), build.mul(build.iota(diagonal), TILE)
        starts = {ahead: start, behind: build.sub(start, apart)}
        exists = [build.apply(Op.LE, nearest, build.iota(diagonal)), build.apply(Op.LE, 0, starts[behind])]
        exists += [build.less(build.add(build.iota(within[a]), starts[a]), build.size((a,))) for a in tiling.axes]
        own = build.where(build.all_of(exists), _moved(term, starts, within, small, names), 0)
        first = {ahead: build.const(0, "int64"), behind: build.neg(apart)}
        yield Triangle(own, _moved(ids, first, within, small, {}), small, along, diagonal)


def _moved(root: Node, starts: Mapping[Axis, Node], within: Mapping[Axis, Axis], tiling: Tiling, names: Names) -> Node:
    """A value in the tile with these first positions. Where it reads outside an array, nothing uses the result."""
    positions = {axis: build.add(build.iota(within[axis]), start) for axis, start in starts.items()}

    def operands(node: Node) -> tuple[Node, ...]:
        picks = node.op is Op.GATHER and node.args[0].axes.difference(node.over).isdisjoint(starts)
        return () if node.axes.isdisjoint(starts) else node.args if node.op in POINTWISE else node.args[1:] * picks

    def rows(x: Node) -> Node:
        (axis,) = x.axes.intersection(starts)
        last = build.mul(build.apply(Op.FLOORDIV, build.sub(build.size((axis,)), 1), TILE), TILE)
        start = build.apply(Op.MAXIMUM, build.apply(Op.MINIMUM, starts[axis], last), 0)
        return build.lookup(x, {axis: build.add(build.iota(within[axis]), start, attr="window")})

    done: dict[Node, Node] = {}
    for node in walk([root], operands):
        if node.op is Op.IOTA and not node.axes.isdisjoint(starts):
            value = build.const(0, "int64")
            for axis in node.into:
                value = build.add(build.mul(value, build.size((axis,))), positions.get(axis) or build.iota(axis))
        elif node.op is Op.PAIR_DOT:
            value = make(Op.PAIR_DOT, tuple(map(rows, node.args)), node.dtype, tiling, node.over)
        elif node.op is Op.GATHER and operands(node):
            value = build.gather(node.args[0], node.over, build.clamp(done[node.args[1]], node.over))
        elif operands(node):
            value = build.rebuild(node, [done[arg] for arg in node.args])
        else:
            value = node
            for axis in (axis for axis in starts if axis in node.axes):
                value = build.gather(value, (axis,), build.clamp(positions[axis], (axis,)))
        done[node] = value
        inherit(names, node, value)
    return done[root]
