"""An op at one signature and one size, with the arrays to run it on."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from opgen import compiler
from opgen.inspection import samples, signatures
from opgen.inspection.cost import Step, cost_of
from opgen.ir.graph import Port
from opgen.ir.plan import Plan, Variant
from opgen.ops import Op

ELEMENTS = 2**26  # of the largest array, where nothing gives the rows: several times an H100's L2 cache
_DRAWN = 2**20  # elements; a larger array repeats them
_OTHER_SIZES = 8
_MOST_ROWS = 2**26


class Case:
    """`rows` is the size of `...`, or else of the first run-time axis. `signature` may give the size of any other.

    The inputs named in `positive` are drawn above 0, and those in `frozen` get no gradient.
    """

    def __init__(
        self,
        op: Op[Any],
        signature: Mapping[str, Any],
        rows: int | None = None,
        *,
        backward: bool = True,
        positive: Collection[str] = (),
        frozen: Collection[str] = (),
    ) -> None:
        self.op, self.positive = op, positive
        self.bound = signatures.bind(op, signature)
        self.function = self.bound.match.function
        self.scalars = samples.scalars(self.bound)
        wrt = [number for number, port in enumerate(self.function.inputs) if port.name not in frozen]
        self.variant = variant = self.function.variant(wrt) if backward else Variant()
        self.program, self.wrt = self.function.program(variant), variant.backward.wrt if variant.backward else ()
        labels = samples.run_time_sizes(self.function.inputs)
        self.row_axis = labels[0] if labels else None
        self.sizes = {label: self.bound.sizes.get(label, _OTHER_SIZES) for label in labels}
        if self.row_axis and rows is not None:
            self.sizes[self.row_axis] = rows
        elif self.row_axis and self.row_axis not in self.bound.sizes:
            self.sizes[self.row_axis] = min(max(ELEMENTS // self.elements({self.row_axis: 1}), 1), _MOST_ROWS)

    @property
    def rows(self) -> int:
        return self.sizes[self.row_axis] if self.row_axis else 1

    @property
    def plans(self) -> dict[str, Plan]:
        plans = {"forward": self.program.forward, "backward": self.program.backward}
        return {direction: plan for direction, plan in plans.items() if plan}

    @property
    def cotangents(self) -> list[Port]:
        return [self.function.outputs[number] for number in self.function.floats] if self.program.backward else []

    def estimated(self) -> dict[str, list[Step]]:
        """Each direction's steps, with the time that the model of an H100 gives them."""
        state = compiler.state_after("load_ahead", self.function.graph, self.variant)
        both = "backward" in self.plans
        steps = cost_of(compiler.program_of(state), state.kernels, self.sizes, self.scalars, backward=both).steps
        return {way: [step for step in steps if step.backward == (way == "backward")] for way in self.plans}

    def elements(self, changed: Mapping[str, int] = {}) -> int:
        """Of the largest input or output."""
        ports = (*self.function.inputs, *self.function.outputs)
        return max(1, *(math.prod(samples.shape_of(port, {**self.sizes, **changed})) for port in ports))

    def within(self, elements: int) -> dict[str, int]:
        """The sizes, with the largest halved until no array has more than `elements`, as far as that is possible."""
        sizes = dict(self.sizes)
        while self.elements(sizes) > elements and max(sizes.values(), default=0) > 2:
            largest = self.row_axis if sizes[str(self.row_axis)] > 2 else max(sizes, key=sizes.__getitem__)
            sizes[str(largest)] //= 2
        return sizes

    def draw(self, sizes: Mapping[str, int]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Valid inputs, and a cotangent for each float output."""
        rng = np.random.default_rng(0)
        drawn = samples.arrays(self.function.graph, sizes, rng)
        inputs = [
            np.abs(x) + (x == 0) if port.name in self.positive else x for port, x in zip(self.function.inputs, drawn)
        ]
        return inputs, [samples.floats(port, sizes, rng) for port in self.cotangents]

    def arrays(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The same at full size."""
        inputs, cotangents = (
            [np.resize(x, samples.shape_of(port, self.sizes)) for port, x in zip(ports, drawn)]
            for ports, drawn in zip((self.function.inputs, self.cotangents), self.draw(self.within(_DRAWN)))
        )
        return inputs, cotangents
