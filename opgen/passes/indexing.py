"""Turns every gather, reshape and window into a LOOKUP, pushed down to memory where it can be, and picks each
scatter's and sort's method.
"""

import functools
from collections.abc import Callable, Mapping

from opgen.ir import build, dtypes
from opgen.ir.graph import Names
from opgen.ir.naming import readable
from opgen.ir.nodes import GROUPED, POINTWISE, Axes, Axis, Kind, Node, Op, fresh, make, ordered, volume, walk
from opgen.ir.plan import ceiling
from opgen.passes import tuning, windows
from opgen.passes.spread import Spreader

_IN_MEMORY = (Op.INPUT, Op.DOT, Op.SORT, Op.RUN, Op.SEGMENT_SUM, Op.IOTA, *GROUPED)
COMBINES = {"sum": Op.ADD, "unrolled": Op.ADD, "max": Op.MAXIMUM, "peak": Op.MAXIMUM, "min": Op.MINIMUM}


def _is_cheap(node: Node) -> bool:
    """A stencil is pointwise too, but one of another would multiply their terms."""
    return node.op in POINTWISE and not (node.op is Op.STOP and node.attr == "stencil")


def index(x: Node, indices: Mapping[Axis, Node], *, always_push: bool = False) -> Node:
    """`x` at `indices`, which are in range. Pointwise work on loads is done at those places alone."""

    def varies(node: Node) -> bool:
        return not node.axes.isdisjoint(indices)

    def operands(node: Node) -> tuple[Node, ...]:
        return () if not varies(node) else node.args[1:] if node.op is Op.LOOKUP else node.args * _is_cheap(node)

    if x.holes:
        return _rename_dot(x, indices) or build.lookup(x, indices)
    region = walk([x], operands)
    sources = [n.args[0] if n.op is Op.LOOKUP else n for n in region if varies(n) and not _is_cheap(n)]
    # A computed source is then stored instead of x. That pays where x is much larger, as an outer product is.
    names_registers = all(a.static and a.length <= tuning.SHORT_AXIS and i.op is Op.CONST for a, i in indices.items())
    if (
        x.op in POINTWISE
        and not always_push
        and (
            len(region) > tuning.LARGEST_PUSHED
            or any(source.op not in _IN_MEMORY and 4 * volume(source.axes) > volume(x.axes) for source in sources)
            or (names_registers and x.op is not Op.WHERE and any(source.op is not Op.IOTA for source in sources))
        )
    ):
        return build.lookup(x, indices)
    done: dict[Node, Node] = {}
    for node in region:
        if not varies(node):
            done[node] = node
        elif _is_cheap(node):
            done[node] = build.rebuild(node, [done[arg] for arg in node.args])
        elif node.op is Op.LOOKUP:
            done[node] = build.lookup(
                node.args[0], {**indices, **{a: done[i] for a, i in zip(node.over, node.args[1:])}}
            )
        elif node.op is Op.IOTA:
            done[node] = build.flatten({axis: indices.get(axis) or build.iota(axis) for axis in node.into})
        else:
            done[node] = build.lookup(node, indices)
    return done[x]


def _rename_dot(x: Node, indices: Mapping[Axis, Node]) -> Node | None:
    """Renames a step's dot through its operands, so that its result lies on the threads that use it."""
    targets = [build.direct_axis(position) for position in indices.values()]
    if x.op is not Op.DOT or None in targets:
        return None
    taken = x.axes.union(x.over, filter(None, targets))
    twins = {axis: fresh(axis, taken) for axis in x.over if axis in targets}
    moved = {**indices, **{axis: build.iota(twin) for axis, twin in twins.items()}}
    left, right = (index(arg, moved) for arg in x.args)
    return build.dot(left, right, [twins.get(axis, axis) for axis in x.over], x.attr)


def term_by_term(kind: str, x: Node, over: Axes) -> Node:
    picks = (build.unflatten(build.const(number, "int64"), over) for number in range(volume(over)))
    terms = (index(x, pick, always_push=True) for pick in picks)
    return functools.reduce(functools.partial(build.apply, COMBINES[kind]), terms)


