"""What sm_90's integer instructions compute: enough to know which way a thread goes at a branch.

A thread's state maps each register, predicate and word of memory to its value. What is not in it is unknown: most data,
floating-point results, and the result of any instruction that is not modelled here.
"""

import operator
import re
import struct
from collections.abc import Callable, Sequence

import numpy as np

from opgen.runtime.cuda.sass import Instruction

State = dict[str, int]
Reader = Callable[[State], int]  # raises KeyError if the value is unknown
Formula = Callable[[State], Sequence[int]]  # a value for each destination

MASK = 2**32 - 1
FIXED = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}
_PREDICATE = re.compile(r"!?U?P[\dT]$")
_REGISTER = re.compile(r"(U?R)(\d+|Z)$")
_CONSTANT = re.compile(r"c\[0x0\]\[(0x\w+)\]$")
_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def constant(offset: int) -> str:
    """The name of a word in the constant bank, which holds a launch's geometry and arguments."""
    return f"c[0x0][{offset:#x}]"


def word_at(address: int) -> str:
    """The name of a word of global memory."""
    return f"[{address:#x}]"


def reader(text: str) -> Reader:
    """Reads an operand. The negative of 0 is 2^32, so that a subtraction carries as the hardware's does."""
    if re.fullmatch(r"-?0x\w+", text):
        value = int(text, 16) & MASK
        return lambda state: value
    name = text[1:]
    match text[0]:
        case "-":
            return lambda state: (state[name] ^ MASK) + 1
        case "~":
            return lambda state: state[name] ^ MASK
        case "!":
            return lambda state: state[name] ^ 1
    return operator.itemgetter(text)


def effect(instruction: Instruction) -> tuple[list[str], Formula | None]:
    """The names that an instruction writes, and their values if it is modelled."""
    opcode, *modifiers = instruction.mnemonic.split(".")
    if opcode.startswith("U") and opcode[1:] in _MODELS:
        opcode = opcode[1:]  # the same on a warp's uniform registers
    operands = [text.strip().removesuffix(".reuse") for text in instruction.operands.split(",")]
    if opcode == "R2P":
        return [f"P{bit}" for bit in range(7) if int(operands[-1], 16) >> bit & 1], _unpack_predicates(operands)
    count = _count_destinations(opcode, operands)
    written = [name for text in operands[:count] for name in _spread(text, _width(opcode, modifiers))]
    model = _MODELS.get(opcode)
    formula = model(modifiers, operands[count:], operands[:count]) if model else None
    return ["nowhere" if name in FIXED else name for name in written], formula


def _count_destinations(opcode: str, operands: Sequence[str]) -> int:
    kinds = "".join("P" if _PREDICATE.match(text) else "R" if _REGISTER.match(text) else "x" for text in operands)
    if opcode in ("BRA", "BRX", "RET", "WARPSYNC", "BAR", "NANOSLEEP", "BREAK"):
        return 0
    pattern = "P?P?" if opcode.endswith("SETP") or opcode in ("PLOP3", "FCHK") else "P?R?P?P?"
    return re.match(pattern, kinds).end()  # type: ignore[union-attr]


def _width(opcode: str, modifiers: Sequence[str]) -> int:
    """The registers of a result."""
    if "128" in modifiers:
        return 4
    converts = opcode in ("F2I", "FRND") and not {"S64", "U64", "F64"}.isdisjoint(modifiers)
    doubles = opcode in ("DADD", "DMUL", "DFMA") or (opcode == "I2F" and "F64" in modifiers)
    if opcode == "F2F":
        converts = modifiers[0] == "F64"
    return 2 if converts or doubles or opcode == "CS2R" or {"64", "WIDE"}.intersection(modifiers) else 1


def _spread(text: str, width: int) -> list[str]:
    """An operand and the words after it."""
    if (register := _REGISTER.match(text)) and register[2] != "Z":
        return [f"{register[1]}{int(register[2]) + word}" for word in range(width)]
    if found := _CONSTANT.match(text):
        return [constant(int(found[1], 16) + 4 * word) for word in range(width)]
    return [text] * (1 if _PREDICATE.match(text) else width)


