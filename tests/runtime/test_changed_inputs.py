"""A pullback whose inputs were changed in place after the forward."""

from typing import Annotated, NamedTuple

import autograd
import cupy
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import opgen as og

Flat = Annotated[og.Float, "..."]


class Affine(NamedTuple):
    gain: Flat
    shift: Flat


@og.op
def affine(x: Flat, by: Affine) -> Flat:
    return x * by.gain + by.shift


@og.op
def doubled(x: Flat, factor: float = 2.0) -> Flat:
    return x * factor


def in_inference_mode(array):
    with torch.inference_mode():
        return torch.tensor(array)


LIBRARIES = {"numpy": np.array, "cupy": cupy.asarray, "torch": torch.tensor, "inference": in_inference_mode}
WRITES = {
    "into": lambda array: doubled.into(array)(array),
    "optimizer": lambda array: og.optim.SGD(array, lr=0.5).step(array, doubled(array)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
def test_opgens_own_write_is_refused_only_where_a_gradient_needs_the_array(convert, write):
    x, gain, shift, ones = (convert(np.full(4, value)) for value in (3.0, 5.0, 7.0, 1.0))
    _, pullback = affine.vjp(x, Affine(gain, shift), wrt=["x"])
    write(x), write(shift)
    assert pullback(ones)["x"].tolist() == [5] * 4
    write(gain[1:3])
    with pytest.raises(og.ArgumentError, match=r"affine: by\.gain was changed in place"):
        pullback(ones)
    assert affine.vjp(x, Affine(gain, shift))[1](ones)["x"].tolist() == gain.tolist()


@pytest.mark.parametrize("convert", [np.array, cupy.asarray], ids=["numpy", "cupy"])
def test_a_write_to_a_neighbour_in_one_buffer_is_no_change(convert):
    x, other = convert(np.ones((2, 4)))
    _, pullback = affine.vjp(x, Affine(x, x))
    doubled.into(other)(other)
    assert pullback(other)["x"].tolist() == [2] * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones((2, 3)),
        lambda: np.ones((4, 6), ml_dtypes.bfloat16)[::-2, ::2].T,
        lambda: np.ones(()),
        lambda: torch.ones(2, 3),
        lambda: torch.ones(2, 3, requires_grad=True),
    ],
    ids=["numpy", "strided", "0-d", "torch", "recorded"],
)
def test_a_librarys_own_write_is_refused(make):
    x = make()
    y, pullback = affine.vjp(x, Affine(make(), make()))
    with torch.no_grad():
        x[(-1,) * x.ndim] = 2
    with pytest.raises(og.ArgumentError, match="x was changed in place"):
        pullback(y)


def test_a_scalar_on_a_device_is_an_input_too():
    x, factor = cupy.asarray(np.ones(4)), cupy.asarray(np.array(3.0))
    y, pullback = doubled.vjp(x, factor)
    doubled.into(factor)(factor)
    with pytest.raises(og.ArgumentError, match="factor was changed in place"):
        pullback(y)


def test_a_numpy_array_beside_a_frameworks_is_watched():
    gain = np.ones(4, np.float32)
    y, pullback = affine.vjp(jnp.ones(4), Affine(gain, gain))
    backward, z = autograd.make_vjp(lambda x: affine(x, Affine(gain, gain)))(np.ones(4, np.float32))
    gain += 1
    for call in (lambda: pullback(y), lambda: backward(z)):
        with pytest.raises(og.ArgumentError, match="gain was changed in place"):
            call()
