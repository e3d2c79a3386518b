"""Specs at the corners of the language: scalars as results, inlining, custom gradients, empty sums and long chains."""

from typing import Annotated

import numpy as np
import pytest
from graphs import PerRow, Rows

import opgen as og

Vector = Annotated[og.Float, "n"]
Number = Annotated[og.Float, ""]
ONES = np.ones(4, np.float32)


@pytest.fixture(params=["sim", "reference"], autouse=True)
def backend(request):
    with og.config(backend=request.param, sanitize=True):
        yield


def test_scalars_alone_give_outputs_of_any_dtype():
    @og.op
    def of_scalars(a: float) -> tuple[Annotated[og.Bool, ""], Annotated[og.Float64, ""], Annotated[og.Float64, ""]]:
        return a > 0, a * 10, a - og.cast(a, "float32")

    assert [y.item() for y in of_scalars(0.01)] == [True, 0.01 * 10, 0.01 - float(np.float32(0.01))]
    assert [of_scalars(big)[1] for big in (10**20, -(10**30), 10**20)] == [1e21, -1e31, 1e21]


def test_a_constant_output_may_be_half_precision():
    @og.op
    def constant(x: Vector) -> Vector:
        return og.full(1.5, "n")

    assert constant(np.ones(3, np.float16)).tolist() == [1.5] * 3


def test_a_union_of_outputs_takes_the_option_of_the_values_kind():
    @og.op
    def best(x: Rows, *, ids: og.Comptime[bool]) -> PerRow | Annotated[og.Int, "..."]:
        return og.argmax(x, "n") if ids else og.max(x, "n")

    assert [best(ONES, ids=ids).dtype for ids in (True, False)] == [np.int64, np.float32]


def test_axes_may_be_spelled_as_in_an_annotation():
    @og.op
    def totals(x: Rows) -> tuple[Number, Number]:
        return og.sum(x, "... n"), og.sum(og.full(2.0, "... n"), (..., "n"))

    assert totals(np.ones((3, 4))) == (12, 24)


def test_clip_passes_on_a_bound_that_is_nan():
    @og.op
    def clipped(x: Vector, low: float) -> Vector:
        return og.clip(x, low, 3.0)

    assert np.isnan(clipped(ONES, np.nan)).all() and clipped(ONES, 2).tolist() == [2] * 4


def test_a_sum_of_no_rows_is_zero_whatever_it_would_add():
    @og.op
    def total(x: Rows, bias: Vector) -> Vector:
        return og.sum(og.full(bias, ...), ...)

    assert total(np.zeros((0, 2)), np.array([np.inf, 1])).tolist() == [0, 0]


def test_an_inlined_op_takes_its_arguments_as_a_call_does():
    @og.op
    def ranked(
        x: Vector, gain: float, *, k: og.Comptime[int], twice: og.Comptime[bool], c: og.Comptime[float]
    ) -> Number:
        values, _ = og.top_k(x, "n", k, "slot")
        return og.sum(values * (og.arange("slot") + 1), "slot") * (gain * gain) * c * (2 if twice else 1)

    @og.op
    def outer(x: Vector) -> Number:
        n = og.size("n")
        return ranked(x, 10**10, k=2, twice=n > 2, c=n**-0.5) + ranked(x, 10**10, k=3, twice=n > 9, c=1.0)

    np.testing.assert_allclose(outer(ONES), 9e20, rtol=1e-6)


@og.custom_gradient
def unit_gradient(a, b):
    def pullback(dy):
        scale = og.rsqrt(dy[0] ** 2 + dy[1] ** 2)
        return dy[0] * scale, dy[1] * scale

    return (a, b), pullback


def test_a_custom_pullback_gets_all_of_its_cotangents_at_once():
    @og.op
    def both(a: Vector, b: Vector) -> tuple[Vector, Vector]:
        return unit_gradient(a, b)

    _, pullback = both.vjp(ONES, ONES)
    np.testing.assert_allclose(list(pullback((3 * ONES, 4 * ONES)).values()), [0.6 * ONES, 0.8 * ONES], rtol=1e-6)
    np.testing.assert_allclose(list(pullback((None, 4 * ONES)).values()), [0 * ONES, ONES], rtol=1e-6)


