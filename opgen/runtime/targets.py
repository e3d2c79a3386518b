"""Arrays that a caller gives beside the arguments: checks them, and writes outputs into them."""

import itertools
from collections.abc import Sequence
from typing import Any

from opgen.errors import ArgumentError
from opgen.ir import dtypes
from opgen.runtime.arrays import Adapter, Shape, adapter_of, is_contiguous
from opgen.runtime.calls import Call, Match, reshaped
from opgen.runtime.overlap import Elements, overlap, overlaps_itself


def like(match: Match, array: Any, dtype: str, shape: Shape, what: str) -> Any:
    """`array`, which must have this dtype and shape, and be where the call's arrays are."""
    owner = adapter_of(array)
    if owner is None:
        raise ArgumentError(f"{what} must be a {dtype} array of shape {shape}, not a {type(array).__name__}.")
    has, size, device = owner.describe(array)
    if (has, size) != (dtype, shape):
        raise ArgumentError(f"{what} must be {dtype} of shape {shape}, not {has} of shape {size}.")
    if device != match.device:
        raise ArgumentError(f"{what} must be on the device of the arguments. Move it: opgen never does.")
    return array if owner is match.adapter else match.adapter.adopt(array, owner, what)


def check(name: str, match: Match, targets: Sequence[Any]) -> None:
    adapter, ports = match.adapter, match.function.outputs
    if len(targets) != len(ports):
        raise ArgumentError(f"{name} has {len(ports)} outputs, and into is given {len(targets)}. Use None to skip one.")
    if not adapter.mutable:
        raise ArgumentError(f"{adapter.name} arrays cannot be written into. Call {name} without into.")
    named = []
    for target, port, shape in zip(targets, ports, match.output_shapes):
        if target is not None:
            what = f"{name}: the target for {port.name}"
            named.append((what, like(match, target, port.dtype, shape, what)))
    check_apart(adapter, named)


def check_apart(adapter: Adapter, named: Sequence[tuple[str, Any]]) -> None:
    """Refuses targets that are read-only, or of which two elements share memory. Each comes with what to call it."""
    placed = []
    for what, target in named:
        (dtype, shape, _), (storage, address, strides) = adapter.describe(target), adapter.placement(target)
        if (strides is None or not getattr(getattr(target, "flags", None), "writeable", True)) and 0 not in shape:
            raise ArgumentError(f"{what} is read-only or broadcast. Give an array of its own.")
        if address is not None and strides is not None:
            placed.append((what, storage, Elements(address, shape, strides, dtypes.itemsize(dtype))))
    for what, _, elements in placed:
        known = all(type(number) is int for number in (*elements.shape, *elements.strides))  # and not symbolic
        if known and not is_contiguous(elements.shape, elements.strides) and overlaps_itself(elements):
            raise ArgumentError(f"{what} is read-only or broadcast, or overlaps itself. Give an array of its own.")
    for (_, storage, first), (what, other, second) in itertools.combinations(placed, 2):
        if storage == other and overlap(first, second):
            raise ArgumentError(f"{what} overlaps another: two targets share memory. Give each output its own.")


def run(call: Call, targets: Sequence[Any]) -> Any:
    match, adapter = call.match, call.match.adapter
    given = [target for target in targets if target is not None]
    autocast = call.function.has_dot and adapter.autocast(match.device)
    if autocast or adapter.watches([*call.arrays, *given, *call.scalars]):
        return _assign(call, targets)
    shapes = call.function.output_shapes([array.shape for array in call.arrays])
    direct = [
        reshaped(adapter, target, flat)
        if target is not None and is_contiguous(shape, adapter.memory(target)[1])
        else None
        for target, shape, flat in zip(targets, match.output_shapes, shapes)
    ]
    results = []
    arrays = [_apart(adapter, array, direct) for array in call.arrays] if match.gaps else call.arrays
    outputs = call.function.run(adapter, arrays, call.scalars, direct)
    for output, target, written, shape in zip(outputs, targets, direct, match.output_shapes):
        results.append(reshaped(adapter, output, shape) if target is None else target)
        if target is not None and written is None:
            adapter.copy_into(target, reshaped(adapter, output, shape))
    adapter.written(given)
    return results[0] if match.trace.single else tuple(results)


def _apart(adapter: Adapter, array: Any, targets: Sequence[Any]) -> Any:
    """An input, or its copy if it is a view with gaps that a target overlaps."""

    def elements(x: Any) -> Elements:
        (dtype, shape, _), (address, strides) = adapter.describe(x), adapter.memory(x)
        return Elements(address, shape, strides or (), dtypes.itemsize(dtype))

    own = elements(array)
    if not own.strides or is_contiguous(own.shape, own.strides):
        return array
    return adapter.copy(array) if any(x is not None and overlap(own, elements(x)) for x in targets) else array


def _assign(call: Call, targets: Sequence[Any]) -> Any:
    """An ordinary call, and then a copy into each target that the framework records."""
    adapter, single = call.match.adapter, call.match.trace.single
    outputs = call.apply()
    results = [outputs] if single else list(outputs)
    for number, target in enumerate(targets):
        if target is not None:
            adapter.assign(target, results[number])
            results[number] = target
    return results[0] if single else tuple(results)
