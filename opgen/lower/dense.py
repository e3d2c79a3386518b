"""Elementwise kernels over rows of run-time width, which a launch passes as one long row where they lie with no gaps.

Vectors and threads then run on across the ends of short or odd rows.
"""

import dataclasses
from collections.abc import Collection, Mapping

from opgen.ir import dtypes
from opgen.ir.nodes import Axes, Node
from opgen.lower.builder import Builder, variable
from opgen.lower.expressions import BLOCK, THREAD, ZERO, Call, Const, Expr, address, integer, less, select
from opgen.lower.grid import Grid, return_unless
from opgen.lower.lowering import Lowering
from opgen.lower.positions import Positions
from opgen.lower.statements import Comment, For, If, Return, Statement
from opgen.passes import tuning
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
        self, kernel: Kernel, positions: Positions, axes: Axes, names: Mapping[Node, str], optional: Collection[str]
    ) -> None:
        self.kernel, self.code, self.parameters = kernel, positions.code, positions.parameters
        self.axes, self.names, self.optional = axes, names, optional
        self.axis, self.place = axes[-1], self.code.places[axes[-1]]
        self.arrays = list(dict.fromkeys(access for access in kernel.accesses() if access.memory.dims))

    def lower(self) -> Lowering:
        """Fills the builder. Gives the lowering of the copy that takes any arrays."""
        place = self.place
        run = self._find_run()
        left, lane = run.left(self.axis), run.code.let("lane", run.lane(place.lanes, 0))
        aligned = Call("aligned", tuple(self.parameters.pointer(array.memory) for array in self.arrays), "bool")
        vectors_end = run.code.let("vectors_end", select(aligned, left // place.vector * place.vector, ZERO))
        run.code.end_phase(f"Go to the run of up to {place.span} elements that {place.lanes} threads share")

        def loop(copy: Positions, start: Expr, stop: Expr) -> tuple[Lowering, For]:
            index = variable("index", "int32")
            copy.start_at(self.axis, index, left - index)
            step = integer(copy.places[self.axis].span)
            return self._compute(copy), For(index, start, stop, step, unroll=False, body=copy.code.body)

        loaded = sum(dtypes.itemsize(a.memory.dtype) for a in self.kernel.loads.values() if a.memory.dims)
        singly = self._variant(Place(steps=tuning.single_elements(loaded), lanes=place.lanes))
        lowering, elements = loop(singly, vectors_end + lane, left)
        one_vector = self._variant(Place(place.vector, lanes=place.lanes), unbounded=True)
        _, vectors = loop(one_vector, lane * place.vector, vectors_end)
        self.code.body.extend(
            [
                *self._whole_blocks(),
                *run.code.body,
                Comment(("Its whole vectors, if it is aligned in every array",)),
                vectors,
                Comment(("The rest, where neighbouring lanes take neighbouring elements",)),
                elements,
            ]
        )
        return lowering

    def _variant(self, place: Place, *, unbounded: bool = False) -> Positions:
        code = self.code
        placement = dataclasses.replace(code.placement, places={**code.places, self.axis: place})
        return Positions(Builder(placement, code.order, code.shared), self.parameters, unbounded=unbounded)

    def _compute(self, copy: Positions) -> Lowering:
        lowering = Lowering(self.kernel, copy, self.names, self.optional)
        lowering.compute()
        return lowering

    def _find_run(self) -> Positions:
        """Positions in which a whole run is one thread's vector. Each pointer moves to the run's start."""
        run, lanes = self._variant(Place(self.place.span)), self.place.lanes
        code, grid = run.code, Grid(run)
        counts, total = grid.measure(self.axes)
        # A signed division takes more instructions.
        index = code.let("run", BLOCK * Const(run.placement.block // lanes, "uint64") + THREAD // lanes)
        code.add(return_unless(index, total))
        grid.unflatten(index, counts)
        for array in self.arrays:
            pointer = self.parameters.pointer(array.memory)
            offsets = (
                run.first(axis) * self.parameters.stride(array.memory, dim) for dim, axis in enumerate(self.axes)
            )
            start = address(pointer, *offsets)
            with code.when([pointer] * (array.memory.name in self.optional)):  # null must stay null
                loaded = array in self.kernel.loads.values()
                code.assign(pointer, start if loaded else Call("opaque", (start,), pointer.type))
        return run

    def _whole_blocks(self) -> list[Statement]:
        place = dataclasses.replace(self.place, lanes=self.code.placement.block)
        copy = self._variant(place, unbounded=True)
        first = (BLOCK * (place.span // place.vector) + THREAD) * Const(place.vector, "int64")
        copy.start_at(self.axis, copy.code.let("first", first))
        copy.code.end_phase("")
        self._compute(copy)
        return [
            Comment(("Fast path: the whole block lies inside one aligned row",)),
            If(less(BLOCK, self.parameters.whole_blocks(place.span)), [*copy.code.body, Return()]),
        ]
