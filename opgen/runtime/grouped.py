"""Runs an elementwise plan in place on many sets of arrays, with the table that `opgen.lower.grouped` describes."""

import dataclasses
import functools
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opgen.ir import dtypes
from opgen.ir.plan import Argument, Launch, Plan
from opgen.runtime.arrays import Adapter, Device, Region, is_contiguous
from opgen.runtime.backends import Backend
from opgen.runtime.host_values import HostValues

Addresses = Mapping[int, Sequence[int]]  # by the number of an input, its address in each set
Launches = Callable[[Addresses, Mapping[str, float]], None]

_NEVER = 2**32 - 1


class GroupedRunner:
    """Output n overwrites input `targets[n]`. `columns` are the inputs that the kernel touches."""

    def __init__(self, plan: Plan, backend: Backend, targets: Sequence[int]) -> None:
        (step,) = plan.steps
        assert isinstance(step, Launch) and not plan.temporaries, "only an elementwise op runs on many sets"
        self.plan, self.backend, self.targets, self.host = plan, backend, targets, HostValues(plan.host, {})
        numbers = {buffer.name: number for number, buffer in enumerate(plan.inputs)}
        numbers |= {buffer.name: number for buffer, number in zip(plan.outputs, targets)}
        self.columns = list(dict.fromkeys(numbers[a.name] for a in step.arguments if a.kind == "pointer"))
        self._values = [argument for argument in step.arguments if argument.kind == "value"]
        self._packer = struct.Struct(f"={(len(self.columns) + 1) * plan.grouped}Q{plan.grouped}I")
        table = Argument("table", "", 0, f"{self._packer.size}s")
        self._step = dataclasses.replace(step, arguments=(table, *self._values))

    def bind(self, adapter: Adapter, device: Device, sizes: Sequence[int]) -> Launches:
        """The launches for sets of contiguous, aligned vectors of these lengths, none of which is 0."""
        most, (size_name,), (count,) = self.plan.grouped, self.plan.inputs[0].shape, self._step.grid
        launch, parts = self.backend.launcher(adapter, device, self._step), []
        for start in range(0, len(sizes), most):
            own = sizes[start : start + most]
            *firsts, grid = itertools.accumulate((count({str(size_name): size}) for size in own), initial=0)
            unused = [0] * (most - len(own))
            parts.append((slice(start, start + most), grid, unused, [*own, *unused, *firsts, *[_NEVER] * len(unused)]))

        def run(addresses: Addresses, scalars: Mapping[str, float]) -> None:
            host = self.host(scalars)
            values = [host[argument.index] for argument in self._values]
            for part, grid, unused, tail in parts:
                table: list[int] = []
                for number in self.columns:
                    table += addresses[number][part]
                    table += unused
                regions = functools.partial(self._regions, table, sizes[part])
                launch(grid, [self._packer.pack(*table, *tail), *values], regions)

        return run

    def _regions(self, table: Sequence[int], sizes: Sequence[int], _: Any) -> list[Region]:
        buffers = [self.plan.inputs[number] for number in self.columns]
        return [
            Region(b.name, address, (size if b.shape else 1) * dtypes.itemsize(b.dtype), number in self.targets)
            for column, (number, b) in enumerate(zip(self.columns, buffers))
            for address, size in zip(table[column * self.plan.grouped :], sizes)
        ]

    def run_many(
        self, adapter: Adapter, device: Device, sets: Sequence[Sequence[Any]], scalars: Mapping[str, float]
    ) -> None:
        """Each set's arrays are vectors of one length, then any scalars that lie in memory.

        A vector that is not contiguous is copied, and copied back.
        """
        sets = [arrays for arrays in sets if arrays[0].shape[0]]
        for start in range(0, len(sets), self.plan.grouped):
            chunk, copies = sets[start : start + self.plan.grouped], []
            addresses: dict[int, list[int]] = {number: [] for number in self.columns}
            for number, arrays in itertools.product(self.columns, chunk):
                address, strides = adapter.memory(arrays[number])
                if not is_contiguous(arrays[number].shape, strides) or address % self.plan.inputs[number].alignment:
                    copies.append((number, arrays[number], adapter.copy(arrays[number])))
                    address = adapter.memory(copies[-1][2])[0]
                addresses[number].append(address)
            self.bind(adapter, device, [arrays[0].shape[0] for arrays in chunk])(addresses, scalars)
            for number, original, copy in copies:
                if number in self.targets:
                    adapter.copy_into(original, copy)
