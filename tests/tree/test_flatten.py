"""Which leaves are trainable, and `og.tree.flatten`."""

import collections
import dataclasses
import io
import weakref
from typing import Annotated, NamedTuple

import autograd
import cupy
import jax
import numpy as np
import pytest
import torch
from libraries import BFLOAT16, CONVERT, assert_same, every_library, floats, host, mutable_libraries

import opgen as og
from opgen.interop.cupy import CuPyAdapter

Vector = Annotated[og.Float, "n"]
Fixed = Annotated[og.Float, "n", og.Frozen]


class Pair(NamedTuple):
    second: Vector
    first: Vector


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: Vector
    base: Fixed
    extra: "Vector | None" = None
    history: tuple[Fixed, ...] = ()
    scale: float = 2.0
    name: str = "layer"

    shape, dtype = (3,), np.dtype("float32")  # it also looks like an array

    def __array__(self, *args, **kwargs):
        raise AssertionError("a structure was taken for an array")


def values(arrays):
    return [host(array).item() for array in arrays]


def test_dict_keys_are_sorted():
    a, c, d = floats(10), floats(30), floats(40)
    for tree in ({"b": {"d": d, "c": c}, "a": a}, {"a": a, "b": {"c": c, "d": d}}):
        vector, unflatten = og.tree.flatten(tree)
        assert_same(vector, floats(10, 30, 40))
        assert list(unflatten(vector)) == list(tree)


def test_fields_come_in_declared_order_without_the_frozen_ones_and_the_scalars():
    layer = Layer(floats(1), floats(-1), floats(2), (floats(-2),), np.float64(0.5))
    assert values(og.tree.trainables([layer, Pair(floats(3), floats(4)), 5.0, np.float32(6)])) == [1, 2, 3, 4, 6]


def test_a_whole_part_can_be_frozen_and_other_annotations_need_not_be_readable():
    @dataclasses.dataclass
    class Model:
        encoder: Annotated[Pair, og.Frozen]
        head: "NotImportedHere"  # noqa: F821

    @dataclasses.dataclass
    class Doubtful:
        base: "Annotated[NotImportedHere, og.Frozen]"  # noqa: F821

    assert values(og.tree.trainables(Model(Pair(floats(1), floats(2)), floats(3)))) == [3]
    with pytest.raises(og.SpecError, match=r"Doubtful\.base"):
        og.tree.trainables(Doubtful(floats(1)))


@every_library
def test_the_round_trip_keeps_classes_dtypes_and_the_other_leaves(convert):
    counts, base = convert(np.uint32([2147483649])), convert(floats(7))
    tree = collections.OrderedDict(
        z=Layer(convert(floats(1.5, dtype=np.float16)), base),
        a=counts,
        b=[convert(floats(2)), (convert(floats(1e30, dtype=BFLOAT16)), None, "text")],
        c=Pair(convert(np.float32(3)), convert(np.zeros((0, 2), np.float32))),
    )
    vector, unflatten = og.tree.flatten(tree)
    assert type(vector) is type(counts)
    assert_same(vector, floats(2, np.float32(BFLOAT16.type(1e30)), 3, 1.5))
    back = unflatten(vector)
    assert (type(back), type(back["z"]), type(back["c"])) == (collections.OrderedDict, Layer, Pair)
    assert back["a"] is counts and back["z"].base is base and back["b"][1][1:] == (None, "text")
    for found, wanted in zip(og.tree.trainables(back), og.tree.trainables(tree), strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize(
    "dtypes, wide",
    [([BFLOAT16] * 2, BFLOAT16), ([BFLOAT16, "float16"], "float32"), (["float16", "float64"], "float64")],
)
def test_the_vector_has_the_narrowest_dtype_that_holds_every_leaf(dtypes, wide):
    assert og.tree.flatten([floats(1, dtype=dtype) for dtype in dtypes])[0].dtype == wide


@pytest.mark.parametrize("tree", [{}, [], (), None, {"a": [], "b": 3}], ids=repr)
def test_an_empty_tree(tree):
    vector, unflatten = og.tree.flatten(tree)
    assert vector.shape == (0,)
    assert unflatten(vector) == tree
    assert og.tree.flatten(tree, like=torch.ones(1))[0].shape == torch.Size([0])


@mutable_libraries
def test_flatten_copies_in_logical_order_and_unflatten_gives_views(convert):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    leaf = convert(matrix)
    vector, unflatten = og.tree.flatten([leaf.T, leaf[:, ::2]])
    assert_same(vector, floats(0, 3, 1, 4, 2, 5, 0, 2, 3, 5))
    views = unflatten(vector)
    og.tree.kernels.tree_scale.into(vector)(vector, 2.0)
    assert_same(views[0], 2 * matrix.T)
    assert_same(leaf, matrix)
    alone = og.tree.flatten(leaf)[0]
    og.tree.kernels.tree_scale.into(alone)(alone, 2.0)
    assert_same(leaf, matrix)


def test_unflatten_takes_a_vector_of_another_precision():
    _, unflatten = og.tree.flatten({"w": floats(1, 2)})
    assert_same(unflatten(np.array([3.0, 4.0]))["w"], floats(3, 4))


def test_unflatten_holds_neither_the_arrays_nor_the_containers():
    tree = {"w": floats(1)}
    alive = weakref.ref(tree["w"])
    vector, unflatten = og.tree.flatten(tree)
    tree["later"] = tree.pop("w") + 1
    assert alive() is None and list(unflatten(vector)) == ["w"]


@every_library
def test_a_tied_array_is_one_trainable_and_its_gradients_are_summed(convert):
    w, g = convert(floats(1, 2)), convert(floats(10, 20))
    params = {"embed": w, "head": w, "layer": Layer(convert(floats(3)), base=w), "unused": [convert(floats(4))]}
    vector, unflatten = og.tree.flatten(params)
    assert_same(vector, floats(1, 2, 3, 4))
    back = unflatten(vector)
    assert back["embed"] is back["head"] is back["layer"].base is not w

    grads = {"embed": g, "head": g, "layer": Layer(convert(floats(5)), None), "unused": None}
    vector, _ = og.tree.flatten(grads, tied_as=params)
    assert type(vector) is type(w)
    assert_same(vector, floats(20, 40, 5, 0))


def test_gradients_line_up_with_their_parameters_even_when_they_are_one_array():
    g = floats(1)
    assert_same(og.tree.flatten([g, g], tied_as=[floats(0), floats(0)])[0], floats(1, 1))
    assert isinstance(og.tree.flatten(None, tied_as=[torch.ones(2)])[0], torch.Tensor)


@every_library
def test_mixed_libraries_need_like(convert):
    tree = {name: other(floats(number)) for number, (name, other) in enumerate(sorted(CONVERT.items()))}
    with pytest.raises(og.ArgumentError, match=r"tree\['.*'\] is a .* but tree\['.*'\] is a .*like="):
        og.tree.flatten(tree)
    like = convert(np.zeros(1, np.int32))
    vector, unflatten = og.tree.flatten(tree, like=like)
    assert_same(vector, floats(0, 1, 2, 3))
    assert {type(leaf) for leaf in (vector, *unflatten(vector).values())} == {type(like)}


def test_like_takes_float64_to_jax_as_what_jax_has():
    vector, unflatten = og.tree.flatten([np.ones(2)], like=jax.numpy.ones(1))
    assert vector.dtype == unflatten(vector)[0].dtype == np.float32


def test_device_arrays_stay_off_the_host(monkeypatch):
    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1) as last:
        far = cupy.asarray(floats(1, 2, 3, 4).reshape(2, 2)).T
        half = cupy.asarray(floats(5, dtype=np.float16))
    near = cupy.asarray(floats(6))
    with monkeypatch.context() as patch:
        patch.delattr(CuPyAdapter, "to_numpy"), patch.delattr(CuPyAdapter, "from_numpy")
        vector, unflatten = og.tree.flatten([far, half])
        assert {leaf.device.id for leaf in (vector, *unflatten(vector))} == {last.id}
        gathered, _ = og.tree.flatten([far, half, near], like=near)
    assert gathered.device.id == cupy.cuda.runtime.getDevice() == 0
    assert_same(gathered, floats(1, 3, 2, 4, 5, 6))


