"""A model of how long an H100 takes for each step of a plan. It is an estimate: trust it to a factor of 2."""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

from opgen.ir import dtypes
from opgen.lower import work
from opgen.lower.statements import Case, KernelCode
from opgen.runtime.backends import Gemm
from opgen.runtime.bound import Copy
from opgen.runtime.steps import BoundLaunch, BoundSort

# The H100 SXM5, from NVIDIA's architecture white paper and its Hopper tuning guide
MULTIPROCESSORS = 132
SCHEDULERS = 4  # of a multiprocessor; each issues one warp-instruction in a cycle
THREADS, BLOCKS, REGISTERS, SHARED_BYTES = 2048, 32, 65536, 228 * 1024  # that a multiprocessor holds
CLOCK = 1.7e9  # under load; the boost clock is 1.98 GHz
PEAK_FLOPS = {"bfloat16": 989e12, "float16": 989e12, "float32": 67e12, "float64": 67e12}
# Measured by others: the best memory-bound kernel of Dao-AILab's QuACK, against 3.35e12 on the data sheet
MEMORY_BYTES_PER_SECOND = 3.0e12
MMA_SYNC_SHARE = 0.63  # of the peak, that mma.sync reaches: Luo et al., arXiv:2402.13499
# Assumed, until `make gpu-check` corrects them
LAUNCH = 3e-6
HOST_PER_CALL, HOST_PER_LAUNCH = 3e-6, 3e-6
LIBRARY_SHARE = 0.7  # of the peak, that cuBLAS reaches
L2_BYTES_PER_SECOND, L2_BYTES_PER_CYCLE = 5.5e12, 64  # in all, and into one multiprocessor
MEMORY_LATENCY, L2_LATENCY = 600e-9, 200e-9
IN_L2 = 25e6  # bytes: half of the cache, since each multiprocessor is near one half
SORT_LAUNCHES, SORT_BYTES_PER_KEY = 10, 8 * 2 * 16  # a radix sort makes 8 passes over 64-bit keys and their places
SORT_BYTES_PER_RUN = 8 + 2 * 32  # its key, and for each of its ends a search and a copy


class Estimate(NamedTuple):
    """One step, run once. `limit` names what bounds it."""

    name: str
    seconds: float
    limit: str
    bytes_moved: int
    instructions: int = 0  # warp-instructions
    flops: tuple[str, int] | None = None  # of its products, with their operands' dtype


def estimate(item: object, kernels: Mapping[str, KernelCode], scalars: Mapping[str, float]) -> Estimate:
    match item:
        case BoundLaunch():
            return _launch(item, kernels[item.step.kernel], Case(item.sizes, scalars))
        case Gemm(batch=batch, rows=rows, columns=columns, inner=inner):
            flops, size = 2 * batch * rows * columns * inner, dtypes.itemsize(item.left.dtype)
            written = rows * columns * dtypes.itemsize(item.result.dtype) * (1 + item.accumulate)
            moved = batch * ((rows + columns) * inner * size + written)
            limits = {"arithmetic": flops / (LIBRARY_SHARE * PEAK_FLOPS[item.left.dtype])}
            name = f"product {f'{batch} x ' * (batch > 1)}{rows} x {inner} x {columns}"
            return _bound_by(name, limits, moved)._replace(flops=(item.left.dtype, flops))
        case BoundSort():
            found = _bound_by("sort", {}, item.keys * SORT_BYTES_PER_KEY + item.runs * SORT_BYTES_PER_RUN)
            return found._replace(seconds=found.seconds + (SORT_LAUNCHES - 1) * LAUNCH)
    assert isinstance(item, Copy), item
    return _bound_by("copy", {}, 2 * item.bytes)


def _bound_by(name: str, limits: Mapping[str, float], moved: float) -> Estimate:
    limit, seconds = max({"memory": moved / MEMORY_BYTES_PER_SECOND, **limits}.items(), key=lambda pair: pair[1])
    return Estimate(name, LAUNCH + float(seconds), limit if seconds > LAUNCH else "launch", round(moved))


def count(launch: BoundLaunch, kernel: KernelCode, case: Case) -> work.Work:
    pairs = list(zip(kernel.parameters, launch.known))
    known = {parameter.var: value for parameter, value in pairs if value is not None}
    host = launch.host(collections.defaultdict(int, case.scalars))  # a loop's counter is taken as 0
    known |= {
        p.var: host[p.argument.index] for p, _ in pairs if p.argument.kind == "value" and p.var.type in dtypes.INTS
    }
    sizes = {p.var: launch.bytes[p.argument.name] for p, value in pairs if p.var.pointer and value is None}
    return work.measure(kernel, launch.grid, work.Given(known, sizes, case))


def _launch(launch: BoundLaunch, kernel: KernelCode, case: Case) -> Estimate:
    found, grid, block = count(launch, kernel, case), launch.grid, kernel.block
    flops = (kernel.products[0], kernel.products[1](case)) if kernel.products else None
    busy, warps = min(grid, MULTIPROCESSORS), grid * block // 32
    resident = min(
        BLOCKS, THREADS // block, REGISTERS // (kernel.registers * block), SHARED_BYTES // (kernel.shared_bytes + 1024)
    )
    waves = math.ceil(grid / (MULTIPROCESSORS * max(resident, 1)))
    latency = L2_LATENCY if sum(launch.bytes.values()) < IN_L2 else MEMORY_LATENCY
    limits = {
        "L2": found.sectors * work.SECTOR / min(L2_BYTES_PER_SECOND, busy * L2_BYTES_PER_CYCLE * CLOCK),
        "issue": found.warp_instructions / (min(SCHEDULERS * busy, warps) * CLOCK),
        "latency": waves * (found.waits * latency + found.thread_instructions / CLOCK),
        "skew": found.straggler[0] * latency + found.straggler[1] / CLOCK,
        "arithmetic": (flops[1] if flops else 0) / (MMA_SYNC_SHARE * PEAK_FLOPS["bfloat16"] * busy / MULTIPROCESSORS),
    }
    return _bound_by(kernel.name, limits, found.bytes_moved)._replace(
        instructions=round(found.warp_instructions), flops=flops
    )
