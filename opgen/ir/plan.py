"""A compiled op as plain data: its CUDA text, and the buffers and steps that run its forward and its backward.

Generated packages store this as JSON. A change to what `Program.to_json` writes needs a new `FORMAT`, and
`Program.from_json` must go on reading every earlier one.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgen.errors import BackendError
from opgen.ir.transforms import Transform, Vjp

FORMAT = 4  # 3 has fewer kinds of step, and lacks some of the fields that have defaults

ALIGNED = 16  # bytes

HEADER = "opgen.cuh"  # the helpers that the .cu files of a package share
INCLUDE = f'#include "{HEADER}"'

Size = int | str  # a number, or the name of a run-time size


@dataclass(frozen=True)
class Variant:
    """What, beside the traced graph, decides a program."""

    transforms: tuple[Transform, ...] = ()
    saves_for: Vjp | None = None  # the backward for which the forward saves values
    backward: Vjp | None = None  # the one that runs: the same, or with fewer cotangents
    batch_invariant: bool = False
    autocast: str | None = None  # the dtype to which products round operands that would be float32
    grouped: tuple[int, ...] = ()  # for a launch over many sets of arrays: the input that each output overwrites


def resolve(size: Size, sizes: Mapping[str, int]) -> int:
    return sizes[size] if isinstance(size, str) else size


def ceiling(size: Size, length: int) -> Size:
    """How many pieces of a length cover a size. A plan lists such a run-time size in its `sizes`."""
    return f"ceil({size} / {length})" if isinstance(size, str) else -(-size // length)


@dataclass(frozen=True)
class Count:
    """The product of `ceil(size / chunk)` over the factors, divided by `per` and rounded up; at most `most`.

    `plus` is added last.
    """

    factors: tuple[tuple[Size, int], ...]
    per: int = 1
    most: int | None = None
    plus: int = 0

    @classmethod
    def of(cls, sizes: Iterable[Size]) -> "Count":
        """The product of some sizes."""
        return cls(tuple((size, 1) for size in sizes))

    @classmethod
    def of_ceiling(cls, text: str) -> "Count":
        """For a size that `ceiling` gave."""
        size, _, length = text.removeprefix("ceil(").removesuffix(")").rpartition(" / ")
        return cls(((size, int(length)),))

    def __call__(self, sizes: Mapping[str, int]) -> int:
        count = -(-math.prod(-(-resolve(size, sizes) // chunk) for size, chunk in self.factors) // self.per)
        return (count if self.most is None else min(count, self.most)) + self.plus

    def __str__(self) -> str:
        fixed = math.prod(-(-size // chunk) for size, chunk in self.factors if isinstance(size, int))
        factors = [s if chunk == 1 else f"ceil({s} / {chunk})" for s, chunk in self.factors if isinstance(s, str)]
        factors += [str(fixed)] * (fixed != 1)
        if all(isinstance(size, int) for size, _ in self.factors):
            return str(self({}))
        text = " * ".join(factors) if self.per == 1 else f"ceil({' * '.join(factors)} / {self.per})"
        text = text if self.most is None else f"min({text}, {self.most})"
        return f"({text} + {self.plus})" if self.plus else text


@dataclass(frozen=True)
class Buffer:
    """An array. Kernels take the strides of a `strided` one, whose last must be 1; any other is contiguous."""

    name: str
    dtype: str
    shape: tuple[Size, ...]
    strided: bool = False
    alignment: int = 0  # in bytes, of its address and strides; 0 if no kernel touches it
    optional: bool = False  # saved for the backward and of no other use: a plain call passes a null pointer
    overwrites: str = ""  # a temporary whose memory it takes over, in the kernel that reads that one for the last time

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class HostValue:
    """A node that is computed on the host, from scalars and sizes. `args` are the numbers of earlier ones."""

    op: str
    args: tuple[int, ...]
    dtype: str
    attr: Any = None


@dataclass(frozen=True)
class Argument:
    """A kernel's parameter: a buffer's `pointer` or the `stride` of one dimension, a `size`, or a host `value`.

    `whole` is how many blocks of `index` elements lie inside one long row; or 0, unless every pointer is `ALIGNED`.
    """

    kind: str
    name: str
    index: int
    format: str  # as for `struct`


@dataclass(frozen=True)
class When:
    """Holds if each count lies between its least and its most, and the `dense` buffers have no gaps."""

    limits: tuple[tuple[Count, int, int | None], ...]
    dense: tuple[str, ...] = ()

    def __str__(self) -> str:
        tests = [
            f"{count} >= {least}" if most is None else f"{least} <= " * (least > 1) + f"{count} <= {most}"
            for count, least, most in self.limits
        ]
        return " and ".join([*tests, *["the arrays have no gaps"] * bool(self.dense)])


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[Count, ...]  # their product
    block: int
    arguments: tuple[Argument, ...]
    writes: tuple[str, ...]
    placement: tuple[str, ...]  # for reading
    shared: int = 0  # bytes of dynamic shared memory
    joins: tuple[str, ...] = ()  # the sizes of all its arrays, if it may take them as one long row
    products: tuple[tuple[str, Count], ...] = ()  # the dtype and the flops of each product that it computes itself
    instead: "tuple[tuple[When, Launch], ...]" = ()  # kernels with the same results, each faster at sizes of its own

    @property
    def versions(self) -> "list[Launch]":
        return [self, *(launch for _, launch in self.instead)]

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(argument.name for argument in self.arguments if argument.kind == "pointer")

    def __str__(self) -> str:
        grid = " * ".join(map(str, self.grid))
        head = f"launch {self.kernel}: {grid} blocks of {self.block_text}, writing {', '.join(self.writes)}"
        instead = [f"if {when}, instead {launch}" for when, launch in self.instead]
        return _indented(head, "\n".join([*self.placement, *instead]))

    def blocks(self, sizes: Mapping[str, int]) -> int:
        return math.prod(count(sizes) for count in self.grid)

    def joined(self, sizes: Mapping[str, int], strides: Callable[[str], Sequence[int]]) -> Mapping[str, int]:
        """The sizes to launch it with, given each buffer's strides."""
        if not self.joins:
            return sizes
        shape = [sizes[name] for name in self.joins]
        given = (argument for argument in self.arguments if argument.kind == "stride")
        gaps = (shape[a.index] > 1 and strides(a.name)[a.index] != math.prod(shape[a.index + 1 :]) for a in given)
        if any(gaps):
            return sizes
        return {**sizes, **dict.fromkeys(self.joins, 1), self.joins[-1]: math.prod(shape)}

    def whole_blocks(self, joined: Mapping[str, int], span: int) -> int:
        """The `whole` argument, if the pointers are aligned. A kernel counts these blocks' elements in 32 bits."""
        *rows, width = (joined[name] for name in self.joins)
        return min(width, 2**32) // span if math.prod(rows) == 1 else 0

    @property
    def block_text(self) -> str:
        return f"{self.block} threads" + f" and {self.shared} bytes of dynamic shared memory" * bool(self.shared)