def test_frameworks_differentiate_through_both_directions():
    def loss(vector, unflatten):
        tree = unflatten(vector)
        return og.tree.flatten([tree["b"] * tree["b"], 3 * tree["a"]])[0].sum()

    vector, unflatten = og.tree.flatten({"a": floats(1), "b": floats(2, 3)})
    wanted = floats(3, 4, 6)
    assert_same(torch.func.grad(loss)(torch.tensor(vector), unflatten), wanted)
    assert_same(jax.jit(jax.grad(lambda v: loss(v, unflatten)))(vector), wanted)
    np.testing.assert_array_equal(autograd.grad(loss)(vector, unflatten), wanted)


@pytest.mark.parametrize(
    "vector, message",
    [
        (floats(1, 2), r"shape \(4,\), not \(2,\).*tree\['b'\]\[0\]"),
        (floats(1, 2, 3, 4, 5), r"1 more after the last trainable, tree\['b'\]\[1\]"),
        (np.ones((4, 1)), r"not \(4, 1\)"),
        (np.arange(4), "floats, not of int64"),
        ([1.0] * 4, "not a list"),
    ],
)
def test_a_wrong_vector_is_refused(vector, message):
    _, unflatten = og.tree.flatten({"a": floats(1), "b": [floats(2, 3), floats(4)]})
    with pytest.raises(og.ArgumentError, match=message):
        unflatten(vector)


def test_a_cycle_or_a_deep_tree_is_refused_but_a_repeated_container_is_not():
    inner = [floats(1)]
    assert len(og.tree.trainables([inner, inner])) == 1
    tree = {"layers": inner}
    inner.append(tree)
    with pytest.raises(og.ArgumentError, match=r"tree\['layers'\]\[1\] contains itself"):
        og.tree.flatten(tree)
    deep = floats(1)
    for _ in range(32):
        deep = [deep]
    og.tree.flatten(deep)
    with pytest.raises(og.ArgumentError, match="32 containers deep"):
        og.tree.flatten([deep])


def test_like_must_be_an_array():
    with pytest.raises(og.ArgumentError, match="like must be an array"):
        og.tree.flatten([floats(1)], like="cuda")


LAYER = torch.nn.Linear(1, 1)


@pytest.mark.parametrize(
    "hidden",
    [
        LAYER,
        collections.deque([collections.UserList([LAYER])]),
        LAYER.parameters(),
        LAYER.state_dict().values(),
        {LAYER.weight},
        collections.UserDict(a=[np.ones(1)]),
    ],
    ids=type,
)
def test_what_would_hide_arrays_is_refused(hidden):
    for tree, path in ((hidden, "tree"), ({"inner": hidden}, r"tree\['inner'\]")):
        with pytest.raises(og.ArgumentError, match=rf"^{path} is a \w+\. Only dicts.*: pass (dict|list)\("):
            og.tree.norm(tree)


def test_a_module_or_a_collection_with_no_arrays_is_a_leaf():
    losses = collections.deque([np.float32(1)])
    losses.append(losses)
    assert og.tree.norm([np.full(4, 1.5), torch.nn.ReLU(), {(0, 1)}, losses, io.StringIO()]) == 3
