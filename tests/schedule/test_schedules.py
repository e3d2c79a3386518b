"""Placements, partitions and what is saved, read from plans."""

import itertools
from typing import Annotated

import cupy
import numpy as np
import pytest
from graphs import PerRow, Rows, program_of

import opgen as og
from opgen.ir import dtypes
from opgen.ir.plan import Dot, Sort
from opgen.specs.losses import cross_entropy
from opgen.specs.norms import layer_norm
from opgen.specs.rope import rope
from opgen.specs.router import router_weights


def zeros(*shape, dtype="bfloat16"):
    return np.zeros(shape, dtypes.to_numpy(dtype))


def placement(op, *args, **kwargs):
    return program_of(op, *args, **kwargs).forward.launches()[0].placement


def test_axes_that_never_meet_share_their_threads():
    assert placement(router_weights, zeros(4, 128), zeros(4, 8, dtype="int32")) == (
        "expert: 8 threads x 16 per thread, in vectors of 8",
        "slot: 8 threads x 1 per thread",
    )


def test_a_short_row_takes_one_thread_and_saves_nothing():
    program = program_of(router_weights, zeros(4, 8), zeros(4, 2, dtype="int32"))
    assert "expert: 1 thread x 8 per thread, in vectors of 8" in program.forward.launches()[0].placement
    assert program.forward.saved == () and "__shfl" not in program.source


@pytest.mark.parametrize("interleaved", [False, True])
def test_an_axis_indexed_by_constants_only_names_registers(interleaved):
    tables = zeros(3, 64, dtype="float32")
    program = program_of(rope, zeros(2, 3, 4, 128), tables, tables, interleaved=interleaved)
    forward = program.source.partition("rope_forward(")[2].partition("\n}\n")[0]
    assert "load_vector<8>" in forward and "store_vector<8>" in forward
    assert "reduce" not in forward and "shfl" not in forward and "__shared__" not in forward


def test_a_long_row_is_one_pass_each_way_from_saved_statistics():
    specialization = cross_entropy.specialize(logits=zeros(2, 131072), reduction="none")
    launches, logits = specialization.profile(rows=2), 2 * 131072 * 2
    forward, backward = (sum(each.bytes_moved for each in launches if each.backward == b) for b in (False, True))
    assert logits <= forward < 1.02 * logits and 2 * logits <= backward < 2.02 * logits
    assert all(buffer.shape == ("...",) for buffer in specialization.plan.forward.saved)


def test_sums_over_rows_share_the_rows_kernel_and_one_more():
    program = program_of(layer_norm, zeros(4, 4096), zeros(4096), zeros(4096))
    first, second = program.backward.launches()
    assert "dx" in first.writes and second.writes == ("dweight", "dbias")
    assert "atomic" not in program.source


def test_a_small_total_is_not_recomputed_for_every_row():
    @og.op
    def scaled(x: Rows, w: Annotated[og.Float, "m"]) -> Rows:
        return x * og.sum(w, "m")

    assert len(program_of(scaled, zeros(4, 64), zeros(5000)).forward.launches()) == 2


def test_pointwise_work_joins_the_kernel_after_a_dot():
    @og.op
    def layer(x: Rows, w: Annotated[og.Float, "m n"], b: Annotated[og.Float, "m"]) -> Annotated[og.Float, "... m"]:
        return og.softmax(og.dot(x, w, "n") + b, "m")

    args = zeros(4, 16), zeros(32, 16), zeros(32)
    assert [type(step) is Dot for step in program_of(layer, *args).forward.steps] == [True, False]
    with og.config(batch_invariant=True):
        assert not any(isinstance(step, Dot) for step in program_of(layer, *args).forward.steps)


@pytest.mark.parametrize(("rows", "sorts"), [(8, False), (5000, True)])
def test_a_scatter_across_rows_sorts_unless_its_targets_are_few(rows, sorts):
    @og.op
    def lookup(table: Annotated[og.Float, "word n"], ids: Annotated[og.Int, "..."]) -> Rows:
        return og.gather(table, "word", ids)

    steps = program_of(lookup, zeros(rows, 64), zeros(9, dtype="int64")).backward.steps
    assert any(isinstance(step, Sort) for step in steps) == sorts


def test_a_sum_that_feeds_a_maximum_is_saved_not_added_again():
    @og.op
    def best(x: Annotated[og.Float, "... m n"]) -> PerRow:
        return og.max(og.sum(x, "n"), "m")

    x = np.random.default_rng(0).standard_normal((50, 100, 48)).astype(np.float32)
    y, pullback = best.vjp(x)
    expected = np.broadcast_to((x.sum(2, np.float64).argmax(1)[:, None] == np.arange(100))[..., None], x.shape)
    np.testing.assert_array_equal(pullback(np.ones_like(y))["x"], expected)


