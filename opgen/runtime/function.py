"""An op at one signature, on flat lists of arrays and scalars: what `Op` and the frameworks' adapters both call."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgen import options
from opgen.errors import ArgumentError, SpecError
from opgen.ir import activity, dtypes
from opgen.ir.graph import Graph, poison
from opgen.ir.nodes import Op
from opgen.ir.plan import Program, Variant, resolve
from opgen.ir.transforms import InMemory, Transform, Vjp
from opgen.language.lines import line_of
from opgen.runtime import backends, programs, reference, store
from opgen.runtime.arrays import Adapter, Device, Shape, host_view
from opgen.runtime.bound import BoundPlan
from opgen.runtime.memo import kept
from opgen.runtime.runner import Runner, TooLargeError, all_aligned
from opgen.runtime.scalar_checks import ScalarChecks

if TYPE_CHECKING:
    from opgen.runtime.grouped import GroupedRunner

Arrays = Sequence[Any]
Scalars = Sequence[float]


class Function:
    """A traced graph under some transforms. Its arrays have one dimension for each of their port's.

    `inputs`, `scalars` and `outputs` are known at once; nothing is derived or compiled until it runs.
    """

    def __init__(self, graph: Graph, reasons: Sequence[str], transforms: tuple[Transform, ...] = ()) -> None:
        self.graph, self.reasons, self.transforms = graph, reasons, transforms
        self.inputs, self.outputs, self.scalars = graph.inputs, graph.outputs, [node.attr for node in graph.scalars]
        for transform in transforms:
            self.inputs, self.outputs = transform.ports(self.inputs, self.outputs)
            if isinstance(transform, InMemory):
                self.scalars = [name for name in self.scalars if name not in dict(transform.scalars)]
        self.floats = tuple(number for number, port in enumerate(self.outputs) if dtypes.is_float(port.dtype))
        self.filename, self.shipped = f"{graph.name}.cu", False
        self.check = ScalarChecks(graph, reasons, self.inputs, self.scalars)
        self.checked_scalars = self.check.numbers
        self.has_dot = any(node.op is Op.DOT for node in graph.nodes())
        self._derived: dict[Transform, Function] = {}
        self._reached: dict[tuple[int, ...], frozenset[int]] = {}
        self._programs: dict[Variant, Program] = {}
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._bound: dict[tuple[Any, ...], BoundPlan] = {}
        self._grouped: dict[tuple[Any, ...], GroupedRunner] = {}

    @functools.cached_property
    def digest(self) -> str:
        """Differs between any two functions that differ, in any process."""
        return store.digest(self.graph.digest(), repr(self.transforms))

    def transformed(self, transform: Transform) -> "Function":
        if transform not in self._derived:
            self._derived[transform] = Function(self.graph, self.reasons, (*self.transforms, transform))
        return self._derived[transform]

    def reached(self, wrt: Iterable[int], present: tuple[int, ...]) -> tuple[int, ...]:
        """Those of the inputs `wrt` whose gradient from the outputs `present` is not None."""
        if present not in self._reached:
            moves = [transform for transform in self.transforms if isinstance(transform, InMemory)]
            if len(moves) == len(self.transforms):
                graph = functools.reduce(lambda graph, move: move.apply(graph), moves, self.graph)
                self._reached[present] = activity.reached_inputs(graph, present)
            else:
                every = (number for number, port in enumerate(self.inputs) if port.differentiable)
                self._reached[present] = frozenset(every if present else ())
        return tuple(filter(self._reached[present].__contains__, wrt))

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[Shape]:
        sizes = reference.sizes_of(self.inputs, shapes)
        return [tuple(resolve(size, sizes) for size in port.shape) for port in self.outputs]

    def variant(self, wrt: Sequence[int] | None = None, present: tuple[int, ...] | None = None) -> Variant:
        """With no `wrt`, the variant of a plain call: for an op as written, it holds the default backward too."""
        wrt = (() if self.transforms else range(len(self.inputs))) if wrt is None else wrt
        saves_for, backward = (Vjp(self.reached(wrt, p), p) for p in (self.floats, present or self.floats))
        chosen = options.current()
        invariant, autocast = (chosen.batch_invariant, chosen.autocast) if self.has_dot else (False, None)
        plain = Variant(self.transforms, batch_invariant=invariant, autocast=autocast)
        return dataclasses.replace(plain, saves_for=saves_for, backward=backward) if saves_for.wrt else plain

    def program(self, variant: Variant) -> Program:
        if variant not in self._programs:
            self._programs[variant] = programs.fetch(self.graph, variant)
        return self._programs[variant]

    def adopt(self, program: Program, filename: str) -> None:
        """Runs `program`, which a generated package holds, for the forward and the default backward."""
        self._programs[dataclasses.replace(self.variant(), batch_invariant=False, autocast=None)] = program
        self.filename, self.shipped = filename, True
        self.digest = store.digest(self.digest, program.to_json())  # frameworks look functions up by it

    def runner(self, backend: str, wrt: tuple[int, ...] | None, present: tuple[int, ...] | None = None) -> Runner:
        """The forward's runner, or with `present` the backward's."""
        key = backend, options.current().key, wrt, present
        runner = self._runners.get(key)
        if runner is not None:
            store.counters.memory_hits += 1
            return runner
        try:
            program = self.program(self.variant(wrt, present))
        except SpecError:
            if wrt is not None:
                raise
            program = self.program(self.variant(()))  # a backward that cannot be compiled does not stop a plain call
        role = "backward" if present else "plain" if wrt is None else "forward"
        target = backends.make(backend, program.source, self.filename, options.current().sanitize)
        return self._runners.setdefault(key, Runner(program, role, target))

    def plain_runner(self, device: Device) -> Runner | None:
        """The runner of a plain call under the current options, if one has run."""
        return self._runners.get((backends.choose(device), options.current().key, None, None))

    def _start(self, adapter: Adapter, arrays: Arrays, scalars: Scalars) -> tuple[str, Device, dict[str, float]]:
        device = adapter.describe(arrays[0])[2] if arrays else None
        return backends.choose(device), device, dict(zip(self.scalars, scalars))

    def call(
        self,
        adapter: Adapter,
        arrays: Arrays,
        scalars: Scalars,
        wrt: tuple[int, ...] | None = None,
        present: tuple[int, ...] | None = None,
    ) -> tuple[list[Any], list[Any]]:
        """The outputs, and with `wrt` the values saved for those gradients. No output is saved, so any may be changed.

        With `present` too, it is the backward. `arrays` then go on with the cotangents of those outputs and the saved
        values, and the results are the gradients that they reach.
        """
        key, count = (adapter, options.current().key, wrt, present, *map(adapter.layout, arrays)), len(self.outputs)
        if self.check.conditions:
            self.check([array.shape for array in arrays[: len(self.inputs)]], scalars)
        bound = self._bound.get(key)
        if bound and all_aligned(addresses := list(map(adapter.address, arrays))):
            store.counters.memory_hits += 1
            results = bound.run(arrays, addresses, dict(zip(self.scalars, scalars)))
            return (results, []) if present else (results[:count], results[count:])
        backend, device, named = self._start(adapter, arrays, scalars)
        if backend == "reference":
            function = self.transformed(Vjp(self.reached(wrt, present), present)) if wrt and present else self
            return function._evaluate(adapter, arrays, named), []
        with self._citing_the_spec():
            bound, addresses = self.runner(backend, wrt, present).prepare(adapter, device, arrays)
        if None not in key[4:] and all_aligned(addresses):
            kept(self._bound, key, bound)
        results = bound.run(arrays, addresses, named)
        return (results, []) if present else (results[:count], results[count:])

    @contextlib.contextmanager
    def _citing_the_spec(self) -> Iterator[None]:
        try:
            yield
        except TooLargeError as error:
            raise ArgumentError(f"{line_of(self.graph, error.buffer)}: {error}") from None

    def run(self, adapter: Adapter, arrays: Arrays, scalars: Scalars, into: Arrays = ()) -> list[Any]:
        """The outputs. Each that has an array in `into` is written there."""
        if not into:
            return self.call(adapter, arrays, scalars)[0]
        self.check([array.shape for array in arrays], scalars)
        backend, device, named = self._start(adapter, arrays, scalars)
        if backend == "reference":
            return self._evaluate(adapter, arrays, named, into)
        with self._citing_the_spec():
            return self.runner(backend, None).run(adapter, device, arrays, named, into)

    def pullback(
        self,
        adapter: Adapter,
        arrays: Arrays,
        scalars: Scalars,
        wrt: tuple[int, ...],
        saved: Arrays,
        cotangents: Arrays,
    ) -> list[Any]:
        """A gradient or None for each of `wrt`, from a cotangent or None for each output.

        Call it under the options of its forward. To differentiate it, use `transformed(Vjp(...))` instead: that
        takes nothing saved.
        """
        present = tuple([number for number in self.floats if cotangents[number] is not None])
        reached = self.reached(wrt, present)
        if not reached:
            return [None] * len(wrt)
        given = [*arrays, *[cotangents[number] for number in present], *saved]
        gradients, _ = self.call(adapter, given, scalars, wrt, present)
        return gradients if reached == wrt else list(map(dict(zip(reached, gradients)).get, wrt))

    def run_many(self, adapter: Adapter, sets: Sequence[Arrays], scalars: Scalars, targets: tuple[int, ...]) -> None:
        """Runs an elementwise op on many sets of arrays, many to a launch. Output n overwrites input `targets[n]`."""
        if not sets:
            return
        self.check([array.shape for array in sets[0]], scalars)
        backend, device, named = self._start(adapter, sets[0], scalars)
        if backend == "reference":
            for arrays in sets:
                self._evaluate(adapter, arrays, named, [arrays[number] for number in targets])
            return
        self.grouped(backend, targets).run_many(adapter, device, sets, named)

    def grouped(self, backend: str, targets: tuple[int, ...]) -> "GroupedRunner":
        from opgen.runtime.grouped import GroupedRunner

        key = (backend, options.current().sanitize, targets)
        if key not in self._grouped:
            program = self.program(Variant(self.transforms, grouped=targets))
            target = backends.make(backend, program.source, self.filename, options.current().sanitize)
            self._grouped[key] = GroupedRunner(program.forward, target, targets)
        return self._grouped[key]

    @functools.cached_property
    def reference_graph(self) -> Graph:
        """The graph that the reference back end evaluates."""
        graph = self.graph
        if self.transforms:
            from opgen.autodiff.derive import derive

            graph = derive(graph, self.transforms, plain=True)
        return poison(graph)

    def _evaluate(self, adapter: Adapter, arrays: Arrays, scalars: Mapping[str, float], into: Arrays = ()) -> list[Any]:
        values = reference.evaluate(self.reference_graph, [host_view(adapter, array) for array in arrays], scalars)
        values = [dtypes.rounded(value, port.dtype) for value, port in zip(values, self.outputs)]
        outputs = []
        for port, value, target in zip(self.outputs, values, [*into, *[None] * len(values)]):
            outputs.append(adapter.empty(value.shape, port.dtype, None) if target is None else target)
            host_view(adapter, outputs[-1])[...] = value
        return outputs
