"""From a call's arguments to the function that serves it, tracing the spec only for a new signature."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opgen.errors import ArgumentError
from opgen.ir.transforms import InMemory
from opgen.language.spec import Spec
from opgen.language.trace import DRAW_OFFSET, Place, Trace, trace
from opgen.language.tracer import users_stack_level
from opgen.runtime import views
from opgen.runtime.arrays import Adapter, Device, Shape, adapter_of
from opgen.runtime.binding import Arguments
from opgen.runtime.function import Function
from opgen.runtime.memo import kept
from opgen.runtime.watch import Watch, state
from opgen.support import forks

KeySource = Callable[[Any, Adapter, Sequence[Any]], Any]  # `opgen.random.key_of`

MANY_SIZES = 8  # of one axis, each with its own kernels
MOST_WATCHES = 8  # sets of values to which a spec's globals may return with no new trace


class Match(NamedTuple):
    """What all the calls with one key and one set of shapes share."""

    trace: Trace
    function: Function
    adapter: Adapter
    device: Device
    port_shapes: list[Shape]
    output_shapes: list[Shape]
    direct: bool  # the arrays are the adapter's own, and have their ports' shapes
    watch: Watch  # it holds until this has changed
    joins: tuple[views.Join, ...] = ()  # the dimensions that its ports merge, and that a view may keep apart
    gaps: frozenset[Place] = frozenset()  # those that it keeps apart for a view


class Call(NamedTuple):
    """A call that is ready for `adapter.apply(function, arrays, scalars)`."""

    match: Match
    function: Function
    arrays: list[Any]
    scalars: list[float]

    def apply(self) -> Any:
        """Runs it, and gives the op's results."""
        return self.results(self.match.adapter.apply(self.function, self.arrays, self.scalars))

    def results(self, outputs: Sequence[Any]) -> Any:
        """The function's outputs as the op returns them."""
        shaped = [reshaped(self.match.adapter, x, shape) for x, shape in zip(outputs, self.match.output_shapes)]
        return shaped[0] if self.match.trace.single else tuple(shaped)


def reshaped(adapter: Adapter, array: Any, shape: Shape) -> Any:
    return array if array is None or array.shape == shape else adapter.reshape(array, shape)


