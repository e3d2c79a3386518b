"""Moves a factor that is one number out of a sum or a product, and bounds what is left."""

import math
from collections.abc import Iterable

from opgen.ir import build, dtypes
from opgen.ir.graph import Names, inherit
from opgen.ir.nodes import Node, Op, walk
from opgen.passes.arithmetic import is_softmax_total

_MOVES = (Op.NEG, Op.GATHER, Op.SCATTER, Op.RESHAPE, Op.WINDOW)
_AT_MOST_ONE = (Op.FAST_EXP, Op.SMALL_EXP, Op.FAST_RCP, Op.SIGMOID, Op.FAST_SIGMOID, Op.TANH, Op.SECH2, Op.ERF, Op.SIGN)


def _linear_in(node: Node) -> tuple[Node, ...]:
    """The operands that a factor of the node can come from."""
    if node.op in (Op.ADD, Op.SUB, Op.MUL):
        return node.args
    if node.op is Op.WHERE:
        return tuple(arg for arg in node.args[1:] if not (build.is_const(arg, 0) or build.is_const(arg, math.nan)))
    sums = node.op in (Op.REDUCE, Op.SCATTER) and node.attr in ("sum", None) and node.axes
    return node.args[:1] if sums or node.op is Op.DIV or (node.op in _MOVES and node.op is not Op.SCATTER) else ()


def split_scalar(root: Node, names: Names) -> tuple[Node, Node] | None:
    """`root` as a 0-d factor, which holds as much as it can, and the rest. Equal in real numbers."""
    order, factors = walk([root], _linear_in), dict[Node, set[Node]]()
    for node in order:
        below = [factors[arg] for arg in _linear_in(node)] or [set()]
        factors[node] = set.union(*below) if node.op is Op.MUL else set.intersection(*below)
        factors[node] |= {node} if not node.axes and node.op is not Op.CONST and not node.holes else set()
    factor = next((node for node in reversed(order) if node in factors[root]), None)
    if factor is None or factor is root:
        return None
    rest = {factor: build.const(1, root.dtype)}
    for node in order:
        if node not in rest and factor in factors[node]:
            args, linear = list(node.args), [arg for arg in _linear_in(node) if factor in factors[arg]]
            for arg in linear[:1] if node.op is Op.MUL else linear:
                args[args.index(arg, node.op is Op.WHERE)] = rest[arg]
            rest[node] = build.rebuild(node, args)
            inherit(names, node, rest[node])
    return factor, rest[root]


def times(total: Node, factors: Iterable[Node]) -> Node:
    """A sum's factors put back. A sum whose terms are all masked stays 0, even beside a factor of 1 / 0."""
    scaled = total
    for factor in factors:
        scaled = build.mul(scaled, factor)
    return build.where(build.equal(total, 0), 0, scaled) if scaled is not total else total


def magnitude(root: Node) -> Node | None:
    """A 0-d upper bound of the absolute values, if the formula gives one."""
    bounds: dict[Node, Node | None] = {}

    def operands(node: Node) -> tuple[Node, ...]:
        return _linear_in(node) if node.axes else ()

    for node in walk([root], operands):
        below = [bound for arg in operands(node) if (bound := bounds[arg])]
        bounds[node] = _bound(node, below) if len(below) == len(operands(node)) else None
    return bounds[root]


def _bound(node: Node, below: list[Node]) -> Node | None:
    one = build.const(1, node.dtype)
    match node.op:
        case _ if not node.axes:
            return build.apply(Op.ABS, node)
        case _ if node.op in _AT_MOST_ONE or (node.op is Op.EXP and _never_positive(node.args[0])):
            return one
        case Op.CAST if node.args[0].dtype == "bool":
            return one
        case Op.ADD | Op.SUB:
            return build.add(*below)
        case Op.MUL:
            return build.mul(*below)
        case Op.WHERE if below:
            return build.apply(Op.MAXIMUM, below[0], below[-1]) if below[0] is not below[-1] else below[0]
        case Op.DIV if is_softmax_total(node.args[1]):
            return below[0]
        case Op.DIV if not node.args[1].axes:
            return build.div(below[0], build.apply(Op.ABS, node.args[1]))
        case Op.REDUCE if below and dtypes.is_float(node.dtype):
            return below[0] if _picks_one(node) else build.mul(below[0], build.cast(build.size(node.over), node.dtype))
    return below[0] if below and node.op in _MOVES and node.op is not Op.SCATTER else None


def _picks_one(total: Node) -> bool:
    term = total.args[0]
    selects = term.op is Op.WHERE and term.args[0].op is Op.EQ and build.is_const(term.args[2], 0)
    return selects and build.iota(*total.over) in term.args[0].args


def _never_positive(x: Node) -> bool:
    """Whether it is a logit minus its peak, or a log-probability."""
    if x.op is not Op.SUB:
        return False
    top, bottom = x.args
    if bottom.op is Op.LOG and is_softmax_total(bottom.args[0]):
        return _never_positive(top)
    return bottom.op is Op.REDUCE and bottom.attr in ("peak", "max") and bottom.args[0] is top
