"""Scans that threads share. Each iteration of the loop over time takes several tiles, and the carry passes along them.

A tile is what one warp holds if time is contiguous in memory, and else one thread's steps. The carry passes
from tile to tile in order, whichever threads hold them, so every placement of a kernel gives the same bits.
"""

from opgen.ir.nodes import Node, Op
from opgen.lower.arithmetic import type_of
from opgen.lower.builder import Array
from opgen.lower.expressions import Apply, Const, bits, integer
from opgen.lower.statements import Invoke
from opgen.lower.values import Values
from opgen.passes.tuning import WARP

_STEP_INSTRUCTIONS = {"decays": 6, "resets": 10, "increments": 12, "maxima": 10}


def prefix(node: Node, values: Values) -> Array:
    """One iteration's part of it. The carry lives just outside the loop."""
    code, (axis,), dtype, names = values.code, node.over, type_of(node), values.names_of(node)
    place, others, affine = code.places[axis], code.order(node.axes - {axis}), len(node.args) > 1
    with code.before_loop():
        first = (lambda element: values.at(node.args[2], element)) if affine else lambda _: Const(0, dtype)
        carry = code.start(("carry", *(f"{name}_carry" for name in names)), dtype, others, first)
    arrays = []
    neutrals = node.attr.idle[1] or 0, node.attr.idle[0]
    for arg, neutral, own in zip(node.args[:2], neutrals, (names, ("decay", *(f"{name}_decay" for name in names)))):
        arrays.append(array := code.declare(own, dtype, (*others, axis), Const(neutral, dtype)))
        with code.each(array.axes) as element, code.when(values.positions.within([axis], element)):
            code.assign(array.at(element), values.at(arg, element))
    lanes = place.mask % WARP if place.in_warps else 0
    tiles = place.mask & ~lanes  # the threads that hold other tiles
    slots = (
        [code.shared.scratch("tiles", dtype, (code.placement.block >> lanes.bit_count()) * len(arrays))]
        if tiles
        else []
    )
    layout = (place.vector, place.steps, bits(lanes), bits(tiles), Const(node.attr.reverse, "bool"))
    form = [node.attr.form.title()] * affine
    levels = lanes.bit_count() * (11 if affine else 3 + place.vector) + 10 * affine
    count = (
        place.steps * (place.vector * (_STEP_INSTRUCTIONS[node.attr.form] if affine else 3) + levels)
        + (5 if affine else 4) * 2 ** tiles.bit_count()
    )
    with code.each(others) as element:
        args = (*(array.registers(element) for array in arrays), carry.at(element), *slots)
        code.add(Invoke("affine_scan" if affine else "prefix_sum", args, (*layout, *form), count))
    return arrays[0]


def steps(node: Node, values: Values) -> Array:
    """The carry before each of a few steps that one thread takes."""
    code, (axis,), (b, a, start) = values.code, node.over, node.args
    others = code.order(node.axes - {axis})
    array = code.declare(values.names_of(node), type_of(node), (*others, axis))
    with code.each(others) as element:
        carry = code.declare(array.named("{}_carry"), array.type, (), values.at(start, element)).var
        with code.counting(axis.length) as number:
            now = {**element, axis: integer(axis.length - 1) - number if node.attr.reverse else number}
            code.assign(array.at(now), carry)
            decay, term = values.at(a, now), values.at(b, now)
            after = Apply(Op.ADD, (Apply(Op.MUL, (decay, carry), array.type), term), array.type)
            if node.attr.form == "increments":
                after = Apply(Op.ADD, (carry, after), array.type)
            if node.attr.form == "resets":
                after = Apply(Op.WHERE, (Apply(Op.EQ, (decay, Const(0, array.type)), "bool"), term, after), array.type)
            code.assign(carry, after)
    return array
