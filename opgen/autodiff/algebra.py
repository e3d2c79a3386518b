"""Cotangents as sums of `rational * guards * product of atoms`, and the rules that reach hand-written forms.

The atoms are the forward's values, so `x - mean` is never expanded. Factors cancel, and sums along an axis lose
whatever does not vary along it.
"""

from collections import Counter
from collections.abc import Callable, Container
from fractions import Fraction

from opgen.autodiff.cotangents import Masked, anywhere
from opgen.autodiff.derivatives import Product
from opgen.autodiff.horner import Factors, Horner, Monomial, Terms
from opgen.autodiff.products import EXACT, Products, Scaled, degree, modest, multiply
from opgen.ir import build, dtypes
from opgen.ir.graph import Graph, Names, count_uses, inherit
from opgen.ir.nodes import Axis, Node, Op, ordered, walk
from opgen.ir.positions import picked, positional, settle

# Past these sizes a cotangent is frozen into one atom, which keeps the time to derive linear in the graph.
MOST_TERMS = 16
MOST_FACTORS = 10
MOST_GUARDS = 4
MOST_SUMS = 2  # that one cotangent becomes; more would cost more reductions than hoisting saves

_NONE: frozenset[Node] = frozenset()


def _accumulate(terms: Terms, monomial: Monomial, coefficient: Fraction) -> None:
    terms[monomial] = terms.get(monomial, 0) + coefficient
    if not terms[monomial]:
        del terms[monomial]


def _unimplied(guards: frozenset[Node]) -> frozenset[Node]:
    """Where a condition holds, it also holds somewhere along any axis. That needs no reduction."""

    def holds(condition: Node) -> bool:
        return condition in guards or (condition.op is Op.AND and all(map(holds, condition.args)))

    return frozenset(g for g in guards if not (g.op is Op.REDUCE and g.attr == "any" and holds(g.args[0])))


