"""Splits a reduction across rows in two: each block reduces the rows that it visits, and a second kernel the blocks."""

from collections.abc import Iterable

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph
from opgen.ir.naming import candidates
from opgen.ir.nodes import Axes, Axis, Kind, Node, Op, make, volume, walk
from opgen.passes import tuning


def picks_one_step(node: Node) -> bool:
    """Whether a sum only takes one position of its axis, as for a shared scan's last carry."""
    term = node.args[0]
    at_one = node.op is Op.REDUCE and term.op is Op.WHERE and term.args[0].op is Op.EQ
    return at_one and term.args[0].args[0] is build.iota(*node.over)


class Spreader:
    def __init__(self, graph: Graph) -> None:
        self.names = graph.names
        widest = max(
            graph.inputs + graph.outputs, key=lambda port: (len(port.axes), not all(a.static for a in port.axes[:1]))
        )
        # The first axis of the port with the most axes is taken to count rows, and its last to run along one.
        self.leading, self.last = widest.axes[:1], next(reversed(widest.axes), None)

    def across(self, over: Axes, kept: Iterable[Axis]) -> Axes:
        """Those of a reduction's axes that count rows, rather than run along one."""
        kept = tuple(kept)
        rows_remain = not all(axis.static for axis in kept)
        if any(axis.kind is Kind.BLOCKS for axis in kept):
            return ()
        leads = any(axis in over for axis in self.leading)
        if all(axis.static for axis in over):
            spread = leads and not rows_remain and volume(self.leading) > 1 and volume(over) > tuning.LONGEST_UNSPREAD
        else:
            # A wide static axis is some row's own, so sharing that row's kernel would leave a block to each sequence.
            spread = (
                leads
                or not rows_remain
                or (volume(kept, run_time=1) > tuning.WIDEST_UNSPREAD and self.last not in over)
            )
        rows = tuple(axis for axis in over if not axis.static or axis in self.leading)
        in_columns = self.last in kept and not rows_remain and len(rows) < len(over)
        if in_columns and volume({*over, *kept}.difference(rows)) > tuning.LONGEST_WHOLE_ROW:
            rows = over  # the pixels of an image with its channels last, which would be too many for one block
        return rows if spread else ()

    def split(self, node: Node) -> Node | None:
        if node.op is not Op.REDUCE or node.holes or volume(node.axes, run_time=1) > tuning.WIDEST_PARTIAL:
            return None
        across = self.across(node.over, node.axes)
        if not across or (picks_one_step(node) and any(part.op is Op.PREFIX for part in walk([node]))):
            return None
        rows = build.reduce(node.attr, node.args[0], set(node.over) - set(across))
        rows = rows.args[0] if rows.op is Op.STOP else rows
        parts = Axis("part", f"parts({', '.join(axis.name for axis in across)})", Kind.PARTS)
        partial = make(Op.PARTIAL, (rows,), node.dtype, node.attr, across, (parts,), node.bounds and dtypes.INT64)
        self.names.setdefault(partial, f"partial_{candidates(node, self.names)[0]}")
        return build.reduce(node.attr, partial, [parts])
