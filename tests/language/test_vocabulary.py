"""Each word of the vocabulary against PyTorch in float64 or a Python loop, on the kernels and on the reference."""

import math
from typing import Annotated

import numpy as np
import pytest
import torch
from graphs import PerRow, Rows
from torch.nn import functional

import opgen as og

Ints = Annotated[og.Int, "... n"]
Table = Annotated[og.Float, "... n word"]
RNG = np.random.default_rng(0)

ANYWHERE = {name: getattr(torch, name) for name in ("exp", "exp2", "expm1", "tanh", "sigmoid", "erf", "sin", "cos")}
ANYWHERE |= {name: getattr(torch, name) for name in ("relu", "abs", "sign", "floor", "ceil", "round")}
ANYWHERE |= {"log_sigmoid": functional.logsigmoid, "softplus": functional.softplus}
ANYWHERE |= {"silu": functional.silu, "gelu": functional.gelu}
POSITIVE = {name: getattr(torch, name) for name in ("log", "log2", "log1p", "sqrt", "rsqrt")}
BINARY = [
    (og.maximum, torch.maximum),
    (og.minimum, torch.minimum),
    (lambda a, b: a % b, torch.remainder),
    (lambda a, b: a // b, lambda a, b: torch.floor(a / b)),
    (lambda a, b: og.abs(a) ** b, lambda a, b: a.abs() ** b),
    (lambda a, b: a**3 - b**-2, lambda a, b: a**3 - b**-2),
    (lambda a, b: og.clip(a, -0.5, 0.7) / b, lambda a, b: a.clamp(-0.5, 0.7) / b),
]


@pytest.fixture(params=["sim", "reference"], autouse=True)
def backend(request):
    with og.config(backend=request.param, sanitize=True):
        yield


@og.op
def words(a: Rows, b: Rows) -> Table:
    results = [getattr(og, name)(a) for name in ANYWHERE] + [getattr(og, name)(og.abs(a)) for name in POSITIVE]
    return og.stack(results + [ours(a, b) for ours, _ in BINARY], "word")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_pointwise_values_and_gradients(dtype, tolerance):
    a, b = (RNG.uniform(0.3, 3, (2, 3, 7)) * RNG.choice([-1, 1], (2, 3, 7))).astype(dtype)
    ta, tb = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (a, b))
    results = [f(ta) for f in ANYWHERE.values()] + [f(ta.abs()) for f in POSITIVE.values()]
    expected = torch.stack(results + [theirs(ta, tb) for _, theirs in BINARY], -1)
    y, pullback = words.vjp(a, b)
    np.testing.assert_allclose(y, expected.detach(), rtol=tolerance, atol=tolerance)
    for word in range(y.shape[-1]):
        one = np.broadcast_to(np.arange(y.shape[-1]) == word, y.shape).astype(dtype)
        wanted = torch.autograd.grad(expected, (ta, tb), torch.tensor(one).double(), retain_graph=True)
        np.testing.assert_allclose(list(pullback(one).values()), np.array(wanted), rtol=tolerance, atol=tolerance)


def test_kinks_ties_and_saturation():
    @og.op
    def edges(x: Rows) -> tuple[PerRow, Table]:
        return og.max(x, "n"), og.stack(
            [og.abs(x), og.relu(x), og.maximum(x, 3), og.softplus(x), og.sigmoid(x)], "word"
        )

    (_, y), pullback = edges.vjp(np.float32([[3, 3, 1], [0, 90, -100]]))
    assert pullback((np.ones(2, np.float32), None))["x"].tolist() == [[0.5, 0.5, 0], [0, 1, 0]]
    slopes = [pullback((None, np.ones_like(y) * (np.arange(5) == word)))["x"] for word in range(5)]
    assert slopes[0][1, 0] == slopes[1][1, 0] == 0 and slopes[2][0].tolist() == [0.5, 0.5, 0]
    assert (y[1, 1, 3], slopes[3][1, 1]) == (90, 1) and 0 <= slopes[4][1, 2] < 4e-44


