"""`og.tree.map`, `zeros_like`, `add`, `scale`, `inner` and `norm`."""

import autograd
import cupy
import jax
import numpy as np
import pytest
import torch
from libraries import assert_same, every_library, floats, host

import opgen as og
from opgen.specs.dense import LowRank


def test_map_calls_once_for_each_trainable_and_passes_the_rest():
    w, base, ids, seen = floats(1), floats(2), np.arange(2), []
    tree = {"a": w, "b": w, "ids": ids, "low": LowRank(base, floats(3), floats(4))}
    other = {"a": None, "b": floats(10), "ids": None, "low": LowRank(None, floats(30), None)}

    def function(x, y):
        seen.append((x.item(), y and y.item()))
        return -x

    mapped = og.tree.map(function, tree, other)
    assert seen == [(1, 10), (3, 30), (4, None)]
    assert mapped["a"] is mapped["b"] and mapped["ids"] is ids and mapped["low"].base is base
    assert_same(og.tree.flatten(mapped)[0], floats(-1, -3, -4))


@every_library
def test_zeros_add_and_scale_make_new_arrays_of_the_same_kind(convert):
    w = convert(floats(1, 2))
    a = {"tied": [w, w], "half": convert(floats(3, dtype=np.float16)), "still": convert(floats(4)), "n": 7}
    b = {"tied": [convert(floats(10, 20)), None], "half": convert(floats(30)), "still": None, "n": None}
    results = {
        (0, 0, 0, 0): og.tree.zeros_like(a),
        (33, 4, 11, 22): og.tree.add(a, b),
        (-1.5, -2, -0.5, -1): og.tree.scale(a, -0.5),
        (6, 8, 2, 4): og.tree.scale(a, convert(np.float32(2))),
        (3, 4, 1, 2): a,
    }
    for wanted, tree in results.items():
        assert_same(og.tree.flatten(tree)[0], floats(*wanted))
        assert tree["tied"][0] is tree["tied"][1] and tree["n"] == 7 and host(tree["half"]).dtype == np.float16
        assert type(tree["still"]) is type(w) and (tree["still"] is not a["still"] or tree is a)


@every_library
def test_inner_and_norm_over_small_and_large_leaves(convert):
    numbers = np.random.default_rng(0)
    a, b = ([numbers.uniform(1, 2, shape).astype(np.float32) for shape in [(), (3, 5), (0,), (257, 256)]] for _ in "ab")
    a[1], b[1] = 100 * a[1], 100 * b[1]  # so that the small leaves count
    flat_a, flat_b = (np.concatenate(tree, axis=None, dtype=np.float64) for tree in (a, b))
    a, b = list(map(convert, a)), list(map(convert, b))
    for found, wanted in [(og.tree.inner(a, b), flat_a @ flat_b), (og.tree.norm(a), np.linalg.norm(flat_a))]:
        assert type(found) is type(a[0]) or isinstance(found, np.ndarray)
        np.testing.assert_allclose(host(found), np.float32(wanted), rtol=2e-6, strict=True)


def test_the_norm_of_half_precision_does_not_overflow():
    assert_same(og.tree.norm([floats(3000, dtype=np.float16), floats(4000, dtype=np.float16)]), np.float32(5000))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_norm_and_its_gradient_span_the_whole_range(dtype):
    info = np.finfo(dtype)
    for exponent in [*range(info.minexp - info.nmant, info.maxexp - 4, info.maxexp // 16), info.maxexp - 4]:
        leaves = [torch.from_numpy(np.ldexp(floats(*row, dtype=dtype), exponent)) for row in ([3, -4], [0], [12])]
        found = og.tree.norm([leaf.requires_grad_() for leaf in leaves])
        assert found.item() == np.ldexp(13.0, exponent)
        slopes = torch.cat(torch.autograd.grad(found, leaves))
        np.testing.assert_allclose(slopes, np.array([3, -4, 0, 12]) / 13, rtol=4 * info.eps)
    assert og.tree.norm([floats(np.inf, 1, dtype=dtype)]) == np.inf
    assert np.isnan(og.tree.norm([floats(np.inf, np.nan, dtype=dtype)]))
    assert not jax.grad(og.tree.norm)(jax.numpy.zeros(2)).any()


def test_the_norm_of_large_leaves_of_two_dtypes_keeps_its_range():
    tree = [np.full(2**18, 2.0**100, np.float32), np.zeros(2**18)]
    assert_same(og.tree.norm(tree), np.float64(2.0**109))


def test_a_tied_array_counts_once_and_meets_each_of_its_gradients():
    w = floats(3, 4)
    params, grads = [w, w], [floats(1, 0), floats(0, 10)]
    assert og.tree.norm(params) == 5 and og.tree.inner(params, params) == 25
    assert og.tree.inner(params, grads) == og.tree.inner(grads, params) == 43
    with pytest.raises(og.ArgumentError, match=r"a\[0\] and a\[1\] are one array, but b\[0\] and b\[1\] are two"):
        og.tree.add(params, grads)


def test_empty_sums_are_zero():
    assert og.tree.norm({}) == 0
    assert_same(found := og.tree.inner([torch.ones(2)], [None]), np.float32(0))
    assert isinstance(found, torch.Tensor)


def test_gradients_take_weight_decay_from_their_parameters():
    params, grads = LowRank(floats(1), floats(2), floats(3)), LowRank(None, floats(20), floats(30))
    decayed = og.tree.add(grads, og.tree.scale(params, 0.5))
    assert decayed.base is None
    assert_same(og.tree.flatten(decayed)[0], floats(21, 31.5))


def test_mixed_libraries_stay_where_they_are_unless_one_number_is_wanted():
    tree = [floats(3), torch.tensor([4.0])]
    assert list(map(type, og.tree.add(tree, tree))) == [np.ndarray, torch.Tensor]
    with pytest.raises(og.ArgumentError, match="like="):
        og.tree.norm(tree)
    assert og.tree.norm(tree, like=tree[1]) == torch.tensor(5.0)
    with pytest.raises(og.ArgumentError, match=r"b\[0\] is a PyTorch array on the host, but a\[0\] is a NumPy"):
        og.tree.add(tree, tree[::-1])


def test_the_norm_of_many_small_leaves_takes_few_launches(launches):
    assert host(og.tree.norm([cupy.asarray(floats(2)) for _ in range(100)])) == 20
    assert len(launches) <= 3


@pytest.mark.parametrize("grad", [jax.grad, autograd.grad], ids=["jax", "autograd"])
def test_the_norm_is_differentiable(grad):
    gradient = grad(og.tree.norm)({"a": floats(3), "b": [floats(4)]})
    np.testing.assert_allclose(og.tree.flatten(gradient)[0], [0.6, 0.8], rtol=1e-6)
