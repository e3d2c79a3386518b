"""A compiled op as plain data: its CUDA text, and the buffers and steps that run its forward and its backward.

Generated packages store this as JSON. A change to what `Program.to_json` writes needs a new `FORMAT`, and
`Program.from_json` must go on reading every earlier one.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opgen.errors import BackendError
from opgen.ir.transforms import Transform, Vjp

FORMAT = 3  # before 3, no argument is `whole`; in 1, a launch has no `joins` and may have no `shared`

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
    grouped: tuple[int, ...] = ()  # for a launch over many sets of arrays: the input that each output overwrites


def resolve(size: Size, sizes: Mapping[str, int]) -> int:
    return sizes[size] if isinstance(size, str) else size


@dataclass(frozen=True)
class Count:
    """The product of `ceil(size / chunk)` over the factors, divided by `per` and rounded up; at most `most`."""

    factors: tuple[tuple[Size, int], ...]
    per: int = 1
    most: int | None = None

    def __call__(self, sizes: Mapping[str, int]) -> int:
        count = -(-math.prod(-(-resolve(size, sizes) // chunk) for size, chunk in self.factors) // self.per)
        return count if self.most is None else min(count, self.most)

    def __str__(self) -> str:
        factors = [str(size) if chunk == 1 else f"ceil({size} / {chunk})" for size, chunk in self.factors]
        if all(isinstance(size, int) for size, _ in self.factors):
            return str(self({}))
        text = " * ".join(factors) if self.per == 1 else f"ceil({' * '.join(factors)} / {self.per})"
        return text if self.most is None else f"min({text}, {self.most})"


@dataclass(frozen=True)
class Buffer:
    """An array. Kernels take the strides of a `strided` one, whose last must be 1; any other is contiguous."""

    name: str
    dtype: str
    shape: tuple[Size, ...]
    strided: bool = False
    alignment: int = 0  # in bytes, of its address and strides; 0 if no kernel touches it
    optional: bool = False  # saved for the backward and of no other use: a plain call passes a null pointer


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
class Launch:
    kernel: str
    grid: tuple[Count, ...]  # their product
    block: int
    arguments: tuple[Argument, ...]
    writes: tuple[str, ...]
    placement: tuple[str, ...]  # for reading
    shared: int = 0  # bytes of dynamic shared memory
    joins: tuple[str, ...] = ()  # the sizes of all its arrays, if it may take them as one long row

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

    def __str__(self) -> str:
        return f"dot {self.result.buffer} = {self.left.buffer} @ {self.right.buffer}"


@dataclass(frozen=True)
class Sort:
    """A stable sort of flat keys: the order, and where each key's run begins and ends in it."""

    keys: str
    order: str
    begin: str
    end: str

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


Step = Launch | Dot | Sort | Loop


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
        nested = [step.body.launches() if isinstance(step, Loop) else [step] for step in self.steps]
        return [step for steps in nested for step in steps if isinstance(step, Launch)]

    def __str__(self) -> str:
        lines = [f"{name} = {count}" for name, count in self.sizes]
        for step in self.steps:
            if isinstance(step, Launch):
                grid = " * ".join(map(str, step.grid))
                lines += [f"launch {step.kernel}: {grid} blocks of {step.block_text}, writing {', '.join(step.writes)}"]
                lines += [f"    {line}" for line in step.placement]
            elif isinstance(step, Dot | Sort):
                lines += [str(step)]
            else:
                lines += [f"loop over {step.steps}{' in reverse' * step.reverse}:"]
                lines += [f"    {line}" for line in str(step.body).splitlines()]
        lines += [f"save {b.name}: {b.dtype}[{', '.join(map(str, b.shape))}]" for b in self.saved]
        return "\n".join(lines)


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    forward: Plan
    backward: Plan | None

    def __str__(self) -> str:
        plans = {"forward": self.forward, "backward": self.backward}
        parts = [f"{title}:\n{plan}".replace("\n", "\n    ") for title, plan in plans.items() if plan]
        return "\n".join(parts)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "program": _plain(self)}, separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes) -> "Program":
        stored = json.loads(text)
        if stored["format"] > FORMAT:
            raise BackendError(f"This plan has format {stored['format']}, from a later opgen. Upgrade opgen to run it.")
        return _typed(stored["program"])


_CLASSES = {
    c.__name__: c for c in (Count, Buffer, HostValue, Argument, Launch, Matrices, Dot, Sort, Loop, Plan, Program)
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
