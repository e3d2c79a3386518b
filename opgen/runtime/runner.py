"""Runs one direction of a program: picks the plan for a call's sizes, and binds it to the arrays' layouts."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from opgen import options
from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.ir.plan import ALIGNED, Plan, Program
from opgen.runtime.arrays import Adapter, Device, Shape, is_contiguous
from opgen.runtime.backends import Backend
from opgen.runtime.bound import BoundPlan, Layout, Scalars, Site
from opgen.runtime.memo import kept
from opgen.runtime.overlap import Elements, overlap
from opgen.runtime.reference import sizes_of
from opgen.runtime.steps import BINDERS

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_SURE_TO_FIT = 1 << 28  # bytes


class TooLargeError(ArgumentError):
    """A plan that cannot fit its device. `buffer` is the name of its largest."""

    buffer = ""


class Runner:
    """The role is as in `Program.choose`."""

    def __init__(self, program: Program, role: str, backend: Backend, workspace: int | None = None) -> None:
        self.program, self.role, self.backend = program, role, backend
        self.workspace = options.current().workspace if workspace is None else workspace
        self.whole = program.backward if role == "backward" and program.backward else program.forward
        self._bound: dict[tuple[Any, ...], BoundPlan] = {}

    def bind(
        self,
        adapter: Adapter,
        device: Device,
        sizes: Mapping[str, int],
        layouts: Sequence[Layout | None] = (),
        staged: Sequence[str] = (),
    ) -> BoundPlan:
        """`layouts` are the inputs', then those of any results that the caller provides. By default all are dense."""
        plan, chunked = self.program.choose(self.role, sizes, self.workspace), self.program.chunked
        if chunked and plan is not self.whole:
            sizes = {**sizes, **chunked.lengths(sizes, self.workspace)}
        buffers = plan.inputs + plan.outputs + plan.saved
        given = {buffer.name: layout for buffer, layout in zip(buffers, layouts) if layout}
        site = Site(self.backend, adapter, device, BINDERS)
        return BoundPlan(plan, site, sizes, given, save=self.role == "forward", staged=staged)

    def prepare(self, adapter: Adapter, device: Device, given: Sequence[Any]) -> tuple[BoundPlan, list[int]]:
        """The plan for these inputs, which may be followed by an array or None for each result; and their addresses."""
        memory = [(0, None) if array is None else adapter.memory(array) for array in given]
        shapes = [None if array is None else tuple(array.shape) for array in given]
        layouts = [
            s if s is None else Layout(strides, math.gcd(at, ALIGNED)) for s, (at, strides) in zip(shapes, memory)
        ]
        shared = len(self.whole.inputs) - len(self.program.forward.saved) * (self.role == "backward")
        sizes = sizes_of(self.whole.inputs[:shared], shapes[:shared])  # type: ignore[arg-type]
        plan = self.program.choose(self.role, sizes, self.workspace)
        staged = self._overlaps(plan, shapes, memory) if len(given) > len(plan.inputs) else ()
        key = (adapter, device, *shapes, *layouts, *staged)
        bound = self._bound.get(key)
        if bound is None:
            bound = kept(self._bound, key, self._fitting(self.bind(adapter, device, sizes, layouts, staged)), 256)
        return bound, [address for address, _ in memory]

    def run(
        self, adapter: Adapter, device: Device, inputs: Sequence[Any], scalars: Scalars, into: Sequence[Any] = ()
    ) -> list[Any]:
        """The outputs, then any saved values. Each goes into its array in `into`, if it has one."""
        given = [*inputs, *into]
        bound, addresses = self.prepare(adapter, device, given)
        return bound.run(given, addresses, scalars)

    def _fitting(self, bound: BoundPlan) -> BoundPlan:
        """Refuses a plan that needs more memory than there is. A forward answers for its backward too."""
        site, plans = bound.site, [bound]
        needs = [bound.peak + bound.output_bytes]
        if self.role == "forward" and self.program.backward:
            plans.append(
                Runner(self.program, "backward", Backend(), self.workspace).bind(site.adapter, None, bound.sizes)
            )
            needs.append(sum(bound.bytes(b.name) for b in bound.plan.saved) + plans[1].peak + plans[1].output_bytes)
        if max(needs) > _SURE_TO_FIT and max(needs) > (capacity := site.backend.capacity(site.device)):
            size, name = max(plan.largest for plan in plans)
            error = TooLargeError(
                f"{self.program.name} would hold {in_units(max(needs))} at once for these sizes, and "
                f"{'the host' if site.device is None else f'device {site.device}'} has {in_units(capacity)}. "
                f"Its largest buffer is {name}, of {in_units(size)}. Call it on fewer rows at a time, or see "
                "`opgen show --plan` for what it stores."
            )
            error.buffer = name
            raise error
        return bound

    def _overlaps(
        self, plan: Plan, shapes: Sequence[Shape | None], memory: Sequence[tuple[int, Shape | None]]
    ) -> tuple[str, ...]:
        """Refuses a target that shares memory with an input which is still needed. Gives the outputs to stage."""
        buffers, count, staged = plan.inputs + plan.outputs + plan.saved, len(plan.inputs), []
        placed = [
            (number, buffer.name, Elements(address, shape, strides, dtypes.itemsize(buffer.dtype)))
            for number, (buffer, shape, (address, strides)) in enumerate(zip(buffers, shapes, memory))
            if shape is not None and strides is not None and 0 not in shape
        ]
        for output, target in ((name, elements) for number, name, elements in placed if number >= count):
            for source, other in ((name, elements) for number, name, elements in placed if number < count):
                if not overlap(target, other):
                    continue
                same = target.address == other.address and _dense_bytes(target) == _dense_bytes(other) > 0
                if plan is not self.whole or target.address % ALIGNED or not _dense_bytes(target):
                    staged.append(output)
                elif not same or (output, source) in plan.unsafe_in_place:
                    raise ArgumentError(
                        f"the target for {output} shares memory with {source}, which is still needed while "
                        f"{output} is written. Give another target, or pass a copy of {source}."
                    )
        return tuple(staged)


def _dense_bytes(elements: Elements) -> int:
    """0 if there are gaps."""
    return math.prod(elements.shape) * elements.itemsize * is_contiguous(elements.shape, elements.strides)


def all_aligned(addresses: Sequence[int]) -> bool:
    """Whether each is aligned to 16 bytes, and none is null."""
    return all(addresses) and not functools.reduce(operator.or_, addresses, 0) % ALIGNED


def in_units(size: float) -> str:
    """A number of bytes, to three digits."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.{3 + (size / 1024**power >= 999.5)}g} {_UNITS[power]}"
