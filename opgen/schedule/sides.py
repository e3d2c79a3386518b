"""Finds the reductions that work as a product of matrices does, with any function of the pairs in place of a multiply.

Each thread takes a rectangle of such a result, and uses what it loads for a whole side of that.
"""

import itertools
from collections.abc import Sequence

from opgen.ir.nodes import Axes, Axis, Kind, Node, Op, volume, walk
from opgen.passes.tuning import SHORTEST_SIDE
from opgen.schedule.kernel import Kernel


def find_sides(kernel: Kernel, reductions: Sequence[Node], rows: Axes) -> tuple[Axis, Axis] | None:
    """The columns and the rows of the rectangle, from among `rows`. Neighbouring threads take neighbouring columns."""
    if not reductions or kernel.lookups or kernel.stepped or kernel.scans:
        return None
    summed = set(reductions[0].over)
    alike = all(node.op in (Op.REDUCE, Op.PARTIAL) and summed == set(node.over) for node in reductions)
    if not alike or volume(summed) < SHORTEST_SIDE:
        return None
    loads = (kernel.loads[node] for node in walk(reductions, kernel.operands) if node in kernel.loads)
    read = [access for access in loads if access.axes & summed]
    contiguous = [found[0] for access in read if (found := access.along(len(access.indices) - 1))]
    long = [axis for axis in reversed(rows) if axis.kind is Kind.PLAIN and volume([axis]) >= SHORTEST_SIDE]
    for columns, others in itertools.permutations(sorted(long, key=lambda axis: axis not in contiguous), 2):
        shares = {access.axes & {columns, others} for access in read} - {frozenset()}
        if shares == {frozenset({columns}), frozenset({others})}:
            return columns, others
    return None
