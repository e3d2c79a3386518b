"""The kernel IR: a tree of statements over per-thread arrays. `templates/cuda/statements.j2` has a macro for each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Comment:
    text: str = ""


@dataclass
class Let:
    """A variable, or with `shape` an array in registers. It has no effect but to have its value."""

    type: str
    name: str
    value: str = ""
    shape: tuple[int, ...] = ()


@dataclass
class Shared:
    type: str
    name: str
    size: int


@dataclass
class Do:
    """An assignment, a load, a store, or a barrier."""

    text: str


@dataclass
class If:
    condition: str
    body: list["Statement"] = field(default_factory=list)


@dataclass
class Loop:
    type: str
    name: str
    start: str
    stop: str
    step: str = "1"
    pragma: str = ""  # UNROLL or ROLLED; with neither, the CUDA compiler chooses
    body: list["Statement"] = field(default_factory=list)


Statement = Comment | Let | Shared | Do | If | Loop

_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")


def identifiers(text: str) -> list[str]:
    return _IDENTIFIER.findall(text)


def _mentions(statement: Statement) -> Iterator[str]:
    match statement:
        case Let(value=text) | Do(text=text) | If(condition=text):
            yield from identifiers(text)
        case Loop():
            yield from identifiers(f"{statement.start} {statement.stop} {statement.step}")


def prune(body: list[Statement], used: set[str]) -> list[Statement]:
    """Drops each variable that nothing reads, and each comment that has no text. Adds what is read to `used`."""
    kept: list[Statement] = []
    for statement in reversed(body):
        if isinstance(statement, If | Loop):
            statement.body = prune(statement.body, used)
        if (isinstance(statement, Let) and statement.name not in used) or statement == Comment():
            continue
        if isinstance(statement, Let):
            used.discard(statement.name)
        used.update(_mentions(statement))
        kept.append(statement)
    return kept[::-1]
