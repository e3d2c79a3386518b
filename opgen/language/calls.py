"""What a spec returns, matched to its annotation; and one op called from another, which is inlined."""

from collections.abc import Sequence
from typing import Any

from opgen.errors import ArgumentError, SpecError
from opgen.ir import build, dtypes
from opgen.ir.nodes import Axes, Axis, Op
from opgen.language import annotations, tracer
from opgen.language.annotations import TensorType
from opgen.language.spec import Spec
from opgen.language.tensor import Tensor, broadcast, lift, of_dtype, promote
from opgen.language.tracer import PHANTOM, Frame, Tracer, actual_size, is_dots, traced_axis
from opgen.support import containers


def _describe(dims: Axes) -> str:
    return " ".join(dict.fromkeys("..." if is_dots(axis) else axis.name for axis in dims if axis != PHANTOM))


def _arrange(value: Tensor, declared: TensorType, dots: Axes) -> Axes | None:
    """The axes of `value` in the declared order, or None if they are not the declared ones."""
    by_name = {axis.name: axis for axis in value.dims}
    remaining = [axis for axis in dots if axis in value.dims and axis.name not in declared.axes]
    if not all(name == "..." or name in by_name for name in declared.axes):
        return None
    dims = tuple(axis for name in declared.axes for axis in (remaining if name == "..." else [by_name[name]]))
    return dims if set(value.dims) - set(dims) <= {PHANTOM} else None


def _wrong_size(declared: TensorType, dims: Axes) -> Axis | None:
    sizes = dict(declared.sizes)
    return next((axis for axis in dims if sizes.get(axis.name) not in (None, actual_size(axis))), None)


def fix_sizes(state: Tracer, declared: TensorType, dims: Axes, what: str) -> None:
    """Holds a tensor to the sizes that its annotation gives, which thereby join the signature."""
    sizes = dict(declared.sizes)
    if axis := _wrong_size(declared, dims):
        raise ArgumentError(
            f"axis {axis.name!r} of {what} has size {actual_size(axis)}, but its annotation says {sizes[axis.name]}."
        )
    state.needed.update(axis for axis in dims if axis.name in sizes)


def declare_axes(state: Tracer, spec: Spec) -> None:
    """Applies `static` to the op that is about to run, and makes the sized axes that only its outputs have."""
    frame = state.frames[-1]
    own = tuple(state.known) if len(state.frames) == 1 else (*frame.named.values(), *frame.dots)
    static = [axis for axis in own if ("..." if is_dots(axis) else axis.name) in spec.static]
    state.needed.update(axis for axis in static if not state.is_dynamic(axis))
    for name, size in (pair for output in spec.output_types for pair in output.sizes):
        if all(axis.name != name for axis in own):
            state.known.setdefault(traced_axis(name, size), [])
            state.needed.add(traced_axis(name, size))


def _output(value: Any, options: Sequence[TensorType], dots: Axes, which: str) -> tuple[Tensor, TensorType]:
    tensor = lift(value)
    fitting = [(dims, option) for option in options if (dims := _arrange(tensor, option, dots)) is not None]
    fitting.sort(key=lambda pair: _wrong_size(pair[1], pair[0]) is not None)
    if not fitting:
        declared = " or ".join(f'"{" ".join(option.axes)}"' for option in options)
        raise SpecError(
            f'{which} has axes "{_describe(tensor.dims)}", but the return annotation says {declared}. '
            "Reduce an axis that is left over, add a missing one with og.full, or change the annotation."
        )
    has = tensor.node.dtype
    kind = dtypes.widened(has, "float")
    dims, option = next((f for f in fitting if dtypes.widened(f[1].kind.dtypes[0], "float") == kind), fitting[0])
    fix_sizes(tensor.tracer, option, dims, which)
    dtype = dtypes.widened(option.kind.dtypes[0], tensor.tracer.compute)
    if has != dtype and has != "bool" and not dtypes.is_float(dtype):
        raise SpecError(f"{which} is {has}, but is annotated og.{option.kind.__name__}. Convert it with og.cast.")
    node = tensor.node if PHANTOM in dims else build.gather(tensor.node, (PHANTOM,), build.const(0, "int64"))
    return Tensor(build.cast(node, dtype), dims), option


