"""`dropout`, `alpha_dropout` and the fused example."""

import math
import runpy
from pathlib import Path

import cupy
import ml_dtypes
import numpy as np
import pytest
import torch

import opgen as og
from opgen.specs.dropout import alpha_dropout, dropout

KEY = og.key(0)
X = np.random.default_rng(0).uniform(1, 2, (5, 6, 37)).astype(np.float32)
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fused_dropout.py"))

both = pytest.mark.parametrize("op", [dropout, alpha_dropout], ids=lambda op: op.__name__)


def reference_mask(shape, p, key=KEY):
    with og.config(backend="reference"):
        return dropout(np.ones(shape), p, key) != 0


def layouts(dtype, convert):
    """Ones of X's shape, lying in memory in different ways."""

    def ones(*shape):
        return convert(np.ones(shape, dtype))

    return {
        "contiguous": ones(5, 6, 37),
        "transposed": ones(37, 6, 5).T,
        "strided": ones(5, 6, 74)[:, :, ::2],
        "padded": ones(5, 6, 40)[:, :, :37],
        "reversed": ones(5, 6, 37)[::-1, :, ::-1],
        "misaligned": ones(X.size + 1)[1:].reshape(X.shape),
    }


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("convert", [np.asarray, cupy.asarray], ids=["host", "device"])
def test_one_key_gives_one_mask_for_every_dtype_and_layout(dtype, convert):
    wanted = (reference_mask(X.shape, 0.3) / 0.7).astype(dtype)
    for name, x in layouts(dtype, convert).items():
        y = cupy.asnumpy(dropout(x, 0.3, KEY))
        assert y.dtype == dtype and y.tobytes() == wanted.tobytes(), name


def test_the_mask_agrees_where_p_is_within_rounding_of_a_draw():
    """The first draw of this key is exactly `u`. A threshold just above it rounds down to it in float32 only."""
    key, u = og.Key(0), 0x6627E8 / 2**24
    for p, kept in [(u, True), (u + 1e-9, True), (u + 2**-24, False)]:
        assert reference_mask(1, p, key)[0] == kept
        assert [dropout(np.ones(1, dtype), p, key)[0] != 0 for dtype in (np.float32, np.float64)] == [kept, kept]


def test_kept_elements_are_scaled_and_the_gradient_has_the_same_mask():
    keep, dy = reference_mask(X.shape, 0.25), X[::-1]
    y, pullback = dropout.vjp(X, 0.25, KEY)
    np.testing.assert_allclose(y, keep * X / 0.75, rtol=2e-7)
    np.testing.assert_allclose(pullback(dy)["x"], keep * dy / 0.75, rtol=2e-7)


def test_a_dropped_element_is_zero_whatever_it_was():
    keep, x = reference_mask(64, 0.5), np.tile(np.float32([np.nan, np.inf]), 32)
    y, pullback = dropout.vjp(x, 0.5, KEY)
    for found in (y, pullback(x)["x"]):
        np.testing.assert_array_equal(found, np.where(keep, x, 0))


@both
def test_the_ends(op):
    y, pullback = op.vjp(X, 1.0, KEY)
    assert not y.any() and not pullback(X)["x"].any()
    for arguments in ({"p": 0.0}, {"p": 1.0, "training": False}):
        y, pullback = op.vjp(X, key=KEY, **arguments)
        assert not np.shares_memory(y, X)
        np.testing.assert_array_equal(y, X)
        np.testing.assert_array_equal(pullback(X)["x"], X)


@both
@pytest.mark.parametrize("p", [-0.1, 1.1, math.nan, math.inf])
@pytest.mark.parametrize("training", [True, False])
def test_a_bad_p_is_refused(op, p, training):
    with pytest.raises(og.ArgumentError, match="pass a number from 0 to 1"):
        op(X, p, KEY, training=training)


def test_a_large_mask_is_uncorrelated_and_is_its_own_gradient():
    ones = np.ones((8, 64, 4096), np.float32)
    y, pullback = dropout.vjp(ones, 0.5, KEY)
    np.testing.assert_array_equal(pullback(ones)["x"], y)
    for axis in range(3):
        keep = np.moveaxis(y > 0, axis, 0)
        agree = keep[1:] == keep[:-1]
        assert abs(agree.mean() - 0.5) < 5 * math.sqrt(0.25 / agree.size)
    with og.rng(0):
        twice = dropout(dropout(ones)) > 0
    assert abs(twice.mean() - 0.25) < 5 * math.sqrt(0.25 * 0.75 / twice.size)


@pytest.mark.parametrize("dims", [(), -1, (0, 1), (2, 0), [1]], ids=str)
def test_the_mask_varies_along_dims_and_is_shared_along_the_rest(dims):
    varying = {d % 3 for d in np.atleast_1d(dims)}
    shape = [size if d in varying else 1 for d, size in enumerate(X.shape)]
    key = next(key for key in KEY.split(20) if reference_mask(shape, 0.5, key).any())
    keep = reference_mask(shape, 0.5, key)
    y, pullback = dropout.vjp(X, 0.5, key, dims=dims)
    np.testing.assert_array_equal(y, 2 * keep * X)
    np.testing.assert_array_equal(pullback(X)["x"], y)


