"""A whole op as a graph: its ports, its outputs and requirements, and the ways to rewrite, check and hash it."""

import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from opgen.ir import build, dtypes
from opgen.ir.nodes import COMPARISONS, POINTWISE, Axes, Axis, Node, Op, Scan, walk

Names = dict[Node, str]
Rule = Callable[[Node], Node | None]


@dataclass(frozen=True)
class Port:
    """An array that goes in or comes out. Each dimension is one axis, or that axis's factors, outermost first."""

    name: str
    dtype: str
    dims: tuple[Axes, ...]
    frozen: bool = False
    scalar: bool = False  # a run-time scalar that lives in an array: a float is read as a float64

    @property
    def axes(self) -> Axes:
        return tuple(axis for dim in self.dims for axis in dim)

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(dim[0].size if len(dim) == 1 else math.prod(axis.length for axis in dim) for dim in self.dims)

    @property
    def differentiable(self) -> bool:
        return dtypes.is_float(self.dtype) and not self.frozen


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    compute: str  # the dtype of float arithmetic
    inputs: tuple[Port, ...]
    scalars: tuple[Node, ...]
    outputs: tuple[Port, ...]
    values: tuple[Node, ...]  # one for each output
    requires: tuple[Node, ...] = ()
    names: Names = field(default_factory=dict)  # what the spec calls its values; for reading only
    location: str = ""  # the spec's file and line, for errors

    def read(self, port: Port) -> Node:
        return build.tensor(port.name, port.dtype, port.axes, "float64" if port.scalar else self.compute)

    def nodes(self) -> list[Node]:
        return walk((*self.values, *self.requires))

    def rewrite(self, rule: Rule, names: Names | None = None) -> "Graph":
        """Applies `rule` to every node, operands first. A rule that names what it makes passes its own `names`."""
        names = dict(self.names) if names is None else names
        roots = rewrite((*self.values, *self.requires), rule, names)
        count = len(self.values)
        return dataclasses.replace(self, values=roots[:count], requires=roots[count:], names=names)

    def mapped(self, done: Mapping[Node, Node], names: Names | None = None) -> "Graph":
        """With each value and requirement replaced by its entry. Unless `names` are given, names follow their nodes."""
        names = (
            {done[old]: name for old, name in reversed(self.names.items()) if old in done} if names is None else names
        )
        values, requires = (tuple(done[node] for node in roots) for roots in (self.values, self.requires))
        return dataclasses.replace(self, values=values, requires=requires, names=names)

    def relabel(self, mapping: Mapping[Axis, Axes]) -> "Graph":
        """Puts other axes in place of each key of `mapping`, throughout."""

        def expand(axes: Axes) -> Axes:
            return tuple(new for axis in axes for new in mapping.get(axis, (axis,)))

        def port(old: Port) -> Port:
            return dataclasses.replace(old, dims=tuple(filter(None, map(expand, old.dims))))

        done: dict[Node, Node] = {}
        for node in self.nodes():
            args = tuple(done[arg] for arg in node.args)
            args = build.custom_operands(node, args, mapping) if node.op is Op.CUSTOM else args
            done[node] = build.rebuild(node, args, expand(node.over), expand(node.into))
        inputs, outputs = tuple(map(port, self.inputs)), tuple(map(port, self.outputs))
        return dataclasses.replace(self.mapped(done), inputs=inputs, outputs=outputs)

    def digest(self) -> str:
        """A hash of everything that the emitted text depends on."""
        numbers = {node: number for number, node in enumerate(self.nodes())}
        rows: list[object] = [self.name, self.compute, self.inputs, self.outputs]
        rows += [(node.attr, node.dtype) for node in self.scalars]
        rows += [[numbers[node] for node in roots] for roots in (self.values, self.requires)]
        for node in numbers:
            args = [numbers[arg] for arg in node.args]
            rows.append((node.op.value, args, node.dtype, node.attr, node.over, node.into, self.names.get(node)))
        return hashlib.sha256(repr(rows).encode()).hexdigest()


def rewrite(roots: Iterable[Node], rule: Rule, names: Names | None = None) -> tuple[Node, ...]:
    """The roots with `rule` applied to every node, operands first. Names follow their nodes."""
    roots = tuple(roots)
    done: dict[Node, Node] = {}
    for node in walk(roots):
        rebuilt = build.rebuild(node, [done[arg] for arg in node.args])
        done[node] = rule(rebuilt) or rebuilt
        inherit(names, node, done[node])
    return tuple(done[root] for root in roots)


