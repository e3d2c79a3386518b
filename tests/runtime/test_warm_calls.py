"""A warm call skips the general path, and still notices each thing that may change between two calls."""

import concurrent.futures
import enum
import gc
import weakref
from typing import Annotated

import cupy
import numpy as np
import pytest
import standin
from graphs import PerRow, Rows

import opgen as og
from opgen.runtime import binding, bound

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((6, 64)).astype(np.float32), RNG.standard_normal(64).astype(np.float32)
Vector = Annotated[og.Float, "n"]


def scaled(
    x: Rows, w: Vector | None = None, gain: float = 1.0, shift: int = 0, *, flip: og.Comptime[bool] = False
) -> Rows:
    y = (x - og.mean(x, "n")) * gain + shift
    y = y if w is None else y * w
    return -y if flip else y


def by_hand(x, w=None, gain=1.0, shift=0, *, flip=False):
    y = (x - x.mean(-1, keepdims=True)) * gain + shift
    return y * (1 if w is None else w) * (-1 if flip else 1)


def host(array):
    return standin.to_host(array) if isinstance(array, cupy.ndarray) else np.asarray(array)


def assert_close(found, expected):
    assert found.shape == expected.shape and found.dtype == expected.dtype
    np.testing.assert_allclose(host(found), expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def op():
    """An op that has seen no call."""
    return og.op(scaled)


@pytest.fixture(params=[np.array, cupy.array], ids=["numpy", "cupy"])
def put(request):
    return request.param


@pytest.fixture
def general(monkeypatch):
    """Grows each time that arguments are taken apart, or a plan is bound."""
    seen = []
    for cls in (binding.Arguments, bound.BoundPlan):

        def record(self, *args, start=cls.__init__, **kwargs):
            seen.append(type(self))
            start(self, *args, **kwargs)

        monkeypatch.setattr(cls, "__init__", record)
    return seen


@pytest.fixture
def warm(general):
    """Calls twice, and gives the second result. That call must not take the general path."""

    def call(function, *args, **kwargs):
        function(*args, **kwargs)
        general.clear()
        results = function(*args, **kwargs)
        assert not general
        return results

    return call


def test_a_warm_call_reads_new_arrays_into_a_new_output_and_counts_one_hit(op, put, warm):
    first, hits = warm(op, put(X), put(W)), og.cache_info().memory_hits
    second = op(put(X[::-1].copy()), put(2 * W))
    assert og.cache_info().memory_hits == hits + 1
    assert_close(first, by_hand(X, W))
    assert_close(second, by_hand(X[::-1], 2 * W))


def test_a_warm_call_launches_what_the_general_path_does(op, warm, launches):
    x, w, y = cupy.array(X), cupy.array(W), cupy.empty(X.shape, X.dtype)
    op.into(y)(x, w, 0.1, 3)
    z = warm(op, x, w, 0.1, 3)
    old, new = (array.data.ptr.to_bytes(8, "little") for array in (y, z))
    first, last = launches[0], launches[-1]
    assert (first.name, first.grid, first.block) == (last.name, last.grid, last.block)
    assert [new if argument == old else argument for argument in first.args] == list(last.args)


def test_it_notices_the_dtype(op, put, warm):
    warm(op, put(X))
    assert_close(warm(op, put(X.astype(np.float64))), by_hand(X.astype(np.float64)))
    with pytest.raises(og.ArgumentError, match="has dtype int32"):
        op(put(X.view(np.int32)))


def test_it_notices_the_shape(op, put, warm):
    for x in (X, X[:5], X.reshape(2, 3, 64), X.reshape(3, 2, 64), X[0], X):
        assert_close(warm(op, put(x), put(W)), by_hand(x, W))
    for _ in range(2):
        assert op(put(X[:0]), put(W)).shape == (0, 64)
    with pytest.raises(og.ArgumentError, match="They must agree"):
        op(put(X), put(W[:32]))


def test_it_notices_a_shape_that_was_changed_in_place(op, warm):
    x = cupy.array(X)
    warm(op, x)
    x.shape = (2, 3, 64)
    assert_close(op(x), by_hand(X.reshape(2, 3, 64)))


VIEWS = {
    "rows apart": lambda x: x[:, :3, :64],
    "batches apart": lambda x: x[:, 1:4, 64:],
    "reversed": lambda x: x[::-1, :3, :64],
    "every other": lambda x: x[:, :3, ::2],
    "one batch": lambda x: x[0, :, :64],
    "one batch, every other": lambda x: x[0, :, ::2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_it_notices_the_strides(op, put, warm, view):
    wide = RNG.standard_normal((2, 4, 128)).astype(np.float32)
    warm(op, put(view(wide).copy()))
    for _ in range(3):
        assert_close(op(view(put(wide))), by_hand(view(wide)))


@pytest.mark.parametrize("offsets", [(0, 1, 2, 4), (1, 0, 3)])
def test_it_notices_the_alignment(op, launches, offsets):
    flat = RNG.standard_normal(X.size + 4).astype(np.float32)
    on_device = cupy.array(flat)
    for offset in offsets:
        x = on_device[offset : offset + X.size].reshape(X.shape)
        for _ in range(2):
            assert_close(op(x), by_hand(host(x)))
            assert (x.data.ptr.to_bytes(8, "little") in launches[-1].args) == (offset % 4 == 0)


@pytest.mark.skipif(cupy.cuda.runtime.getDeviceCount() < 2, reason="needs two devices")
def test_it_notices_the_device(op, warm, launches):
    x, w = cupy.array(X), cupy.array(W)
    with cupy.cuda.Device(1):
        far = cupy.array(X), cupy.array(W)
    warm(op, x, w)
    y = warm(op, *far)
    assert (y.device.id, launches[-1].device, cupy.cuda.runtime.getDevice()) == (1, 1, 0)
    with cupy.cuda.Device(1):
        assert op(x, w).device.id == launches[-1].device == 0
    with pytest.raises(og.ArgumentError, match="w is on device 1"):
        op(x, far[1])
    with pytest.raises(og.ArgumentError, match="w is on the host"):
        op(x, W)


def test_it_notices_the_stream(op, warm, launches):
    x = cupy.array(X)
    warm(op, x)
    with cupy.cuda.Stream() as stream:
        op(x)
    op(x)
    assert [launch.stream for launch in launches[-2:]] == [stream.ptr, 0]


def test_it_notices_flags_scalars_none_and_the_order_of_keywords(op, put, warm):
    x, w = put(X), put(W)
    for kwargs in (
        {},
        {"flip": True},
        {"flip": False},
        {"gain": 2, "shift": 3},
        {"shift": 2, "gain": 3},
        {"gain": 0.5},
        {"gain": -1.5},
    ):
        assert_close(warm(op, x, w, **kwargs), by_hand(X, W, **kwargs))
        assert_close(warm(op, x, None, **kwargs), by_hand(X, **kwargs))
    assert_close(warm(op, w=w, x=x), by_hand(X, W))


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"gain": 1}, {"gain": True}, "gain must be a number"),
        ({"gain": 1.0}, {"gain": None}, "gain must be a number"),
        ({"shift": 1}, {"shift": 1.0}, "shift must be an integer"),
        ({"flip": True}, {"flip": 1}, "flip must be bool"),
        ({"gain": 1}, {"gain": 10**400}, "does not fit 64 bits"),
        ({"shift": 1}, {"shift": -(10**400) - 1}, "does not fit 64 bits"),
        ({"gain": 1.0}, {"gian": 1.0}, "no parameter 'gian'"),
    ],
)
def test_it_still_refuses(op, warm, good, bad, message):
    warm(op, X, **good)
    with pytest.raises(og.ArgumentError, match=message):
        op(X, **bad)


