"""The work that goes through the array library's sort: scatters with many entries, grouped products and long sorts."""

import functools
from collections.abc import Callable, Mapping

from opgen.ir import build, dtypes
from opgen.ir.graph import Names
from opgen.ir.naming import readable
from opgen.ir.nodes import Axes, Axis, Kind, Node, Op, joint_size, make, ordered, volume
from opgen.ir.plan import ceiling
from opgen.passes import tuning
from opgen.passes.indexing import index

Terms = Callable[[Node], Node]  # from a position to the term there


def _sort(keys: Node, entries: Axes, targets: Axes, names: Names) -> tuple[Node, ...]:
    """The entries in the order of their keys, and where each target's run begins and ends in that order."""
    entry = Axis("entry", joint_size(entries), Kind.ENTRIES)
    order = make(Op.SORT, (keys,), "int64", targets, entries, (entry,), (0, 2**62))
    begin, end = build.runs(order)
    names.update({keys: "keys", order: "order", begin: "begin", end: "end"})
    return order, begin, end


def sorted_groups(node: Node, names: Names) -> Node:
    """Gives a grouped product the sort's results in place of its ids. An entry that does not count is listed as -1."""
    a, b, keys, *counted = node.args
    order, begin, end = _sort(keys, node.attr.entries, node.attr.groups, names)
    if counted:
        order = build.where(index(counted[0], build.unflatten(order, node.attr.entries), always_push=True), order, -1)
        names.setdefault(order, "counted_order")
    return build.rebuild(node, (a, b, order, begin, end))


def sorted_scatter(node: Node, names: Names) -> Node:
    """Sorts the ids, then lets each target add up its own entries in their order: no atomics, and the same bits."""
    x, ids = node.args
    sparse = x.axes <= ids.axes and volume(node.over) * tuning.BUCKET <= volume(node.into, run_time=0)
    by_rows = len(node.over) == len(node.into) == 1 and not ids.axes.issubset(node.over)
    few = by_rows or volume(node.over, run_time=2**31) <= tuning.LONGEST_SEGMENT
    return _in_buckets(node, names) if sparse and few else _in_pieces(node, names)


class _Runs:
    """A scatter's entries, sorted by `ids` along `targets`. Each position of `batch` has entries of its own."""

    def __init__(self, scatter: Node, ids: Node, targets: Axes, names: Names) -> None:
        self.scatter, self.names = scatter, names
        self.batch = ordered(scatter.args[1].axes.difference(scatter.over))
        self.origin = build.mul(build.iota(*self.batch), build.size(scatter.over))  # of a batch's first entry
        keys = build.add(build.mul(build.iota(*self.batch), build.size(targets)), ids)
        self.order, self.begin, self.end = _sort(keys, self.batch + scatter.over, self.batch + targets, names)
        self.member = Axis("member", str(joint_size(scatter.over)), Kind.ENTRIES)

    def at(self, x: Node, position: Node) -> Node:
        """x of the entry that the sort has put at a position."""
        entry = build.lookup(self.order, {self.order.into[0]: position})
        self.names.setdefault(entry, "entry")
        if self.batch:  # which the sort keeps in place, so no division has to find it
            entry = build.clamp(build.sub(entry, self.origin), self.scatter.over)
            self.names.setdefault(entry, "own_entry")
        return index(x, build.unflatten(entry, self.scatter.over))

    def reduce(self, term: Node, count: Node, member: Axis) -> Node:
        self.names.setdefault(count, f"n_{readable(member.name)}s")
        bounds = term.bounds and dtypes.INT64
        return make(Op.SEGMENT_SUM, (term, count), term.dtype, self.scatter.attr, (member,), (), bounds)

    def name(self, words: Mapping[Node, str]) -> None:
        self.names.update({value: word for value, word in words.items() if value.args and value not in self.names})


def _in_buckets(node: Node, names: Names) -> Node:
    """For few entries among many targets. Neighbouring targets share a run, so that the runs take little memory."""
    (x, ids), target = node.args, build.iota(*node.into)
    bucket = Axis("bucket", ceiling(volume(node.into), tuning.BUCKET))
    runs = _Runs(node, build.apply(Op.FLOORDIV, ids, tuning.BUCKET), (bucket,), names)
    own = build.apply(Op.FLOORDIV, target, tuning.BUCKET)
    begin, end = (build.lookup(side, {bucket: own}) for side in (runs.begin, runs.end))
    runs.name({own: "bucket"})
    position = build.add(begin, build.iota(runs.member))
    term = build.where(
        build.equal(runs.at(ids, position), target), runs.at(x, position), build.identity(node.attr, x.dtype)
    )
    return runs.reduce(term, build.sub(end, begin), runs.member)


