"""Disassembles a cubin, and counts the instructions that one warp issues on the path that valid input takes.

That path is the longest one from a kernel's entry to an EXIT, once the branches into slow paths are cut. So it skips
early exits, enters guarded work, and takes the longer arm of an if/else. A predicated instruction is issued whether or
not its predicate holds, so it counts.
"""

import dataclasses
import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from opgen.errors import ArgumentError, BackendError, suggest

_SECTION = re.compile(r"^//-+ (\S+) +-+\n", re.MULTILINE)
_LABEL = re.compile(r"(\S+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@(\S+)\s+)?([\w.]+)(.*);")
_TARGET = re.compile(r"\.L_\w+|(?<=`\()[^)]+")

# Routines that have an inline fast path: IEEE division and roots, and the division of integers past 32 bits.
_SLOW_ROUTINE = re.compile(r"slowpath|mediumpath|_full$|(div|rem)_[su]64$")
# sinf and cosf reduce an argument of this size or more with a long inline loop.
_HUGE_ANGLE = re.compile(r"\|, 105615\b")


def disassemble(cubin: bytes, name: str | None = None) -> str:
    """The SASS of every kernel in `cubin`, or of the one called `name` with its subroutines."""
    listing = _run_nvdisasm(cubin)
    if name is None:
        return listing
    _, *parts = _SECTION.split(listing)
    sections = dict(zip(parts[::2], parts[1::2]))
    kernels = {title.removeprefix(".text."): text for title, text in sections.items() if title.startswith(".text.")}
    if name not in kernels:
        raise ArgumentError(f"The cubin has no kernel {name!r}. {suggest(name, sorted(kernels), 'kernels')}")
    return kernels[name].rstrip() + "\n"


def count_instructions(cubin: bytes, name: str, trips: Sequence[int] = ()) -> int:
    """The instructions that one warp of kernel `name` issues.

    `trips` says how often each loop's body runs each time the loop is reached, in the order in which the loops start
    in the SASS. These are the loops after unrolling; 0 keeps the path out of one.
    """
    return opcode_histogram(cubin, name, trips).total()


def opcode_histogram(cubin: bytes, name: str, trips: Sequence[int] = ()) -> Counter[str]:
    """What `count_instructions` counts, by opcode without modifiers: LDG.E.128 is an LDG."""
    routines = _routines(_parse(disassemble(cubin, name)))
    loops = _loop_starts(routines)
    if len(trips) != len(loops):
        starts = f", starting at {', '.join(f'{16 * start:#06x}' for start in loops)}" if loops else ""
        raise ArgumentError(
            f"{name} has {len(loops)} loop{'' if len(loops) == 1 else 's'} in its SASS{starts}, "
            f"but trips has length {len(trips)}: give one trip count for each."
        )
    if any(trip < 0 for trip in trips):
        raise ArgumentError(f"trips={tuple(trips)} has a negative count.")
    histogram = _issued(routines, 0, dict(zip(loops, trips)))
    if histogram is None:
        raise ArgumentError(f"With trips={tuple(trips)} no path leads through {name}: a loop given 0 always runs.")
    return histogram


def count_loops(cubin: bytes, name: str) -> int:
    """The number of trip counts that `count_instructions` needs for kernel `name`."""
    return len(_loop_starts(_routines(_parse(disassemble(cubin, name)))))


def _find_nvdisasm() -> str:
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        for folder in sorted(Path(root).glob("*/bin"), reverse=True):
            if found := shutil.which("nvdisasm", path=folder):
                return found
    if found := shutil.which("nvdisasm"):
        return found
    raise BackendError("Reading SASS needs nvdisasm: `pip install nvidia-cuda-nvdisasm`, or put it on PATH.")


@functools.lru_cache(maxsize=32)  # nvdisasm takes half a second to start
def _run_nvdisasm(cubin: bytes) -> str:
    tool = _find_nvdisasm()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        result = subprocess.run([tool, "--print-code", path], capture_output=True, text=True)
    if result.returncode:
        raise BackendError(f"{tool} could not read the cubin: {result.stderr.strip()}")
    return result.stdout


@dataclasses.dataclass(frozen=True)
class Instruction:
    guard: str | None  # "P0" or "!P0"
    mnemonic: str  # with modifiers
    operands: str
    targets: tuple[int, ...]  # positions of the labels that it names

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]

    @property
    def is_jump(self) -> bool:
        # Before sm_90, a long loop is left by a CALL to a local label, which never returns.
        return self.opcode in ("BRA", "BRX") or (self.opcode == "CALL" and "(.L_" in self.operands)

    @property
    def on_divergence(self) -> bool:
        """A jump to the code that gathers a warp whose threads have parted."""
        return self.mnemonic.startswith("BRA.DIV")

    @property
    def conditions(self) -> list[str]:
        """The predicates that must all hold for it to act. A jump may have a second one."""
        second = re.match(r"\s*(!?U?P\d)", self.operands) if self.is_jump else None
        return [text for text in (self.guard, second and second[1]) if text]

    @property
    def is_call(self) -> bool:
        return self.opcode == "CALL" and not self.is_jump

    @property
    def calls_slow_routine(self) -> bool:
        return self.is_call and any(_SLOW_ROUTINE.search(label) for label in _TARGET.findall(self.operands))


def instructions(cubin: bytes, name: str) -> list[Instruction]:
    """The code of kernel `name`, then that of its subroutines. An instruction takes 16 bytes."""
    return _parse(disassemble(cubin, name))