class Size(enum.IntEnum):
    ONE, TWO = 1, 2


def test_flags_that_are_equal_but_not_the_same_are_told_apart(warm):
    flags = [1, 1.0, True, 0.0, -0.0, (1,), (True,), (0.0,), (-0.0,), "1", None, Size.ONE, Size.TWO]
    spellings = list(map(repr, flags))

    @og.op
    def which(x: Rows, flag: og.Comptime[bool | int | float | str | Size | tuple[bool | float, ...] | None]) -> Rows:
        return x + spellings.index(repr(flag))

    assert [warm(which, np.zeros(4), flag)[0] for flag in flags] == list(range(len(flags)))


def test_scalars_keep_their_sign_and_overflow_whether_passed_on_or_computed_with(put, warm):
    @og.op
    def passed(x: Rows, a: float) -> Rows:
        return x * a

    @og.op
    def computed(x: Rows, a: float, b: float) -> Rows:
        return x * (1 / a) * b

    ones = put(np.ones(4, np.float32))
    for a in (0.0, -0.0, 1e300, -1e300, 0.1, 3, float("nan")):
        with np.errstate(all="ignore"):
            assert repr(host(warm(passed, ones, a))[0]) == repr(np.float32(a))
    for a, b, expected in [(0.0, 1.0, np.inf), (-0.0, 1.0, -np.inf), (4.0, 1.0, 0.25), (4.0, 2.0, 0.5), (4, 8, 2)]:
        assert host(warm(computed, ones, a, b))[0] == expected


