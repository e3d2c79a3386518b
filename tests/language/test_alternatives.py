"""A parameter with several tensor annotations, of which its rank or a flag picks one."""

from typing import Annotated

import numpy as np
import pytest

import opgen as og

Matrix = Annotated[og.Float, "row column"]
Either = Matrix | Annotated[og.Float, "column row", og.when(transposed=True)]
X = np.arange(6.0).reshape(2, 3)


@og.op
def offset(x: Either, by: Annotated[og.Float, "row"] | Matrix, transposed: og.Comptime[bool] = False) -> Either:
    return x + by


@pytest.fixture(autouse=True)
def reference():
    with og.config(backend="reference"):
        yield


def test_rank_and_flag_pick_in_a_call_in_a_signature_and_inline():
    @og.op
    def outer(x: Matrix) -> Matrix:
        return offset(x, x) + offset(x, og.sum(x, "column"), transposed=True)

    np.testing.assert_array_equal(offset(X, X[:, 0]), X + X[:, :1])
    np.testing.assert_array_equal(offset(X.T, X, True), 2 * X.T)
    np.testing.assert_array_equal(outer(X), 3 * X + X.sum(1, keepdims=True))
    shapes = [b.shape for b in offset.specialize(by="f32[2, 3]", transposed=True).plan.forward.inputs]
    assert shapes == [("column", "row"), ("row", "column")]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Matrix | Annotated[og.Float, "column row"], "must differ in rank or in og.when"),
        (Matrix | Annotated[og.Int, "row"], "need one dtype"),
        (Annotated[og.Float, "row", og.when(flag=True)], "Add one with none"),
        (Matrix | Annotated[og.Float, "row", og.when(flags=True)], "no flag. Did you mean 'flag'"),
    ],
)
def test_alternatives_that_cannot_be_told_apart_are_refused(annotation, message):
    def spec(x: annotation, flag: og.Comptime[bool]) -> Matrix: ...

    with pytest.raises(og.SpecError, match=message):
        og.op(spec)