def test_a_random_draw_is_never_saved():
    @og.op
    def noisy(x: Rows, key: og.Key | None = None) -> Rows:
        return og.softmax(x * og.normal(key, (..., "n")), "n")

    assert all(buffer.shape == ("...",) for buffer in program_of(noisy, zeros(4, 256)).forward.saved)


def test_what_no_block_can_hold_is_refused():
    @og.op
    def sort(x: Rows) -> Annotated[og.Float, "... k"]:
        return og.top_k(x, "n", 200_000, "k")[0]

    with pytest.raises(og.SpecError, match=r"test_schedules\.py:\d+: top_k.* Make its axes shorter"):
        sort(zeros(1, 200_000))


def test_a_sum_along_each_sequence_is_shared_among_blocks_and_ignores_padding():
    @og.op
    def modulated(
        x: Annotated[og.Float, "batch time n"], gain: Annotated[og.Float, "batch n"]
    ) -> Annotated[og.Float, "batch time n"]:
        return (x - og.mean(x, "n")) * gain

    x = np.random.default_rng(0).standard_normal((2, 700, 96)).astype(np.float32)
    assert "each block sums its share of time" in program_of(modulated, x, x[:, 0]).backward.launches()[0].placement
    padded = np.pad(x, ((0, 0), (0, 1500), (0, 0)))
    found = [modulated.vjp(given, x[:, 0])[1](given)["gain"] for given in (x, padded)]
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], ((x - x.mean(2, np.float64, keepdims=True)) * x).sum(1), rtol=1e-5)


def test_equal_slices_keep_their_vectors_in_the_backward():
    @og.op
    def packed(x: Rows) -> Annotated[og.Float, "... half"]:
        return og.slice(x, "n", 0, 512, "half") * og.slice(x, "n", 512, None, "half")

    x = np.random.default_rng(0).standard_normal((4, 1024)).astype(np.float32)
    assert [set(launch.traffic.bytes_by_width) for launch in packed.specialize(x=x).profile(rows=4)] == [{16}, {16}]
    np.testing.assert_array_equal(packed.vjp(x)[1](np.ones((4, 512), np.float32))["x"], np.roll(x, 512, 1))


def test_a_parameter_that_is_transformed_before_it_is_broadcast_gets_one_sum_over_rows():
    @og.op
    def biased(x: Annotated[og.Float, "... m n"], slope: Annotated[og.Float, ""]) -> Annotated[og.Float, "... m n"]:
        return og.gelu(og.softmax(x + slope * (og.arange("n") - og.arange("m")), "n"))

    (partial,) = program_of(biased, zeros(2, 50, 256), zeros()).backward.temporaries
    assert len(partial.shape) == 1


def test_a_scatter_and_a_look_up_in_it_both_count_toward_shared_memory():
    Entries = Annotated[og.Float, "... entry"]

    @og.op
    def totals(w: Entries, ids: Annotated[og.Int, "... entry"], like: Rows) -> Entries:
        return og.gather(og.scatter_add(w, ids, "entry", "n"), "n", ids)

    arguments = {"w": np.ones((1, 8)), "ids": np.array([[4095, 0, 4095, 7, 7, 7, 1, 2]]), "like": np.ones((1, 4096))}
    assert all(kernel.shared_bytes <= 48 * 1024 for kernel in totals.specialize(**arguments).compile(arch="sm_90"))
    assert totals(**arguments).tolist() == [[2, 1, 2, 3, 3, 3, 1, 1]]


def test_only_a_sigmoid_that_ends_in_half_precision_is_approximate():
    @og.op
    def level(x: Rows) -> Annotated[og.Int, "... n"]:
        return og.cast(og.floor(og.sigmoid(x) * 256), "int64")

    @og.op
    def gate(x: Rows) -> Rows:
        return og.sigmoid(x)

    cases = [(level, "float32"), (level, "bfloat16"), (gate, "float32"), (gate, "bfloat16")]
    approximate = ["fast_sigmoid" in program_of(op, zeros(2, 8, dtype=dtype)).source for op, dtype in cases]
    assert approximate == [False, False, False, True]


def test_a_float32_sigmoid_over_its_whole_range():
    @og.op
    def gate(x: Rows) -> Rows:
        return og.sigmoid(x)

    x = np.linspace(-87, 87, 200_001, dtype=np.float32)
    exact = 1 / (1 + np.exp(-x.astype(np.float64)))
    units = np.abs(gate(x) - exact) / np.spacing(exact.astype(np.float32))
    assert units[x > -10].max() < 6 and units.max() < 10
    ends = np.float32([0, -0.0, 100, 3e38, np.inf, -100, -3e38, -np.inf, np.nan])
    np.testing.assert_array_equal(gate(ends), [0.5, 0.5, 1, 1, 1, 0, 0, 0, np.nan])


Volume = Annotated[og.Float, "batch time n"]


