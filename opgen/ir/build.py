"""Constructors for nodes. Each folds what is exact to fold, and keeps the bounds of integers."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opgen.ir import dtypes, pointwise
from opgen.ir.nodes import (
    COMPARISONS,
    POINTWISE,
    Axes,
    Axis,
    Kind,
    Node,
    Op,
    Precision,
    Scan,
    make,
    ordered,
    volume,
    walk,
)

Operand = Node | bool | int | float


def const(value: Any, dtype: str) -> Node:
    value = float(value) if dtypes.is_float(dtype) else bool(value) if dtype == "bool" else int(value)
    return make(Op.CONST, (), dtype, value, bounds=(value, value) if dtype == "int64" else None)


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def is_const(node: Node, value: float) -> bool:
    return node.op is Op.CONST and (node.attr == value or (value != value and node.attr != node.attr))


def tensor(name: str, stored: str, axes: Iterable[Axis], compute: str) -> Node:
    bounds = dtypes.int_range(stored) if stored in dtypes.INTS else None
    return make(Op.INPUT, (), dtypes.widened(stored, compute), (name, stored), into=ordered(axes), bounds=bounds)


def stored(name: str, value: Node, axes: Iterable[Axis], dtype: str) -> Node:
    """A computed value, read back from the buffer `name`, with what is known of its bounds."""
    return make(Op.INPUT, (), value.dtype, (name, dtype, value.bounds), (), ordered(axes), value.bounds)


def storage(value: Node) -> str:
    """The narrowest dtype that holds a value exactly."""
    for name in ("uint8", "int16", "int32") if value.bounds else ():
        low, high = dtypes.int_range(name)
        if value.bounds and low <= value.bounds[0] and value.bounds[1] <= high:
            return name
    sources = (node for node in walk([value], _moved) if not _moved(node))
    found = {_rounded_to(node) for node in sources if not (is_const(node, 0) or is_const(node, math.nan))}
    return found.pop() if len(found) == 1 and dtypes.is_float(value.dtype) else value.dtype


def _moved(node: Node) -> tuple[Node, ...]:
    """The operands whose elements a node only moves or selects."""
    return node.args[1:] if node.op is Op.WHERE else node.args[:1] * (node.op in (Op.GATHER, Op.LOOKUP, Op.RESHAPE))


def _rounded_to(node: Node) -> str:
    match node.op:
        case Op.INPUT:
            found = node.attr[1]
        case Op.DOT | Op.GROUPED_DOT if node.attr:
            found = node.attr.result if node.op is Op.DOT else node.attr.precision.result
        case _:
            found = node.attr if node.op is Op.NARROW else None
    return found if found in dtypes.NARROW_FLOATS else node.dtype


def scalar(name: str, dtype: str) -> Node:
    return make(Op.SCALAR, (), dtype, name, bounds=_any_value(dtype))


def hole(identity: Any, dtype: str, axes: Iterable[Axis]) -> Node:
    return make(Op.HOLE, (), dtype, identity, into=ordered(axes), bounds=_any_value(dtype))


def _any_value(dtype: str) -> tuple[int, int] | None:
    return dtypes.INT64 if dtype == "int64" else None


def _most(axes: Axes) -> int:
    """The most elements that the axes can span: a named axis is under 2^31."""

    def most(axis: Axis) -> int:
        named = axis.kind in (Kind.PLAIN, Kind.BLOCKS) and "..." not in axis.name
        return axis.length if axis.static else 2**31 - 1 if named else 2**62

    return min(math.prod(map(most, axes)), 2**62)


def size(axes: Axes) -> Node:
    if all(axis.static for axis in axes):
        return const(volume(axes), "int64")
    return make(Op.SIZE, (), "int64", over=axes, bounds=(0, _most(axes)))


def iota(*axes: Axis) -> Node:
    if _most(axes) <= 1:
        return const(0, "int64")
    return make(Op.IOTA, (), "int64", into=axes, bounds=(0, _most(axes) - 1))


# Pointwise


def _bounds(op: Op, args: Sequence[Node], attr: Any) -> tuple[int, int]:
    spans = [arg.bounds or ((0, 1) if arg.dtype == "bool" else dtypes.INT64) for arg in args]
    (a, b), (c, d) = spans[0], spans[-1]
    corners: Sequence[int] = dtypes.INT64
    match op:
        case Op.CAST | Op.STOP:
            corners = (a, b)
        case Op.NARROW:
            corners = dtypes.int_range(attr)
        case Op.RANK if attr == "float32":
            corners = dtypes.INT32
        case Op.NEG:
            corners = (-a, -b)
        case Op.ADD:
            corners = (a + c, b + d)
        case Op.SUB:
            corners = (a - d, b - c)
        case Op.MUL:
            corners = (a * c, a * d, b * c, b * d)
        case Op.FLOORDIV if c > 0:
            corners = (a // c, a // d, b // c, b // d)
        case Op.FLOORDIV if a >= 0 and c >= 0:
            corners = (0, b)
        case Op.MOD if c >= 0:
            corners = (0, max(d - 1, 0))
        case Op.MAXIMUM:
            corners = (max(a, c), max(b, d))
        case Op.MINIMUM:
            corners = (min(a, c), min(b, d))
        case Op.WHERE:
            corners = (*spans[1], c, d)
        case Op.SIGN:
            corners = (-1, 1)
    low, high = min(corners), max(corners)
    return (low, high) if dtypes.INT64[0] <= low and high <= dtypes.INT64[1] else dtypes.INT64


def _fold_integers(op: Op, x: Node, y: Node) -> Node | None:
    """What the operands' bounds decide, and one spelling for each comparison with a constant."""
    assert x.bounds and y.bounds
    (a, b), (c, d) = x.bounds, y.bounds
    match op:
        case Op.LT if b < c or a >= d:
            return const(b < c, "bool")
        case Op.LE if b <= c or a > d:
            return const(b <= c, "bool")
        case Op.EQ if b < c or a > d or x is y:
            return const(x is y, "bool")
        case Op.LT if y.op is Op.SIZE and y.over == {Op.IOTA: x.into, Op.TOP_K: x.over, Op.ARGSORT: x.over}.get(x.op):
            return TRUE
        case Op.LT if x.op is Op.CONST:
            return apply(Op.LE, a + 1, y)
        case Op.LE if y.op is Op.CONST:
            return apply(Op.LT, x, c + 1)
        case Op.MAXIMUM if b <= c or d <= a:
            return x if d <= a else y
        case Op.MINIMUM if b <= c or d <= a:
            return x if b <= c else y
        case Op.MUL if is_const(x, 0) or is_const(y, 0):
            return const(0, "int64")
        case Op.FLOORDIV if is_const(y, 1):
            return x
        case Op.FLOORDIV | Op.MOD if a >= 0 and b < c:
            return x if op is Op.MOD else const(0, "int64")
        case Op.MOD if is_const(y, 1):
            return const(0, "int64")
    return None