def _parse(listing: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    lines: list[re.Match[str]] = []
    for line in listing.splitlines():
        if instruction := _INSTRUCTION.match(line):
            lines.append(instruction)
        elif label := _LABEL.fullmatch(line):
            labels[label[1]] = len(lines)
    return [
        Instruction(guard, mnemonic, operands, tuple(labels[t] for t in _TARGET.findall(operands) if t in labels))
        for guard, mnemonic, operands in (line.groups() for line in lines)
    ]


def successors(code: list[Instruction], at: int) -> tuple[int, ...]:
    """Where valid input can go from the instruction at position `at`."""
    instruction, following = code[at], at + 1
    if instruction.opcode in ("EXIT", "RET", "BPT"):
        return (following,) if instruction.guard else ()
    if not instruction.is_jump or instruction.on_divergence:
        return (following,)
    if not instruction.conditions:
        return instruction.targets  # BRA.CONV too: the warp is converged
    arms = (following, *instruction.targets)
    if _tests_for_huge_angle(code, at):
        return instruction.targets if str(instruction.guard).startswith("!") else (following,)
    if min(arms) <= at:
        return arms
    return tuple(arm for arm in arms if not _enters_slow_routine(code, arm)) or arms


def _enters_slow_routine(code: list[Instruction], start: int) -> bool:
    """Whether the code at `start` does no more than prepare the call of a slow routine."""
    for at in range(start, len(code)):
        instruction = code[at]
        if instruction.is_call:
            return instruction.calls_slow_routine and not instruction.guard
        if instruction.is_jump or instruction.opcode in ("EXIT", "RET", "BSYNC", "LDG", "STG", "LDS", "STS", "SHFL"):
            break
    return False


def _tests_for_huge_angle(code: list[Instruction], branch: int) -> bool:
    predicate = str(code[branch].guard).lstrip("!")
    sets_predicate = re.compile(rf"\s*(\w+, )?{predicate},")
    for at in reversed(range(branch)):
        if sets_predicate.match(code[at].operands):
            return code[at].mnemonic.startswith("FSETP.GE") and bool(_HUGE_ANGLE.search(code[at].operands))
    return False


class _Routine:
    """The control flow of a kernel or subroutine: an acyclic graph, and apart from it the edges that close loops."""

    def __init__(self, code: list[Instruction], entry: int) -> None:
        self.code = code
        self.forward: dict[int, list[int]] = {entry: []}
        self.loops: dict[int, list[int]] = {}  # a loop's first instruction -> those that jump back to it
        self.order: list[int] = []  # each instruction comes after all that it leads forward to
        walk: dict[int, Iterator[int]] = {entry: iter(successors(code, entry))}  # a depth-first stack
        while walk:
            at = next(reversed(walk))
            successor = next(walk[at], None)
            if successor is None:
                self.order.append(walk.popitem()[0])
            elif successor in walk:
                self.loops.setdefault(successor, []).append(at)
            else:
                self.forward[at].append(successor)
                if successor not in self.forward:
                    self.forward[successor] = []
                    walk[successor] = iter(successors(code, successor))

    def calls(self) -> dict[int, int]:
        """The entry of the subroutine that each call on the path runs."""
        return {
            at: call.targets[0]
            for at in self.order
            if (call := self.code[at]).is_call and call.targets and not (call.guard and call.calls_slow_routine)
        }

    def longest(self, start: int, ends: Collection[int], costs: dict[int, Counter[str]]) -> Counter[str] | None:
        """The costliest forward path from `start` to one of `ends`, through instructions that have a cost."""
        length: dict[int, int] = {}
        step: dict[int, int | None] = {}
        for at in self.order:
            onward = max((to for to in self.forward[at] if to in length), key=length.__getitem__, default=None)
            if at in costs and (onward is not None or at in ends):
                length[at] = costs[at].total() + (0 if onward is None else length[onward])
                step[at] = onward
        if start not in length:
            return None
        total: Counter[str] = Counter()
        position: int | None = start
        while position is not None:
            total.update(costs[position])
            position = step[position]
        return total


def _routines(code: list[Instruction]) -> dict[int, _Routine]:
    """The kernel, at 0, and the subroutines that valid input reaches, by entry."""
    routines: dict[int, _Routine] = {}
    pending = [0]
    while pending:
        entry = pending.pop()
        if entry not in routines:
            routines[entry] = _Routine(code, entry)
            pending.extend(routines[entry].calls().values())
    return routines


def _loop_starts(routines: dict[int, _Routine]) -> list[int]:
    return sorted(start for routine in routines.values() for start in routine.loops)


def _issued(routines: dict[int, _Routine], entry: int, trips: dict[int, int]) -> Counter[str] | None:
    """The histogram of one run of a routine, or None if `trips` leaves no way through it."""
    routine = routines[entry]
    costs = {at: Counter([routine.code[at].opcode]) for at in routine.order if trips.get(at) != 0}
    for at, callee in routine.calls().items():
        body = _issued(routines, callee, trips)
        if body is None:
            costs.pop(at, None)
        elif at in costs:
            costs[at] += body
    # A forward path runs each loop once; its first instruction is charged the other trips. Inner loops come first.
    for start in routine.order:
        if start in routine.loops and (lap := routine.longest(start, routine.loops[start], costs)):
            costs[start] += Counter({opcode: count * (trips[start] - 1) for opcode, count in lap.items()})
    exits = {at for at in routine.order if routine.code[at].opcode in ("EXIT", "RET")}
    return routine.longest(entry, exits, costs)
