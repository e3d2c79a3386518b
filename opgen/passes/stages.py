"""Splits a graph whose intermediates are too large into stages, some of which loop over chunks.

A *large* value has all the axes of some intermediate that is not to be stored whole. An *exit* is a value that is made
from large ones and is not large itself. Loops compute the exits, and recompute every large value that these need.
Everything else is computed whole, in the stages between the loops. An exit that reduces a chunked axis is merged across
the chunks, so whatever needs it waits for a later loop.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Port, substitute
from opgen.ir.naming import candidates, first_free, readable
from opgen.ir.nodes import Axes, Axis, Kind, Node, Op, Precision, Scan, make, walk
from opgen.ir.plan import Cut
from opgen.passes.arithmetic import is_softmax_total
from opgen.passes.order import AxisOrder, dot_layouts

_MERGES = {
    "sum": Op.ADD,
    "prod": Op.MUL,
    "max": Op.MAXIMUM,
    "peak": Op.MAXIMUM,
    "min": Op.MINIMUM,
    "any": Op.OR,
    "all": Op.AND,
}


@dataclass(frozen=True)
class Chunking:
    """`large` has the axes of each intermediate. If `serial`, the one chunked axis is the time of a scan."""

    axes: Axes
    large: tuple[frozenset[Axis], ...]
    serial: bool = False

    def is_large(self, node: Node) -> bool:
        return node.op is not Op.INPUT and any(axes <= node.axes for axes in self.large)

    def crosses(self, node: Node) -> bool:
        """Whether a node combines or moves elements along a chunked axis."""
        return (
            bool(node.args)
            and node.op not in (Op.TRACE, Op.FINAL)
            and not set(self.axes).isdisjoint(node.over + node.into)
        )

    @functools.cached_property
    def cuts(self) -> tuple[Cut, ...]:
        names = [readable(axis.name, "rows") for axis in self.axes]
        return tuple(Cut(axis.size, f"{name}_chunk", f"{name}.start") for axis, name in zip(self.axes, names))

    @functools.cached_property
    def parts(self) -> dict[Axis, Axis]:
        """Each chunked axis as a loop's body has it."""
        return {axis: axis._replace(size=cut.length) for axis, cut in zip(self.axes, self.cuts)}

    @functools.cached_property
    def in_loop(self) -> "Chunking":
        large = tuple(frozenset(self.parts.get(axis, axis) for axis in axes) for axes in self.large)
        return Chunking(tuple(self.parts.values()), large, self.serial)


@dataclass(frozen=True)
class Stage:
    """The ports of a stage's graph name the buffers that it reads and writes.

    If it loops, `arrays` is as in `Chunks`, and `accumulators` maps each output that updates an input to that one.
    """

    graph: Graph
    loops: bool = False
    reverse: bool = False
    arrays: tuple[tuple[str, tuple[int | None, ...]], ...] = ()
    accumulators: Mapping[str, str] = field(default_factory=dict)
    whole_outputs: tuple[Port, ...] = ()  # the arrays of which it writes chunks, but for the accumulators


