"""Finds where the axes behind `...` do not merge in a call's arrays, so that a view is read where it lies.

The op then runs with `...` as several axes, each with its stride. A sum that is spread over blocks counts their rows in
one sequence, and so keeps its order. For any other sum along them, and where a copy is faster, the view is copied.
"""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.ir.nodes import Axes, Axis, Op, volume
from opgen.language.trace import Place, Trace
from opgen.passes import tuning
from opgen.passes.factors import factor_reshapes
from opgen.passes.spread import Spreader
from opgen.runtime.arrays import adapter_of
from opgen.runtime.binding import Arguments
from opgen.runtime.function import Function

SHORTEST_RUN = 32  # elements. Eight threads share a run of an elementwise kernel, and a shorter one leaves them idle.


class Join(NamedTuple):
    """Dimensions of an array that its port merges. If `innermost`, kernels move vectors along them."""

    array: int
    dims: tuple[int, ...]
    innermost: bool


def joins(arguments: Arguments, trace: Trace, function: Function) -> tuple[Join, ...]:
    """Those that may be split. A comptime size may not: each way to factor it would have kernels of its own."""
    if function.shipped or function.has_dot:  # a matrix library takes one stride, and each product would copy anew
        return ()
    found = tuple(
        (axis, Join(number, dims, _is_innermost(function, axis)))
        for number, (port, groups) in enumerate(zip(function.inputs, trace.input_groups))
        for axis, dims in zip(port.axes, groups)
        if len(dims) > 1 and not axis.static
    )
    if not all(_keeps_order(arguments, function, *each) for each in {(axis, join.innermost) for axis, join in found}):
        return ()
    return tuple(join for _, join in found)


def _is_innermost(function: Function, axis: Axis) -> bool:
    """Whether one of the largest arrays that have this axis ends with it."""
    having = [port.axes for port in function.inputs + function.outputs if axis in port.axes]
    return any(axes[-1] == axis and len(axes) == max(map(len, having)) for axes in having)


def _keeps_order(arguments: Arguments, function: Function, axis: Axis, innermost: bool) -> bool:
    """Whether each sum of floats along this axis, in the forward or for a gradient, is one that is spread over rows."""
    graph = factor_reshapes(function.graph)
    reductions = (node for node in graph.nodes() if node.op in (Op.REDUCE, Op.SCATTER) and axis in node.over)
    sums: list[tuple[Axes, Collection[Axis]]] = [(n.over, n.axes) for n in reductions if dtypes.is_float(n.dtype)]
    sums += [((axis,), port.axes) for port in graph.inputs if port.differentiable and axis not in port.axes]
    sums += [((axis,), ()) for scalar in arguments.scalars.values() if adapter_of(scalar)]
    spreader, rows = Spreader(graph), [set(port.axes) for port in graph.inputs + graph.outputs if axis in port.axes]
    if sums and (innermost or any(node.op is Op.SCATTER and axis in node.over for node in graph.nodes())):
        return False
    return all(
        axis in spreader.across(over, kept)
        and volume(kept, run_time=1) <= tuning.WIDEST_PARTIAL
        and any(row.issuperset(kept) for row in rows)  # else the layout would depend on which array seems the larger
        for over, kept in sums
    )


def gaps(arguments: Arguments, joins: tuple[Join, ...]) -> frozenset[Place]:
    """The dimensions that do not merge with the one before. An array that is copied in any case has none."""
    found = []
    for number, dims, innermost in joins:
        shape, strides = arguments.shapes[number], arguments.given[number].adapter.strides(arguments.arrays[number])
        if strides is None or 0 in shape or (strides[-1] != 1 and shape[-1] != 1):
            continue
        long = [dim for dim in dims if shape[dim] > 1]
        own = [inner for outer, inner in itertools.pairwise(long) if strides[outer] != shape[inner] * strides[inner]]
        if own and not (innermost and math.prod(shape[own[-1] :]) < SHORTEST_RUN):
            found += [(number, dim) for dim in own]
    return frozenset(found)
