"""The arithmetic on trees' leaves, as ops: one implementation for every library, and differentiable in each."""

import math
from typing import Annotated

from opgen.language import indexing, pointwise, reductions
from opgen.language.annotations import Comptime, Float, WideFloat
from opgen.ops import op

Leaf = Annotated[Float, "..."]
Total = Annotated[WideFloat, ""]

SPANS = {"float32": 2.0**75, "float64": 2.0**538}  # each lifts the smallest number to one whose square is not 0


@op
def tree_zeros(a: Leaf) -> Leaf:
    return indexing.full(0.0, ...)


@op
def tree_add(a: Leaf, b: Leaf) -> Leaf:
    return a + b


@op
def tree_wide_add(a: Leaf, b: Leaf) -> Annotated[WideFloat, "..."]:
    return a + b


@op
def tree_scale(a: Leaf, factor: float) -> Leaf:
    return a * factor


@op
def tree_inner(a: Leaf, b: Leaf) -> Total:
    return reductions.sum(a * b, ...)


@op
def tree_squares(a: Leaf, *, span: Comptime[float]) -> tuple[Total, Total, Total]:
    """The sums of the squares of `a * span`, `a` and `a / span`. Where the norm is in range, so is one of them."""
    raised = pointwise.where(pointwise.abs(a) < 1, a, 0) * span  # an infinity would make the other sums' gradient NaN
    lowered = a / span
    return reductions.sum(raised * raised, ...), reductions.sum(a * a, ...), reductions.sum(lowered * lowered, ...)


@op
def tree_total(parts: Leaf) -> Total:
    return reductions.sum(parts, ...)


@op
def tree_root(raised: Total, plain: Total, lowered: Total, *, span: Comptime[float]) -> Total:
    """The norm, from the sums of `tree_squares`. Its slope at 0 is 0, as in PyTorch."""
    tiny, huge = plain < 1 / span, plain == math.inf
    squares = pointwise.where(tiny, raised, pointwise.where(huge, lowered, plain))
    root = pointwise.where(squares == 0, 0, pointwise.sqrt(squares))
    return pointwise.where(tiny, root / span, pointwise.where(huge, root * span, root))
