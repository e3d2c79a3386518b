"""Lowers a placed kernel to statements. A value is computed when first needed, in the outermost scope that can."""

import contextlib
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from opgen.ir import dtypes
from opgen.ir.nodes import Axis, Node, Op, Scan, volume, walk
from opgen.ir.plan import resolve
from opgen.lower.access import Accessor
from opgen.lower.arithmetic import type_of
from opgen.lower.builder import Array, variable
from opgen.lower.exchanges import Exchanger
from opgen.lower.expressions import ZERO, Call, Expr, equal, integer
from opgen.lower.grid import Grid, axis_names
from opgen.lower.positions import Positions
from opgen.lower.prefixes import prefix, steps
from opgen.lower.ranking import Ranker
from opgen.lower.reductions import Reducer, Sink
from opgen.lower.scans import SAVING, Scanner
from opgen.lower.statements import Case, For, Invoke, Text
from opgen.lower.values import Values, joined
from opgen.passes import tuning
from opgen.schedule.kernel import Kernel
from opgen.schedule.memory import Access, Memory, Store


class Lowering:
    """Afterwards `alignments` says what each buffer needs, and `in_place` which outputs may overwrite which inputs."""

    def __init__(
        self, kernel: Kernel, positions: Positions, names: Mapping[Node, str], optional: Collection[str]
    ) -> None:
        self.kernel, self.positions, self.code, self.optional = kernel, positions, positions.code, optional
        self.grid, self.values = Grid(positions), Values(kernel, positions, names)
        self.reducer, self.exchanger = Reducer(self.values, self.run), Exchanger(self.values)
        self.numbers = {node: number for number, node in enumerate(kernel.nodes)}
        self.passes = [n for n in kernel.heavy if n.op is not Op.PREFIX and self.code.loops_of(frozenset(n.over))]
        self.levels = self._count_passes()
        # The first store's comment also heads the arithmetic before it, so one that only stores a result waits.
        self.pending = sorted(kernel.stores, key=lambda s: (s.memory.name in optional, s.value in kernel.heavy))
        self.alignments: dict[str, int] = {}
        self.in_place = {(s.memory.name, a.memory.name) for s in kernel.stores for a in kernel.loads.values()}
        self._written: list[str] = []
        self._segments: dict[Axis, Node] = {}
        self._cached: dict[Node, Accessor] = {}
        self._counts: dict[Axis, Expr] = {}

    def lower(self, block: Expr) -> None:
        placement = self.code.placement
        staged = any(map(placement.through_shared, self.kernel.exchanges))
        self.grid.begin(block, communicates=bool(placement.tile_bits or placement.roles.spread or staged))
        self.compute()

    def compute(self) -> None:
        """Everything after the thread has found its place."""
        code = self.code
        outermost = [node for node in self.passes if not code.loops_of(node.axes - set(code.roles.serial))]
        for node in sorted(outermost, key=self.levels.__getitem__):
            self.need([node])
        self.run(self._take(self.pending))

    def _count_passes(self) -> dict[Node, int]:
        """How many passes over a loop must come before each node is known."""
        levels: dict[Node, int] = {}
        passes = set(self.passes)
        for node in self.kernel.nodes:
            levels[node] = max((levels[arg] for arg in self.kernel.operands(node)), default=0) + (node in passes)
            if node in passes and self.kernel.online.get(node) in passes:
                levels[node] = levels[self.kernel.online[node]]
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
        code, kernel, inlined = self.code, self.kernel, self.values.inlined
        passes = set(self.passes)

        def operands(node: Node) -> Sequence[Node]:
            if (
                node in passes
                or code.find(node)
                or (node.op is Op.TRACE and self.values.past_length and node in inlined)
            ):
                return ()
            return node.args[1:] if node.op is Op.TRACE and node in inlined else kernel.operands(node)

        missing = sorted((n for n in walk(roots, operands) if n not in inlined), key=self.numbers.__getitem__)
        loaded: list[str] = []
        for node in missing:
            if code.find(node):
                continue
            if loaded and node not in kernel.loads:
                code.end_phase(f"Load {', '.join(dict.fromkeys(loaded))}")
            if node not in kernel.loads:
                loaded = []
            elif not code.loops_of(node.axes) < code.open_loops and not kernel.operands(node):
                loaded += [kernel.loads[node].memory.name] * (bool(loaded) or code.scopes[-1].phase is None)
            with code.hoisted(node.axes if node.op is not Op.SCAN or node in kernel.loads else frozenset()):
                self._define(node)

    def _define(self, node: Node) -> None:
        values = self.values
        if node in self.kernel.loads:
            values.keep(node, self._load(node))
        elif node.op is Op.SCAN:
            sinks = self._take(store for store in self.pending if Scan.of(node).time in store.memory.axes)
            Scanner(values, self.need, self.run).scan(node, sinks)
        elif node.op is Op.PREFIX:
            values.keep(node, prefix(node, values))
        elif node.op is Op.STEPS:
            values.keep(node, steps(node, values))
        elif node.op is Op.TOP_K:
            Ranker(values, self.run, node).top_k()
        elif node.op is Op.ARGSORT:
            Ranker(values, self.run, node).sort()
        elif node.op in (Op.REDUCE, Op.PARTIAL, Op.SEGMENT_SUM):
            self._reduce(node)
        elif node.op is Op.SCATTER:
            values.keep(node, self.exchanger.scatter(node))
            self.code.end_phase(values.describe(values.vars[node], node))
        elif node.op is Op.LOOKUP and not values.picks_register(node):
            values.keep(node, self.exchanger.lookup(node))
        elif node.op is Op.UNIFORM:
            values.keep(node, self._draw(node))
        else:
            values.keep(node, values.define(node))

    def _load(self, node: Node) -> Array:
        """A row that later passes read again is kept in shared memory, in its stored dtype."""
        code, access, names = self.code, self.kernel.loads[node], self.values.names_of(node)
        if node in self._cached:
            return self._cached[node].load(names, type_of(node), node.bounds)
        array = self._accessor(access, reads=True).load(names, type_of(node), node.bounds, self.kernel.guards.get(node))
        if node in code.placement.cached:
            dims = tuple((axis,) for axis in code.order(node.axes.intersection(code.roles.tile)))
            copy = Memory("", access.memory.dtype, dims)
            base = code.shared.allocate(array.named("{}_shared"), copy.dtype, volume(copy.axes))
            self._cached[node] = Accessor(self.values, Access.at(copy), base)
            self._cached[node].store(names[0], array.at, array, [])
        return array

    def run(self, sinks: Sequence[Sink]) -> None:
        """Emits each sink inside the loops of its axes. Sinks with the same next loop share it."""
        code = self.code
        opened = code.open_loops
        here: list[Sink] = []
        groups: dict[Axis, list[Sink]] = {}
        for sink in sinks:
            loops = [axis for axis in code.loops if axis in code.loops_of(sink.axes) - opened]
            (groups.setdefault(loops[0], []) if loops else here).append(sink)
        self.need(root for sink in here for root in sink.roots)
        for axis, inner in groups.items():
            with self._segment(axis) if axis in self._counts else self.grid.loop_over(axis):
                self.run(self._early_sums(inner) if axis in code.roles.spread else inner)
                if axis in code.roles.spread and code.placement.cached:  # before the next row takes its place
                    code.barrier()
            if axis in code.placement.loops and all(sink.store for sink in inner):
                code.end_phase(joined([self._describe(sink.store) for sink in inner if sink.store]))
        for sink in here:
            sink.emit()

    @contextlib.contextmanager
    def _segment(self, axis: Axis) -> Iterator[None]:
        """A loop over the entries that a sorted scatter adds to one target."""
        member = variable(axis_names(axis), "int64")
        with self.code.looping(
            axis,
            For(
                member,
                ZERO,
                self._counts[axis],
                expected=functools.partial(_usual_and_longest, self._segments[axis]),
                serial=tuning.ENTRIES_AHEAD if len(self.passes) > 1 else tuning.STEPS_AHEAD // 2,
            ),
        ):
            self.positions.start_at(axis, member)
            yield

    def _early_sums(self, sinks: Sequence[Sink]) -> Sequence[Sink]:
        """Emits the sums over rows that wait for no reduction, as the placement counted on. Gives the other sinks."""
        code, kernel = self.code, self.kernel
        first_heavy = min((self.numbers[node] for node in kernel.heavy if node.op is not Op.PARTIAL), default=0)
        early = [s for s in sinks if not s.store and self._in_reach(s.axes) and self.numbers[s.roots[0]] < first_heavy]
        if early:
            loads = [node for node in kernel.nodes[:first_heavy] if node in kernel.loads and self._in_reach(node.axes)]
            self.need(node for node in loads if code.loops_of(node.axes) or not code.placement.lean)
            for sink in early:
                self.need(sink.roots)
                sink.emit()
            code.end_phase("This row's share of the sums over rows")
        return [sink for sink in sinks if sink not in early]

    def _in_reach(self, axes: frozenset[Axis]) -> bool:
        return self.code.loops_of(axes) <= self.code.open_loops

    def _ready(self, node: Node) -> bool:
        """Whether a node is yet to be computed, and first needs no new array, no other reduction and no load."""
        code, kernel = self.code, self.kernel

        def light(n: Node) -> bool:
            scalar = not (code.held(n.axes) or n in kernel.loads or n in kernel.heavy or n in kernel.lookups)
            return (scalar or n in self.values.inlined) and n.op not in (Op.TRACE, Op.FINAL, Op.HOLE)

        below = walk(node.args, lambda n: kernel.operands(n) if light(n) and not code.find(n) else ())
        return not code.find(node) and all(code.find(n) or light(n) for n in below)

    def _reduce(self, node: Node) -> None:
        code = self.code
        if node not in self.passes:
            partners = (other for other in self.kernel.heavy if self.reducer.pairs(node, other) and self._ready(other))
            self.reducer.reduce([node, *itertools.islice(partners, 1)])
            return
        if node.op is Op.SEGMENT_SUM:
            self.need(node.args[1:])
            self._segments[node.over[0]] = node
            self._counts[node.over[0]] = self.values.at(node.args[1], {})

        def shape(other: Node) -> object:
            return other.op, self.levels[other], code.loops_of(other.axes), code.loops_of(frozenset(other.over))

        batch = [other for other in self.passes if shape(other) == shape(node) and not code.find(other)]
        first = next(axis for axis in code.loops if axis in code.loops_of(frozenset(node.over)))
        # Pending stores ride along in the last pass, which saves reading the row again.
        stores = [store for store in self.pending if first in code.loops_of(frozenset(store.memory.axes))]
        last = len(code.scopes) == 1 and all(
            other in batch or code.find(other) or code.loops_of(other.axes) for other in self.passes
        )
        ready = all(self.levels[store.value] < self.levels[node] for store in stores)
        riders = self._take(stores) if node.op is Op.PARTIAL or (last and ready) else []
        self.reducer.reduce(batch, riders)

    def _accessor(self, access: Access, *, reads: bool) -> Accessor:
        memory = access.memory
        accessor = Accessor(self.values, access, self.positions.parameters.pointer(memory))
        self.alignments[memory.name] = max(self.alignments.get(memory.name, 0), accessor.alignment)
        for store in self.kernel.stores if reads else ():
            if store.memory.name in self._written or not self._reads_its_own(access, store):
                self.in_place.discard((store.memory.name, memory.name))
        return accessor

    def _reads_its_own(self, access: Access, store: Store) -> bool:
        """Whether each element of a load is read only by the thread that would overwrite it."""
        placement, source, target = self.code.placement, access.memory, store.memory
        layouts = [(dtypes.itemsize(m.dtype), [axis.size for axis in m.axes]) for m in (source, target)]
        repeated = not access.axes.issuperset(placement.roles.rows)
        if (
            self.kernel.scans
            or repeated
            or layouts[0] != layouts[1]
            or placement.mask(access.axes) != placement.tile_mask
        ):
            return False
        indices = zip(access.indices, Access.at(target).indices, target.axes)
        return all(a is b or (a.op is Op.CONST and axis in placement.roles.unthreaded) for a, b, axis in indices)

    def _describe(self, store: Store) -> Text:
        name, value = store.memory.name, store.value
        if name in self.optional:
            return (SAVING,)
        described = value.op in (Op.REDUCE, Op.PARTIAL, Op.TOP_K, Op.ARGSORT, Op.SCATTER) and value in self.values.vars
        return (f"Store {name}",) if described else self.values.describe(name, value)

    def _store(self, store: Store) -> None:
        code, values, (memory, value), placement = self.code, self.values, store, self.code.placement
        replicas = placement.tile_mask
        if value.op is Op.PARTIAL and value not in self.kernel.loads:
            replicas = placement.summed_mask
        accessor = self._accessor(Access.at(memory), reads=False)
        conditions = [*[accessor.base] * (memory.name in self.optional), *self.positions.live]
        lacking = [axis for axis in placement.roles.rows if axis not in memory.axes]  # the first position writes it
        conditions += [equal(self.positions.first(axis), 0) for axis in lacking]
        conditions += self.positions.first_replica(replicas & ~placement.mask(memory.axes))
        held = code.find(value.args[1] if value.op is Op.TRACE and value in values.inlined else value)
        accessor.store(
            memory.name, lambda element: values.at(value, element), None if values.past_length else held, conditions
        )
        self._written.append(memory.name)
        if memory.name not in self.optional or all(s.memory.name in self._written for s in self.kernel.stores):
            code.end_phase(self._describe(store))

    def _draw(self, node: Node) -> Array:
        """Neighbouring elements share a block of four random words."""
        code, values, (key, index) = self.code, self.values, node.args
        axis = next((a for a in code.held(node.axes) if code.places[a].vector % 4 == 0 and _counts_up(index, a)), None)
        axes = (*code.order(node.axes - {axis}), *[axis] * (axis is not None))
        array = code.declare(values.names_of(node), type_of(node), axes)  # type: ignore[arg-type]
        with code.each(array.axes, {axis: code.places[axis].vector} if axis else {}) as element:
            args = (values.at(key, element), integer(node.attr), values.at(index, element))
            if axis:
                code.add(Invoke("draw", (array.registers(element), *args), (code.places[axis].vector,)))
            else:
                code.assign(array.at(element), Call("draw_one", args, array.type))
        return array


def _usual_and_longest(segment: Node, case: Case) -> tuple[int, int]:
    """The entries to assume for a target. Ids are skewed in practice: a quarter of a padded batch is one token."""
    (member,), count, sizes = segment.over, segment.args[1], case.sizes
    entries = int(member.size) if str(member.size).isdigit() else sizes[str(member.size)]
    sorts = (node for node in walk([count], lambda n: () if n.op is Op.SORT else n.args) if node.op is Op.SORT)
    batch = (axis for sort in sorts for axis in sort.attr[:-1] if axis in sort.over)
    targets = max(math.prod(resolve(axis.size, sizes) for axis in count.axes.difference(batch)), 1)
    longest = min(-(-entries // 4), (count.bounds or dtypes.INT64)[1])
    return min(round(entries / targets), longest), longest


def _counts_up(index: Node, axis: Axis) -> bool:
    """Whether an index grows by 1 from each element to the next along `axis`."""
    while index.op is Op.ADD and sum(axis in arg.axes for arg in index.args) == 1:
        index = next(arg for arg in index.args if axis in arg.axes)
    return index.op is Op.IOTA and index.into[-1] == axis
