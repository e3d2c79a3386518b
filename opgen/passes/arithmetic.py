"""Chooses the instructions for the arithmetic of a forward and its backwards together.

A value that the backward recomputes must have the forward's bits, so these choices are nodes, made before the two
are cut apart, and the CUDA compiler is told to make none of its own. The forward's never depend on a backward.

No multiply is fused into an add, and no division becomes a multiplication that rounds differently: either would make
equal things unequal. Only functions that are inexact anyway get approximate instructions.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Names, count_uses, drop_gradient_marks, inherit
from opgen.ir.nodes import COMPARISONS, Node, Op, walk
from opgen.passes import statistics

_JUMPS = COMPARISONS | {Op.FLOOR, Op.CEIL, Op.ROUND, Op.SIGN, Op.FLOORDIV, Op.MOD, Op.NARROW}
_JUMPS |= {Op.TOP_K, Op.ARGSORT}

Choice = Callable[[Node, list[Node]], Node | None]  # from a node and its operands as they are now


def choose_instructions(graphs: Sequence[Graph], names: Names) -> list[Graph]:
    """The first graph is the forward."""
    graphs = [graph.rewrite(drop_gradient_marks, names) for graph in graphs]
    coarse = all(port.dtype != "float32" for port in graphs[0].outputs)  # any float that is stored is a half
    graphs = _apply(graphs, lambda roots: statistics.safeguards(roots, names), names)
    graphs = _apply(graphs, lambda roots: _approximations(roots, coarse, names), names)
    return graphs


def fragile(roots: Iterable[Node], *, maxima: bool) -> set[Node]:
    """The floats whose last bit can make a result jump."""
    jumps = [
        node
        for node in walk(roots)
        if (node.op in _JUMPS and not any(arg.op is Op.CONST and math.isinf(arg.attr) for arg in node.args))
        or (node.op is Op.CAST and not dtypes.is_float(node.dtype))
        or (maxima and node.op in (Op.REDUCE, Op.SCATTER) and node.attr in ("max", "min", "peak"))
    ]
    return set(walk(arg for node in jumps for arg in node.args))


def _apply(graphs: Sequence[Graph], chooser: Callable[[list[Node]], Choice], names: Names) -> list[Graph]:
    done: dict[Node, Node] = {}
    roots: list[Node] = []
    results = []
    for graph in graphs:
        roots += (*graph.values, *graph.requires)
        choose = chooser(roots)
        for node in graph.nodes():
            if node not in done:
                args = [done[arg] for arg in node.args]
                done[node] = (None if node.on_host else choose(node, args)) or build.rebuild(node, args)
                inherit(names, node, done[node])
        results.append(graph.mapped(done, names))
    return results


def below_peak(node: Node) -> tuple[Node, Node] | None:
    """x and its peak, if `node` is exp(x - peak)."""
    match node:
        case Node(op=Op.EXP | Op.FAST_EXP | Op.SMALL_EXP, args=(Node(op=Op.SUB, args=(x, peak)),)) if (
            peak.attr == "peak"
        ):
            return (x, peak) if peak.args[0] is x else None
    return None


def is_softmax_total(node: Node) -> bool:
    """Whether `node` sums exp(x - peak) along the peak's own axes, and so is at least 1."""
    found = below_peak(node.args[0]) if node.op is Op.REDUCE and node.attr == "sum" else None
    return found is not None and found[1].over == node.over


def _approximations(roots: list[Node], coarse: bool, names: Names) -> Choice:
    exact, nodes = fragile(roots, maxima=False), walk(roots)
    # Beside a total of at least 1 a denormal term is lost anyway. Any other use, such as a logarithm, would miss it.
    uses = count_uses(roots) - Counter(node.args[0] for node in nodes if is_softmax_total(node))

    def choose(node: Node, args: list[Node]) -> Node | None:
        if node.dtype != "float32":
            return None
        if node.op is Op.EXP and node.args[0].op is Op.SUB and node.args[0].args[1].attr == "peak":
            return build.apply(Op.SMALL_EXP if uses[node] else Op.FAST_EXP, *args)
        if node.op is Op.SIGMOID and coarse and node not in exact:
            return build.apply(Op.FAST_SIGMOID, *args)
        if node.op is not Op.DIV:
            return None
        top, bottom = args
        if bottom.op is Op.CONST and abs(math.frexp(bottom.attr)[0]) == 0.5 and 1e-30 < abs(bottom.attr) < 1e30:
            return build.mul(top, 1 / bottom.attr)  # exact, for a power of two
        if node in exact or not is_softmax_total(node.args[1]):
            return None
        reciprocal = build.apply(Op.FAST_RCP, bottom)  # exact at powers of two, so a sure outcome has probability 1
        if node.args[1] in names:
            names.setdefault(reciprocal, f"inv_{names[node.args[1]]}")
        return build.mul(top, reciprocal)

    return choose