class Levels:
    """In which loop each value can be computed. In a serial chunking, odd loops go backwards."""

    def __init__(self, roots: Sequence[Node], chunking: Chunking) -> None:
        self.chunking, self.possible = chunking, True
        self.loop: dict[Node, int] = {}  # that computes an exit, or that carries a scan
        self.inside: dict[Node, int] = {}  # the first loop in which a value's chunks are at hand
        self.whole: dict[Node, int] = {}  # how many loops must have ended before it can be had whole
        self.streamed: set[Node] = set()  # the scans that run chunk by chunk
        self.exits: set[Node] = set()
        self._earliest: dict[Node, int] = {}
        nodes = walk(roots)
        for node in nodes:
            self._visit(node)
        if self.count > 1:
            self._earliest = self._postponed()
            for node in nodes if self._earliest else ():
                self._visit(node)

    def _postponed(self) -> dict[Node, int]:
        """The exits that nothing waits for, and whose products and scans the last loop has. They are left to it."""

        def products(exits: Iterable[Node]) -> set[Node]:
            reached = walk((arg for node in exits for arg in node.args), lambda n: () if n in self.exits else n.args)
            costly = (node for node in reached if node.op in (Op.DOT, Op.TRACE) and self.chunking.is_large(node))
            return {node.args[0] if node.op is Op.TRACE else node for node in costly}

        last, awaited = max(self.loop.values()), set(walk(arg for node in self.exits for arg in node.args))
        at_hand = products(node for node in self.exits if self.loop[node] == last)
        early = (node for node in self.exits - awaited if self.loop[node] < last and not self._online(node))
        early = (node for node in early if node.op not in (Op.TRACE, Op.FINAL))
        return {node: last for node in early if set() < products([node]) <= at_hand}

    @property
    def count(self) -> int:
        return len(set(self.loop.values()))

    def _visit(self, node: Node) -> None:
        chunking = self.chunking
        inside, whole = (max((table[arg] for arg in node.args), default=0) for table in (self.inside, self.whole))
        from_large = any(map(chunking.is_large, node.args))
        if node.op is Op.SCAN and chunking.serial and from_large and chunking.crosses(node):
            self.streamed.add(node)
            inside = self.loop[node] = inside + (inside % 2 != node.attr)
            whole = inside + 1
        elif node.holes:
            self.possible &= not chunking.crosses(node)
        elif chunking.is_large(node):
            self.possible &= not chunking.crosses(node)
            whole = inside + 1 if node.args else 0
        elif node.op is Op.FINAL and node.args[0] in self.streamed:
            self._exit(node, inside)
            inside = whole = inside + 1
        elif node.op is not Op.SCAN and (
            from_large or (node.op in (Op.TRACE, Op.FINAL) and self._holds_large(node.args[0]))
        ):
            if self._online(node):
                inside = max(self.inside[node.args[0].args[0].args[0]], self.loop[peak_of(node)])
            inside = max(inside, self._earliest.get(node, 0))
            self._exit(node, inside)
            whole = inside + 1
            if chunking.crosses(node):
                inside = whole
                self.possible &= _kind(node) in _MERGES and set(chunking.axes).isdisjoint(node.into)
        elif chunking.crosses(node):
            self.possible &= not from_large
            inside = whole
        self.inside[node], self.whole[node] = inside, whole

    def _holds_large(self, loop: Node) -> bool:
        return any(map(self.chunking.is_large, loop.args))

    def _exit(self, node: Node, loop: int) -> None:
        self.exits.add(node)
        self.loop[node] = loop

    def _online(self, node: Node) -> bool:
        return is_softmax_total(node) and self.chunking.crosses(node) and peak_of(node) in self.exits

    def merged(self, node: Node) -> bool:
        return node in self.exits and self.chunking.crosses(node)


def peak_of(total: Node) -> Node:
    return total.args[0].args[0].args[1]


def _kind(node: Node) -> str | None:
    """How a node reduces, if it does. A gather is the sum of what each chunk holds of it."""
    if node.op is Op.GATHER and len(node.over) == 1 and dtypes.is_float(node.dtype):
        return None if node.over[0] in node.axes else "sum"
    if node.op not in (Op.REDUCE, Op.SCATTER, Op.DOT):
        return None
    return node.attr if node.attr in _MERGES else "sum"


def split(graph: Graph, chunking: Chunking, order: AxisOrder) -> list[Stage]:
    return _Splitter(graph, chunking, order).stages()