@pytest.mark.parametrize(
    "dims, message",
    [
        (3, "from -3 to 2"),
        ((0, -4), "from -3 to 2"),
        ((1, -2), "twice"),
        ("row", "dims must be"),
        (1.0, "dims must be"),
    ],
)
def test_bad_dims_are_refused(dims, message):
    with pytest.raises(og.ArgumentError, match=message):
        dropout(X, 0.5, KEY, dims=dims)


@both
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_single_numbers_and_empty_arrays(op, shape):
    x = np.ones(shape, np.float32)
    np.testing.assert_array_equal(op(x, 0.0, KEY), x, strict=True)


def test_alpha_dropout_has_pytorchs_values():
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    ours, pullback = alpha_dropout.vjp(X, 0.2, KEY)
    theirs = torch.nn.functional.alpha_dropout(x, 0.2, training=True)
    (slope,) = torch.autograd.grad(theirs.sum(), x)
    we_keep, they_keep, theirs = reference_mask(X.shape, 0.2), slope.numpy() != 0, theirs.detach().numpy()
    np.testing.assert_allclose(ours[we_keep & they_keep], theirs[we_keep & they_keep], rtol=1e-6)
    np.testing.assert_allclose(ours[~we_keep], theirs[~they_keep][0], rtol=1e-6)
    np.testing.assert_allclose(pullback(np.ones_like(X))["x"], we_keep * slope.max().item(), rtol=1e-6)


def test_a_new_p_key_or_shape_compiles_nothing():
    dropout(X, 0.5, KEY)
    before = og.cache_info().compiles
    dropout(X[0, :4].copy(), 0.125, og.key(1))
    assert og.cache_info().compiles == before


def test_each_replay_of_a_graph_has_a_new_mask_which_its_backward_shares():
    x, stream = cupy.asarray(np.ones(256, np.float32)), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.runtime.deviceSynchronize()
    with stream, og.rng(0):
        stream.begin_capture()
        y, pullback = dropout.vjp(x)
        outputs = y, pullback(x)["x"], dropout(x), dropout(x, 0.5, KEY)
        graph = stream.end_capture()
    replays = []
    for _ in range(3):
        graph.launch(stream)
        stream.synchronize()
        replays.append([output.get().tobytes() for output in outputs])
    first, gradients, second, fixed = zip(*replays)
    assert first == gradients and len({*first, *second}) == 6 and len(set(fixed)) == 1
    assert first[0] == dropout(x, 0.5, og.Generator(0)).get().tobytes()


def test_dropout_is_one_launch_each_way(launches):
    x = cupy.asarray(X)
    y, pullback = dropout.vjp(x, 0.5, KEY)
    assert len(launches) == 1
    pullback(y)
    assert len(launches) == 2


@pytest.mark.parametrize("dtype, itemsize", [("float32", 4), ("bfloat16", 2)])
def test_dropout_moves_only_its_input_and_output(dtype, itemsize):
    profile = dropout.specialize(x=dtype).profile(rows=4096)
    assert [(launch.backward, launch.bytes_moved) for launch in profile] == [
        (backward, 2 * 4096 * itemsize) for backward in (False, True)
    ]


def test_the_fused_example_is_one_forward_launch_and_matches_pytorch(launches):
    numbers = np.random.default_rng(1)
    x, residual, dy = numbers.standard_normal((3, 2, 5, 768), np.float32)
    bias, gain, shift = numbers.standard_normal((3, 768), np.float32)
    given = {"x": x, "bias": bias, "residual": residual, "gain": gain, "shift": shift}
    y, pullback = EXAMPLE["bias_dropout_add_norm"].vjp(*map(cupy.asarray, given.values()), 0.1, KEY)
    assert len(launches) == 1

    t = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in given.items()}
    hidden = t["residual"] + (t["x"] + t["bias"]) * torch.tensor(reference_mask(x.shape, 0.1) / 0.9)
    wanted = torch.nn.functional.layer_norm(hidden, (768,), t["gain"], t["shift"])
    wanted.backward(torch.tensor(dy, dtype=torch.float64))
    np.testing.assert_allclose(y.get(), wanted.detach().numpy(), rtol=1e-5, atol=1e-5)
    for name, gradient in pullback(cupy.asarray(dy)).items():
        np.testing.assert_allclose(gradient.get(), t[name].grad.numpy(), rtol=1e-5, atol=1e-5, err_msg=name)


def test_the_fused_example_runs(capsys):
    EXAMPLE["main"]()
    assert float(capsys.readouterr().out.splitlines()[1].split()[-1]) < 1e-5