def _is_zero(node: Node, *, negative: bool) -> bool:
    """Whether it is the constant zero of this sign. x + -0.0 is x, but -0.0 + 0.0 is not -0.0."""
    return is_const(node, 0) and (not dtypes.is_float(node.dtype) or (math.copysign(1, node.attr) < 0) == negative)


def _fold(op: Op, args: Sequence[Node], dtype: str) -> Node | None:
    """Identities that hold for every value, NaN and both zeros included."""
    x, y = args[0], args[-1]
    match op:
        case Op.CAST if x.dtype == dtype:
            return x
        case Op.NEG | Op.NOT if x.op is op:
            return x.args[0]
        case Op.ADD | Op.SUB if _is_zero(y, negative=op is Op.ADD):
            return x
        case Op.ADD | Op.SUB if _is_zero(x, negative=True):
            return y if op is Op.ADD else apply(Op.NEG, y)
        case Op.ADD | Op.SUB if y.op is Op.NEG:
            return apply(Op.SUB if op is Op.ADD else Op.ADD, x, y.args[0])
        case Op.MUL | Op.DIV if is_const(y, 1):
            return x
        case Op.MUL if is_const(x, 1):
            return y
        case Op.AND | Op.OR if dtype == "bool":
            neutral, decisive = (TRUE, FALSE) if op is Op.AND else (FALSE, TRUE)
            if decisive in args or (x.op is Op.NOT and x.args[0] is y) or (y.op is Op.NOT and y.args[0] is x):
                return decisive
            return y if x is neutral else x if y is neutral or x is y else None
        case Op.WHERE if x.op is Op.CONST or args[1] is y:
            return y if x is FALSE else args[1]
        case Op.WHERE if x.op is Op.NOT:
            return where(x.args[0], y, args[1])
        case Op.WHERE if args[1].op is Op.WHERE and args[1].args[0] is x:
            return where(x, args[1].args[1], y)
        case Op.WHERE if args[1].op is Op.TRACE and _is_zero(y, negative=False) and x is active(args[1].args[0]):
            return args[1]
    return _fold_integers(op, x, y) if len(args) == 2 and x.bounds and y.bounds else None


