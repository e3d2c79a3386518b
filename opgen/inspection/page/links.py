"""Finds the statements of a spec that each formula, buffer and line of CUDA comes from.

A value with a name of the spec's, and its gradient, come from the statements that made that name. Any other value
comes from where the values that read it come from.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from opgen.inspection.page.listing import Statements
from opgen.ir.naming import identifier

NONE: Statements = frozenset()
KERNEL = re.compile(r'^extern "C" __global__ [^\n]*?(\w+)\($')

# What the compiler adds to a name, for another copy or another form of its value
_ADDED = re.compile(
    r"^(new|next|other|previous|loaded|saved|partial|inv)_|_(ptr|at|value|carry|out|earlier|later|\d+)$"
)
_HEADER = re.compile(r"(?:(?:NO_)?UNROLL )?(?:for|if) \(")
_TYPE = re.compile(
    r"(?:(?:const|__shared__|__align__\(\d+\)|unsigned|long) )*\w+(?:<[^=]*>)?\*?(?: const| __restrict__)? (?=\w)"
)
_WORD = re.compile(r"\b[A-Za-z_]\w*\b(?![(<]\S)")


class Definition(NamedTuple):
    name: str
    reads: Collection[str]


class Links:
    def __init__(self, names: Mapping[str, Statements]) -> None:
        self._names: dict[str, Statements] = {}
        self._pointers: dict[bool, dict[str, Statements]] = {False: {}, True: {}}  # the forward's, and the backward's
        for name, statements in names.items():
            for spelled in {name, identifier(name)}:
                self._names[spelled] = self._names.get(spelled, NONE) | statements
        for name, statements in names.items():
            self._names.setdefault(f"d{name}", statements)
            self._names.setdefault(identifier(f"d{name}"), statements)

    def named(self, name: str) -> Statements:
        while not self._names.get(name) and (shorter := _ADDED.sub("", name, count=1)) != name:
            name = shorter
        return self._names.get(name, NONE)

    def of_buffer(self, name: str) -> Statements:
        """Call it after `of_cuda`, which finds the readers of a buffer that has no name of the spec's."""
        pointer = f"{identifier(name)}_ptr"
        return self.named(name) or self._pointers[False].get(pointer) or self._pointers[True].get(pointer, NONE)

    def follow(self, definitions: Sequence[Definition], known: dict[str, Statements]) -> list[Statements]:
        """`known` has the unnamed values whose readers have been seen, and is added to."""
        for definition in [*reversed(definitions)] * 2:  # a loop's body may read what a later line of it defines
            origin = self.named(definition.name) or known.get(definition.name, NONE)
            known.update({name: known.get(name, NONE) | origin for name in definition.reads})
        return [self.named(name) or known.get(name, NONE) for name, _ in definitions]

    def of_cuda(self, lines: Sequence[str], backward: Collection[str]) -> list[Statements]:
        """For each line. What a `backward` kernel reads says nothing about the forward kernel that wrote it."""
        origins, buffers = [NONE] * len(lines), self._pointers
        for name, span in reversed(kernels(lines).items()):
            known, definitions = dict(buffers[name in backward]), dict(_definitions(lines, span, self.named))
            for number, origin in zip(definitions, self.follow(list(definitions.values()), known)):
                origins[number] = origin
            buffers[name in backward] |= {name: origin for name, origin in known.items() if name.endswith("_ptr")}
            result = NONE  # of the phase, which its comment describes
            for number in reversed(span):
                result = (result or origins[number]) if lines[number].strip() else NONE
                if lines[number].lstrip().startswith("//"):
                    origins[number] = result
        return origins


def kernels(lines: Sequence[str]) -> dict[str, range]:
    """The lines of each kernel, from its head to its closing brace."""
    heads = ((found[1], number) for number, line in enumerate(lines) if (found := KERNEL.match(line)))
    ends = [*(number for number, line in enumerate(lines, 1) if line.startswith("}")), len(lines)]
    return {name: range(number, next(end for end in ends if end > number)) for name, number in heads}


def _definitions(
    lines: Sequence[str], span: range, named: Callable[[str], Statements]
) -> Iterator[tuple[int, Definition]]:
    """The lines that write data. Those that only find a thread's place serve every statement, and are left out."""
    variables, data = set[str](), set[str]()
    for number in span[1:]:
        line = lines[number].partition("//")[0].strip()
        statement = _past_headers(line)
        declared = None if statement.startswith("return") else _TYPE.match(statement)
        words = _WORD.findall(statement[declared.end() :] if declared else statement)
        variables.update(words[:1] if declared else ())
        name = next((word for word in words if word in variables), None)
        if name is None:
            continue
        reads = data.intersection(_WORD.findall(line))
        given = bool(declared) and not line.endswith(";") and not re.match(r"n_|\w+_stride$", name)
        if reads or given or named(name) or re.match(r"(const )?(float|double) |[^=]*\]( =|;)", statement):
            data.add(name)
        if name in data:
            yield number, Definition(name, reads - {name})


def _past_headers(line: str) -> str:
    """A line without the `for (...)` and `if (...)` that start it."""
    while found := _HEADER.match(line):
        depth, end = 1, found.end()
        while depth and end < len(line):
            depth, end = depth + (line[end] == "(") - (line[end] == ")"), end + 1
        line = line[end:].lstrip()
    return line
