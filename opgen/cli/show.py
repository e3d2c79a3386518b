"""`opgen show`: an op's CUDA, or another view of it."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from opgen.cli import terminal, words
from opgen.errors import ArgumentError
from opgen.inspection.drawing import to_dot
from opgen.inspection.specialization import Specialization
from opgen.runtime.cuda import sass as disassembler

_AFTER = (
    "The pass for --ir, such as trace, differentiate (the default), schedule or lower. A wrong name lists them all."
)
_LANGUAGES = {"cuda": "cuda", "math": "python", "plan": "text", "ir": "python", "sass": "text", "dot": "dot"}


def show(
    arguments: words.Words,
    math: Annotated[bool, typer.Option("--math", help="The formulas of the outputs and the gradients.")] = False,
    plan: Annotated[bool, typer.Option("--plan", help="The launches, buffers, memory and estimated times.")] = False,
    ir: Annotated[bool, typer.Option("--ir", help="The compiler's state after a pass: see --after.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="The machine code. Needs CuPy and nvdisasm.")] = False,
    dot: Annotated[bool, typer.Option("--dot", help="The graphs, for Graphviz.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page of linked views.")] = None,
    after: Annotated[str | None, typer.Option(metavar="PASS", help=_AFTER)] = None,
    arch: Annotated[str, typer.Option(metavar="sm_NN", help="The target of --sass.")] = "sm_90",
) -> None:
    """Print an op's CUDA, or another view of it."""
    ir = ir or (after is not None and not dot)
    views = [view for view, on in {"math": math, "plan": plan, "ir": ir, "sass": sass, "dot": dot}.items() if on]
    views += ["html"] * (html is not None)
    if len(views) > 1:
        raise ArgumentError(f"--{views[0]} and --{views[1]} are different views. Give one.")
    view = views[0] if views else "cuda"
    with contextlib.redirect_stdout(sys.stderr):  # what a spec prints must not end up in `opgen show ... > file.cu`
        text = _text(_specialize(arguments), view, arch, after or "differentiate")
    if html is None:
        terminal.print_code(text, _LANGUAGES[view])
    else:
        html.expanduser().write_text(text, encoding="utf-8")
        print(f"Wrote {html}.")


def _specialize(arguments: list[str]) -> Specialization:
    first, *others = words.read(arguments)
    if others:
        names = ", ".join(request.found.name for request in (first, *others))
        file = first.found.folder.sources[first.found.module].path
        raise ArgumentError(f"show takes one op, and here are several: {names}. Pick one: {file}:{first.found.name}")
    if len(first.given) > 1:
        several = next(name for name in first.given[0] if len({given[name] for given in first.given}) > 1)
        raise ArgumentError(f"show takes one signature, and {several} has several values. Give one.")
    return first.found.op.specialize(**(first.given[0] if first.given else {}))


def _text(specialization: Specialization, view: str, arch: str, after: str) -> str:
    match view:
        case "math":
            return str(specialization.formulas)
        case "plan":
            return specialization.plan_with_cost()
        case "html":
            return specialization.html()
        case "ir":
            return str(specialization.ir(after))
        case "dot":
            return to_dot(specialization.ir(after).graphs)
        case "sass":
            return "\n".join(
                f"// {k.name} on {arch}: {k.registers} registers, {k.spill_bytes} bytes spilled, {k.shared_bytes} "
                f"bytes shared\n{disassembler.disassemble(k.cubin, k.name)}"
                for k in specialization.compile(arch)
            )
    return specialization.source
