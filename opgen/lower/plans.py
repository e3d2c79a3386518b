"""From the schedules of a forward and a backward to the plans that run them, lowering each kernel on the way."""

from collections.abc import Collection, Iterable

from opgen.emit.identifiers import Namer
from opgen.emit.text import KernelText, Text, describe, parameter_list
from opgen.ir.plan import Buffer, Count, Dot, Launch, Loop, Plan, Program, Sort, Step
from opgen.lower import dense, grouped
from opgen.lower.expressions import STORED, Expr
from opgen.lower.frame import Frame
from opgen.lower.lowering import Lowering
from opgen.lower.parameters import HostTable, Parameter, Parameters
from opgen.lower.statements import prune
from opgen.schedule import tuning
from opgen.schedule.memory import Memory
from opgen.schedule.planner import PlacedKernel, ScanLoop, Schedule


def emit(name: str, forward: Schedule, saved: int, backward: Schedule | None, targets: tuple[int, ...] = ()) -> Program:
    """The last `saved` outputs of the forward are for the backward. `targets` is as in `Variant.grouped`."""
    text = Text(name)
    first = _PlanWriter(text, "forward", forward, saved, targets).plan()
    second = _PlanWriter(text, "backward", backward).plan() if backward else None
    return Program(name, text.render(), first, second)


