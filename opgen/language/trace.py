"""Runs a spec on the description of a call, and gives its graph with the conditions under which that graph holds."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgen.errors import SpecError
from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Port, rewrite, verify
from opgen.ir.nodes import Axes, Axis, Node, Op, walk
from opgen.ir.precision import mark_products, tensor_core_axes
from opgen.language import outside, tracer
from opgen.language.annotations import TensorType
from opgen.language.calls import declare_axes, fix_sizes, match_outputs
from opgen.language.origins import Origins
from opgen.language.spec import ScalarLeaf, Spec, TensorLeaf
from opgen.language.tensor import Tensor
from opgen.language.tracer import MAX_NODES, PHANTOM, Frame, Tracer, actual_size, is_dots, traced_axis
from opgen.support import containers

DRAW_OFFSET = "draw.offset"  # where the first input's first dimension starts in the whole of a sharded tensor

Place = tuple[int, int]  # an array's number among the call's, and one of its dimensions
Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph, and how the arrays of a call map to its ports. In a port, adjacent axes of `...` are one axis."""

    graph: Graph
    single: bool  # the spec returns one tensor, not a tuple
    reasons: tuple[str, ...]  # for each requirement, what to say when it fails
    keys: tuple[str, ...]  # the scalars that are random keys, and are drawn from
    sizes: Mapping[str, int]  # the comptime sizes, by label
    pinned: tuple[tuple[Place, int], ...]
    tied: tuple[tuple[Place, Place], ...]
    input_groups: tuple[tuple[tuple[int, ...], ...], ...]  # for each dimension of each port, those of the array
    output_dims: tuple[tuple[Place | int, ...], ...]
    origins: Origins
    split: "Callable[[frozenset[Place]], Trace]"  # the same trace, in which each of these dimensions starts a new axis

    def fits(self, shapes: Shapes) -> bool:
        return all(shapes[i][d] == size for (i, d), size in self.pinned) and all(
            shapes[i][d] == shapes[j][e] for (i, d), (j, e) in self.tied
        )

    def port_shapes(self, shapes: Shapes) -> list[tuple[int, ...]]:
        return [
            tuple(math.prod(shape[d] for d in group) for group in groups)
            for shape, groups in zip(shapes, self.input_groups)
        ]

    def output_shapes(self, shapes: Shapes) -> list[tuple[int, ...]]:
        return [tuple(d if isinstance(d, int) else shapes[d[0]][d[1]] for d in dims) for dims in self.output_dims]


def _dims(leaf: TensorLeaf) -> Axes:
    names = leaf.type.names_for(len(leaf.shape))
    assert names is not None
    dims = [traced_axis(name, size) for name, size in zip(names, leaf.shape)]
    if "..." in leaf.type.axes:
        dims.insert(leaf.type.axes.index("..."), PHANTOM)
    return tuple(dims)


def _output_dtype(declared: TensorType, tensors: Sequence[TensorLeaf], compute: str, default_int: str) -> str:
    accepted = declared.kind.dtypes
    if declared.like:
        source = next((leaf for leaf in tensors if leaf.path == declared.like), None)
        if source and source.dtype not in accepted:
            raise SpecError(f"og.like({declared.like!r}) gives {source.dtype}, which is no {declared.kind.__name__}.")
        if source:
            return source.dtype
    if accepted == dtypes.FLOATS:
        return next((leaf.dtype for leaf in tensors if dtypes.is_float(leaf.dtype)), compute)
    return default_int if accepted == dtypes.INTS else accepted[0] if len(accepted) == 1 else compute