def test_a_requirement_on_scalars_is_checked_at_each_call(warm):
    @og.op
    def bounded(x: Rows, p: float, q: float) -> Rows:
        og.require(p < 1)
        return x * p + q

    warm(bounded, X, 0, 1.0)
    with pytest.raises(og.ArgumentError, match=r"The call has p=2\.0"):
        bounded(X, 2, 1.0)


def test_it_notices_the_options(op, warm, general):
    warm(op, X)
    with og.config(sanitize=True):
        general.clear()
        op(X)
        assert general == [binding.Arguments, bound.BoundPlan]
    with og.config(backend="reference"):
        hits = og.cache_info().memory_hits
        assert_close(op(X), by_hand(X))
        assert og.cache_info().memory_hits == hits
    with og.config(backend="cuda"), pytest.raises(og.ArgumentError, match="cannot run on arrays that are on the host"):
        op(X)
    general.clear()
    with og.config(batch_invariant=True):
        op(X)
    assert binding.Arguments in general


def test_each_call_draws_one_key(put, general):
    @og.op
    def noisy(x: Rows, key: og.Key | None = None) -> Rows:
        return x + og.uniform(key, x.axes)

    x, ours, twin = put(X), og.Generator(3), og.Generator(3)
    drawn = [host(noisy(x, ours)) for _ in range(3)]
    assert ours.state["position"] == 3 and not np.array_equal(drawn[1], drawn[2])
    assert general.count(binding.Arguments) == 1
    with og.config(sanitize=True):
        for found in drawn:
            np.testing.assert_allclose(found, noisy(X, twin.next_key()), atol=1e-6)


def test_several_outputs_and_their_pullback(put, warm):
    @og.op
    def both(x: Rows, gain: float) -> tuple[Rows, PerRow]:
        return x * gain, og.sum(x * x, "n")

    x = X.reshape(2, 3, 64)
    for found, expected in zip(warm(both, put(x), 2.0), (2 * x, (x * x).sum(-1)), strict=True):
        assert_close(found, expected)
    pullbacks = [warm(both.vjp, put(scale * x), scale)[1] for scale in (2, 3)]
    for scale, pullback in zip((2, 3), pullbacks):
        assert_close(warm(pullback, (put(x), None))["x"], scale * x)
        assert_close(warm(pullback, (None, put(np.ones((2, 3), np.float32))))["x"], 2 * scale * x)


