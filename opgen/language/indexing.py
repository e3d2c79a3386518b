"""The vocabulary for sizes and indices, and for moving elements between axes."""

import builtins
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from opgen.errors import ArgumentError, SpecError
from opgen.ir import build, dtypes, permutations
from opgen.ir.nodes import POINTWISE, Axes, Axis, Node, Op, fresh, walk
from opgen.language import tracer
from opgen.language.annotations import MAX_AXIS, check_axis_name
from opgen.language.pointwise import require, where
from opgen.language.tensor import Tensor, Value, as_float, as_number, broadcast, lift, of_dtype
from opgen.language.tracer import PHANTOM, AxisLike, AxisName, actual_size


def _axes(axis: AxisLike, of: Value | None) -> Axes:
    return tracer.current().resolve(axis, None if of is None else lift(of).dims)


def _integer(value: Any, what: str) -> int:
    if not hasattr(value, "__index__"):
        raise SpecError(f"{what} must be a comptime integer, not {value!r}.")
    return operator.index(value)


def _replace(dims: Axes, old: Axes, new: Axes) -> Axes:
    """`dims` with `new` where the first of `old` stood."""
    kept = [axis for axis in dims if axis not in old]
    for axis in new:
        if any(other.name == axis.name for other in kept):
            raise SpecError(f"this tensor already has an axis {axis.name!r}. Choose another name.")
    place = next((place for place, axis in enumerate(dims) if axis in old), len(dims))
    return (*kept[:place], *new, *kept[place:])


def axis(name: str, n: int) -> str:
    """Declares an axis of the comptime size `n`, and gives its name."""
    state, n = tracer.current(), _integer(n, f"the size of {name!r}")
    if not 0 <= n <= MAX_AXIS:
        raise ArgumentError(f"the size of axis {name!r} must be at least 0 and under 2^31, not {n}.")
    taken = state.frames[-1].named.get(name)
    if taken and actual_size(taken) != n:
        raise SpecError(f"a parameter has an axis {name!r} already, of size {actual_size(taken)}. Choose another name.")
    return AxisName(state.new_axis(name, n))


def size(axis: AxisLike, of: Value | None = None) -> Tensor:
    """The size of an axis. Using it in Python's own `if` or `range` puts the axis in the signature."""
    return Tensor(build.size(_axes(axis, of)))


def arange(axis: AxisLike, of: Value | None = None) -> Tensor:
    """Each element's index along an axis. Over several axes the index is flat."""
    axes = _axes(axis, of)
    return Tensor(build.iota(*axes), axes)


def full(value: Value, axes: AxisLike) -> Tensor:
    """`value` at every position of the axes."""
    value = lift(value)
    value = as_float(value) if dtypes.is_float(value.node.dtype) else value
    return Tensor(value.node, broadcast(_axes(axes, None), value.dims))


def _filled(inside: Tensor, x: Tensor, fill: Value) -> Tensor:
    if not dtypes.is_float(x.node.dtype) and not isinstance(fill, Tensor) and (fill != fill or fill == 0):
        fill = Tensor(build.const(0, x.node.dtype))  # integers and conditions have no NaN
    return where(inside, x, fill)


def gather(x: Value, axis: AxisLike, ids: Value, fill: Value = math.nan) -> Tensor:
    """`x` at the positions `ids` along `axis`, and `fill` for an id out of range. Negative ids do not wrap."""
    x, ids = lift(x), of_dtype(ids, "int64", "gather's ids")
    over = x.tracer.resolve(axis, x.dims, consumed=True)
    kept = tuple(dim for dim in x.dims if dim not in over)
    broadcast(kept, ids.dims)
    dims = _replace(x.dims, over, tuple(dim for dim in ids.dims if dim not in kept))
    places, inside = build.clamp(ids.node, over), _valid_ids(ids, over)
    picked = _filled(Tensor(inside, ids.dims), Tensor(build.gather(x.node, over, places), dims), fill)
    if x.node.dtype == "int64" and not isinstance(fill, Tensor) and fill != fill:
        x.tracer.missing[picked.node] = build.negate(build.all_of([inside, build.gather(_present(x), over, places)]))
    return picked


def _valid_ids(ids: Tensor, over: Axes) -> Node:
    return build.all_of([build.in_range(ids.node, over), _present(ids)])


def _present(integers: Tensor) -> Node:
    """Where integers do not stem from an id out of range. Such a gather gives 0, which must not pass for an id."""
    missing = integers.tracer.missing

    def operands(node: Node) -> list[Node]:
        passes = node.op in POINTWISE or node.op in (Op.GATHER, Op.RESHAPE, Op.WINDOW)
        return [arg for arg in node.args if arg.dtype == "int64"] if passes and node not in missing else []

    found: dict[Node, Node] = {}
    for node in walk([integers.node], operands) if missing else ():
        parts = [found[arg] for arg in operands(node)]
        if node.op is Op.WHERE and parts:
            found[node] = build.where(node.args[0], parts[0], parts[1])
        elif node.op in POINTWISE or not parts:
            found[node] = missing.get(node) or build.any_of(parts)
        else:
            found[node] = build.any_of([build.rebuild(node, [parts[0], *node.args[1:]]), *parts[1:]])
    return build.negate(found.get(integers.node, build.FALSE))


