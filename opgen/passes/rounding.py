"""Rounds the operands of half-precision products, and stores some of their results in half precision.

This is the one place where a result may differ from the formula as written by more than the compute dtype's rounding.
"""

from collections.abc import Sequence

from opgen.ir import build
from opgen.ir.graph import Graph, Names, inherit
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, Precision, walk
from opgen.passes import scalars

_TOP_OF_FLOAT16 = 15  # the exponent of the largest power of two that it holds


def round_products(graphs: Sequence[Graph], names: Names) -> list[Graph]:
    """The first graph is the forward. Its nodes are rewritten alike in the others."""
    done: dict[Node, Node] = {}
    for graph in graphs:
        hidden = _hidden_activations(graph)
        for node in graph.nodes():
            if node not in done:
                args = [done[arg] for arg in node.args]
                rounds = node.op is Op.DOT and node.attr
                done[node] = _rounded(node, args, node in hidden, names) if rounds else build.rebuild(node, args)
                inherit(names, node, done[node])
    return [graph.mapped(done, names) for graph in graphs]


def _hidden_activations(graph: Graph) -> set[Node]:
    """The bfloat16 products whose results only go, through pointwise work and slices, into other products' operands.

    Logits and scores, which a reduction reads, stay float32. So does any float16 product, which could overflow.
    """
    nodes = graph.nodes()

    def passes_on(node: Node) -> bool:
        picks = node.op is Op.GATHER and node.args[1].op is Op.CONST  # as `unstack` does
        return node.op in POINTWISE or node.op in (Op.RESHAPE, Op.WINDOW) or picks

    def sources(roots: list[Node]) -> set[Node]:
        return set(walk(roots, lambda node: node.args if passes_on(node) else ()))

    def half(node: Node) -> bool:
        return node.op is Op.DOT and node.attr is not None and node.attr.operands == "bfloat16" and not node.holes

    # A sum that only ends in an output, as a bias's gradient does, magnifies no error.
    ending = {node for node in graph.values if node.op is Op.REDUCE and node.attr == "sum" and node.axes}
    others = [arg for node in nodes if not (passes_on(node) or half(node) or node in ending) for arg in node.args]
    operands = sources([arg for node in nodes if half(node) for arg in node.args])
    return set(filter(half, operands - sources([*others, *graph.values, *graph.requires])))


def _rounded(node: Node, args: Sequence[Node], hidden: bool, names: Names) -> Node:
    half, operands, outside, masked = node.attr.operands, [], [], []
    for arg in args:
        if peeled := _peel(arg, frozenset(node.over), half):
            outside.append(arg)
            arg = peeled
        elif not node.holes and (split := scalars.split_scalar(arg, names)):
            factor, arg = split
            masked.append(factor)
            if half == "float16":
                scale = _headroom(arg, factor)
                inherit(names, arg, build.mul(arg, scale))
                arg, masked[-1] = build.mul(arg, scale), build.div(factor, scale)
        operands.append(arg if build.storage(arg) == half else build.apply(Op.NARROW, arg, attr=half))
        inherit(names, arg, operands[-1])
    product = build.dot(*operands, node.over, Precision(half, half if hidden else None))  # type: ignore[call-arg,arg-type]
    inherit(names, node, product)
    for scaled in outside:
        kept = _peel(scaled, frozenset(node.over), half)
        product = build.rebuild(scaled, [product if arg is kept else arg for arg in scaled.args])
    return scalars.times(product, masked)


def _peel(operand: Node, over: frozenset[Axis], half: str) -> Node | None:
    """The array in `half` that an operand scales by something without the contracted axes. It then needs no copy."""
    pairs = {Op.MUL: [operand.args, operand.args[::-1]], Op.DIV: [operand.args]}.get(operand.op, [])
    fitting = (a for a, b in pairs if build.storage(a) == half and b.axes <= a.axes - over and a is not b)
    return next(fitting, None)


def _headroom(operand: Node, factor: Node) -> Node:
    """A power of two that keeps an operand's small elements from underflowing, now that a loss scale may have left it.

    It lifts the operand's bound to the top of float16's range. With no bound, it is the factor, if that is large.
    """
    if bound := scalars.magnitude(operand):
        exponent, least = build.sub(_TOP_OF_FLOAT16, build.apply(Op.CEIL, build.apply(Op.LOG2, bound))), -40
    else:
        exponent, least = build.apply(Op.FLOOR, build.apply(Op.LOG2, build.apply(Op.ABS, factor))), 0
    clamped = build.apply(Op.MINIMUM, build.apply(Op.MAXIMUM, build.apply(Op.OR_ELSE, exponent, 0), least), 40)
    return build.apply(Op.EXP2, clamped)
