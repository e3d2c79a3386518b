"""Takes the term of a sum apart: its masks, and its factors."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping

from opgen.ir import build, dtypes
from opgen.ir.graph import Names, inherit
from opgen.ir.nodes import POINTWISE, Axis, Node, Op, volume, walk


def conjuncts(condition: Node) -> list[Node]:
    """Conditions that all hold just where this one does."""
    if condition.op is Op.AND:
        return list(dict.fromkeys(part for arg in condition.args for part in conjuncts(arg)))
    if condition.op is Op.NOT and condition.args[0].op is Op.OR:
        return conjuncts(build.all_of(map(build.negate, condition.args[0].args)))
    return [] if condition is build.TRUE else [condition]


def region(term: Node, axes: Collection[Axis]) -> list[Node]:
    """The pointwise work that varies along some of the axes, and its operands."""
    return walk([term], lambda node: node.args if node.op in POINTWISE and not node.axes.isdisjoint(axes) else ())


def _with_facts(
    term: Node, facts: Mapping[Node, Node], axes: Collection[Axis], fold: Callable[[Node], Node], names: Names | None
) -> Node:
    known = {**facts, **{build.negate(condition): build.negate(value) for condition, value in facts.items()}}
    done: dict[Node, Node] = {}
    for node in region(term, axes):
        if node in known:
            done[node] = known[node]
        elif node.op is Op.REDUCE and node.attr == "any":
            done[node] = build.TRUE if all(known.get(c) is build.TRUE for c in conjuncts(node.args[0])) else node
        elif node.op in POINTWISE and not node.axes.isdisjoint(axes):
            done[node] = fold(build.rebuild(node, [done[arg] for arg in node.args]))
            inherit(names, node, done[node])
        else:
            done[node] = node
    return done[term]


def assuming(term: Node, conditions: Iterable[Node], axes: Collection[Axis], names: Names) -> Node:
    """The term as it is where the conditions hold."""
    return _with_facts(term, dict.fromkeys(conditions, build.TRUE), axes, lambda node: node, names)


def _absorbed(node: Node) -> Node:
    """What 0 and -inf make of any finite operand."""
    first, last = (node.args[0], node.args[-1]) if node.args else (node, node)
    match node.op:
        case Op.MUL if build.is_const(first, 0) or build.is_const(last, 0):
            return build.const(0, node.dtype)
        case Op.DIV if build.is_const(first, 0):
            return first
        case Op.WHERE if build.is_const(node.args[1], 0) and build.is_const(last, 0):
            return last
        case Op.ADD if build.is_const(last, -math.inf):
            return last
        case Op.ADD | Op.SUB if build.is_const(first, -math.inf):
            return first
        case Op.MUL | Op.DIV if build.is_const(first, -math.inf) and last.op is Op.CONST and last.attr > 0:
            return first
    return node


def masks(term: Node, condition: Node, axes: Collection[Axis], nothing: float = 0) -> bool:
    """Whether the term is `nothing` wherever the condition fails, if what it masks is finite."""
    return build.is_const(_with_facts(term, {condition: build.FALSE}, axes, _absorbed, None), nothing)


def find_masks(term: Node, axes: Collection[Axis], nothing: float = 0) -> list[Node]:
    """The conditions in a term that mask it."""
    tests = (n.args[0] for n in region(term, axes) if n.op in (Op.WHERE, Op.CAST) and n.args[0].dtype == "bool")
    sides = (side for test in tests for side in (test, build.negate(test)))
    candidates = dict.fromkeys(part for side in sides for part in conjuncts(side))
    return [condition for condition in candidates if masks(term, condition, axes, nothing)]


def why_not_half(product: Node) -> str:
    """For a product that rounds its operands to no half-precision dtype."""

    def feeds(node: Node) -> list[Node]:
        return [] if node.op is Op.NARROW else [arg for arg in node.args if arg.axes and dtypes.is_float(arg.dtype)]

    arrays = {node.attr[0]: node.attr[1] for node in walk([product], feeds) if node.op is Op.INPUT}
    listed = ", ".join(f"{name} is {dtype}" for name, dtype in arrays.items())
    return f"tensor cores take bfloat16 or float16, and {listed}. og.cast rounds an operand to one of those"


def is_guard(node: Node) -> bool:
    return node.op is Op.WHERE and build.is_const(node.args[2], 0)


def unguarded(operand: Node, width: Iterable[Axis]) -> tuple[Node, list[Node]]:
    """An operand without the guards that set whole rows of it to 0, and those guards."""
    x, guards = operand.args[0] if operand.op is Op.NARROW else operand, list[Node]()
    while is_guard(x) and x.args[0].axes <= x.args[1].axes.difference(width):
        x, guards = x.args[1], [*guards, x.args[0]]
    return build.rebuild(operand, [x]) if operand.op is Op.NARROW else x, guards


def multiplied(node: Node) -> tuple[Node, ...]:
    """The operands that a node is a multiple of."""
    if not node.axes:
        return ()
    if node.op in (Op.MUL, Op.DIV, Op.NEG):
        return node.args if node.op is Op.MUL else node.args[:1]
    return node.args[1:2] if is_guard(node) else ()


def factors(term: Node) -> tuple[list[tuple[Node, int]], list[Node]]:
    """A term's factors, each with the power 1 or -1, and the conditions outside which it is 0."""
    found: list[tuple[Node, int]] = []
    guards: list[Node] = []
    pending = [term]
    while pending:
        node = pending.pop()
        inner = multiplied(node) if len(found) + len(pending) < 32 else ()  # repeated squares double at each level
        pending += inner
        if not inner:
            found.append((node, 1))
        elif node.op is Op.WHERE:
            guards += conjuncts(node.args[0])
        elif node.op is not Op.MUL:
            found.append((node.args[1], -1) if node.op is Op.DIV else (build.const(-1, node.dtype), 1))
    return found, list(dict.fromkeys(guards))


def times(x: Node, powers: Iterable[tuple[Node, int]]) -> Node:
    for factor, power in powers:
        x = build.mul(x, factor) if power > 0 else build.div(x, factor)
    return x


def without(term: Node, leaving: Collection[Node], names: Names) -> Node:
    """The term with 1 for some of its factors. The others are multiplied in the same order as before."""
    one, done = build.const(1, term.dtype), dict[Node, Node]()
    for node in walk([term], multiplied):
        inner = multiplied(node)
        args = [done[arg] if arg in inner else arg for arg in node.args]
        if node.op is Op.DIV and inner and node.args[1] in leaving:
            args[1] = one
        elif node.op is Op.MUL and inner:  # so that equal products are one node
            args.sort(key=lambda arg: -volume(arg.axes))
        negated = node.op is Op.NEG and inner and build.const(-1, node.dtype) in leaving
        done[node] = args[0] if negated else build.rebuild(node, args) if inner else one if node in leaving else node
        inherit(names, node, done[node])
    return done[term]
