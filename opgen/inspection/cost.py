"""What a call costs, from its bound plans. Nothing runs and nothing is allocated, so any size can be asked for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opgen.inspection import h100
from opgen.ir.plan import Program
from opgen.lower.statements import KernelCode
from opgen.runtime.arrays import Adapter
from opgen.runtime.backends import Backend
from opgen.runtime.bound import BoundPlan
from opgen.runtime.runner import Runner, in_units
from opgen.runtime.steps import BoundLaunch


class Step(NamedTuple):
    """A kernel or a library call, and how often a call makes it. The other figures are for one time.

    `seconds` is an estimate for an H100, and `limit` names what bounds it there.
    """

    name: str
    backward: bool
    times: int
    seconds: float
    limit: str
    bytes_moved: int
    instructions: int  # warp-instructions


class Held(NamedTuple):
    """A buffer that a call allocates, beside its outputs."""

    name: str
    backward: bool
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True, repr=False)
class Cost:
    """`peak_bytes` is the most held at once, beyond the arguments, outputs, cotangents and gradients.

    `saved_bytes` is the part of that which is held from the forward to the backward. `launches` counts kernels and
    library calls. `product_flops` has 2mnk of every product of matrices, by the dtype of its operands. `seconds` is an
    estimate for an H100.
    """

    peak_bytes: int
    saved_bytes: int
    launches: int
    product_flops: dict[str, int]
    seconds: float
    steps: tuple[Step, ...] = field(default=())
    buffers: tuple[Held, ...] = field(default=())

    def __repr__(self) -> str:
        flops = ", ".join(f"{count:.3g} in {dtype}" for dtype, count in self.product_flops.items())
        lines = [f"peak memory: {in_units(self.peak_bytes)}, of which {in_units(self.saved_bytes)} saved"]
        lines += [f"launches: {self.launches}", *[f"product flops: {flops}"] * bool(flops)]
        return "\n".join([*lines, f"estimated time on an H100: {in_time(self.seconds)}"])

    def in_detail(self) -> str:
        lines = []
        for backward in sorted({step.backward for step in self.steps} | {held.backward for held in self.buffers}):
            lines += [f"{'backward' if backward else 'forward'} (times are estimates):"]
            for held in (held for held in self.buffers if held.backward == backward):
                lines += [f"    {held.name}: {held.dtype}[{', '.join(map(str, held.shape))}], {in_units(held.bytes)}"]
            for step in (step for step in self.steps if step.backward == backward):
                name = f"{f'{step.times} x ' * (step.times > 1)}{step.name}"
                lines += [
                    f"    {name}: moves {in_units(step.bytes_moved)} in {in_time(step.seconds)}, bound by {step.limit}"
                ]
        return "\n".join([*lines, repr(self)])


def in_time(seconds: float) -> str:
    scale, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "us")) if seconds >= pair[0] or pair[1] == "us")
    return f"{seconds / scale:.{3 + (seconds / scale >= 999.5)}g} {unit}"


def seconds_of(steps: Sequence[Step]) -> float:
    """The estimate for one direction: the device's time for its steps, or the host's if that is longer."""
    host = h100.HOST_PER_CALL + h100.HOST_PER_LAUNCH * (sum(step.times for step in steps) - 1)
    return max(sum(step.times * step.seconds for step in steps), host)


def cost_of(
    program: Program,
    kernels: Sequence[KernelCode],
    sizes: Mapping[str, int],
    scalars: Mapping[str, float],
    *,
    backward: bool,
) -> Cost:
    roles = ("forward", "backward") if backward else ("plain",)
    plans = [Runner(program, role, Backend()).bind(Adapter(), None, sizes) for role in roles]
    saved = sum(plans[0].bytes(buffer.name) for buffer in plans[0].plan.saved) * backward
    codes, steps, flops, seconds = {kernel.name: kernel for kernel in kernels}, list[Step](), Counter[str](), 0.0
    for role, plan in zip(roles, plans):
        own = []
        for times, item in (pair for pair in plan.work if pair[0]):
            found = h100.estimate(item, codes, scalars)
            own.append(Step(found.name, role == "backward", times, *found[1:5]))
            for dtype, count in [*filter(None, [found.flops]), *(item.flops if isinstance(item, BoundLaunch) else ())]:
                flops[dtype] += times * count
        steps, seconds = steps + own, seconds + seconds_of(own)
    peak = max([plans[0].peak, *(saved + plan.peak for plan in plans[1:])])
    buffers = tuple(held for role, plan in zip(roles, plans) for held in _held(plan, role == "backward"))
    return Cost(peak, saved, sum(step.times for step in steps), dict(+flops), seconds, tuple(steps), buffers)


def _held(plan: BoundPlan, backward: bool) -> list[Held]:
    own = [b for b in (*plan.plan.saved, *plan.plan.temporaries) if b.name not in plan.null]
    held = [Held(b.name, backward, b.dtype, plan.shapes[b.name], plan.bytes(b.name)) for b in own]
    return held + [inner for body in plan.bodies for inner in _held(body, backward)]
