"""Turns a sum of guarded monomials back into nodes: guards outermost, common factors taken out, narrow values first."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from opgen.ir import build
from opgen.ir.nodes import Axis, Node, Op, volume
from opgen.ir.positions import picked

Factors = frozenset[tuple[Node, int]]


class Monomial(NamedTuple):
    guards: frozenset[Node]
    factors: Factors

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(guard.axes for guard in self.guards), *(atom.axes for atom, _ in self.factors))

    def split(self, axes: frozenset[Axis]) -> tuple["Monomial", "Monomial"]:
        """The part that varies along the axes, and the rest."""
        guards = frozenset(guard for guard in self.guards if guard.axes & axes)
        factors = frozenset(factor for factor in self.factors if factor[0].axes & axes)
        return Monomial(guards, factors), Monomial(self.guards - guards, self.factors - factors)


Terms = dict[Monomial, Fraction]


class Horner:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._numbers: dict[Node, int] = {}  # ties go by first sight, so that no order depends on an address
        self._masked: dict[Node, set[Node]] = {}

    def number(self, node: Node) -> int:
        return self._numbers.setdefault(node, len(self._numbers))

    def sort(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._rank)

    def _rank(self, node: Node) -> tuple[int, int]:
        return volume(node.axes), self._numbers[node]

    def note_masked(self, value: Node, guards: Sequence[Node]) -> None:
        """`value` is 0 wherever one of the guards is false, so that alone it needs no select."""
        self.number(value)
        self._masked.setdefault(value, set()).update(guards)
        for guard in guards:
            self.number(guard)

    def node(self, terms: Terms) -> Node:
        needed: Terms = {}
        for (guards, factors), coefficient in terms.items():
            varying = [factor for factor in factors if factor[0].op is not Op.CONST or not 0 < factor[0].attr < 1e38]
            if len(varying) == 1 and varying[0][1] == 1:
                guards = guards.difference(self._masked.get(varying[0][0], ()))
            implied = [g for g in guards if g.op is Op.REDUCE and g.attr == "any" and g.args[0] in guards]
            key = Monomial(guards.difference(implied), factors)
            needed[key] = needed.get(key, 0) + coefficient
        return self._guarded({monomial: coefficient for monomial, coefficient in needed.items() if coefficient})

    def _guarded(self, terms: Terms) -> Node:
        counts = Counter(guard for monomial in terms for guard in monomial.guards)
        if not counts:
            return self._polynomial([(dict(monomial.factors), coefficient) for monomial, coefficient in terms.items()])
        guard = max(self.sort(counts), key=counts.__getitem__)

        def under(condition: Node) -> Node:
            chosen = {m: c for m, c in terms.items() if condition in m.guards}
            return self._guarded({Monomial(m.guards - {condition}, m.factors): c for m, c in chosen.items()})

        def apart(monomial: Monomial) -> bool:
            mine = picked(guard)
            return any(p and p[0] == mine[0] and p != mine for p in map(picked, monomial.guards) if mine)

        opposite = build.negate(guard)
        if all(guard in monomial.guards or apart(monomial) for monomial in terms):  # the parts of an unstacked axis
            return build.where(
                guard, under(guard), self._guarded({m: c for m, c in terms.items() if guard not in m.guards})
            )
        rest = {m: c for m, c in terms.items() if guard not in m.guards and opposite not in m.guards}
        return build.total([self._guarded(rest), build.where(guard, under(guard), under(opposite))], self.dtype)

    def _polynomial(self, terms: list[tuple[dict[Node, int], Fraction]]) -> Node:
        counts = Counter((atom, 1 if power > 0 else -1) for factors, _ in terms for atom, power in factors.items())
        # Taking out a wide factor saves more than taking out a narrow one.
        candidates = sorted(counts, key=lambda pair: (-volume(pair[0].axes), self._numbers[pair[0]], pair[1]))
        best = max((pair for pair in candidates if not _tames(pair[0], terms)), key=counts.__getitem__, default=None)
        if best is None or counts[best] == 1:
            return self._total([self._product(*term) for term in terms])
        chosen = [term for term in terms if term[0].get(best[0], 0) * best[1] > 0]
        rest = [term for term in terms if term[0].get(best[0], 0) * best[1] <= 0]
        common: Counter[Node] = Counter()
        for atom, sign in candidates:
            common[atom] += sign * max(0, min(sign * factors.get(atom, 0) for factors, _ in chosen))
        bracket = [({atom: power - common[atom] for atom, power in f.items()}, c) for f, c in chosen]
        common = Counter({atom: power for atom, power in common.items() if not _tames(atom, bracket)})
        scale = chosen[0][1] if len({abs(c) for _, c in chosen}) == 1 else Fraction(1)
        inner = self._polynomial(
            [({a: p - common[a] for a, p in f.items() if p != common[a]}, c / scale) for f, c in chosen]
        )
        self.number(inner)
        common[inner] += 1
        return self._total([self._product(common, scale), self._polynomial(rest)])

    def _total(self, parts: list[Node]) -> Node:
        parts.sort(key=lambda part: (volume(part.axes), part.op is Op.NEG))
        if len(parts) > 1 and parts[0].op is Op.NEG:
            parts[:2] = parts[1], parts[0]
        return build.total(parts, self.dtype)

    def _product(self, factors: dict[Node, int], coefficient: Fraction) -> Node:
        """Multiplies and divides in turn, which keeps magnitudes near the result's; `d**-2` divides twice."""
        value = build.const(abs(coefficient), self.dtype)
        waiting: list[Node] = []  # divisors with nothing to divide yet
        for _, group in itertools.groupby(self.sort(factors), key=lambda atom: volume(atom.axes)):
            # A cotangent goes first and other inputs last, so that several gradients tend to share the start.
            atoms = sorted(group, key=lambda atom: (abs(factors[atom]), atom not in self._masked, atom.op is Op.INPUT))
            above = [atom for atom in atoms for _ in range(factors[atom])]
            below = waiting + [atom for atom in atoms for _ in range(-factors[atom])]
            waiting = below if not above and build.is_const(value, 1) else []
            divisors = [] if waiting else [*[None] * (len(above) - len(below)), *below]  # beside the last multipliers
            for multiplier, divisor in itertools.zip_longest(above, divisors):
                value = build.mul(value, multiplier) if multiplier else value
                value = build.div(value, divisor) if divisor else value
        value = functools.reduce(build.div, waiting, value)
        return build.neg(value) if coefficient < 0 else value


def _tames(atom: Node, terms: list[tuple[dict[Node, int], Fraction]]) -> bool:
    """Whether an atom that underflows to 0 stands beside a high power, which on its own in a bracket would overflow."""
    beside = (factors for factors, _ in terms if atom in factors)
    high = any(power > 2 and other.axes == atom.axes for factors in beside for other, power in factors.items())
    return high and atom.op in (Op.SIGMOID, Op.EXP)