@og.op
def product(a: Volume, b: Volume, *, also: og.Comptime[str] = "") -> Volume:
    return a * b + (og.arange("n") if also == "position" else og.size("n") if also == "size" else 0)


@pytest.mark.parametrize("width", [3, 1001])
def test_dense_rows_of_any_width_move_in_vectors(width):
    for launch in product.specialize().profile(rows=64, time=4, n=width):
        assert set(launch.traffic.bytes_by_width) == {16}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("skip", [0, 1])
def test_whole_blocks_of_a_joined_row_and_its_end(dtype, skip):
    a, b = (np.random.default_rng(0).integers(-40, 40, (2, 9 * 1001 + 7)).astype(dtype))[:, skip : skip + 9 * 1001]
    a, b = a.reshape(3, 3, 1001), b.reshape(3, 3, 1001)
    with og.config(sanitize=True):
        y, pullback = product.vjp(a, b)
        np.testing.assert_array_equal([y, *pullback(a).values()], [a * b, a * b, a * a])
    for _ in range(2):  # the second call is warm
        np.testing.assert_array_equal(product(a, b), y)
    np.testing.assert_array_equal(product.into(a)(a, b), y)
    threads = product.specialize(a=a, b=b).profile(rows=1001, time=3, n=3)[0].threads
    assert threads == (9 if dtype == "float64" else 5) * 128  # as for one row: 8 or 16 elements each, in whole blocks


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_with_gaps_move_in_vectors_as_far_as_they_are_aligned(dtype):
    room = np.random.default_rng(0).integers(-9, 9, (2, 3, 2, 1008)).astype(dtypes.to_numpy(dtype))
    for skip, width in itertools.product((0, 1, 4), (1, 7, 8, 65, 129, 1000, 1001)):
        a, b = (room[:, :, half, skip : skip + width] for half in (0, 1))
        with og.config(sanitize=True):
            y, pullback = product.vjp(a, b)
            np.testing.assert_array_equal([y, *pullback(a).values()], [a * b, a * b, a * a])


def test_a_warm_call_takes_the_fast_path_only_at_aligned_addresses():
    """On the stand-in driver a misaligned vector is a fault, as it is on a GPU."""
    values = np.arange(5004, dtype=np.float32)
    room = cupy.asarray(values)
    for skip in (0, 0, 1, 4, 2):
        a, b = (x[start : start + 5000].reshape(2, 2, 1250) for x, start in ((room, 0), (room, skip)))
        np.testing.assert_array_equal(product(a, b).get().ravel(), values[:5000] * values[skip : skip + 5000])


def test_a_joined_kernel_skips_what_it_would_save_for_a_backward():
    Inputs, Weight = Annotated[og.Float, "... k"], Annotated[og.Float, "k n"]

    @og.op
    def blended(a: Inputs, b: Inputs, c: Inputs, w: Weight) -> Rows:
        return og.sin(og.dot(a, w, "k") + og.dot(b, w, "k") + og.dot(c, w, "k"))

    forward = blended.specialize(k=4).plan.forward
    assert [buffer.optional for buffer in forward.saved] == [True] and forward.launches()[-1].joins
    (a, b, c), w = np.random.default_rng(0).standard_normal((3, 5, 4)), np.linspace(-1, 1, 4 * 301).reshape(4, 301)
    with og.config(sanitize=True):
        np.testing.assert_allclose(blended(a, b, c, w), np.sin((a + b + c) @ w), atol=1e-14)


def test_a_joined_row_of_mixed_dtypes_beside_a_scalar():
    Mask, Count, Scalar = Annotated[og.Bool, "... n"], Annotated[og.Int, "... n"], Annotated[og.Float, ""]

    @og.op
    def mixed(x: Rows, gain: Scalar, mask: Mask, count: Count) -> tuple[Rows, Scalar, Mask]:
        return og.where(mask, x * gain, count), gain * 2, x > 0

    count = (np.arange(9009) % 17 - 8).astype(np.int8).reshape(9, 1001)
    x, mask = count[::-1].astype(np.float16), count % 3 == 0
    with og.config(sanitize=True):
        y, doubled, positive = mixed(x, np.float16(3), mask, count)
    np.testing.assert_array_equal([y, positive], [np.where(mask, 3 * x, count), x > 0])
    assert doubled == 6


@pytest.mark.parametrize("also", ["", "position", "size"])
@pytest.mark.parametrize("room", [(3, 5, 7), (3, 6, 7), (3, 5, 8)])
def test_rows_are_joined_only_where_no_result_changes(also, room):
    a, b = np.arange(105.0).reshape(3, 5, 7), np.arange(np.prod(room), dtype=float).reshape(room)[:, :5, :7]
    with og.config(sanitize=True):
        checked = product(a, b, also=also)
    expected = a * b + {"": 0, "position": np.arange(7), "size": 7}[also]
    np.testing.assert_array_equal([checked, product(a, b, also=also), product(a, b, also=also)], [expected] * 3)
