"""The pipeline, from a traced graph to a program, as a list of passes. It is imported only when the cache has none."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opgen.autodiff import forward as algebra
from opgen.autodiff.derive import derive
from opgen.emit.cuda import print_program
from opgen.ir import precision
from opgen.ir.graph import Graph, Names
from opgen.ir.nodes import Op
from opgen.ir.plan import Chunked, Count, Plan, Program, Variant
from opgen.ir.printer import listing
from opgen.lower import cleanup, reroll
from opgen.lower import listing as kernel_ir
from opgen.lower import load_ahead as ahead
from opgen.lower.plans import PlanWriter
from opgen.lower.statements import KernelCode
from opgen.passes import (
    arithmetic,
    blocks,
    carries,
    chunks,
    cut,
    factors,
    gathers,
    groups,
    pairs,
    parts,
    pieces,
    prefixes,
    prepare,
    requirements,
    rounding,
    tiles,
    traces,
    tuning,
)
from opgen.passes.order import AxisOrder
from opgen.passes.stages import Chunking, Stage, split
from opgen.schedule import planner, staging

_CHUNKED = " in chunks"  # ends the role of a graph that is for sizes above the workspace


@dataclass(frozen=True)
class State:
    """What is known between two passes. Each mapping is by role, such as "forward" or "backward in chunks"."""

    variant: Variant
    graphs: Mapping[str, Graph]
    saved: Mapping[str, int] = field(default_factory=dict)  # of a forward's outputs, or of a backward's inputs
    chunking: Chunking | None = None
    units: tuple[Count, ...] = ()
    blocked: bool = False  # the backward's scans run in blocks
    order: AxisOrder | None = None  # of every stage
    stages: Mapping[str, list[Stage]] = field(default_factory=dict)
    schedules: Mapping[str, planner.Schedule] = field(default_factory=dict)
    plans: Mapping[str, Plan] = field(default_factory=dict)
    kernels: tuple[KernelCode, ...] = ()
    source: str = ""
    notes: tuple[str, ...] = ()  # as in `Program`

    def __str__(self) -> str:
        if self.source or self.kernels:
            return self.source or "\n\n".join(map(kernel_ir.listing, self.kernels))
        texts = {role: listing(graph) for role, graph in self.graphs.items() if role not in self.stages}
        for role, found in self.stages.items():
            texts |= {f"{role}, {'loop' if s.loops else 'stage'} {n}": listing(s.graph) for n, s in enumerate(found, 1)}
        return "\n\n".join(f"# {role}\n{text}" for role, text in (self.schedules or texts).items())


Pass = Callable[[State], State]


def _on_each_graph(function: Callable[[Graph], Graph]) -> Pass:
    @functools.wraps(function)
    def run(state: State) -> State:
        graphs = {role: function(graph) for role, graph in state.graphs.items()}
        staged = {
            role: [dataclasses.replace(stage, graph=function(stage.graph)) for stage in found]
            for role, found in state.stages.items()
        }
        return dataclasses.replace(state, graphs=graphs, stages=staged)

    return run


def _all_names(graphs: list[Graph]) -> Names:
    return {node: name for graph in reversed(graphs) for node, name in graph.names.items()}


def _on_all_graphs(function: Callable[[list[Graph], Names], list[Graph]]) -> Pass:
    """For a pass that must treat a value alike in the forward and where a backward recomputes it."""

    @functools.wraps(function)
    def run(state: State) -> State:
        graphs = list(state.graphs.values())
        return dataclasses.replace(state, graphs=dict(zip(state.graphs, function(graphs, _all_names(graphs)))))

    return run


def _with_notes(function: Callable[[list[Graph], Names], tuple[list[Graph], list[str]]]) -> Pass:
    """The same, for a pass that also says what it could not do."""

    @functools.wraps(function)
    def run(state: State) -> State:
        graphs = list(state.graphs.values())
        graphs, notes = function(graphs, _all_names(graphs))
        return dataclasses.replace(state, graphs=dict(zip(state.graphs, graphs)), notes=(*state.notes, *notes))

    return run


def transform(state: State) -> State:
    """Applies what a framework asks for: autocast, mapping, scalars in memory, and derivatives of derivatives."""
    forward = derive(precision.autocast(state.graphs["forward"], state.variant.autocast), state.variant.transforms)
    # A requirement on scalars and sizes alone is checked before the launch, unless a transform puts them in memory.
    forward = dataclasses.replace(forward, requires=tuple(c for c in forward.requires if not c.on_host))
    return dataclasses.replace(state, graphs={"forward": forward})


def differentiate(state: State) -> State:
    """The forward saves values for the backward from every cotangent, though the one that runs may have fewer."""
    forward, (fullest, backward) = state.graphs["forward"], (state.variant.saves_for, state.variant.backward)
    wanted = {"fullest backward": fullest if fullest != backward else None, "backward": backward}
    derived = {role: carries.separate_carries(derive(forward, [vjp])) for role, vjp in wanted.items() if vjp}
    return dataclasses.replace(state, graphs={"forward": forward, **derived})


def choose_chunks(state: State) -> State:
    """Decides how to work through intermediates that exceed the workspace, if there can be any."""
    graphs = [
        graph for role, graph in state.graphs.items() if role != "backward" or "fullest backward" not in state.graphs
    ]
    order = AxisOrder(graphs[0])
    fused = any(node.op is Op.PAIR_DOT for node in graphs[0].nodes())
    found = None if state.variant.grouped or fused else chunks.choose(graphs, order)
    if found is None:
        return state
    blocked = found[0].serial and len(graphs) > 1 and blocks.can_block(graphs[1], found[0].is_large)
    return dataclasses.replace(state, chunking=found[0], units=found[1], order=order, blocked=blocked)


def save_or_recompute(state: State) -> State:
    graphs, saved = {"forward": state.graphs["forward"]}, {}
    if backward := state.graphs.get("backward"):
        recomputed = state.chunking.is_large if state.chunking and state.blocked else lambda _: False
        values = cut.choose_saved(graphs["forward"], state.graphs.get("fullest backward", backward), recomputed)
        graphs["forward"], graphs["backward"] = cut.hand_over(graphs["forward"], backward, values)
        saved = dict.fromkeys(graphs, len(values))
    if state.chunking:
        divided, count = chunks.divide(state.graphs, state.chunking)
        graphs |= {role + _CHUNKED: graph for role, graph in divided.items()}
        saved |= {role + _CHUNKED: count for role in divided if role != "plain"}
    return dataclasses.replace(state, graphs=graphs, saved=saved)


def _saved_outputs(state: State, role: str) -> int:
    return state.saved.get(role, 0) if role.startswith("forward") else 0


def apply_requirements(state: State) -> State:
    """After all algebra, which would cancel the NaNs, and after the cut, which they would keep from sharing values."""
    graphs = {role: requirements.apply_requirements(g, _saved_outputs(state, role)) for role, g in state.graphs.items()}
    return dataclasses.replace(state, graphs=graphs)


def split_into_stages(state: State) -> State:
    if not (state.chunking and state.order):
        return state
    staged = {
        role: split(g, state.chunking, state.order) for role, g in state.graphs.items() if role.endswith(_CHUNKED)
    }
    return dataclasses.replace(state, stages=staged)


def block_scans(state: State) -> State:
    if not (state.chunking and state.blocked):
        return state
    role, chunking = "backward" + _CHUNKED, state.chunking
    backward = blocks.block_scans(state.graphs["backward"], chunking.is_large)
    loops = [
        dataclasses.replace(s, graph=blocks.block_scans(s.graph, chunking.in_loop.is_large)) for s in state.stages[role]
    ]
    return dataclasses.replace(
        state, graphs={**state.graphs, "backward": backward}, stages={**state.stages, role: loops}
    )


def expand_products(state: State) -> State:
    return _on_each_graph(lambda g: prepare.expand_products(g, batch_invariant=state.variant.batch_invariant))(state)


def schedule(state: State) -> State:
    """Groups the nodes into kernels and library calls, and gives each axis of a kernel its threads."""
    schedules = {}
    for role, graph in state.graphs.items():
        given = len(graph.inputs) - (state.saved.get(role, 0) if role.startswith("backward") else 0)
        setting = planner.Setting(frozenset(port.name for port in graph.inputs[:given]), state.variant.batch_invariant)
        if role in state.stages and state.chunking and state.order:
            schedules[role] = staging.schedule_stages(graph, state.stages[role], state.chunking, state.order, setting)
        else:
            schedules[role] = planner.schedule(graph, setting)
    return dataclasses.replace(state, schedules=schedules)


def lower(state: State) -> State:
    kernels: list[KernelCode] = []
    plans = {}
    for role, found in state.schedules.items():
        name = f"chunked_{role.removesuffix(_CHUNKED)}" if role.endswith(_CHUNKED) else role
        plans[role] = PlanWriter(kernels, name, found, _saved_outputs(state, role), state.variant.grouped).plan()
    return dataclasses.replace(state, plans=plans, kernels=tuple(kernels))


def fuse_loops(state: State) -> State:
    kernels = (dataclasses.replace(k, body=cleanup.scalarize(cleanup.fuse_loops(k.body))) for k in state.kernels)
    return dataclasses.replace(state, kernels=tuple(kernels))


def reroll_terms(state: State) -> State:
    kernels = (dataclasses.replace(kernel, body=reroll.reroll(kernel.body)) for kernel in state.kernels)
    return dataclasses.replace(state, kernels=tuple(kernels))


def load_ahead(state: State) -> State:
    for kernel in state.kernels:
        ahead.load_ahead(kernel)
    return state


def emit(state: State) -> State:
    return dataclasses.replace(state, source=print_program(state.graphs["forward"].name, state.kernels))


PASSES: tuple[Pass, ...] = (
    _on_each_graph(parts.split_concatenations),
    _on_each_graph(factors.factor_reshapes),
    _on_each_graph(gathers.join_gathers),
    _on_each_graph(algebra.simplify),
    transform,
    _on_each_graph(carries.separate_carries),
    differentiate,
    # Before the cut, so that whatever the backward recomputes has the forward's bits
    _on_all_graphs(arithmetic.choose_instructions),
    _on_all_graphs(rounding.round_products),
    _with_notes(tiles.fuse_tiles),
    _with_notes(groups.group_products),
    _on_all_graphs(traces.recompute_steps),
    _on_all_graphs(pairs.unroll_pair_sums),
    choose_chunks,
    save_or_recompute,
    apply_requirements,
    split_into_stages,
    _on_each_graph(prefixes.find_prefixes),
    _on_each_graph(prepare.lower_indexing),
    expand_products,
    block_scans,
    _on_each_graph(pieces.split_long_rows),
    _on_each_graph(prepare.split_reductions),
    schedule,
    lower,
    fuse_loops,
    reroll_terms,
    load_ahead,
    emit,
)
NAMES = ("trace", *(each.__name__ for each in PASSES))


def state_after(name: str, graph: Graph, variant: Variant) -> State:
    passes = PASSES[: NAMES.index(name)]
    return functools.reduce(lambda state, each: each(state), passes, State(variant, {"forward": graph}))


def compile_program(graph: Graph, variant: Variant) -> Program:
    return program_of(state_after(NAMES[-1], graph, variant))


def program_of(state: State) -> Program:
    """From any state after `lower`."""
    plans, chunked = state.plans, None
    if state.chunking:
        plain, forward, backward = (plans.get(role + _CHUNKED) for role in ("plain", "forward", "backward"))
        assert forward
        cuts, serial = state.chunking.cuts, state.chunking.serial
        block = tuning.BLOCK_STEPS * state.blocked
        chunked = Chunked(cuts, state.units, serial, state.variant.batch_invariant, plain, forward, backward, block)
    name = state.graphs["forward"].name
    return Program(name, state.source, plans["forward"], plans.get("backward"), chunked, state.notes)
