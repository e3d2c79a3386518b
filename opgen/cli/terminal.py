"""Colour and progress on a terminal, and plain text in a pipe."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console

T = TypeVar("T")
_UNWRAPPED = 10_000


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _UNWRAPPED)


def print_code(text: str, language: str) -> None:
    if not sys.stdout.isatty():
        sys.stdout.write(text if text.endswith("\n") else f"{text}\n")
        return
    from rich.syntax import Syntax

    highlighted = Syntax("", language, theme="ansi_dark").highlight(text)
    highlighted.rstrip()
    console().print(highlighted, soft_wrap=True)


def progress(items: Sequence[T], verb: str, name: Callable[[T], str]) -> Iterator[T]:
    """The items, under a bar that goes away at the end."""
    if not sys.stderr.isatty():
        yield from items
        return
    from rich import progress as bars

    text = bars.TextColumn("{task.description}", markup=False)
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), text)
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(verb, total=len(items))
        for item in items:
            bar.update(task, description=f"{verb} {name(item)}", refresh=True)
            yield item
            bar.advance(task)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