@dataclass(frozen=True)
class Matrices:
    """A buffer as a batch of matrices: its `shape` with factors split, and which of those make each of the three."""

    buffer: str
    shape: tuple[Size, ...]
    groups: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Dot:
    left: Matrices
    right: Matrices
    result: Matrices
    accumulate: bool = False  # adds to what the result holds

    @property
    def buffers(self) -> tuple[str, ...]:
        return self.left.buffer, self.right.buffer, self.result.buffer

    def __str__(self) -> str:
        return f"dot {self.result.buffer} {'+' * self.accumulate}= {self.left.buffer} @ {self.right.buffer}"


@dataclass(frozen=True)
class Sort:
    """A stable sort of flat keys: the order, and where each key's run begins and ends in it."""

    keys: str
    order: str
    begin: str
    end: str

    @property
    def buffers(self) -> tuple[str, ...]:
        return self.keys, self.order, self.begin, self.end

    def __str__(self) -> str:
        return f"sort {self.keys}"


@dataclass(frozen=True)
class Loop:
    """Runs `body` at each step of a scan that one kernel cannot hold.

    The body takes the carries, then `inputs`, and the step's number as the scalar `counter`. It gives the next carries,
    then one step of each of `traces`. A dimension that is not None is the one that the step's number indexes.
    """

    steps: Size
    reverse: bool
    counter: str
    body: "Plan"
    initial: tuple[str, ...]
    inputs: tuple[tuple[str, int | None], ...]
    finals: tuple[str, ...]
    traces: tuple[str, ...]

    @property
    def buffers(self) -> tuple[str, ...]:
        return *self.initial, *(name for name, _ in self.inputs), *self.finals, *self.traces

    def __str__(self) -> str:
        return _indented(f"loop over {self.steps}{' in reverse' * self.reverse}:", str(self.body))


