"""A C header and a .cu file of launchers, which do for dense arrays what `opgen.runtime.bound` does with a plan."""

import hashlib
import importlib.resources
import math
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgen.emit.host import UnservedError, print_values
from opgen.emit.identifiers import RESERVED, comment
from opgen.emit.templates import template
from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.ir.naming import first_free, identifier, readable
from opgen.ir.nodes import Node
from opgen.ir.plan import Argument, Buffer, Count, Dot, Launch, Loop, Plan, Program, Size, Sort, When
from opgen.ir.printer import formula
from opgen.lower.parameters import HostTable

_ELEMENTS = {"float32": "float", "float64": "double", "bool": "bool", **{name: f"{name}_t" for name in dtypes.INTS}}
_OWN = ("call", "saved", "saved_bytes", "workspace", "workspace_bytes", "stream", "size_t", "complex", "I")
_TAKEN = frozenset({*RESERVED, *_OWN, *_ELEMENTS.values()})
_WIDTH = 116


class Scalar(NamedTuple):
    name: str
    type: str  # in C
    meaning: str


@dataclass(frozen=True)
class Signature:
    """An op at one signature. Its kernels are in the file `source`. `requires` are conditions on scalars and sizes."""

    source: str
    text: str
    docstring: str
    program: Program
    scalars: Sequence[Scalar]
    requires: Sequence[Node]


class _Parameter(NamedTuple):
    type: str
    name: str
    meaning: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


_MEMORY = (
    _Parameter("void*", "workspace", "scratch memory"),
    _Parameter("size_t", "workspace_bytes", "its size: at least what the function above gives"),
    _Parameter("cudaStream_t", "stream", "where the kernels are queued"),
)


def print_launchers(signatures: Sequence[Signature]) -> dict[str, str]:
    """Each file's text, by its name. Raises `ArgumentError` with every signature that C cannot serve."""
    printed, refused, names = [], [], set[str]()
    for signature in signatures:
        names.add(name := first_free([identifier(signature.source.removesuffix(".cu"))], names))
        try:
            printed.append(_Launchers(signature, name))
        except UnservedError as error:
            refused.append(f"\n    {signature.source.removesuffix('.cu')} needs {error}")
    if refused:
        raise ArgumentError(
            f"--c serves plans that only launch kernels.{''.join(refused)}\n"
            "Generate these ops into another package, without --c."
        )
    guard = f"OPGEN_LAUNCHERS_{hashlib.sha256(' '.join(sorted(names)).encode()).hexdigest()[:8].upper()}_H"
    files = {
        name: template("c", f"{name}.j2").render(signatures=printed, guard=guard)
        for name in ("launchers.h", "launchers.cu")
    }
    return {**files, "host.h": (importlib.resources.files("opgen.templates") / "c" / "host.h").read_text("utf-8")}


def _comment(text: str) -> str:
    return comment(text).replace("/*", "/ *")


def _string(text: str) -> str:
    return '"' + comment(text).replace('"', "'") + '"'


def _braced(items: Collection[str]) -> str:
    return "{" + ", ".join(items) + "}"


class _Launchers:
    """What the templates show of one signature."""

    def __init__(self, signature: Signature, name: str) -> None:
        program = signature.program
        plans = {"forward": program.forward, **({"backward": program.backward} if program.backward else {})}
        self.name, self.source, self.title = name, signature.source, _comment(program.name)
        summary = signature.docstring.partition("\n\n")[0]
        paragraphs = (textwrap.wrap(_comment(text), _WIDTH) for text in (summary, signature.text) if text)
        self.description = [line for lines in paragraphs for line in ("", *lines)]
        launches = [launch for plan in plans.values() for launch in plan.launches()]
        kernels = dict.fromkeys(version.kernel for launch in launches for version in launch.versions)
        self.symbols = {kernel: f"{name}_kernel_{number}" for number, kernel in enumerate(kernels, 1)}
        self.directions = [_Direction(signature, role, plan, self.symbols) for role, plan in plans.items()]
        self.sizes = ", ".join(map(str, self.directions[0].size_parameters))


