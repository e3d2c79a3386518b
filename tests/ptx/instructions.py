"""What each instruction that works on registers computes, after the PTX ISA, as a C++ function of 64-bit words.

Every register is such a word. An instruction reads as many of its low bits as its type has.
"""

import functools
import re
from typing import NamedTuple

from ptx.parse import UnsupportedError


class Form(NamedTuple):
    """`pattern` matches a whole spelling. The other fields may name its groups in braces.

    `{t}` is the instruction's type, `{bits}` its width, `{u}` the unsigned type of that width and `{wide}` the type
    of twice that width. The groups `round`, `ftz` and `sat` take effect without a mention.
    """

    pattern: str
    types: str  # of the result ("void" for none) and then of the operands, which the expressions call a, b, c and d
    value: str  # may use the flag `carry`, and the instruction's `line`
    second: str = ""  # the predicate q of a destination `p|q`


class Meaning(NamedTuple):
    has_result: bool
    operand_types: tuple[str, ...]
    parameters: str
    hidden_arguments: tuple[str, ...]  # which follow the operands
    bodies: tuple[str, ...]  # one for each destination


def _type(choices: str, group: str = "t") -> str:
    return rf"\.(?P<{group}>{choices})"


INT, SIGNED, BITS = _type("[su](?:16|32|64)"), _type("s(?:16|32|64)"), _type("b(?:16|32|64)")
NARROW_INT, LONG_INT, LONG_BITS = _type("[su](?:16|32)"), _type("[su](?:32|64)"), _type("b(?:32|64)")
LOGICAL, WORD = _type("pred|b(?:16|32|64)"), _type("[bsu](?:16|32|64)")
F32, F64, FLOAT, ANY_FLOAT = _type("f32"), _type("f64"), _type("f32|f64"), _type("b?f16(?:x2)?|f32|f64")
SCALAR_FLOAT, ANY_INT = "b?f16|f32|f64", "[su](?:8|16|32|64)"
ROUND, TO_INTEGER = r"(?:\.(?P<round>r[nzmp]))", r"\.(?P<whole>r[nzmp])i"
FTZ, SAT, CC = r"(?P<ftz>\.ftz)?", r"(?P<sat>\.sat)?", r"(?P<cc>\.cc)?"

UNARY, BINARY, TERNARY = "{t} {t}", "{t} {t} {t}", "{t} {t} {t} {t}"
LOW_PRODUCT, HIGH_PRODUCT = "({u})(a * b)", "({u})(({wide})a * b >> {bits})"

INTEGER_FORMS = [
    Form(f"add{INT}", BINARY, "a + b"),
    Form(f"sub{INT}", BINARY, "a - b"),
    Form(rf"mul\.lo{INT}", BINARY, LOW_PRODUCT),
    Form(rf"mul\.hi{INT}", BINARY, HIGH_PRODUCT),
    Form(rf"mul\.wide{NARROW_INT}", "{wide} {t} {t}", "({wide})a * b"),
    Form(rf"mad\.lo{INT}", TERNARY, f"{LOW_PRODUCT} + c"),
    Form(rf"mad\.hi{INT}", TERNARY, f"{HIGH_PRODUCT} + c"),
    Form(rf"mad\.wide{NARROW_INT}", "{wide} {t} {t} {wide}", "({wide})a * b + c"),
    Form(f"div{INT}", BINARY, "b ? ({wide})a / b : -1"),  # the ISA leaves division by zero open
    Form(f"rem{INT}", BINARY, "b ? ({wide})a % b : -1"),
    Form(f"abs{SIGNED}", UNARY, "a < 0 ? -a : a"),
    Form(f"neg{SIGNED}", UNARY, "-a"),
    Form(f"min{INT}", BINARY, "a < b ? a : b"),
    Form(f"max{INT}", BINARY, "a > b ? a : b"),
    *(
        Form(
            rf"{name}(?:(?P<c>c){half}{CC}|{half}(?P<cc2>\.cc)){LONG_INT}",
            types,
            f"with_carry(({{u}})({left}) {sign} (u128)({{u}}){right} {sign} ({{c}} && carry), {{bits}}, "
            "{cc} || {cc2}, carry)",
        )
        for name, half, types, left, sign, right in [
            ("add", "", BINARY, "a", "+", "b"),
            ("sub", "", BINARY, "a", "-", "b"),
            ("mad", r"\.lo", TERNARY, LOW_PRODUCT, "+", "c"),
            ("mad", r"\.hi", TERNARY, HIGH_PRODUCT, "+", "c"),
        ]
    ),
]

