"""The arithmetic on trees' leaves, as ops: one implementation for every library, and differentiable in each."""

from typing import Annotated

from opgen.language import indexing, reductions
from opgen.language.annotations import Float, WideFloat
from opgen.ops import op

Leaf = Annotated[Float, "..."]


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
def tree_inner(a: Leaf, b: Leaf) -> Annotated[WideFloat, ""]:
    return reductions.sum(a * b, ...)


@op
def tree_squares(a: Leaf) -> Annotated[WideFloat, ""]:
    return reductions.sum(a * a, ...)


@op
def tree_total(parts: Leaf) -> Annotated[WideFloat, ""]:
    return reductions.sum(parts, ...)


@op
def tree_root(total: Annotated[Float, ""]) -> Annotated[WideFloat, ""]:
    return total**0.5