def test_it_does_so_inside_a_step_too():
    @og.op
    def steps(a: Vector, b: Vector) -> tuple[Number, Number]:
        return og.scan(lambda c, x: (unit_gradient(c[0] + x[0], c[1] + x[1]), None), (0.0, 0.0), (a, b), "n")[0]

    np.testing.assert_allclose(list(steps.vjp(ONES, ONES)[1]((3, 4)).values()), [0.6 * ONES, 0.8 * ONES], rtol=1e-6)


@pytest.mark.parametrize("length", [0, 2])
def test_a_scans_length_may_be_a_constant(length):
    @og.op
    def doubling(x: Vector) -> tuple[Number, Vector]:
        return og.scan(lambda c, v: (2 * c * v, c), 1.0, x, "n", lengths=length)

    last, ys = doubling(ONES)
    assert last == 2**length and ys.tolist() == [1, 2][:length] + [0] * (4 - length)


def test_a_masked_sequence_or_tail_passes_no_nan_back_through_a_scan():
    @og.op
    def products(x: Rows, w: Number, keep: Annotated[og.Bool, "... n"]) -> tuple[PerRow, Rows]:
        last, every = og.scan(lambda c, v: (c * v * w,) * 2, w, x, "n")
        return og.where(og.all(keep, "n"), last, 0), og.where(keep, every, 0)

    x = np.array([[1, 2], [3, np.nan], [np.nan, np.nan]])
    _, pullback = products.vjp(x, np.array(1.0), ~np.isnan(x))
    of_last, of_every = pullback((np.ones(3), None)), pullback((None, np.ones((3, 2))))
    assert of_last["x"].tolist() == [[2, 1], [0, 0], [0, 0]] and of_last["w"] == 6
    assert of_every["x"].tolist() == [[3, 1], [1, 0], [0, 0]] and of_every["w"] == 2 + 6 + 6


def test_a_scatter_of_many_entries_keeps_a_stacked_axis():
    @og.op
    def binned(
        x: Vector, ids: Annotated[og.Int, "n"], bins: Annotated[og.Float, "bin"]
    ) -> Annotated[og.Float, "pair bin"]:
        pair = og.stack([x, -x], "pair")
        return og.scatter_add(pair, ids + og.arange("pair", of=pair), "n", "bin")

    x, ids = np.arange(300.0), np.arange(300) % 3
    sums = np.bincount(ids, x).tolist()
    assert binned(x, ids, np.ones(4)).tolist() == [[*sums, 0], [0, *(-total for total in sums)]]


def test_a_chain_of_a_thousand_nodes_has_its_gradient():
    @og.op
    def chain(x: Vector) -> Vector:
        for _ in range(330):
            x = 1.01 * og.sin(x) + 0.001
        return x

    x = y = np.linspace(0.25, 1, 4)
    slope = 1
    for _ in range(330):
        y, slope = 1.01 * np.sin(y) + 0.001, slope * 1.01 * np.cos(y)
    np.testing.assert_allclose(chain.vjp(x)[1](np.ones(4))["x"], slope, rtol=1e-9)


def test_one_strided_array_cannot_take_two_outputs():
    @og.op
    def pair(x: Vector) -> tuple[Vector, Vector]:
        return x, -x

    room = np.zeros(8, np.float32)
    with pytest.raises(og.ArgumentError, match="two targets share memory"):
        pair.into(room[::2], room[::2])(ONES)
    pair.into(room[::2], room[1::2])(ONES)
    assert room.tolist() == [1, -1] * 4