def lower(node: Node, spreader: Spreader, names: Names) -> Node | None:
    match node.op:
        case Op.GATHER:
            return index(node.args[0], build.unflatten(node.args[1], node.over))
        case Op.RESHAPE:
            return index(node.args[0], build.unflatten(build.iota(*node.into), node.over))
        case Op.WINDOW:
            (over,), (into,) = node.over, node.into
            moved = index(node.args[0], {over: build.clamp(build.add(build.iota(into), node.attr), node.over)})
            return build.where(build.inside_window(over, into, node.attr), moved, 0)
        case Op.REDUCE if node.attr == "unrolled":
            return term_by_term(node.attr, node.args[0], node.over)
        case Op.REDUCE if node.attr in COMBINES and windows.is_stencil(node):
            return build.apply(Op.STOP, term_by_term(node.attr, node.args[0], node.over), attr="stencil")
        case Op.REDUCE if single := {axis: build.const(0, "int64") for axis in node.over if axis.size == 1}:
            return build.reduce(node.attr, index(node.args[0], single, always_push=True), set(node.over) - set(single))
        case Op.SCATTER:
            return _scatter(node, spreader, names)
        case Op.GROUPED_DOT | Op.GROUPED_OUTER:
            return _sorted_groups(node, names)
        case Op.ARGSORT if not node.holes and volume(node.over, run_time=2**31) > tuning.LONGEST_SORTED:
            return _library_sort(node, names)
    return None


def _scatter(node: Node, spreader: Spreader, names: Names) -> Node:
    (x, ids), into, kind = node.args, node.into, node.attr
    across = () if node.holes else spreader.across(node.over, node.axes.difference(into))
    within = tuple(axis for axis in node.over if axis not in across)
    entries, targets = (volume(axes, run_time=2**31) for axes in (within, into))
    carries_rows = bool(x.axes - ids.axes)  # each id moves a whole row, which shares one comparison
    if across and (
        targets > (tuning.SHORT_AXIS if carries_rows else tuning.WIDEST_HISTOGRAM) or set(across) & set(into)
    ):
        return _gathered(node, spreader, names) or _sorted_scatter(node, names)
    if not carries_rows and tuning.scatters_through_shared(entries, targets):
        row = build.scatter(x, ids, within, into, kind)  # stays a SCATTER, which goes through shared memory
    elif entries <= tuning.SHORT_AXIS:
        picks = [build.unflatten(build.const(number, "int64"), within) for number in range(entries)]
        terms = (build.scatter(index(x, pick), index(ids, pick), (), into, kind) for pick in picks)
        row = functools.reduce(functools.partial(build.apply, Op.ADD if kind == "sum" else Op.MAXIMUM), terms)
    elif node.holes:
        twins = {axis: fresh(axis, node.axes.union(within)) for axis in within}
        x, ids = (index(arg, {axis: build.iota(twin) for axis, twin in twins.items()}) for arg in (x, ids))
        row = build.reduce(kind, build.scatter(x, ids, (), into, kind), twins.values())
    else:
        return _gathered(node, spreader, names) or _sorted_scatter(node, names)
    return build.reduce(kind, row, across)


def _gathered(scatter: Node, spreader: Spreader, names: Names) -> Node | None:
    found = None if scatter.holes else windows.sources(scatter)
    if found is None:
        return None
    kind, term = scatter.attr, index(scatter.args[0], found.indices, always_push=True)
    total = build.reduce(kind, build.where(found.exists, term, build.identity(kind, term.dtype)), found.taps)
    return (total.op is Op.REDUCE and lower(total, spreader, names)) or total


def _sort(keys: Node, entries: Axes, targets: Axes, names: Names) -> tuple[Node, ...]:
    """The entries in the order of their keys, and where each target's run begins and ends in that order."""
    total = volume(entries) if all(axis.static for axis in entries) else " * ".join(str(axis.size) for axis in entries)
    order = make(Op.SORT, (keys,), "int64", targets, entries, (Axis("entry", total, Kind.ENTRIES),), (0, 2**62))
    begin, end = build.runs(order)
    names.update({keys: "keys", order: "order", begin: "begin", end: "end"})
    return order, begin, end


def _sorted_groups(node: Node, names: Names) -> Node:
    """Gives a grouped product the sort's results in place of its ids. An entry that does not count is listed as -1."""
    a, b, keys, *counted = node.args
    order, begin, end = _sort(keys, node.attr.entries, node.attr.groups, names)
    if counted:
        order = build.where(index(counted[0], build.unflatten(order, node.attr.entries), always_push=True), order, -1)
        names.setdefault(order, "counted_order")
    return build.rebuild(node, (a, b, order, begin, end))


