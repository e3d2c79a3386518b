"""Axes whose size an annotation, `static` or `og.axis` gives."""

from typing import Annotated, NamedTuple

import numpy as np
import pytest
from graphs import PerRow, Rows

import opgen as og

Points = Annotated[og.Float, "... xyz=3"]
X = np.arange(12.0).reshape(4, 3)


@og.op
def doubled(p: Points) -> Annotated[og.Float, "... xyz"]:
    return 2 * p


@og.op
def tinted(x: Annotated[og.Float, "... rgb"], gain: Annotated[og.Float, "rgb"]) -> Annotated[og.Float, "... rgb"]:
    return x * gain


@pytest.fixture
def reference():
    with og.config(backend="reference"):
        yield


def test_a_sized_axis_is_comptime_and_checked_at_each_call(reference):
    assert doubled.specialize().plan.forward.inputs[0].shape == ("...", 3)
    np.testing.assert_array_equal(doubled(X), 2 * X)
    with pytest.raises(og.ArgumentError, match="axis 'xyz' of doubled's p has size 4, but its annotation says 3"):
        doubled(X.T)
    with pytest.raises(og.ArgumentError, match="has size 2"):
        doubled.specialize(xyz=2)


def test_sizes_hold_in_structures_inlined_ops_and_outputs(reference):
    class Ray(NamedTuple):
        origin: Points

    @og.op
    def origin(ray: Ray) -> Annotated[og.Float, "... xyz"]:
        return ray.origin

    @og.op
    def outer(p: Annotated[og.Float, "... xyz"]) -> Annotated[og.Float, "... xyz"]:
        return doubled(p)

    @og.op
    def sized_output(p: Annotated[og.Float, "... xyz"]) -> Points:
        return p

    for op, wrap in ((origin, Ray), (outer, np.asarray), (sized_output, np.asarray)):
        assert op(wrap(X)).shape == (4, 3)
        with pytest.raises(og.ArgumentError, match=r"'xyz' .* has size 4, but its annotation says 3"):
            op(wrap(X.T))


def test_an_output_can_declare_its_own_axis(reference):
    @og.op
    def powers(x: PerRow) -> Annotated[og.Float, "... degree=3"]:
        return x ** og.cast(og.arange("degree"), "float32")

    assert powers(np.array([2.0, 3.0])).tolist() == [[1, 2, 4], [1, 3, 9]]


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ("n=x", {}, "a name and a whole number"),
        ("n=-1", {}, "a name and a whole number"),
        ("...=3", {}, "a name and a whole number"),
        ("n=2147483648", {}, r"under 2\^31"),
        ("m=4", {}, "'m' is given the sizes 4 and 2"),
        ("n=3", {"dynamic": ["n"]}, "dynamic, and is also given a size"),
        ("n", {"dynamic": ["n"], "static": ["n"]}, "dynamic, and is also static"),
        ("n", {"static": ["nn"]}, r"static names 'nn'.* Did you mean 'n'"),
    ],
)
def test_a_faulty_size_is_refused(axes, options, message):
    def spec(x: Annotated[og.Float, axes], y: Annotated[og.Float, "m=2"]) -> Annotated[og.Float, "m"]: ...

    with pytest.raises(og.SpecError, match=message):
        og.op(**options)(spec)


def test_static_puts_an_axis_in_the_signature():
    fixed = og.op(static=["rgb"])(tinted.__wrapped__)
    assert fixed.specialize(rgb=3).plan.forward.inputs[0].shape == ("...", 3)
    assert tinted.specialize(rgb=3).plan.forward.inputs[0].shape == ("...", "rgb")
    assert "run-time" not in str(fixed.specialize(rgb=3).plan).splitlines()[-1]


def test_a_size_for_a_run_time_axis_is_the_one_that_is_measured():
    s = tinted.specialize(rgb=3)
    assert 'rgb=3 stays a run-time size. To make it comptime, write "rgb=3"' in str(s.plan)
    assert s.profile(rows=64)[0].bytes_ideal == 4 * (2 * 64 * 3 + 3)
    assert s.profile(rows=64, rgb=5)[0].bytes_ideal == 4 * (2 * 64 * 5 + 5)
    assert tinted.specialize(x="f32[10, 3]").profile()[0].bytes_ideal == 4 * (2 * 10 * 3 + 3)


def test_a_declared_axis_serves_for_taps_and_for_steps():
    @og.op
    def smoothed_root(x: Rows, taps: og.Comptime[int]) -> Rows:
        tap = og.axis("tap", taps)
        smooth = og.mean(og.gather(x, "n", og.arange("n") - og.arange(tap), fill=1.0), tap)

        def newton(root, nothing):
            return (root + smooth / root) / 2, nothing

        return og.scan(newton, smooth, None, og.axis("step", 9))[0]

    root, pullback = smoothed_root.vjp(np.array([[7.0, 11, 21]]), 2)
    np.testing.assert_allclose(root, [[2, 3, 4]], rtol=1e-14)
    np.testing.assert_allclose(pullback(np.ones((1, 3)))["x"], [[1 / 8 + 1 / 12, 1 / 12 + 1 / 16, 1 / 16]], rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("n", 2, "has an axis 'n' already"), ("m", -1, "at least 0"), ("m", 1.5, "comptime integer"), ("a b", 2, "name")],
)
def test_a_faulty_axis_is_refused(name, size, message):
    @og.op
    def faulty(x: Rows) -> Rows:
        return x * og.size(og.axis(name, size))

    with pytest.raises(og.OpgenError, match=message):
        faulty(X)


def test_a_warp_shares_a_running_sum_along_a_sized_axis():
    @og.op
    def cumulative(x: Annotated[og.Float, "... n=300"]) -> Rows:
        return og.cumsum(x, "n")

    x = np.arange(900.0).reshape(3, 300)
    np.testing.assert_array_equal(cumulative(x), x.cumsum(1))
    assert "n: 32 threads" in str(cumulative.specialize().plan.forward)