class _Direction:
    """The parameters and the body of a forward or a backward. `names` has the variable that stands for each buffer."""

    def __init__(self, signature: Signature, role: str, plan: Plan, symbols: Mapping[str, str]) -> None:
        self.role, self.plan, self.symbols, self.taken = role, plan, symbols, {*_TAKEN, *symbols.values()}
        self.launches = [_as_launch(step) for step in plan.steps]
        forward = signature.program.forward
        count = len(plan.inputs) - len(forward.saved) * (role == "backward")
        self.inputs, self.restored = plan.inputs[:count], plan.inputs[count:]
        self.buffers = {b.name: b for b in (*plan.inputs, *plan.outputs, *plan.saved, *plan.temporaries)}
        self.in_place = [(a, b) for a in plan.outputs for b in self.inputs if self._may_overwrite(a, b)]

        given = dict.fromkeys(size for buffer in forward.inputs for size in buffer.shape if isinstance(size, str))
        self.sizes = {size: self._fresh(f"n_{readable(size, 'rows')}") for size in given}
        self.size_parameters = [
            _Parameter("int64_t", name, "the product of the sizes of `...`" if size == "..." else "a run-time size")
            for size, name in self.sizes.items()
        ]
        scalars = [_Parameter(kind, self._fresh(name), meaning) for name, kind, meaning in signature.scalars]
        self.scalars = {
            scalar.name: f"int64_t({own.name})" if own.type == "uint64_t" else own.name
            for scalar, own in zip(signature.scalars, scalars)
        }
        self.pointers = {buffer.name: self._fresh(buffer.name) for buffer in (*self.inputs, *plan.outputs)}
        self.names = {name: self._fresh(f"{name}_array") for name in self.buffers}
        self.body = [*self._arrays(), *self._checks(signature.requires), *self._launches()]

        arrays = [self._pointer(buffer, buffer in self.inputs[len(forward.inputs) :]) for buffer in self.inputs]
        arrays += [self._pointer(buffer, False) for buffer in plan.outputs]
        own = [*arrays, *self.size_parameters, *scalars]
        every = [*own, *(self._saved() if signature.program.backward else ()), *_MEMORY]
        self.inner = ["opgen::Call call", *map(str, own)]
        self.declared, self.documented = list(map(str, every)), _documented(every)
        self.memory = "saved, saved_bytes" if signature.program.backward else "nullptr, 0"
        self.passed = ", ".join(["call", *(parameter.name for parameter in own)])
        sizes = (parameter.name for parameter in self.size_parameters)
        self.measured = ", ".join(["{}", *["nullptr"] * len(arrays), *sizes, *["0"] * len(scalars)])

    def _fresh(self, hint: str) -> str:
        self.taken.add(name := first_free([identifier(hint)], self.taken))
        return name

    def _size(self, size: Size) -> str:
        return self.sizes[size] if isinstance(size, str) else str(size)

    def _may_overwrite(self, output: Buffer, source: Buffer) -> bool:
        alike = output.shape == source.shape and dtypes.itemsize(output.dtype) == dtypes.itemsize(source.dtype)
        return alike and bool(source.alignment) and (output.name, source.name) not in self.plan.unsafe_in_place

    def _pointer(self, buffer: Buffer, cotangent: bool) -> _Parameter:
        written = buffer in self.plan.outputs
        kind = "gradient, written" if self.role == "backward" else "output"
        kind = kind if written else "gradient of an output" if cotangent else "input"
        meaning = f"{kind}: {buffer.dtype}[{', '.join(map(self._size, buffer.shape))}]"
        meaning += f", aligned to {buffer.alignment} bytes" * (buffer.alignment > dtypes.itemsize(buffer.dtype))
        meaning += "; not read, and may be NULL" * (not buffer.alignment and not written)
        sources = [self.pointers[source.name] for output, source in self.in_place if output == buffer]
        meaning += f"; may be {' or '.join(sources)}" * bool(sources)
        element = _ELEMENTS.get(buffer.dtype, "void")
        return _Parameter(f"{'const ' * (not written)}{element}*", self.pointers[buffer.name], meaning)

    def _saved(self) -> list[_Parameter]:
        first = _Parameter("void*", "saved", "written for the backward, or NULL")
        first = first if self.role == "forward" else _Parameter("const void*", "saved", "as the forward left it")
        return [first, _Parameter("size_t", "saved_bytes", "its size: at least what the function above gives")]

    def _count(self, count: Count, sizes: Mapping[str, str]) -> str:
        if all(isinstance(size, int) for size, _ in count.factors):
            return str(count({}))

        def divided(text: str, by: int) -> str:
            return text if by == 1 else f"opgen::ceil_div({text}, {by})"

        factors = [divided(sizes[s], by) if isinstance(s, str) else str(math.ceil(s / by)) for s, by in count.factors]
        factors = [factor for factor in factors if factor != "1"]
        text = divided(factors[0] if len(factors) == 1 else f"opgen::product({_braced(factors)})", count.per)
        text = text if count.most is None else f"opgen::at_most({text}, {count.most})"
        return f"{text} + {count.plus}" if count.plus else text

    def _arrays(self) -> Iterator[str]:
        yield from (f"call.size({_string(name)}, {name});" for name in self.sizes.values())
        for size, count in self.plan.sizes:
            text, self.sizes[size] = self._count(count, self.sizes), self._fresh(f"n_{readable(size, 'rows')}")
            yield f"const int64_t {self.sizes[size]} = {text};"
        for name, buffer in self.buffers.items():
            title = _string(self.pointers.get(name, name))
            layout = f"{dtypes.itemsize(buffer.dtype)}, {_braced(list(map(self._size, buffer.shape)))}"
            if name in self.pointers:
                made = f"call.given({title}, {self.pointers[name]}, {buffer.alignment}, {layout})"
            elif buffer in self.plan.saved:
                made = f"call.to_save({title}, {layout}, {str(buffer.optional).lower()})"
            elif buffer.overwrites:
                made = self.names[buffer.overwrites]
            else:
                made = f"call.{'saved' if buffer in self.restored else 'temporary'}({title}, {layout})"
            used = name in self.pointers or buffer.alignment
            yield f"const opgen::Array {self.names[name]} = {made};" if used else f"{made};"

    def _checks(self, requires: Sequence[Node]) -> Iterator[str]:
        table = HostTable()
        numbers = [table.number(condition) for condition in requires]
        lines, values = print_values(table.values, self.scalars, self._size, self._fresh)
        yield from lines
        for condition, number in zip(requires, numbers):
            yield f'call.require({values[number]}, "the spec requires", {_string(formula(condition, {}))});'

    def _launches(self) -> Iterator[str]:
        grids = [self._fresh("blocks") for _ in self.launches]
        flags = [[self._fresh(f"use_{other.kernel}") for _, other in each.instead] for each in self.launches]
        for launch, grid, own in zip(self.launches, grids, flags):
            blocks = self._blocks(launch)
            for flag, (when, other) in zip(own, launch.instead):
                yield from _wrapped(f"const bool {flag} = {self._holds(when)};")
                blocks = f"{flag} ? {self._blocks(other)} : {blocks}"
            yield from _wrapped(f"const int64_t {grid} = {blocks};")
        inputs, outputs = ([f"&{self.names[b.name]}" for b in part] for part in (self.inputs, self.plan.outputs))
        pairs = [_braced([f"&{self.names[b.name]}" for b in pair]) for pair in self.in_place]
        yield from _wrapped(f"if (!call.ready({_braced(inputs)}, {_braced(outputs)}, {_braced(pairs)})) return call;")
        lines, values = print_values(self.plan.host, self.scalars, self._size, self._fresh)
        yield from ["", *lines] * bool(lines)
        for launch, grid, own in zip(self.launches, grids, flags):
            optional = all(self.buffers[name].optional for name in launch.writes)
            for version, chosen in zip(launch.versions, [" && ".join(f"!{flag}" for flag in own), *own]):
                geometry = [self.symbols[version.kernel], grid, str(version.block), str(version.shared)]
                arguments = [self._argument(argument, version, values) for argument in version.arguments]
                tests = list(filter(None, [f"{self.names[launch.writes[0]]}.address" * optional, chosen]))
                call = f"if ({' && '.join(tests)}) " * bool(tests) + f"call.launch({', '.join(geometry + arguments)});"
                yield from ("", f"// {version.kernel}", *_wrapped(call))

    def _blocks(self, launch: Launch) -> str:
        return f"call.blocks({_braced([self._count(count, self._joined(launch)) for count in launch.grid])})"

    def _holds(self, when: When) -> str:
        """Every array is dense here, so the sizes alone decide."""
        tests = []
        for count, least, most in when.limits:
            text = self._count(count, self.sizes)
            tests += [f"{text} >= {least}"] * bool(least) + [f"{text} <= {most}"] * (most is not None)
        return " && ".join(tests)

    def _joined(self, launch: Launch) -> Mapping[str, str]:
        """Dense rows have no gaps, so a kernel that can take them as one long row does."""
        if not launch.joins:
            return self.sizes
        width = f"opgen::product({_braced([self.sizes[size] for size in launch.joins])})"
        return {**self.sizes, **dict.fromkeys(launch.joins, "int64_t(1)"), launch.joins[-1]: width}

    def _argument(self, argument: Argument, launch: Launch, values: Sequence[str]) -> str:
        match argument.kind:
            case "pointer":
                return self.names[argument.name]
            case "stride":
                inner = self.buffers[argument.name].shape[argument.index + 1 :]
                if all(isinstance(size, int) for size in inner):
                    return str(math.prod(max(int(size), 1) for size in inner))
                return f"opgen::product({_braced(list(map(self._size, inner)))}, 1)"
            case "size":
                return self._joined(launch)[argument.name]
            case "whole":
                width, arrays = self._joined(launch)[launch.joins[-1]], [self.names[name] for name in launch.buffers]
                return f"opgen::whole_blocks({width}, {argument.index}, {_braced(arrays)})"
        assert argument.kind == "value", argument
        return values[argument.index]


def _as_launch(step: object) -> Launch:
    if isinstance(step, Launch):
        return step
    if isinstance(step, Dot):
        raise UnservedError(f"a matrix product from cuBLAS ({step})")
    kinds: dict[type, str] = {Sort: f"a sort ({step})", Loop: "a loop that launches kernels at each step"}
    raise UnservedError(kinds.get(type(step), f"the step `{step}`"))


def _wrapped(statement: str) -> list[str]:
    return textwrap.wrap(statement, _WIDTH, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False)


def _documented(parameters: Sequence[_Parameter]) -> list[str]:
    texts = [f"{parameter}," for parameter in parameters[:-1]] + [f"{parameters[-1]});"]
    width = max(map(len, texts))
    return [f"{text:{width}}  /* {_comment(parameter.meaning)} */" for text, parameter in zip(texts, parameters)]