def test_nan_propagates_through_extrema_and_ranks_highest():
    @og.op
    def extrema(x: Rows) -> tuple[Annotated[og.Float, "... word"], Annotated[og.Int, "... word"]]:
        floats = [og.max(x, "n"), og.min(x, "n"), og.sum(og.maximum(x, 9), "n"), og.sum(og.minimum(0, x), "n")]
        counts = [og.sum(og.isnan(x), "n"), og.sum(og.isfinite(x), "n")]
        return og.stack(floats, "word"), og.stack([og.argmax(x, "n"), og.argmin(x, "n"), *counts], "word")

    floats, ints = extrema(np.array([[1, math.inf, math.nan, math.nan], [2, -1, 2, -1]]))
    np.testing.assert_array_equal(floats, [[math.nan] * 4, [2, -1, 36, -2]])
    assert ints.tolist() == [[2, 2, 2, 1], [0, 1, 0, 4]]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integers_are_64_bit_with_pythons_division(dtype):
    @og.op
    def arithmetic(a: Ints, b: Ints) -> Annotated[og.Int, "... n word"]:
        return og.stack([a // b, a % b, a * b * 2**33, -a, a & b, a | ~b, og.abs(a), og.cast(a * 3, "int8")], "word")

    pairs = [(7, 2), (-7, 2), (7, -2), (-7, -2), (-128, -1), (127, 127)]
    expected = [[a // b, a % b, a * b * 2**33, -a, a & b, a | ~b, abs(a), (a * 3 + 128) % 256 - 128] for a, b in pairs]
    assert arithmetic(*np.array(pairs, dtype).T).tolist() == expected


def test_cast_rounds_and_passes_the_gradient_and_scalars_are_float64():
    @og.op
    def rounded(x: PerRow, big: float) -> PerRow:
        return og.cast(x, "bfloat16") * ((big + 1) - big)

    y, pullback = rounded.vjp(np.float32([1.001, 257]), 1e12)
    assert y.tolist() == [1, 256] and pullback(y)["x"].tolist() == [1, 256]


@pytest.mark.parametrize(("width", "slots"), [(4, 2), (9, 5), (200, 40), (200, 700), (5000, 3), (5000, 30)])
def test_gather_fills_and_repeated_ids_accumulate(width, slots):
    @og.op
    def pick(x: Rows, ids: Annotated[og.Int, "... slot"]) -> Annotated[og.Float, "... slot"]:
        return og.gather(x, "n", ids, fill=-5)

    x, dy = RNG.standard_normal((3, width)), RNG.standard_normal((3, slots))
    ids = RNG.integers(0, min(width, 50), (3, slots)) * (width // 50 or 1)
    ids[:, 0] = -1, width, 2**32 + 1
    y, dx = np.full((3, slots), -5.0), np.zeros_like(x)
    for row, slot in np.argwhere((ids >= 0) & (ids < width)):
        y[row, slot] = x[row, ids[row, slot]]
        dx[row, ids[row, slot]] += dy[row, slot]
    found, pullback = pick.vjp(x, ids)
    np.testing.assert_array_equal(found, y)
    np.testing.assert_allclose(pullback(dy)["x"], dx, atol=1e-13)


def test_ids_may_carry_the_gathered_axis():
    @og.op
    def permute(x: Rows, ids: Ints) -> Rows:
        return og.gather(og.softmax(x, "n"), "n", ids) * x

    x, ids = RNG.standard_normal((3, 20)), RNG.integers(0, 20, (3, 20))
    tx = torch.tensor(x, requires_grad=True)
    expected = tx.softmax(-1).gather(-1, torch.tensor(ids)) * tx
    y, pullback = permute.vjp(x, ids)
    np.testing.assert_allclose(y, expected.detach(), atol=1e-14)
    np.testing.assert_allclose(pullback(x)["x"], torch.autograd.grad(expected, tx, tx)[0], atol=1e-14)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int64"])
@pytest.mark.parametrize(("width", "k"), [(70, 20), (20_000, 3), (67, 4), (96, 8), (128, 8), (192, 5), (600, 33)])
def test_top_k_is_a_stable_descending_sort_with_nan_first(dtype, width, k):
    kind = og.Int if "int" in dtype else og.Float

    @og.op
    def best(x: Annotated[kind, "... n"]) -> Annotated[og.Int, "... k"]:
        return og.top_k(x, "n", k, "k")[1]

    x = RNG.integers(-9, 1, (3, width)).astype(dtype)
    if kind is og.Float:
        x[0, [5, 66]], x[1], x[2, ::2] = [-math.nan, math.nan], -math.inf, -0.0
    order = [
        sorted(range(width), key=lambda i: (row[i] == row[i], -row[i] if row[i] == row[i] else 0)) for row in x.tolist()
    ]
    assert best(x).tolist() == [row[:k] for row in order]


def test_axes_move_as_numpy_moves_them():
    @og.op
    def shuffle(x: Rows) -> tuple[Annotated[og.Float, "... m"], Annotated[og.Float, "... joined"]]:
        transposed = og.merge(og.split(x, "n", a=3, b=None), ("b", "a"), "m")
        return transposed, og.concat(
            [og.slice(x, "n", -4, None, "part"), og.rename(og.shift(x, "n", 2, 9), n="part")], "part", "joined"
        )

    x = np.arange(24.0).reshape(2, 12)
    transposed, joined = shuffle(x)
    np.testing.assert_array_equal(transposed, x.reshape(2, 3, 4).swapaxes(1, 2).reshape(2, 12))
    np.testing.assert_array_equal(joined, np.concatenate([x[:, -4:], np.full((2, 2), 9), x[:, :-2]], 1))


def test_a_failed_requirement_spoils_its_row_and_every_sum_over_rows():
    @og.op
    def checked(x: Rows, w: Annotated[og.Float, "n"]) -> tuple[Rows, Annotated[og.Int, "..."]]:
        og.require(og.all(x > 0, "n"))
        return x * w, og.argmax(x, "n")

    (y, ids), pullback = checked.vjp(np.array([[1.0, 2.0], [3.0, -1.0]]), np.ones(2))
    gradients = pullback((np.ones((2, 2)), None))
    assert np.isnan(y).tolist() == np.isnan(gradients["x"]).tolist() == [[False, False], [True, True]]
    assert np.isnan(gradients["w"]).all() and ids.tolist() == [1, 0]


def test_idle_threads_do_not_divide_by_a_stored_integer_of_zero():
    @og.op
    def quotients(x: Ints, limits: Annotated[og.Int, "m n"]) -> Annotated[og.Int, "..."]:
        least = og.min(og.minimum(og.maximum(limits, 1), 9), "m")  # a kernel of its own, whose result is at least 1
        return og.sum(x // least, "n")

    x, limits = RNG.integers(0, 99, (3, 37)), RNG.integers(0, 9, (2, 37))
    assert quotients(x.astype(np.uint8), limits).tolist() == (x // np.clip(limits, 1, 9).min(0)).sum(1).tolist()