class _Splitter:
    """Works from the last stage to the first. Each asks the earlier ones for the values that it reads."""

    def __init__(self, graph: Graph, chunking: Chunking, order: AxisOrder) -> None:
        self.graph, self.chunking, self.order, self.names = graph, chunking, order, graph.names
        self.levels = Levels(graph.values, chunking)
        self.taken = {port.name for port in graph.inputs + graph.outputs}
        self.ports = {port.name: port for port in graph.inputs + graph.outputs}
        self.buffers: dict[Node, Port] = {}  # of the values that pass from one stage to another
        self.count = 1 + max(self.levels.loop.values(), default=-1)
        self.wanted: list[dict[Port, Node]] = [{} for _ in range(self.count + 1)]  # of the stage before each loop
        self.sunk: list[dict[Port, Node]] = [{} for _ in range(self.count)]  # outputs that a loop writes itself
        self.checkpoints: dict[Node, list[Port]] = {}

    def stages(self) -> list[Stage]:
        levels, cut = self.levels, set(self.chunking.axes)
        for port, value in zip(self.graph.outputs, self.graph.values):
            in_loop = cut <= set(port.axes) and levels.inside[value] < levels.whole[value]
            exact = port.dtype == value.dtype and set(port.axes) == value.axes and value not in self.buffers
            if exact and levels.merged(value) and not (value.op is Op.DOT and value.attr and value.attr.result):
                self.buffers[value] = port  # the output is its own accumulator
            else:
                (self.sunk[levels.inside[value]] if in_loop else self.wanted[-1])[port] = value
        stages = [self._whole(self.count)]
        for number in reversed(range(self.count)):
            stages += [self._loop(number), self._whole(number)]
        return [stage for stage in reversed(stages) if stage.graph.outputs]

    def _port(self, names: Sequence[str], dtype: str, axes: Axes) -> Port:
        self.taken.add(name := first_free(names, self.taken))
        return self.ports.setdefault(name, Port(name, dtype, tuple((axis,) for axis in axes)))

    def _read(self, node: Node) -> Node:
        """A value that an earlier stage leaves in memory."""
        if node.op is Op.INPUT:
            return node
        merged = self.levels.merged(node) or (node.op is Op.FINAL and node.args[0] in self.levels.streamed)
        if node not in self.buffers:
            axes = dot_layouts(node, self.order)[0] if node.op is Op.DOT else self.order(node.axes)
            dtype = node.dtype if merged else build.storage(node)
            self.buffers[node] = port = self._port(candidates(node, self.names), dtype, axes)
            if not merged and node not in self.levels.exits:
                self.wanted[self.levels.whole[node]][port] = node
        port = self.buffers[node]
        value = build.stored(port.name, node, port.axes, port.dtype)
        narrowed = node.op is Op.DOT and merged and node.attr and node.attr.result
        return build.apply(Op.NARROW, value, attr=narrowed) if narrowed else value

    def _graph(self, values: Mapping[Port, Node]) -> Graph:
        read = dict.fromkeys(node.attr[0] for node in walk(values.values()) if node.op is Op.INPUT)
        inputs = tuple(self.ports[name] for name in read)
        return dataclasses.replace(self.graph, inputs=inputs, outputs=tuple(values), values=tuple(values.values()))

    def _whole(self, number: int) -> Stage:
        """The stage before loop `number`."""
        exits, wanted = self.levels.exits, self.wanted[number]
        reached = walk(wanted.values(), lambda node: () if node in exits else node.args)
        known = {node: self._read(node) for node in reached if node in exits}
        return Stage(self._graph(dict(zip(wanted, substitute(wanted.values(), known, self.names)))))

    def _is_entry(self, node: Node, number: int) -> bool:
        """Whether a loop reads a value from memory. It recomputes what varies along its axes and is no exit."""
        levels, chunking = self.levels, self.chunking
        if node.holes or node.op is Op.SCAN or node.on_host or chunking.is_large(node) or levels.whole[node] > number:
            return False
        invariant = node.axes.isdisjoint(chunking.axes) and any(part.op is Op.INPUT for part in walk([node]))
        ends_a_scan = node.op in (Op.TRACE, Op.FINAL) and chunking.crosses(node.args[0])
        return node.op is Op.INPUT or node in levels.exits or chunking.crosses(node) or invariant or ends_a_scan

    def _loop(self, number: int) -> Stage:
        levels, names = self.levels, self.names
        mine = [node for node in self.buffers if node in levels.exits and levels.loop[node] == number]
        for total in [node for node in mine if levels.merged(node) and is_softmax_total(node)]:
            if levels.loop.get(peak_of(total)) == number and peak_of(total) not in mine:
                self._read(peak_of(total))
                mine.append(peak_of(total))
        roots = [*mine, *self.sunk[number].values(), *(s for s in self.checkpoints if levels.loop[s] == number)]
        reached = walk(roots, lambda node: () if self._is_entry(node, number) else node.args)
        body = _Body(self.chunking, names, {node: self._read(node) for node in reached if self._is_entry(node, number)})
        values: dict[Port, Node] = {}
        updates: dict[str, str] = {}

        def carried(port: Port, like: Node, start: Node) -> tuple[Node, Port]:
            """An accumulator as the body reads it, and the port that it writes it back through."""
            self.wanted[number][port] = start
            updates[f"{port.name}.next"] = port.name
            return body.read(port, like), dataclasses.replace(port, name=f"{port.name}.next")

        ends: list[tuple[Port, Node, int]] = []
        for loop in (node for node in reached if node in levels.streamed):
            scan = Scan.of(loop)
            if levels.loop[loop] < number:
                body.starts[loop] = [body.read(*pair) for pair in zip(self._checkpoints(loop), scan.holes)]
                continue
            body.starts[loop] = []
            for place, (hole, start) in enumerate(zip(scan.holes, scan.initial)):
                self._read(final := build.final(loop, place))
                now, port = carried(self.buffers[final], hole, start)
                body.starts[loop].append(now)
                ends.append((port, loop, place))
            values |= dict(zip(self.checkpoints.get(loop, ()), body.starts[loop]))
        body.convert(reached)
        values |= {port: build.final(body.done[loop], place) for port, loop, place in ends}
        values |= {port: body.done[value] for port, value in self.sunk[number].items()}
        earlier = {}
        for node in sorted(mine, key=is_softmax_total):  # a peak before its total
            if levels.merged(node):
                earlier[node], port = carried(self.buffers[node], node, build.identity(_kind(node) or "", node.dtype))
                values[port] = _merge(node, earlier, body.done)
            elif not (node.op is Op.FINAL and node.args[0] in levels.streamed):
                values[self.buffers[node]] = body.done[node]
        return self._looping(values, updates, reverse=self.chunking.serial and number % 2 == 1)

    def _checkpoints(self, loop: Node) -> list[Port]:
        """Each carry of a scan at the start of each chunk."""
        if loop not in self.checkpoints:
            scan, chunks = Scan.of(loop), Axis("chunk", self.chunking.cuts[0].count, Kind.CHUNKS)
            self.checkpoints[loop] = [
                self._port(
                    [f"{candidates(hole, self.names)[0]}_checkpoints"],
                    hole.dtype,
                    (chunks, *self.order(hole.axes - {scan.time})),
                )
                for hole in scan.holes
            ]
        return self.checkpoints[loop]

    def _looping(self, values: Mapping[Port, Node], updates: Mapping[str, str], *, reverse: bool) -> Stage:
        graph, counted = self._graph(values), {port for ports in self.checkpoints.values() for port in ports}

        def dims(port: Port) -> tuple[int | None, ...]:
            found = (port.dims.index((axis,)) if (axis,) in port.dims else None for axis in self.chunking.axes)
            return (-1,) if port in counted else tuple(found)

        arrays = tuple((updates.get(port.name, port.name), dims(port)) for port in graph.inputs + graph.outputs)
        inputs, outputs = (tuple(_part(p, self.chunking) for p in ports) for ports in (graph.inputs, graph.outputs))
        written = tuple(port for port in graph.outputs if port.name not in updates)
        return Stage(
            dataclasses.replace(graph, inputs=inputs, outputs=outputs), True, reverse, arrays, updates, written
        )


