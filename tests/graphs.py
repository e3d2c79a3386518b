"""Reaches the compiler's stages for an op, for tests of a single one."""

from typing import Annotated

import opgen as og
from opgen import compiler
from opgen.ir.nodes import Op, walk

Rows = Annotated[og.Float, "... n"]
PerRow = Annotated[og.Float, "..."]


def function_of(op, *args, **kwargs):
    return op._bind(args, kwargs)[1].function


def differentiated(op, *args, **kwargs):
    """The simplified forward and its backward."""
    function = function_of(op, *args, **kwargs)
    graphs = compiler.state_after("differentiate", function.graph, function.variant()).graphs
    return graphs["forward"], graphs.get("backward")


def program_of(op, *args, **kwargs):
    function = function_of(op, *args, **kwargs)
    return function.program(function.variant())


def reductions(values, axis):
    return [node for node in walk(values) if node.op is Op.REDUCE and axis in [each.name for each in node.over]]


@og.op
def running_sum(x: Annotated[og.Float, "... time"]) -> Annotated[og.Float, "... time"]:
    return og.cumsum(x, "time")
