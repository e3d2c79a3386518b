"""Reads `OP... [name=value...]`: the ops, and the signatures that are given for each."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from opgen.errors import ArgumentError, suggest
from opgen.inspection import signatures
from opgen.packages import sources

MOST_VARIANTS = 64

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="OP|name=value",
        help="OP is a library op, a folder, file.py or file.py:name. name=value is a tensor's dtype, an axis's size or "
        "a flag's value, as in logits=bf16 expert=128 softmax=true.",
    ),
]

MostVariants = Annotated[int, typer.Option(min=1, metavar="N", help="The most signatures of one op.")]

_SETTING = re.compile(r"([^\W\d][\w.\[\]'\"]*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Request:
    found: sources.Found
    given: list[dict[str, Any]]  # a signature for each combination of values; none if no name is this op's


def read(words: Sequence[str], most: int = MOST_VARIANTS) -> list[Request]:
    """Each op takes the names that it knows. A name that no op knows is an error."""
    targets: list[str] = []
    settings: dict[str, list[signatures.Text]] = {}
    for word in words:
        setting = _SETTING.fullmatch(word)
        if setting is None or os.path.exists(word) or os.path.exists(word.rpartition(":")[0]):
            targets.append(word)
        else:
            settings.setdefault(setting[1], []).extend(_values(word, setting[2]))
    if not targets:
        raise ArgumentError("Name an op: a library op such as router_weights, a folder, file.py or file.py:name.")
    ops = sources.find(targets)
    known = {found: _known(found, settings) for found in ops}
    every = [name for names in known.values() for name in names]
    for name in settings:
        if name not in every:
            who = f"{ops[0].name} has no" if len(ops) == 1 else "None of the ops has a"
            short = [other for other in every if "." not in other or "." in name]
            raise ArgumentError(f"{who} parameter or axis {name!r}. {suggest(name, short, 'names')}")
    return [
        Request(found, _combinations(found, {name: v for name, v in settings.items() if name in known[found]}, most))
        for found in ops
    ]


def cases(words: Sequence[str], most: int) -> list[tuple[sources.Found, Mapping[str, Any]]]:
    """Each op at each signature that is given for it, or else at each of its examples, or else at its defaults."""
    requests = read(words, most)
    return [(r.found, signature) for r in requests for signature in r.given or r.found.op.examples or [{}]]


def _known(found: sources.Found, settings: dict[str, list[signatures.Text]]) -> list[str]:
    """The names in a structure depend on which one is given."""
    accepts = found.op._spec.parameters
    structures = [(n, v) for n, values in settings.items() if n in accepts and accepts[n].structures for v in values]
    return [
        name for given in (*([pair] for pair in structures), []) for name in signatures.names(found.op, dict(given))
    ]


def _values(word: str, text: str) -> list[signatures.Text]:
    """Commas separate values, but not within brackets or quotes."""
    values, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if depth or not all(map(str.strip, values)):
        raise ArgumentError(f"{word} lacks a value or a bracket. Write name=value or name=one,two, with no spaces.")
    return [signatures.Text(value.strip()) for value in values]


def _combinations(found: sources.Found, settings: dict[str, list[signatures.Text]], most: int) -> list[dict[str, Any]]:
    choices = [dict.fromkeys(values) for values in settings.values()]
    combinations = list(itertools.islice(itertools.product(*choices), most + 1)) if settings else []
    if len(combinations) > most:
        raise ArgumentError(
            f"These values make over {most} signatures of {found.name}. Give fewer, or raise --max-variants."
        )
    return [dict(zip(settings, values)) for values in combinations]