def _pair(text: str) -> Reader:
    low, high = map(reader, _spread(text.lstrip("-~"), 2))
    flip, add = (2**64 - 1) * (text[0] in "-~"), text[0] == "-"
    return lambda state: ((low(state) | high(state) << 32) ^ flip) + add


def _signed(value: int) -> int:
    return ((value & MASK) ^ 2**31) - 2**31


def _numbers(modifiers: Sequence[str]) -> Callable[[int], int]:
    return MASK.__and__ if "U32" in modifiers else _signed


def _carried(total: int) -> tuple[int, int, int]:
    return total & MASK, total >> 32 >= 1, total >> 32 >= 2


def _move(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula:
    words = [reader(text) for text in _spread(sources[0], 2 if "64" in modifiers or sources[0] == "SRZ" else 1)]
    if {"U8", "S8", "U16", "S16"}.intersection(modifiers):
        words = [reader("part of a word")]
    return lambda state: [word(state) for word in words]


def _load(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula | None:
    found = re.search(r"\[(R\d+)\.64(?:\+(-?0x\w+))?\]$", sources[0])
    if not found or {"U8", "S8", "U16", "S16"}.intersection(modifiers):
        return None
    base, offset, words = _pair(found[1]), int(found[2] or "0", 16), _width("LDG", modifiers)
    return lambda state: [state[word_at(base(state) + offset + 4 * word)] for word in range(words)]


def _add(_: Sequence[str], sources: Sequence[str], __: Sequence[str]) -> Formula:
    terms = [reader(text) for text in sources]
    return lambda state: _carried(sum([term(state) for term in terms]))


def _multiply(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula:
    a, b, carry = map(reader, (*sources[:2], sources[3] if "X" in modifiers else "RZ"))
    wide, number = {"WIDE", "HI"}.intersection(modifiers), _numbers(modifiers)
    c = _pair(sources[2]) if wide else reader(sources[2])

    def formula(state: State) -> Sequence[int]:
        total = number(a(state)) * number(b(state)) % 2**64 + c(state) + carry(state)
        return (total & MASK, total >> 32 & MASK, total >> 64 & 1)["HI" in modifiers :]

    return formula


def _shift_add(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula:
    texts = list(sources)
    carry = reader(texts.pop() if "X" in modifiers else "RZ")
    shift, (a, b, high) = int(texts.pop(), 16), map(reader, [*texts, "RZ"][:3])

    def formula(state: State) -> Sequence[int]:
        whole = _signed(a(state)) if "SX32" in modifiers else (a(state) & MASK) | high(state) << 32
        return _carried((whole << shift >> 32 * ("HI" in modifiers) & MASK) + b(state) + carry(state))

    return formula


def _funnel(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula:
    low, amount, high = map(reader, sources)
    top = _signed if {"S32", "S64"}.intersection(modifiers) else int
    most = 64 if {"S64", "U64"}.intersection(modifiers) else 32

    def formula(state: State) -> Sequence[int]:
        whole = low(state) | top(high(state)) << 32
        shift = amount(state) % most if "W" in modifiers else min(amount(state), most)
        return ((whole << shift if "L" in modifiers else whole >> shift) >> 32 * ("HI" in modifiers) & MASK,)

    return formula


def _look_up(table: int, a: int, b: int, c: int) -> int:
    rows = (row for row in range(8) if table >> row & 1)
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) & MASK for row in rows)


def _logic(_: Sequence[str], sources: Sequence[str], destinations: Sequence[str]) -> Formula:
    a, b, c, table, other = map(reader, sources)

    def formula(state: State) -> Sequence[int]:
        value = _look_up(table(state), a(state), b(state), c(state))
        return (bool(value or other(state)), value)[-len(destinations) :]

    return formula


def _predicate_logic(_: Sequence[str], sources: Sequence[str], __: Sequence[str]) -> Formula | None:
    if not all(map(_PREDICATE.match, sources[:3])):
        return None
    a, b, c, *tables = map(reader, sources)
    return lambda state: [table(state) >> (4 * a(state) + 2 * b(state) + c(state)) & 1 for table in tables]


def _compare(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula:
    a, b, other, *low_words = map(reader, sources)
    holds, number = _COMPARISONS[modifiers[0]], _numbers(modifiers)
    join = next(_JOINS[name] for name in modifiers if name in _JOINS)

    def formula(state: State) -> Sequence[int]:
        left, right = number(a(state)), number(b(state))
        result = low_words[0](state) if low_words and left == right else holds(left, right)
        return join(result, other(state)), join(result ^ 1, other(state))

    return formula


def _select(_: Sequence[str], sources: Sequence[str], __: Sequence[str]) -> Formula:
    a, b, first = map(reader, sources)
    return lambda state: (a(state) if first(state) else b(state),)


def _extreme(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula:
    *terms, b, least = map(reader, sources)
    number, floor = _numbers(modifiers), 0 if "RELU" in modifiers else -(2**31)

    def formula(state: State) -> Sequence[int]:
        pick = min if least(state) else max
        return (max(pick(number(sum([term(state) for term in terms])), number(b(state))), floor) & MASK,)

    return formula


def _absolute(_: Sequence[str], sources: Sequence[str], __: Sequence[str]) -> Formula:
    a = reader(sources[0])
    return lambda state: (abs(_signed(a(state))),)


def _pack_predicates(_: Sequence[str], sources: Sequence[str], __: Sequence[str]) -> Formula:
    rest, mask = reader(sources[1]), int(sources[2], 16)
    return lambda state: (rest(state) & ~mask | sum(state[f"P{bit}"] << bit for bit in range(7) if mask >> bit & 1),)


def _unpack_predicates(operands: Sequence[str]) -> Formula:
    word, mask = reader(operands[1]), int(operands[2], 16)
    return lambda state: [word(state) >> bit & 1 for bit in range(7) if mask >> bit & 1]


def _two_halves(_: Sequence[str], sources: Sequence[str], __: Sequence[str]) -> Formula | None:
    """The compiler also loads a constant as -0 * 0 + a pair of float16."""
    if list(sources[:2]) != ["-RZ", "RZ"] or len(sources) != 4 or "NAN" in "".join(sources):
        return None
    word = struct.unpack("I", struct.pack("2e", float(sources[3]), float(sources[2])))
    return lambda state: word


# An integer division starts from a reciprocal in floating point: I2F.RP, MUFU.RCP, F2I.


def _as_float(bits: int) -> float:
    return struct.unpack("f", struct.pack("I", bits & MASK))[0]


def _as_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


def _round_up(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula | None:
    a = _pair(sources[0]) if "U64" in modifiers else reader(sources[0])

    def formula(state: State) -> Sequence[int]:
        bits = _as_bits(a(state))
        return (bits + (_as_float(bits) < a(state)),)

    return formula if "RP" in modifiers else None


def _reciprocal(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula | None:
    a = reader(sources[0])
    return (lambda state: (_as_bits(1 / _as_float(a(state))),)) if modifiers == ["RCP"] else None


def _truncate(modifiers: Sequence[str], sources: Sequence[str], _: Sequence[str]) -> Formula | None:
    a = reader(sources[0])
    unsigned = {"U32", "U64"}.intersection(modifiers) and "TRUNC" in modifiers and "F64" not in modifiers
    return (lambda state: divmod(int(_as_float(a(state))), 2**32)[::-1]) if unsigned else None


_MODELS: dict[str, Callable[[Sequence[str], Sequence[str], Sequence[str]], Formula | None]] = {
    **dict.fromkeys(("MOV", "LDC", "S2R", "S2UR", "CS2R", "R2UR"), _move),
    **dict.fromkeys(("IADD3", "VIADD"), _add),
    **dict.fromkeys(("VIMNMX", "VIADDMNMX"), _extreme),
    "LDG": _load,
    "IMAD": _multiply,
    "LEA": _shift_add,
    "SHF": _funnel,
    "LOP3": _logic,
    "PLOP3": _predicate_logic,
    "ISETP": _compare,
    "SEL": _select,
    "IABS": _absolute,
    "P2R": _pack_predicates,
    "HFMA2": _two_halves,
    "I2F": _round_up,
    "MUFU": _reciprocal,
    "F2I": _truncate,
}
