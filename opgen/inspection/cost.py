"""What a call costs, from its bound plans. Nothing runs and nothing is allocated, so any size can be asked for."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opgen.ir.plan import Program
from opgen.runtime.arrays import Adapter
from opgen.runtime.backends import Backend, Gemm
from opgen.runtime.bound import BoundPlan
from opgen.runtime.runner import Runner, in_units


@dataclass(frozen=True)
class Cost:
    """`peak_bytes` is the most held at once, beyond the arguments, outputs, cotangents and gradients.

    `saved_bytes` is the part of that which is held from the forward to the backward. `launches` counts kernels and
    library calls. `product_flops` has 2mnk of every product of matrices, by the dtype of its operands.
    """

    peak_bytes: int
    saved_bytes: int
    launches: int
    product_flops: dict[str, int]
    plans: tuple[BoundPlan, ...] = field(repr=False, compare=False, default=())

    def __str__(self) -> str:
        flops = ", ".join(f"{count:.3g} in {dtype}" for dtype, count in self.product_flops.items())
        memory = f"peak memory {in_units(self.peak_bytes)}, of which {in_units(self.saved_bytes)} is saved"
        return "\n".join([memory, f"launches {self.launches}", *[f"product flops {flops}"] * bool(flops)])


def bind(program: Program, sizes: Mapping[str, int], roles: Sequence[str]) -> tuple[BoundPlan, ...]:
    return tuple(Runner(program, role, Backend()).bind(Adapter(), None, sizes) for role in roles)


def cost_of(plans: tuple[BoundPlan, ...], saves: bool) -> Cost:
    forward, *backward = plans
    saved = sum(forward.bytes(buffer.name) for buffer in forward.plan.saved) * saves
    work, flops = [item for plan in plans for item in plan.work], Counter[str]()
    for times, item in work:
        if isinstance(item, Gemm):
            flops[item.left.dtype] += times * 2 * math.prod(item[:4])
    peak = max([forward.peak, *(saved + plan.peak for plan in backward)])
    return Cost(peak, saved, sum(times for times, _ in work), dict(+flops), plans)
