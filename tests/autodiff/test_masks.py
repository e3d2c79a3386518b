"""Neither NaN nor infinity gets past a mask, into an output or a gradient."""

from math import inf, nan
from typing import Annotated

import numpy as np
import pytest
import torch

import opgen as og
from opgen import generated as ops

Row = Annotated[og.Float, "... feature"]
Number = Annotated[og.Float, ""]


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("scaled", [lambda x, t: x / t, lambda x, t: x * t, lambda x, t: t * t * (x + 1)])
def test_masked_logits_leave_a_learned_scale_its_gradient(scaled):
    @og.op
    def tempered(x: Row, t: Number) -> Row:
        return og.softmax(scaled(x, t), "feature")

    _, pullback = tempered.vjp(f32([1, 2, -inf]), np.array(2, np.float32))
    t = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    torch.softmax(scaled(torch.tensor([1.0, 2], dtype=torch.float64), t), 0)[0].backward()
    np.testing.assert_allclose(pullback(f32([1, 0, 0]))["t"], t.grad, rtol=1e-5)


@pytest.mark.parametrize(("total", "slope"), [(og.cumsum, -2 * np.exp(-1)), (og.sum, 0)])
def test_a_learned_scale_keeps_its_gradient_through_a_sum_of_masked_logits(total, slope):
    @og.op
    def decays(x: Row, t: Number) -> Row:
        return og.exp(total(x * t, "feature")) * og.full(1.0, x.axes)

    _, pullback = decays.vjp(f32([-1, 0, -inf]), np.array(1, np.float32))
    np.testing.assert_allclose(pullback(f32([1, 1, 1]))["t"], slope, rtol=1e-6)


def test_a_mask_from_a_dots_own_result_keeps_nan_from_the_other_operand():
    @og.op
    def layer(x: Annotated[og.Float, "row a"], w: Annotated[og.Float, "a b"]) -> Annotated[og.Float, "row b"]:
        y = og.dot(x, w, "a")
        return og.where(og.isnan(y), 0, y)

    y, pullback = layer.vjp(f32([1, 2], [nan, 1], [3, 4]), f32([1, 0, 2], [0, 1, 2]))
    found = pullback(np.ones_like(y))
    assert found["w"].tolist() == [[4] * 3, [6] * 3] and found["x"].tolist() == [[3, 3], [0, 0], [3, 3]]


def test_a_mask_on_an_incoming_carry_shields_the_step_before():
    Steps = Annotated[og.Float, "time"]

    @og.op
    def restarting(x: Steps, restart: Annotated[og.Bool, "time"]) -> Number:
        def step(h, inputs):
            x, restart = inputs
            h = og.sqrt(x) * (1 + og.where(restart, 0, h))
            return h, h

        return og.scan(step, 0.0, (x, restart), "time")[0]

    y, pullback = restarting.vjp(f32(-1, 4, 9), np.array([False, True, False]))
    assert y == 9 and pullback(np.float32(1))["x"].tolist() == [0, 0.75, 0.5]


def test_an_id_that_a_gather_could_not_find_stays_out_of_range():
    Ids = Annotated[og.Int, "..."]

    @og.op
    def remapped(
        x: Annotated[og.Float, "new"], table: Annotated[og.Int, "old"], ids: Ids
    ) -> Annotated[og.Float, "..."]:
        return og.gather(x, "new", og.gather(table, "old", ids))

    np.testing.assert_array_equal(remapped(f32(5, 6, 7), np.array([2, 0]), np.array([0, 1, 2, -1])), [7, 5, nan, nan])


def test_logsumexp_of_infinity_gives_no_plausible_gradient():
    y, pullback = ops.logsumexp.vjp(f32([inf, 1], [-inf, -inf]))
    found = pullback(f32(1, 1))["x"]
    assert y.tolist() == [inf, -inf] and np.isnan(found[0, 0]) and not found[1].any()


def test_no_bias_gets_a_masked_expert_chosen():
    weights, ids = ops.route(f32(-inf, 0, 1, 0), f32(0.9, 0, 0, 0), k=1, renormalize=True)
    assert ids.tolist() == [2] and weights.tolist() == [1]


def test_a_token_stays_within_its_groups_though_experts_there_are_masked():
    bias = f32(0, 0, 0, 0, 0, 0, -inf, -inf)
    _, ids = ops.route(f32(0, 0, 0, 0, 5, 4, 3, 0), bias, k=3, groups=2, top_groups=1, softmax=False)
    assert ids.tolist() == [4, 5, 6]
