"""From a graph to its schedule: buffers, and the kernels and library calls that fill them, in order."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opgen.errors import SpecError
from opgen.ir import build
from opgen.ir.graph import Graph, Names, count_uses, substitute
from opgen.ir.naming import candidates
from opgen.ir.nodes import GROUPED, Axis, Node, Op, Scan, walk
from opgen.ir.plan import Cut, Dot, Sort
from opgen.ir.printer import formula
from opgen.passes.order import AxisOrder, dot_layouts
from opgen.passes.pairs import Sizes
from opgen.passes.prepare import prepare
from opgen.schedule import fragments, library
from opgen.schedule.kernel import Kernel
from opgen.schedule.memory import Access, Memory, Store, buffer_for, unique
from opgen.schedule.operands import access_of, copy_operands
from opgen.schedule.partition import Group, Task, find_anchors, partition, producer
from opgen.schedule.placement import Placement
from opgen.schedule.placer import place
from opgen.schedule.roles import Roles
from opgen.schedule.rotation import as_dot, rotate


@dataclass(frozen=True)
class PlacedKernel:
    kernel: Kernel
    placement: Placement
    order: AxisOrder
    names: Names


@dataclass(frozen=True)
class GroupedProduct:
    """`sorted` has the entries' order, and where each group begins and ends in it."""

    node: Node
    operands: tuple[Access, ...]
    sorted: tuple[Memory, ...]
    result: Memory
    placement: Placement
    order: AxisOrder
    names: Names

    @property
    def reads(self) -> list[Memory]:
        return [*(access.memory for access in self.operands), *self.sorted]

    def __str__(self) -> str:
        return f"grouped product: {', '.join(memory.name for memory in self.reads)} -> {self.result.name}"


@dataclass(frozen=True)
class ScanLoop:
    scan: Scan
    counter: str
    body: "Schedule"
    initial: tuple[Memory, ...]
    inputs: tuple[Memory, ...]
    finals: tuple[Memory, ...]
    traces: tuple[Memory, ...]


@dataclass(frozen=True)
class ChunkLoop:
    cuts: tuple[Cut, ...]
    reverse: bool
    body: "Schedule"
    arrays: tuple[tuple[str, tuple[int | None, ...]], ...]


Step = PlacedKernel | GroupedProduct | Dot | Sort | ScanLoop | ChunkLoop


@dataclass(frozen=True)
class Setting:
    """What, beside a graph, decides its schedule."""

    strided: frozenset[str]  # the ports whose arrays may have gaps
    batch_invariant: bool  # no library chooses the order of a sum
    order: AxisOrder | None = None  # by default, that of the graph's own ports
    accumulators: Mapping[str, str] = field(default_factory=dict)  # outputs, each with the input that it updates
    # The axes of values that another graph computes too. Such a sum gets a kernel of its own, and so the same bits.
    recomputed: tuple[frozenset[Axis], ...] = ()


@dataclass
class Schedule:
    graph: Graph
    inputs: list[Memory]
    outputs: list[Memory]
    temporaries: list[Memory] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for step in self.steps:
            if isinstance(step, PlacedKernel):
                reads = dict.fromkeys(memory.name for memory in step.kernel.reads)
                lines += [f"kernel: {', '.join(reads)} -> {', '.join(s.memory.name for s in step.kernel.stores)}"]
                lines += [f"    {line}" for line in step.placement.describe()]
            elif isinstance(step, ScanLoop | ChunkLoop):
                over = step.scan.time if isinstance(step, ScanLoop) else ", ".join(cut.length for cut in step.cuts)
                lines += [f"loop over {over}:", *(f"    {line}" for line in str(step.body).splitlines())]
            else:
                lines += [str(step)]
        return "\n".join(lines)


def schedule(graph: Graph, setting: Setting, taken: set[str] | None = None) -> Schedule:
    """The names of the temporaries join those that are `taken`."""
    planner = _Planner(graph, setting, set(taken or ()))
    for loop in reversed([] if setting.batch_invariant else list(planner.loops)):  # a later one may read an earlier one
        if loop in planner.loops and (rotated := rotate(loop, planner.results[loop], graph.names)):
            graph = dataclasses.replace(graph, values=substitute(graph.values, rotated, graph.names))
            planner = _Planner(graph, setting, set(taken or ()))
    found = planner.plan()
    if taken is not None:
        taken |= planner.taken
    return found


