"""Runs an elementwise plan in place on many sets of arrays, with the table that `opgen.lower.grouped` describes."""

import dataclasses
import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from opgen.ir.plan import Argument, Launch, Plan
from opgen.runtime.arrays import Adapter, Device, Region, is_contiguous
from opgen.runtime.backends import Backend
from opgen.runtime.host_values import HostValues

_NEVER = 2**32 - 1


class GroupedRunner:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend, self.host = plan, backend, HostValues(plan.host, {})

    def run_many(
        self,
        adapter: Adapter,
        device: Device,
        sets: Sequence[Sequence[Any]],
        scalars: Mapping[str, float],
        targets: Sequence[int],
    ) -> None:
        """Each set's arrays are vectors of one length, then any scalars that lie in memory.

        A vector that is not contiguous is copied, and copied back.
        """
        plan = self.plan
        (step,) = plan.steps
        assert isinstance(step, Launch) and not plan.temporaries, "only an elementwise op runs on many sets"
        numbers = {buffer.name: number for number, buffer in enumerate(plan.inputs)}
        numbers |= {buffer.name: number for buffer, number in zip(plan.outputs, targets)}
        columns = list(dict.fromkeys(numbers[a.name] for a in step.arguments if a.kind == "pointer"))
        host = self.host(scalars)
        values = [argument for argument in step.arguments if argument.kind == "value"]
        packer = struct.Struct(f"={(len(columns) + 1) * plan.grouped}Q{plan.grouped}I")
        launch = dataclasses.replace(step, arguments=(Argument("table", "", 0, f"{packer.size}s"), *values))
        (count,) = step.grid
        (size_name,) = plan.inputs[0].shape
        sets = [arrays for arrays in sets if arrays[0].shape[0]]
        for start in range(0, len(sets), plan.grouped):
            chunk = sets[start : start + plan.grouped]
            sizes, padding = [arrays[0].shape[0] for arrays in chunk], plan.grouped - len(chunk)
            table, copies = [], []
            for number in columns:
                for arrays in chunk:
                    address, strides = adapter.memory(arrays[number])
                    if not is_contiguous(arrays[number].shape, strides) or address % plan.inputs[number].alignment:
                        copies.append((number, arrays[number], adapter.copy(arrays[number])))
                        address = adapter.memory(copies[-1][2])[0]
                    table.append(address)
                table += [0] * padding
            *firsts, grid = itertools.accumulate((count({str(size_name): size}) for size in sizes), initial=0)
            packed = packer.pack(*table, *sizes, *[0] * padding, *firsts, *[_NEVER] * padding)

            def regions(_: Any, table: list[int] = table, chunk: Sequence[Sequence[Any]] = chunk) -> list[Region]:
                return [
                    Region(plan.inputs[n].name, address, arrays[n].nbytes, n in targets)
                    for column, n in enumerate(columns)
                    for address, arrays in zip(table[column * plan.grouped :], chunk)
                ]

            self.backend.launcher(adapter, device, launch)(grid, [packed, *(host[a.index] for a in values)], regions)
            for number, original, copy in copies:
                if number in targets:
                    adapter.copy_into(original, copy)