@dataclass(frozen=True)
class Cut:
    """An axis that is worked through in chunks. In the body, `length` is its size and the scalar `start` its offset."""

    size: Size
    length: str
    start: str

    @property
    def count(self) -> str:
        """The size that says how many chunks there are."""
        return f"chunks({self.size})"


@dataclass(frozen=True)
class Chunks:
    """Runs `body` on each chunk of some axes, in order.

    `arrays` has the buffer behind each of the body's inputs and outputs, and the dimension that each cut slices: None
    if it has none, and -1 if its first dimension counts the chunks. An accumulator is both an input and an output.
    """

    cuts: tuple[Cut, ...]
    reverse: bool
    body: "Plan"
    arrays: tuple[tuple[str, tuple[int | None, ...]], ...]

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.arrays)

    def __str__(self) -> str:
        lengths = ", ".join(cut.length for cut in self.cuts)
        return _indented(f"for each {lengths}{' in reverse' * self.reverse}:", str(self.body))


Step = Launch | Dot | Sort | Loop | Chunks


def _indented(head: str, body: str) -> str:
    return "\n    ".join([head, *body.splitlines()])


@dataclass(frozen=True)
class Plan:
    """One direction of an op. A backward's inputs are the forward's, the cotangents, then the forward's `saved`."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    saved: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    sizes: tuple[tuple[str, Count], ...]  # those that no input has
    host: tuple[HostValue, ...]
    steps: tuple[Step, ...]
    unsafe_in_place: tuple[tuple[str, str], ...]  # each (output, input) that must not share memory
    grouped: int = 0  # how many sets of arrays one launch takes, if it takes several

    def launches(self) -> list[Launch]:
        nested = [step.body.launches() if isinstance(step, Loop | Chunks) else [step] for step in self.steps]
        return [step for steps in nested for step in steps if isinstance(step, Launch)]

    def all_sizes(self, given: Mapping[str, int]) -> dict[str, int]:
        sizes = dict(given)
        for name, count in self.sizes:
            sizes[name] = count(sizes)
        return sizes

    def __str__(self) -> str:
        defined = (pair for pair in self.sizes if len({frozenset(str(side).split(" * ")) for side in pair}) > 1)
        lines = [*(f"{name} = {count}" for name, count in defined), *map(str, self.steps)]
        return "\n".join([*lines, *(f"save {buffer}" for buffer in self.saved)])


@dataclass(frozen=True)
class Chunked:
    """The plans for calls in which an intermediate exceeds the workspace. `plain` is a forward that saves nothing.

    `units` are the bytes that such intermediates take for one position of all the cuts. If `serial`, the one cut is a
    scan's time, and a carry is saved for each chunk.
    """

    cuts: tuple[Cut, ...]
    units: tuple[Count, ...]
    serial: bool
    always: bool  # so that a row has the same bits in any batch
    plain: Plan | None  # None if `forward` will do
    forward: Plan
    backward: Plan | None
    block: int = 0  # if serial: the steps for which a kernel stores one carry, and recomputes the others

    def needed(self, sizes: Mapping[str, int], workspace: int) -> bool:
        positions = math.prod(resolve(cut.size, sizes) for cut in self.cuts)
        workspace = workspace * self.block // 2 if self.block else workspace  # for a carry and its cotangent
        return self.always or any(unit(sizes) * positions > workspace for unit in self.units)

    def lengths(self, sizes: Mapping[str, int], workspace: int) -> dict[str, int]:
        """The length of each cut's chunks. Inner axes stay whole as long as they fit."""
        if self.serial:  # the checkpoints then take about as much memory as one chunk's few intermediates
            steps = resolve(self.cuts[0].size, sizes)
            length = next(2**power for power in itertools.count() if 2 * 4**power >= steps)
            room = workspace // 4 // max(1, *(unit(sizes) for unit in self.units)) * self.block
            length = length if self.always else max(length, min(room, steps))
            return {self.cuts[0].length: length, self.cuts[0].count: -(-steps // length)}
        room, lengths = max(workspace // max(1, *(unit(sizes) for unit in self.units)), 1), {}
        for cut in reversed(self.cuts):
            size = resolve(cut.size, sizes)
            tile = next(tile for tile in (256, 16, 1) if room >= tile)  # products are fastest on whole tiles
            lengths[cut.length], room = (
                max(size, 1) if room >= size else room // tile * tile,
                max(room // max(size, 1), 1),
            )
        return lengths


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    forward: Plan
    backward: Plan | None
    chunked: Chunked | None = None
    notes: tuple[str, ...] = ()  # for reading: why a faster plan was not possible

    def plans(self) -> dict[str, Plan]:
        """Every plan, by its title."""
        plans = {"forward": self.forward, "backward": self.backward}
        if chunked := self.chunked:
            plans |= {"forward in chunks": chunked.forward, "backward in chunks": chunked.backward}
            plans["forward in chunks, with no backward"] = chunked.plain
        return {title: plan for title, plan in plans.items() if plan}

    def choose(self, role: str, sizes: Mapping[str, int], workspace: int) -> Plan:
        """The plan for a call. The role is "backward", "forward" for one that saves values, or "plain"."""
        if self.chunked and self.chunked.needed(sizes, workspace):
            return getattr(self.chunked, role) or self.chunked.forward
        plan = self.backward if role == "backward" else self.forward
        assert plan is not None
        return plan

    def saved_shapes(self, sizes: Mapping[str, int], workspace: int) -> list[tuple[Buffer, tuple[int, ...]]]:
        """Sizes may be a framework's symbols. Each comparison narrows their range, so only those needed are made."""
        plan = self.choose("forward", sizes, workspace)
        if any(isinstance(size, str) and size not in sizes for buffer in plan.saved for size in buffer.shape):
            sizes = plan.all_sizes(sizes)
        return [(buffer, tuple(resolve(size, sizes) for size in buffer.shape)) for buffer in plan.saved]

    def __str__(self) -> str:
        return "\n".join([*(_indented(f"{title}:", str(plan)) for title, plan in self.plans().items()), *self.notes])

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "program": _plain(self)}, separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes) -> "Program":
        stored = json.loads(text)
        if stored["format"] > FORMAT:
            raise BackendError(f"This plan has format {stored['format']}, from a later opgen. Upgrade opgen to run it.")
        return _typed(stored["program"])


_CLASSES = {
    cls.__name__: cls for cls in list(globals().values()) if dataclasses.is_dataclass(cls) and isinstance(cls, type)
}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"is": type(value).__name__, **fields}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return _CLASSES[value["is"]](**{name: _typed(item) for name, item in value.items() if name != "is"})
    return tuple(map(_typed, value)) if isinstance(value, list) else value
