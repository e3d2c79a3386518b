"""Values that depend on positions alone, such as the conditions that `stack` and `concat` select by."""

from opgen.ir import build
from opgen.ir.evaluate import Evaluator
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, volume, walk

_MOST_TRIED = 1 << 16  # elements


def positional(node: Node) -> bool:
    """Whether a node is made of constants and of positions along axes of known size."""
    ops = (Op.CONST, Op.IOTA, Op.REDUCE, Op.GATHER, Op.RESHAPE, Op.WINDOW)
    if not all(axis.static for axis in node.axes) or node.holes:
        return False
    parts = walk([node], lambda part: part.args if all(axis.static for axis in part.axes) else ())
    return all(
        (p.op in POINTWISE or p.op in ops) and volume(p.axes.union(p.over), _MOST_TRIED) < _MOST_TRIED for p in parts
    )


def settle(condition: Node) -> Node:
    """TRUE or FALSE, if a condition on positions is the same at all of them; else the condition."""
    if condition.op is Op.CONST or not positional(condition):
        return condition
    ((holds, _),) = Evaluator({}, {}, {})([condition])
    return build.TRUE if holds.all() else condition if holds.any() else build.FALSE


def picked(condition: Node) -> tuple[Axis, Node] | None:
    """The axis and the index, if a condition holds at one constant position of an axis."""
    if condition.op is Op.EQ and condition.args[1].op is Op.CONST and (axis := build.direct_axis(condition.args[0])):
        return (axis, condition.args[1]) if axis.static else None
    return None