def apply(op: Op, *operands: Operand, dtype: str | None = None, attr: Any = None) -> Node:
    """A pointwise node. A Python number takes the dtype of the nodes beside it."""
    values = operands[1:] if op is Op.WHERE else operands
    common = next((value.dtype for value in values if isinstance(value, Node)), dtype)
    assert common is not None
    args = tuple(value if isinstance(value, Node) else const(value, common) for value in operands)
    dtype = dtype or ("bool" if op in COMPARISONS else common)
    if all(arg.op is Op.CONST for arg in args):
        with np.errstate(all="ignore"):
            return const(pointwise.apply(op, [pointwise.widen(a.attr, a.dtype) for a in args], dtype, attr), dtype)
    folded = _fold(op, args, dtype)
    return folded or make(op, args, dtype, attr, bounds=_bounds(op, args, attr) if dtype == "int64" else None)


add = functools.partial(apply, Op.ADD)
sub = functools.partial(apply, Op.SUB)
mul = functools.partial(apply, Op.MUL)
div = functools.partial(apply, Op.DIV)
neg = functools.partial(apply, Op.NEG)
less = functools.partial(apply, Op.LT)
equal = functools.partial(apply, Op.EQ)
negate = functools.partial(apply, Op.NOT)


def where(condition: Node, chosen: Operand, otherwise: Operand, dtype: str | None = None) -> Node:
    return apply(Op.WHERE, condition, chosen, otherwise, dtype=dtype)


def total(terms: Iterable[Node], dtype: str) -> Node:
    """A sum of derivatives, in order. A term that is the constant 0 stands for no term, and is left out."""
    present = [term for term in terms if not is_const(term, 0)]
    return functools.reduce(_add_derivatives, present) if present else const(0, dtype)


def _picks(node: Node) -> list[Node] | None:
    """The conditions of a chain of selects that is 0 but at some constant positions of one axis."""
    if node.op is not Op.WHERE or node.args[0].op is not Op.EQ:
        return [] if is_const(node, 0) else None
    (position, constant), rest = node.args[0].args, _picks(node.args[2])
    chained = rest is not None and all(other.args[0] is position for other in rest)
    return [node.args[0], *rest] if chained and position.op is Op.IOTA and constant.op is Op.CONST else None  # type: ignore[misc]


def _add_derivatives(earlier: Node, term: Node) -> Node:
    """Terms at different positions of an axis, as `unstack` gives them, are stacked and not added."""
    taken, own = _picks(earlier), _picks(term)
    if taken and own and len(own) == 1 and own[0] not in taken and own[0].args[0] is taken[0].args[0]:
        return where(own[0], term.args[1], earlier)
    return add(earlier, term)


def cast(x: Node, dtype: str) -> Node:
    return apply(Op.CAST, x, dtype=dtype)


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, Op.AND), conditions, TRUE)


def any_of(conditions: Iterable[Node]) -> Node:
    """A condition adds nothing beside the test whether it holds anywhere."""
    conditions = list(conditions)
    implied = {each.args[0] for each in conditions if each.op is Op.REDUCE and each.attr == "any"}
    return functools.reduce(functools.partial(apply, Op.OR), (c for c in conditions if c not in implied), FALSE)


