"""Lets one launch of an elementwise kernel serve many sets of arrays: each block looks its own up in a table."""

from collections.abc import Mapping, Sequence

from opgen.ir.plan import Argument
from opgen.lower.parameters import Parameter
from opgen.lower.statements import Comment, Do, Let, Loop, Statement

SETS = 256
NAMES = ("sets", "set", "block", "bit")


def wrap(
    kernel: str, parameters: Sequence[Parameter], body: list[Statement], overwritten: Mapping[str, str]
) -> tuple[list[str], list[Parameter], list[Statement]]:
    """The table's declaration, and the kernel's parameters and body. `overwritten` maps each output to its input.

    The table has a column for each buffer that the kernel touches and one for the size, in the order of the
    parameters, then each set's first block. A set that is not used starts past the last block.
    """
    columns: dict[str, Parameter] = {}
    lets: list[Statement] = []
    for parameter in parameters:
        kind, name = parameter.argument.kind, parameter.argument.name
        if kind != "value":
            column = columns.setdefault(overwritten.get(name, name) if kind == "pointer" else "", parameter)
            lets.append(
                Let(parameter.type.removesuffix(" __restrict__") + " const", parameter.name, f"sets.{column.name}[set]")
            )
    fields = [
        f"    {p.type.removeprefix('const ').removesuffix(' __restrict__')} {p.name}[{SETS}];" for p in columns.values()
    ]
    table = [f"struct {kernel}_sets {{", *fields, f"    unsigned first_block[{SETS}];", "};", ""]
    step = f"set += sets.first_block[set + ({SETS // 2} >> bit)] <= blockIdx.x ? {SETS // 2} >> bit : 0"
    search: list[Statement] = [
        Comment("Find this block's set of arrays"),
        Let("int", "set", "0"),
        Loop("int", "bit", "0", str(SETS.bit_length() - 1), pragma="UNROLL", body=[Do(step)]),
        Let("const unsigned", "block", "blockIdx.x - sets.first_block[set]"),
    ]
    whole = Parameter(f"const __grid_constant__ {kernel}_sets", "sets", Argument("table", "", 0, "s"), "")
    return table, [whole, *(p for p in parameters if p.argument.kind == "value")], search + lets + body
