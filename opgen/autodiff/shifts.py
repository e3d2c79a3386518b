"""Finds a maximum that is subtracted only to keep an exponential in range. It cancels, and so needs no gradient."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Names, substitute
from opgen.ir.nodes import POINTWISE, Node, Op, walk

_MOST_TRIED = 16  # shifts; each takes a walk over the graph


class Change(NamedTuple):
    """If the shift grows by d, a value is multiplied by exp(scaled * d), or has `moved * d` added."""

    scaled: int = 0
    moved: int = 0


_SAME = Change()


def stop_cancelling_shifts(graph: Graph, names: Names) -> Graph:
    """The values stay as they are. So do the derivatives, whose terms through such a shift add up to 0."""
    for _ in range(_MOST_TRIED):
        nodes = graph.nodes()
        exponents = (node.args[0] for node in nodes if node.op is Op.EXP and not node.holes)
        shifts = [x.args[1] for x in exponents if x.op is Op.SUB and _maxima(x.args[1])][:_MOST_TRIED]
        shift = next((shift for shift in shifts if _cancels(shift, nodes, graph.values)), None)
        if shift is None:
            break
        peaks = {top: build.reduce("peak", top.args[0], top.over) for top in _maxima(shift)}
        (peak,) = substitute([shift], peaks, names)
        stopped = peak if shift in peaks else build.apply(Op.STOP, peak)
        graph = graph.mapped(dict(zip(nodes, substitute(nodes, {shift: stopped}, names))), names)
    return graph


def _maxima(shift: Node) -> list[Node]:
    """Those that a gradient would reach through a shift's pointwise work."""
    parts = walk([shift], lambda node: node.args if node.op in POINTWISE and node.op is not Op.STOP else ())
    return [node for node in parts if node.op is Op.REDUCE and node.attr == "max" and dtypes.is_float(node.dtype)]


def _cancels(shift: Node, nodes: list[Node], values: tuple[Node, ...]) -> bool:
    changes: dict[Node, Change | None] = {}
    for node in nodes:
        unmoved = all(changes[arg] == _SAME for arg in node.args)
        changes[node] = Change(moved=1) if node is shift else _SAME if unmoved else _change(node, changes, shift)
    return all(changes[value] == _SAME for value in values)


def _change(node: Node, changes: Mapping[Node, Change | None], shift: Node) -> Change | None:
    """None if it is of neither form."""
    found = [change for arg in node.args if (change := changes[arg]) is not None]
    if len(found) < len(node.args) or not shift.axes.isdisjoint(node.over):
        return None
    first, last = found[0], found[-1]
    sign = -1 if node.op in (Op.SUB, Op.DIV) else 1
    scaled_only, moved_only = not (first.moved or last.moved), not (first.scaled or last.scaled)
    match node.op:
        case Op.EXP if moved_only:
            return Change(scaled=first.moved)
        case Op.LOG if scaled_only:
            return Change(moved=first.scaled)
        case Op.ADD | Op.SUB if moved_only:
            return Change(moved=first.moved + sign * last.moved)
        case Op.ADD | Op.SUB if scaled_only and first == last:
            return first
        case Op.MUL | Op.DIV | Op.DOT if scaled_only:
            return Change(scaled=first.scaled + sign * last.scaled)
        case Op.NEG:
            return Change(first.scaled, -first.moved)
        case Op.REDUCE if (node.attr == "sum" and scaled_only) or node.attr in ("max", "peak", "min"):
            return first
        case Op.GATHER | Op.RESHAPE if all(change == _SAME for change in found[1:]):
            return first
        case Op.LT | Op.LE | Op.EQ if scaled_only and any(build.is_const(arg, 0) for arg in node.args):
            return _SAME
        case Op.WHERE if first == _SAME:
            fills = (0, math.nan) if not (found[1].moved or last.moved) else (-math.inf, math.nan)
            sides = {changes[arg] for arg in node.args[1:] if not any(build.is_const(arg, fill) for fill in fills)}
            return sides.pop() if len(sides) == 1 else None
    return None
