"""Float8 as inputs, outputs and in `cast`, against a search of each format's own values."""

import math
from typing import Annotated

import cupy
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import ptx
import pytest
import torch

import opgen as og

Vector = Annotated[og.Float, "n"]
E4M3, E5M2 = Annotated[og.Float8E4M3, "n"], Annotated[og.Float8E5M2, "n"]
FORMATS = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
CODES = np.arange(256, dtype=np.uint8)


@og.op
def narrowed(x: Vector) -> tuple[E4M3, E5M2, Vector, Vector]:
    return x, x, og.cast(x, og.Float8E4M3), og.cast(x, "float8_e5m2")


@og.op
def widened(a: E4M3, b: E5M2, gain: Annotated[og.Float, ""]) -> tuple[Vector, Vector]:
    return a * gain, b * gain


def magnitudes(dtype):
    values = CODES[:128].view(dtype).astype(float)
    return values[np.isfinite(values)]


def nearest(x, dtype):
    """A tie goes to the even code."""
    table = magnitudes(dtype)
    distances = np.abs(np.minimum(np.abs(x), table[-1])[:, None] - table)
    winners = distances == distances.min(1, keepdims=True)
    found = np.copysign(table[np.argmax(winners * (2 - np.arange(len(table)) % 2), 1)], x)
    return np.where(np.isfinite(x), found, x if dtype is ml_dtypes.float8_e5m2 else math.nan)


def assert_same(found, expected):
    found, expected = np.asarray(found).astype(float), np.asarray(expected).astype(float)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("backend", ["sim", "reference", "sm_90"])  # whose PTX has an instruction for it
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_value_every_tie_and_their_neighbours(dtype, backend):
    points = np.concatenate([part for t in map(magnitudes, FORMATS) for part in (t, (t[1:] + t[:-1]) / 2)])
    points = np.append(points, [464, 61440, 1e30, np.finfo(dtype).max / 2, math.inf, math.nan]).astype(dtype)
    x = np.concatenate([points, np.nextafter(points, dtype(math.inf)), np.nextafter(points, dtype(-math.inf))])
    x = np.concatenate([x, -x])
    with ptx.executing(backend) if backend == "sm_90" else og.config(backend=backend):
        results = narrowed(x)
    assert [result.dtype for result in results] == [*FORMATS, dtype, dtype]
    for result, stored in zip(results, FORMATS * 2):
        assert_same(result, nearest(x.astype(float), stored))


@pytest.mark.parametrize("backend", ["sim", "reference"])
@pytest.mark.parametrize("start", [0, 1])
def test_every_code_is_read(backend, start):
    given = [CODES.view(dtype)[start:] for dtype in FORMATS]
    with og.config(backend=backend, sanitize=True):
        for found, stored in zip(widened(*given, np.float32(1)), given):
            assert_same(found, stored)


def test_gradients_pass_a_cast_and_stop_at_an_array():
    x = np.float32([0.3, 1000])
    _, pullback = narrowed.vjp(x)
    assert pullback((None, None, x, x))["x"].tolist() == (2 * x).tolist()
    _, pullback = widened.vjp(*narrowed(x)[:2], np.float32(2))
    assert pullback((np.ones(2, np.float32), None)) == {"gain": 448.3125}


def test_a_product_with_float8_weights():
    @og.op
    def project(x: Annotated[og.Float, "row n"], w: Annotated[og.Float8E4M3, "m n"]) -> Annotated[og.Float, "row m"]:
        return og.dot(x, w, "n")

    x, w = np.float32(np.arange(40).reshape(5, 8)), CODES[40:88].view(FORMATS[0]).reshape(6, 8)
    for place in (np.asarray, lambda a: cupy.asarray(a.view([(a.dtype.name, "uint8")]) if a.itemsize == 1 else a)):
        y, pullback = project.vjp(place(x), place(w))
        assert y.tolist() == (x @ w.astype(float).T).tolist()
        assert pullback(place(np.ones((5, 6), np.float32)))["x"][0].tolist() == w.astype(float).sum(0).tolist()


def test_a_failed_requirement_gives_nan():
    @og.op
    def positive(x: Vector) -> E4M3:
        og.require(x > 0)
        return x

    assert_same(positive(np.float32([2, -2])), [2, math.nan])


def test_a_float_parameter_takes_no_float8():
    with pytest.raises(og.ArgumentError, match="x has dtype float8_e5m2, and must be float16"):
        narrowed(CODES.view(ml_dtypes.float8_e5m2))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")])
def test_pytorch(wrap):
    def there_and_back(x, gain):
        a, b, rounded, _ = narrowed(x)
        return a, b, widened(a, b, gain)[0] + rounded

    x, gain = torch.tensor([0.3, -17.0, 1e6], requires_grad=True), torch.tensor(2.0, requires_grad=True)
    a, b, y = wrap(there_and_back)(x, gain)
    assert (a.dtype, b.dtype, a.requires_grad) == (torch.float8_e4m3fn, torch.float8_e5m2, False)
    assert a.float().tolist() == [0.3125, -16, 448] and b.float().tolist() == [0.3125, -16, 57344]
    y.sum().backward()
    assert x.grad.tolist() == [1, 1, 1] and gain.grad == 432.3125


def test_jax():
    def loss(x, gain):
        a, b, rounded, _ = narrowed(x)
        return jnp.sum(widened(a, b, gain)[0] + rounded), a

    (dx, dgain), a = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(jnp.array([0.3, -17.0, 1e6]), jnp.array(2.0))
    assert a.dtype == jnp.float8_e4m3fn and a.astype(float).tolist() == [0.3125, -16, 448]
    assert dx.tolist() == [1, 1, 1] and dgain == 432.3125


def test_cupy():
    a, b, _, _ = narrowed(cupy.asarray(np.float32([0.3, -17, 1e6])))
    assert widened(a, b, cupy.asarray(np.float32(1)))[1].get().tolist() == [0.3125, -16, 57344]
    assert widened(a[::2], b[::2], cupy.asarray(np.float32(1)))[0].get().tolist() == [0.3125, 448]


def test_check_and_nvrtc_with_and_without_the_instruction():
    for op in (narrowed, widened):
        og.check(op)
        assert op.specialize().compile("sm_80") and op.specialize().compile("sm_90")
