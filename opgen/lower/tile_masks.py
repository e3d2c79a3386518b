"""Which tiles a mask of positions removes or leaves whole: as code for a kernel, and as counts for its cost."""

import collections
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from opgen.ir import build
from opgen.ir.evaluate import Evaluator
from opgen.ir.graph import count_uses
from opgen.ir.naming import candidates
from opgen.ir.nodes import Axis, Node, Op, make, walk
from opgen.ir.plan import resolve
from opgen.lower.arithmetic import pointwise
from opgen.lower.expressions import Expr, Var
from opgen.lower.grid import axis_names
from opgen.lower.statements import Case
from opgen.lower.values import Values
from opgen.passes import intervals, terms

_MOST_COUNTED = 256  # rows of tiles; the others are taken to be like their neighbours


class TileMasks:
    """`spans` has a tile's length along each of its two axes, the rows first."""

    def __init__(self, values: Values, need: Callable[[Iterable[Node]], None], spans: Mapping[Axis, int]) -> None:
        self.values, self.need, self.spans, sweeps = values, need, spans, values.kernel.heavy
        self.visible = build.any_of(dict.fromkeys(node.args[1] for node in sweeps))
        parts = (part for node in sweeps for mask in node.args[1::2] for part in terms.conjuncts(mask))
        unmasked = build.all_of(dict.fromkeys(part for part in parts if intervals.of_positions(part, spans)))
        self._ends = {axis: (_end(axis, "first"), _end(axis, "last")) for axis in spans}
        self.ever = intervals.decide(self.visible, self._ends).ever if sweeps else build.TRUE
        self.always = intervals.decide(unmasked, self._ends).always

    def prepare(self) -> None:
        """Computes what the two conditions need that is the same for every tile."""
        self.need(node for node in walk([self.ever, self.always], self._operands) if node in self.values.kernel.uses)

    def _operands(self, node: Node) -> tuple[Node, ...]:
        return () if node.on_host or node in self.values.kernel.uses else node.args

    def test(self, condition: Node, ends: Mapping[Axis, tuple[Expr, Expr]]) -> Expr:
        """`ever` or `always`, for the tile with these first and last positions."""
        known = {node: end for axis in ends for node, end in zip(self._ends[axis], ends[axis])}
        names = {node: axis_names(node.attr[0], node.attr[1] + "_{}")[0] for node in known}
        uses = count_uses([condition])
        for node in (node for node in walk([condition], self._operands) if node not in known):
            if not self._operands(node):
                known[node] = self.values.at(node, {})
                continue
            known[node] = value = pointwise(node, [known[arg] for arg in node.args])
            if uses[node] > 1 and not isinstance(value, Var):
                known[node] = self.values.code.let(candidates(node, {**self.values.names, **names}), value)
        return known[condition]

    def count(self, case: Case) -> tuple[float, int]:
        """The tiles that a block visits, on average and at most. What data decides is taken as visible."""

        def decided(mask: Node) -> Node:
            return build.all_of(c for c in terms.conjuncts(mask) if all(n.op is not Op.INPUT for n in walk([c])))

        lengths = {axis: resolve(axis.size, case.sizes) for axis in self.spans}
        (rows, row_tiles), (columns, tiles) = ((a, -(-lengths[a] // span)) for a, span in self.spans.items())
        stride = -(-row_tiles // _MOST_COUNTED) or 1
        counted = {rows: Axis("row", max(row_tiles // stride, 1)), columns: Axis("column", max(tiles, 1))}
        numbers = {axis: build.iota(other) for axis, other in counted.items()}
        numbers[rows] = build.add(build.mul(numbers[rows], stride), stride // 2)
        firsts = {axis: build.mul(numbers[axis], span) for axis, span in self.spans.items()}
        ends = {
            a: (x, build.apply(Op.MINIMUM, build.add(x, self.spans[a] - 1), lengths[a] - 1)) for a, x in firsts.items()
        }
        visible = build.any_of(decided(node.args[1]) for node in self.values.kernel.heavy)
        ever = intervals.decide(visible, ends).ever if self.values.kernel.heavy else build.TRUE
        total = build.reduce("sum", build.cast(ever, "int64"), [counted[columns]])
        ((found, _),) = Evaluator({}, collections.defaultdict(int, case.scalars), case.sizes)([total])
        return (float(np.mean(found)), int(np.max(found))) if tiles and found.size else (0, 0)


def _end(axis: Axis, which: str) -> Node:
    return make(Op.HOLE, (), "int64", (axis, which), bounds=build.iota(axis).bounds)
