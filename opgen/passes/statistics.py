"""Safeguards for two statistics whose rounding or overflow would give a plausible but wrong result."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import ml_dtypes

from opgen.ir import build, dtypes
from opgen.ir.graph import Names
from opgen.ir.nodes import COMPARISONS, POINTWISE, Axes, Node, Op, volume, walk

_MOVES = (Op.GATHER, Op.RESHAPE, Op.WINDOW)


def safeguards(roots: Sequence[Node], names: Names) -> Callable[[Node, list[Node]], Node | None]:
    """A rewrite from a node and its rewritten operands."""
    nodes = walk(roots)
    centres = {arg for node in nodes if node.op in (Op.ADD, Op.SUB, *COMPARISONS) for arg in node.args}
    centres |= {root for root in roots if root.axes}
    normalizers = {node for node in nodes if _squared(node) and _normalizes(node, nodes)}

    def rewrite(node: Node, args: list[Node]) -> Node | None:
        if node in normalizers:
            return _nan_on_overflow(build.rebuild(node, args))
        if node in centres and _is_rounded_mean(node):
            return _exact_for_equal_elements(build.rebuild(node, args), names)
        return None

    return rewrite


def _is_sum(node: Node) -> bool:
    return node.op is Op.REDUCE and node.attr == "sum" and dtypes.is_float(node.dtype)


def _squared(node: Node) -> Node | None:
    """x, if `node` is sum(x * x)."""
    term = node.args[0] if _is_sum(node) else node
    return term.args[0] if term is not node and term.op is Op.MUL and term.args[0] is term.args[1] else None


def _is_rounded_mean(node: Node) -> bool:
    """Whether `node` is a mean that may miss the value of equal elements. A mean square is no centre, and is left."""
    total = node.args[0] if node.op is Op.DIV else node
    if total is node or not _is_sum(total) or _squared(total):
        return False
    if node.args[1] is not build.cast(build.size(total.over), node.dtype):
        return False
    stored, computed = (ml_dtypes.finfo(dtypes.to_numpy(name)) for name in (build.storage(total.args[0]), node.dtype))
    return volume(total.over, run_time=2**31) > 2 ** (computed.nmant - stored.nmant)  # else their sum has room


def is_mean_of(mean: Node, x: Node, over: Axes) -> bool:
    """In any of the forms that the passes before leave a mean in."""
    if mean.op is Op.WHERE and mean.args[1].op is Op.REDUCE and mean.args[1].attr == "max":
        mean = mean.args[2]
    if mean.op not in (Op.DIV, Op.MUL) or mean.args[0] is not build.reduce("sum", x, over):
        return False
    return build.is_const(mean.args[1], volume(over) if mean.op is Op.DIV else 1 / volume(over))


def _exact_for_equal_elements(mean: Node, names: Names) -> Node:
    """Normalizing a constant row would magnify the mean's rounding error. The extremes come from the same pass."""
    (x,), over = mean.args[0].args, mean.args[0].over
    highest, lowest = build.reduce("max", x, over), build.reduce("min", x, over)
    names.setdefault(highest, "highest")
    names.setdefault(lowest, "lowest")
    return build.where(build.equal(highest, lowest), highest, mean)


def _normalizes(total: Node, nodes: Sequence[Node]) -> bool:
    """Whether an overflow of sum(x * x) would turn a value that does not shrink with x into 0.

    It would in x / sqrt(total). It would not in 1 / total or in x / total**1.5, for which 0 is the right limit. So
    this follows how each value grows with x, as a power.
    """
    growth: dict[Node, Fraction] = {total.args[0].args[0]: Fraction(1)}
    infinite, zeroed = {total}, set()  # the values that the overflow makes infinite, and those that it makes 0
    for node in nodes:
        if node in growth or not any(arg in growth for arg in node.args):
            continue
        powers = [growth.get(arg, Fraction(0)) for arg in node.args if dtypes.is_float(arg.dtype)]
        match node.op:
            case Op.MUL | Op.DOT:
                growth[node] = sum(powers, Fraction(0))
            case Op.DIV:
                growth[node] = powers[0] - powers[1]
            case Op.SQRT | Op.RSQRT:
                growth[node] = powers[0] / (2 if node.op is Op.SQRT else -2)
            case Op.ADD | Op.SUB | Op.NEG | Op.ABS | Op.MAXIMUM | Op.WHERE | Op.REDUCE if dtypes.is_float(node.dtype):
                growth[node] = max(powers)
            case _ if node.op in _MOVES:
                growth[node] = powers[0]
            case _:
                continue
        divides = node.op in (Op.DIV, Op.RSQRT) and node.args[-1] in infinite
        scales = node.op in (Op.MUL, Op.DIV, *_MOVES) and node.args[0] in zeroed
        if divides or scales or (node.op is Op.MUL and node.args[1] in zeroed):
            if growth[node] >= 0:
                return True
            zeroed.add(node)
        elif not infinite.isdisjoint(node.args) and (node.op in POINTWISE or node.op in _MOVES):
            infinite.add(node)
    return False


def _nan_on_overflow(total: Node) -> Node:
    return build.where(build.equal(total, math.inf), math.nan, total)