class SumAlgebra:
    def __init__(self, graph: Graph, names: Names) -> None:
        self.names = names
        self.horner = Horner(graph.compute)
        self.products = Products(self.horner.number)
        self._sums: dict[tuple[Factors, frozenset[Axis]], tuple[Fraction, Node]] = {}  # the forward's, by their terms
        for node in graph.nodes():
            self.horner.number(node)
            if dtypes.is_float(node.dtype):
                self.products.note(node)
                if _is_sum(node):
                    coefficient, factors = self._expanded(node.args[0])
                    self._sums[factors, frozenset(node.over)] = (1 / coefficient, node)

    def _expanded(self, node: Node) -> Scaled:
        return self.products.expand(self.products.factors(node))

    def of(self, masked: Masked) -> Terms:
        if build.is_const(masked.value, 0) or build.FALSE in masked.guards:
            return {}
        guards = frozenset(guard for guard in masked.guards if guard is not build.TRUE)
        self.horner.note_masked(masked.value, masked.guards)
        return {Monomial(guards, frozenset({(masked.value, 1)})): Fraction(1)}

    def freeze(self, cotangent: Terms) -> Masked:
        shared = frozenset.intersection(*(monomial.guards for monomial in cotangent)) if cotangent else _NONE
        rests = dict.fromkeys(monomial.guards - shared for monomial in cotangent)
        cases = [build.all_of(self.horner.sort(rest)) for rest in rests if not any(other < rest for other in rests)]
        covered = settle(build.any_of(filter(positional, cases))) is build.TRUE  # as the parts of an `unstack` are
        either = build.TRUE if covered else build.any_of(cases)
        return Masked(self.horner.node(cotangent), (*self.horner.sort(shared), settle(either)))

    def _bounded(self, terms: Terms) -> Terms:
        if any(len(monomial.guards) > MOST_GUARDS for monomial in terms):
            value, guards = self.freeze(terms)
            alike: dict[frozenset[Axis], list[Node]] = {}
            for guard in guards:
                alike.setdefault(guard.axes, []).append(guard)
            return self.of(Masked(value, tuple(map(build.all_of, alike.values()))))
        large = any(degree(m.factors) > MOST_FACTORS or not modest(c, EXACT**2) for m, c in terms.items())
        return self.of(self.freeze(terms)) if large or len(terms) > MOST_TERMS else terms

    def add(self, left: Terms, right: Terms) -> Terms:
        total = dict(left)
        for monomial, coefficient in right.items():
            _accumulate(total, monomial, coefficient)
        return self._bounded(total)

    def times(self, cotangent: Terms, product: Product) -> Terms:
        scale, extra = product.coefficient, Factors()
        for node, power in product.factors:
            coefficient, factors = self.products.factors(node)
            scale, extra = scale * coefficient**power, multiply(extra, factors, power)
        result: Terms = {}
        for monomial, coefficient in cotangent.items():
            cancelled, factors = self.products.cancel(multiply(monomial.factors, extra))
            _accumulate(result, Monomial(monomial.guards, factors), coefficient * scale * cancelled)
        return self._bounded(result)

    def guard(self, cotangent: Terms, condition: Node) -> Terms:
        conditions, pending = set(), [condition]
        while pending:
            part = pending.pop()
            self.horner.number(part)
            if part.op is Op.AND and part.args[0].axes != part.args[1].axes:  # a sum may hoist one and not the other
                pending += part.args
            elif part is not build.TRUE:
                conditions.add(part)
        opposites = {build.negate(part) for part in conditions}
        result: Terms = {}
        for monomial, coefficient in cotangent.items():
            if not monomial.guards & opposites and build.FALSE not in conditions:
                _accumulate(result, Monomial(_unimplied(monomial.guards | conditions), monomial.factors), coefficient)
        return self._bounded(result)

    def sum(self, cotangent: Terms, summed: frozenset[Axis]) -> Terms:
        """A sum is linear, and a factor or guard that does not vary along the axes moves out of it."""
        result: Terms = {}
        pending: dict[frozenset[Axis], dict[Monomial, Terms]] = {}
        for whole, coefficient in cotangent.items():
            monomial, axes = self._sift(whole, summed)
            if build.FALSE in monomial.guards:
                continue
            inner, outer = monomial.split(axes)
            over = inner.axes & axes
            scale, count = self.products.factors(build.cast(build.size(ordered(axes - over)), self.horner.dtype))
            outer, coefficient = Monomial(outer.guards, multiply(outer.factors, count)), coefficient * scale
            known = None if inner.guards else self._known_sum(inner.factors, over)
            if known is None:
                _accumulate(pending.setdefault(over, {}).setdefault(outer, {}), inner, coefficient)
            elif known[0]:
                _accumulate(result, Monomial(outer.guards, multiply(outer.factors, known[1])), coefficient * known[0])
        for over, groups in pending.items():
            # Sums that differ only in constants and scalars outside them gain nothing by staying apart.
            distinct = {(outer.guards, frozenset(f for f in outer.factors if not f[0].on_host)) for outer in groups}
            for outer, inside in (groups if 1 < len(distinct) <= len(groups) <= MOST_SUMS else _as_one(groups)).items():
                for monomial, coefficient in self._reduce(inside, over).items():
                    whole = Monomial(outer.guards | monomial.guards, multiply(outer.factors, monomial.factors))
                    _accumulate(result, whole, coefficient)
        return self._bounded(result)

    def split(self, cotangent: Terms, axes: frozenset[Axis]) -> tuple[Terms, Product | None]:
        outer = [monomial.split(axes)[1].factors for monomial in cotangent]
        shared = dict(frozenset.intersection(*outer)) if outer else {}
        rest = {Monomial(m.guards, m.factors.difference(shared.items())): c for m, c in cotangent.items()}
        if not shared or all(len(monomial.factors) < 2 for monomial in rest):
            return cotangent, None
        return rest, Product(Fraction(1), tuple((atom, shared[atom]) for atom in self.horner.sort(shared)))

    def _sift(self, monomial: Monomial, axes: frozenset[Axis]) -> tuple[Monomial, frozenset[Axis]]:
        """A sum under a guard that picks one position is the term at that position. Gives the axes still to sum."""
        for axis, index in filter(None, map(picked, self.horner.sort(monomial.guards))):
            if axis in axes:
                guards = [settle(build.gather(guard, (axis,), index)) for guard in self.horner.sort(monomial.guards)]
                powers = dict(monomial.factors)
                factors = [(build.gather(atom, (axis,), index), powers[atom]) for atom in self.horner.sort(powers)]
                for node in (*guards, *(atom for atom, _ in factors)):
                    self.horner.number(node)
                return self._sift(
                    Monomial(frozenset(guards) - {build.TRUE}, multiply(Factors(), factors)), axes - {axis}
                )
        return monomial, axes

    def _known_sum(self, factors: Factors, over: frozenset[Axis]) -> tuple[Fraction, Factors] | None:
        """A sum that needs no new reduction: of nothing, one that the forward has, or sum(x - mean(x)), which is 0."""
        if not over:
            return Fraction(1), frozenset()
        scale, expanded = self.products.expand((Fraction(1), factors))
        inner, outer = Monomial(_NONE, expanded).split(over)
        if (inner.factors, over) in self._sums:
            coefficient, node = self._sums[inner.factors, over]
            return scale * coefficient, multiply(outer.factors, [(node, 1)])
        (atom, power), *others = factors
        if atom.op is Op.SUB and power == 1 and not others and not atom.args[1].axes & over:
            (first, x), (second, mean) = map(self._expanded, atom.args)
            scale, count = self.products.factors(build.cast(build.size(ordered(over)), self.horner.dtype))
            coefficient, total = self._sums.get((x, over), (Fraction(0), atom))
            if first * coefficient == second * scale and multiply(mean, count) == {(total, 1)}:
                return Fraction(0), frozenset()
        return None

    def _reduce(self, terms: Terms, over: frozenset[Axis]) -> Terms:
        if not terms:
            return {}
        scale = next(iter(terms.values()))  # outside, so that sums which differ by a constant are one node
        if abs(scale) < 1:  # without it, the sum could overflow where the formula's does not
            scale /= abs(scale)
        value, guards = self.freeze({monomial: coefficient / scale for monomial, coefficient in terms.items()})
        total = build.reduce("sum", value, over)
        self._name(total, terms)
        return dict.fromkeys(self.of(Masked(total, tuple(map(settle, anywhere(guards, over))))), scale)

    def _name(self, total: Node, terms: Terms) -> None:
        atoms = self.horner.sort({atom for monomial in terms for atom, _ in monomial.factors})
        words = [atom.attr[0] if atom.op is Op.INPUT else self.names.get(atom) for atom in reversed(atoms)]
        if total.op is Op.REDUCE:
            self.names.setdefault(total, "_".join(["sum", *[w for w in words if w and not w.startswith("sum")][:3]]))


