"""`og.check`: an op's kernels against the reference, and its gradients against differences."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opgen import options
from opgen.checking import differences, extremes, rounding
from opgen.errors import ArgumentError, CheckError, suggest
from opgen.inspection import samples, signatures
from opgen.interop.numpy import ADAPTER
from opgen.ir import dtypes
from opgen.ir.graph import Port
from opgen.ir.plan import resolve
from opgen.ir.transforms import Vjp
from opgen.ops import Op
from opgen.runtime import gradients, reference
from opgen.runtime.arrays import Adapter, Device, adapter_of
from opgen.runtime.cuda import devices, nvrtc
from opgen.support import containers

_AWKWARD_SIZES = (37, 11, 45, 7, 3)  # for run-time axes: no multiple of a vector or a warp, and no two alike
_SLACK = 1e-2  # the largest share of a result's size that a tolerance is taken to be
_FEWEST, _MOST = 2**10, 2**16  # elements in the largest value, as far as run-time sizes decide that
_MOST_EXTREME = 2**9
_AS_WRITTEN = "the formula as written"


@dataclass(frozen=True)
class Comparison:
    """One output or gradient, at the element or in the direction that comes closest to its tolerance."""

    name: str
    against: str  # "reference" or "differences"
    error: float
    tolerance: float
    relative: float  # the largest error of all, over the size of the whole result


@dataclass(frozen=True)
class Report:
    """What `og.check` compared. `notes` say what it could not."""

    op: str
    signature: str
    backend: str
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"{self.op} at {self.signature}, on {self.backend}"]
        lines += [f"    {c.name} agrees with the {c.against} to {c.relative:.1e}" for c in self.comparisons]
        return "\n".join(lines + [f"    {note}" for note in self.notes])


def check(
    op: Op[Any], /, *, inputs: Mapping[str, Any] | None = None, wrt: Iterable[str] | None = None, **signature: Any
) -> Report:
    """Runs an op's kernels at one signature, and raises `CheckError` unless they and their gradients are right.

    Outputs and gradients are compared with the reference back end's, and those gradients with differences. `inputs`
    gives arguments by name, and the rest are drawn. Then the kernels run on equal operands, zeros, infinite masks,
    constant rows and extreme magnitudes, against the formula as written. `wrt` limits the gradients that must agree
    with differences. The kernels run in the sanitizing simulator, unless the back end is set or an input is on a
    device.
    """
    if not isinstance(op, Op):
        raise ArgumentError(f"check takes an op, not {op!r}. Put the function under @og.op.")
    checker = _Checker(op, signature, {} if inputs is None else inputs, wrt)
    failures = checker.run()
    if failures:
        heading = f"{op.__name__} fails its check at {checker.signature}, on {checker.backend}:"
        raise CheckError("\n    ".join([heading, *failures]))
    return Report(op.__name__, checker.signature, checker.backend, tuple(checker.worst.values()), tuple(checker.notes))


class _Checker:
    def __init__(
        self, op: Op[Any], signature: Mapping[str, Any], inputs: Mapping[str, Any], wrt: Iterable[str] | None
    ) -> None:
        self.given = _arrays_in(op, signature, inputs)
        self.bound = signatures.bind(op, {**signature, **inputs}, guess=True)
        self.function, self.chosen = self.bound.match.function, {*signature, *inputs}
        self.signature = str(self.bound)
        self.wrt = self.function.reached(range(len(self.function.inputs)), self.function.floats)
        self.differenced = set(gradients.select(self.bound.arguments, wrt)[1])
        self.backend, self.adapter, self.device = _place(self.given.values())
        self.rng = np.random.default_rng(0)
        self.worst: dict[tuple[str, str], Comparison] = {}
        self.failures: dict[tuple[str, str], str] = {}
        self.notes = ["no kernel ran: the back end is the reference itself"] * (self.backend == "reference")
        for number in sorted(self.differenced.intersection(self.wrt, differences.surrogates(self.function.graph))):
            name = self.function.inputs[number].name
            self.notes.append(f"d{name} is not compared with differences: a custom gradient stands in for a flat one")
            self.differenced.remove(number)

    def _sizes(self, given: Mapping[str, int], most: int, least: int = 3) -> dict[str, int]:
        free = [name for name in samples.run_time_sizes(self.function.inputs) if name not in given]
        sizes = {name: _AWKWARD_SIZES[min(n, len(_AWKWARD_SIZES) - 1)] for n, name in enumerate(free)}
        sizes |= given
        shapes = {node.axes for node in self.function.graph.nodes()}

        def elements() -> int:
            return max((math.prod(resolve(axis.size, sizes) for axis in axes) for axes in shapes), default=1)

        while free and elements() < _FEWEST and sizes[free[0]] < _FEWEST:
            sizes[free[0]] = 2 * sizes[free[0]] + 1
        while free and elements() > most and sizes[largest := max(free, key=sizes.__getitem__)] > least:
            sizes[largest] = max(sizes[largest] // 2 | 1, least)
        return sizes

    def run(self) -> list[str]:
        """What is wrong, in words."""
        function, sizes, scalars = self.function, self._sizes(self.bound.sizes, _MOST), samples.scalars(self.bound)
        arrays = samples.arrays(function.graph, sizes, self.rng)
        for number, port in enumerate(function.inputs):
            if port.name in self.given:
                arrays[number] = _on_host(self.given[port.name]).reshape(arrays[number].shape)
        cotangents = {number: samples.floats(function.outputs[number], sizes, self.rng) for number in function.floats}
        function.check([array.shape for array in arrays], list(scalars.values()))
        try:
            self._compare(arrays, scalars, cotangents)
        except _MostlyNaNError:  # the spec may take logarithms or roots, as of probabilities
            for number, port in enumerate(function.inputs):
                if port.name not in self.given and dtypes.holds_floats(port.dtype):
                    arrays[number] = self.rng.uniform(0.1, 0.9, arrays[number].shape).astype(arrays[number].dtype)
            self._compare(arrays, scalars, cotangents)
            self.notes.append("floats were drawn from (0.1, 0.9), since normal draws gave mostly NaN")
        # A default such as scale=1.0 or smoothing=0.0 would hide a kernel that gets its scalar wrong.
        moved = {n: 0.75 * x + 0.125 for n, x in scalars.items() if type(x) is float and n not in self.chosen}
        if moved and not self.failures:
            with contextlib.suppress(ArgumentError, _MostlyNaNError):  # the spec need not take these values
                function.check([array.shape for array in arrays], list((scalars | moved).values()))
                self._compare(arrays, scalars | moved, cotangents)
            settings = ", ".join(f"{name}={value:g}" for name, value in moved.items())
            self.failures = {key: f"with {settings}: {failure}" for key, failure in self.failures.items()}
        return list(self.failures.values()) or ([] if self.backend == "reference" else self._try_extremes(scalars))

    def _try_extremes(self, scalars: dict[str, float]) -> list[str]:
        """What is wrong on inputs that random draws miss. It is judged against the formula as written."""
        function, sizes = self.function, self._sizes({}, _MOST_EXTREME, least=2)
        try:
            function.check([samples.shape_of(port, sizes) for port in function.inputs], list(scalars.values()))
        except ArgumentError:  # the spec requires something of its sizes
            sizes = self._sizes(self.bound.sizes, _MOST)
        cotangents = {number: samples.floats(function.outputs[number], sizes, self.rng) for number in function.floats}
        drawn, failures = samples.arrays(function.graph, sizes, self.rng), dict[str, str]()
        for kind, arrays in extremes.variations(drawn, function.graph.compute):
            results = list(map(_on_host, self._launch(arrays, list(scalars.values()), cotangents, plain=False)[0]))
            for pairs in (1, rounding.PAIRS):  # most results pass a tighter tolerance, which is found sooner
                ports, expected = self._expect(arrays, scalars, cotangents, extreme=True, pairs=pairs)
                for number, exact in enumerate(rounding.exact_outputs(function.reference_graph, arrays, scalars)):
                    expected[number] = expected[number] if exact is None else (exact, None)
                judged = zip(ports, results, expected)
                complaints = {port.name: _complaint(port, x, *bounds, _AS_WRITTEN) for port, x, bounds in judged}
                if not any(complaints.values()):
                    break
            failures = {name: f"with {kind}: {text}" for name, text in complaints.items() if text} | failures
        return list(failures.values())

    def _expect(
        self, arrays: list[np.ndarray], scalars: dict[str, float], cotangents: dict[int, np.ndarray], **how: Any
    ) -> tuple[tuple[Port, ...], list[tuple[Any, Any]]]:
        """The outputs and then the gradients, each with its values and tolerances."""
        function = self.function
        ports, expected = function.outputs, rounding.expect(function.reference_graph, arrays, scalars, **how)
        if self.wrt:
            backward, given = function.transformed(Vjp(self.wrt, function.floats)), [*arrays, *cotangents.values()]
            ports += backward.outputs
            seeds = backward.inputs[len(arrays) :]
            expected += rounding.expect(backward.reference_graph, given, scalars, cotangents=seeds, **how)
        return ports, expected

    def _compare(self, arrays: list[np.ndarray], scalars: dict[str, float], cotangents: dict[int, np.ndarray]) -> None:
        function = self.function
        ports, expected = self._expect(arrays, scalars, cotangents)
        for port, (values, _) in zip(ports, expected):
            if dtypes.holds_floats(port.dtype) and (share := np.isnan(values).sum() / max(values.size, 1)) > 0.5:
                raise _MostlyNaNError(
                    f"{function.graph.name}: the reference's {port.name} is {share:.0%} NaN on these inputs, so a "
                    "check would prove nothing. Give valid ones, as in "
                    f"og.check(op, inputs={{{next(iter(self.bound.arguments.spec.parameters))!r}: array}})."
                )
        if self.backend != "reference":
            for results in self._launch(arrays, list(scalars.values()), cotangents):
                for port, result, (values, tolerance) in zip(ports, results, expected):
                    self._against_reference(port, _on_host(result), values, tolerance)
        if self.differenced.intersection(self.wrt):
            self._against_differences(arrays, scalars, cotangents)

    def _launch(
        self,
        arrays: Sequence[np.ndarray],
        scalars: Sequence[float],
        cotangents: Mapping[int, np.ndarray],
        *,
        plain: bool = True,
    ) -> list[list[Any]]:
        """The outputs of a plain call; then those of a call that saves for its backward, with the gradients."""
        function, adapter = self.function, self.adapter
        placed = [adapter.from_numpy(array, self.device) for array in arrays]
        given = {number: adapter.from_numpy(array, self.device) for number, array in cotangents.items()}
        with options.using(dataclasses.replace(options.current(), backend=self.backend, sanitize=True)):
            results = [function.run(adapter, placed, scalars)] if plain or not self.wrt else []
            if self.wrt:
                outputs, saved = function.call(adapter, placed, scalars, self.wrt)
                seeds = [given.get(number) for number in range(len(outputs))]
                results.append(outputs + function.pullback(adapter, placed, scalars, self.wrt, saved, seeds))
        return results

    def _record(self, found: Comparison, complaint: str) -> None:
        key = (found.name, found.against)
        both = (self.worst.get(key, found), found)
        closest = max(both, key=lambda c: float(_shares(np.asarray(c.error), np.asarray(c.tolerance))))
        self.worst[key] = dataclasses.replace(closest, relative=max(c.relative for c in both))
        if found.error > found.tolerance:
            self.failures.setdefault(key, complaint)

    def _against_reference(self, port: Port, result: np.ndarray, values: np.ndarray, tolerance: np.ndarray) -> None:
        if not values.size:
            return
        errors = _errors(port, result, values)
        shares = _shares(errors, tolerance)
        at = np.unravel_index(np.argmax(shares), shares.shape)
        judged = np.isfinite(tolerance) & np.isfinite(values)
        size = np.abs(values.astype(np.float64)).max(where=judged, initial=0)
        size = max(size, tolerance.max(where=judged, initial=0) / _SLACK)  # where terms cancel, the result is no scale
        relative = errors.max(where=judged, initial=0) / (size or 1)
        self._record(
            Comparison(port.name, "reference", float(errors[at]), float(tolerance[at]), float(relative)),
            _complaint(port, result, values, tolerance, "the reference"),
        )

    def _against_differences(
        self, arrays: Sequence[np.ndarray], scalars: Mapping[str, float], cotangents: Mapping[int, np.ndarray]
    ) -> None:
        function = self.function
        backward = function.transformed(Vjp(self.wrt, function.floats))
        around = differences.Differences(function.reference_graph, arrays, scalars)
        weights = {n: np.where(np.isfinite(around.outputs[n]), x.astype(np.float64), 0) for n, x in cotangents.items()}
        derived = reference.evaluate(backward.reference_graph, [*arrays, *weights.values()], scalars)
        hint = " Check the custom gradient; if it is meant to differ, leave this parameter out of wrt."
        hint *= differences.has_custom_gradient(function.graph)
        for number, port, gradient in zip(self.wrt, backward.outputs, derived):
            if number not in self.differenced:
                continue
            slopes = list(around.compare(number, gradient, weights, self.rng))
            for by_gradient, by_differences, tolerance, size in slopes:
                error = abs(by_gradient - by_differences)
                self._record(
                    Comparison(port.name, "differences", error, tolerance, error / (size or 1)),
                    f"{port.name} is not the derivative: along a random direction it gives {by_gradient:.9g}, and "
                    f"differences give {by_differences:.9g} ± {tolerance:.2g}.{hint}",
                )
            note = f"{port.name} is not compared with differences: they cannot resolve it at these inputs"
            if not slopes and note not in self.notes:
                self.notes.append(note)


class _MostlyNaNError(CheckError):
    pass


def _errors(port: Port, result: np.ndarray, values: np.ndarray) -> np.ndarray:
    stored = dtypes.rounded(values, port.dtype)
    errors = rounding.distance(
        result, dtypes.saturated(values, port.dtype) if dtypes.holds_floats(port.dtype) else stored
    )
    return np.where(np.isinf(errors) & (result == stored), 0, errors)  # too large for its dtype


def _complaint(port: Port, result: np.ndarray, values: np.ndarray, tolerance: np.ndarray | None, oracle: str) -> str:
    """Empty if the result is right. With no tolerance, it must have the same bits, down to the sign of a zero."""
    if tolerance is None:
        same = (result == values) & (np.signbit(result.astype(float)) == np.signbit(values.astype(float)))
        shares = np.where(same | ((result != result) & (values != values)), 0.0, np.inf)
    else:
        shares = _shares(_errors(port, result, values), tolerance)
    if not (shares > 1).any():
        return ""
    at = np.unravel_index(np.argmax(shares), shares.shape)
    return (
        f"{port.name} differs from {oracle} in {(shares > 1).sum():,} of {shares.size:,} elements. At "
        f"{list(map(int, at))} it is {result[at].item():.9g}, not {values[at].item():.9g}"
        + ("." if tolerance is None else f" ± {tolerance[at]:.2g}.")
    )


def _shares(errors: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where((errors == 0) | np.isinf(tolerances), 0.0, errors / tolerances)


def _arrays_in(op: Op[Any], signature: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays among `inputs`, by path."""
    if not isinstance(inputs, Mapping):
        raise ArgumentError('check takes inputs by parameter, as in inputs={"x": array}.')
    leaves: dict[str, Any] = {}
    for name, value in inputs.items():
        if name not in op._spec.parameters:
            known = suggest(str(name), op._spec.parameters, "parameters")
            raise ArgumentError(f"inputs names {name!r}, which is no parameter of {op.__name__}. {known}")
        containers.map_leaves(leaves.setdefault, value, name)
    arrays = {path: leaf for path, leaf in leaves.items() if adapter_of(leaf)}
    for path, array in arrays.items():
        named, has = dtypes.canonical(signature.get(path)), dtypes.canonical(array.dtype)
        if named and named != has:
            raise ArgumentError(f"{op.__name__}: the signature has {path}={named}, but inputs[{path!r}] is {has}.")
    return arrays


def _place(given: Iterable[Any]) -> tuple[str, Adapter, Device]:
    """The back end to check, and where its arrays go."""
    places = (adapter.describe(array)[2] for array in given if (adapter := adapter_of(array)))
    device = next((device for device in places if device is not None), None)
    backend = options.current().backend or ("sim" if device is None else "cuda")
    if backend != "cuda":
        return backend, ADAPTER, None
    cupy = nvrtc.import_cupy()
    devices.capability(0)  # says what is missing if there is no device
    from opgen.interop.cupy import ADAPTER as CUPY

    return backend, CUPY, cupy.cuda.runtime.getDevice() if device is None else device


def _on_host(array: Any) -> np.ndarray:
    adapter = adapter_of(array)
    assert adapter
    return adapter.to_numpy(array)
