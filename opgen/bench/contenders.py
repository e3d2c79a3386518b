"""Ways to run a case that can be checked and timed alike: opgen's own kernels, or a peer's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgen.bench.cases import Case
from opgen.bench.timing import Stopwatch
from opgen.checking import rounding
from opgen.errors import CheckError
from opgen.interop.numpy import ADAPTER
from opgen.ir import dtypes
from opgen.ir.transforms import Vjp
from opgen.runtime.arrays import Adapter, Device

_CHECKED = 2**15  # elements in the largest array that the reference sees

Pullback = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class Contender:
    """`forward` gives the outputs, and a function that gives the gradients, or None if there is no backward."""

    forward: Callable[[], tuple[Sequence[Any], Pullback | None]]
    to_numpy: Callable[[Any], np.ndarray]

    def results(self) -> list[np.ndarray]:
        """The outputs, then the gradients."""
        outputs, pullback = self.forward()
        found = list(map(self.to_numpy, outputs))
        return found + list(map(self.to_numpy, pullback() if pullback else ()))

    def seconds(self, stopwatch: Stopwatch) -> dict[str, float]:
        times = {"forward": stopwatch.seconds(lambda _: self.forward())}
        if self.forward()[1]:
            times["backward"] = stopwatch.seconds(lambda pullback: pullback(), lambda: self.forward()[1])
        return times


def own(case: Case, inputs: Sequence[np.ndarray], cotangents: Sequence[np.ndarray], device: Device) -> Contender:
    """opgen's kernels on copies of the arrays: on a CUDA device, or with None in the simulator."""
    adapter: Adapter = ADAPTER
    if device is not None:
        from opgen.interop import cupy

        adapter = cupy.ADAPTER
    function, scalars = case.function, list(case.scalars.values())
    arrays = [adapter.from_numpy(array, device) for array in inputs]
    given = {number: adapter.from_numpy(array, device) for number, array in zip(function.floats, cotangents)}
    seeds = [given.get(number) for number in range(len(function.outputs))]

    def forward() -> tuple[Sequence[Any], Pullback | None]:
        outputs, saved = function.call(adapter, arrays, scalars, case.wrt)
        if not case.wrt:
            return outputs, None
        return outputs, lambda: function.pullback(adapter, arrays, scalars, case.wrt, saved, seeds)

    return Contender(forward, adapter.to_numpy)


def check(case: Case, device: Device) -> None:
    """Raises `CheckError` unless the case's kernels agree with the reference, on as many rows as that can afford."""
    function, (inputs, cotangents) = case.function, case.draw(case.within(_CHECKED))
    ports, expected = function.outputs, rounding.expect(function.reference_graph, inputs, case.scalars)
    if case.wrt:
        backward = function.transformed(Vjp(case.wrt, function.floats))
        ports += backward.outputs
        expected += rounding.expect(backward.reference_graph, inputs + cotangents, case.scalars)
    for port, result, (values, tolerance) in zip(ports, own(case, inputs, cotangents, device).results(), expected):
        if dtypes.is_float(port.dtype) and values.size and np.isnan(values).all():
            raise CheckError(f"{function.graph.name}: the reference's {port.name} is NaN on random inputs.")
        if wrong := np.count_nonzero(rounding.distance(result, values) > tolerance):
            raise CheckError(
                f"{function.graph.name} is not measured: its {port.name} differs from the reference in {wrong:,} of "
                f"{result.size:,} elements. `opgen check` says more."
            )
