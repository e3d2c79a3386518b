"""Calling an op: its derivatives, its targets, what recompiles, and where it runs."""

import concurrent.futures
import dataclasses
import warnings
from typing import Annotated

import cupy
import numpy as np
import pytest
import standin
from graphs import PerRow, Rows, function_of

import opgen as og
from opgen.interop.numpy import ADAPTER
from opgen.ir.transforms import Batch, Vjp

Vector = Annotated[og.Float, "n"]
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((5, 72)), RNG.standard_normal(72)


@og.op
def both(x: Rows, w: Vector, b: Vector | None = None, gain: float = 1.0) -> tuple[Rows, PerRow]:
    scaled = x * og.rsqrt(og.mean(x * x, "n")) * w * gain
    return scaled if b is None else scaled + og.stop_gradient(b), og.logsumexp(x, "n")


def by_hand(x, w, gain=1.0):
    return x / np.sqrt((x * x).mean(-1, keepdims=True)) * w * gain, np.log(np.exp(x).sum(-1))


def slope(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def test_a_gradient_is_none_where_no_cotangent_reaches_it():
    (y, total), pullback = both.vjp(X, W, W)
    assert pullback((y, total))["b"] is None
    found = pullback((None, total))
    assert found["w"] is None and found["b"] is None
    np.testing.assert_allclose(found["x"], total[:, None] * np.exp(X - total[:, None]), atol=1e-13)
    assert pullback((None, None)) == {"x": None, "w": None, "b": None}


def test_a_gradient_that_is_not_asked_for_is_not_computed(launches):
    x, w = cupy.asarray(X), cupy.asarray(W)
    (y, _), pullback = both.vjp(x, w, wrt=["x"])
    assert list(pullback((y, None))) == ["x"] and len(launches) == 2


@pytest.mark.parametrize(
    ("wrt", "message"), [(["xx"], "Did you mean 'x'"), (["gain"], "'gain', which has no gradient")]
)
def test_a_wrong_wrt_is_refused(wrt, message):
    with pytest.raises(og.ArgumentError, match=message):
        both.vjp(X, W, wrt=wrt)


def test_a_wrong_cotangent_is_refused():
    (y, total), pullback = both.vjp(X, W)
    with pytest.raises(og.ArgumentError, match="2 outputs"):
        pullback(y)
    with pytest.raises(og.ArgumentError, match=r"must be float64 of shape \(5,\), not float32"):
        pullback((y, total.astype(np.float32)))


def test_an_output_may_be_overwritten_before_the_pullback():
    (y, total), pullback = both.vjp(X, W)
    before = pullback((X, None))
    y[...], total[...] = np.nan, np.nan
    np.testing.assert_array_equal(pullback((X, None))["x"], before["x"])


def test_jvp_matches_differences():
    tx, tw = RNG.standard_normal(X.shape), RNG.standard_normal(W.shape)
    _, tangents = both.jvp(X, W, tangents={"x": tx, "w": tw})
    for number, tangent in enumerate(tangents):
        expected = slope(lambda t, n=number: by_hand(X + t * tx, W + t * tw)[n], 0.0, 1.0)
        np.testing.assert_allclose(tangent, expected, atol=1e-7)


def test_the_backward_is_an_op_with_a_backward_of_its_own():
    backward = function_of(both, X, W).transformed(Vjp((0,), (0,)))
    dy, ddx, direction = RNG.standard_normal((3, *X.shape))
    (second,) = backward.transformed(Vjp((0,), (0,))).run(ADAPTER, [X, W, dy, ddx], [1.0])
    expected = slope(lambda x: (backward.run(ADAPTER, [x, W, dy], [1.0])[0] * ddx).sum(), X, direction)
    np.testing.assert_allclose((second * direction).sum(), expected, rtol=1e-7)


def test_a_batched_backward_keeps_each_samples_weight_gradient():
    backward = function_of(both, X, W).transformed(Vjp((1,), (0,)))
    xs = RNG.standard_normal((3, *X.shape))
    (found,) = backward.transformed(Batch((0,))).run(ADAPTER, [xs, W, X], [1.0])
    np.testing.assert_allclose(found, (by_hand(xs, 1.0)[0] * X).sum(1), atol=1e-13)


def test_an_inlined_op_binds_axes_by_name_and_is_not_rounded():
    @og.op
    def tiny(x: Rows) -> Rows:
        return x * 2.0**-30

    @og.op
    def restored(x: Annotated[og.Float, "n other"]) -> Annotated[og.Float, "other n"]:
        return tiny(x) * 2.0**30

    x = X.astype(np.float16)
    np.testing.assert_array_equal(restored(x), x.T)


def test_value_and_grad_differentiates_the_first_output():
    @og.op
    def loss(x: Rows) -> tuple[Annotated[og.Float, ""], PerRow]:
        return og.sum(x * x, (..., "n")), og.sum(x, "n")

    (value, _), gradients = og.value_and_grad(loss)(X)
    np.testing.assert_allclose(value, (X * X).sum())
    np.testing.assert_allclose(gradients["x"], 2 * X)
    with pytest.raises(og.ArgumentError, match=r"one number.*\(5, 72\)"):
        og.value_and_grad(both)(X, W)


@pytest.mark.parametrize("sanitize", [False, True])
def test_into_writes_targets_of_any_layout_and_an_input_where_that_is_safe(sanitize):
    y, total = by_hand(X, W)
    with og.config(sanitize=sanitize):
        strided = np.zeros((72, 5)).T
        assert both.into(strided, None)(X, W)[0] is strided
        np.testing.assert_allclose(strided, y, atol=1e-14)
        x = X.copy()
        np.testing.assert_allclose(both.into(x, None)(x, W)[1], total)
        np.testing.assert_allclose(x, y, atol=1e-14)


@pytest.mark.parametrize("shape", [(5, 72), (3, 1001), (1, 8)])
def test_the_sanitizer_passes_idle_threads_that_read_what_others_overwrite(shape):
    x, w = RNG.standard_normal(shape), RNG.standard_normal(shape[1])
    expected = both(x, w)[0]
    with og.config(sanitize=True):
        np.testing.assert_array_equal(both.into(x, None)(x, w)[0], expected)


def test_the_sanitizer_finds_a_race_between_a_target_and_an_input(monkeypatch):
    @og.op
    def advanced(x: Rows) -> Rows:
        return og.shift(x, "n", -1)

    x = X.copy()
    with og.config(sanitize=True):
        advanced(x)
        runner = advanced._bind([x], {})[1].function.plain_runner(None)
        faulty = dataclasses.replace(runner.whole, unsafe_in_place=())  # a compiler's fault
        monkeypatch.setattr(runner, "program", dataclasses.replace(runner.program, forward=faulty))
        monkeypatch.setattr(runner, "whole", faulty)
        with pytest.raises(og.CheckError, match="racing"):
            advanced.into(x)(x)


def test_into_refuses_what_would_lose_data():
    @og.op
    def delayed(x: Rows) -> Rows:
        return og.shift(x, "n", 1)

    x = np.concatenate([X, X])
    for op, targets, args in [(delayed, [x[:5]], [x[:5]]), (both, [x[1:6], None], [x[:5], W])]:
        with pytest.raises(og.ArgumentError, match="shares memory with x"):
            op.into(*targets)(*args)
    with pytest.raises(og.ArgumentError, match="read-only or broadcast"):
        delayed.into(np.broadcast_to(W, X.shape))(X)
    np.testing.assert_array_equal(x[:5], X)


def test_a_new_batch_rank_scalar_or_dynamic_size_compiles_nothing():
    @og.op(dynamic=["n"])
    def total(x: Rows, gain: float) -> PerRow:
        return og.sum(x, "n") * gain

    total(X, 1.0)
    before = og.cache_info().compiles
    for shape, gain in [((7, 72), 2), ((2, 3, 1500), np.float32(0.5)), ((1,), np.array(3.0)), ((0, 4), 1), ((4, 0), 1)]:
        x = RNG.standard_normal(shape)
        np.testing.assert_allclose(total(x, gain), x.sum(-1) * gain, atol=1e-12)
    assert og.cache_info().compiles == before


def test_many_sizes_of_one_axis_warn_once_and_name_it():
    @og.op
    def total(x: Rows) -> PerRow:
        return og.sum(x, "n")

    with og.config(backend="reference"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(1, 20):
            total(np.ones(size))
    (warning,) = caught
    assert "8 sizes of axis 'n'" in str(warning.message) and "dynamic=['n']" in str(warning.message)
    assert warning.filename == __file__


def test_threads_share_an_op():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda gain: both(X[:, :40], W[:40], None, gain)[0], range(16)))
    np.testing.assert_allclose(results, [by_hand(X[:, :40], W[:40], gain)[0] for gain in range(16)], atol=1e-13)


