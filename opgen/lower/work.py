"""Counts the work of one launch from its kernel IR, without running it.

A few blocks stand for all. The index arithmetic of their threads is evaluated, which gives each loop's trips, each
branch's takers and each request's sectors. A loop's first iteration stands for its others.
"""

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import dtypes
from opgen.ir.nodes import Op
from opgen.lower import instructions
from opgen.lower.expressions import BLOCK, THREAD, ZERO, Address, Apply, Call, Const, Expr, Item, Load, Reduce, Var
from opgen.lower.statements import (
    Assign,
    Barrier,
    Case,
    Declare,
    For,
    If,
    Invoke,
    KernelCode,
    LoadVector,
    ReduceEach,
    ReducePair,
    Return,
    Statement,
    Store,
    StoreVector,
    While,
    parts,
    variables,
)
from opgen.passes.tuning import WARP

SECTOR = 32  # bytes

_INTEGER_OPS: dict[Op, Any] = {
    **{op: getattr(operator, op.value) for op in (Op.ADD, Op.SUB, Op.MUL, Op.LT, Op.LE, Op.EQ, Op.NEG)},
    **{Op.FLOORDIV: np.floor_divide, Op.MOD: np.mod, Op.MINIMUM: np.minimum, Op.MAXIMUM: np.maximum},
    **{Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.WHERE: np.where, Op.NOT: np.logical_not},
    Op.CAST: np.asarray,
}
_INTEGER_HELPERS = {
    "floor_div": Op.FLOORDIV,
    "floor_mod": Op.MOD,
    "wrapping_add": Op.ADD,
    "wrapping_sub": Op.SUB,
    "wrapping_mul": Op.MUL,
}


@dataclass
class Work:
    """`thread_instructions` and `waits`, the rounds of loads that depend on each other, are the longest thread's."""

    bytes_moved: float = 0
    sectors: float = 0  # that each request touches, summed
    warp_instructions: float = 0
    thread_instructions: float = 0
    waits: float = 0
    straggler: tuple[float, float] = (
        0,
        0,
    )  # the waits and the instructions of the one thread that skewed data may give
    requested: Counter[tuple[int, Var]] = field(default_factory=Counter, repr=False)  # sectors, by access


class Given(NamedTuple):
    known: Mapping[Var, int]  # the integer parameters, and 0 for a null pointer
    bytes: Mapping[Var, int]  # behind each other pointer
    case: Case


