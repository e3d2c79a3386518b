"""PTX text in, its functions and variables out. Instructions are split into words here, but not understood."""

import math
import re
from dataclasses import dataclass, field


class UnsupportedError(Exception):
    """The PTX uses something that the executor does not know."""


@dataclass(frozen=True)
class Instruction:
    line: int
    guard: str | None  # a predicate, with "!" in front if it is negated
    spelling: str  # the opcode with its modifiers, as in "cvt.rn.f16.f32"
    operands: tuple[str, ...]


@dataclass(frozen=True)
class Label:
    name: str
    targets: tuple[str, ...] | None = None  # if it names a list of branch targets, and not a place


@dataclass(frozen=True)
class Registers:
    name: str
    count: int | None  # `%r<8>` declares %r0 to %r7
    is_predicate: bool


@dataclass(frozen=True)
class Variable:
    line: int
    space: str
    name: str
    type: str
    size: int  # in bytes; 0 for an array of unknown size
    alignment: int
    initializer: tuple[str, ...]


Block = list["Instruction | Label | Registers | Variable | Block"]


@dataclass
class Function:
    line: int
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    most_threads: int | None
    body: Block


@dataclass
class Program:
    functions: dict[str, Function] = field(default_factory=dict)  # those that have a body
    variables: dict[str, Variable] = field(default_factory=dict)


_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LINKAGE = r"(?:\.(?:visible|weak|extern|common)\s+)?"
_STATEMENT = re.compile(
    rf"""\s*(?:
      (?P<brace>[{{}}])
    | (?P<ignored>\.(?:version|target|address_size\s+64|file|loc)\b[^\n]*|\.pragma\b[^;]*;|;)
    | (?P<label>[\w$]+)\s*:(?!:)(?:\s*\.branchtargets(?P<targets>[^;]*);)?
    | {_LINKAGE}(?P<header>\.(?:entry|func)\b[^{{;]*[{{;])
    | {_LINKAGE}(?P<other>[^;]+);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)[{;]")
_HINT = re.compile(r"\.(?:maxntid|minnctapersm|maxnreg|noreturn)\b[\s\d,]*")
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?"
    r"\.(?P<type>[bsuf](?P<bits>8|16|32|64))\s+(?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?"
    r"(?P<name>[\w$]+)\s*(?P<shape>(?:\[\d*\])*)\s*(?:=(?P<initializer>.*))?",
    re.DOTALL,
)
_REGISTERS = re.compile(r"\.reg\s*\.(?:pred|[bsuf](?:8|16|32|64)|f16x2)\s+(.*)", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")


def parse(text: str) -> Program:
    text = _COMMENT.sub(lambda found: '""' if found[0][0] == '"' else "\n" * found[0].count("\n"), text).rstrip("\0 \n")
    program, open_blocks = Program(), list[Block]()
    position, line = 0, 1
    while position < len(text):
        found = _STATEMENT.match(text, position)
        if not found:
            raise UnsupportedError(f"line {line}: cannot parse {text[position:].strip()[:60]!r}")
        start = line + found[0].count("\n", 0, len(found[0]) - len(found[0].lstrip()))
        position, line = found.end(), line + found[0].count("\n")
        if found["header"]:
            if found["header"].endswith("{"):
                function = _function(found["header"], start)
                program.functions[function.name] = function
                open_blocks.append(function.body)
        elif found["ignored"]:
            continue
        elif not open_blocks:
            variable = _variable(found["other"] or found[0], start)
            program.variables[variable.name] = variable
        elif found["brace"] == "{":
            inner: Block = []
            open_blocks[-1].append(inner)
            open_blocks.append(inner)
        elif found["brace"]:
            open_blocks.pop()
        elif found["label"]:
            open_blocks[-1].append(Label(found["label"], found["targets"] and split(found["targets"])))
        else:
            open_blocks[-1] += _statement(found["other"].strip(), start)
    return program


def split(text: str) -> tuple[str, ...]:
    """The items of a list, with or without its brackets."""
    return tuple(re.findall(r"[^\s,{}]+", text.strip().removeprefix("(").removesuffix(")")))


def _function(header: str, line: int) -> Function:
    found = _HEADER.fullmatch(header)
    if not found or _HINT.sub("", found[5]).strip():
        raise UnsupportedError(f"line {line}: unsupported function header {(found[5] if found else header).strip()!r}")
    kind, results, name, parameters, hints = found.groups("")
    bound = re.search(r"\.maxntid([\s\d,]+)", hints)
    return Function(
        line,
        name,
        is_kernel=kind == "entry",
        results=[_variable(text, line) for text in results.split(",") if text.strip()],
        parameters=[_variable(text, line) for text in parameters.split(",") if text.strip()],
        most_threads=math.prod(map(int, split(bound[1]))) if bound else None,
        body=[],
    )


def _variable(text: str, line: int) -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if not found:
        raise UnsupportedError(f"line {line}: unsupported declaration {text.strip()[:60]!r}")
    width = int(found["bits"]) // 8
    size = width * math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", found["shape"]))
    alignment, initializer = int(found["alignment"] or width), split(found["initializer"] or "")
    return Variable(line, found["space"], found["name"], found["type"], size, alignment, initializer)


def _statement(text: str, line: int) -> Block:
    if found := _INSTRUCTION.fullmatch(text):
        return [Instruction(line, found[1], found[2], tuple(_OPERAND.findall("".join(found[3].split()))))]
    if found := _REGISTERS.fullmatch(text):
        declared = (name.rstrip(">").partition("<") for name in split(found[1]))
        return [Registers(name, int(count) if count else None, ".pred" in text) for name, _, count in declared]
    return [_variable(text, line)]
