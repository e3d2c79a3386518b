"""The kernel IR as text, one statement on each line, for `opgen show --ir`."""

import dataclasses
from collections.abc import Iterator, Sequence

from opgen.ir.nodes import Op
from opgen.lower.expressions import Address, Apply, Call, Const, Item, Registers, Threads, Var
from opgen.lower.statements import Assign, Comment, Declare, For, If, Invoke, KernelCode, Statement


def listing(kernel: KernelCode) -> str:
    parameters = ", ".join(_declared(parameter.var) for parameter in (*kernel.columns, *kernel.parameters))
    shared = [f"    shared {array.var.names[0]}: {array.var.type}[{array.count}]" for array in kernel.shared]
    return "\n".join([f"kernel {kernel.name}({parameters})", *shared, *_lines(kernel.body, "    ")])


def _declared(var: Var) -> str:
    return f"{var.names[0]}: {var.type}{'*' * var.pointer}{''.join(f'[{size}]' for size in var.shape)}"


def _lines(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, Declare):
            yield indent + _declared(statement.var) + (f" = {_text(statement.value)}" if statement.value else "")
        elif not isinstance(statement, Comment):
            yield indent + _text(statement)
        if isinstance(statement, If | For):
            yield from _lines(statement.body, indent + "    ")


def _text(part: object) -> str:
    match part:
        case Var(names=(name, *_)):
            return name
        case Const(value=value) | Op(value=value):
            return str(value)
        case Item():
            return f"{_text(part.array)}[{_text(part.indices)}]"
        case Registers():
            return f"&{_text(part.first)}"
        case Apply():
            return f"{part.op.value}({_text(part.args)})"
        case Address():
            return " + ".join(map(_text, (part.base, *part.offsets)))
        case Call() | Invoke():
            return f"{part.function}{f'<{_text(part.constants)}>' * bool(part.constants)}({_text(part.args)})"
        case Threads():
            return f"threads {part.mask:#x}"
        case Assign():
            return f"{_text(part.target)} {f'{part.op.value}=' if part.op else '='} {_text(part.value)}"
        case For():
            limits = _text((part.start, part.stop, part.step))
            return f"{'unrolled ' * bool(part.unroll)}for {_text(part.var)} in range({limits}):"
        case If():
            return f"if {_text(part.condition)}:"
        case tuple():
            return ", ".join(map(_text, part))
    if not dataclasses.is_dataclass(part):
        return str(part)
    values = (getattr(part, field.name) for field in dataclasses.fields(part) if field.name != "type")
    return f"{type(part).__name__}({', '.join(_text(value) for value in values if value is not None and value != ())})"
