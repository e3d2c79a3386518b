"""Binds the steps that run a plan many times. The body is bound once, and each iteration only moves addresses."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from opgen.ir import dtypes
from opgen.ir.plan import Chunks, Loop, resolve
from opgen.runtime.bound import BoundPlan, Copy, Layout, Ready, Scalars, Values
from opgen.runtime.memo import kept


def _sliced(
    plan: BoundPlan, name: str, dims: Sequence[tuple[int, int]], dropped: int | None
) -> tuple[Layout, list[int]]:
    """The layout of a buffer's slices, and the bytes from one slice to the next along each of `dims`.

    Each of those is a dimension, and how many of its elements a slice takes. A slice lacks the dimension `dropped`.
    """
    (strides, alignment), size = plan.layouts[name], dtypes.itemsize(plan.buffers[name].dtype)
    assert strides is not None
    moves = [strides[dim] * length * size if plan.shapes[name][dim] > length else 0 for dim, length in dims]
    left = tuple(stride for dim, stride in enumerate(strides) if dim != dropped)
    return Layout(left, math.gcd(alignment, *moves)), moves


def _counted(body: BoundPlan, counter: str, times: range) -> Callable[[Scalars], list[tuple[int, Sequence[Any]]]]:
    """Gives the slots of the host values that follow a loop's counter, each with its value at every step.

    Evaluating one step's takes as long as twenty launches, so they are kept while the other operands stay the same.
    """
    host, known = body.host, dict[str, list[tuple[int, Sequence[Any]]]]()

    def columns(scalars: Scalars) -> list[tuple[int, Sequence[Any]]]:
        key = repr([scalars[name] for name in host.operands]) if counter in host.operands else ""
        if (found := known.get(key)) is None:
            rows = [host.computed({**scalars, counter: t}) for t in times] if key else []
            changing: dict[int, Sequence[Any]] = {n: c for n, c in enumerate(zip(*rows)) if n not in host.passed}
            changing = {n: column for n, column in changing.items() if len(set(map(repr, column))) > 1}
            changing |= {n: tuple(map(cast, times)) for n, (name, cast) in host.passed.items() if name == counter}
            found = [(body.first_host_value + n, column) for n, column in changing.items()]
            kept(known, key, found, 4)
        return found

    return columns


def bind_loop(step: Loop, plan: BoundPlan) -> Ready:
    """Each carry alternates between two buffers, its initial one and its final one."""
    adapter, steps, count = plan.site.adapter, resolve(step.steps, plan.sizes), len(step.initial)
    outer = [*((name, None) for name in step.initial), *step.inputs, *((name, None) for name in step.finals)]
    outer += [(name, 0) for name in step.traces]
    sliced = [_sliced(plan, name, [] if dim is None else [(dim, 1)], dim) for name, dim in outer]
    given = {buffer.name: layout for buffer, (layout, _) in zip(step.body.inputs + step.body.outputs, sliced)}
    invariant = [port.name for port, (_, dim) in zip(step.body.inputs[count:], step.inputs) if dim is None]
    body = BoundPlan(step.body, plan.site, plan.sizes, given, resident=True, invariant=invariant)
    slots = [plan.slots[name] for name, _ in outer]
    moving = [(inner, slots[inner], moves[0]) for inner, (_, moves) in enumerate(sliced) if moves and moves[0]]
    pairs = [(number, len(step.body.inputs) + number) for number in range(count)]
    carried = [(slots[a], slots[b], plan.shapes[name]) for (a, b), name in zip(pairs, step.finals)]
    times, runs = range(steps)[:: -1 if step.reverse else 1], [run for _, run, _ in body.steps]
    counted = _counted(body, step.counter, times)

    def run(values: Values, arrays: list[Any], scalars: Scalars) -> None:
        scalars = {**scalars, step.counter: 0}
        own, owners = body.start(scalars)
        for inner, slot in enumerate(slots):
            own[inner], owners[inner] = own[inner] or values[slot], arrays[slot]
        for ready in body.prologue:
            ready.run(own, owners, scalars)
        # Each slot that changes has a column, with its value at every step.
        columns = [
            *(
                (inner, itertools.count(values[slot] + times.start * move, times.step * move))
                for inner, slot, move in moving
            ),
            *((a, itertools.cycle((own[a], own[b]))) for pair in pairs for a, b in (pair, pair[::-1])),
            *counted(scalars),
        ]
        changing, swapped = [slot for slot, _ in columns], owners.copy()
        for a, b in pairs:
            swapped[a], swapped[b] = owners[b], owners[a]
        rows = zip(*(column for _, column in columns)) if columns else itertools.repeat(())
        for t, row, holders in zip(times, rows, itertools.cycle((owners, swapped))):
            scalars[step.counter] = t
            for slot, value in zip(changing, row):
                own[slot] = value
            for each in runs:
                each(own, holders, scalars)
        for initial, final, shape in carried if steps % 2 == 0 else ():
            adapter.copy_into(arrays[final], adapter.reshape(arrays[initial], shape))

    work = [(repeats * steps, item) for repeats, item in body.work]
    work += [item for ready in body.prologue for item in ready.work]
    work += [(1, Copy(plan.bytes(name))) for name in step.finals if steps % 2 == 0]
    return Ready(run, work, body.peak + sum(ready.transient for ready in body.prologue), body)


def bind_chunks(step: Chunks, plan: BoundPlan) -> Ready:
    """The last chunk of an axis may be shorter, and has a body of its own."""
    ports = step.body.inputs + step.body.outputs
    lengths = [plan.sizes[cut.length] for cut in step.cuts]
    whole, rests = zip(*(divmod(resolve(cut.size, plan.sizes), length) for cut, length in zip(step.cuts, lengths)))
    given, moves = {}, []
    for port, (name, dims) in zip(ports, step.arrays):
        cut = [(0, 1) if dim == -1 else (dim, length) for dim, length in zip(dims, lengths) if dim is not None]
        given[port.name], found = _sliced(plan, name, cut, 0 if -1 in dims else None)
        moves.append([0 if dim is None else found.pop(0) for dim in dims])
    # An accumulator that cannot be updated where it lies is computed beside it, and copied there.
    behind = {port.name: name for port, (name, _) in zip(ports, step.arrays)}
    staged = {output for output, source in step.body.unsafe_in_place if behind[output] == behind[source]}
    bodies, work = {}, []
    for short in itertools.product((False, True), repeat=len(lengths)):
        times = math.prod(bool(rest) if last else full for last, full, rest in zip(short, whole, rests))
        sizes = {cut.length: rest if last else n for cut, last, rest, n in zip(step.cuts, short, rests, lengths)}
        if times:
            bodies[short] = body = BoundPlan(step.body, plan.site, {**plan.sizes, **sizes}, given, staged=staged)
            work += [(times * repeats, item) for repeats, item in body.work]
    ranges = [range(full + bool(rest))[:: -1 if step.reverse else 1] for full, rest in zip(whole, rests)]
    slots = [plan.slots[name] for name, _ in step.arrays]

    def run(values: Values, arrays: list[Any], scalars: Scalars) -> None:
        for chunk in itertools.product(*ranges):
            starts = {cut.start: number * length for cut, number, length in zip(step.cuts, chunk, lengths)}
            addresses = [values[slot] + sum(n * m for n, m in zip(chunk, move)) for slot, move in zip(slots, moves)]
            body = bodies[tuple(number == full for number, full in zip(chunk, whole))]
            body.run([arrays[slot] for slot in slots], addresses, {**scalars, **starts})

    largest = max(bodies.values(), key=lambda body: body.peak, default=None)
    return Ready(run, work, largest.peak if largest else 0, largest)