def _sorted_scatter(node: Node, names: Names) -> Node:
    """Sorts the ids, then lets each target add up its own entries in their order: no atomics, and the same bits."""
    (x, ids), over, into = node.args, node.over, node.into
    batch, every = ordered(ids.axes.difference(over)), ordered(ids.axes)
    keys = build.add(build.mul(build.iota(*batch), build.size(into)), ids)
    order, begin, end = _sort(keys, every, batch + into, names)
    (entry,), total = order.into, order.into[0].size

    def at(position: Node) -> Node:
        place = build.lookup(order, {entry: position})
        names.setdefault(place, "entry")
        return place

    def entries(position: Node) -> Node:
        return index(x, {axis: i for axis, i in build.unflatten(at(position), every).items() if axis in over})

    def reduced(term: Node, count: Node, member: Axis) -> Node:
        names.setdefault(count, f"n_{readable(member.name)}s")
        arguments = (term, count)
        return make(Op.SEGMENT_SUM, arguments, x.dtype, node.attr, (member,), (), x.bounds and dtypes.INT64)

    def pieces(terms: Callable[[Node], Node], count: int, length: int, member: Axis, word: str) -> tuple[Node, Axis]:
        """The sum of each `count` terms, which are `length` entries, if those all have one target."""
        piece = Axis(word, ceiling(total, length), Kind.ENTRIES)
        start, last = build.mul(build.iota(piece), length), build.sub(build.size(every), 1)
        stop = build.add(start, length - 1)
        ends = (index(keys, build.unflatten(at(build.apply(Op.MINIMUM, i, last)), every)) for i in (start, stop))
        uniform = build.all_of([build.equal(*ends), build.apply(Op.LE, stop, last)])
        first = build.mul(build.iota(piece), count)
        sums = reduced(terms(build.add(first, build.iota(member))), build.where(uniform, count, 0, "int64"), member)
        name({start: f"{word}_start", stop: f"{word}_last", uniform: "one_target", sums: f"{word}_sum"})
        return sums, piece

    def name(words: Mapping[Node, str]) -> None:
        names.update({value: word for value, word in words.items() if value.args and value not in names})

    # One target may have most of the entries. So the sorted entries are cut into pieces, and each piece that lies
    # within one target's run is added up first; then the same again with the pieces. A target adds what is left over
    # at the two ends of its run on each level.
    terms: Callable[[Node], Node] = entries
    member, done, parts = Axis("member", f"{total}", Kind.ENTRIES), 1, []
    for length, word in zip(tuning.SEGMENT_PIECES, ("piece", "long_piece")):
        if batch or (entry.static and entry.length <= 4 * length):
            break
        count = length // done
        first = build.apply(Op.FLOORDIV, build.add(begin, count - 1), count)
        whole = build.apply(Op.MAXIMUM, build.sub(build.apply(Op.FLOORDIV, end, count), first), 0)
        head, skipped = build.sub(build.mul(first, count), begin), build.mul(whole, count)
        loose = build.apply(Op.MINIMUM, build.sub(build.sub(end, begin), skipped), 2 * count - 2)
        place = build.add(build.iota(member), begin)
        place = build.add(place, build.where(build.less(build.iota(member), head), 0, skipped))
        parts.append(reduced(terms(place), loose, member))
        name({first: f"first_{word}", head: f"n_before_{word}s", skipped: f"n_in_{word}s", whole: f"n_{word}s"})
        name({parts[-1]: f"loose_{readable(member.name).removeprefix('own_')}s"})
        sums, piece = pieces(terms, count, length, member._replace(name=f"{word}_term"), word)
        terms = functools.partial(_element, sums, piece)
        member, done = Axis(f"own_{word}", str(piece.size), Kind.ENTRIES), length
        begin, end = first, build.add(first, whole)
    parts.append(
        reduced(terms(build.add(begin, build.iota(member))), whole if parts else build.sub(end, begin), member)
    )
    name({parts[-1]: "whole_pieces"} if len(parts) > 1 else {})
    return functools.reduce(functools.partial(build.apply, Op.ADD if node.attr == "sum" else Op.MAXIMUM), parts)


def _element(x: Node, axis: Axis, position: Node) -> Node:
    return build.lookup(x, {axis: position})


def _library_sort(node: Node, names: Names) -> Node:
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
