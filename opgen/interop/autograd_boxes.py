"""The values that HIPS autograd traces. An op is one primitive over the NumPy or CuPy arrays inside its boxes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autograd.builtins import DictBox, SequenceBox
from autograd.core import defjvp_argnums, defvjp_argnums
from autograd.extend import defjvp, defvjp, primitive, vspace
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import getval, isbox

from opgen import options
from opgen.ir.transforms import InMemory, Jvp, Vjp
from opgen.runtime import changes
from opgen.runtime.arrays import Adapter, Changed, Device, Pullback, Shape, adapter_of
from opgen.runtime.function import Function
from opgen.support import containers


def opened(value: Any, path: str) -> Any:
    """`value` with each traced container as a plain container of traced items."""

    def open_box(path: str, leaf: Any) -> Any:
        if isinstance(leaf, DictBox | SequenceBox):
            inner = getval(leaf)
            keys, _ = containers.children(inner) or ((), ())
            places = keys if isinstance(leaf, DictBox) else range(len(keys))
            return containers.rebuild(inner, keys, [open_box(path, leaf[place]) for place in places])
        return leaf

    return containers.map_leaves(open_box, value, path)


def _bare(value: Any) -> Any:
    """The array in a box. autograd traces Python floats too."""
    value = getval(value)
    return value if adapter_of(value) else np.asarray(value)


def _owner(value: Any) -> Adapter:
    owner = adapter_of(_bare(value))
    assert owner
    return owner


@primitive
def _conform(array: Any, shape: Shape, dtype: str) -> Any:
    """Reshapes and converts through the array's own adapter, since `autograd.numpy` knows only NumPy's."""
    owner, array = _owner(array), _bare(array)
    return owner.reshape(array if owner.describe(array)[0] == dtype else owner.astype(array, dtype), shape)


def _like(array: Any, model: Any) -> Any:
    dtype, shape, _ = ADAPTER.describe(model)
    return _conform(array, shape, dtype)


defvjp(_conform, lambda result, array, shape, dtype: lambda cotangent: _like(cotangent, array))
defjvp(_conform, lambda tangent, result, array, shape, dtype: _conform(tangent, shape, dtype))


@primitive
def _moved(array: Any, adapter: Adapter, device: Device) -> Any:
    """A copy between the host and a device."""
    return adapter.from_numpy(_owner(array).to_numpy(_bare(array)), device)


def _beside(array: Any, model: Any) -> Any:
    device = ADAPTER.describe(model)[2]
    return array if ADAPTER.describe(array)[2] == device else _moved(array, _owner(model), device)


defvjp(_moved, lambda result, array, adapter, device: lambda cotangent: _beside(cotangent, array))
defjvp(_moved, lambda tangent, result, array, adapter, device: _moved(tangent, adapter, device))


def _with_traced_scalars(
    function: Function, arrays: Sequence[Any], scalars: Sequence[Any]
) -> tuple[Function, Sequence[Any], Sequence[float]]:
    """The same call with each traced scalar, which is on the host, as one more input beside the arrays."""
    traced = {name: scalar for name, scalar in zip(function.scalars, scalars) if isbox(scalar)}
    if not traced:
        return function, arrays, scalars
    function.check([_bare(array).shape for array in arrays], [_bare(scalar).item() for scalar in scalars])
    stored = tuple((name, ADAPTER.describe(scalar)[0]) for name, scalar in traced.items())
    placed = [_beside(scalar, arrays[0]) if arrays else scalar for scalar in traced.values()]
    return function.transformed(InMemory(stored)), [*arrays, *placed], [x for x in scalars if not isbox(x)]


@primitive
def _join(dtype: str, *arrays: Any) -> Any:
    return _owner(arrays[0]).concatenate(list(map(_bare, arrays)), dtype)


@primitive
def _split(vector: Any, shapes: Sequence[Shape]) -> tuple[Any, ...]:
    """One primitive for all the pieces. Slicing would cost a gradient as long as the vector for each piece."""
    return tuple(_owner(vector).split(vector, shapes))


def _join_vjp(places: Sequence[int], result: Any, args: Sequence[Any], kwargs: Any) -> Callable[[Any], list[Any]]:
    def pullback(cotangent: Any) -> list[Any]:
        pieces = _split(cotangent, [_bare(array).shape for array in args[1:]])
        return [_like(pieces[place - 1], args[place]) for place in places]

    return pullback


def _join_jvp(places: Sequence[int], tangents: Sequence[Any], result: Any, args: Sequence[Any], kwargs: Any) -> Any:
    given = dict(zip(places, tangents))
    return _join(args[0], *(given[n] if n in given else vspace(args[n]).zeros() for n in range(1, len(args))))


defvjp_argnums(_join, _join_vjp)
defjvp_argnums(_join, _join_jvp)
defvjp(_split, lambda result, vector, shapes: lambda pieces: _join(vector.dtype.name, *pieces))
defjvp(_split, lambda tangent, result, vector, shapes: _split(tangent, shapes))


@dataclasses.dataclass
class _Call:
    """One call, with what its run leaves behind: autograd is shown only the float outputs."""

    function: Function
    scalars: Sequence[float]
    wrt: tuple[int, ...]
    options: options.Options
    outputs: Sequence[Any] = ()
    saved: Sequence[Any] = ()

    def packed(self, floats: Sequence[Any]) -> Any:
        return floats[0] if len(self.function.floats) == 1 else tuple(floats)

    def unpacked(self, value: Any) -> dict[int, Any]:
        floats = self.function.floats
        return {number: value if len(floats) == 1 else value[place] for place, number in enumerate(floats)}


@primitive
def _run(call: _Call, *arrays: Any) -> Any:
    call.outputs, call.saved = call.function.call(_owner(arrays[0]), list(map(_bare, arrays)), call.scalars, call.wrt)
    return call.packed([call.outputs[number] for number in call.function.floats])


def _gradients(
    function: Function, arrays: Sequence[Any], scalars: Sequence[float], wrt: Sequence[int], given: dict[int, Any]
) -> dict[int, Any]:
    """From the inputs alone, so that an outer `grad` can differentiate them."""
    reached = function.reached(wrt, tuple(given))
    if not reached:
        return {}
    backward = function.transformed(Vjp(reached, tuple(given)))
    return dict(zip(reached, ADAPTER.apply(backward, [*arrays, *given.values()], scalars)))


def _vjp(places: Sequence[int], result: Any, args: Sequence[Any], kwargs: Any) -> Callable[[Any], list[Any]]:
    (call, *arrays), wrt = args, [place - 1 for place in places]
    check = changes.guard(call.function, arrays)

    def pullback(cotangent: Any) -> list[Any]:
        given = {number: _like(x, call.outputs[number]) for number, x in call.unpacked(cotangent).items()}
        cotangents = list(map(given.get, range(len(call.outputs))))
        check(wrt, cotangents)
        with options.using(call.options):
            if any(map(isbox, (*arrays, *given.values()))):
                found = _gradients(call.function, arrays, call.scalars, wrt, given)
            else:
                bare = list(map(_bare, arrays))
                pulled = call.function.pullback(_owner(bare[0]), bare, call.scalars, call.wrt, call.saved, cotangents)
                found = dict(zip(call.wrt, pulled))
        return [vspace(arrays[n]).zeros() if found.get(n) is None else found[n] for n in wrt]

    return pullback


def _jvp(places: Sequence[int], tangents: Sequence[Any], result: Any, args: Sequence[Any], kwargs: Any) -> Any:
    (call, *arrays), wrt = args, tuple(place - 1 for place in places)
    given = [_like(tangent, arrays[number]) for number, tangent in zip(wrt, tangents)]
    return call.packed(ADAPTER.apply(call.function.transformed(Jvp(wrt)), [*arrays, *given], call.scalars))


defvjp_argnums(_run, _vjp)
defjvp_argnums(_run, _jvp)


class BoxAdapter(Adapter):
    name = "traced autograd"
    priority = 1
    mutable = False

    def describe(self, array: Any) -> tuple[str, Shape, Device]:
        return _owner(array).describe(_bare(array))

    def full(self, shape: Shape, value: float, dtype: str, device: Device) -> Any:
        if device is None:
            return _owner(0.0).full(shape, value, dtype, device)
        from opgen.interop import cupy

        return cupy.ADAPTER.full(shape, value, dtype, device)

    def reshape(self, array: Any, shape: Shape) -> Any:
        return _conform(array, shape, self.describe(array)[0])

    def astype(self, array: Any, dtype: str) -> Any:
        return _conform(array, self.describe(array)[1], dtype)

    def concatenate(self, arrays: Sequence[Any], dtype: str) -> Any:
        return _join(dtype, *arrays)

    def split(self, vector: Any, shapes: Sequence[Shape]) -> list[Any]:
        return list(_split(vector, shapes))

    def to_numpy(self, array: Any) -> np.ndarray:
        return _owner(array).to_numpy(_bare(array))

    def number(self, array: Any) -> float | int | None:
        return _owner(array).number(_bare(array))

    def watch(self, array: Any) -> Changed | None:
        return _owner(array).watch(_bare(array))

    def differentiates(self, scalar: Any) -> bool:
        return True

    def by_value(self, scalar: Any) -> bool:
        return isbox(scalar) and self.describe(scalar)[2] is None

    def adopt(self, array: Any, owner: Adapter, path: str) -> Any:
        return array if owner.name in ("NumPy", "CuPy") else super().adopt(array, owner, path)

    def apply(self, function: Function, arrays: Sequence[Any], scalars: Sequence[float]) -> list[Any]:
        function, arrays, scalars = _with_traced_scalars(function, arrays, scalars)
        wrt = function.reached([number for number, array in enumerate(arrays) if isbox(array)], function.floats)
        if not wrt:
            return function.run(_owner(arrays[0]), list(map(_bare, arrays)), scalars)
        call = _Call(function, scalars, wrt, options.current())
        floats = call.unpacked(_run(call, *(x if number in wrt else _bare(x) for number, x in enumerate(arrays))))
        return [floats.get(number, output) for number, output in enumerate(call.outputs)]

    def vjp(
        self, function: Function, arrays: Sequence[Any], scalars: Sequence[float], wrt: tuple[int, ...]
    ) -> tuple[list[Any], Pullback]:
        def pullback(cotangents: Sequence[Any]) -> list[Any]:
            given = {number: x for number, x in enumerate(cotangents) if x is not None}
            return list(map(_gradients(function, arrays, scalars, wrt, given).get, wrt))

        return self.apply(function, arrays, scalars), pullback


ADAPTER = BoxAdapter()


def adapter_for(cls: type) -> Adapter | None:
    return ADAPTER if issubclass(cls, ArrayBox) else None