def substitute(roots: Iterable[Node], known: Mapping[Node, Node], names: Names | None = None) -> tuple[Node, ...]:
    """The roots with each key of `known` replaced by its value, which is not looked into."""
    roots = tuple(roots)
    done: dict[Node, Node] = {}
    for node in walk(roots, lambda node: () if node in known else node.args):
        done[node] = known[node] if node in known else build.rebuild(node, [done[arg] for arg in node.args])
        inherit(names, node, done[node])
    return tuple(done[root] for root in roots)


def outside(loop: Node, values: Iterable[Node], names: Names | None = None) -> tuple[Node, ...]:
    """Values built from a scan's carries, as tensors over time. Past a sequence's length they are junk."""
    return substitute(values, {node: build.trace(loop, node) for node in Scan.of(loop).step()}, names)


def count_uses(roots: Iterable[Node]) -> Counter[Node]:
    roots = tuple(roots)
    return Counter([*roots, *(arg for node in walk(roots) for arg in node.args)])


def in_tiles(nodes: Iterable[Node]) -> set[Node]:
    """The PAIR_DOTs among nodes in order, and the pointwise work on them. These exist a tile at a time."""
    found: set[Node] = set()
    for node in nodes:
        if node.op is Op.PAIR_DOT or (node.op in POINTWISE and not found.isdisjoint(node.args)):
            found.add(node)
    return found


def inherit(names: Names | None, old: Node, new: Node) -> None:
    if names is not None and old in names and new.op is not Op.CONST:
        names.setdefault(new, names[old])


def drop_gradient_marks(node: Node) -> Node | None:
    """stop_gradient and custom gradients mean nothing once every derivative is taken."""
    return node.args[0] if node.op in (Op.STOP, Op.CUSTOM) else None


def _select_nan(valid: Node, value: Node) -> Node:
    return build.where(valid, value, math.nan)


def poison(graph: Graph, select: Callable[[Node, Node], Node] = _select_nan) -> Graph:
    """Makes each float output NaN where a requirement fails. It comes after all algebra, which would cancel it."""
    names = dict(graph.names)
    values = []
    for port, value in zip(graph.outputs, graph.values):
        if dtypes.holds_floats(port.dtype):
            valid = build.all_of(build.reduce("all", ok, ok.axes.difference(port.axes)) for ok in graph.requires)
            names.setdefault(valid, "valid")
            value = select(valid, value)
        values.append(value)
    return dataclasses.replace(graph, values=tuple(values), requires=(), names=names)


def verify(graph: Graph) -> Graph:
    """Asserts what every pass must keep true."""
    ports = {graph.read(port) for port in graph.inputs}
    assert len(graph.outputs) == len(graph.values), "an output has no value"
    for port, value in zip(graph.outputs, graph.values):
        assert value.axes <= set(port.axes), f"output {port.name} lacks an axis of {value}"
        assert value.dtype == graph.read(port).dtype, f"output {port.name} is given {value.dtype}"
        assert not value.holes, f"output {port.name} depends on an unbound hole"
    assert all(condition.dtype == "bool" for condition in graph.requires), "a requirement is not a condition"
    for node in graph.nodes():
        assert node.op is not Op.INPUT or node in ports, f"{node} is not an input"
        assert node.op is not Op.SCALAR or node in graph.scalars, f"{node} is not a scalar"
        assert len(set(node.over)) == len(node.over) and len(set(node.into)) == len(node.into), f"{node} repeats"
        if node.op is Op.SCAN:
            assert not any(node.over[0] in part.over for part in Scan.of(node).step()), "a step combines steps"
        if node.op in POINTWISE and node.op not in (Op.CAST, Op.UNIFORM, Op.RANK):
            operands: Sequence[Node] = node.args[1:] if node.op is Op.WHERE else node.args
            expected = operands[0].dtype if node.op in COMPARISONS else node.dtype
            assert all(arg.dtype == expected for arg in operands), f"{node} mixes dtypes"
        assert node.op is not Op.WHERE or node.args[0].dtype == "bool", f"{node} has no condition"
        assert node.op not in (Op.GATHER, Op.SCATTER) or node.args[1].dtype == "int64", f"{node} has no ids"
    return graph