def in_range(ids: Node, axes: Axes) -> Node:
    return all_of([apply(Op.LE, 0, ids), less(ids, size(axes))])


def clamp(ids: Node, axes: Axes) -> Node:
    """The nearest index that is in range; 0 on an empty axis."""
    if in_range(ids, axes) is TRUE:
        return ids
    return apply(Op.MAXIMUM, apply(Op.MINIMUM, ids, sub(size(axes), 1)), 0)


# Structural. An operand may lack axes that the node consumes: it is then constant along them.


def identity(kind: str, dtype: str) -> Node:
    """What a reduction of nothing gives."""
    low, high = dtypes.INT64 if dtype == "int64" else (-math.inf, math.inf)
    return const({"sum": 0, "prod": 1, "any": 0, "all": 1, "max": low, "peak": low, "min": high}[kind], dtype)


def _empty(axes: Iterable[Axis]) -> bool:
    return any(axis.size == 0 for axis in axes)


def _times_size(x: Node, axes: Iterable[Axis]) -> Node:
    count = size(ordered(axes))
    return where(less(0, count), mul(x, cast(count, x.dtype)), 0)


def reduce(kind: str, x: Node, axes: Iterable[Axis]) -> Node:
    axes = frozenset(axes)
    if _empty(axes):
        return identity(kind, x.dtype)
    # A product over an axis that x lacks stays a reduction, as does anything over one that may be empty.
    absent = {axis for axis in axes - x.axes if kind == "sum" or (kind != "prod" and axis.static)}
    over = ordered(axes - absent)
    if over:
        bounds = x.bounds if kind in ("max", "min") and all(a.static for a in over) else _any_value(x.dtype)
        if kind == "sum" and x.bounds and max(map(abs, x.bounds)) * _most(over) < 2**63:
            bounds = (min(x.bounds[0], 0) * _most(over), max(x.bounds[1], 0) * _most(over))
        x = make(Op.REDUCE, (x,), x.dtype, kind, over, bounds=bounds)
    elif kind == "peak":
        x = apply(Op.STOP, x)
    return _times_size(x, absent) if kind == "sum" else x


def unrolled_sum(x: Node, over: Axes) -> Node:
    return make(Op.REDUCE, (x,), x.dtype, "unrolled", over, bounds=_any_value(x.dtype))


def gather(x: Node, over: Axes, ids: Node) -> Node:
    if _empty(over):
        return const(0, x.dtype)
    if x.axes.isdisjoint(over) or (ids.op is Op.IOTA and ids.into == over):
        return x
    if x is iota(*over):
        return ids
    return make(Op.GATHER, (x, ids), x.dtype, over=over, bounds=x.bounds)


def direct_axis(index: Node) -> Axis | None:
    """The axis whose own position an index is, if it is one."""
    return index.into[0] if index.op is Op.IOTA and len(index.into) == 1 else None


def lookup(x: Node, indices: Mapping[Axis, Node]) -> Node:
    """`x` with an index in place of each of some axes, all at once."""
    over = ordered(axis for axis, index in indices.items() if axis in x.axes and direct_axis(index) != axis)
    if _empty(over):
        return const(0, x.dtype)
    return make(Op.LOOKUP, (x, *(indices[axis] for axis in over)), x.dtype, over=over, bounds=x.bounds) if over else x


def flatten(indices: Mapping[Axis, Node]) -> Node:
    """The flat index of some that are in range. It is marked, so that `unflatten` finds them again."""
    flat = const(0, "int64")
    for axis, position in indices.items():
        flat = add(mul(flat, size((axis,))), position, attr="flat")
    return flat


def unflatten(flat: Node, axes: Axes) -> dict[Axis, Node]:
    """The index along each axis that a flat index, which is in range, stands for."""
    if flat.op is Op.IOTA and [axis.size for axis in flat.into] == [axis.size for axis in axes]:
        return {axis: iota(other) for axis, other in zip(axes, flat.into)}
    indices = {}
    for axis in reversed(axes[1:]):
        match flat:
            case Node(op=Op.ADD, attr="flat", args=(Node(op=Op.MUL, args=(rest, n)), last)) if n is size((axis,)):
                indices[axis], flat = last, rest
            case _:
                indices[axis], flat = apply(Op.MOD, flat, size((axis,))), apply(Op.FLOORDIV, flat, size((axis,)))
    return {**dict.fromkeys(axes[:1], flat), **indices}


