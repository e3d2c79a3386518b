"""Joins the schedules of a graph's stages into one."""

import dataclasses
from collections.abc import Sequence

from opgen.ir.graph import Graph
from opgen.passes.order import AxisOrder
from opgen.passes.stages import Chunking, Stage
from opgen.schedule.memory import Memory
from opgen.schedule.planner import ChunkLoop, Schedule, Setting, schedule


def schedule_stages(
    graph: Graph, stages: Sequence[Stage], chunking: Chunking, order: AxisOrder, setting: Setting
) -> Schedule:
    """`order` is that of every stage, so that a value which two of them compute has one layout."""
    if chunking.serial:  # a scan whose kernel also does the work on each step stores nothing large
        whole = schedule(graph, setting)
        if not any(axes <= set(memory.axes) for memory in whole.temporaries for axes in chunking.large):
            return whole
    own = {port.name for port in graph.inputs + graph.outputs}
    ports = {port.name: port for stage in stages if not stage.loops for port in stage.graph.outputs}
    taken = own | {port.name for stage in stages for port in stage.graph.outputs}
    inputs = [Memory.of(port, strided=port.name in setting.strided) for port in graph.inputs]
    whole = Schedule(graph, inputs, list(map(Memory.of, graph.outputs)))
    for stage in stages:
        if stage.loops:
            sliced = frozenset(port.name for port in stage.graph.inputs + stage.graph.outputs)
            large = chunking.in_loop.large
            body = schedule(
                stage.graph,
                Setting(sliced, setting.batch_invariant, order.with_renamed(chunking.parts), stage.accumulators, large),
            )
            whole.steps.append(ChunkLoop(chunking.cuts, stage.reverse, body, stage.arrays))
            ports |= {port.name: port for port in stage.whole_outputs}
        else:
            part = schedule(stage.graph, dataclasses.replace(setting, order=order), taken)
            whole.steps += part.steps
            whole.temporaries += part.temporaries
    whole.temporaries += [Memory.of(port) for name, port in ports.items() if name not in own]
    return whole
