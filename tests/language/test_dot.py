"""og.dot against einsum: every arrangement of axes, precision, empty sizes, masks and devices."""

from typing import Annotated

import cupy
import numpy as np
import pytest
import torch
from torch_twin import assert_close, assert_matches, padded

import opgen as og

SIZES = {"n": 2, "h": 3, "i": 5, "j": 7, "k": 33, "l": 4}


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def contraction(equation):
    """The op for an einsum of two operands."""
    left, right, result = equation.replace("->", ",").split(",")
    a_type, b_type, result_type = (Annotated[og.Float, " ".join(letters)] for letters in (left, right, result))

    @og.op
    def contract(a: a_type, b: b_type) -> result_type:
        return og.dot(a, b, tuple(letter for letter in left if letter not in result))

    return contract


def operands(equation, dtype="float64", **sizes):
    rng, sides = np.random.default_rng(0), equation.partition("->")[0].split(",")
    return [rng.standard_normal([(SIZES | sizes)[letter] for letter in side]).astype(dtype) for side in sides]


def in_torch(equation):
    return lambda a, b: torch.einsum(equation, a, b)


MATRICES, BATCHED = "ik,kj->ij", "nihk,njhk->nhij"
matmul = contraction(MATRICES)


@pytest.mark.parametrize("equation", [MATRICES, "ki,jk->ji", BATCHED, "kil,ljk->ij", "ik,k->i", "k,k->"])
def test_matches_einsum(equation):
    assert_matches(contraction(equation), in_torch(equation), *operands(equation))


@pytest.mark.parametrize("sizes", [{"i": 0}, {"j": 0}, {"k": 0}, {"i": 1, "j": 1}, {"k": 1}], ids=str)
def test_sizes_of_zero_and_one(sizes):
    assert_matches(matmul, in_torch(MATRICES), *operands(MATRICES, **sizes))


def test_operands_of_any_layout():
    a, b = operands(MATRICES, i=10, k=34)
    assert_matches(matmul, in_torch(MATRICES), a[::-2, 1:], np.broadcast_to(b[1:, :1], (33, 7)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2**-11), ("bfloat16", 2**-8)])
def test_half_precision_is_rounded_once(dtype, tolerance):
    y = assert_matches(matmul, in_torch(MATRICES), *operands(MATRICES, dtype, k=1024), tolerance=tolerance)
    assert y.dtype == dtype


@og.op
def scaled(a: Annotated[og.Float, "i k"], b: Annotated[og.Float, "k j"]) -> Annotated[og.Float, "i j"]:
    return og.dot(a, b, "k") / 1024


@pytest.mark.parametrize("place", [np.asarray, cupy.asarray], ids=["numpy", "cupy"])
def test_a_product_beyond_float16s_range_is_kept_for_the_work_after_it(place):
    y = scaled(place(np.full((2, 64), 256, np.float16)), place(np.full((64, 3), 256, np.float16)))
    np.testing.assert_array_equal(cupy.asnumpy(y), np.full((2, 3), 4096))


def test_integers_are_exact():
    @og.op
    def counts(a: Annotated[og.Int, "i k"], b: Annotated[og.Int, "k j"]) -> Annotated[og.Int, "i j"]:
        return og.dot(a, b, "k")

    a, b = np.arange(6).reshape(2, 3) + 2**54, np.arange(12, dtype=np.int8).reshape(3, 4)
    np.testing.assert_array_equal(counts(a, b), a @ b, strict=True)


def test_a_masked_row_of_nan_reaches_neither_gradient():
    @og.op
    def project(
        x: Annotated[og.Float, "batch time k"], w: Annotated[og.Float, "k j"], lengths: Annotated[og.Int, "batch"]
    ) -> Annotated[og.Float, "batch time j"]:
        return og.where(og.arange("time") < lengths, og.tanh(og.dot(x, w, "k")), 0)

    def project_in_torch(x, w, lengths):
        return torch.tanh(x @ w) * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]

    (x, w), lengths = operands("nik,kj->"), np.array([2, 4])
    assert_matches(project, project_in_torch, padded(x, lengths), w / 6, lengths)


@og.op
def attention(
    q: Annotated[og.Float, "... i k"], keys: Annotated[og.Float, "... j k"], v: Annotated[og.Float, "... j l"]
) -> Annotated[og.Float, "... i l"]:
    return og.dot(og.softmax(og.dot(q, keys, "k") * og.rsqrt(og.size("k")), "j"), v, "j")


@pytest.mark.parametrize("place", [np.asarray, cupy.asarray], ids=["numpy", "cupy"])
def test_batched_dots_around_a_softmax(place):
    arrays = operands("nhik,nhjk,nhjl->", "float32")
    y = assert_matches(
        attention, torch.nn.functional.scaled_dot_product_attention, *arrays, place=place, tolerance=1e-5
    )
    assert type(y) is type(place(arrays[0]))


def test_work_around_a_dot_is_one_kernel_on_each_side(launches):
    @og.op
    def layer(a: Annotated[og.Float, "i k"], b: Annotated[og.Float, "k j"]) -> Annotated[og.Float, "i j"]:
        return og.silu(og.dot(og.tanh(a) * 2 + 1, b, "k") + 1) * 3

    a, b = operands(MATRICES, "float32")
    y = layer(cupy.asarray(a), cupy.asarray(b))
    assert len(launches) == 2
    assert_close(y.get(), 3 * torch.nn.functional.silu(torch.tensor((np.tanh(a) * 2 + 1) @ b + 1)), 1e-5)


def test_batch_invariant_rows_have_the_same_bits_in_any_batch():
    a, b = operands(MATRICES, "float32", i=70, k=300, j=9)
    with og.config(batch_invariant=True):
        together = assert_matches(matmul, in_torch(MATRICES), a, b, tolerance=1e-5)
        for rows in (slice(0, 1), slice(69, 70), slice(3, 20), slice(None, None, -1)):
            assert matmul(a[rows], b).tobytes() == together[rows].tobytes()


def test_an_axis_that_one_side_lacks_is_refused():
    @og.op
    def mistaken(a: Annotated[og.Float, "i k"], b: Annotated[og.Float, "k j"]) -> Annotated[og.Float, "k j"]:
        return og.dot(a, b, "i")

    with pytest.raises(og.SpecError, match="no axis 'i'"):
        mistaken(*operands(MATRICES))