def scatter(x: Node, ids: Node, over: Iterable[Axis], into: Axes, kind: str = "sum") -> Node:
    over, nothing = frozenset(over), identity(kind, x.dtype)
    if _empty((*over, *into)) or is_const(x, nothing.attr):
        return nothing
    x = reduce(kind, x, over - ids.axes)
    if not over & ids.axes:
        return where(equal(iota(*into), ids), x, nothing)
    return make(Op.SCATTER, (x, ids), x.dtype, kind, ordered(over & ids.axes), into, _any_value(x.dtype))


def top_k(x: Node, over: Axes, into: Axis) -> Node:
    if x.axes.isdisjoint(over) or into.size == 0:
        return iota(into)
    return make(Op.TOP_K, (x,), "int64", over=over, into=(into,), bounds=(0, _most(over) - 1))


def argsort(x: Node, axis: Axis, descending: bool = False) -> Node:
    if axis not in x.axes or _most((axis,)) <= 1:
        return iota(axis)
    return make(Op.ARGSORT, (x,), "int64", descending, (axis,), (axis,), (0, _most((axis,)) - 1))


def runs(order: Node) -> tuple[Node, ...]:
    """Where each key's run begins and ends in a library's sort."""
    return tuple(make(Op.RUN, (order,), "int64", side, order.into, order.attr, (0, 2**62)) for side in ("begin", "end"))


def reshape(x: Node, over: Axes, into: Axes) -> Node:
    if over == into or x.axes.isdisjoint(over):
        return x
    if x.op is Op.RESHAPE and x.into == over:
        return reshape(x.args[0], x.over, into)
    return make(Op.RESHAPE, (x,), x.dtype, over=over, into=into, bounds=x.bounds)


def inside_window(over: Axis, into: Axis, offset: int) -> Node:
    return in_range(add(iota(into), offset), (over,))


def window(x: Node, over: Axis, into: Axis, offset: int) -> Node:
    inside = inside_window(over, into, offset)
    if over not in x.axes or inside is FALSE or _empty((over, into)):
        return where(inside, const(0, x.dtype) if over in x.axes else x, 0)
    if over.size == into.size and offset == 0:
        return reshape(x, (over,), (into,))
    bounds = x.bounds and (min(x.bounds[0], 0), max(x.bounds[1], 0))
    return make(Op.WINDOW, (x,), x.dtype, offset, (over,), (into,), bounds)


def gathered_matrix(operand: Node, other: Node, over: frozenset[Axis]) -> Node | None:
    """The GATHER in a product's operand that picks a matrix for each id, if there is one."""

    def picks_matrices(node: Node) -> bool:
        if node.op is not Op.GATHER or not node.args[1].axes:
            return False
        sides = node.args[0].axes.difference(node.over, node.args[1].axes)
        return bool(sides & over & other.axes and sides - over - other.axes)

    if operand.holes or other.holes or not operand.axes - other.axes - over:
        return None
    reached = walk([operand], lambda node: node.args if node.op in POINTWISE and node.axes & over else ())
    return next(filter(picks_matrices, reached), None)


def dot(a: Node, b: Node, axes: Iterable[Axis], precision: Precision | None = None) -> Node:
    """The sum of a * b along `axes`: a DOT where it is a product of matrices, else a multiply and a reduce."""
    axes = frozenset(axes)
    shared = axes & a.axes & b.axes
    matrices = (
        (a.axes - b.axes - axes and b.axes - a.axes - axes)
        or gathered_matrix(a, b, axes)
        or gathered_matrix(b, a, axes)
    )
    if not (shared and matrices and dtypes.is_float(a.dtype)) or _empty(axes):
        return reduce("sum", mul(a, b), axes)
    a, b = reduce("sum", a, axes - b.axes), reduce("sum", b, (axes & b.axes) - shared)
    return make(Op.DOT, (a, b), a.dtype, precision, ordered(shared))


