"""Counts the warp-instructions of one launch on sm_90, by walking threads through its SASS.

The walk computes the integers that follow from the launch's arguments and the thread's place. So every loop makes its
real number of trips, and alignment tests and the fast path of a division go the way that they would on a GPU. A branch
on data avoids the slow paths that `sass.successors` knows, and otherwise takes its longer arm.
"""

import functools
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from opgen.bench import integers
from opgen.errors import BackendError
from opgen.runtime.cuda import sass

ARCH = "sm_90"
WARP = 32
_BLOCK_AT, _GRID_AT, _ARGUMENTS_AT = 0x0, 0xC, 0x210  # in sm_90's constant bank
_FEWEST_WARPS = 4
_MOST_STEPS = 50_000_000


class UncountableError(BackendError):
    """A loop's number of trips depends on data."""


def count(
    cubin: bytes,
    name: str,
    grid: int,
    block: int,
    formats: str,
    args: Sequence[float],
    memory: Mapping[int, np.ndarray] = {},
) -> Counter[str]:
    """The instructions that all the warps of a launch issue, by opcode: LDG.E.128 is an LDG.

    One warp is walked for each place in a block, in blocks spread over the grid. It issues an instruction as often as
    the busier of its first and last thread reaches it, whether or not the instruction's predicate holds. `memory` has
    the arrays of 32-bit or 64-bit integers that the walk may read, by address: a loop may run to a length.
    """
    kernel, warps = _Kernel.of(cubin, name), -(-block // WARP)
    packed = struct.pack(formats, *args)
    words = struct.unpack(f"{-(-len(packed) // 4)}I", packed + bytes(-len(packed) % 4))
    launch = {**integers.FIXED, "SR_TID.Y": 0, "SR_TID.Z": 0, "SR_CTAID.Y": 0, "SR_CTAID.Z": 0}
    for start, values in ((_BLOCK_AT, (block, 1, 1)), (_GRID_AT, (grid, 1, 1)), (_ARGUMENTS_AT, words)):
        launch |= {integers.constant(start + 4 * n): value for n, value in enumerate(values)}
    for address, array in memory.items():
        stored = np.frombuffer(array.tobytes(), np.uint32).tolist()
        launch |= {integers.word_at(address + 4 * n): word for n, word in enumerate(stored)}
    samples = warps * -(-_FEWEST_WARPS // warps)
    issued: Counter[str] = Counter()
    for sample in range(samples):
        first, index = sample % warps * WARP, (2 * sample + 1) * grid // (2 * samples)
        threads = (first, min(first + WARP, block) - 1)
        visits = [kernel.walk(launch | {"SR_TID.X": t, "SR_LANEID": t % WARP, "SR_CTAID.X": index}) for t in threads]
        for instruction, times in zip(kernel.code, map(max, *visits)):
            issued[instruction.opcode] += times
    return +Counter({opcode: round(times * grid * warps / samples) for opcode, times in issued.items()})


class _Kernel:
    def __init__(self, name: str, code: list[sass.Instruction]) -> None:
        self.name, self.code = name, code
        self.effects = [integers.effect(instruction) for instruction in code]
        self.conditions = [[integers.reader(text) for text in instruction.conditions] for instruction in code]
        self.leaves = [i.is_jump or i.opcode in ("CALL", "RET", "EXIT") for i in code]
        self.arms = [sass.successors(code, at) for at in range(len(code))]
        self.remaining = [0] * (len(code) + 1)  # the longest way on from each instruction, with no loop repeated
        for at in reversed(range(len(code))):
            self.remaining[at] = 1 + max((self.remaining[to] for to in self.arms[at] if to > at), default=0)

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def of(cubin: bytes, name: str) -> "_Kernel":
        return _Kernel(name, sass.instructions(cubin, name))

    def walk(self, state: integers.State) -> list[int]:
        """How often a thread reaches each instruction."""
        visits, at = [0] * len(self.code), 0
        returns: list[int] = []
        for _ in range(_MOST_STEPS):
            visits[at] += 1
            try:
                runs = all(condition(state) for condition in self.conditions[at]) if self.conditions[at] else True
            except KeyError:
                runs = None
            if runs is False:
                at += 1
            elif not self.leaves[at]:
                self._execute(at, state, certain=bool(runs))
                at += 1
            elif (instruction := self.code[at]).is_jump:
                at = instruction.targets[0] if runs and not instruction.on_divergence else self._guess(at)
            elif instruction.opcode == "CALL" and (runs or not instruction.calls_slow_routine):
                returns.append(at + 1)
                at = instruction.targets[0]
            elif not runs:
                at += 1
            elif instruction.opcode == "RET":
                at = returns.pop()
            else:
                return visits
        raise UncountableError(f"A thread of {self.name} runs over {_MOST_STEPS:,} instructions.")

    def _execute(self, at: int, state: integers.State, certain: bool) -> None:
        written, formula = self.effects[at]
        if formula and certain:
            try:
                return state.update(zip(written, formula(state)))
            except (KeyError, ArithmeticError, ValueError):
                pass
        for name in written:
            state.pop(name, None)

    def _guess(self, at: int) -> int:
        arms = self.arms[at]
        if len(arms) > 1 and min(arms) <= at:
            raise UncountableError(f"{self.name} has a loop, ending at {16 * at:#06x}, whose trips depend on data.")
        return max(arms, key=self.remaining.__getitem__)
