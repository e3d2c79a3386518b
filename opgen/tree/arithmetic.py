"""Trees as vectors, leaf by leaf. Results stay in the leaves' library and on their device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opgen.errors import ArgumentError
from opgen.support.dynamo import eager
from opgen.tree import kernels
from opgen.tree.layout import Layout, take_apart
from opgen.tree.vectors import common_dtype, common_home, join, moved, owner, total, whereabouts

Located = tuple[str, Any]  # a leaf's path, and its array

_SMALL = 1 << 16  # elements: a leaf up to this size is joined to others, since copying it costs less than a launch


@eager
def trainables(tree: Any) -> list[Any]:
    """The float arrays that are not frozen, each once, with dict keys sorted and fields in declared order."""
    return take_apart(tree, "tree")[1]


@eager
def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`tree` with `function(array, *arrays)` for each trainable, where `arrays` are at its place in `others`.

    The function is called once for a tied array, and is given None where one of `others` has None.
    """
    layout, arrays = take_apart(tree, "tree")
    names = (f"others[{number}]" for number in range(len(others)))
    columns = [_one_each(layout, layout.match(other, name), name) for other, name in zip(others, names)]
    return layout.build([function(*row) for row in zip(arrays, *columns)])


@eager
def zeros_like(tree: Any) -> Any:
    """`tree` with zeros for each trainable."""
    layout, arrays = take_apart(tree, "tree")
    return layout.build(
        [
            kernels.tree_zeros(array) if t.adapter.sharded else t.adapter.full(t.shape, 0.0, t.dtype, t.device)
            for t, array in zip(layout.trainables, arrays)
        ]
    )


@eager
def add(a: Any, b: Any) -> Any:
    """The tree `a` plus `b`, in new arrays of the dtypes of `a`. None in `b` counts as zeros."""
    layout, arrays = take_apart(a, "a")
    pairs = zip(arrays, _one_each(layout, layout.match(b, "b", same_home=True), "b"))
    return layout.build([kernels.tree_scale(x, 1.0) if y is None else kernels.tree_add(x, y) for x, y in pairs])


@eager
def scale(tree: Any, factor: Any) -> Any:
    """`tree` times a number or a 0-d array, in new arrays."""
    layout, arrays = take_apart(tree, "tree")
    return layout.build([kernels.tree_scale(array, factor) for array in arrays])


@eager
def inner(a: Any, b: Any, like: Any = None) -> Any:
    """The sum of the products of two trees' elements, as a 0-d array of at least float32. None counts as zeros.

    An array that is tied in one tree meets each of the different arrays that the other has in its places.
    """
    layout, arrays = _to_measure(a, "a")
    rows = [
        [(f"a{trainable.path}", x), (f"b{path}", y)]
        for trainable, x, places in zip(layout.trainables, arrays, layout.match(b, "b"))
        for path, y in _distinct(places)
    ]
    batches = _Batches(rows, like if rows or like is not None else next(iter(arrays), None))
    return batches.total([kernels.tree_inner(*row) for row in batches.rows])


@eager
def norm(tree: Any, like: Any = None) -> Any:
    """The Euclidean norm of all the trainables, as a 0-d array of at least float32."""
    layout, arrays = _to_measure(tree, "tree")
    rows = [[(f"tree{trainable.path}", array)] for trainable, array in zip(layout.trainables, arrays)]
    batches = _Batches(rows, like)
    span = kernels.SPANS[batches.dtype]
    parts = [kernels.tree_squares(batches.widened(array), span=span) for (array,) in batches.rows]
    return kernels.tree_root(*(batches.total([sums[which] for sums in parts]) for which in range(3)), span=span)


def _to_measure(tree: Any, name: str) -> tuple[Layout, list[Any]]:
    """A leaf that cannot be measured would be missing from the result, with nothing to show it."""
    layout, arrays = take_apart(tree, name)
    for path, dtype in layout.others.items():
        raise ArgumentError(
            f"{name}{path} has dtype {dtype}, which og.tree cannot measure. Convert it to float32 or float64, put None "
            "in its place, or mark its field og.Frozen."
        )
    return layout, arrays


def _distinct(places: Sequence[Located]) -> list[Located]:
    return list({id(array): (path, array) for path, array in places}.values())


def _one_each(layout: Layout, found: Sequence[Sequence[Located]], name: str) -> list[Any]:
    """For each trainable, the one array or None in the other tree. Summing or untying unasked would hide a mistake."""
    for places in found:
        if len(places) > 1 and len(distinct := _distinct(places)) > 1:
            (first, _), (second, _) = distinct[:2]
            raise ArgumentError(
                f"{layout.name}{first} and {layout.name}{second} are one array, but {name}{first} and {name}{second} "
                "are two. To sum tied gradients, use og.tree.flatten(grads, tied_as=params) and its unflatten. To "
                "accumulate gradients for an optimizer, start from the first ones, not from zeros_like(params)."
            )
    return [places[0][1] if places else None for places in found]


class _Batches:
    """Rows of arrays to sum over, in one library and on one device, with the small ones joined."""

    def __init__(self, rows: Sequence[Sequence[Located]], like: Any) -> None:
        self.adapter, self.device = common_home((whereabouts(*leaf) for row in rows for leaf in row), like)
        self.rows = [[moved(array, self.adapter, self.device) for _, array in row] for row in rows]
        self.dtype = common_dtype(["float32", *(_dtype(array) for row in self.rows for array in row)])
        small = [row for row in self.rows if math.prod(row[0].shape) <= _SMALL]
        if small and not self.adapter.sharded:  # shards cannot be joined
            large = [row for row in self.rows if math.prod(row[0].shape) > _SMALL]
            self.rows = [[join(self.adapter, self.device, column, self.dtype) for column in zip(*small)], *large]

    def widened(self, array: Any) -> Any:
        """`array`, such that an op on it computes in the batches' dtype."""
        return owner(array).astype(array, self.dtype) if self.dtype == "float64" != _dtype(array) else array

    def total(self, parts: Sequence[Any]) -> Any:
        """The sum of a 0-d array for each row."""
        if not parts:
            return self.adapter.full((), 0.0, self.dtype, self.device)
        if len(parts) == 1 or self.adapter.sharded:
            return total(parts)
        return kernels.tree_total(join(self.adapter, self.device, parts, self.dtype))


def _dtype(array: Any) -> str:
    return owner(array).describe(array)[0]
