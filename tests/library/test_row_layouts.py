"""A row's bits do not depend on its batch, its position, its address or the library that holds it."""

from typing import Annotated

import numpy as np
import pytest
import standin
from library.against_torch import assert_close, assert_same_bits, misaligned
from library.row_cases import each_case
from numpy.lib.stride_tricks import as_strided

import opgen as og
from opgen.specs.activations import glu
from opgen.specs.losses import cross_entropy

TOTALS = "cross_entropy, mean"  # its output has no rows


def batch(case):
    arrays = case.arrays(277 if case.width < 1024 else 13)
    return arrays, case.cotangents(arrays)


def with_rows(case, arrays, cotangents, change):
    """The case's results after `change` to every array that has rows."""
    arrays = {name: change(array) if name in case.rowwise else array for name, array in arrays.items()}
    return case.run(arrays, [dy if dy is None or not dy.ndim else change(dy) for dy in cotangents])


def flat(outputs, grads):
    return [*outputs, *grads.values()]


@each_case(TOTALS)
def test_any_batch_and_position(case):
    arrays, cotangents = batch(case)
    outputs, grads = case.run(arrays, cotangents)
    for rows in ([5], [12, 3, 0, 3, 7], slice(None, None, -1), slice(1, None, 3)):
        some_outputs, some_grads = with_rows(case, arrays, cotangents, lambda array, rows=rows: array[rows])
        for got, want in zip(some_outputs, outputs):
            assert_same_bits(got, want[rows])
        for name in grads.keys() & case.rowwise:
            assert_same_bits(some_grads[name], grads[name][rows])


@each_case()
def test_any_alignment(case):
    arrays, cotangents = batch(case)
    moved = {name: misaligned(array) for name, array in arrays.items()}
    results = case.run(moved, [dy if dy is None else misaligned(dy) for dy in cotangents])
    for got, want in zip(flat(*results), flat(*case.run(arrays, cotangents)), strict=True):
        assert_same_bits(got, want)


@each_case()
def test_nothing_changes_an_argument_or_a_cotangent(case):
    arrays, cotangents = batch(case)
    given = [*arrays.values(), *(dy for dy in cotangents if dy is not None)]
    before = [array.copy() for array in given]
    case.run(arrays, cotangents)
    for array, original in zip(given, before):
        assert_same_bits(array, original)


def far_apart(array):
    """`array` with 2^31 + 64 elements from each row to the next. Memory that is never touched costs nothing."""
    step = 2**31 + 64
    memory = np.zeros((len(array) - 1) * step + array[0].size, array.dtype)
    view = as_strided(memory, array.shape, (step * array.itemsize, *array.strides[1:]))
    view[...] = array
    return view


@each_case()
def test_offsets_past_two_to_the_31(case):
    arrays = case.arrays(2)
    cotangents = case.cotangents(arrays)
    results = with_rows(case, arrays, cotangents, lambda array: far_apart(array) if array.itemsize == 2 else array)
    for got, want in zip(flat(*results), flat(*case.run(arrays, cotangents)), strict=True):
        assert_same_bits(got, want)


def test_glu_on_rows_whose_offsets_pass_two_to_the_32():
    gate, up = (far_apart(np.float16(values)[:, None].repeat(32768, 1)) for values in ([0, -1, 1], [5, 3, 2]))
    with og.config(sanitize=True):
        y = glu(gate, up)
    assert_close(y, np.array([[0], [-0.806824], [1.462117]]).repeat(32768, 1))


@each_case()
def test_cupy_arrays(case, launches):
    cupy = pytest.importorskip("cupy")
    arrays = case.arrays(3)
    cotangents = case.cotangents(arrays)
    on_device = {name: cupy.asarray(array) for name, array in arrays.items()}
    results = flat(*case.run(on_device, [dy if dy is None else cupy.asarray(dy) for dy in cotangents]))
    assert 2 <= len(launches) <= sum(case.launches)
    for got, want in zip(results, flat(*case.run(arrays, cotangents)), strict=True):
        assert isinstance(got, cupy.ndarray)
        if standin.active():
            assert_same_bits(standin.to_host(got), want)
        else:  # a GPU's approximate instructions have other bits, and both sides are rounded
            spacing = np.spacing(np.abs(want)).astype(np.float64) / np.finfo(np.float32).eps
            assert_close(standin.to_host(got), want.astype(np.float64), terms=spacing / 32)


@og.op
def total(x: Annotated[og.Float, "... feature"]) -> Annotated[og.WideFloat, ""]:
    return og.sum(x, (..., "feature"))


@pytest.mark.parametrize("shape", [(2**25,), (2**22, 8)], ids=["along a row", "across rows"])
def test_a_sum_of_two_to_the_25_ones_is_exact(shape):
    """Past 2^24, adding 1 to a float32 changes nothing."""
    assert total(np.ones(shape, np.float32)) == 2**25


def test_a_mean_over_many_rows_does_not_drift():
    logits, labels = np.zeros((2**18, 3), np.float32), np.zeros(2**18, np.int64)
    assert_close(cross_entropy(logits, labels), np.log(3))