class Signatures:
    """One op's traces and functions. Signatures with one graph share a function, unless `own` gives them another."""

    def __init__(self, spec: Spec, own: Callable[[Arguments, Trace], Function | None]) -> None:
        self.spec, self._own = spec, own
        self._matches: dict[tuple[Any, ...], Match] = {}
        self._traces: dict[tuple[Any, ...], list[tuple[Trace, Function]]] = {}
        self._functions: dict[str, Function] = {}
        self._sizes: dict[str, set[int]] = {}
        self._watches = [Watch()]  # the latest in use is first
        self._lock = forks.lock()

    def _watch(self) -> Watch:
        """The watch whose values are the present ones."""
        watches = self._watches
        if not watches[0].changed():
            return watches[0]
        found = next((watch for watch in watches[1:] if not watch.changed()), None) or Watch()
        self._watches = [found, *(watch for watch in watches if watch is not found)][:MOST_WATCHES]
        return found

    def match(self, arguments: Arguments) -> Match:
        watch = self._watch()
        names = watch.names
        held = state(arguments.held, names) if arguments.held else ()
        key = (watch, held, *arguments.key, *arguments.shapes, *map(type, arguments.scalars.values()))
        try:
            found = self._matches.get(key)
        except TypeError:  # a symbolic size has no hash
            return self._match_symbolic(arguments, watch)
        if found is None:
            arguments.check()
            found = self._new_match(arguments, *self._trace(arguments, watch), watch)
            if watch.names != names:  # the key may lack an attribute that the spec has now been seen to read
                return self._for_views(arguments, found, views.gaps(arguments, found.joins))
            kept(self._matches, key, found)
        if not (found.joins and (gaps := views.gaps(arguments, found.joins))):
            return found
        key = (key, gaps)
        return self._matches.get(key) or kept(self._matches, key, self._for_views(arguments, found, gaps))

    def _match_symbolic(self, arguments: Arguments, watch: Watch) -> Match:
        """Traces at example sizes. The framework learns what the trace relies on from the comparisons made here."""
        arguments.check()
        example = copy.copy(arguments)
        example.shapes = [tuple(map(arguments.adapter().example_size, shape)) for shape in arguments.shapes]
        traced, function = self._trace(example, watch)
        if not traced.fits(arguments.shapes):
            raise ArgumentError(f"{self.spec.name}: an axis whose size is comptime has a size that depends on data.")
        found = self._new_match(arguments, traced, function, watch)
        return self._for_views(arguments, found, views.gaps(example, found.joins))

    def _new_match(self, arguments: Arguments, traced: Trace, function: Function, watch: Watch) -> Match:
        adapter, shapes = arguments.adapter(), arguments.shapes
        ports, device = traced.port_shapes(shapes), arguments.given[0].device if arguments.given else None
        same_ranks = list(map(len, ports)) == list(map(len, shapes)) and all(map(all, traced.input_groups))
        direct = same_ranks and all(given.adapter is adapter for given in arguments.given)
        joins = () if adapter.sharded else views.joins(arguments, traced, function)
        return Match(traced, function, adapter, device, ports, traced.output_shapes(shapes), direct, watch, joins)

    def _for_views(self, arguments: Arguments, match: Match, gaps: frozenset[Place]) -> Match:
        """The match whose kernels take a stride at each gap. Its function depends only on how many gaps there are."""
        if not gaps:
            return match
        traced = match.trace.split(gaps)
        return self._new_match(arguments, traced, self._shared(traced), match.watch)._replace(gaps=gaps)

    def _trace(self, arguments: Arguments, watch: Watch) -> tuple[Trace, Function]:
        adapter = arguments.adapter()

        def key() -> tuple[Any, ...]:
            return watch, state(arguments.held, watch.names), *arguments.key, adapter.default_int

        with self._lock:
            for traced, function in self._traces.get(key(), ()):
                if traced.fits(arguments.shapes):
                    return traced, function
            with watch.tracing(self.spec.function, arguments.held):
                traced = trace(self.spec, *arguments.leaves(), adapter.default_int)
                found = traced, self._own(arguments, traced) or self._shared(traced)
            kept(self._traces, key(), []).append(found)
            self._count_sizes(traced)
            return found

    def _shared(self, traced: Trace) -> Function:
        return kept(self._functions, traced.graph.digest(), Function(traced.graph, traced.reasons))

    def _count_sizes(self, traced: Trace) -> None:
        for axis, size in traced.sizes.items():
            seen = self._sizes.setdefault(axis, set())
            if size not in seen and len(seen) == MANY_SIZES - 1:
                name = "..." if axis.startswith("...") else axis.rpartition(".")[2]
                warnings.warn(
                    f"{self.spec.name} has compiled {MANY_SIZES} sizes of axis {name!r}. If it keeps changing, make it "
                    f"a run-time size: og.op(dynamic=[{name!r}])({self.spec.name}.__wrapped__).",
                    stacklevel=users_stack_level(),
                )
            seen.add(size)


def ready(arguments: Arguments, match: Match, key_of: KeySource) -> Call:
    """Gives the arrays their ports' shapes, draws the keys that the op uses, and puts the scalars in order."""
    adapter, function, arrays, values = match.adapter, match.function, arguments.arrays, arguments.scalars
    if not match.direct:
        owned = (
            x if g.adapter is adapter else adapter.adopt(x, g.adapter, g.path) for x, g in zip(arrays, arguments.given)
        )
        arrays = [reshaped(adapter, array, shape) for array, shape in zip(owned, match.port_shapes)]
    if match.trace.keys:
        values = {
            **values,
            DRAW_OFFSET: 0,
            **{name: key_of(values.get(name), adapter, arrays) for name in match.trace.keys},
        }
    scalars = [values[name] for name in function.scalars]
    if set(map(type, scalars)) <= {float, int}:
        return Call(match, function, arrays, scalars)
    return with_scalars(match, function, arrays, values)


def with_scalars(match: Match, function: Function, arrays: Sequence[Any], values: Mapping[str, Any]) -> Call:
    """The call in which each scalar whose value only a kernel can read is one more input."""
    adapter, stored, arrays, placed = match.adapter, [], list(arrays), bool(arrays)
    for name in function.scalars:
        value = values[name]
        if (owner := adapter_of(value)) and not adapter.by_value(value):
            dtype, _, device = owner.describe(value)
            if device != match.device and placed:
                raise ArgumentError(
                    f"{name} is on device {device} and the tensors are not. Pass it as a Python number."
                )
            stored.append((name, dtype))
            arrays.append(value if owner is adapter else adapter.adopt(value, owner, name))
    if stored:
        function = function.transformed(InMemory(tuple(stored)))
    return Call(match, function, arrays, [values[name] for name in function.scalars])
