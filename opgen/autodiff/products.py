"""The forward's products and quotients as factors, and when a cotangent may open them.

A product that the forward has computed is known to be in range, and its factors are not: (x / s)**5 can be 1 where
x**5 overflows. So a product stays one atom, unless it is a power of one value or opening it cancels a factor.
"""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction

from opgen.autodiff.horner import Factors
from opgen.ir.nodes import Node, Op

EXACT = 2**24  # a constant with a larger numerator or denominator stays an atom
_MOST_OPENED = 5  # the degree of a product

Scaled = tuple[Fraction, Factors]


def multiply(left: Factors, right: Iterable[tuple[Node, int]], power: int = 1) -> Factors:
    powers = dict(left)
    for atom, own in right:
        powers[atom] = powers.get(atom, 0) + own * power
    return frozenset((atom, own) for atom, own in powers.items() if own)


def modest(number: Fraction, limit: int = EXACT) -> bool:
    return max(abs(number.numerator), number.denominator) <= limit


def degree(factors: Factors) -> int:
    return sum(abs(power) for _, power in factors)


class Products:
    def __init__(self, number: Callable[[Node], int]) -> None:
        """`number` numbers nodes in the order in which it first sees them."""
        self._number = number
        self._operands: dict[Node, Scaled] = {}  # a product in terms of its operands
        self._expanded: dict[Node, Scaled] = {}  # and in terms of values that are no products

    def note(self, node: Node) -> None:
        """Call it for each node of the forward, operands first."""
        if node.op is Op.NEG:
            coefficient, factors = self.factors(node.args[0])
            opened = -coefficient, factors
        elif node.op in (Op.MUL, Op.DIV) and not node.on_host:
            (first, left), (second, right) = map(self.factors, node.args)
            power = 1 if node.op is Op.MUL else -1
            opened = first * second**power, multiply(left, right, power)
        else:
            return
        expanded = self.expand(opened)
        if degree(expanded[1]) <= _MOST_OPENED and modest(expanded[0]):
            self._operands[node], self._expanded[node] = opened, expanded

    def factors(self, node: Node) -> Scaled:
        """`node` as a number times powers of atoms."""
        if node.op is Op.CONST and node.attr and math.isfinite(node.attr) and modest(Fraction(node.attr)):
            return Fraction(node.attr), frozenset()
        self._number(node)
        opened = self._operands.get(node)
        return opened if opened and len(opened[1]) <= 1 else (Fraction(1), frozenset({(node, 1)}))

    def expand(self, scaled: Scaled) -> Scaled:
        """With every product opened: one spelling for equal values, to compare them by."""
        coefficient, factors = scaled
        for atom, power in scaled[1]:
            if atom in self._expanded:
                scale, parts = self._expanded[atom]
                coefficient, factors = coefficient * scale**power, multiply(factors - {(atom, power)}, parts, power)
        return coefficient, factors

    def cancel(self, factors: Factors) -> Scaled:
        """The same value, with products opened just far enough that nothing both multiplies and divides it."""
        coefficient = Fraction(1)
        while clashing := [pair for pair in self._clashing(factors) if pair[0] in self._operands]:
            atom, power = max(clashing, key=lambda pair: self._number(pair[0]))  # the latest may contain the others
            sign, (scale, parts) = 1 if power > 0 else -1, self._operands[atom]
            coefficient, factors = coefficient * scale**sign, multiply(factors, [(atom, -1), *parts], sign)
        return coefficient, factors

    def _clashing(self, factors: Factors) -> list[tuple[Node, int]]:
        """The factors that hold a value above the line which another holds below it."""
        sides = {
            factor: {(part, power > 0) for part, power in self.expand((Fraction(1), frozenset({factor})))[1]}
            for factor in factors
        }
        every = set().union(*sides.values())
        return [factor for factor, own in sides.items() if any((part, not above) in every for part, above in own)]
