"""Keeps the large carries of a backward's scans out of memory, by cutting time into blocks of a few steps.

A scan then stores its carry once for each block. Any kernel that needs the carries at every step recomputes a block's
in its registers, so all blocks are independent there. This takes scans whose step is h = a * h + b.
"""

from collections.abc import Callable, Iterable

from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, inherit
from opgen.ir.naming import candidates, readable
from opgen.ir.nodes import POINTWISE, Axis, Kind, Node, Op, Scan, Stepping, make, volume, walk
from opgen.ir.plan import ceiling
from opgen.passes import tuning
from opgen.passes.arithmetic import fragile
from opgen.passes.indexing import index
from opgen.passes.prefixes import affine

IsLarge = Callable[[Node], bool]

_CHEAP = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.WHERE, Op.CAST, Op.NARROW, Op.LT, Op.LE, Op.EQ, Op.AND, Op.NOT})


def _scans(nodes: Iterable[Node], is_large: IsLarge) -> list[Node]:
    return [node for node in nodes if node.op is Op.SCAN and any(map(is_large, Scan.of(node).holes))]


def can_block(graph: Graph, is_large: IsLarge) -> bool:
    """Whether large values only go through such scans and pointwise work, and end in reductions.

    A recomputed carry may round differently, so none may be compared.
    """
    nodes = graph.nodes()
    loops, exact = _scans(nodes, is_large), fragile(graph.values, maxima=True)
    scans = [Scan.of(loop) for loop in loops]
    times = {scan.time for scan in scans}
    if len(times) != 1 or volume(times, run_time=2**31) <= 2 * tuning.BLOCK_STEPS or any(map(is_large, graph.values)):
        return False
    for scan in scans:
        single = len(scan.holes) == 1 and dtypes.is_float(scan.holes[0].dtype)
        found = affine(*scan.following, *scan.holes) if single else None
        if found is None or found.form == "maxima":
            return False

    def allowed(node: Node) -> bool:
        if node.op in (Op.SCAN, Op.TRACE, Op.FINAL):
            return (node if node.op is Op.SCAN else node.args[0]) in loops and node not in exact
        own = node.op in POINTWISE or node.op in (Op.HOLE, Op.REDUCE)
        return own and (times <= node.axes or node.op is Op.REDUCE)

    inside = {hole.attr for scan in scans for hole in scan.holes}
    touched = (n for n in nodes if is_large(n) or any(map(is_large, n.args)) or n.holes & inside)
    return all(map(allowed, touched))


def block_scans(graph: Graph, is_large: IsLarge) -> Graph:
    if not any(node.op is Op.TRACE and is_large(node) for node in graph.nodes()) or not can_block(graph, is_large):
        return graph
    blocker = _Blocker(graph, is_large)
    for node in graph.nodes():
        blocker.visit(node)
    return graph.mapped(blocker.done, graph.names)


