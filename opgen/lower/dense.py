"""Elementwise kernels over rows of run-time width, which a launch passes as one long row where they lie with no gaps.

Vectors and threads then run on across the ends of short or odd rows.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping

from opgen.emit.identifiers import Namer
from opgen.ir import dtypes
from opgen.ir.nodes import Axes, Node
from opgen.lower import expressions as cpp
from opgen.lower.expressions import Expr
from opgen.lower.frame import Frame
from opgen.lower.lowering import Lowering
from opgen.lower.statements import Comment, Do, If, Loop, Statement
from opgen.schedule import tuning
from opgen.schedule.kernel import Kernel
from opgen.schedule.placement import Place, Placement


def joinable(kernel: Kernel, placement: Placement) -> Axes:
    """The axes that may be passed as one, outermost first; or none."""
    if not kernel.ignores_positions():
        return ()
    memory = next(access.memory for access in kernel.accesses() if access.memory.dims)
    axes = memory.axes
    own_sizes = len({axis.size for axis in axes if not axis.static}) == len(axes) == len(memory.dims)
    return axes if len(axes) > 1 and own_sizes and axes[-1] == placement.wide else ()


class Copies:
    """Lowers a short, joinable kernel three times: for whole blocks of a long row, for a vector, and for any element.

    Only the first is unrolled, since the others would double the compile time and the registers. A block has the same
    elements in all three, so each can choose for itself.
    """

    def __init__(
        self, kernel: Kernel, frame: Frame, axes: Axes, names: Mapping[Node, str], optional: Collection[str]
    ) -> None:
        self.kernel, self.frame, self.axes, self.names, self.optional = kernel, frame, axes, names, optional
        self.axis, self.place = axes[-1], frame.places[axes[-1]]
        self.arrays = list(dict.fromkeys(access for access in kernel.accesses() if access.memory.dims))

    def lower(self) -> Lowering:
        """Fills the frame. Gives the lowering of the copy that takes any arrays."""
        place, frame = self.place, self.frame
        whole_blocks = frame.parameters.whole_blocks(place.registers * frame.placement.block)
        run = self._find_run()
        left, lane = run.left[self.axis], run.let("lane", run.lane(place.lanes, 0))
        pointers = ", ".join(frame.parameters.pointer(array.memory).text for array in self.arrays)
        whole = Expr(f"aligned({pointers}) ? {left} / {place.vector} * {place.vector} : 0", "int")
        vectors_end, done = run.let("vectors_end", whole), Expr(frame.namer("done"), "int")
        run.end_phase(f"Go to the run of up to {place.span} elements that {place.lanes} threads share")
        outer_names = set(frame.namer.taken)

        def loop(copy: Frame, start: Expr, stop: Expr) -> tuple[Lowering, Loop]:
            copy.firsts[self.axis], copy.left[self.axis] = done, cpp.infix(left, "-", done, cpp.SUM)
            step, body = str(copy.places[self.axis].span), copy.scopes[0].body
            return self._compute(copy), Loop("int", done.text, start.text, stop.text, step, "ROLLED", body)

        # First, since it declares the last parameters, and the other copies' names must avoid those.
        loaded = sum(dtypes.itemsize(a.memory.dtype) for a in self.kernel.loads.values() if a.memory.dims)
        singly = self._variant(Place(steps=tuning.single_elements(loaded), lanes=place.lanes), frame.namer)
        lowering, elements = loop(singly, cpp.plus(vectors_end, lane), left)
        one_vector = self._variant(Place(place.vector, lanes=place.lanes), self._namer(outer_names), unbounded=True)
        _, vectors = loop(one_vector, cpp.times(lane, cpp.integer(place.vector)), vectors_end)
        frame.scopes[0].body += [
            *self._whole_blocks(whole_blocks),
            *run.scopes[0].body,
            Comment("Its whole vectors, if it is aligned in every array"),
            vectors,
            Comment("The rest, where neighbouring lanes take neighbouring elements"),
            elements,
        ]
        return lowering

    def _namer(self, taken: Collection[str] = ()) -> Namer:
        return Namer([*taken, *(parameter.name for parameter in self.frame.parameters.declared.values())])

    def _variant(self, place: Place, namer: Namer, *, unbounded: bool = False) -> Frame:
        frame = self.frame
        placement = dataclasses.replace(frame.placement, places={**frame.places, self.axis: place})
        return Frame(placement, frame.order, namer, frame.parameters, unbounded=unbounded)

    def _compute(self, copy: Frame) -> Lowering:
        lowering = Lowering(self.kernel, copy, self.names, self.optional)
        lowering.compute()
        return lowering

    def _find_run(self) -> Frame:
        """A frame in which a whole run is one thread's vector."""
        run, lanes = self._variant(Place(self.place.span), self.frame.namer), self.place.lanes
        chunks, total = run.measure(self.axes)
        number = f"blockIdx.x * {run.placement.block // lanes}ULL + threadIdx.x / {lanes}"
        index = run.let("run", Expr(number, "unsigned long long"))  # a signed division is longer
        run.add(If(f"{index} >= {total}", [Do("return")]))
        run.unflatten(index, chunks)
        stride = run.parameters.stride
        for array in self.arrays:
            pointer = run.parameters.pointer(array.memory)
            steps = (cpp.times(run.firsts[axis], stride(array.memory, dim)) for dim, axis in enumerate(self.axes))
            offset = functools.reduce(cpp.plus, steps)
            with run.when([pointer.text] * (array.memory.name in self.optional)):  # null must stay null
                loaded = array in self.kernel.loads.values()
                run.do(f"{pointer} += {offset}" if loaded else f"{pointer} = opaque({pointer} + {offset})")
        return run

    def _whole_blocks(self, count: Expr) -> list[Statement]:
        place = dataclasses.replace(self.place, lanes=self.frame.placement.block)
        copy = self._variant(place, self._namer(), unbounded=True)
        first = f"(blockIdx.x * {place.span // place.vector} + threadIdx.x) * {place.vector}LL"
        copy.firsts[self.axis] = copy.let("first", Expr(first, "long long"))
        copy.end_phase("")
        self._compute(copy)
        return [
            Comment("Fast path: the whole block lies inside one aligned row"),
            If(f"blockIdx.x < {count}", [*copy.scopes[0].body, Do("return")]),
        ]