def _part(port: Port, chunking: Chunking) -> Port:
    """One chunk of an array."""
    dims = (
        tuple(chunking.parts.get(axis, axis) for axis in dim) for dim in port.dims if dim[0].kind is not Kind.CHUNKS
    )
    return dataclasses.replace(port, dims=tuple(dims))


class _Body:
    """Rewrites nodes to work on one chunk. Positions and sizes stay those of the whole."""

    def __init__(self, chunking: Chunking, names: dict[Node, str], entries: Mapping[Node, Node]) -> None:
        self.chunking, self.names, self.entries = chunking, names, entries
        self.starts: dict[Node, list[Node]] = {}  # the carries with which each streamed scan enters the chunk
        self.done: dict[Node, Node] = {}
        self.offsets = {
            axis: make(Op.SCALAR, (), "int64", cut.start, bounds=build.iota(axis).bounds)
            for axis, cut in zip(chunking.axes, chunking.cuts)
        }

    def read(self, port: Port, like: Node) -> Node:
        return build.stored(port.name, like, _part(port, self.chunking).axes, port.dtype)

    def _axes(self, axes: Axes) -> Axes:
        return tuple(self.chunking.parts.get(axis, axis) for axis in axes)

    def convert(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            for part in walk([self.entries[node]]) if node in self.entries else [node]:
                self.done[part] = self._convert(part)
            self.done[node] = self.done[self.entries.get(node, node)]
            if node in self.names and self.done[node].op is not Op.CONST:
                self.names.setdefault(self.done[node], self.names[node])

    def _convert(self, node: Node) -> Node:
        args = [self.done[arg] for arg in node.args]
        if node.op is Op.SIZE:
            return node
        if node.op is Op.IOTA and not self.offsets.keys().isdisjoint(node.into):
            flat = build.const(0, "int64")
            for axis, part in zip(node.into, self._axes(node.into)):
                position = build.add(build.iota(part), self.offsets.get(axis, 0))
                flat = build.add(build.mul(flat, build.size((axis,))), position)
            return make(Op.STOP, (flat,), "int64", bounds=node.bounds)  # which keeps the bounds of the whole
        if node in self.starts:
            (time,), scan = self._axes(node.over), Scan.of(make(Op.SCAN, tuple(args), "bool", node.attr, node.over))
            left = build.apply(Op.MAXIMUM, build.sub(scan.lengths, self.offsets[scan.time]), 0)
            full = node.args[0] is build.size(node.over)
            lengths = build.size((time,)) if full else build.apply(Op.MINIMUM, left, build.size((time,)))
            return build.scan(scan._replace(time=time, lengths=lengths, initial=tuple(self.starts[node])))
        if node.op is Op.GATHER and self.chunking.crosses(node):
            over, ids = self._axes(node.over), build.sub(args[1], self.offsets[node.over[0]])
            return build.where(build.in_range(ids, over), build.gather(args[0], over, build.clamp(ids, over)), 0)
        if node.op is Op.DOT and node.attr and self.chunking.crosses(node):
            return build.dot(args[0], args[1], self._axes(node.over), Precision(node.attr.operands))
        return build.rebuild(node, args, self._axes(node.over), self._axes(node.into))


def _merge(node: Node, earlier: Mapping[Node, Node], chunk: Mapping[Node, Node]) -> Node:
    """An exit's value over the earlier chunks and this one."""
    if not (is_softmax_total(node) and peak_of(node) in earlier):
        return build.apply(_MERGES[_kind(node) or ""], earlier[node], chunk[node])
    # The online softmax. A part that is all -inf adds nothing.
    peaks = (earlier[peak_of(node)], chunk[peak_of(node)])
    shift = build.apply(Op.MAXIMUM, *peaks)
    terms = (
        build.where(build.equal(peak, -math.inf), 0, build.mul(total, build.apply(Op.EXP, build.sub(peak, shift))))
        for peak, total in zip(peaks, (earlier[node], chunk[node]))
    )
    return build.add(*terms)