class _Blocker:
    """`done` has the values that stay as they are, and `blocked` those with a block and a step in place of time."""

    def __init__(self, graph: Graph, is_large: IsLarge) -> None:
        self.names, self.is_large = graph.names, is_large
        self.loops = {Scan.of(loop).holes[0]: loop for loop in _scans(graph.nodes(), is_large)}
        self.time = time = next(iter(self.loops.values())).over[0]
        self.block = Axis(f"{readable(time.name)}'block", ceiling(time.size, tuning.BLOCK_STEPS), Kind.BLOCKS)
        self.step = Axis(f"{time.name}'within", tuning.BLOCK_STEPS)
        flat = build.add(build.mul(build.iota(self.block), self.step.length), build.iota(self.step))
        self.position = make(Op.STOP, (flat,), "int64", bounds=(0, dtypes.INT32[1]))  # which keeps it in 32 bits
        self.present = build.less(self.position, build.size((time,)))
        self.readable = build.apply(
            Op.MAXIMUM, build.apply(Op.MINIMUM, self.position, build.sub(build.size((time,)), 1)), 0
        )
        self.names |= {self.position: readable(time.name), self.readable: f"safe_{readable(time.name)}"}
        self.done: dict[Node, Node] = {}
        self.blocked: dict[Node, Node] = {}
        self.scans: dict[Node, Node] = {}

    def visit(self, node: Node) -> None:
        if self._is_inner(node) or node in self.loops.values():
            return
        if node.op is Op.FINAL and node.args[0] in self.loops.values():
            self.done[node] = build.final(self._scan(node.args[0]), 0)
        elif any(self._is_inner(arg) or arg in self.loops.values() for arg in node.args):
            self.done[node] = self._exit(node)
        else:
            self.done[node] = build.rebuild(node, [self.done[arg] for arg in node.args])
        inherit(self.names, node, self.done[node])

    def _is_inner(self, node: Node) -> bool:
        return self.is_large(node) or any(hole.attr in node.holes for hole in self.loops)

    def _exit(self, node: Node) -> Node:
        if self.time in node.axes:
            value, position = self._convert(node), build.iota(self.time)
            self.names.setdefault(value, f"{candidates(node, self.names)[0]}_by_block")
            divided = (build.apply(op, position, self.step.length) for op in (Op.FLOORDIV, Op.MOD))
            return build.lookup(value, dict(zip((self.block, self.step), divided)))
        term = build.where(self.present, self._at(node.args[0]), build.identity(node.attr, node.dtype))
        each_block = build.reduce(node.attr, term, [self.step])
        return build.reduce(node.attr, each_block, {*node.over, self.block} - {self.time})

    def _at(self, root: Node) -> Node:
        def operands(node: Node) -> tuple[Node, ...]:
            return node.args[node.op is Op.TRACE :] if self._is_inner(node) and node not in self.blocked else ()

        for node in walk([root], operands):
            if node not in self.blocked:
                self.blocked[node] = self._convert(node) if self._is_inner(node) else self._read(self.done[node])
                inherit(self.names, node, self.blocked[node])
        return self.blocked[root]

    def _read(self, x: Node) -> Node:
        """A costly function of a small value is stored, or each of the carry's threads would compute it."""
        work = walk([x], lambda node: node.args if node.op in POINTWISE and self.time in node.axes else ())
        costly = any(node.op in POINTWISE and node.op not in _CHEAP and dtypes.is_float(node.dtype) for node in work)
        at = {self.time: self.readable}
        return build.lookup(x, at) if costly else index(x, at, always_push=True)

    def _active(self, loop: Node) -> Node:
        return build.all_of([self.present, build.less(self.position, self.done[loop.args[0]])])

    def _convert(self, node: Node) -> Node:
        if node.op is Op.HOLE:
            loop = self._scan(self.loops[node])
            start = build.trace(loop, Scan.of(loop).holes[0])
            self.names.setdefault(start, f"{candidates(node, self.names)[0]}_checkpoints")
            return self._steps(self.loops[node], start)
        if node.op is Op.TRACE:  # past the end of time, nothing reads it
            whole = node.args[0].args[0] is build.size((self.time,))
            return build.where(build.TRUE if whole else self._active(node.args[0]), self._at(node.args[1]), 0)
        return build.rebuild(node, list(map(self._at, node.args)))

    def _steps(self, loop: Node, start: Node) -> Node:
        """The carry before each step of a block."""
        scan = Scan.of(loop)
        found = affine(*scan.following, *scan.holes)
        assert found
        a, b = (build.where(self._active(loop), self._made(x), idle) for x, idle in zip((found.a, found.b), found.idle))
        return make(Op.STEPS, (b, a, start), start.dtype, Stepping(scan.reverse, found.form), (self.step,))

    def _made(self, root: Node) -> Node:
        """For a value that the graph does not have, but whose operands it does."""
        for node in walk([root], lambda node: () if node in self.done else node.args[node.op is Op.TRACE :]):
            if node not in self.done and not self._is_inner(node):
                self.done[node] = build.rebuild(node, [self.done[arg] for arg in node.args])
        return self._at(root)

    def _scan(self, loop: Node) -> Node:
        if loop not in self.scans:
            scan = Scan.of(loop)
            (old,), (start,) = scan.holes, scan.initial
            hole = build.hole(
                (old.attr, "block"), old.dtype, (old.axes | scan.lengths.axes | {self.block}) - {self.time}
            )
            inherit(self.names, old, hole)
            before = self._steps(loop, hole)
            after = build.add(build.mul(before.args[1], before), before.args[0])
            if before.attr.form == "increments":
                after = build.add(before, after)
            if before.attr.form == "resets":
                after = build.where(build.equal(before.args[1], 0), before.args[0], after)
            last = build.lookup(after, {self.step: build.const(0 if scan.reverse else self.step.length - 1, "int64")})
            parts = Scan(self.block, scan.reverse, build.size((self.block,)), (hole,), (self.done[start],), (last,))
            self.scans[loop] = build.scan(parts)
        return self.scans[loop]
