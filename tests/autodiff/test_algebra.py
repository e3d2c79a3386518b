"""The derived backward reaches the forms that people write by hand, and keeps NaN out of branches not taken."""

import cProfile
import pstats
from typing import Annotated

import numpy as np
import pytest
from graphs import PerRow, Rows, differentiated, function_of, reductions

import opgen as og
from opgen import compiler
from opgen.ir.nodes import Op, walk
from opgen.specs.norms import layer_norm, rms_norm
from opgen.specs.router import router_weights

Mask = Annotated[og.Bool, "... n"]
X = np.random.default_rng(0).standard_normal((3, 8))
IDS = np.zeros((3, 2), int)
BACKENDS = pytest.mark.parametrize("backend", ["sim", "reference"])


def gradient(op, *args, backend="sim"):
    with og.config(backend=backend):
        y, pullback = op.vjp(*args)
        return pullback(np.ones_like(y))


def new_reductions(op, *args, axis, **kwargs):
    forward, backward = differentiated(op, *args, **kwargs)
    return [node for node in reductions(backward.values[:1], axis) if node not in forward.nodes()]


@og.op
def softmax(x: Rows) -> Rows:
    return og.softmax(x, "n")


def test_softmax_and_rms_norm_need_one_new_sum():
    assert len(new_reductions(softmax, X, axis="n")) == 1
    assert len(new_reductions(rms_norm, X, X[0], axis="feature")) == 1


def test_layer_norm_needs_two_sums_that_do_not_wait_for_each_other():
    first, second = new_reductions(layer_norm, X, X[0], X[0], axis="feature")
    assert first not in walk([second]) and second not in walk([first])


@pytest.mark.parametrize("softmax", [True, False])
def test_renormalizing_cancels_every_sum_over_the_experts(softmax):
    forward, backward = differentiated(router_weights, X, IDS, softmax=softmax, renormalize=True)
    assert reductions(forward.values + backward.values, "expert") == []


def test_a_gathered_softmax_sums_only_its_slots_in_the_backward():
    assert new_reductions(router_weights, X, IDS, axis="expert") == []
    assert len(new_reductions(router_weights, X, IDS, axis="slot")) == 1


def test_a_quotient_that_may_be_negative_is_not_made_a_softmax():
    @og.op
    def shares(x: Rows) -> Rows:
        return og.tanh(x) / og.sum(og.tanh(x), "n")

    assert Op.EXP not in {node.op for node in differentiated(shares, X)[0].nodes()}


def test_a_requirement_is_not_assumed_where_rows_mix():
    @og.op
    def shifted(x: Annotated[og.Float, "n"]) -> Annotated[og.Float, "n"]:
        og.require(x > 0)
        return og.shift(og.where(x > 0, x, 7), "n", 1)

    np.testing.assert_array_equal(shifted(np.array([1.0, -1.0, 2.0])), [0, np.nan, 7])


@BACKENDS
def test_a_branch_not_taken_passes_no_nan(backend):
    @og.op
    def root(x: PerRow) -> PerRow:
        return og.where(x > 0, og.sqrt(x), x)

    assert gradient(root, np.float32([-1, -4, 4]), backend=backend)["x"].tolist() == [1, 1, 0.25]


@BACKENDS
def test_a_fully_masked_row_stays_out_of_every_gradient(backend):
    @og.op
    def masked(x: Rows, w: Annotated[og.Float, "n"], keep: Mask) -> Rows:
        return og.where(keep, w * og.sqrt(og.sum(og.where(keep, x, 0), "n")), 0)

    keep = np.array([[True, False], [False, False]])
    found = gradient(masked, np.array([[4.0, np.nan], [np.nan, np.nan]]), np.array([3.0, 5.0]), keep, backend=backend)
    assert found["x"].tolist() == [[0.75, 0], [0, 0]] and found["w"].tolist() == [2, 0]


@BACKENDS
def test_what_a_gather_does_not_select_passes_no_nan(backend):
    @og.op
    def picked(x: Annotated[og.Float, "m n"], ids: Annotated[og.Int, "k"]) -> Annotated[og.Float, "k"]:
        return og.gather(og.sqrt(og.sum(x, "n")), "m", ids)

    found = gradient(picked, np.array([[1.0, 3.0], [0.0, 0.0], [-1.0, -1.0]]), np.array([0, 0]), backend=backend)
    assert found["x"].tolist() == [[0.5, 0.5], [0, 0], [0, 0]]


def test_factors_that_cancel_leave_no_zero_over_zero():
    @og.op
    def square_over(x: PerRow) -> PerRow:
        return x * x * x / x

    assert gradient(square_over, np.float32([0, 3]))["x"].tolist() == [0, 6]


def test_reassociating_does_not_overflow():
    @og.op
    def ratios(x: PerRow, w: PerRow, b: PerRow, c: PerRow) -> PerRow:
        return og.tanh((x / w) * (b / c))

    found = gradient(ratios, *[np.float32([1e25])] * 4)
    slope = (1 - np.tanh(1) ** 2) / 1e25
    np.testing.assert_allclose(np.concatenate(list(found.values())), [slope, -slope, slope, -slope], rtol=1e-5)


@pytest.mark.parametrize("width", [3, 40])
def test_the_gradient_of_a_product_does_not_divide(width):
    @og.op
    def product(x: Rows) -> PerRow:
        return og.prod(x, "n")

    x = np.ones((2, width))
    x[:, :3] = [[2, 0, 3], [0, 0, 3]]
    expected = np.zeros_like(x)
    expected[0, 1] = 6
    np.testing.assert_array_equal(gradient(product, x)["x"], expected)


def residual_chain(depth):
    @og.op
    def chain(x: Rows, w: Annotated[og.Float, "n"]) -> Rows:
        for _ in range(depth):
            x = x + og.relu(x * w) * og.rsqrt(og.mean(x * x, "n") + 1)
        return x

    return function_of(chain, X, X[0])


def test_the_work_of_compiling_grows_linearly():
    def calls(function):
        with cProfile.Profile() as profile:
            compiler.compile_program(function.graph, function.variant())
        return pstats.Stats(profile).total_calls

    small, large = residual_chain(4), residual_chain(40)
    assert len(small.graph.nodes()) <= 50 and len(large.graph.nodes()) >= 400
    calls(small)  # loads the templates
    assert calls(large) < 20 * calls(small)
