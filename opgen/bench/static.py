"""What is known of a case with no GPU: its launches, registers, spills, instructions and simulated traffic."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opgen.bench import instructions
from opgen.bench.cases import Case
from opgen.inspection import samples
from opgen.inspection.specialization import SectorAligned
from opgen.interop.numpy import NumPyAdapter
from opgen.ir import dtypes
from opgen.ir.plan import Launch
from opgen.runtime import backends
from opgen.runtime.arrays import Adapter, Device
from opgen.runtime.cuda import nvrtc
from opgen.runtime.runner import Runner

SIMULATED = 2**18  # elements in the largest array that the profiler sees
_SECTOR = 32
_KNOWN = 4096  # elements of an integer input whose values the count follows, such as a batch's lengths


@dataclass(frozen=True)
class KernelFigures:
    name: str
    launches: int
    blocks: int
    threads: int  # of a block
    registers: int
    spill_bytes: int
    opcodes: dict[str, int] | None  # warp-instructions of all its launches; None if they depend on data


@dataclass(frozen=True)
class Figures:
    """One direction of a case. Those that are None were not measured."""

    kernels: tuple[KernelFigures, ...]
    library_calls: int  # dots and sorts, whose instructions and traffic are not counted
    bytes_ideal: int  # the op's own inputs and outputs that the direction touches, once each
    bytes_moved: int | None = None
    wide_share: float | None = None  # of the bytes that threads load and store, those in accesses of 128 bits
    sector_use: float | None = None  # those bytes, over the bytes of the sectors that the warps' requests touch

    @property
    def launches(self) -> int:
        return sum(kernel.launches for kernel in self.kernels)

    @property
    def registers(self) -> int:
        return max((kernel.registers for kernel in self.kernels), default=0)

    @property
    def spill_bytes(self) -> int:
        return sum(kernel.spill_bytes for kernel in self.kernels)

    @property
    def instructions(self) -> int | None:
        counts = [kernel.opcodes for kernel in self.kernels if kernel.opcodes is not None]
        return sum(sum(count.values()) for count in counts) if len(counts) == len(self.kernels) else None

    @property
    def per_byte(self) -> float | None:
        counted = self.instructions is not None and self.bytes_ideal and not self.library_calls
        return (self.instructions or 0) / self.bytes_ideal if counted else None

    @property
    def over_ideal(self) -> float | None:
        counted = self.bytes_moved is not None and self.bytes_ideal and not self.library_calls
        return (self.bytes_moved or 0) / self.bytes_ideal if counted else None


class Queued(NamedTuple):
    step: Launch
    grid: int
    args: Sequence[Any]
    buffers: dict[int, int]  # the bytes at each address


class Rehearsal(backends.Backend):
    """A back end that notes each step and runs none."""

    def __init__(self) -> None:
        self.queued: list[Queued] = []
        self.library_calls = 0
        self.touched: set[int] = set()
        self.memory: dict[int, np.ndarray] = {}  # values for the small integer inputs

    def launcher(self, adapter: Adapter, device: Any, step: Launch) -> backends.Launcher:
        def launch(grid: int, args: Sequence[Any], regions: backends.Regions) -> None:
            self.queued.append(Queued(step, grid, args, {region.address: region.nbytes for region in regions(args)}))
            self.touched.update(self.queued[-1].buffers)

        return launch

    def multiplier(self, adapter: Adapter, device: Any, gemm: backends.Gemm) -> backends.Multiplier:
        return lambda *addresses: self._call(addresses)

    def sort(self, adapter: Adapter, *arrays: Any) -> None:
        self._call(array.ctypes.data for array in arrays)

    def _call(self, addresses: Iterable[int]) -> None:
        self.library_calls += 1
        self.touched.update(addresses)


class _Hollow(NumPyAdapter):
    """Arrays that have an address and a layout, but no memory. Nothing may read them."""

    def __init__(self) -> None:
        self.next_address = 2**40

    def empty(self, shape: Sequence[int], dtype: str, device: Device) -> Any:
        size = dtypes.itemsize(dtype)
        interface = {"shape": tuple(shape), "typestr": f"|V{size}", "data": (self.next_address, False), "version": 3}
        self.next_address += math.prod(shape) * size // 512 * 512 + 512
        return np.asarray(type("Hollow", (), {"__array_interface__": interface})()).view(dtypes.to_numpy(dtype))

    def copy(self, array: Any) -> Any:
        return self.empty(array.shape, self.describe(array)[0], None)

    def copy_into(self, target: Any, source: Any) -> None:
        pass

    def reshape(self, array: Any, shape: Sequence[int]) -> Any:
        try:
            return array.reshape(shape, copy=False)
        except ValueError:
            return self.copy(array).reshape(shape)


def rehearse(case: Case) -> dict[str, tuple[Rehearsal, int]]:
    """Each direction's steps at the case's full size, and its ideal bytes."""
    hollow, found = _Hollow(), {}
    inputs, cotangents = (
        [hollow.empty(samples.shape_of(port, case.sizes), port.dtype, None) for port in ports]
        for ports in (case.function.inputs, case.cotangents)
    )
    given, own = inputs, inputs + cotangents
    known = [n for n, x in enumerate(inputs) if x.dtype in (np.int32, np.int64) and x.size <= _KNOWN]
    drawn = case.draw(case.within(SIMULATED))[0] if known else []
    for direction, plan in case.plans.items():
        rehearsal = Rehearsal()
        rehearsal.memory = {inputs[n].ctypes.data: np.resize(drawn[n], inputs[n].shape) for n in known}
        results = Runner(case.program, direction, rehearsal).run(hollow, None, given, case.scalars)
        outputs, saved = results[: len(plan.outputs)], results[len(plan.outputs) :]
        own += outputs
        found[direction] = rehearsal, sum(x.nbytes for x in own if x.ctypes.data in rehearsal.touched)
        given = inputs + cotangents + saved
    return found


def measure(case: Case, traffic: bool = True) -> dict[str, Figures]:
    """The figures of each direction, for sm_90. `traffic` runs the simulator, which needs a C++ compiler."""
    binary = nvrtc.compile_source(case.program.source, instructions.ARCH, case.function.filename)
    profiles = _profile(case) if traffic else {}
    figures = {}
    for direction, (rehearsal, ideal) in rehearse(case).items():
        by_kernel: dict[str, list[Queued]] = {}
        for queued in rehearsal.queued:
            by_kernel.setdefault(queued.step.kernel, []).append(queued)
        kernels = tuple(_kernel(binary, launches, rehearsal.memory) for launches in by_kernel.values())
        moved = _scaled(profiles[direction], by_kernel) if traffic else ()
        figures[direction] = Figures(kernels, rehearsal.library_calls, ideal, *moved)
    return figures


def _kernel(binary: nvrtc.Binary, launches: Sequence[Queued], memory: Mapping[int, np.ndarray]) -> KernelFigures:
    """The launches of one kernel are the steps of a loop, and the one in the middle stands for all."""
    step, grid, args, _ = launches[len(launches) // 2]
    formats = "".join(argument.format for argument in step.arguments)
    try:
        once = instructions.count(binary.cubin, step.kernel, grid, step.block, formats, args, memory)
        opcodes = {opcode: times * len(launches) for opcode, times in once.most_common()}
    except instructions.UncountableError:
        opcodes = None
    used = binary.kernels[step.kernel]
    return KernelFigures(step.kernel, len(launches), grid, step.block, used.registers, used.spill_bytes, opcodes)


def _profile(case: Case) -> dict[str, list[Any]]:
    adapter = SectorAligned()
    inputs, cotangents = ([adapter.copy(x) for x in drawn] for drawn in case.draw(case.within(SIMULATED)))
    given, logs = inputs, {}
    for direction, plan in case.plans.items():
        logs[direction] = log = list[Any]()
        backend = backends.Simulated(case.program.source, case.function.filename, True, log)
        results = Runner(case.program, direction, backend).run(adapter, None, given, case.scalars)
        given = inputs + cotangents + results[len(plan.outputs) :]
    return logs


def _scaled(log: Sequence[Any], full: dict[str, list[Queued]]) -> tuple[int, float | None, float | None]:
    """The traffic at full size: each kernel's simulated bytes, grown as the arrays that it touches grow."""
    moved, sectors = 0.0, 0.0
    widths: Counter[int] = Counter()
    for name, (buffers, traffic) in {step.kernel: (buffers, traffic) for step, _, buffers, traffic in log}.items():
        small = sum(-(-buffer.nbytes // _SECTOR) for buffer in buffers)
        growth = sum(-(-size // _SECTOR) for queued in full[name] for size in queued.buffers.values()) / small
        moved += traffic.bytes_moved * growth
        sectors += traffic.request_sectors * growth
        widths.update({width: round(size * growth) for width, size in traffic.bytes_by_width.items()})
    if not sectors:
        return 0, None, None
    return round(moved), widths[16] / widths.total(), min(widths.total() / (_SECTOR * sectors), 1.0)
