"""Shifts, and scatters whose ids slide along an axis, as `stride * frame + tap` does.

Each target can work out its own entries, so the gradient of a convolution or of overlapping frames needs no sort.
"""

from typing import NamedTuple

from opgen.ir import build
from opgen.ir.naming import readable
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, ordered, volume, walk
from opgen.passes import terms, tuning
from opgen.passes.indexing import index


class Sources(NamedTuple):
    """The entries of each target: one at `indices` for each position of `taps`, where it `exists`."""

    indices: dict[Axis, Node]
    taps: frozenset[Axis]
    exists: Node


def _unclamped(ids: Node, axis: Axis) -> Node:
    inner = ids.args[0] if ids.op is Op.MAXIMUM else ids
    inner = inner.args[0] if inner.op is Op.MINIMUM else inner
    return inner if build.clamp(inner, (axis,)) is ids else ids


def _line(ids: Node, axis: Axis) -> tuple[int, Node] | None:
    """The constant c and the `rest` for which the ids are c * position + rest."""
    found: dict[Node, tuple[int, Node]] = {}
    for node in walk([ids], lambda node: node.args if axis in node.axes else ()):
        if axis not in node.axes:
            found[node] = 0, node
        elif node is build.iota(axis):
            found[node] = 1, build.const(0, "int64")
        elif node.op in (Op.ADD, Op.SUB, Op.NEG) or (node.op is Op.MUL and Op.CONST in (a.op for a in node.args)):
            slopes = [
                a if node.op is Op.MUL and a.op is Op.CONST else build.const(found[a][0], "int64") for a in node.args
            ]
            found[node] = build.apply(node.op, *slopes).attr, build.apply(node.op, *(found[a][1] for a in node.args))
        else:
            return None
    return found[ids] if 0 < abs(found[ids][0]) < 2**31 else None


def slides(gather: Node) -> bool:
    """Whether each index of a gather is linear in two or more positions."""
    raws = [_unclamped(ids, axis) for axis, ids in build.unflatten(gather.args[1], gather.over).items()]
    return all(len(raw.axes) > 1 and all(_line(raw, axis) for axis in raw.axes) for raw in raws)


def is_stencil(reduction: Node) -> bool:
    """Whether a reduction takes a few neighbours of each element from memory, which one thread does best."""
    taps = reduction.over
    if reduction.holes or volume(taps, run_time=2**31) > tuning.MOST_TAPS:
        return False
    region = terms.region(reduction.args[0], taps)
    read = [node for node in region if node.op not in (*POINTWISE, Op.IOTA) and not node.axes.isdisjoint(taps)]
    if len(region) * volume(taps) > tuning.LARGEST_STENCIL or any(n.op not in (Op.INPUT, Op.LOOKUP) for n in read):
        return False
    indices = [_unclamped(ids, axis) for node in read for axis, ids in zip(node.over, node.args[1:])]
    sliding = [ids for ids in indices if not ids.axes.isdisjoint(taps) and not ids.axes.issubset(taps)]
    return bool(sliding) and all(part.op in (*POINTWISE, Op.IOTA, Op.CONST, Op.SIZE) for part in walk(sliding))


def moved(window: Node) -> Node:
    """A window's elements, where they are inside its operand. A shift of a shift is read at the sum of the two."""
    (over,), (into,) = window.over, window.into
    position = build.clamp(build.add(build.iota(into), window.attr), window.over)
    value = index(window.args[0], {over: position})

    def summed(ids: Node) -> Node:
        shifts = ids.op is Op.ADD and ids.args[0] is position and ids.args[1].op is Op.CONST
        return build.add(build.iota(into), window.attr + ids.args[1].attr) if shifts else ids

    def operands(node: Node) -> tuple[Node, ...]:
        return node.args if node.op in POINTWISE and into in node.axes and node.dtype != "int64" else ()

    done: dict[Node, Node] = {}
    for node in walk([value], operands):
        if node.op is Op.LOOKUP:
            raws = ((axis, ids, _unclamped(ids, axis)) for axis, ids in zip(node.over, node.args[1:]))
            indices = {a: ids if summed(raw) is raw else build.clamp(summed(raw), (a,)) for a, ids, raw in raws}
            done[node] = build.lookup(node.args[0], indices)
        else:
            done[node] = build.rebuild(node, [done[arg] for arg in node.args]) if operands(node) else summed(node)
    return done[value]


def _solved(ids: Node, target: Axis, entries: frozenset[Axis]) -> Sources | None:
    """For the ids of one of the axes of the targets."""
    lines = {axis: line for axis in ordered(entries & ids.axes) if (line := _line(ids, axis))}
    if not lines:
        return None
    frame = max(lines, key=lambda axis: abs(lines[axis][0]) * volume([axis], run_time=2**31))
    stride, rest = lines.pop(frame)
    tap = next((axis for axis, (slope, _) in lines.items() if slope == 1 and axis.static and stride > 1), None)
    if tap is None:
        distance = build.mul(build.sub(build.iota(target), rest), 1 if stride > 0 else -1)
        whole = build.equal(build.apply(Op.MOD, distance, abs(stride)), 0) if abs(stride) > 1 else build.TRUE
        return Sources({frame: build.apply(Op.FLOORDIV, distance, abs(stride))}, frozenset(), whole)
    # Only every stride-th tap can reach a target, each from one frame earlier.
    distance = build.sub(build.iota(target), (_line(rest, tap) or (1, rest))[1])
    back = Axis(f"{readable(tap.name)}'overlap", -(-tap.length // stride))
    indices = {
        frame: build.sub(build.apply(Op.FLOORDIV, distance, stride), build.iota(back)),
        tap: build.add(build.apply(Op.MOD, distance, stride), build.mul(build.iota(back), stride)),
    }
    return Sources(indices, frozenset({back}), build.TRUE)


def sources(scatter: Node) -> Sources | None:
    (x, flat), entries = scatter.args, frozenset(scatter.over)
    indices, taps, conditions = dict[Axis, Node](), set[Axis](), list[Node]()
    raws = {target: _unclamped(ids, target) for target, ids in build.unflatten(flat, scatter.into).items()}
    nothing = build.identity(scatter.attr, x.dtype).attr
    for target, raw in raws.items():
        found = _solved(raw, target, entries.difference(*(raws[other].axes for other in raws if other != target)))
        dropped = (terms.masks(x, part, entries, nothing) for part in terms.conjuncts(build.in_range(raw, (target,))))
        if found is None or not (raw is build.clamp(raw, (target,)) or all(dropped)):
            return None
        indices |= {axis: build.clamp(position, (axis,)) for axis, position in found.indices.items()}
        conditions += [found.exists, *(build.in_range(position, (axis,)) for axis, position in found.indices.items())]
        taps |= found.taps
    taps |= entries - indices.keys()
    # The targets try all their taps. That costs no more than the entries do, if there are as many of those.
    dense = volume(scatter.into) * volume(taps) <= 4 * volume(entries) and all(axis.static for axis in taps)
    if taps & set(scatter.into) or not (dense or volume(taps) <= tuning.MOST_TAPS):
        return None
    return Sources(indices, frozenset(taps), build.all_of(conditions))