def measure(kernel: KernelCode, grid: int, launch: Given) -> Work:
    blocks = sorted({0, min(grid // 2 | 1, grid - 1), 3 * grid // 4})
    with np.errstate(all="ignore"):
        samples = [_Block(kernel, number, launch).work for number in blocks]
        loops = (part for part in parts(kernel.body) if isinstance(part, For) and part.expected)
        skewed = any(len(set(loop.expected(launch.case))) > 1 for loop in loops)  # type: ignore[misc]
        worst = _Block(kernel, 0, launch, skewed=True).work if skewed else Work()
    share, requested = grid / len(samples), Counter[tuple[int, Var]]()
    for sample in samples:
        requested.update(sample.requested)
    # Caches serve what several threads read in one pass. They get no credit for a second pass.
    by_pass = Counter[tuple[int, Var]]()
    for key, sectors in requested.items():
        by_pass[key] += sectors * share * SECTOR  # type: ignore[assignment]
    return Work(
        bytes_moved=sum(min(size, launch.bytes[pointer]) for (_, pointer), size in by_pass.items()),
        sectors=share * sum(requested.values()),
        warp_instructions=share * sum(sample.warp_instructions for sample in samples),
        thread_instructions=max(sample.thread_instructions for sample in samples),
        waits=max(sample.waits for sample in samples),
        straggler=(worst.waits, worst.thread_instructions),
    )


class _Block:
    def __init__(
        self,
        kernel: KernelCode,
        number: int,
        launch: Given,
        *,
        skewed: bool = False,
    ) -> None:
        self.skewed = skewed
        self.launch, self.sizes = launch, launch.bytes
        self.work, self.threads = Work(), np.arange(kernel.block)
        self.values: dict[Var, Any] = {
            **dict.fromkeys(launch.bytes, 0),
            **launch.known,
            THREAD: self.threads,
            BLOCK: number,
        }
        self.stops: dict[Expr, float] = {}
        self.active = np.ones(kernel.block, bool)
        self.mean = self.most = 1.0  # how often the statement runs: in an average thread, and in the longest
        self.unrolled = 1  # the part of that which is unrolled
        self.rounds: dict[Var, int] = {}  # of loads, that a value waits for
        self.floor = self.reached = 0  # the round before which no load can be issued, and the last round so far
        self.passes = self.open_loops = 0
        self._run(kernel.body)
        self.work.waits += self.reached

    def _value(self, x: Expr) -> Any:
        """For each thread, or None for what is not an integer. A loaded integer is a function of its address."""
        match x:
            case Var() | Apply() if self.stops and x in self.stops:
                return np.int64(self.stops[x])
            case Call(function=name) if name in _INTEGER_HELPERS:
                return self._value(Apply(_INTEGER_HELPERS[name], x.args, x.type))
            case Const() if not dtypes.is_float(x.type):
                return np.int64(min(x.value, 2**62))
            case Var():
                return self.values.get(x)
            case Item():
                return self.values.get(x.array)
            case Address():
                terms = [self.values.get(x.base, 0), *map(self._value, x.offsets)]
                return sum(self.threads * 7919 if term is None else term for term in terms)
            case Load() if x.type in dtypes.INTS:
                return self._value(x.address) * 7919 % 1009
            case Call(function="opaque" | "pinned" | "staged_column" | "as_branch"):
                return self._value(x.args[0])
            case Call(function="aligned"):
                return np.all(
                    [self._value(p) * dtypes.itemsize(p.type) % 16 + 0 * self.threads == 0 for p in x.args], 0
                )
            case Apply() if x.op in _INTEGER_OPS and not dtypes.is_float(x.type):
                args = [self._condition(arg) if x.type == "bool" == arg.type else self._value(arg) for arg in x.args]
                args = [self._condition(a) if isinstance(a, Var) and a.pointer else v for a, v in zip(x.args, args)]
                return None if any(arg is None for arg in args) else _INTEGER_OPS[x.op](*args)
        return None

    def _condition(self, x: Expr) -> Any:
        if isinstance(x, Var) and x.pointer:
            return np.bool_(x in self.sizes)
        value = self._value(x)
        return value if value is None else np.asarray(value) != 0

    def _issue(self, count: float) -> None:
        self.work.warp_instructions += count * self.mean * self.active.reshape(-1, WARP).any(1).sum()
        self.work.thread_instructions += count * self.most

    def _access(self, address: Address, width: Any, requests: int = 1) -> None:
        """Each thread reaches `width` elements at once, at as many places as there are `requests`."""
        if address.base not in self.sizes:
            return
        size = dtypes.itemsize(address.type)
        first = (self._value(address) + 0 * self.threads) * size
        ends = np.stack([first, first + np.maximum(width * size - 1, 0)]) // SECTOR
        taking = self.active & (np.asarray(width) > 0)
        warps = np.sort(np.where(taking, ends, -(2**60)).T.reshape(-1, 2 * WARP))
        sectors = (np.diff(warps) != 0).sum() + (warps[:, 0] != -(2**60)).sum()
        self.work.requested[self.passes * bool(self.open_loops), address.base] += sectors * requests * self.mean

    def _vector(self, statement: LoadVector | StoreVector) -> None:
        address, width, ragged = statement.address, statement.width, statement.ragged
        pieces = -(-width * dtypes.itemsize(address.type) // 16)
        if ragged is None:
            self._issue(instructions.of_vector(statement, staged=False))
            return self._access(address, width // pieces, pieces)
        left = self._value(ragged.left) + 0 * self.threads
        steps = np.clip(-(-left[self.active].max(initial=0) // (ragged.lanes * width)), 0, ragged.count)
        misaligned = (
            self._value(address) * dtypes.itemsize(address.type) % min(width * dtypes.itemsize(address.type), 16)
        )
        staged = (
            (misaligned != 0) | ((left % width != 0) & (left > 0) & (left < ragged.count * ragged.lanes * width))
        )[self.active].any()
        self._issue(instructions.of_vector(statement, staged=staged))
        return self._access(address, np.clip(left, 0, width // pieces), pieces * steps)

    def _wait(self, statement: Statement) -> int:
        """The round of loads after which a statement has its result."""
        ready = max((self.rounds.get(var, 0) for var in variables(statement)), default=0)
        loads = (part for part in parts(statement) if isinstance(part, Load | LoadVector))
        for load in (load for load in loads if load.address.base in self.sizes):
            needs = (self.rounds.get(var, 0) for var in variables(load.address))
            ready = max(ready, 1 + max(self.floor, *needs))
        self.reached = max(self.reached, ready)
        return ready

    def _run(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if not self.active.any():
                return
            if isinstance(statement, For):
                self._loop(statement)
            elif isinstance(statement, While):
                self._loop(_counted(statement))
            elif isinstance(statement, If):
                self._branch(statement)
            elif isinstance(statement, Return):
                self.active = np.zeros_like(self.active)
            else:
                self._simple(statement)

    def _simple(self, statement: Statement) -> None:
        ready = self._wait(statement)
        if isinstance(statement, LoadVector | StoreVector):
            self._vector(statement)
        self._issue(instructions.of_statement(statement, self.unrolled))
        if isinstance(statement, Invoke) and statement.copied:
            source = next(var for var in variables(statement) if var in self.sizes)
            self.work.requested[0, source] += round(statement.copied / SECTOR * self.mean)
        for part in parts(statement):
            if isinstance(part, Load | Store):
                self._access(part.address, 1)
            elif isinstance(part, Barrier) or (
                isinstance(part, Reduce | ReduceEach | ReducePair) and part.threads.scratch
            ):
                self.floor = self.reached
        if isinstance(statement, Declare | Assign | LoadVector):
            (target, *_) = variables(statement)
            self.rounds[target] = ready
            if isinstance(statement, LoadVector):
                self.values[target] = self._value(Load(statement.address, statement.address.type))
            elif statement.value is not None and not getattr(statement, "op", None):
                self.values[target] = self._value(statement.value)

    def _branch(self, statement: If) -> None:
        before, taken = self.active, self._condition(statement.condition)
        self._issue(instructions.BRANCH)
        if taken is None and statement.body == [Return()]:
            return
        entering = before if taken is None else before & taken
        self.active = entering
        self._run(statement.body)
        self.active = before & ~(entering & ~self.active)

    def _trips(self, loop: For) -> tuple[float, float, np.ndarray]:
        """In an average thread and in the longest, and which threads enter."""
        start, step = (self._value(x) for x in (loop.start, loop.step))
        stop = loop.expected(self.launch.case)[self.skewed] if loop.expected else self._value(loop.stop)
        start = 0 if start is None or loop.expected else start
        trips = (
            np.maximum(stop / step if loop.expected and step == 1 else -(-(stop - start) // step), 0) + 0 * self.threads
        )
        entering = self.active & (trips > 0)
        return (trips[entering].mean(), trips[entering].max(), entering) if entering.any() else (0, 0, entering)

    def _loop(self, loop: For) -> None:
        mean, most, entering = self._trips(loop)
        saved = self.mean, self.most, self.unrolled, self.active
        self.mean, self.most, self.active = self.mean * mean, self.most * most, entering
        self.values[loop.var] = 0 if loop.expected else self._value(loop.start)
        if loop.expected:  # for the guards of iterations whose loads are issued ahead
            self.stops[loop.stop] = loop.expected(self.launch.case)[self.skewed]
        if loop.unroll:
            self.unrolled *= max(math.ceil(most), 1)
            guard = loop.body[0].condition if len(loop.body) == 1 and isinstance(loop.body[0], If) else None
            if isinstance(guard, Apply) and guard.op is Op.LT and (stop := self.stops.get(guard.args[1])) is not None:
                self._issue(instructions.BRANCH)
                share = stop / max(-(-stop // most) * most, 1)  # of its iterations that the serial loop has
                self.mean, self.most = self.mean * share, self.most * share
            self._run(loop.body)
        else:
            along_row = loop.var.names[0].endswith(("_start", "_done"))
            self.passes += along_row and not self.open_loops
            self.open_loops += along_row
            self.floor = first = self.reached
            self._issue(instructions.ITERATION)
            self._run(loop.body)
            self.work.waits += (self.reached - first) * max(most - 1, 0) * saved[1]
            self.floor = self.reached
            self.open_loops -= along_row
        self.mean, self.most, self.unrolled, self.active = saved


def _counted(loop: While) -> For:
    return For(Var(("iteration",), "int32"), ZERO, loop.condition, body=loop.body, expected=loop.expected)
