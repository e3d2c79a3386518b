"""Elementwise kernels over rows of run-time width, which a launch passes as one long row where they lie with no gaps.

Vectors and threads then run on across the ends of short or odd rows.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

from opgen.emit import expressions as cpp
from opgen.emit.expressions import Expr
from opgen.emit.frame import Frame
from opgen.emit.identifiers import Namer
from opgen.emit.lowering import Lowering
from opgen.emit.statements import Comment, Do, If, Loop, Statement
from opgen.ir.nodes import Axes, Axis, Node
from opgen.schedule import tuning
from opgen.schedule.kernel import Kernel
from opgen.schedule.placement import Place, Placement

Compute = Callable[[Frame], list[Statement]]


def joinable(kernel: Kernel, placement: Placement) -> Axes:
    """The axes that may be passed as one, outermost first; or none."""
    if not kernel.ignores_positions():
        return ()
    memory = next(access.memory for access in kernel.accesses() if access.memory.dims)
    axes = memory.axes
    own_sizes = len({axis.size for axis in axes if not axis.static}) == len(axes) == len(memory.dims)
    return axes if len(axes) > 1 and own_sizes and axes[-1] == placement.wide else ()


def is_short(kernel: Kernel, placement: Placement) -> bool:
    """Whether finding its place and its bounds would be a quarter of a thread's work in a joinable kernel."""
    stepped = placement.wide is not None and placement.places[placement.wide].steps > 1
    return stepped and len(kernel.nodes) <= tuning.LONGEST_REPEATED


def twice(
    kernel: Kernel, general: Frame, axes: Axes, names: Mapping[Node, str], optional: Collection[str]
) -> list[Statement]:
    """A short kernel for most blocks of a long row, and again for any block.

    `general` holds the kernel already, and `axes` are its joinable ones. A block has the same elements in both copies,
    so each can choose for itself.
    """

    def compute(frame: Frame) -> list[Statement]:
        Lowering(kernel, frame, names, optional).compute()
        return frame.scopes[0].body

    stages, *in_turns = _in_turns(general, axes[-1], compute)
    return [stages, *_whole_blocks(kernel, general, axes, compute), *in_turns]


def _variant(general: Frame, axis: Axis, place: Place, *, unbounded: bool = False) -> Frame:
    placement = dataclasses.replace(general.placement, places={**general.places, axis: place})
    namer = Namer(parameter.name for parameter in general.parameters.declared.values())
    return Frame(placement, general.order, namer, general.parameters, unbounded=unbounded)


def _whole_blocks(kernel: Kernel, general: Frame, axes: Axes, compute: Compute) -> list[Statement]:
    place = dataclasses.replace(general.places[axes[-1]], lanes=general.placement.block)
    frame, parameters = _variant(general, axes[-1], place, unbounded=True), general.parameters
    first = Expr(f"blockIdx.x * {place.span} + threadIdx.x * {place.vector}", "unsigned")
    frame.firsts[axes[-1]] = frame.let("first", first)
    frame.end_phase("")
    *rows, width = map(parameters.size, axes)
    pointers = dict.fromkeys(parameters.pointer(a.memory).text for a in kernel.accesses() if a.memory.dims)
    inside = f"blockIdx.x < unsigned({width}) / {place.span}"  # cut to 32 bits, a width only gets shorter
    conditions = [*(f"{count} == 1" for count in rows), inside, f"aligned({', '.join(pointers)})"]
    return [
        Comment("Fast path: the whole block lies inside one aligned row, below element 2^32"),
        If(" && ".join(conditions), [*compute(frame), Do("return")]),
    ]


def _in_turns(general: Frame, axis: Axis, compute: Compute) -> list[Statement]:
    """Unrolled, this copy would double the compile time and the registers of the other."""
    whole = general.places[axis]
    place = dataclasses.replace(whole, steps=math.gcd(whole.steps, tuning.WIDEST_VECTOR // whole.vector))
    outer, frame = _variant(general, axis, whole), _variant(general, axis, place)
    outer.begin(Expr("blockIdx.x", "int"), communicates=False)
    own = cpp.times(outer.lane(whole.lanes, 0), cpp.integer(whole.vector))
    length = outer.let("run_length", Expr(f"min({outer.left[axis]} + int({own}), {whole.span})", "int"))
    outer.end_phase("The lanes of a run take the same turns")
    frame.namer, frame.stages, frame.firsts = outer.namer, outer.stages, dict(outer.firsts)
    done = Expr(frame.namer("done"), "int")
    frame.firsts[axis] = cpp.plus(outer.firsts[axis], done)
    frame.left[axis] = cpp.infix(outer.left[axis], "-", done, cpp.SUM)
    loop = Loop("int", done.text, "0", length.text, str(place.span), body=compute(frame))
    return [*outer.scopes[0].body, loop]
