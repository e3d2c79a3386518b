"""Dots on CuPy arrays, which go straight to cuBLAS, against NumPy in float64."""

from typing import Annotated

import cupy
import ml_dtypes
import numpy as np
import pytest

import opgen as og
from opgen.specs.dense import dense

RANDOM = np.random.default_rng(0)

# Each gives a batch of 2 matrices of the given size, out of a larger array.
LAYOUTS = {
    "rows": lambda a, m, n: a[:2, :m, :n],
    "columns": lambda a, m, n: a[1:3, 1 : n + 1, :m].transpose(0, 2, 1),
    "batch inside": lambda a, m, n: a[:m, :2, :n].transpose(1, 0, 2),
    "gaps": lambda a, m, n: a[:2, : 2 * m : 2, : 2 * n : 2],
    "reversed": lambda a, m, n: a[:2, :m, :n][::-1, ::-1],
    "one matrix": lambda a, m, n: np.broadcast_to(a[0, :m, :n], (2, m, n)),
    "one row": lambda a, m, n: np.broadcast_to(a[:2, :1, :n], (2, m, n)),
}


def product(left, right, dtype):
    @og.op
    def multiply(
        a: Annotated[og.Float, "batch row inner"], b: Annotated[og.Float, "batch inner column"]
    ) -> Annotated[og.WideFloat, "batch row column"]:
        return og.dot(a, b, "inner")

    result = multiply(left, right).get()
    assert result.dtype == dtype
    return result


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("sizes", [(3, 2, 5), (1, 4, 2), (2, 1, 3), (3, 4, 1), (2, 0, 3)], ids=str)
def test_operands_of_any_strides(layout, sizes):
    (m, k, n), host = sizes, RANDOM.normal(size=(5, 12, 12))
    left, right = (layout(cupy.asarray(host), *shape) for shape in ((m, k), (k, n)))
    np.testing.assert_allclose(product(left, right, np.float64), layout(host, m, k) @ layout(host, k, n), atol=1e-12)


@pytest.mark.parametrize(
    "dtypes",
    [(np.float32,) * 2, (np.float16,) * 2, (ml_dtypes.bfloat16,) * 2, (ml_dtypes.bfloat16, np.float32)],
    ids=str,
)
def test_products_have_the_accuracy_of_float32(dtypes):
    left, right = (RANDOM.normal(size=(1, 64, 64)).astype(dtype) for dtype in dtypes)
    found = product(cupy.asarray(left), cupy.asarray(right), np.float32)
    np.testing.assert_allclose(
        found, left.astype(np.float64) @ right.astype(np.float64), atol=2e-5
    )  # TF32 errs by 1e-2


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_dense_layer_both_ways(dtype):
    x, weight, cotangent = (RANDOM.normal(size=shape).astype(dtype) for shape in ((2, 5, 7), (3, 7), (2, 5, 3)))
    y, pullback = dense.vjp(cupy.asarray(x), cupy.asarray(weight))
    grads = pullback(cupy.asarray(cotangent))
    x, weight, cotangent = (array.astype(np.float64) for array in (x, weight, cotangent))
    expected = x @ weight.T, cotangent @ weight, np.einsum("bto,bti->oi", cotangent, x)
    for ours, theirs in zip((y, grads["x"], grads["weight"]), expected):
        np.testing.assert_allclose(ours.get().astype(np.float64), theirs, rtol=ml_dtypes.finfo(dtype).eps, atol=1e-5)


def test_a_scatter_across_rows_sorts_on_the_device():
    @og.op
    def embed(
        table: Annotated[og.Float, "word dim"], ids: Annotated[og.Int, "token"]
    ) -> Annotated[og.Float, "token dim"]:
        return og.gather(table, "word", ids)

    ids, cotangent, expected = RANDOM.integers(300, size=90), RANDOM.normal(size=(90, 8)), np.zeros((300, 8))
    assert "sort" in str(embed.specialize(table=expected, ids=ids).plan)
    _, pullback = embed.vjp(cupy.asarray(expected), cupy.asarray(ids))
    np.add.at(expected, ids, cotangent)
    np.testing.assert_allclose(pullback(cupy.asarray(cotangent))["table"].get(), expected, atol=1e-12)
