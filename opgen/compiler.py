"""The pipeline, from a traced graph to a program. It is imported only when the cache has none."""

import dataclasses

from opgen.autodiff.derive import derive
from opgen.autodiff.forward import simplify
from opgen.ir import build
from opgen.ir.graph import Graph, Port, substitute
from opgen.ir.nodes import Node, Op
from opgen.ir.plan import Program, Variant
from opgen.lower.plans import emit
from opgen.passes.arithmetic import choose_instructions
from opgen.passes.cut import choose_saved
from opgen.passes.factors import factor_reshapes
from opgen.schedule.memory import AxisOrder, unique
from opgen.schedule.planner import schedule


def differentiate(graph: Graph, variant: Variant) -> tuple[Graph, Graph | None]:
    """The simplified forward, and the backward for which it saves values."""
    # A requirement on scalars and sizes alone is checked before the launch, unless a transform puts them in memory.
    forward = derive(simplify(factor_reshapes(graph)), variant.transforms)
    forward = dataclasses.replace(forward, requires=tuple(c for c in forward.requires if not c.on_host))
    return forward, derive(forward, [variant.saves_for]) if variant.saves_for else None


def compile_program(graph: Graph, variant: Variant) -> Program:
    forward, fullest = differentiate(graph, variant)
    if fullest is None or variant.backward is None:
        (forward,) = choose_instructions([forward], dict(forward.names))
        return emit(graph.name, schedule(forward, batch_invariant=variant.batch_invariant), 0, None, variant.grouped)
    backward = fullest if variant.backward == variant.saves_for else derive(forward, [variant.backward])
    # Before the cut, so that whatever the backward recomputes has the forward's bits.
    forward, fullest, backward = choose_instructions([forward, fullest, backward], backward.names | fullest.names)
    saved = _ports(choose_saved(forward, fullest), forward, fullest)
    reads = {node: build.stored(port.name, node, port.axes, port.dtype) for node, port in saved.items()}
    ports = tuple(saved.values())
    forward = dataclasses.replace(forward, outputs=forward.outputs + ports, values=(*forward.values, *saved))
    backward = dataclasses.replace(
        backward, inputs=backward.inputs + ports, values=substitute(backward.values, reads, backward.names)
    )
    return emit(
        graph.name,
        schedule(forward, batch_invariant=variant.batch_invariant),
        len(saved),
        schedule(backward, packed=len(saved), batch_invariant=variant.batch_invariant),
    )


def _ports(saved: list[Node], forward: Graph, backward: Graph) -> dict[Node, Port]:
    order, ports = AxisOrder(forward), {}
    taken = {port.name for port in forward.outputs + backward.inputs + backward.outputs}
    for node in saved:
        stem = forward.names.get(node) or f"saved_{(node.args[1] if node.op is Op.TRACE else node).op.value}"
        memory = order.buffer(unique(stem, taken), node)
        ports[node] = Port(memory.name, memory.dtype, memory.dims)
    return ports
