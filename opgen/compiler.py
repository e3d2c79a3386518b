"""The pipeline, from a traced graph to a program, as a list of passes. It is imported only when the cache has none."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from opgen.autodiff import forward as algebra
from opgen.autodiff.derive import derive
from opgen.emit.cuda import print_program
from opgen.ir.graph import Graph
from opgen.ir.plan import Plan, Program, Variant
from opgen.ir.printer import listing
from opgen.lower import cleanup
from opgen.lower import listing as kernel_ir
from opgen.lower.plans import PlanWriter
from opgen.lower.statements import KernelCode
from opgen.passes import arithmetic, cut, factors, prepare, requirements
from opgen.schedule import planner


@dataclass(frozen=True)
class State:
    """What is known between two passes. Each mapping is by role: "forward" or "backward"."""

    variant: Variant
    graphs: Mapping[str, Graph]
    saved: int = 0  # how many of the forward's outputs, and of the backward's inputs, are saved values
    schedules: Mapping[str, planner.Schedule] = field(default_factory=dict)
    plans: Mapping[str, Plan] = field(default_factory=dict)
    kernels: tuple[KernelCode, ...] = ()
    source: str = ""

    def __str__(self) -> str:
        if self.source or self.kernels:
            return self.source or "\n\n".join(map(kernel_ir.listing, self.kernels))
        texts = self.schedules or {role: listing(graph) for role, graph in self.graphs.items()}
        return "\n\n".join(f"# {role}\n{text}" for role, text in texts.items())


Pass = Callable[[State], State]


def _on_each_graph(function: Callable[[Graph], Graph]) -> Pass:
    @functools.wraps(function)
    def run(state: State) -> State:
        return dataclasses.replace(state, graphs={role: function(graph) for role, graph in state.graphs.items()})

    return run


def transform(state: State) -> State:
    """Applies what a framework asks for: mapping, scalars in memory, and derivatives of derivatives."""
    forward = derive(state.graphs["forward"], state.variant.transforms)
    # A requirement on scalars and sizes alone is checked before the launch, unless a transform puts them in memory.
    forward = dataclasses.replace(forward, requires=tuple(c for c in forward.requires if not c.on_host))
    return dataclasses.replace(state, graphs={"forward": forward})


def differentiate(state: State) -> State:
    """The forward saves values for the backward from every cotangent, though the one that runs may have fewer."""
    forward, (fullest, backward) = state.graphs["forward"], (state.variant.saves_for, state.variant.backward)
    wanted = {"fullest backward": fullest if fullest != backward else None, "backward": backward}
    derived = {role: derive(forward, [vjp]) for role, vjp in wanted.items() if vjp}
    return dataclasses.replace(state, graphs={"forward": forward, **derived})


def choose_instructions(state: State) -> State:
    """Before the cut, so that whatever the backward recomputes has the forward's bits."""
    names = {node: name for graph in reversed(list(state.graphs.values())) for node, name in graph.names.items()}
    chosen = arithmetic.choose_instructions(list(state.graphs.values()), names)
    return dataclasses.replace(state, graphs=dict(zip(state.graphs, chosen)))


def save_or_recompute(state: State) -> State:
    if "backward" not in state.graphs:
        return state
    forward, backward = state.graphs["forward"], state.graphs["backward"]
    fullest = state.graphs.get("fullest backward", backward)
    saved = cut.choose_saved(forward, fullest)
    forward, backward = cut.hand_over(forward, backward, saved)
    return dataclasses.replace(state, graphs={"forward": forward, "backward": backward}, saved=len(saved))


def apply_requirements(state: State) -> State:
    """After all algebra, which would cancel the NaNs, and after the cut, which they would keep from sharing values."""
    graphs = {
        role: requirements.apply_requirements(graph, state.saved if role == "forward" else 0)
        for role, graph in state.graphs.items()
    }
    return dataclasses.replace(state, graphs=graphs)


def expand_products(state: State) -> State:
    return _on_each_graph(lambda g: prepare.expand_products(g, batch_invariant=state.variant.batch_invariant))(state)


def schedule(state: State) -> State:
    """Groups the nodes into kernels and library calls, and gives each axis of a kernel its threads."""
    invariant = state.variant.batch_invariant
    schedules = {
        role: planner.schedule(graph, packed=state.saved if role == "backward" else 0, batch_invariant=invariant)
        for role, graph in state.graphs.items()
    }
    return dataclasses.replace(state, schedules=schedules)


def lower(state: State) -> State:
    kernels: list[KernelCode] = []
    plans = {
        role: PlanWriter(kernels, role, found, state.saved if role == "forward" else 0, state.variant.grouped).plan()
        for role, found in state.schedules.items()
    }
    return dataclasses.replace(state, plans=plans, kernels=tuple(kernels))


def fuse_loops(state: State) -> State:
    kernels = (dataclasses.replace(k, body=cleanup.scalarize(cleanup.fuse_loops(k.body))) for k in state.kernels)
    return dataclasses.replace(state, kernels=tuple(kernels))


def emit(state: State) -> State:
    return dataclasses.replace(state, source=print_program(state.graphs["forward"].name, state.kernels))


PASSES: tuple[Pass, ...] = (
    _on_each_graph(factors.factor_reshapes),
    _on_each_graph(algebra.simplify),
    transform,
    differentiate,
    choose_instructions,
    save_or_recompute,
    apply_requirements,
    _on_each_graph(prepare.find_prefix_sums),
    _on_each_graph(prepare.lower_indexing),
    expand_products,
    _on_each_graph(prepare.split_reductions),
    schedule,
    lower,
    fuse_loops,
    emit,
)
NAMES = ("trace", *(each.__name__ for each in PASSES))


def state_after(name: str, graph: Graph, variant: Variant) -> State:
    passes = PASSES[: NAMES.index(name)]
    return functools.reduce(lambda state, each: each(state), passes, State(variant, {"forward": graph}))


def compile_program(graph: Graph, variant: Variant) -> Program:
    state = state_after(NAMES[-1], graph, variant)
    return Program(graph.name, state.source, state.plans["forward"], state.plans.get("backward"))