def test_a_launch_uses_the_arrays_device_and_the_callers_stream(launches):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        stream, x, w = cupy.cuda.Stream(non_blocking=True), cupy.asarray(X), cupy.asarray(W)
        stream.use()
    try:
        y, _ = both(x, w, gain=3.0)
    finally:
        with cupy.cuda.Device(last):
            stream.synchronize()
            cupy.cuda.Stream.null.use()
    assert [(launch.device, launch.stream) for launch in launches] == [(last, stream.ptr)]
    assert y.device.id == last and cupy.cuda.runtime.getDevice() == 0
    np.testing.assert_allclose(standin.to_host(y), by_hand(X, W, 3.0)[0], atol=1e-13)


def test_a_scalar_on_the_device_is_read_by_the_kernel():
    y, _ = both(cupy.asarray(X), cupy.asarray(W), gain=cupy.asarray(np.float32(3)))
    np.testing.assert_allclose(standin.to_host(y), by_hand(X, W, 3.0)[0], atol=1e-13)


def test_a_scatter_across_rows_runs_on_the_device():
    @og.op
    def lookup(table: Annotated[og.Float, "word n"], ids: Annotated[og.Int, "..."]) -> Rows:
        return og.gather(table, "word", ids)

    ids, expected = np.array([70, 3, 70, 99, 70]), np.zeros((100, 72))
    np.add.at(expected, ids, X)
    _, pullback = lookup.vjp(cupy.asarray(expected), cupy.asarray(ids))
    np.testing.assert_array_equal(standin.to_host(pullback(cupy.asarray(X))["table"]), expected)


def test_parts_of_a_row_that_one_thread_holds_may_swap_in_place():
    @og.op
    def swapped(x: Rows) -> Rows:
        first, second = og.unstack(og.split(x, "n", pair=2, half=None), "pair")
        return og.merge(og.stack([second, first], "pair"), ("pair", "half"), "n")

    x = X.copy()
    np.testing.assert_array_equal(swapped.into(x)(x), np.roll(X, 36, 1))
