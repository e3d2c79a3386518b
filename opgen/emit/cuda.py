"""The .cu text of a program, with the kernels first, and the header that the files of a package share."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import jinja2

from opgen.emit import helpers
from opgen.emit.identifiers import comment
from opgen.emit.statements import print_kernel
from opgen.ir.plan import INCLUDE
from opgen.lower.statements import KernelCode

# The lines that start the three sections of a text
_DECLARATIONS = "// ---- Declarations\n"
_KERNELS = "// ---- Kernels\n"
_DEFINITIONS = "\n// ---- Helpers\n"


def print_program(name: str, kernels: Sequence[KernelCode]) -> str:
    """One self-contained text. Only what the kernels name is declared above them."""
    text = _template("kernels.cu.j2").render(kernels=list(map(print_kernel, kernels)))
    used = helpers.words(text)
    needed = helpers.needed(used)
    named = used.union({"DEVICE"}, *(h.uses for h in needed if not h.is_function and h.provides & used))
    named |= (
        helpers.words(" ".join(line for h in needed if h.provides & named for line in h.prototypes)) & helpers.types()
    )
    declared = [helper for helper in needed if helper.provides & named]
    runs = itertools.groupby(declared, key=lambda helper: helper.is_function)
    declarations = (
        "\n".join(line for h in run for line in h.prototypes) if functions else helpers.joined(h.text for h in run)
        for functions, run in runs
    )
    definitions = (
        h.after_prototypes if h in declared else h.text for h in needed if h.is_function or h not in declared
    )
    return _template("program.cu.j2").render(
        name=comment(name),
        declarations=f"{_DECLARATIONS}\n{helpers.joined(declarations)}",
        kernels=_KERNELS + text,
        definitions=f"{_DEFINITIONS}\n{helpers.joined(definitions)}",
    )


def without_helpers(source: str) -> str:
    """A text of `print_program`, with the header included in place of the helpers."""
    title, _, rest = source.partition(f"\n{_DECLARATIONS}")
    return f"{title}\n{INCLUDE}\n{rest.partition(_KERNELS)[2].rpartition(_DEFINITIONS)[0]}"


def header(sources: Iterable[str]) -> str:
    """The helpers of all these texts."""
    needed = helpers.needed(set[str]().union(*map(helpers.words, sources)))
    return _template("header.cuh.j2").render(helpers=helpers.joined(helper.text for helper in needed))


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opgen.templates", "cuda"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name)