def trace(spec: Spec, arguments: dict[str, Any], leaves: Sequence[Any], default_int: str = "int64") -> Trace:
    """`arguments` holds a TensorLeaf or ScalarLeaf in place of each run-time value; `leaves` lists them."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, TensorLeaf)]
    returned = [output.kind.dtypes for output in spec.output_types]
    compute = "float64" if ("float64",) in returned or any(leaf.dtype == "float64" for leaf in tensors) else "float32"
    inputs = [Port(t.path, t.dtype, tuple((axis,) for axis in _dims(t)), t.type.frozen) for t in tensors]
    dots = next((tuple(filter(is_dots, port.axes)) for port in inputs if PHANTOM in port.axes), ())
    named = {axis.name: axis for leaf, port in zip(tensors, inputs) if not leaf.scope for axis in port.axes}
    state = Tracer(compute, Frame(named, dots), spec.dynamic)
    for leaf, port in zip(tensors, inputs):
        fix_sizes(state, leaf.type, port.axes, f"{spec.name}'s {leaf.path}")
        for axis in port.axes:
            state.known.setdefault(axis, []).append(port.name)
    declare_axes(state, spec)
    scalars = {
        leaf: build.scalar(leaf.path, "float64" if leaf.kind == "float" else "int64")
        for leaf in leaves
        if isinstance(leaf, ScalarLeaf)
    }
    state.keys = [node for leaf, node in scalars.items() if leaf.kind == "key"]

    def traced(leaf: Any) -> Any:
        if isinstance(leaf, TensorLeaf):
            return Tensor(build.tensor(leaf.path, leaf.dtype, _dims(leaf), compute), _dims(leaf))
        return Tensor(scalars[leaf]) if isinstance(leaf, ScalarLeaf) else leaf

    with spec.citing():
        with state.running(), outside.refusing_sources():
            result = spec.run({name: _replace_leaves(traced, value) for name, value in arguments.items()})
            outputs, single = match_outputs(spec, arguments, result, dots)
        taken = {leaf.path for leaf in leaves}
        ports = []
        for number, (tensor, declared) in enumerate(outputs):
            name = state.names.get(tensor.node, "out" if single else f"out{number}")
            while name in taken:
                name += "_out"
            taken.add(name)
            state.outputs[name] = tensor.node
            dtype = _output_dtype(declared, tensors, compute, default_int)
            ports.append(Port(name, dtype, tuple((axis,) for axis in tensor.dims)))
        values, requires = tuple(tensor.node for tensor, _ in outputs), tuple(node for node, _ in state.requires)
        used = set(walk(values + requires))
        if len(used) > MAX_NODES:
            raise tracer.too_large()
        if any(node.holes for node in values + requires):
            raise SpecError("a value from inside a scan's step or a pullback is used outside it. Return it instead.")
        every = dict.fromkeys([*scalars.values(), *state.keys])
        kept = tuple(node for node in every if node in used or node not in state.keys)
        location = f"{spec.file}:{spec.line}"
        graph = Graph(spec.name, compute, tuple(inputs), kept, tuple(ports), values, requires, state.names, location)
        graph = mark_products(graph)
        state.needed.update(axis for axis in tensor_core_axes(graph) if not (is_dots(axis) or state.is_dynamic(axis)))
        return _finish(graph, state, tensors, single)


def _replace_leaves(function: Any, value: Any) -> Any:
    """Like `containers.map_leaves`, to which our own leaves would look like structures."""
    opened = None if isinstance(value, TensorLeaf | ScalarLeaf) else containers.children(value)
    if opened is None:
        return function(value)
    return containers.rebuild(value, opened[0], [_replace_leaves(function, item) for item in opened[1]])


def _size_classes(state: Tracer) -> dict[Axis, list[Axis]]:
    """For each axis, all the axes that renames tie to the same size."""
    classes = {axis: [axis] for axis in (*state.known, *itertools.chain(*state.renames))}
    for old, new in state.renames:
        if classes[old] is not classes[new]:
            joined = classes[old] + classes[new]
            classes.update(dict.fromkeys(joined, joined))
    return classes


def _dot_groups(graph: Graph, dots: Axes, static: set[Axis], renamed: set[Axis], starts: set[Axis]) -> list[Axes]:
    """Runs of adjacent axes of `...` that nothing in the graph tells apart. Each of `starts` begins one."""
    unordered = (Op.INPUT, Op.HOLE, Op.REDUCE, Op.DOT, Op.SIZE, Op.TRACE, Op.FINAL)
    uses = {(port.axes, True) for port in graph.inputs + graph.outputs}
    for node in graph.nodes():
        uses.update([(node.over, node.op not in (*unordered, Op.SCATTER)), (node.into, node.op not in unordered)])

    def together(a: Axis, b: Axis) -> bool:
        if (a in static) != (b in static) or {a, b} & renamed or b in starts:
            return False
        return all(
            (a in axes) == (b in axes) and not (a in axes and in_order and axes.index(b) != axes.index(a) + 1)
            for axes, in_order in uses
        )

    groups: list[Axes] = []
    for axis in dots:
        if groups and together(groups[-1][-1], axis):
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    return groups


def _finish(
    graph: Graph, state: Tracer, tensors: Sequence[TensorLeaf], single: bool, gaps: frozenset[Place] = frozenset()
) -> Trace:
    """Decides which sizes are comptime, gives each axis its final size, and joins the axes of `...`."""
    places: dict[Axis, list[Place]] = {}
    labels: dict[Axis, str] = {}
    for number, (leaf, port) in enumerate(zip(tensors, graph.inputs)):
        for dim, axis in enumerate(axis for axis in port.axes if axis != PHANTOM):
            places.setdefault(axis, []).append((number, dim))
            labels.setdefault(axis, f"{leaf.scope}.{axis.name}" if leaf.scope and not is_dots(axis) else axis.name)

    classes = _size_classes(state)
    static = set()
    for axis, members in classes.items():
        run_time = any(state.is_dynamic(member) or member in state.scanned for member in members)
        if state.needed.intersection(members) or (state.preferred.intersection(members) and not run_time):
            static.add(axis)
    static.discard(PHANTOM)

    dots = state.frames[0].dots
    starts = {axis for axis, found in places.items() if not gaps.isdisjoint(found)}
    groups = _dot_groups(graph, dots, static, set(itertools.chain(*state.renames)), starts)
    mapping: dict[Axis, Axes] = dict.fromkeys(dots, ())
    if groups[:1] == [(PHANTOM,)] and len(groups) > 1 and groups[1][0] not in static:
        del groups[0]  # another run-time axis leads
    sizes: dict[str, int] = {}
    for number, group in enumerate(groups):
        name, total = f"...{number or ''}", math.prod(map(actual_size, group))
        mapping[group[0]] = (Axis(name, total if group[0] in static else name),)
        labels[group[0]] = name
        if group[0] in static:
            sizes[name] = total
    for axis, members in classes.items():
        if not is_dots(axis) or axis not in mapping:
            label = next((labels[member] for member in members if member in labels), "")
            mapping[axis] = (Axis(axis.name, actual_size(axis) if axis in static else label),)
            if axis in static and axis in labels:
                sizes[labels[axis]] = actual_size(axis)

    def source(axis: Axis) -> Place | int:
        return actual_size(axis) if axis in static else next(places[m][0] for m in classes[axis] if m in places)

    def real_dims(port: Port) -> tuple[tuple[int, ...], ...]:
        real = [axis for axis in port.axes if axis != PHANTOM]
        members = {group[0]: group for group in groups}
        return tuple(
            tuple(real.index(member) for member in members.get(axis, (axis,)) if member != PHANTOM)
            for axis in port.axes
            if mapping[axis]
        )

    sources = [(place, source(axis)) for axis, found in places.items() for place in found]
    final = _offset_draws(_rename_requirements(graph.relabel(mapping)))
    return Trace(
        graph=verify(final),
        single=single,
        reasons=tuple(reason for _, reason in state.requires),
        keys=tuple(node.attr for node in state.keys if node in final.scalars),
        sizes=sizes,
        pinned=tuple((place, size) for place, size in sources if isinstance(size, int)),
        tied=tuple((place, other) for place, other in sources if not isinstance(other, int) and other != place),
        input_groups=tuple(map(real_dims, graph.inputs)),
        output_dims=tuple(tuple(source(axis) for axis in port.axes if axis != PHANTOM) for port in graph.outputs),
        origins=Origins(state.made_at, state.names, state.outputs, [node for node, _ in state.requires]),
        split=functools.cache(functools.partial(_finish, graph, state, tensors, single)),
    )


def _rename_requirements(graph: Graph) -> Graph:
    """A requirement on an axis that leaves under another name fails at the same index of that one."""
    outer = {axis for port in graph.inputs + graph.outputs for axis in port.axes}
    renames = [n for n in graph.nodes() if n.op is Op.RESHAPE and len(n.over) == len(n.into) == 1]
    requires = graph.requires
    for node in renames:
        if node.over[0] not in outer and node.into[0] in outer:
            requires = tuple(c if node.into[0] in c.axes else build.reshape(c, node.over, node.into) for c in requires)
    return dataclasses.replace(graph, requires=requires)


def _offset_draws(graph: Graph) -> Graph:
    """Moves every draw along the first input's first axis by a run-time offset, so that shards draw as the whole."""
    if not (graph.inputs and graph.inputs[0].axes and any(node.op is Op.UNIFORM for node in graph.nodes())):
        return graph
    lead, offset = graph.inputs[0].axes[0], build.scalar(DRAW_OFFSET, "int64")

    def moved(node: Node) -> Node | None:
        if node.op is Op.IOTA and lead in node.into:
            return build.add(build.mul(offset, build.size(node.into[node.into.index(lead) + 1 :])), node)
        return None

    def draw(node: Node) -> Node | None:
        return build.rebuild(node, (node.args[0], *rewrite(node.args[1:], moved))) if node.op is Op.UNIFORM else None

    return dataclasses.replace(graph.rewrite(draw), scalars=(*graph.scalars, offset))
