"""Elementwise kernels over rows of run-time width, which a launch passes as one long row where they lie with no gaps.

Vectors and threads then run on across the ends of short or odd rows.
"""

import dataclasses
from collections.abc import Collection, Mapping

from opgen.emit.expressions import Expr
from opgen.emit.frame import Frame
from opgen.emit.identifiers import Namer
from opgen.emit.lowering import Lowering
from opgen.emit.statements import Comment, Do, If, Statement
from opgen.ir.nodes import Axes, Node
from opgen.schedule import tuning
from opgen.schedule.kernel import Kernel
from opgen.schedule.placement import Placement


def joinable(kernel: Kernel, placement: Placement) -> Axes:
    """The axes that may be passed as one, outermost first; or none."""
    if not kernel.ignores_positions():
        return ()
    memory = next(access.memory for access in kernel.accesses() if access.memory.dims)
    axes = memory.axes
    own_sizes = len({axis.size for axis in axes if not axis.static}) == len(axes) == len(memory.dims)
    return axes if len(axes) > 1 and own_sizes and axes[-1] == placement.wide else ()


def shortcut(
    kernel: Kernel, general: Frame, axes: Axes, names: Mapping[Node, str], optional: Collection[str]
) -> list[Statement]:
    """A short kernel once more, for most blocks of a long row. Finding its place would be a quarter of a thread's work.

    `general` holds the kernel already, and `axes` are its joinable ones. A block has the same elements in both copies,
    so each can choose for itself.
    """
    placement, parameters = general.placement, general.parameters
    if not axes or placement.places[axes[-1]].steps == 1 or len(kernel.nodes) > tuning.LONGEST_REPEATED:
        return []
    place = dataclasses.replace(placement.places[axes[-1]], lanes=placement.block)
    placement = dataclasses.replace(placement, places={**placement.places, axes[-1]: place})
    namer = Namer(parameter.name for parameter in parameters.declared.values())
    frame = Frame(placement, general.order, namer, parameters, unbounded=True)
    first = Expr(f"blockIdx.x * {place.span} + threadIdx.x * {place.vector}", "unsigned")
    frame.firsts[axes[-1]] = frame.let("first", first)
    frame.end_phase("")
    Lowering(kernel, frame, names, optional).compute()

    *rows, width = map(parameters.size, axes)
    pointers = dict.fromkeys(parameters.pointer(a.memory).text for a in kernel.accesses() if a.memory.dims)
    inside = f"blockIdx.x < unsigned({width}) / {place.span}"  # cut to 32 bits, a width only gets shorter
    conditions = [*(f"{count} == 1" for count in rows), inside, f"aligned({', '.join(pointers)})"]
    return [
        Comment("Fast path: the whole block lies inside one aligned row, below element 2^32"),
        If(" && ".join(conditions), [*frame.scopes[0].body, Do("return")]),
    ]
