"""What one binding of the JAX primitive computes: a function, its scalars and options, and any saved values.

Under differentiation, an op's forward gives its saved values as further outputs. Its Jvp carries them as further
inputs, unread, so that the Vjp which that is transposed to can be the op's own backward. Any other transformation
drops them, and recomputes from the inputs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from opgen import options
from opgen.ir.graph import Port
from opgen.ir.nodes import Axis
from opgen.ir.transforms import Jvp, Transform, Vjp
from opgen.runtime import backends, reference, simulator
from opgen.runtime.arrays import Adapter
from opgen.runtime.function import Function


@dataclasses.dataclass(frozen=True, repr=False)
class Job:
    function: Function
    scalars: tuple[float, ...] = dataclasses.field(compare=False)
    options: options.Options
    spelling: str = ""  # of the scalars, for comparing: -0.0 is not 0.0, and NaN is NaN
    source: "Job | None" = None  # the job whose function this one's transforms
    wrt: tuple[int, ...] = ()  # the gradients that `saved` serves; none where the job stands alone
    saved: tuple[Port, ...] = ()

    @classmethod
    def of(cls, function: Function, scalars: Sequence[float]) -> "Job":
        return cls(function, tuple(scalars), options.current(), repr(scalars))

    def __repr__(self) -> str:
        steps = [type(transform).__name__.lower() for transform in self.function.transforms]
        return ".".join([self.function.graph.name, *steps])

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.function.inputs + (self.saved if self.source else ())

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.function.outputs + (() if self.source else self.saved)

    def transformed(self, transform: Transform) -> "Job":
        alone = dataclasses.replace(self, wrt=(), saved=())
        return dataclasses.replace(alone, function=self.function.transformed(transform), source=alone)

    def sharing(self, other: "Job") -> "Job":
        """This job, with the saved values of `other`."""
        return dataclasses.replace(self, wrt=other.wrt, saved=other.saved)

    def saving(self, wrt: tuple[int, ...], shapes: Sequence[Sequence[int]]) -> "Job":
        """The forward that saves for the gradients `wrt`; the job as it is if it is derived, or runs no kernels."""
        backend = self.options.backend
        if self.source or self.wrt or backend == "reference" or not (backend or simulator.available()):
            return self
        with options.using(self.options):
            program = self.function.program(self.function.variant(wrt))
        found = program.saved_shapes(reference.sizes_of(self.function.inputs, shapes), self.options.workspace)
        saved = (Port(b.name, b.dtype, tuple((Axis("", size),) for size in shape)) for b, shape in found)
        return dataclasses.replace(self, wrt=wrt, saved=tuple(saved))

    def _parts(self) -> tuple[Function, tuple[int, ...] | None, tuple[int, ...] | None]:
        """The function whose program holds this job's kernels, and that program's `wrt` and `present`."""
        last = self.function.transforms[-1] if self.source else None
        if not self.wrt or isinstance(last, Jvp):
            return self.function, None, None
        if self.source and isinstance(last, Vjp):
            return self.source.function, self.wrt, last.present
        return self.function, self.wrt, None

    def compile(self) -> None:
        function, wrt, present = self._parts()
        with options.using(self.options):
            function.program(function.variant(wrt, present))

    def run(self, adapter: Adapter, arrays: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
        """An array for each of `outputs`, from one for each of `inputs`."""
        function, wrt, present = self._parts()
        with options.using(self.options):
            if wrt is None:
                return function.run(adapter, arrays[: len(function.inputs)], self.scalars, into)
            # `Function.call` allocates its results, and XLA has buffers waiting for them.
            device, named = adapter.describe(arrays[0])[2], dict(zip(function.scalars, self.scalars))
            runner = function.runner(backends.choose(device), wrt, present)
            return runner.run(adapter, device, arrays, named, into)