def custom(values: Sequence[Node], holes: Sequence[Node], pairs: Sequence[tuple[Node, Node]]) -> list[Node]:
    """A helper's outputs. Each pair is an argument and its gradient, in terms of the outputs' cotangent `holes`."""
    shared = (*(argument for argument, _ in pairs), *(gradient for _, gradient in pairs))
    bound = tuple(hole.attr for hole in holes)
    return [make(Op.CUSTOM, (value, hole, *shared), value.dtype, bound) for value, hole in zip(values, holes)]


def custom_operands(node: Node, args: Sequence[Node], relabeled: Mapping[Axis, Axes] = {}) -> tuple[Node, ...]:
    """New operands for a CUSTOM node. If an argument and its gradient both lose an axis, the sum along it remains."""
    count = len(args) // 2 - 1
    gradients = []
    for place in range(2, 2 + count):
        old, new = (each[place].axes | each[place + count].axes for each in (node.args, args))
        lost = {part for axis in old for part in relabeled.get(axis, (axis,))} - new
        gradients.append(reduce("sum", args[place + count], lost))
    return (*args[: 2 + count], *gradients)


def scan(parts: Scan) -> Node:
    args = (parts.lengths, *parts.holes, *parts.initial, *parts.following)
    return make(Op.SCAN, args, "bool", parts.reverse, (parts.time,))


def active(loop: Node) -> Node:
    """Whether a step of a scan comes before its sequence's end."""
    return less(iota(*loop.over), loop.args[0])


def trace(loop: Node, value: Node) -> Node:
    if not value.holes - loop.holes:
        return where(active(loop), value, 0)
    axes = ordered(value.axes.union(loop.over, loop.args[0].axes))
    bounds = value.bounds and (min(value.bounds[0], 0), max(value.bounds[1], 0))
    return make(Op.TRACE, (loop, value), value.dtype, into=axes, bounds=bounds)


def final(loop: Node, index: int) -> Node:
    carry = Scan.of(loop).holes[index]
    axes = ordered(carry.axes.difference(loop.over))
    return make(Op.FINAL, (loop,), carry.dtype, index, into=axes, bounds=carry.bounds)


def rebuild(node: Node, args: Sequence[Node], over: Axes | None = None, into: Axes | None = None) -> Node:
    """`node` on other operands, and on other axes if they are given."""
    args = custom_operands(node, args) if node.op is Op.CUSTOM and over is None else tuple(args)
    over, into = node.over if over is None else over, node.into if into is None else into
    if args == node.args and over == node.over and into == node.into:
        return node
    if node.op in POINTWISE:
        return apply(node.op, *args, dtype=node.dtype, attr=node.attr)
    match node.op:
        case Op.INPUT | Op.HOLE:
            into = ordered(into)
        case Op.SIZE:
            return size(over)
        case Op.IOTA:
            return iota(*into)
        case Op.REDUCE if node.attr == "unrolled" and all(axis.static for axis in over):
            return unrolled_sum(args[0], over)
        case Op.REDUCE:
            return reduce("sum" if node.attr == "unrolled" else node.attr, args[0], over)
        case Op.GATHER:
            return gather(args[0], over, args[1])
        case Op.LOOKUP:
            return lookup(args[0], dict(zip(over, args[1:])))
        case Op.SCATTER:
            return scatter(args[0], args[1], over, into, node.attr)
        case Op.TOP_K:
            return top_k(args[0], over, *into)
        case Op.ARGSORT:
            return argsort(args[0], over[0], node.attr)
        case Op.RESHAPE:
            return reshape(args[0], over, into)
        case Op.WINDOW:
            return window(args[0], over[0], into[0], node.attr)
        case Op.DOT:
            return dot(args[0], args[1], over, node.attr)
        case Op.TRACE:
            return trace(*args)
        case Op.FINAL:
            return final(args[0], node.attr)
    return make(node.op, args, node.dtype, node.attr, over, into, node.bounds)