def _under_own_names(store: Store) -> Store:
    """A value that is only renamed on its way out is stored by the kernel that computes it."""
    memory, value = store
    if value.op is not Op.LOOKUP or value.args[0].op is Op.INPUT:
        return store
    source, old = value.args[0], dict(zip(map(build.direct_axis, value.args[1:]), value.over))
    if len(old) < len(value.over) or any(not new or new in source.axes or new.size != old[new].size for new in old):
        return store
    if not set(old.values()).isdisjoint(memory.axes):
        return store
    return Store(memory._replace(dims=tuple(tuple(old.get(a, a) for a in dim) for dim in memory.dims)), source)


class _Planner:
    def __init__(self, graph: Graph, setting: Setting, taken: set[str]) -> None:
        self.setting, self.order = setting, setting.order or AxisOrder(graph)
        inputs, outputs = (
            [Memory.of(p, strided=p.name in setting.strided) for p in ports] for ports in (graph.inputs, graph.outputs)
        )
        by_name = {memory.name: memory for memory in inputs}
        graph, self.layouts = copy_operands(graph, by_name, self.order)
        self.graph, self.schedule = graph, Schedule(graph, inputs, outputs)
        self.taken = taken | {port.name for port in graph.inputs + graph.outputs}
        stores = (Store(*pair) for pair in zip(self.schedule.outputs, graph.values) if 0 not in pair[0].shape)
        self.stores = list(map(_under_own_names, stores))
        self.nodes = walk(store.value for store in self.stores)
        self.homes = {node: by_name[node.attr[0]] for node in self.nodes if node.op is Op.INPUT}
        self.results: dict[Node, list[Node]] = {}  # of each scan
        for node in self.nodes:
            if node.op in (Op.TRACE, Op.FINAL):
                self.results.setdefault(node.args[0], []).append(node)

        self.anchors = find_anchors([store.value for store in self.stores], Sizes(graph)) | set(self.layouts)
        self.uses = count_uses(store.value for store in self.stores)
        self.accumulating: set[Node] = set()  # the products that add to an output
        self.loops = {node: self._carries(node) for node in self.results if not self._fits_one_kernel(node)}

    def plan(self) -> Schedule:
        self.calls = {
            node: self._operands(node)
            for node in self.nodes
            if node.op in (Op.DOT, Op.SORT, *GROUPED) or node in self.loops
        }
        self.inits = {**self.loops, **{node: [self._keys(node)] for node in self.calls if node.op is Op.SORT}}
        self.anchors |= {node for operands in self.calls.values() for node in operands if node.op is not Op.INPUT}
        self.kept: set[Node] = set()  # anchors whose home is an output
        stores = [store for store in self.stores if not self._adopt(store)]

        self.reads: dict[Task, list[Node]] = {}
        self.needs: dict[Task, list[Task]] = {}
        wanted: list[Task] = [*(producer(node) for node in self.nodes if node in self.kept), *stores]
        self.needs = {task: self.needs[task] for task in walk(wanted, self._needs)}
        self.numbers = {task: number for number, task in enumerate(self.needs)}
        self.readers: dict[Node, set[Task]] = {}
        for task in self.needs:
            for value in self.reads[task]:
                self.readers.setdefault(value, set()).add(task)
        self.placed: dict[Group, PlacedKernel | None] = {}
        for group in partition(self.needs, self.reads, lambda task: task not in self.calls, self._shape):
            self._add_step(group)
        return self.schedule

    def _temporary(self, names: Sequence[str], memory: Memory) -> Memory:
        return memory._replace(name=unique(names, self.taken))

    def _home(self, value: Node) -> Memory:
        if value not in self.homes:
            memory = buffer_for(value, self.order)
            if value in self.layouts or value.op in GROUPED:
                memory = memory._replace(dims=tuple((axis,) for axis in self.layouts.get(value, value.into)))
            elif value.op is Op.DOT:
                memory = memory._replace(dims=tuple((axis,) for axis in dot_layouts(value, self.order)[0]))
            elif value.op in (Op.SORT, Op.RUN):
                memory = Memory("", "int64", tuple((axis,) for axis in value.into))
            else:  # a loop's step should find its part in one piece
                times = [loop.over for loop in self.loops if value in self.calls[loop] or value in self.results[loop]]
                memory = memory._replace(dims=tuple(sorted(memory.dims, key=lambda dim: dim not in times)))
            self.homes[value] = self._temporary(candidates(value, self.graph.names), memory)
        return self.homes[value]

    def _adopt(self, store: Store) -> bool:
        """Lets an anchor live in the output that it is, if nothing is lost or rearranged on the way."""
        memory, value = store
        adds = value.op is Op.ADD and value.args[1].op is Op.DOT and self.uses[value.args[1]] == 1 == self.uses[value]
        if (
            adds
            and value.args[0].op is Op.INPUT
            and self.setting.accumulators.get(memory.name) == value.args[0].attr[0]
        ):
            self.accumulating |= {value.args[1]} if self._adopt(Store(memory, value.args[1])) else set()
            return value.args[1] in self.accumulating
        dtypes = {value.dtype, build.storage(value)}
        if value.op is Op.DOT:
            dims = (tuple(axis for axis in dim if axis.size != 1 or axis in value.axes) for dim in memory.dims)
            memory = memory._replace(dims=tuple(filter(None, dims)))
            operands = set(map(build.storage, value.args))
            dtypes |= (
                operands if len(operands) == self.uses[value] == 1 else set()
            )  # the library rounds as a store would
        dtypes |= {value.attr.precision.operands} if value.op in GROUPED and self.uses[value] == 1 else set()
        exact = memory.dtype in dtypes and set(memory.axes) == value.axes
        if value not in self.anchors or value in self.kept or not exact or producer(value) in self.loops:
            return False
        if value.op is Op.DOT and memory.axes not in dot_layouts(value, self.order):
            return False
        if self.layouts.get(value, value.into if value.op in GROUPED else memory.axes) != memory.axes:
            return False
        self.homes[value] = memory
        self.kept.add(value)
        return True

    def _fits_one_kernel(self, loop: Node) -> bool:
        stores = [Store(buffer_for(result, self.order), result) for result in self.results[loop]]

        def source(node: Node) -> Memory | None:
            outside = node in self.anchors and producer(node) is not loop
            return self.homes.get(node) or (buffer_for(node, self.order) if outside else None)

        return place(Kernel(stores, source), self.order, alone=True) is not None

    def _carries(self, loop: Node) -> list[Store]:
        scan, stores = Scan.of(loop), []
        for hole, start in zip(scan.holes, scan.initial):
            dims = tuple((axis,) for axis in self.order(hole.axes - {scan.time}))
            names = [f"{name}_carry" for name in candidates(hole, self.graph.names)]
            stores.append(Store(self._temporary(names, Memory("", hole.dtype, dims)), start))
        return stores

    def _traces(self, loop: Node) -> list[Node]:
        return [result for result in self.results[loop] if result.op is Op.TRACE]

    def _operands(self, call: Node) -> list[Node]:
        """The values that a library call needs in memory."""
        if call.op is Op.SCAN:
            return library.loop_operands(call, self._traces(call))
        if call.op in GROUPED:
            return [*(arg.args[0] if arg.op is Op.LOOKUP else arg for arg in call.args[:2]), *call.args[2:]]
        return [library.viewed(arg)[0] for arg in call.args] if call.op is Op.DOT else []

    def _keys(self, sort: Node) -> Store:
        memory = Memory("", "int64", tuple((axis,) for axis in sort.over))
        return Store(self._temporary(("keys", "other_keys"), memory), sort.args[0])

    def _needs(self, task: Task) -> list[Task]:
        earlier: list[Task] = []
        if isinstance(task, Node) and task in self.calls:
            values = self.calls[task]
            earlier += self.inits.get(task, [])
        else:
            starts = (
                [task.value]
                if isinstance(task, Store)
                else [*task.args, *(t.args[1] for t in self.results.get(task, ()) if t.op is Op.TRACE)]
            )
            reached = walk(starts, lambda node: () if node in self.anchors else node.args)
            values = [node for node in reached if node in self.anchors or node.op is Op.INPUT]
        self.reads[task] = values
        self.needs[task] = list(dict.fromkeys([*earlier, *(producer(v) for v in values if v.op is not Op.INPUT)]))
        return self.needs[task]

    def _placed(self, group: Group) -> PlacedKernel | None:
        if group not in self.placed:
            stores = []
            for task in sorted(group, key=self.numbers.__getitem__):
                if isinstance(task, Store):
                    stores.append(task)
                    continue
                for value in self.results.get(task, [task]):
                    if value in self.kept or not self.readers.get(value, group) <= group:
                        stores.append(Store(self._home(value), value))

            def source(node: Node) -> Memory | None:
                outside = node.op is Op.INPUT or (node in self.anchors and producer(node) not in group)
                return self._home(node) if outside else None

            kernel = Kernel(stores, source)
            sums = (node for node in kernel.heavy if node.op is Op.REDUCE and node.attr in ("sum", "prod"))
            apart = len(group) > 1 and any(axes <= node.axes for node in sums for axes in self.setting.recomputed)
            placer = fragments.place if kernel.tiles else place
            placement = None if apart else placer(kernel, self.order, alone=len(group) == 1)
            self.placed[group] = PlacedKernel(kernel, placement, self.order, self.graph.names) if placement else None
        return self.placed[group]

    def _shape(self, group: Group) -> Roles | None:
        placed = self._placed(group)
        return placed.placement.roles if placed else None

    def _add_step(self, group: Group) -> None:
        task = next(iter(group))
        step: Step | None
        written: Sequence[Memory]
        if isinstance(task, Store) or task not in self.calls:
            step = self._placed(group)
            if step is None:
                node = task.value if isinstance(task, Store) else task
                raise SpecError(
                    f"{self.graph.location}: {formula(node, self.graph.names)[:200]} needs more of a row at once than "
                    "a block of threads can hold. Make its axes shorter, or split it into several ops."
                )
            written = [store.memory for store in step.kernel.stores]
        elif task.op is Op.DOT:
            written = [self._home(task)]
            step = library.dot_step(task, self.homes, accumulate=task in self.accumulating)
        elif task.op in GROUPED:
            written, homes = [self._home(task)], [self._home(node) for node in self.calls[task]]
            operands, placement = tuple(map(access_of, task.args[:2], homes)), fragments.place_grouped(task)
            step = GroupedProduct(task, operands, tuple(homes[2:]), written[0], placement, self.order, self.graph.names)
        elif task.op is Op.SORT:
            written = [self._home(node) for node in (task, *build.runs(task))]
            step = Sort(self.inits[task][0].memory.name, *(memory.name for memory in written))
        else:
            step = self._loop(task)
            written = step.finals + step.traces
        self.schedule.steps.append(step)
        outputs = {memory.name for memory in self.schedule.outputs}
        self.schedule.temporaries += [memory for memory in written if memory.name not in outputs]

    def _loop(self, loop: Node) -> ScanLoop:
        traces, starts = self._traces(loop), tuple(store.memory for store in self.loops[loop])
        homes = {node: self._home(node) for node in (*traces, *self.calls[loop])}
        counter = f"{starts[0].name}.step"
        body = library.loop_body(self.graph, loop, traces, starts, homes, counter)

        invariant = self.setting.batch_invariant
        body = prepare(body.rewrite(as_dot, body.names), batch_invariant=invariant)
        inner = schedule(body, Setting(frozenset(port.name for port in body.inputs), invariant))
        finals = tuple(self._home(build.final(loop, number)) for number in range(len(starts)))
        inputs = tuple(homes[node] for node in self.calls[loop])
        return ScanLoop(Scan.of(loop), counter, inner, starts, inputs, finals, tuple(homes[trace] for trace in traces))