BIT_FORMS = [
    Form(f"and{LOGICAL}", BINARY, "a & b"),
    Form(f"or{LOGICAL}", BINARY, "a | b"),
    Form(f"xor{LOGICAL}", BINARY, "a ^ b"),
    Form(f"not{BITS}", UNARY, "~a"),
    Form(r"not\.pred", "pred pred", "!a"),
    Form(f"cnot{BITS}", UNARY, "!a"),
    Form(r"lop3\.b32", "b32 b32 b32 b32 u8", "look_up(a, b, c, d)"),
    Form(f"shl{BITS}", "{t} {t} u32", "b < {bits} ? (u64)a << b : 0"),
    Form(f"shr{WORD}", "{t} {t} u32", "({wide})a >> at_most(b, {bits})"),
    Form(r"shf\.l\.wrap\.b32", "b32 b32 b32 u32", "joined(b, a) << c % 32 >> 32"),
    Form(r"shf\.r\.wrap\.b32", "b32 b32 b32 u32", "joined(b, a) >> c % 32"),
    Form(r"shf\.l\.clamp\.b32", "b32 b32 b32 u32", "joined(b, a) << at_most(c, 32) >> 32"),
    Form(r"shf\.r\.clamp\.b32", "b32 b32 b32 u32", "joined(b, a) >> at_most(c, 32)"),
    Form(f"popc{LONG_BITS}", "u32 {t}", "__builtin_popcountll(a)"),
    Form(f"clz{LONG_BITS}", "u32 {t}", "{bits} - 1 - highest_bit(a)"),
    Form(f"bfind{LONG_INT}", "u32 {t}", "highest_bit(a < 0 ? ~a : a)"),
    Form(rf"bfind\.shiftamt{_type('u32|u64')}", "u32 {t}", "a ? {bits} - 1 - highest_bit(a) : -1"),
    Form(f"brev{LONG_BITS}", UNARY, "reversed(a) >> (64 - {bits})"),
    Form(f"bfe{LONG_INT}", "{t} {t} u8 u8", "extract(a, b, c, {bits}, ({t})-1 < 0)"),
    Form(f"bfi{LONG_BITS}", "{t} {t} {t} u8 u8", "insert(a, b, c, d)"),
    Form(r"prmt\.b32", "b32 b32 b32 b32", "permute(joined(b, a), c)"),
    Form(rf"selp{_type('[bsu](?:16|32|64)|f32|f64')}", "{t} {t} {t} pred", "c ? a : b"),
    Form(rf"mov{_type('pred|[bsu](?:16|32|64)|f32|f64')}", UNARY, "a"),
]

