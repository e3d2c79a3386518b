"""The `__init__.py` of a generated package."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2


@dataclass(frozen=True)
class Declaration:
    """An op's signature and docstring as Python text, and the names of its .cu files."""

    name: str
    parameters: Sequence[str]
    returns: str
    docstring: str
    sources: Sequence[str]


def render_init(ops: Sequence[Declaration], classes: Mapping[str, str]) -> str:
    """`classes` gives the module that each exported class is imported from."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opgen.templates", "package"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    names = sorted([*classes, *(op.name for op in ops)], key=lambda name: (not name.isupper(), name))
    imports = {module: [n for n in names if classes.get(n) == module] for module in sorted(classes.values())}
    used = " ".join(line for op in ops for line in (*op.parameters, op.returns))
    typing = [name for name in ("Annotated", "Any", "Literal") if re.search(rf"\b{name}\b", used)]
    relative = any(module.startswith(".") for module in imports)
    template = environment.get_template("init.py.j2")
    return template.render(typing=typing, imports=imports.items(), relative=relative, ops=ops, names=names)
