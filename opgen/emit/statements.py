"""Prints a kernel of the kernel IR as CUDA."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opgen.emit.expressions import TYPES, ExpressionPrinter
from opgen.emit.identifiers import comment, name_variables
from opgen.ir.nodes import Op
from opgen.lower.expressions import ONE, Address, Expr, Var
from opgen.lower.statements import (
    Assign,
    Barrier,
    Comment,
    Declare,
    For,
    If,
    Invoke,
    KernelCode,
    LoadVector,
    Parameter,
    ReduceEach,
    ReducePair,
    Return,
    SharedArray,
    Statement,
    Store,
    StoreVector,
    While,
)
from opgen.passes.tuning import WARP

WIDTH = 116  # of a line, where there is a choice
_INDENT = "    "
_UPDATES = {None: "=", Op.ADD: "+=", Op.MUL: "*=", Op.OR: "|=", Op.AND: "&="}


class KernelText(NamedTuple):
    name: str
    notes: list[str]
    table: list[str]  # the fields of a grouped launch's table
    bounds: str
    parameters: list[str]
    body: list[str]


def print_kernel(kernel: KernelCode) -> KernelText:
    unnamed = _Printer({})  # finds the functions that no variable may hide
    list(unnamed.block(kernel.body, 0))
    printer = _Printer(name_variables(kernel, unnamed.functions))
    table = [f"{_type(column.var)} {printer(column.var)}[{kernel.sets}];" for column in kernel.columns]
    declared = [(f"const __grid_constant__ {kernel.name}_sets sets", "")] * bool(table)
    declared += [(printer.parameter(parameter), parameter.meaning) for parameter in kernel.parameters]
    texts = [text + ("," if number < len(declared) - 1 else ") {") for number, (text, _) in enumerate(declared)]
    width = max(map(len, texts))
    parameters = [f"{text:{width}}  // {comment(note)}" if note else text for text, (_, note) in zip(texts, declared)]
    shared = [printer.shared(array) for array in kernel.shared]
    body = [*shared, *[""] * bool(shared), *printer.block(kernel.body, 1)]
    bounds = f"{kernel.block}, 1" if kernel.all_registers else str(kernel.block)
    return KernelText(kernel.name, list(map(comment, kernel.notes)), table, bounds, parameters, body)


def _type(var: Var) -> str:
    return TYPES[var.type] + "*" * var.pointer


class _Printer(ExpressionPrinter):
    def parameter(self, parameter: Parameter) -> str:
        const = "const " * (parameter.var.pointer and not parameter.written)
        return f"{const}{_type(parameter.var)}{' __restrict__' * parameter.restrict} {self(parameter.var)}"

    def shared(self, array: SharedArray) -> str:
        element, name = TYPES[array.var.type], self(array.var)
        if array.offset is None:
            return f"__shared__ __align__(16) {element} {name}[{array.count}];"
        start = f"dynamic_shared<char>() + {array.offset}"
        start = f"reinterpret_cast<{element}*>({start})" if array.offset else f"dynamic_shared<{element}>()"
        return f"{element}* const {name} = {start};  // {array.count} elements"

    def block(self, body: Sequence[Statement], depth: int) -> Iterator[str]:
        for number, statement in enumerate(body):
            if isinstance(statement, Comment):
                text = comment("".join(piece if isinstance(piece, str) else self(piece) for piece in statement.text))
                lines = textwrap.wrap(text, WIDTH - 4 * depth - 3, subsequent_indent=_INDENT, break_on_hyphens=False)
                yield from [*[""] * (number > 0), *(f"// {line}" for line in lines)]
            elif isinstance(statement, If | For):
                yield from self._compound(statement, depth)
            else:
                yield f"{self._simple(statement)};"

    def _compound(self, statement: If | For, depth: int) -> list[str]:
        if isinstance(statement, If):
            header = f"{'while' if isinstance(statement, While) else 'if'} ({self(statement.condition)})"
        else:
            name, pragma = self(statement.var), {True: "UNROLL ", False: "NO_UNROLL ", None: ""}[statement.unroll]
            advance = f"++{name}" if statement.step == ONE else f"{name} += {self(statement.step)}"
            start = f"{_type(statement.var)} {name} = {self(statement.start)}"
            header = f"{pragma}for ({start}; {name} < {self(statement.stop)}; {advance})"
        lines = list(self.block(statement.body, depth + 1))
        if len(lines) == 1 and not isinstance(statement.body[0], For) and 4 * depth + len(header + lines[0]) < WIDTH:
            return [f"{header} {lines[0]}"]
        return [f"{header} {{", *(line and _INDENT + line for line in lines), "}"]

    def _simple(self, statement: Statement) -> str:
        match statement:
            case Declare(var=var, value=value):
                const = " const" * statement.constant
                declared = f"{_type(var)}{const}" if var.pointer else f"{const} {_type(var)}".lstrip()
                start = "" if value is None else " = {}" if var.shape else f" = {self(value)}"
                return f"{declared} {self(var)}{''.join(f'[{size}]' for size in var.shape)}{start}"
            case Assign(target=target, value=Address(base=base, offsets=offsets)) if base is target:
                return f"{self(target)} += {' + '.join(map(self, offsets))}"
            case Assign():
                return f"{self(statement.target)} {_UPDATES[statement.op]} {self(statement.value)}"
            case Store():
                return self.call("store", [statement.address, statement.value])
            case LoadVector():
                return self._vector("load", statement, [statement.registers, statement.address])
            case StoreVector():
                return self._vector("store", statement, [statement.address, statement.registers])
            case ReduceEach(kind=kind, threads=threads):
                return self.collective("block_reduce_each", kind, threads, [statement.registers], statement.count)
            case ReducePair(kind=kind, threads=threads):
                return self.collective("block_reduce_pair", kind, threads, [statement.first, statement.second])
            case Barrier(threads=threads):
                whole = {0: "__syncthreads()", WARP: "__syncwarp()"}
                return whole.get(threads) or self.call("sync_group", [], [threads])
            case Invoke():
                return self.call(statement.function, statement.args, statement.constants)
        assert isinstance(statement, Return), statement
        return "return"

    def _vector(self, verb: str, statement: LoadVector | StoreVector, args: list[Expr]) -> str:
        if (ragged := statement.ragged) is None:
            return self.call(f"{verb}_vector", args, [statement.width])
        if ragged.staging is None:
            return self.call(f"{verb}_up_to", [*args, ragged.left], [statement.width * ragged.count])
        constants = [statement.width, ragged.count, ragged.lanes, ragged.slot]
        halves = verb == "load" and statement.address.type in ("float16", "bfloat16")
        return self.call(f"{verb}_ragged{'_halves' * halves}", [*args, ragged.left, ragged.staging], constants)
