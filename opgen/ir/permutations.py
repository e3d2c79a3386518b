"""Indices that take each element of an axis once. Such a gather is undone by another, and needs no scatter."""

from opgen.ir import build, dtypes
from opgen.ir.nodes import Axes, Node, Op


def mirrored(axes: Axes) -> Node:
    return build.clamp(build.sub(build.sub(build.size(axes), 1), build.iota(*axes)), axes)


def rotated(axes: Axes, start: Node) -> Node:
    """The indices from `start` on, wrapping around."""
    size = build.size(axes)
    return build.apply(Op.MOD, build.add(build.iota(*axes), build.apply(Op.MOD, start, size)), size)


def inverse(ids: Node, axes: Axes) -> Node | None:
    """The indices that undo `ids`, if these are sure to be a permutation along `axes`."""
    if ids is mirrored(axes):
        return ids
    match ids:
        case Node(op=Op.ARGSORT, args=(x,)) if ids.over == axes:
            undoes = x.op is Op.ARGSORT and x.over == axes and not ids.attr
            return x if undoes else build.argsort(ids, axes[0])
        case Node(op=Op.MOD, args=(Node(op=Op.ADD, args=(position, start)) as moved, size)):
            rotates = position is build.iota(*axes) and size is build.size(axes) and start.axes.isdisjoint(axes)
            if rotates and moved.bounds != dtypes.INT64:  # a sum that wraps around at 2^63 skips some
                return rotated(axes, build.neg(start))
    return None
