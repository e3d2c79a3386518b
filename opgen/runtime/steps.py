"""Binds each kind of step of a plan. A new kind needs a class in `opgen.ir.plan`, and a function here."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from opgen.ir import dtypes
from opgen.ir.plan import ALIGNED, Argument, Chunks, Dot, Launch, Loop, Sort, When
from opgen.runtime.arrays import Region, extent, is_contiguous
from opgen.runtime.bound import BoundPlan, Ready, Scalars, Values
from opgen.runtime.host_values import HostValues
from opgen.runtime.loops import bind_chunks, bind_loop
from opgen.runtime.products import bind_dot


class BoundLaunch(NamedTuple):
    """`known` has the value of each argument that does not change from run to run, and None for the others."""

    step: Launch
    grid: int
    known: tuple[int | None, ...]
    sizes: dict[str, int]
    host: HostValues
    bytes: dict[str, int]  # of each buffer that it touches
    flops: list[tuple[str, int]]  # of the products that it computes without tensor cores


class BoundSort(NamedTuple):
    keys: int
    runs: int


def bind_launch(step: Launch, plan: BoundPlan) -> Ready | None:
    step = next((launch for when, launch in step.instead if _holds(when, plan)), step)
    sizes = step.joined(plan.sizes, lambda name: plan.layouts[name].strides or ())
    grid, present = step.blocks(sizes), [name for name in step.buffers if name not in plan.null]
    if not grid or plan.null.issuperset(step.writes):
        return None

    def known(argument: Argument) -> int | None:
        match argument.kind:
            case "stride":
                return (plan.layouts[argument.name].strides or ())[argument.index]
            case "size":
                return sizes[argument.name]
            case "whole":
                aligned = all(plan.layouts[name].alignment == ALIGNED for name in present)
                return step.whole_blocks(sizes, argument.index) if aligned else 0
        return 0 if argument.kind == "pointer" and argument.name in plan.null else None

    def slot(argument: Argument, value: int | None) -> int:
        if value is not None:
            return plan.constant(value)
        return plan.slots[argument.name] if argument.kind == "pointer" else plan.first_host_value + argument.index

    spans = {name: _span(plan, name) for name in present}
    written = {name for name in present if name in step.writes and 0 not in plan.shapes[name]}
    # A buffer that takes over another's memory does not start unset, and is the only name of that memory here.
    overwritten = {plan.buffers[name].overwrites for name in written}
    unset = {name for name in written if not plan.buffers[name].overwrites and spans[name][1] == plan.bytes(name)}
    places = {a.name: n for n, a in enumerate(step.arguments) if a.kind == "pointer" and a.name in present}

    def regions(args: Any) -> list[Region]:
        shown = (name for name in present if name not in overwritten)
        return [Region(n, args[places[n]] + spans[n][0], spans[n][1], n in written, n in unset) for n in shown]

    constants = tuple(map(known, step.arguments))
    slots = list(map(slot, step.arguments, constants))
    arguments = operator.itemgetter(*slots) if len(slots) > 1 else lambda values: (values[slots[0]],)
    launch = plan.site.backend.launcher(plan.site.adapter, plan.site.device, step)

    def run(values: Values, arrays: list[Any], scalars: Scalars) -> None:
        launch(grid, arguments(values), regions)

    flops = [(dtype, count(plan.sizes)) for dtype, count in step.products]
    return Ready(
        run,
        [
            (
                1,
                BoundLaunch(
                    step, grid, constants, plan.sizes, plan.host, {name: plan.bytes(name) for name in present}, flops
                ),
            )
        ],
    )


def _holds(when: When, plan: BoundPlan) -> bool:
    within = (least <= count(plan.sizes) <= (most or math.inf) for count, least, most in when.limits)
    return all(within) and all(is_contiguous(plan.shapes[name], plan.layouts[name].strides) for name in when.dense)


def _span(plan: BoundPlan, name: str) -> tuple[int, int]:
    """From a buffer's address to its lowest byte, and how many bytes it spans."""
    shape = tuple(max(size, 1) for size in plan.shapes[name])
    return extent(0, shape, plan.layouts[name].strides or (), dtypes.itemsize(plan.buffers[name].dtype))


def bind_sort(step: Sort, plan: BoundPlan) -> Ready:
    (backend, adapter, *_), slots = plan.site, [plan.slots[name] for name in step.buffers]

    def run(values: Values, arrays: list[Any], scalars: Scalars) -> None:
        backend.sort(adapter, *(adapter.reshape(arrays[slot], (math.prod(arrays[slot].shape),)) for slot in slots))

    return Ready(run, [(1, BoundSort(*(math.prod(plan.shapes[name]) for name in (step.keys, step.begin))))])


BINDERS: dict[type, Callable[[Any, BoundPlan], Ready | None]] = {
    Launch: bind_launch,
    Dot: bind_dot,
    Sort: bind_sort,
    Loop: bind_loop,
    Chunks: bind_chunks,
}