def match_outputs(
    spec: Spec, arguments: dict[str, Any], result: Any, dots: Axes
) -> tuple[list[tuple[Tensor, TensorType]], bool]:
    """Each output with its axes in order and its annotation, and whether the spec returns one rather than a tuple."""
    single = not isinstance(result, tuple | list)
    if result is None:
        raise SpecError(f"{spec.name} returns nothing. Return its outputs.")
    values = [result] if single else list(result)
    shapes = [shape for shape in spec.returns if shape.single == single and len(shape.members) == len(values)]
    if not shapes:
        got = "one tensor" if single else f"a tuple of {len(values)}"
        raise SpecError(f"{spec.name} returns {got}, which its return annotation does not allow.")
    for shape in shapes:
        names = ["the output"] if single else [f"output {number}" for number in range(len(values))]
        try:
            members = [annotations.applying(options, arguments) or options for options in shape.members]
            return [_output(x, options, dots, name) for x, options, name in zip(values, members, names)], single
        except SpecError:
            if shape is shapes[-1]:
                raise
    raise AssertionError


def _scalar(value: Any, kind: str, what: str) -> Tensor:
    if kind == "int":
        return of_dtype(value, "int64", what)
    return Tensor(promote([lift(value)], "float")[0], lift(value).dims)


def inline(spec: Spec, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op on traced tensors. Its named axes bind by name, its `...` takes the rest, and nothing is rounded."""
    state = tracer.current()
    arguments = spec.bind(args, kwargs)
    named: dict[str, Axis] = {}
    rests: dict[str, Axes] = {}
    chosen: dict[str, TensorType] = {}
    for name, accepts in spec.parameters.items():
        value, declared = arguments[name], accepts.tensor
        if value is None or containers.children(value) is not None:
            continue
        if accepts.flag and not declared and not accepts.scalar:
            value = arguments[name] = value._comptime() if isinstance(value, Tensor) else value
            if not any(annotations.fits_flag(value, option) for option in accepts.flag):
                raise ArgumentError(f"{spec.name}: {name} must be {accepts}, not {value!r}.")
        elif accepts.scalar in ("float", "int") and not declared:
            arguments[name] = _scalar(value, accepts.scalar, f"{spec.name}'s {name}")
        elif declared:
            tensor = arguments[name] = lift(value)
            declared = chosen[name] = accepts.tensor_for(len(tensor.axes), arguments)
            if not dtypes.holds_floats(declared.kind.dtypes[0]):
                of_dtype(tensor, dtypes.widened(declared.kind.dtypes[0], state.compute), f"{spec.name}'s {name}")
            own = {axis.name: axis for axis in tensor.dims if axis.name in declared.axes}
            rest = tuple(axis for axis in tensor.dims if axis.name not in own)
            lacking = len(own) < len(set(declared.axes) - {"..."})
            if lacking and state.probing:  # a carry has no axes yet: the next trial run of the step will do
                return lift(0.0) if spec.returns[0].single else (lift(0.0),) * len(spec.returns[0].members)
            if lacking or (rest and "..." not in declared.axes):
                raise SpecError(
                    f'{spec.name} needs {name} to have axes "{" ".join(declared.axes)}", and this one has '
                    f'"{_describe(tensor.dims)}". Axes bind by name: use og.rename.'
                )
            fix_sizes(state, declared, tensor.dims, f"{spec.name}'s {name}")
            named = {axis.name: axis for axis in broadcast(tuple(named.values()), tuple(own.values()))}
            rests[name] = rest
    dots = broadcast(*rests.values())
    for axis in dots:
        if axis.name in named:
            raise SpecError(f"{spec.name} has an axis {axis.name!r}, so its `...` cannot take one too. Use og.rename.")
    for name, declared in chosen.items():
        node = arguments[name].node
        node = build.cast(node, state.compute) if dtypes.holds_floats(declared.kind.dtypes[0]) else node
        frozen = declared.frozen or declared.kind.dtypes[0] in dtypes.FLOAT8S
        node = build.apply(Op.STOP, node) if frozen and dtypes.is_float(node.dtype) else node
        arguments[name] = Tensor(node, (a for n in declared.axes for a in (dots if n == "..." else [named[n]])))
    state.frames.append(Frame(named, dots))
    state.scanned.update(named[name] for name in spec.dynamic if name in named)
    declare_axes(state, spec)
    try:
        outputs, single = match_outputs(spec, arguments, spec.run(arguments), dots)
    finally:
        state.frames.pop()
    return outputs[0][0] if single else tuple(tensor for tensor, _ in outputs)
