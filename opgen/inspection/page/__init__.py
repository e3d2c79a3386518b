"""One page of HTML that needs no network: a spec beside its formulas, its plan and its CUDA, linked by line."""

import html
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from opgen.autodiff.formulas import Formulas
from opgen.autodiff.mathml import equation, mathml
from opgen.emit.templates import template
from opgen.inspection.cost import Cost
from opgen.inspection.page import drawing, links
from opgen.inspection.page.links import NONE, Definition, Links
from opgen.inspection.page.listing import Function, Listing, Statements
from opgen.inspection.signatures import Bound
from opgen.ir.plan import Program


class Row(NamedTuple):
    """`markup` is HTML, in which all text is escaped."""

    markup: str
    origin: Statements
    number: int = 0


def render(bound: Bound, formulas: Formulas, program: Program, sizes: Mapping[str, int], cost: Cost) -> str:
    listing, lines = Listing(bound), re.split(r"\r\n?|\n", program.source)
    linker, spans = Links(listing.names), links.kernels(lines)
    backward = {
        step.kernel
        for title, plan in program.plans().items()
        if title.startswith("backward")
        for step in plan.launches()
    }
    origins = linker.of_cuda(lines, backward)
    cuda = list(map(Row, _highlighted(program.source, "cuda"), origins, range(1, len(lines) + 1)))
    kernels = {name: NONE.union(*(origins[number] for number in span)) for name, span in spans.items()}
    plans, sections = (
        drawing.draw(program, sizes, cost, linker, kernels),
        dict(_formulas(formulas, linker, listing.requires)),
    )
    linked = NONE.union(*origins, *(row.origin for rows in sections.values() for row in rows))
    start = min((_with_notes(lines, span.start) for span in spans.values()), default=0)
    stop = max((span.stop for span in spans.values()), default=len(lines))
    return template("page", "page.html.j2").render(
        name=program.name,
        signature=str(bound),
        spec=[(function, _spec_rows(function, linked)) for function in listing.functions],
        formulas=sections,
        plans=plans,
        totals=drawing.totals(cost, sizes),
        before=cuda[:start],
        cuda=cuda[start:stop],
        after=cuda[stop:],
        heads={span.start + 1: name for name, span in spans.items()},
    )


def framed(page: str, title: str) -> str:
    """For a notebook. In a frame of its own, the page shares no style, name or script with its host."""
    style = "width: 100%; height: 46rem; border: 1px solid #8884; border-radius: 6px; resize: vertical"
    attributes = f'title="{html.escape(title)}" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'


def _highlighted(code: str, language: str) -> list[str]:
    """Pygments closes every element at the end of each line."""
    return pygments.highlight(code, get_lexer_by_name(language, stripnl=False), HtmlFormatter(nowrap=True)).split("\n")


def _spec_rows(function: Function, linked: Statements) -> list[Row]:
    """A row can be chosen only if something came from it."""
    rows = enumerate(zip(_highlighted(function.text, "python"), function.statements), function.first)
    return [Row(markup, linked & {statement}, number) for number, (markup, statement) in rows]


def _with_notes(lines: Sequence[str], head: int) -> int:
    while head and lines[head - 1].startswith("//"):
        head -= 1
    return head


def _formulas(formulas: Formulas, linker: Links, requires: Sequence[Statements]) -> Iterator[tuple[str, list[Row]]]:
    for title, lines in formulas.sections.items():
        definitions = [Definition(symbol.name, {read.name for read in value.free_symbols}) for symbol, value in lines]
        texts = (equation(symbol, value) for symbol, value in lines)
        yield title, list(map(Row, texts, linker.follow(definitions, {})))
    if formulas.requires:
        every = [NONE.union(*requires)] * len(formulas.requires)
        origins = requires if len(requires) == len(every) else every
        yield "NaN unless", list(map(Row, map(mathml, formulas.requires), origins))
