"""Lowers a placed kernel to statements. A value is computed when first needed, in the outermost scope that can."""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from opgen.ir import build, dtypes
from opgen.ir.nodes import Axis, Node, Op, Scan, walk
from opgen.lower import expressions as cpp
from opgen.lower.access import Accessor
from opgen.lower.exchanges import Exchanger
from opgen.lower.expressions import Expr
from opgen.lower.frame import Array, Frame
from opgen.lower.parameters import readable
from opgen.lower.ranking import Ranker
from opgen.lower.reductions import Reducer, Sink, online_peak
from opgen.lower.statements import Loop
from opgen.lower.values import Values
from opgen.schedule.kernel import Kernel
from opgen.schedule.memory import Access, Store

_SAVING = "Save for the backward, if there is to be one"


class Lowering:
    """Afterwards `alignments` says what each buffer needs, and `in_place` which outputs may overwrite which inputs."""

    def __init__(self, kernel: Kernel, frame: Frame, names: Mapping[Node, str], optional: Collection[str]) -> None:
        self.kernel, self.frame, self.optional = kernel, frame, optional
        self.values = Values(kernel, frame, names)
        self.reducer, self.exchanger = Reducer(frame, self.values, self.run), Exchanger(frame, self.values)
        self.numbers = {node: number for number, node in enumerate(kernel.nodes)}
        self.passes = [n for n in kernel.heavy if n.op is not Op.PREFIX and frame.loops_of(frozenset(n.over))]
        self.levels = self._count_passes()
        # The first store's comment also heads the arithmetic before it, so one that only stores a result waits.
        self.pending = sorted(kernel.stores, key=lambda s: (s.memory.name in optional, s.value in kernel.heavy))
        self.alignments: dict[str, int] = {}
        self.in_place = {(s.memory.name, a.memory.name) for s in kernel.stores for a in kernel.loads.values()}
        self._written: list[str] = []
        self._counts: dict[Axis, Expr] = {}

    def lower(self, block: Expr) -> None:
        frame, kernel = self.frame, self.kernel
        staged = any(map(frame.placement.through_shared, kernel.exchanges))
        frame.begin(block, communicates=bool(frame.placement.tile_bits or frame.roles.spread or staged))
        self.compute()

    def compute(self) -> None:
        """Everything after the thread has found its place."""
        frame = self.frame
        outermost = [node for node in self.passes if not frame.loops_of(node.axes - set(frame.roles.serial))]
        for node in sorted(outermost, key=self.levels.__getitem__):
            self.need([node])
        self.run(self._take(self.pending))

    def _count_passes(self) -> dict[Node, int]:
        """How many passes over a loop must come before each node is known."""
        levels: dict[Node, int] = {}
        passes = set(self.passes)
        for node in self.kernel.nodes:
            levels[node] = max((levels[arg] for arg in self.kernel.operands(node)), default=0) + (node in passes)
            if node in passes and (peak := online_peak(node, passes)):
                levels[node] = levels[peak]
            elif node in passes and node.op is Op.PARTIAL:
                levels[node] = len(passes)
        return levels

    def _take(self, stores: Iterable[Store]) -> list[Sink]:
        stores = list(stores)
        self.pending = [store for store in self.pending if store not in stores]
        return [self._sink(store) for store in stores]

    def _sink(self, store: Store) -> Sink:
        return Sink((store.value,), frozenset(store.memory.axes), functools.partial(self._store, store), store)

    def need(self, roots: Iterable[Node]) -> None:
        """Computes the roots, and what they need, unless an open scope has them."""
        frame, kernel, inlined = self.frame, self.kernel, self.values.inlined
        passes = set(self.passes)

        def operands(node: Node) -> Sequence[Node]:
            if (
                node in passes
                or frame.find(node)
                or (node.op is Op.TRACE and self.values.past_length and node in inlined)
            ):
                return ()
            return node.args[1:] if node.op is Op.TRACE and node in inlined else kernel.operands(node)

        missing = sorted((n for n in walk(roots, operands) if n not in inlined), key=self.numbers.__getitem__)
        loaded: list[str] = []
        for node in missing:
            if frame.find(node):
                continue
            if loaded and node not in kernel.loads:
                frame.end_phase(f"Load {', '.join(dict.fromkeys(loaded))}")
            if node not in kernel.loads:
                loaded = []
            elif not frame.loops_of(node.axes) < {scope.loop for scope in frame.scopes[1:]} and not kernel.operands(
                node
            ):
                loaded += [kernel.loads[node].memory.name] * (bool(loaded) or frame.scopes[-1].phase is None)
            with frame.hoisted(node.axes if node.op is not Op.SCAN or node in kernel.loads else frozenset()):
                self._define(node)

    def _define(self, node: Node) -> None:
        frame, values = self.frame, self.values
        hint, ctype = values.hint(node), cpp.type_of(node)
        if node in self.kernel.loads:
            values.keep(node, self._accessor(self.kernel.loads[node], reads=True).load(hint, ctype, node.bounds))
        elif node.op is Op.SCAN:
            self._scan(node)
        elif node.op is Op.PREFIX:
            values.keep(node, self.reducer.running_sum(node))
        elif node.op is Op.TOP_K:
            Ranker(frame, values, self.run, node).top_k()
        elif node.op in (Op.REDUCE, Op.PARTIAL, Op.SEGMENT_SUM):
            self._reduce(node)
        elif node.op is Op.SCATTER:
            values.keep(node, self.exchanger.scatter(node))
            frame.end_phase(values.describe(values.spelled[node], node))
        elif node.op is Op.LOOKUP and not values.picks_register(node):
            values.keep(node, self.exchanger.lookup(node))
        elif node.op is Op.UNIFORM:
            values.keep(node, self._draw(node))
        elif frame.held(node.axes):
            array = frame.declare(hint, ctype, node.axes)
            with frame.each(array.axes) as element:
                frame.do(f"{array.at(element)} = {values.compute(node, element)}")
            values.keep(node, array)
        else:
            values.keep(node, Array(frame.let(hint, values.compute(node, {}), ctype).text, ctype, ()))

    def run(self, sinks: Sequence[Sink]) -> None:
        """Emits each sink inside the loops of its axes. Sinks with the same next loop share it."""
        frame = self.frame
        opened = {scope.loop for scope in frame.scopes}
        here: list[Sink] = []
        groups: dict[Axis, list[Sink]] = {}
        for sink in sinks:
            loops = [axis for axis in frame.loops if axis in frame.loops_of(sink.axes) - opened]
            (groups.setdefault(loops[0], []) if loops else here).append(sink)
        self.need(root for sink in here for root in sink.roots)
        for axis, inner in groups.items():
            if axis in self._counts:
                frame.firsts[axis] = Expr(frame.namer(readable(axis.name)), "long long")
                loop = frame.looping(axis, Loop("long long", frame.firsts[axis].text, "0", self._counts[axis].text))
            else:
                loop = frame.passing(axis)
            with loop:
                self.run(self._early_sums(inner) if axis in frame.roles.spread else inner)
            if axis in frame.placement.loops and all(sink.store for sink in inner):
                frame.end_phase("; ".join(self._describe(sink.store) for sink in inner if sink.store))
        for sink in here:
            sink.emit()

    def _early_sums(self, sinks: Sequence[Sink]) -> Sequence[Sink]:
        """Emits the sums over rows that wait for no reduction, as the placement counted on. Gives the other sinks."""
        frame, kernel = self.frame, self.kernel
        first_heavy = min((self.numbers[node] for node in kernel.heavy if node.op is not Op.PARTIAL), default=0)
        early = [s for s in sinks if not s.store and self._in_reach(s.axes) and self.numbers[s.roots[0]] < first_heavy]
        if early:
            loads = [node for node in kernel.nodes[:first_heavy] if node in kernel.loads and self._in_reach(node.axes)]
            self.need(node for node in loads if frame.loops_of(node.axes) or not frame.placement.lean)
            for sink in early:
                self.need(sink.roots)
                sink.emit()
            frame.end_phase("This row's share of the sums over rows")
        return [sink for sink in sinks if sink not in early]

    def _in_reach(self, axes: frozenset[Axis]) -> bool:
        return self.frame.loops_of(axes) <= {scope.loop for scope in self.frame.scopes}

    def _ready(self, node: Node) -> bool:
        """Whether a node is yet to be computed, and first needs no new array, no other reduction and no load."""
        frame, kernel = self.frame, self.kernel

        def light(n: Node) -> bool:
            scalar = not (frame.held(n.axes) or n in kernel.loads or n in kernel.heavy or n in kernel.lookups)
            return (scalar or n in self.values.inlined) and n.op not in (Op.TRACE, Op.FINAL, Op.HOLE)

        below = walk(node.args, lambda n: kernel.operands(n) if light(n) and not frame.find(n) else ())
        return not frame.find(node) and all(frame.find(n) or light(n) for n in below)

    def _reduce(self, node: Node) -> None:
        frame = self.frame
        if node not in self.passes:
            partners = (other for other in self.kernel.heavy if self.reducer.pairs(node, other) and self._ready(other))
            self.reducer.reduce([node, *itertools.islice(partners, 1)])
            return
        if node.op is Op.SEGMENT_SUM:
            self.need(node.args[1:])
            self._counts[node.over[0]] = self.values.at(node.args[1], {})

        def shape(other: Node) -> object:
            return other.op, self.levels[other], frame.loops_of(other.axes), frame.loops_of(frozenset(other.over))

        batch = [other for other in self.passes if shape(other) == shape(node) and not frame.find(other)]
        first = next(axis for axis in frame.loops if axis in frame.loops_of(frozenset(node.over)))
        # Pending stores ride along in the last pass, which saves reading the row again.
        stores = [store for store in self.pending if first in frame.loops_of(frozenset(store.memory.axes))]
        last = len(frame.scopes) == 1 and all(
            other in batch or frame.find(other) or frame.loops_of(other.axes) for other in self.passes
        )
        ready = all(self.levels[store.value] < self.levels[node] for store in stores)
        riders = self._take(stores) if node.op is Op.PARTIAL or (last and ready) else []
        self.reducer.reduce(batch, riders)

    def _accessor(self, access: Access, *, reads: bool) -> Accessor:
        frame, memory = self.frame, access.memory
        accessor = Accessor(frame, access, frame.parameters.pointer(memory), self.values.at)
        self.alignments[memory.name] = max(self.alignments.get(memory.name, 0), accessor.alignment)
        for store in self.kernel.stores if reads else ():
            if store.memory.name in self._written or not self._reads_its_own(access, store):
                self.in_place.discard((store.memory.name, memory.name))
        return accessor

    def _reads_its_own(self, access: Access, store: Store) -> bool:
        """Whether each element of a load is read only by the thread that would overwrite it."""
        placement, source, target = self.frame.placement, access.memory, store.memory
        layouts = [(dtypes.itemsize(m.dtype), [axis.size for axis in m.axes]) for m in (source, target)]
        if self.kernel.scans or layouts[0] != layouts[1] or placement.mask(access.axes) != placement.tile_mask:
            return False
        indices = zip(access.indices, Access.at(target).indices, target.axes)
        return all(a is b or (a.op is Op.CONST and axis in placement.roles.unthreaded) for a, b, axis in indices)

    def _describe(self, store: Store) -> str:
        spelled = (
            self.values.spelled.get(store.value)
            if store.value.op in (Op.REDUCE, Op.PARTIAL, Op.TOP_K, Op.SCATTER)
            else None
        )
        if store.memory.name in self.optional:
            return _SAVING
        return f"Store {store.memory.name}" if spelled else self.values.describe(store.memory.name, store.value)

    def _store(self, store: Store) -> None:
        frame, values, (memory, value), placement = self.frame, self.values, store, self.frame.placement
        replicas = placement.tile_mask
        if value.op is Op.PARTIAL and value not in self.kernel.loads:
            replicas = placement.summed_mask
        accessor = self._accessor(Access.at(memory), reads=False)
        conditions = [accessor.base.text] * (memory.name in self.optional) + frame.live
        conditions += frame.first_replica(replicas & ~placement.mask(memory.axes))
        held = frame.find(value.args[1] if value.op is Op.TRACE and value in values.inlined else value)
        accessor.store(
            memory.name, lambda element: values.at(value, element), None if values.past_length else held, conditions
        )
        self._written.append(memory.name)
        if memory.name not in self.optional or all(s.memory.name in self._written for s in self.kernel.stores):
            frame.end_phase(self._describe(store))

    def _draw(self, node: Node) -> Array:
        """Neighbouring elements share a block of four random words."""
        frame, values, (key, index) = self.frame, self.values, node.args
        axis = next(
            (a for a in frame.held(node.axes) if frame.places[a].vector % 4 == 0 and _counts_up(index, a)), None
        )
        axes = (*frame.order(node.axes - {axis}), *[axis] * (axis is not None))
        array = frame.declare(values.hint(node), cpp.type_of(node), axes)  # type: ignore[arg-type]
        with frame.each(array.axes, {axis: frame.places[axis].vector} if axis else {}) as element:
            args = f"{values.at(key, element)}, {node.attr}, {values.at(index, element)}"
            if axis:
                frame.do(f"draw<{frame.places[axis].vector}>({array.address(element)}, {args})")
            else:
                frame.do(f"{array.at(element)} = draw_one({args})")
        return array

    def _scan(self, loop: Node) -> None:
        frame, values, scan = self.frame, self.values, Scan.of(loop)
        self.need((scan.lengths, *scan.initial))
        carries = [self._carry(hole, start) for hole, start in zip(scan.holes, scan.initial)]
        length, size = values.at(scan.lengths, {}), frame.parameters.size(scan.time)
        if scan.lengths.bounds and scan.lengths.bounds[0] < 0:
            length = cpp.call("max", length.type, length, cpp.literal(0, length.type))
        length = frame.let("length", length, "int")
        frame.end_phase("The carries start")
        sinks = self._take(store for store in self.pending if scan.time in store.memory.axes)
        name = readable(scan.time.name).partition("'")[0]
        counter = Expr(frame.namer("step" if scan.reverse else name), "int")
        with frame.looping(scan.time, Loop("int", counter.text, "0", length.text)):
            frame.firsts[scan.time] = (
                frame.let(name, Expr(f"{length} - 1 - {counter}", "int")) if scan.reverse else counter
            )
            self.need((*scan.following, *(root for sink in sinks for root in sink.roots)))
            nexts = [self._following(hole, node) for hole, node in zip(scan.holes, scan.following)]
            frame.end_phase("One step")
            self.run(sinks)
            frame.end_phase(_SAVING)
            for carry, following in zip(carries, nexts):
                with frame.each(carry.axes) as element:
                    frame.do(f"{carry.at(element)} = {following.at(element)}")
            frame.end_phase("Carry on")
        frame.end_phase(f"Scan along {name}{', in reverse' * scan.reverse}, as far as the sequence's own length")
        frame.keep(loop, Array("", "", ()))
        if sinks and scan.lengths is not build.size((scan.time,)):
            frame.firsts[scan.time], values.past_length = Expr(frame.namer(name), "int"), True
            with frame.looping(scan.time, Loop("int", frame.firsts[scan.time].text, length.text, size.text)):
                self.run(sinks)
            values.past_length = False
            frame.end_phase("Past its length, every step gives 0")

    def _carry(self, hole: Node, start: Node) -> Array:
        self.values.keep(hole, self._copy(self.values.hint(hole), hole, start))
        return self.frame.scopes[-1].arrays[hole]

    def _copy(self, hint: str, hole: Node, value: Node) -> Array:
        frame, ctype = self.frame, cpp.type_of(hole)
        if not frame.held(value.axes):
            return frame.declare(hint, ctype, hole.axes, self.values.at(value, {}))
        array = frame.declare(hint, ctype, hole.axes)
        with frame.each(array.axes) as element:
            frame.do(f"{array.at(element)} = {self.values.at(value, element)}")
        return array

    def _following(self, hole: Node, node: Node) -> Array:
        """A carry's next value, in registers that no other carry's update changes."""
        array = self.frame.find(node)
        return array if array and node.op is not Op.HOLE else self._copy(f"next_{self.values.hint(hole)}", hole, node)


def _counts_up(index: Node, axis: Axis) -> bool:
    """Whether an index grows by 1 from each element to the next along `axis`."""
    while index.op is Op.ADD and sum(axis in arg.axes for arg in index.args) == 1:
        index = next(arg for arg in index.args if axis in arg.axes)
    return index.op is Op.IOTA and index.into[-1] == axis
