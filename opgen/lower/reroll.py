"""Turns a short reduction that a graph pass wrote out term by term back into arrays and loops, with the same bits."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opgen.ir import dtypes
from opgen.ir.nodes import Op
from opgen.lower.builder import variable
from opgen.lower.expressions import ONE, ZERO, Apply, Const, Expr, Item, Load, Reduce, Var, address, integer, item
from opgen.lower.statements import Assign, Comment, Declare, For, If, Statement, parts, replaced, variables

_FEWEST = 4  # terms that read better as a loop
_REDUCTIONS = {Op.ADD: "sum", Op.MAXIMUM: "max", Op.MINIMUM: "min"}


def reroll(body: list[Statement]) -> list[Statement]:
    items: dict[Var, Item] = {}
    for statements in _bodies(body):
        statements[:] = [new for run in _runs(statements) for new in _load_arrays(run, items)]
    if not items:
        return body
    body = replaced(body, lambda part: _as_item(part, items))
    cited = {piece for part in parts(body) if isinstance(part, Comment) for piece in part.text}
    used_once = {var for var, count in Counter(variables(body)).items() if count == 2 and var not in cited}
    arrays = {element.array for element in items.values()}
    for statements in _bodies(body):
        statements[:] = [new for run in _runs(statements) for new in _accumulate(run, arrays, used_once)]
    return body


def _bodies(body: list[Statement]) -> list[list[Statement]]:
    return [body, *(part.body for part in parts(body) if isinstance(part, If | For))]


def _runs(statements: Sequence[Statement]) -> Iterator[list[Statement]]:
    """Within a run of declarations nothing is assigned or stored, so an expression has one value throughout."""
    return (list(run) for _, run in itertools.groupby(statements, lambda s: isinstance(s, Declare | Comment)))


def _constant(statement: Statement) -> tuple[Var, Expr] | None:
    if isinstance(statement, Declare) and statement.constant and statement.value and not statement.var.pointer:
        return statement.var, statement.value
    return None


def _as_item(part: Any, items: Mapping[Var, Item]) -> Item | Comment | None:
    def spelled(piece: str | Var) -> tuple[str | Var, ...]:
        if not isinstance(piece, Var) or piece not in items:
            return (piece,)
        (index,) = items[piece].indices
        assert isinstance(index, Const)
        return items[piece].array, f"[{index.value}]"

    if isinstance(part, Comment):
        return Comment(tuple(new for piece in part.text for new in spelled(piece)))
    return items.get(part) if isinstance(part, Var) else None


def _moved(value: Expr, by: Expr | None) -> Expr:
    """With its load's address moved, or with None without that address's constant part."""

    def rule(part: Any) -> Load | None:
        if not isinstance(part, Load):
            return None
        offsets = (offset for offset in part.address.offsets if by or not isinstance(offset, Const))
        return Load(address(part.address.base, *offsets, by or ZERO), part.type)

    return replaced(value, rule)


def _load_arrays(run: list[Statement], items: dict[Var, Item]) -> list[Statement]:
    """Loads of neighbouring elements become one array. `items` gets the element that stands for each variable."""
    groups: dict[Expr, list[tuple[int, Var, Expr]]] = {}
    for var, value in filter(None, map(_constant, run)):
        loads = [part for part in parts(value) if isinstance(part, Load | Reduce)]
        if len(loads) == 1 and isinstance(loads[0], Load) and dtypes.is_float(var.type):
            offset = sum(int(part.value) for part in loads[0].address.offsets if isinstance(part, Const))
            groups.setdefault(_moved(value, None), []).append((offset, var, value))
    new: dict[Var, list[Statement]] = {}
    for group in (group for group in groups.values() if len(group) >= _FEWEST):
        (start, first, value), stride = group[0], group[1][0] - group[0][0]
        if all(offset == start + number * stride for number, (offset, _, _) in enumerate(group)):
            array, i = Var(first.names, first.type, (len(group),)), variable(("i", "j", "k"), "int32")
            fill = Assign(item(array, (i,)), _moved(value, i * stride))
            items |= {var: Item(array, (integer(number),), var.type) for number, (_, var, _) in enumerate(group)}
            new |= {var: [] for _, var, _ in group}
            new[first] = [Declare(array), For(i, ZERO, integer(len(group)), unroll=True, body=[fill])]
    return [each for s in run for each in (new.get(s.var, [s]) if isinstance(s, Declare) else [s])]


def _accumulate(run: list[Statement], arrays: set[Var], used_once: set[Var]) -> list[Statement]:
    """`f(x[0]) + f(x[1]) + ...` over all the elements of such arrays becomes a loop, as do their extremes."""
    values = {
        var: value
        for var, value in filter(None, map(_constant, run))
        if var in used_once and not any(isinstance(part, Load | Reduce) for part in parts(value))
    }
    absorbed: set[Var] = set()  # into a later statement's loop

    def with_loop(var: Var, value: Expr) -> list[Statement]:
        for chain in (part for part in parts(value) if isinstance(part, Apply) and part.op in _REDUCTIONS):
            inside: set[Var] = set()
            names = tuple(f"{_REDUCTIONS[chain.op]}_{name}" for name in var.names)
            total = var if chain is value else Var(names, chain.type)
            if loop := _loop(total, chain.op, _terms(_expanded(chain, values, inside), chain.op), arrays):
                absorbed.update(inside)
                return loop if total is var else [*loop, Declare(var, _with(value, chain, total), constant=True)]
        return []

    done: list[Statement] = []
    for statement in reversed(run):
        constant = _constant(statement)
        if not (constant and constant[0] in absorbed):
            done[:0] = (with_loop(*constant) if constant else []) or [statement]
    return done


def _with(x: Expr, old: Expr, new: Expr) -> Expr:
    return replaced(x, lambda part: new if part is old else None)


def _expanded(x: Expr, values: Mapping[Var, Expr], inside: set[Var]) -> Expr:
    def rule(part: Any) -> Expr | None:
        if not isinstance(part, Var) or part not in values:
            return None
        inside.add(part)
        return _expanded(values[part], values, inside)

    return replaced(x, rule)


def _terms(x: Expr, op: Op) -> list[Expr]:
    return [*_terms(x.args[0], op), x.args[1]] if isinstance(x, Apply) and x.op is op else [x]


def _loop(total: Var, op: Op, terms: Sequence[Expr], arrays: set[Var]) -> list[Statement]:
    """Nothing, unless the terms differ only in their index."""

    def term(index: Expr) -> Expr:
        def rule(part: Any) -> Item | None:
            first = isinstance(part, Item) and part.array in arrays and part.indices == (ZERO,)
            return Item(part.array, (index,), part.type) if first else None

        return replaced(terms[0], rule)

    if (
        len(terms) < _FEWEST
        or not dtypes.is_float(total.type)
        or any(term(integer(n)) != t for n, t in enumerate(terms))
    ):
        return []
    i, count = variable(("i", "j", "k"), "int32"), integer(len(terms))
    if op is Op.ADD:  # -0.0 + x is x for every x
        return [Declare(total, Const(-0.0, total.type)), For(i, ZERO, count, ONE, True, [Assign(total, term(i), op)])]
    step = Assign(total, Apply(op, (total, term(i)), total.type))
    return [Declare(total, terms[0]), For(i, ONE, count, ONE, True, [step])]
