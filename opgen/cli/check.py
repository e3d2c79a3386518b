"""`opgen check`: `og.check` on each example or each signature given, as a table."""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from opgen import options
from opgen.checking import check as checking
from opgen.cli import terminal, words
from opgen.errors import CheckError
from opgen.inspection import signatures


def check(
    arguments: words.Words,
    backend: Annotated[str | None, typer.Option(metavar="sim|cuda", help="Where the kernels run.")] = None,
    differences: Annotated[bool, typer.Option(help="Also compare the gradients with differences.")] = True,
    max_variants: words.MostVariants = words.MOST_VARIANTS,
) -> None:
    """Test ops' kernels and gradients.

    At each signature given, or else at each example, the kernels must match the reference, and its gradients must
    match differences.
    """
    cases = words.cases(arguments, max_variants)
    described = [signatures.bind(found.op, signature, guess=True).summary() for found, signature in cases]
    table = Table("op", "signature", "vs reference", "vs differences", "result", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    remarks, failed = [], 0
    with options.config(backend=backend) if backend else contextlib.nullcontext():
        for (found, signature), text in zip(terminal.progress(cases, "checking", lambda c: c[0].name), described):
            try:
                report = checking.check(found.op, wrt=None if differences else (), **signature)
            except CheckError as error:
                failed += 1
                remarks.append(str(error))
                table.add_row(found.name, text, "", "", Text("FAILED", "bold red"))
            else:
                remarks += [f"{found.name}: {note}." for note in report.notes]
                errors = (_worst(report.comparisons, against) for against in ("reference", "differences"))
                table.add_row(found.name, text, *errors, Text("ok", "green"))
    console = terminal.console()
    console.print(table)
    summary = f"{len(cases) - failed} of {len(cases)} passed. Each error is relative to its result's size."
    print("", *dict.fromkeys(remarks), summary, sep="\n")
    if failed:
        raise typer.Exit(1)


def _worst(comparisons: Sequence[checking.Comparison], against: str) -> str:
    errors = [comparison.relative for comparison in comparisons if comparison.against == against]
    return f"{max(errors):.1e}" if errors else "-"
