"""The steps that are not kernels: products of matrices, sorts, and scans that one kernel cannot hold."""

import dataclasses
from collections.abc import Mapping, Sequence

from opgen.ir import build
from opgen.ir.graph import Graph, Port, substitute
from opgen.ir.nodes import POINTWISE, Axes, Axis, Node, Op, Scan, walk
from opgen.ir.plan import Dot, Matrices
from opgen.ir.positions import positional
from opgen.passes.traces import outgrows_carries
from opgen.schedule.memory import Memory


def viewed(operand: Node) -> tuple[Node, dict[Axis, Axis]]:
    """The value that must be in memory for a dot's operand, and the names that the operand gives its axes."""
    if operand.op is Op.LOOKUP:
        indices = {old: index for old, index in zip(operand.over, operand.args[1:]) if old.size != 1 or index.axes}
        renames = {old: build.direct_axis(index) for old, index in indices.items()}
        same = {old: new for old, new in renames.items() if new and new.size == old.size}
        dropped = len(operand.over) - len(indices)
        if len(same) == len(renames) and len(operand.axes) == len(operand.args[0].axes) - dropped:
            return operand.args[0], same
    return operand, {}


def dot_step(node: Node, homes: Mapping[Node, Memory], *, accumulate: bool) -> Dot:
    result = homes[node]
    left, right = node.args if result.axes[-1] in node.args[1].axes else reversed(node.args)
    batch, rows, columns = (
        tuple(axis for axis in result.axes if (axis in left.axes, axis in right.axes) == pattern)
        for pattern in ((True, True), (True, False), (False, True))
    )

    def matrices(operand: Node, *groups: Axes) -> Matrices:
        source, renames = viewed(operand)
        axes = [renames.get(axis, axis) for axis in homes[source].axes]
        first, second, third = (tuple(map(axes.index, group)) for group in groups)
        return Matrices(homes[source].name, tuple(axis.size for axis in axes), (first, second, third))

    source, renames = viewed(left)
    inner = tuple(axis for old in homes[source].axes if (axis := renames.get(old, old)) in node.over)
    operands = matrices(left, batch, rows, inner), matrices(right, batch, inner, columns)
    return Dot(*operands, matrices(node, batch, rows, columns), accumulate)


def loop_operands(loop: Node, traces: Sequence[Node]) -> list[Node]:
    """What the steps of a scan read from outside it, but for what constants and scalars give."""
    scan = Scan.of(loop)
    used = [scan.lengths, *scan.following, *(arg for node in scan.step(t.args[1] for t in traces) for arg in node.args)]

    def in_each_step(node: Node) -> bool:
        local = node.op in (*POINTWISE, Op.LOOKUP, Op.REDUCE) and scan.time in node.axes.difference(node.over)
        return local and outgrows_carries(node, scan)

    used = walk((node for node in used if not node.holes), lambda node: node.args if in_each_step(node) else ())
    outside = (node for node in used if not (in_each_step(node) or node.on_host))
    return [node for node in outside if scan.time in node.axes or not positional(node)]


def loop_body(
    graph: Graph,
    loop: Node,
    traces: Sequence[Node],
    carries: Sequence[Memory],
    homes: Mapping[Node, Memory],
    counter: str,
) -> Graph:
    """One step of a scan as an op: from the carries and the operands to the next carries and a step of each trace."""
    scan = Scan.of(loop)

    def at_step(memory: Memory) -> Port:
        return Port(memory.name, memory.dtype, tuple(dim for dim in memory.dims if dim != (scan.time,)))

    operands = loop_operands(loop, traces)
    inputs = [*map(at_step, carries), *(at_step(homes[node]) for node in operands)]
    known = {
        node: build.stored(port.name, node, port.axes, port.dtype)
        for node, port in zip((*scan.holes, *operands), inputs)
    }
    lengths, *values = substitute((scan.lengths, *scan.following, *(t.args[1] for t in traces)), known, graph.names)
    active = build.TRUE if lengths is build.size((scan.time,)) else build.less(build.scalar(counter, "int64"), lengths)
    kept = [known[hole] for hole in scan.holes] + [build.const(0, trace.dtype) for trace in traces]
    outputs = [dataclasses.replace(port, name=f"{port.name}.next") for port in inputs[: len(carries)]]
    outputs += [at_step(homes[trace]) for trace in traces]
    selected = tuple(build.where(active, value, otherwise) for value, otherwise in zip(values, kept))
    return dataclasses.replace(graph, inputs=tuple(inputs), outputs=tuple(outputs), values=selected)