def test_it_notices_wrt(op, warm):
    for wrt, names in [(None, ["x", "w"]), (["w"], ["w"]), ("x", ["x"]), (("w", "x"), ["w", "x"])]:
        assert list(warm(op.vjp, X, W, wrt=wrt)[1](X)) == names
    assert list(op.vjp(X, W, wrt=iter(["w"]))[1](X)) == ["w"]


def test_no_array_is_kept(op):
    def references():
        x = X.copy()
        return [weakref.ref(x), weakref.ref(op(x))]

    first = references()
    gc.collect()  # tracing leaves cycles
    assert all(reference() is None for reference in first + references())


def test_threads_share_an_op(op, put):
    def work(number):
        x = X[: 1 + number % 3] + number
        for gain in range(10):
            assert_close(op(put(x), None, float(gain), number), by_hand(x, None, gain, number))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_it_notices_what_pytorch_must_see(op, warm):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X).reshape(2, 3, 64)
    expected = warm(op, x)
    x.requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(warm(op, x), x, x), (expected,))
    with torch.no_grad():
        assert not op(x).requires_grad
    x = x.detach()
    with torch.autograd.forward_ad.dual_level():
        dual = op(torch.autograd.forward_ad.make_dual(x, x))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected)
    torch.testing.assert_close(torch.vmap(op)(torch.stack([x, 2 * x]))[1], 2 * expected)
    torch.testing.assert_close(op(torch._neg_view(x)), -expected)
    assert op(x.to("meta")).is_meta
    freed = torch.ones(6, 64)
    warm(op, freed)
    freed.untyped_storage().resize_(0)
    with pytest.raises(og.ArgumentError, match="has no memory"):
        op(freed)


def test_a_warm_draw_under_capture_takes_one_key_and_replays_with_new_ones(warm):
    @og.op
    def noisy(x: Rows, gain: float, key: og.Key | None = None) -> Rows:
        return x + gain * og.uniform(key, x.axes)

    x, ours, twin = cupy.array(X), og.Generator(5), og.Generator(5)
    warm(noisy, x, 2, ours)
    twin.state = ours.state
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = noisy(x, 2, ours)
        graph, replays = stream.end_capture(), []
        for _ in range(2):
            graph.launch(stream)
            replays.append(host(y))
    assert_close(replays[0], noisy(X, 2, twin))
    assert ours.state == twin.state and not np.array_equal(*replays)


def test_a_draw_from_a_misaligned_array_takes_one_key(warm):
    @og.op
    def noisy(x: Rows, key: og.Key | None = None) -> Rows:
        return x + og.uniform(key, x.axes)

    flat, generator = cupy.zeros(X.size + 1, np.float32), og.Generator(0)
    warm(noisy, flat[:-1].reshape(X.shape), generator)
    noisy(flat[1:].reshape(X.shape), generator)
    assert generator.state["position"] == 3


def test_the_drivers_refusal_of_a_warm_launch_is_a_backend_error(op, warm, monkeypatch):
    def refuse(*args):
        raise cupy.cuda.driver.CUDADriverError(1)

    x = cupy.array(X)
    warm(op, x)
    monkeypatch.setattr(cupy.cuda.driver, "launchKernel", refuse)
    with pytest.raises(og.BackendError, match="failed on device 0, stream 0x0"):
        op(x)


@pytest.mark.parametrize("structured", [False, True])
def test_a_pullback_and_its_gradients_are_freed_without_the_collector(structured):
    @og.op
    def first(xs: list[Rows]) -> Rows:
        return xs[0] * xs[0]

    op = first if structured else og.op(scaled)

    def references():
        x = X.copy()
        _, pullback = op.vjp([x] if structured else x)
        (gradient,) = og.tree.trainables(pullback(X))
        return [weakref.ref(x), weakref.ref(gradient)]

    references()  # tracing leaves cycles
    gc.disable()
    try:
        assert [reference() is None for reference in references()] == [True, True]
    finally:
        gc.enable()