def scatter_add(x: Value, ids: Value, over: AxisLike, into: AxisLike) -> Tensor:
    """Sums `x` along `over` into the positions `ids` of the existing axis `into`. Ids out of range are dropped."""
    return _scatter("sum", as_number(x), of_dtype(ids, "int64", "scatter_add's ids"), over, into)


def scatter_max(x: Value, ids: Value, over: AxisLike, into: AxisLike) -> Tensor:
    """As `scatter_add`, for the maximum. A target with no entry is -inf, and ties share the gradient evenly."""
    return _scatter("max", as_number(x), of_dtype(ids, "int64", "scatter_max's ids"), over, into)


def _scatter(kind: str, x: Tensor, ids: Tensor, over: AxisLike, into: AxisLike) -> Tensor:
    dims = broadcast(x.dims, ids.dims)
    summed = x.tracer.resolve(over, dims, consumed=True)
    target = x.tracer.resolve(into, None, consumed=True)
    entries = build.where(_valid_ids(ids, target), x.node, build.identity(kind, x.node.dtype))
    node = build.scatter(entries, build.clamp(ids.node, target), summed, target, kind)
    return Tensor(node, _replace(dims, summed, target))


def top_k(x: Value, axis: AxisLike, k: int, into: str) -> tuple[Tensor, Tensor]:
    """The `k` largest values, descending, and their ids. Ties go to the lower index, and NaN ranks highest."""
    x, k = as_number(x), _integer(k, "top_k's k")
    over = x.tracer.resolve(axis, x.dims, consumed=True)
    available = math.prod(map(actual_size, over))
    message = f"top_k needs k between 1 and the size of {', '.join(repr(a.name) for a in over)}, and k is {k}."
    if not 1 <= k <= available:
        raise ArgumentError(f"{message} The size is {available}.")
    require(Tensor(build.size(over)) >= k, message)
    slot = x.tracer.new_axis(into, k)
    dims = _replace(x.dims, over, (slot,))
    ids = build.top_k(x.node, over, slot)
    return Tensor(build.gather(x.node, over, ids), dims), Tensor(ids, dims)