class _PlanWriter:
    def __init__(
        self, text: Text, role: str, schedule: Schedule, saved: int = 0, targets: tuple[int, ...] = ()
    ) -> None:
        self.text, self.role, self.schedule, self.targets = text, role, schedule, targets
        count = len(schedule.outputs) - saved
        self.outputs, self.saved = schedule.outputs[:count], schedule.outputs[count:]
        self.reads = [_reads(step) for step in schedule.steps]
        stored = {
            s.memory.name for step in schedule.steps if isinstance(step, PlacedKernel) for s in step.kernel.stores
        }
        self.optional = {memory.name for memory in self.saved} & stored.difference(*self.reads)
        self.host = HostTable()
        self.alignments: dict[str, int] = {}
        self.sizes: dict[str, Count] = {}
        self.unsafe: set[tuple[str, str]] = set()

    def plan(self) -> Plan:
        steps = tuple(map(self._step, range(len(self.schedule.steps))))
        return Plan(
            inputs=self._buffers(self.schedule.inputs),
            outputs=self._buffers(self.outputs),
            saved=self._buffers(self.saved),
            temporaries=self._buffers(self.schedule.temporaries),
            sizes=tuple(self.sizes.items()),
            host=tuple(self.host.values),
            steps=steps,
            unsafe_in_place=tuple(sorted(self.unsafe)),
            grouped=grouped.SETS if self.targets else 0,
        )

    def _buffers(self, memories: Iterable[Memory]) -> tuple[Buffer, ...]:
        return tuple(
            Buffer(m.name, m.dtype, m.shape, m.strided, self.alignments.get(m.name, 0), m.name in self.optional)
            for m in memories
        )

    def _step(self, number: int) -> Step:
        step = self.schedule.steps[number]
        if isinstance(step, PlacedKernel):
            return self._launch(step, number)
        if isinstance(step, ScanLoop):
            time, body = (step.scan.time,), _PlanWriter(self.text, f"{self.role}_step", step.body).plan()
            inputs = tuple((m.name, m.dims.index(time) if time in m.dims else None) for m in step.inputs)
            initial, finals, traces = (tuple(m.name for m in part) for part in (step.initial, step.finals, step.traces))
            return Loop(time[0].size, step.scan.reverse, step.counter, body, initial, inputs, finals, traces)
        if isinstance(step, Sort):
            shapes = {memory.name: memory.shape for memory in self.schedule.temporaries}
            if isinstance(size := shapes[step.order][0], str):
                self.sizes[size] = Count(tuple((factor, 1) for factor in shapes[step.keys]))
        else:
            self._may_alias(number, [step.result.buffer], ())
        return step

    def _may_alias(self, number: int, writes: Collection[str], in_place: Collection[tuple[str, str]]) -> set[str]:
        """Notes the inputs that a step's outputs must not overwrite, and gives the buffers that may share memory."""
        later = set[str]().union(*self.reads[number + 1 :])
        pairs = {(a.name, b.name) for a in self.outputs if a.name in writes for b in self.schedule.inputs}
        safe = {pair for pair in pairs if pair in in_place and pair[1] not in later}
        self.unsafe |= {pair for pair in pairs - safe if pair[1] in later | self.reads[number]}
        return {buffer for pair in safe for buffer in pair}

    def _grid(self, frame: Frame) -> tuple[Count, ...]:
        placement, roles = frame.placement, frame.roles
        rows = frame.count(roles.rows, placement.rows_per_block)
        if roles.parts is None:
            return (rows,)
        share = placement.tiles_per_block // placement.rows_per_block * placement.turns
        self.sizes.setdefault(str(roles.parts.size), frame.count(roles.spread, share, placement.most_parts))
        parts = Count(((roles.parts.size, 1),))
        return (parts, rows) if roles.rows else (parts,)

    def _launch(self, placed: PlacedKernel, number: int) -> Launch:
        kernel, placement, names = placed.kernel, placed.placement, self.schedule.graph.names
        name = self.text.kernel_name(self.role)
        namer = Namer([name, *grouped.NAMES * bool(self.targets)])
        parameters = Parameters(namer, self.host, names)
        frame = Frame(placement, self.schedule.order, namer, parameters)
        joinable = dense.joinable(kernel, placement)
        if joinable and kernel.is_repeated() and frame.places[joinable[-1]].vector > 1:
            lowering = dense.Copies(kernel, frame, joinable, names, self.optional).lower()
        else:
            lowering = Lowering(kernel, frame, names, self.optional)
            lowering.lower(Expr("block" if self.targets else "blockIdx.x", "int"))
        used: set[str] = set()
        body = prune(frame.scopes[0].body, used)
        for buffer, alignment in lowering.alignments.items():
            self.alignments[buffer] = max(self.alignments.get(buffer, 0), alignment)

        writes = tuple(store.memory.name for store in kernel.stores)
        aliased = self._may_alias(number, writes, lowering.in_place)
        if placement.lean:  # with __restrict__, the CUDA compiler would move these loads out of the loop again
            aliased |= {access.memory.name for access in kernel.loads.values() if not frame.loops_of(access.axes)}
        declared = [_qualified(parameter, writes, aliased) for parameter in parameters.used(used)]
        arguments = tuple(parameter.argument for parameter in declared)
        shared = placement.parked_bytes
        grid, joins = self._grid(frame), tuple(str(axis.size) for axis in joinable)
        notes = (*placement.describe(), *["rows with no gaps are passed as one long row"] * bool(joins))
        launch = Launch(name, grid, placement.block, arguments, writes, notes, shared, joins)
        header = describe(launch, declared, self.sizes, self.alignments, self.optional)
        table: list[str] = []
        if self.targets:
            overwritten = {output.name: self.schedule.inputs[n].name for output, n in zip(self.outputs, self.targets)}
            table, declared, body = grouped.wrap(name, declared, body, overwritten)
        bounds = f"{placement.block}, 1" if _roomy(placed) else str(placement.block)
        used.add(STORED[self.schedule.graph.compute])  # which a literal has, and does not spell
        self.text.add(KernelText(name, bounds, header, table, parameter_list(declared), body), used)
        return launch


def _roomy(placed: PlacedKernel) -> bool:
    kernel, placement = placed.kernel, placed.placement
    streams = sum(placement.wide in load.axes for load in kernel.loads) if placement.stage and not kernel.heavy else 0
    return placement.resident or tuning.crowded(placement.pressure, placement.tile_bits > 5, streams)


def _reads(step: PlacedKernel | Dot | Sort | ScanLoop) -> set[str]:
    if isinstance(step, PlacedKernel):
        return {access.memory.name for access in step.kernel.loads.values()}
    if isinstance(step, ScanLoop):
        return {memory.name for memory in step.inputs}
    return {step.left.buffer, step.right.buffer} if isinstance(step, Dot) else set()


def _qualified(parameter: Parameter, writes: Collection[str], aliased: Collection[str]) -> Parameter:
    if parameter.argument.kind != "pointer":
        return parameter
    const, restrict = parameter.argument.name not in writes, parameter.argument.name not in aliased
    return parameter._replace(type="const " * const + parameter.type + " __restrict__" * restrict)
