"""`opgen generate`: writes an importable package, or says whether one is up to date."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from opgen import options
from opgen.cli import terminal, words
from opgen.errors import ArgumentError
from opgen.inspection import signatures
from opgen.packages import folders
from opgen.packages.sources import Found
from opgen.runtime.describe import describe


def generate(
    arguments: words.Words,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The package's folder.")],
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and fail if DIR is stale.")] = False,
    c: Annotated[bool, typer.Option("--c", help="Also write DIR/c: launchers that need no Python.")] = False,
    max_variants: words.MostVariants = words.MOST_VARIANTS,
) -> None:
    """Write an importable package of ops.

    It has a .cu file for each example and each signature given. softmax=true,false gives several.
    """
    from opgen.packages.writing import Kernels, package_files

    requests, output = words.read(arguments, max_variants), output.expanduser()
    if any(request.found.folder.path.resolve() == output.resolve() for request in requests):
        raise ArgumentError(f"{output} holds the specs. Give -o a folder of its own, such as {output / 'kernels'}.")
    cases = [(request.found, bound) for request in requests for bound in _signatures(request, max_variants, c)]
    compiled = []
    with options.config(batch_invariant=False):  # what a package runs; the environment must not change its bytes
        for found, bound in terminal.progress(cases, "compiling", lambda case: case[0].name):
            function = bound.match.function
            compiled.append(Kernels(found, bound, function.program(function.variant())))
    files = package_files([request.found for request in requests], compiled, output, c=c)
    changes = folders.compare(output, files)
    summary = f"{terminal.count(len(requests), 'op')}, {terminal.count(len(compiled), '.cu file')}"
    if not changes:
        print(f"{output} is up to date: {summary}.")
    elif check:
        _report_stale(output, changes)
    else:
        for kept in folders.update(output, files, changes):
            print(f"warning: a file was edited by hand. That version is now {kept}.", file=sys.stderr)
        for name in changes.missing + changes.different:
            if name.endswith((".cu", "/launchers.h")):
                print(output / name)
        print(f"Wrote {output}: {summary}.")
        if not output.resolve().name.isidentifier():
            print(f"warning: `import` cannot spell {output.resolve().name!r}. Rename the folder.", file=sys.stderr)


def _signatures(request: words.Request, most: int, c: bool) -> list[signatures.Bound]:
    found = request.found
    bound = [signatures.bind(found.op, signature) for signature in (*found.op.examples, *request.given)]
    distinct = {
        (describe(each.arguments, each.match.function, found.folder.package), each.match.trace.graph.digest()): each
        for each in reversed(bound)
    }
    if len(distinct) > most:
        raise ArgumentError(
            f"{found.name} has {len(distinct)} signatures, over the limit of {most}. Give fewer, or raise "
            "--max-variants."
        )
    return list(reversed(distinct.values())) or _by_default(found, c)


def _by_default(found: Found, c: bool) -> list[signatures.Bound]:
    """With no example and no signature, the defaults serve if the annotations give every comptime size."""
    with contextlib.suppress(signatures.MissingError):
        return [signatures.bind(found.op, {})]
    print(
        f"warning: {found.name} gets no .cu file{' and no C launcher' if c else ', and will compile on first use'}. "
        "To ship one, give its sizes as name=value, or in @og.op(examples=[...]).",
        file=sys.stderr,
    )
    return []


def _report_stale(output: Path, changes: folders.Changes) -> None:
    kinds = {"missing": changes.missing, "different": changes.different, "left over": changes.unwanted}
    for kind, names in kinds.items():
        for name in names:
            print(f"{'edited' if name in changes.edited else kind}: {output / name}")
    print(f"{output} is stale. Run the same command without --check.")
    raise typer.Exit(1)
