"""Disassembles a cubin, and reads its instructions and the ways between them that valid input takes."""

import dataclasses
import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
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
