"""From a schedule to the plan that runs it, lowering each kernel on the way."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from opgen.ir.naming import first_free, identifier, readable
from opgen.ir.nodes import Kind, Op
from opgen.ir.plan import Buffer, Chunks, Count, Dot, Launch, Loop, Plan, Size, Sort, Step, ceiling
from opgen.lower import grouped
from opgen.lower.groups import lower_grouped
from opgen.lower.kernels import LoweredKernel
from opgen.lower.parameters import HostTable
from opgen.lower.statements import KernelCode
from opgen.passes import tuning
from opgen.schedule import alternatives
from opgen.schedule.memory import Memory
from opgen.schedule.planner import ChunkLoop, GroupedProduct, PlacedKernel, ScanLoop, Schedule
from opgen.schedule.planner import Step as Scheduled

_VERBS = {
    Op.PAIR_PRODUCT: "sweep",
    Op.PAIR_REDUCE: "sweep",
    Op.SCAN: "scan",
    Op.PREFIX: "scan",
    Op.ARGSORT: "sort",
    Op.TOP_K: "rank",
    Op.SEGMENT_SUM: "scatter",
    Op.PARTIAL: "start",
    Op.REDUCE: "reduce",
}


class PlanWriter:
    """Adds each kernel's code to `kernels`. The largest is named for its `role`, and the others for their job.

    The last `saved` outputs are for the backward. `targets` is as in `Variant.grouped`.
    """

    def __init__(
        self, kernels: list[KernelCode], role: str, schedule: Schedule, saved: int = 0, targets: tuple[int, ...] = ()
    ) -> None:
        self.kernels, self.role, self.schedule = kernels, role, schedule
        count = len(schedule.outputs) - saved
        self.outputs, self.saved = schedule.outputs[:count], schedule.outputs[count:]
        self.overwritten = {output.name: schedule.inputs[number].name for output, number in zip(self.outputs, targets)}
        self.reads = [_reads(step) for step in schedule.steps]
        placed = [step for step in schedule.steps if isinstance(step, PlacedKernel)]
        self.main = max(placed, key=lambda step: len(step.kernel.nodes), default=None)
        stored = {store.memory.name for step in placed for store in step.kernel.stores}
        self.optional = {memory.name for memory in self.saved} & stored.difference(*self.reads)
        self.host = HostTable()
        self.alignments: dict[str, int] = {}
        self.overwrites: dict[str, str] = {}
        blocks = {axis.size for node in schedule.graph.nodes() for axis in node.axes if axis.kind is Kind.BLOCKS}
        self.sizes = {size: Count.of_ceiling(size) for size in sorted(s for s in blocks if isinstance(s, str))}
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
            grouped=grouped.SETS if self.overwritten else 0,
        )

    def _buffers(self, memories: Iterable[Memory]) -> tuple[Buffer, ...]:
        return tuple(
            Buffer(
                m.name,
                m.dtype,
                m.shape,
                m.strided,
                self.alignments.get(m.name, 0),
                m.name in self.optional,
                self.overwrites.get(m.name, ""),
            )
            for m in memories
        )

    def _step(self, number: int) -> Step:
        step = self.schedule.steps[number]
        if isinstance(step, PlacedKernel):
            return self._launch(step, number)
        if isinstance(step, GroupedProduct):
            return self._grouped(step, number)
        if isinstance(step, ScanLoop):
            time, body = (step.scan.time,), PlanWriter(self.kernels, f"{self.role}_step", step.body).plan()
            inputs = tuple((m.name, m.dims.index(time) if time in m.dims else None) for m in step.inputs)
            initial, finals, traces = (tuple(m.name for m in part) for part in (step.initial, step.finals, step.traces))
            return Loop(time[0].size, step.scan.reverse, step.counter, body, initial, inputs, finals, traces)
        if isinstance(step, ChunkLoop):
            return Chunks(step.cuts, step.reverse, PlanWriter(self.kernels, self.role, step.body).plan(), step.arrays)
        if isinstance(step, Sort):
            shapes = {memory.name: memory.shape for memory in self.schedule.temporaries}
            if isinstance(size := shapes[step.order][0], str) and shapes[step.order] != shapes[step.keys]:
                self.sizes[size] = Count.of(shapes[step.keys])
            self._count_entries(shapes[step.keys])
        else:
            self._may_alias(number, [step.result.buffer], ())
        return step

    def _count_entries(self, keys: Sequence[Size]) -> None:
        """Lists the run-time sizes of a scatter's loops and pieces. Its keys end in the axes of one batch's entries."""
        used = {axis.size for node in self.schedule.graph.nodes() for axis in node.axes if not axis.static}
        for factors in (keys[start:] for start in range(len(keys))):
            size = " * ".join(map(str, factors))
            if size in used and len(factors) > 1:
                self.sizes[size] = Count.of(factors)
            pieces = {str(ceiling(size, length)): Count(((size, length),)) for length in tuning.SEGMENT_PIECES}
            self.sizes |= {name: count for name, count in pieces.items() if name in used}

    def _may_alias(self, number: int, writes: Collection[str], in_place: Collection[tuple[str, str]]) -> set[str]:
        """Notes the inputs that a step's outputs must not overwrite, and gives the buffers that may share memory."""
        later = set[str]().union(*self.reads[number + 1 :])
        pairs = {(a.name, b.name) for a in self.outputs if a.name in writes for b in self.schedule.inputs}
        safe = {pair for pair in pairs if pair in in_place and pair[1] not in later}
        self.unsafe |= {pair for pair in pairs - safe if pair[1] in later | self.reads[number]}
        return {buffer for pair in safe for buffer in pair}

    def _reuse_memory(self, number: int, placed: PlacedKernel, in_place: Collection[tuple[str, str]]) -> set[str]:
        """Lets temporaries overwrite those that the kernel reads last. Gives the buffers that then share memory."""
        temporaries, later = set(self.schedule.temporaries), set[str]().union(*self.reads[number + 1 :])
        dying = [
            a.memory for a in placed.kernel.loads.values() if a.memory in temporaries and a.memory.name not in later
        ]
        shared: set[str] = set()
        for new in (store.memory for store in placed.kernel.stores if store.memory in temporaries):
            fitting = (old for old in dying if old[1:] == new[1:] and (new.name, old.name) in in_place)
            if old := next((old for old in fitting if old.name not in shared), None):
                self.overwrites[new.name] = old.name
                shared |= {new.name, old.name}
        return shared

    def _name(self, placed: PlacedKernel) -> str:
        kernel, op = placed.kernel, self.schedule.graph.name
        heavy = next((node for kind in _VERBS for node in kernel.heavy if node.op is kind), None)
        verb = "write" if heavy is None else _VERBS[heavy.op]
        verb = "sum" if heavy and heavy.op in (Op.REDUCE, Op.PARTIAL) and heavy.attr == "sum" else verb
        stores = sorted(kernel.stores, key=lambda store: "float" not in store.memory.dtype)  # masks and ids last
        jobs = [f"{verb}_{store.memory.name.removeprefix(f'{verb}_')}" for store in stores]
        main = placed is self.main and not any(isinstance(step, ChunkLoop) for step in self.schedule.steps)
        main = main and not (kernel.tiles and "backward" in self.role)  # its sweeps are equals
        own = [f"{self.role}_{job}" for job in jobs]
        roles = [*[self.role] * main, "chunked_" * ("chunked" in self.role) + jobs[0], *own]
        return first_free((identifier(f"{op}_{role}") for role in roles), {code.name for code in self.kernels})

    def _grouped(self, step: GroupedProduct, number: int) -> Launch:
        jobs = (f"multiply_{step.result.name}", f"{self.role}_multiply_{step.result.name}")
        names = (identifier(f"{self.schedule.graph.name}_{job}") for job in jobs)
        code, launch, alignments = lower_grouped(step, first_free(names, {k.name for k in self.kernels}), self.host)
        self._align(alignments)
        self._may_alias(number, [step.result.name], ())
        self.kernels.append(code)
        return launch

    def _align(self, alignments: Mapping[str, int]) -> None:
        self.alignments |= {name: max(self.alignments.get(name, 0), need) for name, need in alignments.items()}

    def _launch(self, placed: PlacedKernel, number: int) -> Launch:
        others = (
            [] if self.overwritten else alternatives.find(placed.kernel, placed.placement, placed.order, placed.names)
        )
        versions = [placed, *(dataclasses.replace(placed, kernel=o.kernel, placement=o.placement) for o in others)]
        lowered = [LoweredKernel(version, self.host, self.optional, self.overwritten) for version in versions]
        for each in lowered:
            self._align(each.alignments)
        in_place = set.intersection(*(each.in_place for each in lowered))
        aliased = self._may_alias(number, [store.memory.name for store in placed.kernel.stores], in_place)
        aliased |= self._reuse_memory(number, placed, in_place)
        code, launch = lowered[0].finish(self._name(placed), aliased, self.sizes)
        self.kernels.append(code)
        for other, each in zip(others, lowered[1:]):
            self.sizes |= dict(other.sizes)
            code, instead = each.finish(f"{launch.kernel}_{other.suffix}", aliased, self.sizes)
            code.notes.insert(0, f"The same results as {launch.kernel}, and faster if {readable(other.when, 'rows')}.")
            self.kernels.append(code)
            launch = dataclasses.replace(launch, instead=(*launch.instead, (other.when, instead)))
        return launch


def _reads(step: Scheduled) -> set[str]:
    if isinstance(step, PlacedKernel):
        return {memory.name for memory in step.kernel.reads}
    if isinstance(step, GroupedProduct):
        return {memory.name for memory in step.reads}
    if isinstance(step, ScanLoop):
        return {memory.name for memory in (*step.initial, *step.inputs)}
    if isinstance(step, ChunkLoop):
        return {name for name, _ in step.arrays}
    return {step.left.buffer, step.right.buffer} if isinstance(step, Dot) else {step.keys}