def test_a_custom_gradient_is_masked_before_it_is_summed():
    @og.custom_gradient
    def product(a, b):
        return a * b, lambda dy: (dy * b, dy * a)

    @og.op
    def masked(x: Rows, w: Number, lengths: Annotated[og.Int, "..."]) -> tuple[Rows, Rows]:
        padded = og.scan(lambda c, v: (c, product(v, w)), 0.0, x, "n", lengths)[1]
        return padded, og.where(og.isnan(x), 0, product(x, w))

    x = np.array([[1, 2, np.nan], [np.nan] * 3])
    _, pullback = masked.vjp(x, np.array(0.5), np.array([2, 0]))
    assert pullback((np.ones_like(x), None))["w"] == pullback((None, np.ones_like(x)))["w"] == 3


def test_a_requirement_follows_its_axis_through_a_rename():
    @og.op
    def root(x: Annotated[og.Float, "row"]) -> Annotated[og.Float, "row"]:
        og.require(x > 0)
        return og.sqrt(og.abs(x))

    @og.op
    def outer(x: Vector) -> Vector:
        return og.rename(root(og.rename(x, n="row")), row="n")

    np.testing.assert_array_equal(outer(np.array([-1.0, 4, -9, 16])), [np.nan, 2, np.nan, 4])


def test_a_size_can_be_looked_up_in_a_set_or_a_dict():
    @og.op
    def by_size(x: Vector) -> Vector:
        return x * {4: 2.0}.get(og.size("n"), 1.0) + (og.size("n") in {3, 4})

    assert [by_size(np.ones(n))[0] for n in (3, 4, 5)] == [2, 3, 1]


def test_a_long_stencil_compiles():
    @og.op
    def diffused(x: Vector) -> Vector:
        for _ in range(40):
            x = (og.shift(x, "n", 1) + og.shift(x, "n", -1)) / 2
        return x

    step = (np.eye(9, k=1) + np.eye(9, k=-1)) / 2
    np.testing.assert_allclose(diffused(np.arange(9.0)), np.linalg.matrix_power(step, 40) @ np.arange(9.0), rtol=1e-12)


def test_integers_wrap_around():
    Ints, Flags = Annotated[og.Int, "n"], Annotated[og.Bool, "n"]

    @og.op
    def signs(x: Ints) -> tuple[Flags, Flags, Flags, Flags]:
        return x * 6364136223846793005 < 0, x + 5 < x, x - 5 > x, (-x < 0) & (x < 0)

    values = [1, 2, 3, 2**63 - 1, -(2**63)]

    def wrapped(number):
        return (number + 2**63) % 2**64 - 2**63

    expected = [
        [wrapped(x * 6364136223846793005) < 0, wrapped(x + 5) < x, wrapped(x - 5) > x, wrapped(-x) < 0 > x]
        for x in values
    ]
    assert np.stack(signs(np.array(values)), 1).tolist() == expected


def test_a_thread_past_the_rows_end_does_not_divide_by_zero():
    @og.op
    def weighted(x: Rows) -> PerRow:
        return og.sum(x * (60 // (og.size("n") - og.arange("n"))), "n")

    assert weighted(np.ones((2, 37), np.float32)).tolist() == [sum(60 // left for left in range(1, 38))] * 2


def test_a_custom_gradient_sums_along_an_axis_that_folding_removes():
    @og.op
    def length(x: Annotated[og.Float, "n"], fill: Annotated[og.Float, ""]) -> Annotated[og.Float, ""]:
        return og.norm(og.where(og.arange("n") < 9, fill, x), "n")  # the mask folds once n has its size

    y, pullback = length.vjp(np.ones(4), np.array(3.0))
    assert y == 6 and pullback(np.array(1.0))["fill"] == 2


def test_a_large_k_from_an_axis_of_run_time_size():
    @og.op(dynamic=["n"])
    def best(x: Annotated[og.Float, "... n"]) -> Annotated[og.Float, "... slot"]:
        return og.top_k(x, "n", 20, "slot")[0]

    x = np.random.default_rng(0).standard_normal((3, 300), np.float32)
    assert np.array_equal(best(x), -np.sort(-x)[:, :20])