def _in_pieces(node: Node, names: Names) -> Node:
    """One target may have most of the entries. So the sorted entries are cut into pieces, and each piece that lies
    within one target's run is added up first; then the same again with the pieces. A target adds what is left over at
    the two ends of its run on each level. Pieces count from a batch's own first entry, whatever batches come before.
    """
    (x, ids), runs, count_of_all = node.args, _Runs(node, node.args[1], node.into, names), build.size(node.over)
    entries = volume(node.over, run_time=2**31)
    short = runs.batch and entries <= tuning.LONGEST_SEGMENT
    lengths = [length for length in tuning.SEGMENT_PIECES if entries > 4 * length and not short]
    origin = runs.origin if lengths else build.const(0, "int64")
    begin, end = (build.apply(Op.MAXIMUM, build.sub(side, origin), 0) for side in (runs.begin, runs.end))

    def at(value: Node, position: Node) -> Node:
        return runs.at(value, build.add(origin, position))

    def pieces(terms: Terms, count: int, length: int, member: Axis, word: str) -> tuple[Node, Axis]:
        """The sum of each `count` terms, which are `length` entries, if those all have one target."""
        piece = Axis(word, ceiling(joint_size(node.over), length), Kind.ENTRIES)
        start, last = build.mul(build.iota(piece), length), build.sub(count_of_all, 1)
        stop = build.add(start, length - 1)
        ends = (at(ids, build.apply(Op.MINIMUM, position, last)) for position in (start, stop))
        uniform = build.all_of([build.equal(*ends), build.apply(Op.LE, stop, last)])
        term = terms(build.add(build.mul(build.iota(piece), count), build.iota(member)))
        sums = runs.reduce(term, build.where(uniform, count, 0, "int64"), member)
        runs.name({start: f"{word}_start", stop: f"{word}_last", uniform: "one_target", sums: f"{word}_sum"})
        return sums, piece

    terms: Terms = functools.partial(at, x)
    member, done, left, parts = runs.member, 1, build.sub(end, begin), []
    for length, word in zip(lengths, ("piece", "long_piece")):
        count = length // done
        first = build.apply(Op.FLOORDIV, build.add(begin, count - 1), count)
        left = build.apply(Op.MAXIMUM, build.sub(build.apply(Op.FLOORDIV, end, count), first), 0)
        head, skipped = build.sub(build.mul(first, count), begin), build.mul(left, count)
        loose = build.apply(Op.MINIMUM, build.sub(build.sub(end, begin), skipped), 2 * count - 2)
        place = build.add(build.iota(member), begin)
        place = build.add(place, build.where(build.less(build.iota(member), head), 0, skipped))
        parts.append(runs.reduce(terms(place), loose, member))
        runs.name({first: f"first_{word}", head: f"n_before_{word}s", skipped: f"n_in_{word}s", left: f"n_{word}s"})
        runs.name({parts[-1]: f"loose_{readable(member.name).removeprefix('own_')}s"})
        sums, piece = pieces(terms, count, length, member._replace(name=f"{word}_term"), word)
        terms = functools.partial(_element, sums, piece)
        member, done = Axis(f"own_{word}", str(piece.size), Kind.ENTRIES), length
        begin, end = first, build.add(first, left)
    parts.append(runs.reduce(terms(build.add(begin, build.iota(member))), left, member))
    runs.name({parts[-1]: "whole_pieces"} if lengths else {})
    return functools.reduce(functools.partial(build.apply, Op.ADD if node.attr == "sum" else Op.MAXIMUM), parts)


def _element(x: Node, axis: Axis, position: Node) -> Node:
    return build.lookup(x, {axis: position})


def library_sort(node: Node, names: Names) -> Node:
    """Sorts all rows at once, by row and then by rank. Where one key cannot hold both, that takes two stable sorts."""
    (x,), (axis,) = node.args, node.over
    rows = ordered(x.axes - {axis})
    every, length = (*rows, axis), build.size((axis,))

    def order_of(keys: Node) -> Node:
        order = make(Op.SORT, (keys,), "int64", (), every, every, (0, 2**62))
        names.update({keys: "keys", order: "order"})
        return order

    rank = build.apply(Op.RANK, x, dtype="int64", attr=x.dtype) if dtypes.is_float(x.dtype) else x
    low, high = rank.bounds or dtypes.INT64
    rank, row = build.negate(rank) if node.attr else rank, build.iota(*rows)
    if high - low < 2**32:
        order = order_of(build.add(build.mul(row, 2**32), rank))
    else:
        order = order_of(rank)
        if rows:
            by_row = order_of(build.apply(Op.FLOORDIV, order, length))
            order = build.lookup(order, build.unflatten(by_row, every))
    return build.clamp(build.sub(order, build.mul(row, length)), (axis,))