FLOAT_FORMS = [
    Form(f"add{ROUND}?{FTZ}{SAT}{ANY_FLOAT}", BINARY, "canonical(a + b)"),
    Form(f"sub{ROUND}?{FTZ}{SAT}{ANY_FLOAT}", BINARY, "canonical(a - b)"),
    Form(f"mul{ROUND}?{FTZ}{SAT}{ANY_FLOAT}", BINARY, "canonical(a * b)"),
    Form(f"(?:fma|mad){ROUND}{FTZ}{SAT}{ANY_FLOAT}", TERNARY, "canonical(fused(a, b, c))"),
    Form(f"div{ROUND}{FTZ}{FLOAT}", BINARY, "canonical(a / b)"),
    Form(f"rcp{ROUND}{FTZ}{FLOAT}", UNARY, "canonical(1 / a)"),
    Form(f"sqrt{ROUND}{FTZ}{FLOAT}", UNARY, "canonical(root(a))"),
    Form(f"abs{FTZ}{ANY_FLOAT}", UNARY, "__builtin_signbit(a) ? -a : a"),
    Form(f"neg{FTZ}{ANY_FLOAT}", UNARY, "-a"),
    Form(f"copysign{FLOAT}", BINARY, "!__builtin_signbit(a) == !__builtin_signbit(b) ? b : -b"),
    Form(rf"min{FTZ}(?P<nan>\.NaN)?{ANY_FLOAT}", BINARY, "canonical(extreme(a, b, false, {nan}))"),
    Form(rf"max{FTZ}(?P<nan>\.NaN)?{ANY_FLOAT}", BINARY, "canonical(extreme(a, b, true, {nan}))"),
    Form(rf"testp\.finite{FLOAT}", "pred {t}", "__builtin_isfinite(a)"),
    Form(rf"testp\.infinite{FLOAT}", "pred {t}", "__builtin_isinf(a)"),
    Form(rf"testp\.number{FLOAT}", "pred {t}", "a == a"),
    Form(rf"testp\.notanumber{FLOAT}", "pred {t}", "a != a"),
]

# The errors are the bounds that the ISA and CUDA's table of intrinsics give.
APPROXIMATE_FORMS = [
    Form(rf"ex2\.approx{FTZ}{F32}", UNARY, "within_ulps(__builtin_exp2(a), 2)"),
    Form(rf"lg2\.approx{FTZ}{F32}", UNARY, "approximate_lg2(a)"),
    Form(rf"rcp\.approx{FTZ}{F32}", UNARY, "within_ulps(1.0 / a, 1)"),
    Form(rf"sqrt\.approx{FTZ}{F32}", UNARY, "within_ulps(__builtin_sqrt(a), 1)"),
    Form(rf"rsqrt\.approx{FTZ}{F32}", UNARY, "within_ulps(1 / __builtin_sqrt(a), 2)"),
    Form(rf"sin\.approx{FTZ}{F32}", UNARY, "within(__builtin_sin(a), 0x1p-21)"),
    Form(rf"cos\.approx{FTZ}{F32}", UNARY, "within(__builtin_cos(a), 0x1p-21)"),
    Form(rf"tanh\.approx{F32}", UNARY, "within_ulps(__builtin_tanh(a), 4096)"),
    Form(rf"div\.full{FTZ}{F32}", BINARY, "within_ulps((f64)a / b, 2)"),
    Form(rf"div\.approx{FTZ}{F32}", BINARY, "within_ulps(a * (__builtin_fabs(b) > 0x1p126 ? 0.0 / b : 1.0 / b), 2)"),
    Form(rf"rcp\.approx(?P<ftz>\.ftz){F64}", UNARY, "upper_word(1 / upper_word(a))"),
    Form(rf"rsqrt\.approx(?P<ftz>\.ftz){F64}", UNARY, "upper_word(1 / root(upper_word(a)))"),
    Form(rf"rsqrt\.approx{F64}", UNARY, "1 / root(a)"),
]

