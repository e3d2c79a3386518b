"""Writes a plan's launches, for inputs of one layout, as straight-line Python. For `rms_norm`:

    address0 = address(input0)
    if not address0 or address0 % 16: return None
    address1 = address(input1)
    if not address1 or address1 % 16: return None
    array0 = empty(shape0, fixed4, device)
    address2 = address(array0)
    fixed5.launch(fixed6, fixed7, [address0, fixed8, address1, address2, 0, fixed9(scalar0)], fixed10)

A loop or a Python call costs a noticeable share of a launch, so there are few. Sizes and strides are names and not
literals, so that a new batch size compiles no Python.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from opgen.ir.plan import ALIGNED, Argument, Launch, Plan
from opgen.runtime.arrays import Adapter, Device, Shape, contiguous_strides
from opgen.runtime.backends import Backend
from opgen.runtime.host_values import HostValues


class Geometry(NamedTuple):
    """What the shapes of a plan's inputs decide."""

    sizes: dict[str, int]
    shapes: dict[str, Shape]
    grids: dict[str, int]
    host: HostValues


def define(parameters: Sequence[str], lines: Sequence[str], names: Mapping[str, Any]) -> Callable[..., Any]:
    """A function with this body, which may use `names`. No text of a user's belongs in it: pass that in `names`."""
    scope = dict(names)
    exec(_compiled("\n    ".join([f"def warm({', '.join(parameters)}):", *lines])), scope)
    return scope.pop("warm")


@functools.lru_cache(maxsize=1024)
def _compiled(text: str) -> CodeType:
    return compile(text, "<opgen warm call>", "exec")


def remembered(result: str, expression: str, variables: Sequence[str], names: dict[str, Any]) -> list[str]:
    """Lines that evaluate an expression of `variables`, unless each is the very object that it was the last time."""
    names[f"last_{result}"] = [(object(),) * (len(variables) + 1)]  # one item, so that threads replace it whole
    changed = " or ".join(f"{variable} is not last[{number + 1}]" for number, variable in enumerate(variables))
    return [
        f"last = last_{result}[0]",
        f"if {changed}: last = last_{result}[0] = ({expression}, {', '.join(variables)})",
        f"{result} = last[0]",
    ]


class Prepared:
    """`guards` read `input0`, ..., and return None if the kernels cannot take one at its address.

    `lines` follow them, read `scalar0`, ... too, and leave the outputs and then the saved values in `array0`, ...
    """

    def __init__(
        self,
        plan: Plan,
        geometry: Geometry,
        backend: Backend,
        adapter: Adapter,
        device: Device,
        strides: Mapping[str, Shape],
        scalars: Mapping[str, float],
        save: bool,
    ) -> None:
        """`strides` are those of the inputs that a kernel touches. `scalars` are any call's."""
        self.guards: list[str] = []
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"empty": adapter.empty, "address": adapter.address, "device": device}
        self._geometry, self._strides = geometry, dict(strides)
        self._addresses: dict[str, str] = {}
        self._scalars = {name: f"scalar{number}" for number, name in enumerate(scalars)}
        self._host = geometry.host(scalars)
        for number, buffer in enumerate(plan.inputs):
            if buffer.alignment:
                address = self._locate(buffer.name, f"input{number}", self.guards)
                self.guards.append(f"if not {address} or {address} % {buffer.alignment:d}: return None")
        allocated = [b for b in plan.outputs + plan.saved + plan.temporaries if save or not b.optional]
        for number, buffer in enumerate(allocated):
            shape = self.names[f"shape{number}"] = geometry.shapes[buffer.name]
            self._strides[buffer.name] = contiguous_strides(shape)
            self.lines.append(f"array{number} = empty(shape{number}, {self._name(buffer.dtype)}, device)")
            self._locate(buffer.name, f"array{number}", self.lines)
        if geometry.host.operands:
            named = ", ".join(f"{self._name(name)}: {variable}" for name, variable in self._scalars.items())
            operands = [self._scalars[name] for name in geometry.host.operands]
            self.lines += remembered("host", f"{self._name(geometry.host.computed)}({{{named}}})", operands, self.names)
        for step in plan.launches():
            sizes = step.joined(geometry.sizes, self._strides.__getitem__)
            grid = step.blocks(sizes)
            if grid and any(name in self._addresses for name in step.writes):
                args = ", ".join(self._argument(step, argument, sizes) for argument in step.arguments)
                self.lines += backend.lines(adapter, device, step, grid, args, self._name)
        arrays, count = [f"array{number}" for number in range(len(allocated))], len(plan.outputs)
        outputs, saved = arrays[:count], arrays[count : count + len(plan.saved)] if save else []
        self.run = define(
            [*(f"input{number}" for number in range(len(plan.inputs))), *self._scalars.values()],
            [*self.guards, *self.lines, f"return [{', '.join(outputs)}], [{', '.join(saved)}]"],
            self.names,
        )

    def _name(self, value: Any) -> str:
        name = f"fixed{len(self.names)}"
        self.names[name] = value
        return name

    def _locate(self, buffer: str, array: str, lines: list[str]) -> str:
        address = self._addresses[buffer] = f"address{len(self._addresses)}"
        lines.append(f"{address} = address({array})")
        return address

    def _argument(self, step: Launch, argument: Argument, sizes: Mapping[str, int]) -> str:
        if argument.kind == "pointer":
            return self._addresses.get(argument.name, "0")
        if argument.kind == "stride":
            return self._name(self._strides[argument.name][argument.index])
        if argument.kind == "size":
            return self._name(sizes[argument.name])
        if argument.kind == "whole":
            addresses = " | ".join(self._argument(step, a, sizes) for a in step.arguments if a.kind == "pointer")
            return f"0 if ({addresses}) % {ALIGNED} else {self._name(step.whole_blocks(sizes, argument.index))}"
        if argument.index in self._geometry.host.passed:
            scalar, convert = self._geometry.host.passed[argument.index]
            return f"{self._name(convert)}({self._scalars[scalar]})"
        return f"host[{argument.index:d}]" if self._geometry.host.operands else self._name(self._host[argument.index])
