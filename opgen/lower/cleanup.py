"""Passes over the kernel IR. None changes a result: they make the text read as a person would write it."""

from collections import Counter
from collections.abc import Collection, Iterator

from opgen.lower.expressions import ZERO, Address, Apply, Call, Expr, Item, Load, Reduce, Var, address
from opgen.lower.statements import (
    Assign,
    Comment,
    Declare,
    For,
    If,
    LoadVector,
    Statement,
    parts,
    replaced,
    variables,
    written,
)

_LONGEST_JOINED = 64  # statements; each join reads the whole loop again
_MOST_HOISTED = 32  # registers that a load may fill sooner than it must


def drop_unused(body: list[Statement]) -> list[Statement]:
    """Drops each variable that nothing mentions, and each comment that has no text."""
    used: set[Var] = set()

    def prune(statements: list[Statement]) -> list[Statement]:
        kept: list[Statement] = []
        for statement in reversed(statements):
            if isinstance(statement, If | For):
                statement.body = prune(statement.body)
                head = [statement.condition] if isinstance(statement, If) else _header(statement)
                used.update(variables(head))
            elif statement == Comment() or (isinstance(statement, Declare) and statement.var not in used):
                continue
            else:
                used.update(variables(statement))
            kept.append(statement)
        return kept[::-1]

    return prune(body)


def hoist_offsets(body: list[Statement], loop: If | For, parameters: Collection[Var]) -> None:
    """Computes before a loop the parts of its global addresses that do not change, and keeps them in registers.

    Where registers are scarce, the CUDA compiler would multiply them out again in every iteration.
    """
    changing = written(loop) | {part.var for part in parts(loop) if isinstance(part, For)}
    hoisted: dict[Expr, Var] = {}

    def rule(part: object) -> Address | None:
        if not isinstance(part, Address) or part.base not in parameters:
            return None
        fixed = [offset for offset in part.offsets if changing.isdisjoint(variables(offset))]
        if not any(isinstance(offset, Apply) and offset.type == "int64" for offset in fixed):
            return None
        name = f"{part.base.names[0].removesuffix('_ptr')}_offset"
        var = hoisted.setdefault(sum(fixed, ZERO), Var((name,), "int64"))
        return address(part.base, var, *(offset for offset in part.offsets if offset not in fixed))

    loop.body = replaced(loop.body, rule)
    place = next(place for place, statement in enumerate(body) if statement is loop)
    body[place:place] = [Declare(var, Call("pinned", (x,), "int64"), constant=True) for x, var in hoisted.items()]


def _header(loop: For) -> list[object]:
    return [loop.start, loop.stop, loop.step]


def fuse_loops(body: list[Statement]) -> list[Statement]:
    """Joins neighbouring unrolled loops that only compute, where each iteration needs no other one's results."""
    fused: list[Statement] = []
    for statement in body:
        if isinstance(statement, If | For):
            statement.body = fuse_loops(statement.body)
        at = _partner(fused, statement) if isinstance(statement, For) and _only_computes(statement) else None
        if at is None:
            fused.append(statement)
            continue
        first = fused.pop(at)
        assert isinstance(first, For) and isinstance(statement, For)
        renamed = replaced(statement.body, lambda part, old=statement.var, new=first.var: new if part is old else None)  # type: ignore[misc]
        first.body = fuse_loops(first.body + renamed)
        fused.append(first)
    return fused


def _only_computes(loop: For) -> bool:
    statements = (part for part in parts(loop) if isinstance(part, Statement | Load | Reduce))
    return all(isinstance(part, Assign | If) or (isinstance(part, For) and part.unroll) for part in statements)


def _partner(before: list[Statement], loop: For) -> int | None:
    """Where the loop stands that `loop` can join, if whatever lies between the two can move above that one."""
    for at in reversed(range(len(before))):
        other = before[at]
        if isinstance(other, For) and len(other.body) > _LONGEST_JOINED:
            return None
        if isinstance(other, For) and _only_computes(other):
            between = set(variables(before[at + 1 :]))
            alike = _header(other) == _header(loop) and between.isdisjoint(written(other))
            return at if alike and _independent(other, loop) else None
        if not _can_move_up(other):
            return None
    return None


def _can_move_up(statement: Statement) -> bool:
    if isinstance(statement, For) and len(statement.body) == 1:
        return _can_move_up(statement.body[0])
    if isinstance(statement, LoadVector):
        (array, *_) = variables(statement.registers)
        return len(array.shape) == 1 and array.shape[0] <= _MOST_HOISTED and not statement.ragged
    return isinstance(statement, Declare) and not any(isinstance(part, Reduce) for part in parts(statement))


def _independent(first: For, second: For) -> bool:
    """Whether an array that one loop writes and the other uses is indexed by the loop's variable throughout."""
    mentioned = [set(variables(loop.body)) for loop in (first, second)]
    for array in (written(first) & mentioned[1]) | (written(second) & mentioned[0]):
        places = {
            item.indices.index(loop.var) if loop.var in item.indices else None
            for loop in (first, second)
            for item in _items(loop, array)
        }
        if len(places) != 1 or None in places:
            return False
    return True


def _items(root: object, array: Var) -> Iterator[Item]:
    return (part for part in parts(root) if isinstance(part, Item) and part.array is array)


def scalarize(body: list[Statement]) -> list[Statement]:
    """Turns an array into a scalar if one loop body writes an element once and then reads only that element."""
    mentions = Counter(variables(body))
    scalars: set[Var] = set()
    for loop in (part for part in parts(body) if isinstance(part, For) and part.unroll):
        for number, statement in enumerate(loop.body):
            if not isinstance(statement, Assign) or statement.op or not isinstance(target := statement.target, Item):
                continue
            array, later = target.array, loop.body[number + 1 :]
            reads = list(_items(later, array))
            local = mentions[array] == len(reads) + 2  # with its declaration and this assignment
            if reads and local and all(read == target for read in reads) and array not in written(later):
                loop.body[number] = Declare(array, statement.value, constant=True)
                scalars.add(array)

    def tidy(statements: list[Statement]) -> list[Statement]:
        for statement in statements:
            if isinstance(statement, If | For):
                statement.body = tidy(statement.body)
        return [s for s in statements if not (isinstance(s, Declare) and s.var in scalars and not s.constant)]

    for array in scalars:
        array.shape = ()
    return replaced(tidy(body), lambda part: part.array if isinstance(part, Item) and part.array in scalars else None)
