"""Lets one launch of an elementwise kernel serve many sets of arrays: each block looks its own up in a table."""

import dataclasses
from collections.abc import Mapping

from opgen.ir.nodes import Op
from opgen.ir.plan import Argument
from opgen.lower.builder import variable
from opgen.lower.expressions import BLOCK, ZERO, Apply, Column, Var, integer, select
from opgen.lower.statements import Assign, Comment, Declare, KernelCode, Parameter, Statement

SETS = 256


def wrap(kernel: KernelCode, block: Var, overwritten: Mapping[str, str]) -> KernelCode:
    """`block` is what the body takes for its block's number. `overwritten` maps each output to its input.

    The table has a column for each buffer that the kernel touches and one for the size, in the order of the
    parameters, then each set's first block. A set that is not used starts past the last block.
    """
    number = variable("set", "int32")
    first_block = Parameter(variable("first_block", "uint32"), Argument("table", "", 0, "s"))
    columns: dict[str, Parameter] = {}
    lets: list[Statement] = []
    for parameter in kernel.parameters:
        kind, name = parameter.argument.kind, parameter.argument.name
        if kind != "value":
            column = columns.setdefault(overwritten.get(name, name) if kind == "pointer" else "", parameter)
            lets.append(Declare(parameter.var, Column(column.var, number, parameter.var.type), constant=True))

    def advance(step: int) -> Assign:
        reached = Apply(Op.LE, (Column(first_block.var, number + step, "uint32"), BLOCK), "bool")
        return Assign(number, select(reached, integer(step), ZERO), Op.ADD)

    search: list[Statement] = [
        Comment(("Binary search for this block's set of arrays",)),
        Declare(number, ZERO),
        *(advance(SETS >> bit) for bit in range(1, SETS.bit_length())),
        Declare(block, BLOCK - Column(first_block.var, number, "uint32"), constant=True),
    ]
    return dataclasses.replace(
        kernel,
        parameters=[parameter for parameter in kernel.parameters if parameter.argument.kind == "value"],
        body=search + lets + kernel.body,
        columns=[*columns.values(), first_block],
        sets=SETS,
    )
