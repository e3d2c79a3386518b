"""Turns a .cu text into C++ that the simulator's headers can build."""

import re
from typing import NamedTuple

MOST_THREADS = 1024

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//(?:\\\r?\n|[^\n])*|/\*.*?\*/', re.DOTALL)
_BOUNDS = r"(?:__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)\s*)?"
_KERNEL = re.compile(rf'extern\s*"C"\s*__global__\s+{_BOUNDS}void\s+{_BOUNDS}(\w+)\s*\(')
_SHARED = re.compile(r"\b((?:(?:static|extern|volatile|(?:alignas|__align__)\s*\([^;{}]*?\))\s*)*)__shared__\b([^;]*);")
_INNERMOST_BRACKETS = re.compile(r"\[[^\[\]]*\]|\([^()]*\)")
_LINE = re.compile(r"^#line (\d+).*", re.MULTILINE)
_HELPER = re.compile(r"^(?:template <.*>\s)?DEVICE [^(\n]*?(\w+)\([^{;]*(?:;|\{.*\}$|\{\n(?:.*\n)*?\})", re.MULTILINE)
_BODY = re.compile(r'^extern "C" __global__(?:.*\n)*?\}', re.MULTILINE)
_ROW_LOOP = re.compile(r"\bfor \((?:int|long long) \w+_(?:start|done)(?:_\d+)? = ")
_PART = re.compile(
    r"(\w+)\* const (\w+) = (?:dynamic_shared<\1>\(\)|reinterpret_cast<\1\*>\(dynamic_shared<char>\(\) \+ (\d+)\));"
    r"  // (\d+) elements$",
    re.MULTILINE,
)
_REPLACED = ("load", "store", "dynamic_shared", "misalignment", "double_to_bf16")  # beside those with inline PTX


class Definition(NamedTuple):
    """Where a kernel stands in its text, and how many threads its blocks may have."""

    line: int
    most_threads: int


def translate(source: str, *, checked: bool) -> tuple[str, dict[str, Definition]]:
    """C++ in which every line has its number, and the text's kernels."""
    if checked:
        source = _PART.sub(lambda found: "SIMT_PART({}, {}, {}, {})".format(*found.groups("0")), source)
    code = _without_comments(source)
    kernels = _find_kernels(code)
    if checked:
        code = _mark_calls_and_passes(code)
    return _bind_shared_arrays(_drop_twinned(code)), kernels


def _drop_twinned(code: str) -> str:
    """Removes the helpers that `twins.h` has host versions of: those that access memory or hold inline PTX."""
    with_ptx = {_head(found) for found in _HELPER.finditer(code) if re.search(r"\basm\b", found[0])}

    def drop(found: re.Match[str]) -> str:
        return "\n" * found[0].count("\n") if found[1] in _REPLACED or _head(found) in with_ptx else found[0]

    return _HELPER.sub(drop, code)


def _head(helper: re.Match[str]) -> str:
    return re.split(r" \{|;", helper[0], maxsplit=1)[0]


def _mark_calls_and_passes(code: str) -> str:
    """Lets a fault inside a helper cite the kernel's line, and tells the profiler where a row is read again."""
    helpers = {found[1] for found in _HELPER.finditer(code)}.difference(_REPLACED)
    call = re.compile(r"\b(\w+)(?:<(?:[^<>()]|<[^<>()]*>)*>)?\((?!\))")

    def cite(found: re.Match[str]) -> str:
        moves_data = found[1] in helpers and re.search("load|store|block_|multiply_", found[1])
        return found[0] + "simt::At{__LINE__} = " if moves_data else found[0]

    def mark(kernel: re.Match[str]) -> str:
        return _ROW_LOOP.sub(r"if (simt::Pass simt_pass; true) \g<0>", call.sub(cite, kernel[0]))

    return _BODY.sub(mark, code) if helpers and "OPGEN_SIM" not in code else code


def _without_comments(source: str) -> str:
    """Every line keeps its number."""
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), source)


def numbered(source: str) -> dict[int, list[str]]:
    """The text of each line by its number, which `#line` may set. Of lines with one number, the last counts."""
    lines, number = {}, 1
    for text in source.split("\n"):
        found = _LINE.match(text)
        lines[number], number = [text], int(found[1]) if found else number + 1
    return lines


def _line_of(found: re.Match[str]) -> int:
    before = found.string[: found.start()]
    *_, last = None, *_LINE.finditer(before)
    return int(last[1]) + before.count("\n", last.end()) - 1 if last else before.count("\n") + 1


def _find_kernels(code: str) -> dict[str, Definition]:
    definitions = {}
    for found in _KERNEL.finditer(code):
        bound = re.search(r"__launch_bounds__\s*\(\s*(\d+)\s*[,)]", found[0])
        definitions[found[1]] = Definition(_line_of(found), min(int(bound[1]), MOST_THREADS) if bound else MOST_THREADS)
    return definitions


def _bind_shared_arrays(code: str) -> str:
    """Turns each `__shared__` array into a reference to memory that the runtime owns.

    A macro for the qualifier could not tell the sanitizer an array's name and size.
    """

    def bind(found: re.Match[str]) -> str:
        if "extern" in found[1]:  # only the preprocessor knows whether it stands under `#ifndef OPGEN_SIM`
            advice = "the simulator reaches dynamic shared memory only through dynamic_shared<T>()"
            return f'static_assert(false, "{advice}");' + "\n" * found[0].count("\n")
        declaration = re.sub(r"\bstatic\b", "", found[1] + found[2])
        bare, count = declaration, 1
        while count:
            bare, count = _INNERMOST_BRACKETS.subn(" ", bare)
        names = re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"<.*>", " ", bare, flags=re.DOTALL))
        layout = f"simt_shared_{found.start()}"
        return f"struct {layout} {{ {declaration}; }};" + "".join(f" SIMT_SHARED({layout}, {name});" for name in names)

    return _SHARED.sub(bind, code) if "__shared__" in code else code