def join_sums(roots: tuple[Node, ...], forward: Container[Node], names: Names) -> tuple[Node, ...]:
    """Joins the backward's sums that nothing else needs, each of which would be a buffer if it is over rows.

    sum(a) + sum(b) -> sum(a + b), and sum(f * sum(b)) -> sum(f * b) where the inner one is over rows.
    """
    uses = count_uses(roots)
    done: dict[Node, Node] = {}

    def private(node: Node) -> bool:
        return uses[node] == 1 and node not in forward

    for node in walk(roots, lambda node: () if node in forward else node.args):
        if node in forward:
            done[node] = node
            continue
        args = [done[arg] for arg in node.args]
        done[node] = _joined(node, args, private) or build.rebuild(node, args)
        inherit(names, node, done[node])
    return tuple(done[root] for root in roots)


def _is_sum(node: Node) -> bool:
    return node.op is Op.REDUCE and node.attr == "sum"


def _joined(node: Node, args: list[Node], private: Callable[[Node], bool]) -> Node | None:
    if node.op in (Op.ADD, Op.SUB) and all(map(private, node.args)) and all(map(_is_sum, args)):
        (left, right), over = (arg.args[0] for arg in args), args[0].over
        alike = over == args[1].over and left.axes == right.axes
        return build.reduce("sum", build.apply(node.op, left, right), over) if alike else None
    if _is_sum(node) and node.args[0].op is args[0].op is Op.MUL and private(node.args[0]):
        for old, inner, factor in zip(node.args[0].args, args[0].args, reversed(args[0].args)):
            over_rows = _is_sum(inner) and not inner.holes and not all(axis.static for axis in inner.over)
            if over_rows and private(old) and factor.axes.union(node.over).isdisjoint(inner.over):
                return build.reduce("sum", build.mul(factor, inner.args[0]), node.over + inner.over)
    return None


def _as_one(groups: dict[Monomial, Terms]) -> dict[Monomial, Terms]:
    """Several sums as one, with only what they all share left outside."""
    counts = Counter(factor for outer in groups for factor in outer.factors)
    guards = frozenset.intersection(*(outer.guards for outer in groups))
    shared = Monomial(guards, frozenset(factor for factor, count in counts.items() if count == len(groups)))
    inside: Terms = {}
    for outer, terms in groups.items():
        for inner, coefficient in terms.items():
            factors = multiply(inner.factors, outer.factors - shared.factors)
            _accumulate(inside, Monomial(inner.guards | (outer.guards - guards), factors), coefficient)
    return {shared: inside}
