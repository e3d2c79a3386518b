"""What the reverse sweep needs of a cotangent, and the plain one that the reference back end uses.

A cotangent has *guards*: conditions outside which it is exactly 0, whatever it is multiplied by later. They are
how a branch not taken passes no NaN.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

from opgen.autodiff.derivatives import Product
from opgen.ir import build
from opgen.ir.nodes import Axis, Node

C = TypeVar("C")


class Masked(NamedTuple):
    """A value that is already 0 wherever one of its guards is false."""

    value: Node
    guards: tuple[Node, ...] = ()


class Algebra(Protocol[C]):
    def of(self, masked: Masked) -> C: ...

    def freeze(self, cotangent: C) -> Masked: ...

    def add(self, left: C, right: C) -> C: ...

    def times(self, cotangent: C, product: Product) -> C: ...

    def guard(self, cotangent: C, condition: Node) -> C: ...

    def sum(self, cotangent: C, axes: frozenset[Axis], /) -> C: ...

    def split(self, cotangent: C, axes: frozenset[Axis], /) -> tuple[C, Product | None]:
        """The same value as a product, whose second part does not vary along the axes."""


def anywhere(guards: Iterable[Node], axes: Iterable[Axis]) -> tuple[Node, ...]:
    """The guards of a sum along `axes`."""
    guards, axes = tuple(guards), frozenset(axes)
    inner = build.all_of(guard for guard in guards if guard.axes & axes)
    return (*(guard for guard in guards if not guard.axes & axes), build.reduce("any", inner, inner.axes & axes))


class Plain:
    """The textbook chain rule, one node for each step, with no algebra to get wrong."""

    def of(self, masked: Masked) -> Masked:
        return masked

    def freeze(self, cotangent: Masked) -> Masked:
        return cotangent

    def add(self, left: Masked, right: Masked) -> Masked:
        shared = tuple(guard for guard in left.guards if guard in right.guards)
        either = build.any_of(build.all_of(g for g in side.guards if g not in shared) for side in (left, right))
        value = build.total([left.value, right.value], left.value.dtype)
        return Masked(value, (*shared, either) if either is not build.TRUE else shared)

    def times(self, cotangent: Masked, product: Product) -> Masked:
        value = build.mul(cotangent.value, float(product.coefficient))
        for factor, power in product.factors:
            for _ in range(abs(power)):
                value = build.mul(value, factor) if power > 0 else build.div(value, factor)
        return Masked(build.where(build.all_of(cotangent.guards), value, 0), cotangent.guards)

    def guard(self, cotangent: Masked, condition: Node) -> Masked:
        return Masked(build.where(condition, cotangent.value, 0), (*cotangent.guards, condition))

    def sum(self, cotangent: Masked, axes: frozenset[Axis]) -> Masked:
        return Masked(build.reduce("sum", cotangent.value, axes), anywhere(cotangent.guards, axes))

    def split(self, cotangent: Masked, axes: frozenset[Axis]) -> tuple[Masked, None]:
        return cotangent, None


class PlainScalars:
    """Another algebra for the compute dtype, and the plain one for arithmetic on scalars alone, which is in float64."""

    def __init__(self, main: Algebra[Any], compute: str) -> None:
        self._main, self._compute = main, compute

    def _for(self, cotangent: Any) -> Algebra[Any]:
        return Plain() if isinstance(cotangent, Masked) else self._main

    def of(self, masked: Masked) -> Any:
        return self._main.of(masked) if masked.value.dtype == self._compute else masked

    def freeze(self, cotangent: Any) -> Masked:
        return self._for(cotangent).freeze(cotangent)

    def add(self, left: Any, right: Any) -> Any:
        return self._for(left).add(left, right)

    def times(self, cotangent: Any, product: Product) -> Any:
        return self._for(cotangent).times(cotangent, product)

    def guard(self, cotangent: Any, condition: Node) -> Any:
        return self._for(cotangent).guard(cotangent, condition)

    def sum(self, cotangent: Any, axes: frozenset[Axis]) -> Any:
        return self._for(cotangent).sum(cotangent, axes)

    def split(self, cotangent: Any, axes: frozenset[Axis]) -> tuple[Any, Product | None]:
        return self._for(cotangent).split(cotangent, axes)
