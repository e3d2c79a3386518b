"""A parsed program in, C++ out: names, memory, branches and calls. `instructions.py` has all other instructions."""

import re
import struct
from collections import ChainMap
from collections.abc import Iterator

from ptx import instructions, tensor_cores
from ptx.parse import Block, Function, Instruction, Label, Program, Registers, UnsupportedError, Variable, split

_INDICES = {"tid": "thread_index", "ntid": "block_size", "ctaid": "block_index", "nctaid": "grid_size"}
_SPECIAL_REGISTERS = {
    **{f"%{name}.{axis}": f"self()->{member}.{axis}" for name, member in _INDICES.items() for axis in "xyz"},
    "%laneid": "lane()",
    "%lanemask_lt": "((1u << lane()) - 1)",
    "WARP_SZ": "32",
}
_INTEGER = re.compile(r"(-?(?:0[xX][0-9a-fA-F]+|[1-9]\d*|0))U?")
_FLOAT_BITS = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")
_DECIMAL = re.compile(r"-?\d+\.\d*(?:[eE][-+]?\d+)?")
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")
_ACCESS = re.compile(
    r"(?P<opcode>ld|st)(?:\.volatile)?(?:\.(?P<space>global|shared|local|const|param))?(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt))*"
    r"(?:\.v(?P<count>[248]))?\.(?P<type>(?P<kind>[bsuf])(?P<bits>8|16|32|64))"
)
_CVTA = re.compile(r"cvta(?P<to>\.to)?\.(?P<space>global|shared|local|const|param)\.u64")
_LDMATRIX = re.compile(r"ldmatrix\.sync\.aligned\.m8n8\.x4(?P<trans>\.trans)?\.shared\.b16")
_MMA = re.compile(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(?P<kind>b?f16)\.(?P=kind)\.f32")
_FORMATS = {"u8": "B", "u16": "H", "u32": "I", "u64": "Q", "f32": "f", "f64": "d"}


def translate(program: Program) -> str:
    """C++ that exports each kernel as the simulator's runtime expects. Only what a kernel can reach is translated."""
    unit = _Unit(program)
    for function in program.functions.values():
        if function.is_kernel:
            unit.function(function)
    return unit.text()


def _literal(text: str, kind: str) -> int | None:
    """The bits of a constant that stands where an operand of type `kind` is expected, or None if it is no constant."""
    if (found := _INTEGER.fullmatch(text)) and "f" not in kind:
        return int(found[1], 0) % 2**64
    if (found := _FLOAT_BITS.fullmatch(text)) and kind[1:] == ("32" if found[1] else "64"):
        return int(found[1] or found[2], 16)
    if _DECIMAL.fullmatch(text) and kind in ("f32", "f64"):
        return int.from_bytes(struct.pack("<" + _FORMATS[kind], float(text)), "little")
    return None


class _Unit:
    """What the functions of a module share."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.declarations: list[str] = []
        self.definitions: list[str] = []
        self.statics = bytearray()
        self._names: dict[object, str] = {}

    def text(self) -> str:
        statics = f"alignas(256) u8 statics[] = {{{', '.join(map(str, self.statics or [0]))}}};"
        head = ['#include "tensor_cores.h"', statics, f"const u64 STATIC_BYTES = {len(self.statics)};"]
        return "\n".join([*head, *self.declarations, *self.definitions, ""])

    def _new_name(self, key: object, stem: str) -> str:
        self._names[key] = re.sub(r"\W", "_", f"{stem}_{len(self._names)}")
        return self._names[key]

    def operation(self, spelling: str, parameters: str, body: str) -> str:
        """The name of a function with this body. A call for each instruction compiles sooner than its arithmetic."""
        if (parameters, body) not in self._names:
            name = self._new_name((parameters, body), spelling)
            self.declarations.append(f"static u64 {name}({parameters}) {{ {body} }}")
        return self._names[parameters, body]

    def table(self, declarator: str, initializer: str) -> str:
        """The name of a constant. `declarator` has {} in its place."""
        if initializer not in self._names:
            name = self._new_name(initializer, "table")
            self.declarations.append(f"static const {declarator.format(name)} = {initializer};")
        return self._names[initializer]

    def address_of(self, variable: Variable) -> str:
        """The host's address of a shared, global or constant variable."""
        if variable not in self._names:
            self._names[variable] = self._shared(variable) if variable.space == "shared" else self._static(variable)
        return self._names[variable]

    def _shared(self, variable: Variable) -> str:
        if not variable.size:
            return "shared_array(DYNAMIC_SHARED)"
        name = self._new_name(variable, "shared")
        # CuPy's reductions keep numbers in their one array of chars, which works since it comes first in the window.
        alignment = 16 if variable.alignment == 1 else variable.alignment
        fields = f'"{variable.name}", {variable.size}, {alignment}, {variable.line}'
        self.declarations.append(f"static const simt::SharedDeclaration {name} = {{{fields}}};")
        return f"shared_array({name})"

    def _static(self, variable: Variable) -> str:
        contents, width = b"", int(variable.type[1:]) // 8
        for text in variable.initializer:
            if (bits := _literal(text, variable.type)) is None:
                raise UnsupportedError(f"unsupported initializer `{text}` of {variable.name}")
            contents += bits.to_bytes(8, "little")[:width]
        self.statics += bytes(-len(self.statics) % variable.alignment)
        offset = len(self.statics)
        self.statics += contents.ljust(variable.size, b"\0")
        return f"(u64)(statics + {offset})"

    def function(self, function: Function) -> str:
        """The C++ name of a function, which is translated when it is first asked for."""
        if function.name not in self._names:
            name = self._new_name(function.name, "function")
            count = len(function.results + function.parameters)
            pointers = ", ".join(f"u8* passed{number}" for number in range(count))
            head = f"static void {name}({'const char* arguments' if function.is_kernel else pointers})"
            self.declarations.append(f"{head};")
            self.definitions.append("\n".join([f"{head} {{", *_Body(self, function).lines(), "}"]))
            if function.is_kernel:
                self._export(function, name)
        return self._names[function.name]

    def _export(self, kernel: Function, name: str) -> None:
        sizes = "".join(f"{parameter.size}, " for parameter in kernel.parameters)
        formats = "".join(_FORMATS.get(parameter.type, "s") for parameter in kernel.parameters)
        self.definitions += [
            f"static const unsigned {name}_sizes[] = {{{sizes}0}};",
            f'extern "C" __attribute__((visibility("default"))) const simt::Export simt_export_{kernel.name} = '
            f'{{{name}, "{formats}", {name}_sizes}};',
        ]


class _Body:
    """One function. All of its declarations move to the top, where a `goto` cannot jump over them."""

    def __init__(self, unit: _Unit, function: Function) -> None:
        self.unit, self.function = unit, function
        self.prologue: list[str] = []
        self.arrays: dict[Variable, str] = {}
        self.registers: dict[tuple[int, str], str] = {}
        self.labels = 0
        self.uses_shared = False
        self.names: ChainMap[str, object] = ChainMap(dict(unit.program.variables))

    def lines(self) -> list[str]:
        offset = 0
        for number, variable in enumerate(self.function.results + self.function.parameters):
            self.names[variable.name] = variable
            if self.function.is_kernel:  # a copy on the fiber's stack is aligned, and exempt from the sanitizer
                self.prologue.append(
                    f"__builtin_memcpy({self._array(variable)}, arguments + {offset}, {variable.size});"
                )
                offset += variable.size
            else:
                self.arrays[variable] = f"passed{number}"
        statements = list(self._block(self.function.body))
        return [
            f"u64 r[{len(self.registers) + 1}], sink; bool carry = false;",
            "__builtin_memset(r, 0xff, sizeof r);",  # a register that was never written reads as NaN
            *["const u64 window = shared_window();"] * self.uses_shared,
            *self.prologue,
            *statements,
        ]

    def _block(self, block: Block) -> Iterator[str]:
        self.names = self.names.new_child()
        for label in block:
            if isinstance(label, Label):
                self.labels += 1
                self.names[label.name] = label.targets or f"label{self.labels}"
        for item in block:
            match item:
                case Instruction():
                    yield self._guarded(item)
                case Label(name, None):
                    yield f"{self.names[name]}:;"
                case Registers(name, None) | Variable(name=name):
                    self.names[name] = item
                case Registers(name, int(count)):
                    self.names.update(dict.fromkeys((f"{name}{number}" for number in range(count)), item))
                case list():
                    yield from self._block(item)
        self.names = self.names.parents

    # Operands

    def _array(self, variable: Variable) -> str:
        if variable not in self.arrays:
            self.arrays[variable] = f"array{len(self.arrays)}"
            self.prologue.append(f"alignas({variable.alignment}) u8 {self.arrays[variable]}[{variable.size}];")
        return self.arrays[variable]

    def _register(self, text: str) -> str:
        if text == "_":
            return "sink"
        if not isinstance(declaration := self.names.get(text), Registers):
            raise UnsupportedError(f"unsupported operand `{text}`")
        return self.registers.setdefault((id(declaration), text), f"r[{len(self.registers)}]")

    def _value(self, text: str, kind: str) -> str:
        if text[0] == "!":
            return f"!{self._register(text[1:])}"
        if text in _SPECIAL_REGISTERS:
            return _SPECIAL_REGISTERS[text]
        if (bits := _literal(text, kind)) is not None:
            return f"{bits:#x}ull"
        name, _, offset = text.partition("+")
        if isinstance(variable := self.names.get(name), Variable):
            return f"({self._address_of(variable)} + {self._value(offset or '0', 's64')})"
        return self._register(text)

    def _address_of(self, variable: Variable) -> str:
        if variable.space in ("local", "param"):
            return f"(u64){self._array(variable)}"
        address = self.unit.address_of(variable)
        return self._from_generic(address) if variable.space == "shared" else address

    def _address(self, text: str) -> str:
        if not (found := _ADDRESS.fullmatch(text)):
            raise UnsupportedError(f"unsupported address `{text}`")
        return f"{self._value(found[1], 'u64')} + {self._value(found[2] or '0', 's64')}"

    def _from_generic(self, address: str) -> str:
        self.uses_shared = True
        return f"(u32)({address} - window)"

    def _to_generic(self, shared_address: str) -> str:
        self.uses_shared = True
        return f"window + (u32)({shared_address})"

    # Instructions

    def _guarded(self, instruction: Instruction) -> str:
        try:
            statement = self._statement(instruction)
            return f"if ({self._value(instruction.guard, 'pred')}) {statement}" if instruction.guard else statement
        except UnsupportedError as error:
            raise UnsupportedError(f"line {instruction.line}, in {self.function.name}: {error}") from None

    def _statement(self, instruction: Instruction) -> str:
        spelling, operands = instruction.spelling, instruction.operands
        match spelling:
            case "bra" | "bra.uni":
                return f"goto {self.names[operands[0]]};"
            case "brx.idx" | "brx.idx.uni":
                targets = self.names[operands[1]]
                assert isinstance(targets, tuple)
                cases = "".join(f"case {number}: goto {self.names[name]}; " for number, name in enumerate(targets))
                stray = f'fail("brx.idx has no such target.", {instruction.line});'
                return f"switch ((u32){self._value(operands[0], 'u32')}) {{ {cases}default: {stray} }}"
            case "ret" | "ret.uni":
                return "return;"
            case "exit" if self.function.is_kernel:
                return "return;"
            case "call" | "call.uni":
                return self._call(instruction)
            case "mov.b16" | "mov.b32" | "mov.b64" if "{" in (operands[0][0], operands[1][0]):
                return self._move_parts(int(spelling[-2:]), *operands)
            case "cp.async.cg.shared.global" if operands[2:3] == ("16",):
                return self._copy(instruction)
            case "cp.async.wait_all":
                return f"wait_all({instruction.line});"
        if found := _LDMATRIX.fullmatch(spelling):
            table = self.unit.table("Holder {}[32][8]", tensor_cores.ldmatrix_table(bool(found["trans"])))
            address, targets = self._to_generic(self._address(operands[1])), map(self._register, split(operands[0]))
            return f"load_matrices({table}, {address}, {instruction.line}, {', '.join(targets)});"
        if found := _MMA.fullmatch(spelling):
            table = self.unit.table("Fragments {}", tensor_cores.mma_table(found["kind"]))
            kinds = ("f32", "b32", "b32", "f32")
            values = (self._value(part, kind) for text, kind in zip(operands, kinds) for part in split(text))
            return f"multiply_add({table}, decode_{found['kind']}, {instruction.line}, {', '.join(values)});"
        if found := _ACCESS.fullmatch(spelling):
            return self._access(instruction, found)
        if found := _CVTA.fullmatch(spelling):
            address = self._value(operands[1], "u64")
            if found["space"] == "shared":
                address = self._from_generic(address) if found["to"] else self._to_generic(address)
            return f"{self._register(operands[0])} = {address};"
        return self._compute(instruction)

    def _compute(self, instruction: Instruction) -> str:
        spelling, operands = instruction.spelling, instruction.operands
        meaning = instructions.meaning(spelling, len(operands))
        values = [self._value(*operand) for operand in zip(operands[meaning.has_result :], meaning.operand_types)]
        values += [str(instruction.line) if name == "line" else name for name in meaning.hidden_arguments]
        targets = [self._register(text) for text in operands[0].split("|")] if meaning.has_result else ["sink"]
        if len(targets) > len(meaning.bodies):
            raise UnsupportedError(f"unsupported second destination of `{spelling}`")
        first, *second = (
            f"{self.unit.operation(spelling, meaning.parameters, body)}({', '.join(values)})"
            for body in meaning.bodies[: len(targets)]
        )
        if not second:
            return f"{targets[0]} = {first};"
        return f"{{ const u64 first = {first}; {targets[1]} = {second[0]}; {targets[0]} = first; }}"

    def _move_parts(self, bits: int, target: str, source: str) -> str:
        """Packs or unpacks. The first part has the lowest bits."""
        parts = split(target if target[0] == "{" else source)
        width = bits // len(parts)
        if target[0] == "{":
            moves = (f"{self._register(part)} = packed >> {width * n};" for n, part in enumerate(parts))
            return f"{{ const u64 packed = {self._value(source, f'b{bits}')}; {' '.join(moves)} }}"
        shifted = (f"(u64)(u{width}){self._value(part, f'b{width}')} << {width * n}" for n, part in enumerate(parts))
        return f"{self._register(target)} = {' | '.join(shifted)};"

    def _access(self, instruction: Instruction, found: re.Match[str]) -> str:
        is_store, space = found["opcode"] == "st", found["space"]
        place, data = instruction.operands[:: 1 if is_store else -1]
        parts, address = split(data), self._address(place)
        if len(parts) != int(found["count"] or 1):
            raise UnsupportedError(f"unsupported operands of `{instruction.spelling}`")
        element = ("s" if found["kind"] == "s" else "u") + found["bits"]  # a signed load fills its register's top
        if space == "shared":
            address = self._to_generic(address)
        pointer = "address"
        if space in (None, "global", "shared"):
            pointer = f"checked(address, {len(parts) * int(found['bits']) // 8}, {int(is_store)}, line)"
        if is_store:
            values = [self._value(part, found["type"]) for part in parts]
        else:
            values = [self._register(part) for part in parts]
        slots = range(len(parts))
        parameters = "u64 address, int line" + "".join(f", u64{'' if is_store else '&'} x{n}" for n in slots)
        moves = " ".join(f"p[{n}] = x{n};" if is_store else f"x{n} = p[{n}];" for n in slots)
        name = self.unit.operation(found[0], parameters, f"auto p = ({element}*){pointer}; {moves} return 0;")
        return f"{name}({address}, {instruction.line}, {', '.join(values)});"

    def _copy(self, instruction: Instruction) -> str:
        """A fourth operand is ignore-src if it is a predicate, and otherwise src-size."""
        to, source, _, *rest = instruction.operands
        if rest and not getattr(self.names.get(rest[0]), "is_predicate", False):
            raise UnsupportedError(f"unsupported src-size of `{instruction.spelling}`")
        ignored = self._register(rest[0]) if rest else "false"
        target = self._to_generic(self._address(to))
        return f"start_copy({target}, {self._address(source)}, {ignored}, {instruction.line});"

    def _call(self, instruction: Instruction) -> str:
        name, *rest = (text for text in instruction.operands if text[0] != "(")
        if name == "__assertfail":
            return f'fail("an assertion failed.", {instruction.line});'
        if rest or name not in self.unit.program.functions:
            raise UnsupportedError(f"unsupported call of `{name}`, which the module does not define")
        arrays = []
        for text in (item for group in instruction.operands if group[0] == "(" for item in split(group)):
            if not isinstance(variable := self.names.get(text), Variable):
                raise UnsupportedError(f"unsupported argument `{text}`, which is no .param")
            arrays.append(self._array(variable))
        return f"{self.unit.function(self.unit.program.functions[name])}({', '.join(arrays)});"