_ORDERS = {"eq": "a == b", "ne": "a < b || a > b", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b"}
_UNSIGNED_NAMES = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_UNORDERED = "a != a || b != b"
_COMPARISONS = [
    *((name, f"[su](?:16|32|64)|{SCALAR_FLOAT}", test) for name, test in _ORDERS.items()),
    *((name, "b(?:16|32|64)", _ORDERS[name]) for name in ("eq", "ne")),
    *((name, "u(?:16|32|64)", _ORDERS[same]) for name, same in _UNSIGNED_NAMES.items()),
    *((f"{name}u", SCALAR_FLOAT, f"{_UNORDERED} || {test}") for name, test in _ORDERS.items()),
    ("nan", SCALAR_FLOAT, _UNORDERED),
    ("num", SCALAR_FLOAT, f"!({_UNORDERED})"),
]
COMPARISON_FORMS = [
    form
    for name, types, test in _COMPARISONS
    for form in (
        Form(rf"setp\.{name}{FTZ}{_type(types)}", "pred {t} {t}", test, f"!({test})"),
        Form(rf"set\.{name}{FTZ}\.[su]32{_type(types)}", "u32 {t} {t}", f"{test} ? -1 : 0"),
        Form(rf"set\.{name}{FTZ}{_type('b?f16|f32', 'to')}{_type(types)}", "{to} {t} {t}", f"{test} ? 1 : 0"),
        *(
            Form(
                rf"setp\.{name}\.{word}{FTZ}{_type(types)}",
                "pred {t} {t} pred",
                f"({test}) {sign} c",
                f"!({test}) {sign} c",
            )
            for word, sign in {"and": "&", "or": "|", "xor": "^"}.items()
        ),
    )
]

CONVERSION_FORMS = [
    Form(f"cvt{_type(ANY_INT, 'to')}{_type(ANY_INT)}", "{to} {t}", "a"),
    Form(rf"cvt\.sat{_type(ANY_INT, 'to')}{_type(ANY_INT)}", "{to} {t}", "clamped<{to}>(a)"),
    Form(f"cvt{ROUND}{FTZ}{SAT}{_type(SCALAR_FLOAT, 'to')}{_type(ANY_INT)}", "{to} {t}", "a"),
    Form(f"cvt{ROUND}{FTZ}{SAT}{_type(SCALAR_FLOAT, 'to')}{_type(SCALAR_FLOAT)}", "{to} {t}", "canonical(({to})a)"),
    Form(f"cvt{FTZ}{SAT}{_type('f32', 'to')}{_type('b?f16|f32')}", "{to} {t}", "canonical(({to})a)"),
    Form(f"cvt{FTZ}{SAT}{_type('f64', 'to')}{_type(SCALAR_FLOAT)}", "{to} {t}", "a"),
    Form(rf"cvt{TO_INTEGER}{FTZ}{SAT}{_type(SCALAR_FLOAT)}\.(?P=t)", UNARY, "canonical(({t})whole(a, {whole}))"),
    Form(
        rf"cvt{TO_INTEGER}{FTZ}(?:\.sat)?{_type(ANY_INT, 'to')}{_type(SCALAR_FLOAT)}",
        "{to} {t}",
        "to_integer<{to}>(whole(a, {whole}), {bits})",
    ),
    Form(r"cvt\.(?P<round>r[nz])\.(?P<to>b?f16)x2\.f32", "b32 f32 f32", "encode_{to}(a) << 16 | encode_{to}(b)"),
    Form(r"cvt\.rn\.satfinite\.(?P<to>e4m3|e5m2)x2\.f32", "b16 f32 f32", "encode_{to}(a) << 8 | encode_{to}(b)"),
]

WARP_FORMS = [
    Form(
        r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32",
        "b32 b32 b32 b32 b32",
        "shuffle(a, source_lane({mode}, b, c), d, line)",
        "source_lane({mode}, b, c) >= 0",
    ),
    Form(r"vote\.sync\.ballot\.b32", "b32 pred b32", "ballot(a, b, line)"),
    Form(r"vote\.sync\.any\.pred", "pred pred b32", "ballot(a, b, line) != 0"),
    Form(r"vote\.sync\.all\.pred", "pred pred b32", "ballot(a, b, line) == b"),
    Form(r"vote\.sync\.uni\.pred", "pred pred b32", "ballot(a, b, line) == (a ? b : 0)"),
    Form(rf"match\.any\.sync{LONG_BITS}", "b32 {t} b32", "match(a, b, line)"),
    *(
        Form(
            rf"redux\.sync\.{name}{_type(types)}",
            "{t} {t} b32",
            f"reduce<{{t}}>(a, b, line, []({{t}} x, {{t}} y) -> {{t}} {{{{ return {step}; }}}})",
        )
        for name, types, step in [
            ("add", "[su]32", "x + y"),
            ("min", "[su]32", "x < y ? x : y"),
            ("max", "[su]32", "x > y ? x : y"),
            ("and", "b32", "x & y"),
            ("or", "b32", "x | y"),
            ("xor", "b32", "x ^ y"),
        ]
    ),
    Form(r"bar\.warp\.sync", "void b32", "sync_warp(a, line)"),
    Form(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?", "void u32", "sync_block(a, line)"),
    Form(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?", "void u32 u32", "sync_some(a, b, line)"),
    Form(r"(?:bar|barrier)(?:\.cta)?\.red\.or(?:\.aligned)?\.pred", "pred u32 pred", "any_in_block(a, b, line)"),
    Form("trap", "void", 'fail("the kernel ran `trap`.", line)'),
]

FORMS = INTEGER_FORMS + BIT_FORMS + FLOAT_FORMS + APPROXIMATE_FORMS + COMPARISON_FORMS + CONVERSION_FORMS + WARP_FORMS
_FLAGS = ("c", "cc", "cc2", "nan")  # groups that an expression sees as true or false
_compiled = functools.cache(re.compile)


@functools.cache
def meaning(spelling: str, operand_count: int) -> Meaning:
    """`operand_count` includes the destination."""
    for form in FORMS:
        count = len(form.types.removeprefix("void").split())
        if count == operand_count and (found := _compiled(form.pattern).fullmatch(spelling)):
            return _meaning(form, found.groupdict())
    raise UnsupportedError(f"unsupported instruction `{spelling}` with {operand_count} operands")


def _meaning(form: Form, groups: dict[str, str | None]) -> Meaning:
    names = {**groups, **{flag: str(bool(groups.get(flag))).lower() for flag in _FLAGS}}
    is_pair = (groups.get("t") or "").endswith("x2")
    if scalar := re.fullmatch(r"([a-z]+)(\d+)(?:x2)?", groups.get("t") or ""):
        kind, bits = scalar[1], int(scalar[2])
        names |= {"t": f"{kind}{bits}", "bits": str(bits), "u": f"u{bits}", "wide": f"{kind}{2 * bits}"}
    result, *operands = form.types.format(**names).split()
    words = [f"{letter}_bits" for letter in "abcd"[: len(operands)]]
    hidden = {name: kind for name, kind in {"carry": "bool&", "line": "int"}.items() if name in form.value}
    parameters = ", ".join([f"u64 {word}" for word in words] + [f"{kind} {name}" for name, kind in hidden.items()])
    bodies = [_body(result, operands, value.format(**names), groups) for value in (form.value, form.second) if value]
    if is_pair:
        low, high = ", ".join(words), ", ".join(f"{word} >> 16" for word in words)
        bodies = [f"auto half = []({parameters}) -> u64 {{ {bodies[0]} }}; return half({high}) << 16 | half({low});"]
    return Meaning(result != "void", tuple(operands), parameters, tuple(hidden), tuple(bodies))


def _body(result: str, operands: list[str], value: str, groups: dict[str, str | None]) -> str:
    def flushed(kind: str, text: str) -> str:
        # In a conversion or a comparison, .ftz leaves all but the f32 side alone.
        applies = kind == "f32" or (kind in ("f16", "f64") and "to" not in groups)
        return f"flush_{kind}({text})" if groups.get("ftz") and applies else text

    steps = [f"const {kind} {x} = {flushed(kind, _decoded(kind, f'{x}_bits'))};" for kind, x in zip(operands, "abcd")]
    if result == "void":
        return " ".join([*steps, f"{value}; return 0;"])
    if groups.get("round") not in (None, "rn"):
        steps.append(f"const Rounding rounding({groups['round']});")
    steps.append(f"{result} result = {value};")
    if groups.get("sat"):
        steps.append("result = result > 1 ? 1 : result > 0 ? result : 0;")
    return " ".join([*steps, f"return {_encoded(result, flushed(result, 'result'))};"])


def _decoded(kind: str, word: str) -> str:
    if kind in ("f32", "f64"):
        return f"__builtin_bit_cast({kind}, (u{kind[1:]}){word})"
    return f"decode_{kind}({word})" if kind.endswith("f16") else f"({kind}){word}"


def _encoded(kind: str, value: str) -> str:
    if kind in ("f32", "f64"):
        return f"__builtin_bit_cast(u{kind[1:]}, {value})"
    return f"encode_{kind}({value})" if kind.endswith("f16") else value
