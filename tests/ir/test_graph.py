import dataclasses
import math

import numpy as np
import pytest
from graphs import Rows, function_of, program_of

import opgen as og
from opgen.ir import build, dtypes, plan
from opgen.ir.evaluate import Evaluator, Value
from opgen.ir.graph import verify
from opgen.ir.nodes import Axis, Op, walk
from opgen.ir.printer import listing

N = Axis("n", 5)


@og.op
def centred(x: Rows) -> Rows:
    mean = og.mean(x, "n")
    return x - mean


def test_constants_are_keyed_by_type_and_bits():
    constants = [(1, "int64"), (1.0, "float32"), (1.0, "float64"), (True, "bool"), (0.0, "float32"), (-0.0, "float32")]
    assert len({build.const(*constant) for constant in constants}) == len(constants)
    assert build.const(math.nan, "float32") is build.const(math.nan, "float32")


def test_folding_keeps_nan():
    x = build.tensor("x", "float32", [N], "float32")
    nodes = [build.mul(x, 0), build.sub(x, x), build.div(x, x), build.cast(build.equal(x, x), "float32")]
    values = Evaluator({"x": Value(np.full(5, np.nan), (N,))}, {}, {})(nodes)
    assert [np.isnan(value.array).all() for value in values[:3]] == [True] * 3
    assert not values[3].array.any()


@pytest.mark.parametrize("op", [Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.MOD, Op.MAXIMUM, Op.MINIMUM])
@pytest.mark.parametrize("kinds", [("int8", "int8"), ("int8", "uint8"), ("uint8", "uint8"), ("uint8", "int8")])
def test_integer_bounds_hold_for_every_value(op, kinds):
    axes = Axis("a", 256), Axis("b", 256)
    every = {a.name: Value(np.arange(256) + dtypes.int_range(kind)[0], (a,)) for a, kind in zip(axes, kinds)}
    node = build.apply(op, *(build.tensor(a.name, kind, [a], "float32") for a, kind in zip(axes, kinds)))
    ((values, _),) = Evaluator(every, {}, {})([node])
    assert node.bounds[0] <= values.min() and values.max() <= node.bounds[1]


def test_a_deep_graph_needs_no_recursion():
    x = build.tensor("x", "float32", [N], "float32")
    for _ in range(5000):
        x = build.apply(Op.TANH, x)
    assert len(walk([x])) == 5001


def test_the_listing_uses_the_specs_names():
    text = listing(function_of(centred, np.ones((2, 5), np.float32)).graph)
    assert "graph centred(x: float32[..., n=5])" in text
    assert "mean: float32[...] = " in text and "x - mean" in text


def test_the_verifier_refuses_a_broken_graph():
    graph = function_of(centred, np.ones((2, 5), np.float32)).graph
    stranger = build.tensor("y", "float32", [], "float32")
    with pytest.raises(AssertionError, match="not an input"):
        verify(dataclasses.replace(graph, values=(stranger,)))
    with pytest.raises(AssertionError, match="lacks an axis"):
        verify(dataclasses.replace(graph, values=(build.cast(build.iota(Axis("m", 3)), "float32"),)))


def test_a_program_survives_json_and_a_later_format_is_refused():
    program = program_of(centred, np.ones((2, 5), np.float32))
    assert plan.Program.from_json(program.to_json()) == program
    later = program.to_json().replace(f'"format":{plan.FORMAT}', f'"format":{plan.FORMAT + 1}', 1)
    with pytest.raises(og.BackendError, match="Upgrade opgen"):
        plan.Program.from_json(later)
