"""Runs a plan: allocates its buffers, copies an input whose layout no kernel takes, and goes through the steps.

Where the steps are all launches and nothing needs a copy, `Runner.prepared` does that work once for a layout.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.ir.plan import ALIGNED, Buffer, Dot, Launch, Loop, Matrices, Plan, Sort, resolve
from opgen.runtime.arrays import Adapter, Device, Region, Shape, contiguous_strides, extent, is_contiguous
from opgen.runtime.backends import Backend
from opgen.runtime.host_values import HostValues
from opgen.runtime.memo import kept
from opgen.runtime.overlap import Elements, overlap
from opgen.runtime.prepared import Geometry, Prepared
from opgen.runtime.reference import sizes_of


class Placed(NamedTuple):
    array: Any
    address: int
    strides: Shape


def fits(buffer: Buffer, shape: Shape, address: int, strides: Shape | None) -> bool:
    """Whether the kernels can take an array where it is."""
    if strides is None or address % buffer.alignment:
        return False
    if not buffer.strided:
        return is_contiguous(shape, strides)
    unit = buffer.alignment // dtypes.itemsize(buffer.dtype)
    unit_last = not shape or strides[-1] == 1 or shape[-1] == 1
    return unit_last and not any(stride % unit and size > 1 for stride, size in zip(strides[:-1], shape))


class Runner:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend = plan, backend
        self.buffers = {b.name: b for b in (*plan.inputs, *plan.outputs, *plan.saved, *plan.temporaries)}
        self.bodies = {step.counter: Runner(step.body, backend) for step in plan.steps if isinstance(step, Loop)}
        self._geometries: dict[tuple[Any, ...], Geometry] = {}
        self._only_launches = not backend.checked and all(isinstance(step, Launch) for step in plan.steps)

    def geometry(self, inputs: Sequence[Any], known: Mapping[str, int]) -> Geometry:
        shapes = [tuple(array.shape) for array in inputs]
        key = (*shapes, *known.values())
        found = self._geometries.get(key)
        if found is None:
            sizes = {**known, **sizes_of(self.plan.inputs, shapes)}
            for name, count in self.plan.sizes:
                sizes[name] = count(sizes)
            every = {name: tuple(resolve(size, sizes) for size in b.shape) for name, b in self.buffers.items()}
            launches = (step for step in self.plan.steps if isinstance(step, Launch))
            grids = {step.kernel: step.blocks(sizes) for step in launches}
            found = kept(self._geometries, key, Geometry(sizes, every, grids, HostValues(self.plan.host, sizes)), 256)
        return found

    def prepared(
        self, adapter: Adapter, device: Device, inputs: Sequence[Any], scalars: Mapping[str, float], save: bool
    ) -> Prepared | None:
        """The launches for inputs that are laid out like these. None if they need more than launches."""
        if not self._only_launches or None in map(adapter.layout, inputs):
            return None
        geometry = self.geometry(inputs, {})
        strides = self._strides(adapter, inputs, geometry)
        if strides is None:
            return None
        return Prepared(self.plan, geometry, self.backend, adapter, device, strides, scalars, save)

    def _strides(self, adapter: Adapter, inputs: Sequence[Any], geometry: Geometry) -> dict[str, Shape] | None:
        """Those of each input that a kernel touches. None if one needs a copy, or if any array is empty."""
        if any(0 in shape for shape in geometry.shapes.values()):
            return None
        found = {}
        for buffer, array in zip(self.plan.inputs, inputs):
            if buffer.alignment:
                strides = adapter.memory(array)[1]
                if strides is None or not fits(buffer, geometry.shapes[buffer.name], 0, strides):
                    return None
                found[buffer.name] = strides
        return found

    def run(
        self,
        adapter: Adapter,
        device: Device,
        inputs: Sequence[Any],
        scalars: Mapping[str, float],
        *,
        save: bool = False,
        into: Sequence[Any] = (),
        sizes: Mapping[str, int] = {},
    ) -> tuple[list[Any], list[Any]]:
        """The outputs, and with `save` the saved values. An output goes into its array in `into`, if it has one."""
        plan = self.plan
        run = _Run(self, adapter, device, self.geometry(inputs, sizes), scalars)
        for buffer, array in zip(plan.inputs, inputs):
            run.take(buffer, array)
        late = [pair for pair in zip(plan.outputs, into) if pair[1] is not None and not run.write_into(*pair)]
        for buffer in plan.outputs + plan.saved + plan.temporaries:
            if buffer.name not in run.placed:
                run.allocate(buffer, save or not buffer.optional)
        for step in plan.steps:
            if isinstance(step, Launch):
                run.launch(step)
            elif isinstance(step, Dot):
                run.dot(step)
            elif isinstance(step, Sort):
                arrays = (run.placed[name].array for name in (step.keys, step.order, step.begin, step.end))
                self.backend.sort(adapter, *(adapter.reshape(array, (math.prod(array.shape),)) for array in arrays))
            else:
                run.loop(step)
        for buffer, target in late:
            adapter.copy_into(target, run.placed[buffer.name].array)
        outputs = [run.placed[buffer.name].array for buffer in plan.outputs]
        return outputs, [run.placed[buffer.name].array for buffer in plan.saved] if save else []


class _Run:
    """The arrays of one call."""

    def __init__(
        self, runner: Runner, adapter: Adapter, device: Device, geometry: Geometry, scalars: Mapping[str, float]
    ) -> None:
        self.runner, self.adapter, self.device, self.scalars = runner, adapter, device, scalars
        self.sizes, self.shapes, self.grids, self.host = geometry
        self.placed: dict[str, Placed] = {}
        self.spare: list[Any] = []

    def _place(self, name: str, array: Any) -> None:
        self.placed[name] = Placed(array, *self.adapter.memory(array))  # type: ignore[arg-type]

    def _stand_in(self, buffer: Buffer, array: Any) -> None:
        """A kernel may read the first element of an empty axis, and discard it."""
        shape = tuple(max(size, 1) for size in self.shapes[buffer.name])
        self.spare.append(self.adapter.empty(shape, buffer.dtype, self.device))
        self.placed[buffer.name] = Placed(array, self.adapter.memory(self.spare[-1])[0], contiguous_strides(shape))

    def take(self, buffer: Buffer, array: Any) -> None:
        shape = self.shapes[buffer.name]
        if not buffer.alignment:
            self.placed[buffer.name] = Placed(array, 0, ())
        elif 0 in shape:
            self._stand_in(buffer, array)
        else:
            self._place(buffer.name, array)
            if not fits(buffer, shape, *self.placed[buffer.name][1:]):
                self._place(buffer.name, self.adapter.copy(array))

    def allocate(self, buffer: Buffer, wanted: bool) -> None:
        shape = self.shapes[buffer.name]
        if not wanted:
            self.placed[buffer.name] = Placed(None, 0, ())
        elif 0 in shape:
            self._stand_in(buffer, self.adapter.empty(shape, buffer.dtype, self.device))
        else:
            self._place(buffer.name, self.adapter.empty(shape, buffer.dtype, self.device))

    def _span(self, name: str, placed: Placed) -> tuple[int, int]:
        shape = tuple(max(size, 1) for size in self.shapes[name])
        return extent(placed.address, shape, placed.strides, dtypes.itemsize(self.runner.buffers[name].dtype))

    def _elements(self, buffer: Buffer, placed: Placed) -> Elements:
        return Elements(placed.address, self.shapes[buffer.name], placed.strides, dtypes.itemsize(buffer.dtype))

    def write_into(self, buffer: Buffer, target: Any) -> bool:
        """Makes `target` an output's buffer. False if the output must be copied there afterwards."""
        plan, shape = self.runner.plan, self.shapes[buffer.name]
        address, strides = self.adapter.memory(target)
        if 0 in shape or strides is None or address % 16 or not is_contiguous(shape, strides):
            return False
        placed = Placed(target, address, contiguous_strides(shape))
        low, size = self._span(buffer.name, placed)
        for other in plan.inputs:
            given = self.placed[other.name]
            if not other.alignment:
                given = Placed(given.array, *self.adapter.memory(given.array))  # type: ignore[arg-type]
            other_low, other_size = self._span(other.name, given) if given.strides is not None else (0, 0)
            if low < other_low + other_size and other_low < low + size:
                same = (low, size) == (other_low, other_size) and is_contiguous(shape, given.strides)
                if not same and not overlap(self._elements(buffer, placed), self._elements(other, given)):
                    continue  # it lies between the input's rows
                if not same or (buffer.name, other.name) in plan.unsafe_in_place:
                    raise ArgumentError(
                        f"the target for {buffer.name} shares memory with {other.name}, which is still needed while "
                        f"{buffer.name} is written. Give another target, or pass a copy of {other.name}."
                    )
        self.placed[buffer.name] = placed
        return True

    def launch(self, step: Launch) -> None:
        grid, placed = self.grids[step.kernel], self.placed
        if not grid or not any(placed[name].address for name in step.writes):
            return
        args, host, sizes = [], self.host(self.scalars), step.joined(self.sizes, lambda name: placed[name].strides)
        grid = grid if sizes is self.sizes else step.blocks(sizes)
        for argument in step.arguments:
            if argument.kind == "pointer":
                args.append(placed[argument.name].address)
            elif argument.kind == "stride":
                args.append(placed[argument.name].strides[argument.index])
            elif argument.kind == "whole":
                misaligned = any(placed[a.name].address % ALIGNED for a in step.arguments if a.kind == "pointer")
                args.append(0 if misaligned else step.whole_blocks(sizes, argument.index))
            else:
                args.append(sizes[argument.name] if argument.kind == "size" else host[argument.index])
        self.runner.backend.launch(self.adapter, self.device, step, grid, args, lambda: self._checked(step))

    def _checked(self, step: Launch) -> list[Region]:
        names = [a.name for a in step.arguments if a.kind == "pointer" and self.placed[a.name].address]
        written = {name for name in step.writes if 0 not in self.shapes[name]}
        return [Region(n, *self._span(n, self.placed[n]), n in written, n in written) for n in names]

    def _matrices(self, view: Matrices) -> Any:
        shape = tuple(resolve(size, self.sizes) for size in view.shape)
        array = self.adapter.reshape(self.placed[view.buffer].array, shape)
        array = self.adapter.transpose(array, [place for group in view.groups for place in group])
        return self.adapter.reshape(array, tuple(math.prod(shape[place] for place in group) for group in view.groups))

    def dot(self, step: Dot) -> None:
        left, right, result = map(self._matrices, (step.left, step.right, step.result))
        if 0 not in result.shape:
            self.runner.backend.matmul(self.adapter, left, right, result)

    def loop(self, step: Loop) -> None:
        body, adapter, steps = self.runner.bodies[step.counter], self.adapter, resolve(step.steps, self.sizes)
        carries = [self.placed[name].array for name in step.initial]
        whole = [(self.placed[name].array, dim) for name, dim in step.inputs]
        for t in reversed(range(steps)) if step.reverse else range(steps):
            now = [array if dim is None else array[(slice(None),) * dim + (t, ...)] for array, dim in whole]
            into = [None] * len(carries) + [self.placed[name].array[t, ...] for name in step.traces]
            scalars = {**self.scalars, step.counter: t}
            outputs, _ = body.run(adapter, self.device, carries + now, scalars, into=into, sizes=self.sizes)
            carries = outputs[: len(carries)]
        for name, carry in zip(step.finals, carries):
            adapter.copy_into(self.placed[name].array, carry)
