"""The one way to run a plan: bind it to sizes and layouts once, which gives a list of ready steps, and run those.

A run keeps every number that a kernel may be passed in one list, `values`: each buffer's address in its slot, then
strides, sizes and host values. `arrays` has the array that owns each slot's memory. A buffer is allocated just before
the first step that touches it, and released after the last.
"""

import copy
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from opgen.ir import dtypes
from opgen.ir.plan import ALIGNED, Buffer, Dot, Plan, resolve
from opgen.runtime.arrays import Adapter, Device, Shape, contiguous_strides, is_contiguous
from opgen.runtime.backends import Backend
from opgen.runtime.host_values import HostValues

Values = list[Any]
Scalars = Mapping[str, float]
Run = Callable[[Values, list[Any], Scalars], None]
Allocation = tuple[int, int, Shape, str]  # the slots of the array and of its address, its shape and its dtype


class Layout(NamedTuple):
    """Strides in elements, or None if they are not whole; and a power of two, up to 16, that divides the address."""

    strides: Shape | None
    alignment: int = ALIGNED


class Copy(NamedTuple):
    """A copy that the array library makes, as an item of `Ready.work`."""

    bytes: int


class Ready(NamedTuple):
    """A bound step. `work` lists its launches and library calls, each with how often it is made."""

    run: Run
    work: Sequence[tuple[int, Any]]
    transient: int = 0  # the most bytes that it holds while it runs
    body: "BoundPlan | None" = None  # of a loop


class Site(NamedTuple):
    """Where a plan runs. `binders` has what binds each kind of step; that gives None if the step has nothing to do."""

    backend: Backend
    adapter: Adapter
    device: Device
    binders: Mapping[type, Callable[[Any, "BoundPlan"], Ready | None]]


def fits(buffer: Buffer, shape: Shape, layout: Layout) -> bool:
    """Whether the kernels can take an array where it is."""
    strides = layout.strides
    if strides is None or layout.alignment % max(buffer.alignment, 1):
        return False
    if not buffer.alignment or is_contiguous(shape, strides):  # a copy would have these very strides
        return True
    if not buffer.strided:
        return False
    unit = buffer.alignment // dtypes.itemsize(buffer.dtype)
    unit_last = not shape or strides[-1] == 1 or shape[-1] == 1
    return unit_last and not any(stride % unit and size > 1 for stride, size in zip(strides[:-1], shape))


