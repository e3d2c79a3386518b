"""Makes a serial loop issue the loads of several iterations before it computes the first of them.

A thread that waits for memory in every iteration moves a few bytes each microsecond. Loads that do not depend on what
the loop computes can all be in flight at once. No load is made for an iteration that the loop does not have.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from opgen.ir import dtypes
from opgen.lower import instructions
from opgen.lower.builder import variable
from opgen.lower.expressions import ZERO, Expr, Item, Load, Reduce, Var, integer, less
from opgen.lower.statements import (
    Assign,
    Comment,
    Declare,
    For,
    If,
    KernelCode,
    LoadVector,
    Statement,
    parts,
    replaced,
    variables,
    written,
)
from opgen.passes import tuning


def load_ahead(kernel: KernelCode) -> None:
    room = tuning.MOST_REGISTERS // kernel.block - kernel.registers
    sources = {parameter.var for parameter in kernel.parameters if parameter.var.pointer and not parameter.written}
    for loop in [part for part in parts(kernel.body) if isinstance(part, For) and part.serial]:
        if taken := _rewrite(loop, sources, min(room, tuning.REGISTERS_AHEAD)):
            kernel.registers, kernel.all_registers = kernel.registers + taken, True


def _loads(statement: Statement) -> list[Any]:
    return [part for part in parts(statement) if isinstance(part, Load | LoadVector)]


def _levels(loop: For, sources: Collection[Var]) -> dict[int, int]:
    """The statements that load or find a load's address, by their place, each with its round of loads."""
    own = {statement.var for statement in loop.body if isinstance(statement, Declare)}
    changing = written(loop.body)
    rounds: dict[Var, int] = {}
    settled: set[Var] = set()  # a later write to one of these must stay behind what has used it
    levels: dict[int, int] = {}
    for place, statement in enumerate(loop.body):
        pure = all(
            isinstance(part, Declare | Assign | LoadVector | If) or (isinstance(part, For) and part.unroll)
            for part in parts(statement)
            if isinstance(part, Statement | Reduce)
        )
        targets, loads = written(statement), _loads(statement)
        read = set(variables(statement)) & changing - targets
        direct = all(load.address.base in sources for load in loads)
        if pure and direct and targets <= own - settled and read <= rounds.keys():
            levels[place] = max((rounds.get(var, 0) for var in read | targets), default=0)
            rounds |= dict.fromkeys(targets, levels[place] + bool(loads))
        else:
            rounds = {var: level for var, level in rounds.items() if var not in targets}
            settled |= targets
        settled |= read
    needed: set[Var] = set()
    for place in sorted(levels, reverse=True):
        if _loads(loop.body[place]) or not needed.isdisjoint(written(loop.body[place])):
            needed.update(variables(loop.body[place]))
        else:
            del levels[place]
    return levels


def _rewrite(loop: For, sources: Collection[Var], room: int) -> int:
    """Gives the registers that it has added."""
    if any(isinstance(part, For) and not part.unroll for part in parts(loop.body)):
        return 0
    levels = _levels(loop, sources)
    early = [loop.body[place] for place in levels]
    loaded = written([statement for statement in early if _loads(statement)])
    registers = sum(math.prod(var.shape) * max(dtypes.itemsize(var.type) // 4, 1) for var in loaded)
    most = min(room // max(registers, 1), tuning.INSTRUCTIONS_AHEAD // max(_instructions(loop.body), 1), loop.serial)
    count = 1 << max(int(most), 1).bit_length() - 1
    if not loaded or count < 2:
        return 0
    moved = [statement.var for statement in early if isinstance(statement, Declare)]

    def unrolled(statements: Sequence[Statement]) -> For:
        ahead = variable(("ahead", "u"), "int32")
        now = loop.var + ahead * loop.step

        def rule(part: Any) -> Expr | Statement | None:
            if isinstance(part, Declare) and part.var in moved and part.value and not part.var.shape:
                return Assign(Item(part.var, (ahead,), part.var.type), replaced(part.value, rule))
            if isinstance(part, Item) and part.array in moved:
                return Item(part.array, (ahead, *replaced(part.indices, rule)), part.type)
            if isinstance(part, Var):
                return Item(part, (ahead,), part.type) if part in moved else now if part is loop.var else None
            return None

        kept = [
            s for s in statements if not (isinstance(s, Declare) and s.var in moved and (s.var.shape or not s.value))
        ]
        return For(ahead, ZERO, integer(count), unroll=True, body=[If(less(now, loop.stop), replaced(kept, rule))])

    rounds = [unrolled([loop.body[p] for p in levels if levels[p] == level]) for level in sorted(set(levels.values()))]
    rest = [statement for place, statement in enumerate(loop.body) if place not in levels]
    rest = [
        s
        for s, after in zip(rest, [*rest[1:], Comment()])
        if not (isinstance(s, Comment) and isinstance(after, Comment))
    ]
    computing = unrolled(rest)
    for var in moved:
        var.shape = (count, *var.shape)
    declared = [Declare(s.var, s.value if len(s.var.shape) > 1 else None) for s in early if isinstance(s, Declare)]
    loop.body = [
        Comment((f"Load for {count} iterations at once",)),
        *declared,
        *rounds,
        Comment(("Take them in order",)),
        computing,
    ]
    loop.step = loop.step * count
    return registers * (count - 1)


def _instructions(body: Sequence[Statement]) -> float:
    total = 0.0
    for statement in body:
        if isinstance(statement, If | For):
            trips = getattr(getattr(statement, "stop", None), "value", 1) / getattr(
                getattr(statement, "step", None), "value", 1
            )
            total += trips * _instructions(statement.body)
        else:
            total += instructions.of_statement(statement, 1)
            total += instructions.of_vector(statement, staged=True) if hasattr(statement, "ragged") else 0  # type: ignore[arg-type]
    return total