def sort(x: Value, axis: str, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values in order along `axis`, and their ids. Ties keep their order, and NaN ranks highest."""
    x = as_number(x)
    along = x.tracer.find(axis, x.dims)
    if not x.tracer.is_dynamic(along):  # also if a scan runs along it: only a comptime size sorts inside a kernel
        x.tracer.number(along)
    ids = build.argsort(x.node, along, bool(descending))
    return Tensor(build.gather(x.node, (along,), ids), x.dims), Tensor(ids, x.dims)


def _window(x: Tensor, axis: Axis, into: Axis, offset: int) -> Tensor:
    return Tensor(build.window(x.node, axis, into, offset), _replace(x.dims, (axis,), (into,)))


def shift(x: Value, axis: str, n: int, fill: Value = 0) -> Tensor:
    """Moves element i to i + n, and puts `fill` where nothing arrives."""
    x, n = lift(x), _integer(n, "shift's n")
    along = x.tracer.find(axis, x.dims)
    moved = _window(x, along, along, -n)
    if not isinstance(fill, Tensor) and fill == 0 and math.copysign(1, fill) > 0:
        return moved
    return _filled(Tensor(build.inside_window(along, along, -n), (along,)), moved, fill)


def flip(x: Value, axis: AxisLike) -> Tensor:
    """The elements in reverse order, along each of the axes."""
    x = lift(x)
    node = x.node
    for along in x.tracer.resolve(axis, x.dims):
        node = node if along == PHANTOM else build.gather(node, (along,), permutations.mirrored((along,)))
    return Tensor(node, x.dims)


def roll(x: Value, axis: str, n: Value) -> Tensor:
    """Moves element i to i + n, and those that leave at one end come in at the other."""
    x, n = lift(x), of_dtype(n, "int64", "roll's n")
    along = x.tracer.find(axis, x.dims)
    if any(dim.name == along.name for dim in n.dims):
        raise SpecError(f"roll's n cannot have the axis {axis!r} that it rolls. Use og.gather.")
    start = build.neg(build.apply(Op.MOD, n.node, build.size((along,))))
    return Tensor(build.gather(x.node, (along,), permutations.rotated((along,), start)), broadcast(x.dims, n.dims))


def slice(x: Value, axis: str, start: int | None, stop: int | None, into: str) -> Tensor:
    """The elements from `start` up to `stop`, by Python's rules for slices, along the new axis `into`."""
    x = lift(x)
    along = x.tracer.find(axis, x.dims)
    ends = [None if end is None else _integer(end, "each end of a slice") for end in (start, stop)]
    chosen = range(x.tracer.number(along))[builtins.slice(*ends)]
    return _window(x, along, x.tracer.new_axis(into, len(chosen)), chosen.start)


def reshaped(x: Tensor, over: Axes, into: Axes) -> Tensor:
    return Tensor(build.reshape(x.node, over, into), _replace(x.dims, over, into))


def alias(state: tracer.Tracer, axis: Axis, name: str) -> Axis:
    """Another axis whose size is that of `axis`, whatever that turns out to be."""
    twin = Axis(name, axis.size)
    state.renames.append((axis, twin))
    return twin


def rename(x: Value, /, **names: str) -> Tensor:
    """Gives axes other names, all at once: `rename(x, old="new")`."""
    x = lift(x)
    if x.tracer.probing:  # a carry that is still a number is constant along the axes that it will have
        present = {dim.name for dim in x.dims}
        for axis in [axis for axis in x.tracer.known if axis.name in names.keys() - present]:
            x.tracer.known.setdefault(alias(x.tracer, axis, check_axis_name(names[axis.name])), [])
        names = {old: new for old, new in names.items() if old in present}
    moves = []
    for old, new in names.items():  # by way of private names, so that two axes can swap
        axis = x.tracer.find(old, x.dims)
        between = axis if len(names) == 1 else alias(x.tracer, axis, fresh(axis, x.node.axes.union(x.dims)).name)
        x = reshaped(x, (axis,), (between,))
        moves.append((between, alias(x.tracer, between, check_axis_name(new))))
    for between, target in moves:
        x.tracer.known.setdefault(target, [])
        x = reshaped(x, (between,), (target,))
    return x


def split(x: Value, axis: str, /, **sizes: int | None) -> Tensor:
    """Splits an axis into factors, outermost first. One size may be None: it takes what is left."""
    x = lift(x)
    whole = x.tracer.find(axis, x.dims)
    total = x.tracer.number(whole)
    given = {name: _integer(size, f"the size of {name!r}") for name, size in sizes.items() if size is not None}
    if not sizes or len(sizes) - len(given) > 1:
        raise SpecError('split needs sizes, with at most one None, as in split(x, "dim", pair=2, half=None).')
    known = math.prod(given.values())
    if min(given.values(), default=1) < 1 or (total % known if len(given) < len(sizes) else total != known):
        factors = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ArgumentError(f"axis {axis!r} has size {total}, which does not split into {factors}.")
    return reshaped(x, (whole,), tuple(x.tracer.new_axis(name, given.get(name, total // known)) for name in sizes))


def merge(x: Value, axes: AxisLike, into: str) -> Tensor:
    """Joins axes into one, outermost first."""
    x = lift(x)
    parts = x.tracer.resolve(axes, x.dims)
    total = math.prod(x.tracer.number(part) for part in parts if part != PHANTOM)
    return reshaped(x, parts, (x.tracer.new_axis(into, total),))


def unstack(x: Value, axis: str) -> tuple[Tensor, ...]:
    """One tensor for each position along `axis`."""
    x = lift(x)
    along = x.tracer.find(axis, x.dims)
    dims = _replace(x.dims, (along,), ())
    picks = (build.gather(x.node, (along,), build.const(index, "int64")) for index in range(x.tracer.number(along)))
    return tuple(Tensor(node, dims) for node in picks)


def _some(xs: Iterable[Value], what: str) -> list[Tensor]:
    tensors = [lift(x) for x in xs]
    if not tensors:
        raise SpecError(f"{what} needs at least one tensor.")
    return tensors


def _choose(conditions: Sequence[Tensor], tensors: Sequence[Tensor], dims: Axes) -> Tensor:
    result = Tensor(build.const(False, "bool"))
    for condition, tensor in zip(reversed(conditions), reversed(tensors)):
        result = where(condition, tensor, result)
    return Tensor(result.node, dims)


def stack(xs: Iterable[Value], into: str) -> Tensor:
    """The tensors side by side along the new axis `into`."""
    tensors = _some(xs, "stack")
    axis = tracer.current().new_axis(into, len(tensors))
    position = Tensor(build.iota(axis), (axis,))
    dims = _replace(broadcast(*(tensor.dims for tensor in tensors)), (), (axis,))
    return _choose([position == index for index in range(len(tensors))], tensors, dims)


def concat(xs: Iterable[Value], axis: str, into: str) -> Tensor:
    """The tensors end to end along `axis`, which becomes `into`."""
    tensors = _some(xs, "concat")
    state = tracer.current()
    parts = [state.find(axis, tensor.dims) for tensor in tensors]
    starts = list(itertools.accumulate((state.number(part) for part in parts), initial=0))
    joined = state.new_axis(into, starts[-1])
    moved = [_window(tensor, part, joined, -start) for tensor, part, start in zip(tensors, parts, starts)]
    inside = [Tensor(build.inside_window(part, joined, -start), (joined,)) for part, start in zip(parts, starts)]
    return _choose(inside, moved, broadcast(*(tensor.dims for tensor in moved)))