class BoundPlan:
    """`given` has the layout of each input, and of each output that the caller provides.

    With `save`, the saved values are kept. An output in `staged` is computed elsewhere and then copied to its place.
    With `resident`, nothing is allocated or released during a run: the caller does so once, for many runs.
    The inputs that are `invariant` stay the same through those runs, and the caller runs `prologue` before the first.
    """

    def __init__(
        self,
        plan: Plan,
        site: Site,
        sizes: Mapping[str, int],
        given: Mapping[str, Layout],
        *,
        save: bool = False,
        staged: Collection[str] = (),
        resident: bool = False,
        invariant: Collection[str] = (),
    ) -> None:
        self.plan, self.site, self.sizes = plan, site, plan.all_sizes(sizes)
        self.buffers = {b.name: b for b in (*plan.inputs, *plan.outputs, *plan.saved, *plan.temporaries)}
        self.shapes = {name: tuple(resolve(size, self.sizes) for size in b.shape) for name, b in self.buffers.items()}
        self.layouts = {name: Layout(contiguous_strides(_padded(shape))) for name, shape in self.shapes.items()}
        # The caller's arrays have the first slots. A step finds a buffer elsewhere if it works on a copy.
        self.slots = {name: slot for slot, name in enumerate(self.buffers)}
        self.results = [self.slots[buffer.name] for buffer in plan.outputs + (plan.saved if save else ())]
        self.null = {buffer.name for buffer in plan.saved if buffer.optional and not save}
        self._template: Values = [0] * len(self.slots)
        self._allocations: dict[int, list[Allocation]] = {}  # by the slot of the address
        self.host = HostValues(plan.host, self.sizes)
        self.first_host_value = len(self._template)
        self._template += [0] * len(plan.host)
        self._last: tuple[Sequence[object], Values] = ((object(),), [])

        self.invariant, self.prologue = invariant, list[Ready]()
        touched = {name for step in plan.steps for name in step.buffers}
        before, after = self._place(given, staged, touched)
        self.copies_inputs = bool(before)
        self.resident: list[Allocation] = []
        self.workspace = self._library_workspace()
        bound = [(ready, step.buffers) for step in plan.steps if (ready := site.binders[type(step)](step, self))]
        self._schedule([*before, *bound, *after], resident)

    def constant(self, value: Any) -> int:
        """A new slot that holds a value."""
        self._template.append(value)
        return len(self._template) - 1

    def bytes(self, name: str) -> int:
        return math.prod(self.shapes[name]) * dtypes.itemsize(self.buffers[name].dtype)

    def _library_workspace(self) -> int:
        """The slot of the memory that the matrix library works in. It is held throughout a run, and not counted."""
        slot, backend = self.constant(0), self.site.backend
        if any(isinstance(step, Dot) for step in self.plan.steps) and (
            size := backend.workspace_bytes(self.site.device)
        ):
            self.resident.append((slot, slot, (size,), "uint8"))
        return slot

    def _place(
        self, given: Mapping[str, Layout], staged: Collection[str], touched: Collection[str]
    ) -> tuple[list[tuple[Ready, Sequence[str]]], list[tuple[Ready, Sequence[str]]]]:
        """Decides where each buffer lies. Gives the copies to make before the steps, and those to make after them."""
        before: list[tuple[Ready, Sequence[str]]] = []
        after: list[tuple[Ready, Sequence[str]]] = []
        inputs = {buffer.name for buffer in self.plan.inputs}
        for name, buffer in self.buffers.items():
            slot, shape = self.slots[name], self.shapes[name]
            if name in self.null or (name in inputs and name not in touched):
                continue
            if 0 in shape:  # a kernel may read the first element of an empty axis, and discard it
                empty = [(slot, slot, shape, buffer.dtype)] * (name not in inputs)
                self._allocations[slot] = [*empty, (self.constant(0), slot, _padded(shape), buffer.dtype)]
            elif buffer.overwrites:
                self.slots[name] = self.slots[buffer.overwrites]
            elif name not in given and name not in inputs:
                self._allocations[slot] = [(slot, slot, shape, buffer.dtype)]
            elif fits(buffer, shape, given.get(name, self.layouts[name])) and name not in staged:
                self.layouts[name] = given.get(name, self.layouts[name])
            else:
                self.slots[name] = twin = self.constant(0)
                self._allocations[twin] = [(twin, twin, shape, buffer.dtype)]
                ready = self._copy(name, slot, given[name], name in inputs)
                if name in self.invariant:
                    self.prologue.append(ready)
                else:
                    (before if name in inputs else after).append((ready, [name]))
        return before, after

    def _copy(self, name: str, slot: int, layout: Layout, inward: bool) -> Ready:
        adapter, shape, twin = self.site.adapter, self.shapes[name], self.slots[name]

        def run(values: Values, arrays: list[Any], _: Scalars) -> None:
            theirs = arrays[slot]
            if layout.strides is not None:
                theirs = adapter.view(theirs, values[slot], shape, layout.strides)
            adapter.copy_into(*(arrays[twin], theirs)[:: 1 if inward else -1])

        return Ready(run, [(1, Copy(self.bytes(name)))])

    def _schedule(self, steps: Sequence[tuple[Ready, Sequence[str]]], resident: bool) -> None:
        """Sets `steps`, and what a run holds: `peak` leaves out the outputs, and `largest` is the largest buffer."""
        first, last = dict[int, int](), dict[int, int]()
        for number, (_, names) in enumerate(steps):
            for slot in map(self.slots.__getitem__, names):
                first.setdefault(slot, number)
                last[slot] = number
        own = {self.slots[name]: name for name in reversed(self.buffers) if self.slots[name] in self._allocations}
        outputs = set(self.results[: len(self.plan.outputs)])
        sizes = {slot: self.bytes(name) * (slot not in outputs) for slot, name in own.items()}
        self.output_bytes = sum(self.bytes(own[slot]) for slot in outputs.intersection(own))
        self.bodies = [ready.body for ready, _ in steps if ready.body]
        self.largest: tuple[int, str] = max([(0, ""), *((self.bytes(n), n) for n in own.values())])
        self.largest = max([self.largest, *(body.largest for body in self.bodies)])
        always = [slot for slot in own if resident or (slot in self.results and slot not in first)]
        self.resident += [allocation for slot in always for allocation in self._allocations[slot]]
        self.work = [item for ready, _ in steps for item in ready.work]
        self.steps: list[tuple[list[Allocation], Run, list[int]]] = []
        self.peak = held = sum(sizes[slot] for slot in always)
        for number, (ready, _) in enumerate(steps):
            born = [slot for slot in own if first.get(slot) == number and slot not in always]
            dying = [slot for slot in own if last.get(slot) == number and slot not in (*always, *self.results)]
            self.steps.append(([a for slot in born for a in self._allocations[slot]], ready.run, dying))
            held += sum(sizes[slot] for slot in born)
            self.peak = max(self.peak, held + ready.transient)
            held -= sum(sizes[slot] for slot in dying)

    def with_shapes(self, shapes: Sequence[Shape]) -> "BoundPlan":
        """The same plan, allocating its outputs with these shapes, which have as many elements as their own."""
        wanted = dict(zip(self.results, shapes))

        def reshaped(allocations: list[Allocation]) -> list[Allocation]:
            return [(array, address, wanted.get(array, shape), dtype) for array, address, shape, dtype in allocations]

        twin = copy.copy(self)
        twin.resident = reshaped(self.resident)
        twin.steps = [(reshaped(allocations), run, dying) for allocations, run, dying in self.steps]
        return twin

    def template(self, scalars: Scalars) -> Values:
        """The values of a run with these scalars, but for the addresses."""
        values = self._template.copy()
        values[self.first_host_value : self.first_host_value + len(self.plan.host)] = self.host(scalars)
        return values

    def start(self, scalars: Scalars) -> tuple[Values, list[Any]]:
        """The two lists of a new run. Its caller fills in the slots of the arrays that it gives."""
        given, (last, template) = tuple(scalars.values()), self._last
        if len(given) != len(last) or not all(map(operator.is_, given, last)):
            self._last = given, (template := self.template(scalars))
        values, arrays = template.copy(), [None] * len(template)
        if self.resident:
            self.allocate(self.resident, values, arrays)
        return values, arrays

    def allocate(self, allocations: Sequence[Allocation], values: Values, arrays: list[Any]) -> None:
        adapter, device = self.site.adapter, self.site.device
        for array_slot, address_slot, shape, dtype in allocations:
            arrays[array_slot] = array = adapter.empty(shape, dtype, device)
            values[address_slot] = adapter.address(array)

    def execute(self, values: Values, arrays: list[Any], scalars: Scalars) -> None:
        for allocations, run, dying in self.steps:
            if allocations:
                self.allocate(allocations, values, arrays)
            run(values, arrays, scalars)
            for slot in dying:
                arrays[slot] = None

    def run(self, given: Sequence[Any], addresses: Sequence[int], scalars: Scalars) -> list[Any]:
        """The outputs, then the saved values. `given` are the inputs, and then an array or None for some results."""
        values, arrays = self.start(scalars)
        for slot, array in enumerate(given):
            if array is not None and arrays[slot] is None:
                arrays[slot], values[slot] = array, values[slot] or addresses[slot]
        self.execute(values, arrays, scalars)
        return [arrays[slot] for slot in self.results]


def _padded(shape: Shape) -> Shape:
    return tuple(max(size, 1) for size in shape)
