"""The vocabulary that runs a function of the spec's own: `scan` and `custom_gradient`; and random draws."""

import functools
import math
from collections.abc import Callable
from typing import Any

from opgen.errors import SpecError
from opgen.ir import build, dtypes
from opgen.ir.graph import outside
from opgen.ir.nodes import Axes, Axis, Node, Op, Scan, walk
from opgen.language import tracer
from opgen.language.indexing import alias
from opgen.language.pointwise import cos, isnan, log, require, sqrt, where
from opgen.language.tensor import Tensor, Value, as_float, as_number, broadcast, lift, of_dtype
from opgen.language.tracer import AxisLike, Tracer
from opgen.support import containers

IMPLICIT_KEY = "implicit.key"  # drawn from when the op has no key parameter


def leaves_of(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    containers.map_leaves(found.setdefault, value, "")
    return {path: leaf for path, leaf in found.items() if leaf is not None}


def with_leaves(value: Any, leaves: dict[str, Tensor]) -> Any:
    return containers.map_leaves(lambda path, leaf: leaves.get(path, leaf), value, "")


def new_hole(state: Tracer, dtype: str, axes: Axes) -> Node:
    state.holes += 1
    return build.hole(state.holes, dtype, axes)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and dtypes.is_float(leaf.node.dtype)


def custom_gradient(helper: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Gives a helper its own gradient. It returns `(y, pullback)`; `pullback(dy)` gives a gradient per argument."""

    @functools.wraps(helper)
    def call(*args: Any, **kwargs: Any) -> Any:
        state = tracer.current()
        result = helper(*args, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise SpecError(f"{helper.__name__} is under @og.custom_gradient, so it must return (y, pullback).")
        y, pullback = result
        outputs = {path: as_float(leaf) for path, leaf in leaves_of(y).items() if _is_float(leaf)}
        step = (state.step,) if state.step else ()
        seeds = {path: Tensor(new_hole(state, state.compute, o.dims + step), o.dims) for path, o in outputs.items()}
        pairs = _pair_gradients(helper.__name__, args, kwargs, pullback(with_leaves(y, seeds))) if seeds else []
        marked = build.custom([o.node for o in outputs.values()], [seed.node for seed in seeds.values()], pairs)
        return with_leaves(y, {path: Tensor(node, o.dims) for (path, o), node in zip(outputs.items(), marked)})

    return call


def _pair_gradients(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], given: Any) -> list[tuple[Node, Node]]:
    arguments = (*args, *kwargs.values())
    if type(given) not in (tuple, list) or len(given) not in (len(args), len(arguments)):
        raise SpecError(
            f"the pullback of {name} must return a tuple: a gradient or None for each of its {len(args)} arguments."
        )
    pairs = []
    for number, (argument, gradient) in enumerate(zip(arguments, given)):
        leaves = leaves_of(argument)
        for path, leaf in leaves_of(gradient).items():
            if path not in leaves:
                raise SpecError(
                    f"the pullback of {name} gives a gradient for argument {number}{path}, which is absent."
                )
            if _is_float(leaves[path]) and not leaves[path]._is_comptime():
                target, leaf = as_float(leaves[path]), as_float(leaf)
                broadcast(target.dims, leaf.dims)
                # The sweep sums along the axes that only the gradient's node has, after it has masked them.
                extra = set(leaf.dims + target.dims) - target.node.axes - leaf.node.axes
                pairs.append((target.node, build.reduce("sum", leaf.node, extra)))
    return pairs


def uniform(key: Any, axes: AxisLike) -> Tensor:
    """Draws in [0, 1), with 24 random bits each. They depend only on the key, this draw and each element's index."""
    state = tracer.current()
    if key is None:
        state.keys = state.keys or [build.scalar(IMPLICIT_KEY, "int64")]
    elif not (isinstance(key, Tensor) and key.node in state.keys):
        raise SpecError("a draw needs the op's key: add a parameter `key: og.Key | None = None`, and pass it here.")
    dims = state.resolve(axes, None)
    index = build.iota(*dims)
    if state.step:  # each step has a range of indices to itself, whatever the padding
        index = build.add(build.mul(build.iota(state.step), 2**32), index)
    state.draws += 1
    source = state.keys[0] if key is None else key.node
    return Tensor(build.apply(Op.UNIFORM, source, index, dtype=state.compute, attr=state.draws - 1), dims)


def normal(key: Any, axes: AxisLike) -> Tensor:
    """Standard normal draws, from two uniform ones by the Box-Muller transform."""
    return sqrt(-2 * log(1 - uniform(key, axes))) * cos(2 * math.pi * uniform(key, axes))


def _run_step(
    state: Tracer, step: Callable[[Any, Any], Any], carry: Any, shapes: dict[str, Tensor], x: Any
) -> tuple[dict[str, Tensor], dict[str, Tensor], Any]:
    """Traces one step on carries like `shapes`. Gives those carries, the following ones, and the step's output."""
    assert state.step
    holes = {p: Tensor(new_hole(state, s.node.dtype, (*s.dims, state.step)), s.dims) for p, s in shapes.items()}
    result = step(with_leaves(carry, holes), x)
    if not isinstance(result, tuple) or len(result) != 2:
        raise SpecError("a scan's step must return (carry, y).")
    following = {path: lift(leaf) for path, leaf in leaves_of(result[0]).items()}
    if following.keys() != holes.keys():
        raise SpecError(f"a scan's step must return a carry like the one it is given, which has {len(holes)} tensors.")
    return holes, following, result[1]


def _widened(old: Tensor, new: Tensor, extra: Axes) -> Tensor:
    """A stand-in with the axes and the dtype that can hold both."""
    kinds = (old.node.dtype, new.node.dtype)
    dtype = old.tracer.compute if any(map(dtypes.is_float, kinds)) else "int64" if "int64" in kinds else "bool"
    return Tensor(build.const(0, dtype), broadcast(new.dims, old.dims, extra))


def _settle_carries(
    state: Tracer, step: Callable[[Any, Any], Any], carry: Any, start: dict[str, Tensor], x: Any, extra: Axes
) -> dict[str, Tensor]:
    """The axes and dtype of each carry. One that starts as a number learns them from trial runs of the step."""
    shapes = {path: _widened(tensor, tensor, extra) for path, tensor in start.items()}
    draws, requires = state.draws, list(state.requires)
    state.probing = True
    while True:
        _, following, _ = _run_step(state, step, carry, shapes, x)
        state.draws, state.requires = draws, list(requires)
        wider = {path: _widened(shapes[path], following[path], extra) for path in shapes}
        if all(len(wider[p].dims) == len(old.dims) and wider[p].node is old.node for p, old in shapes.items()):
            state.probing = False
            return wider
        shapes = wider


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any,
    axis: str,
    lengths: Value | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` along `axis`, and gives the last carry and every `y`.

    With `lengths`, a step at or past a sequence's length keeps the carry and outputs zero, and `reverse`
    starts at the sequence's own last element. `xs` may be None, and each `x` then is.
    """
    state = tracer.current()
    if state.step:
        raise SpecError("a scan cannot run inside another scan's step. Unroll the inner one with a Python loop.")
    inputs = {path: lift(leaf) for path, leaf in leaves_of(xs).items()}
    every = broadcast(*(tensor.dims for tensor in inputs.values()))
    time = state.find(axis, every if inputs else None)
    state.scanned.add(time)
    start = {path: lift(leaf) for path, leaf in leaves_of(carry).items()}
    limit = Tensor(build.size((time,))) if lengths is None else of_dtype(lengths, "int64", "a scan's lengths")
    if any(dim.name == time.name for tensor in (*start.values(), limit) for dim in tensor.dims):
        raise SpecError(f"a scan's carry and lengths cannot have its axis {axis!r}.")
    if lengths is not None:
        require((limit >= 0) & (limit <= Tensor(build.size((time,)))), f"lengths must lie within {axis!r}.")

    # The step sees its own time axis, so a tensor that it closes over keeps the whole of the outer one.
    state.step = inner = alias(state, time, f"{time.name}'{state.holes}")
    x = with_leaves(xs, {p: _hide(tensor, time, inner) for p, tensor in inputs.items()})
    shapes = _settle_carries(state, step, carry, start, x, limit.dims)
    earlier = len(state.requires)
    holes, following, y = _run_step(state, step, carry, shapes, x)
    state.step = None
    _refuse_mixing([*following.values(), *map(lift, leaves_of(y).values())], inner, limit)

    def nodes(tensors: dict[str, Tensor]) -> tuple[Node, ...]:
        return tuple(build.cast(tensors[path].node, hole.node.dtype) for path, hole in holes.items())

    steps = build.size((inner,)) if lengths is None else build.apply(Op.MINIMUM, limit.node, build.size((inner,)))
    loop = build.scan(Scan(inner, bool(reverse), steps, nodes(holes), nodes(start), nodes(following)))
    for place in range(earlier, len(state.requires)):
        condition, reason = state.requires[place]
        if inner in condition.axes:
            holds = build.any_of([build.negate(build.active(loop)), *outside(loop, [condition])])
            state.requires[place] = (build.reduce("all", holds, [inner]), reason)

    def over_time(value: Value) -> Tensor:
        tensor = lift(value) if lift(value).node.dtype == "bool" else as_number(value)
        (node,) = outside(loop, [tensor.node], state.names)
        node = node if node.op is Op.TRACE and node.args[0] is loop else build.where(build.active(loop), node, 0)
        dims = broadcast(tensor.dims, limit.dims, (time,))
        order = [dim for dim in every or (time,) if dim in dims]
        return Tensor(build.reshape(node, (inner,), (time,)), dict.fromkeys((*order, *dims)))

    finals = {path: Tensor(build.final(loop, number), shapes[path].dims) for number, path in enumerate(holes)}
    return with_leaves(carry, finals), with_leaves(y, {p: over_time(leaf) for p, leaf in leaves_of(y).items()})


def _refuse_mixing(results: list[Tensor], time: Axis, lengths: Tensor) -> None:
    """A sequence that has ended would go on feeding its padding to those that have not."""
    for node in walk((result.node for result in results), lambda node: node.args if time in node.axes else ()):
        if time in node.axes and (mixed := [axis.name for axis in node.over if axis in lengths.node.axes]):
            raise SpecError(
                f"a scan's step cannot combine sequences along {mixed[0]!r}, where their lengths differ. "
                "Do that before or after the scan, or leave out `lengths` and mask in the step with og.where."
            )


def _hide(x: Tensor, time: Axis, inner: Axis) -> Tensor:
    return Tensor(build.reshape(x.node, (time,), (inner,)), (dim for dim in x.dims if dim != time))


def cumsum(x: Value, axis: str) -> Tensor:
    """The running sum along `axis`."""
    return scan(lambda total, item: (total + item, total + item), 0, as_number(x), axis)[1]


def cumprod(x: Value, axis: str) -> Tensor:
    """The running product along `axis`. Its gradient divides by nothing, and so is right through zeros."""
    return scan(lambda product, item: (product * item, product * item), 1, as_number(x), axis)[1]


def cummax(x: Value, axis: str) -> Tensor:
    """The running maximum along `axis`. It propagates NaN, and a tie's gradient goes to the latest element."""

    def step(best: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        best = where((best <= item) | isnan(item), item, best)
        return best, best

    x = as_number(x)
    return scan(step, Tensor(build.identity("max", x.node.dtype)), x, axis)[1]
