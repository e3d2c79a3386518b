"""`og.check` passes what is right, whatever its dtype and its kinks, and fails what is slightly wrong."""

from typing import Annotated

import cupy
import numpy as np
import pytest

import opgen as og
from opgen.autodiff import derivatives
from opgen.checking import rounding
from opgen.inspection import samples, signatures
from opgen.ir.nodes import Op
from opgen.specs.dense import LowRank, dense
from opgen.specs.dropout import dropout
from opgen.specs.router import route, router_weights
from opgen.specs.sequences import linear_scan

Row = Annotated[og.Float, "... feature"]
Number = Annotated[og.Float, "..."]


def compared(report, against):
    return [comparison.name for comparison in report.comparisons if comparison.against == against]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_router_passes_with_a_tolerance_that_fits_its_dtype(dtype):
    report = og.check(router_weights, expert=60, slot=4, logits=dtype, inputs={})
    weights, gradient, by_differences = report.comparisons
    assert (gradient.name, gradient.against, by_differences.against) == ("dlogits", "reference", "differences")
    assert weights.tolerance < (1e-13 if dtype == "float64" else 1e-5)
    assert 0 < gradient.error <= gradient.tolerance
    assert report.backend == "sim"


@pytest.fixture
def edited(write, opgen, load, scratch):
    """The op `scaled` from a package in whose .cu text some occurrences of one string are replaced."""

    def edited(old, new, *words, part=slice(None)):
        opgen("generate", write(), "-o", "out", *words)
        for source in scratch.glob("out/*.cu"):
            kernels = source.read_text().split('extern "C"')
            assert any(old in text for text in kernels[part])
            kernels[part] = [text.replace(old, new) for text in kernels[part]]
            source.write_text('extern "C"'.join(kernels))
        return load("out").scaled

    return edited


@pytest.mark.parametrize(("dtype", "wrong"), [("float32", "123.01f"), ("bfloat16", "123.1f")])
def test_a_slightly_wrong_kernel_fails(edited, dtype, wrong):
    with pytest.raises(og.CheckError, match=r"\n +y differs from the reference in [\d,]+ of [\d,]+ elements. At \["):
        og.check(edited("123.0f", wrong, f"x={dtype}"), x=dtype)


def test_a_slightly_wrong_backward_kernel_fails(edited):
    with pytest.raises(og.CheckError, match="dx differs from the reference") as caught:
        og.check(edited("123.0f", "123.01f", part=slice(-1, None)))
    assert " y differs" not in str(caught.value)


def test_a_kernel_that_is_right_only_at_a_scalars_default_fails(edited):
    with pytest.raises(og.CheckError, match=r"with gain=0\.875: y differs"):
        og.check(edited("123.0f", "(123.0f * gain)"))


def test_a_slightly_wrong_derivative_rule_fails(monkeypatch):
    @og.op
    def wave(x: Row) -> Row:
        return og.sin(x)

    right = derivatives.template
    monkeypatch.setattr(derivatives, "template", lambda op, n: right(op, n) * (1.001 if op is Op.SIN else 1))
    with og.config(backend="reference"), pytest.raises(og.CheckError, match="dx is not the derivative"):
        og.check(wave)


def cube(factor):
    @og.custom_gradient
    def helper(x):
        return x**3, lambda dy: (factor * x * x * dy,)

    @og.op
    def cubed(x: Row, y: Row) -> Row:
        return helper(x) * y

    return cubed


def test_a_custom_gradient_must_be_the_derivative_unless_wrt_leaves_it_out():
    assert compared(og.check(cube(3.0)), "differences") == ["dx", "dy"]
    with pytest.raises(og.CheckError, match=r"dx is not the derivative.*Check the custom gradient"):
        og.check(cube(3.001))
    report = og.check(cube(3.001), wrt=["y"])
    assert (compared(report, "reference"), compared(report, "differences")) == (["out", "dx", "dy"], ["dy"])


def test_a_straight_through_gradient_is_noted_and_not_differenced():
    @og.custom_gradient
    def snap(x):
        return og.round(x), lambda dy: (dy,)

    @og.op
    def quantized(x: Row, y: Row) -> Row:
        return snap(4 * x) * y

    report = og.check(quantized)
    assert compared(report, "differences") == ["dy"]
    assert "dx is not compared with differences" in repr(report)


def test_a_gradient_that_differences_cannot_resolve_is_noted():
    @og.op
    def drowned(x: Row, y: Row) -> Row:
        return x + 1e-20 * y

    with og.config(backend="reference"):
        report = og.check(drowned)
    assert compared(report, "differences") == ["dx"]
    assert "dy is not compared with differences" in repr(report)


@og.op
def kinked(x: Row, y: Row) -> Number:
    pieces = og.relu(x) + og.abs(y) + og.maximum(x, y) + og.clip(x, -1, 1) + x % 1.5 + og.floor(y) * x
    return og.max(pieces, "feature") + og.min(x, "feature") + og.sum(og.stop_gradient(x) * x, "feature")


def test_kinks_ties_and_stopped_gradients_pass():
    x, y = np.random.default_rng(0).integers(-2, 3, (2, 50, 6)).astype(np.float32)
    assert compared(og.check(kinked, inputs={"x": x, "y": y}), "differences") == ["dx", "dy"]
    assert compared(og.check(kinked, feature=6), "differences") == ["dx", "dy"]


def test_a_choice_that_rounding_can_tip_passes():
    @og.op
    def tipped(x: Row) -> tuple[Row, Annotated[og.Int, "..."]]:
        nearly_one = og.sin(x) ** 2 + og.cos(x) ** 2
        return og.cast(og.exp(x), "bfloat16") + og.floor(nearly_one), og.argmax(nearly_one, "feature")

    og.check(tipped, x="float32[2000, 8]")


def test_top_k_of_tied_logits_passes_and_its_ids_are_exact():
    logits = np.random.default_rng(0).integers(0, 3, (40, 16)).astype(np.float32)
    report = og.check(route, k=4, inputs={"logits": logits})
    assert [comparison.tolerance for comparison in report.comparisons if comparison.name == "ids"] == [0]


def test_the_tolerance_grows_with_terms_that_cancel():
    @og.op
    def total(x: Row) -> Number:
        return og.sum(x, "feature")

    x = np.random.default_rng(0).normal(size=(9, 256)).astype(np.float32)
    large = np.concatenate([1e5 * x[:, 128:], x[:, :128] - 1e5 * x[:, :127:-1]], axis=1)
    small, big = (og.check(total, inputs={"x": given}).comparisons[0] for given in (x, large))
    assert big.error > 10 * small.tolerance


def test_draws_come_from_one_key_and_leave_the_generators_alone():
    generator = og.Generator(3)
    state = generator.state
    with og.rng(generator):
        assert compared(og.check(dropout), "differences") == ["dx"]
        og.check(dropout, inputs={"key": og.key(5), "p": 0.25})
    assert generator.state == state


def test_a_reference_that_is_mostly_nan_fails_until_inputs_are_given():
    @og.op
    def root(x: Row) -> Row:
        return og.sqrt(x - 10)

    with pytest.raises(og.CheckError, match=r"100% NaN.*inputs="):
        og.check(root)
    og.check(root, inputs={"x": np.linspace(9, 30, 60, dtype=np.float32).reshape(6, 10)})


def test_a_spec_of_probabilities_is_checked_on_positive_draws():
    @og.op
    def entropy(x: Row) -> Row:
        return -x * og.log(x) - og.log(1 - x)

    assert "drawn from (0.1, 0.9)" in repr(og.check(entropy))


def test_integers_are_drawn_over_the_whole_of_their_axis():
    rng = np.random.default_rng(0)
    graph = signatures.bind(router_weights, {"expert": 60}).match.function.graph
    assert set(samples.arrays(graph, {"...": 200}, rng)[1].flat) == set(range(60))
    graph = signatures.bind(linear_scan, {}).match.function.graph
    assert set(samples.arrays(graph, {"batch": 200, "time": 12, "feature": 1}, rng)[2]) == set(range(13))


def test_scans_and_structures_pass():
    assert compared(og.check(linear_scan, reverse=True), "differences") == ["da", "db"]
    report = og.check(dense, weight=LowRank, fan_in=6, rank=2)
    assert compared(report, "differences") == ["dx", "dweight.down", "dweight.up", "dbias"]


def test_device_inputs_or_the_option_check_the_cuda_back_end(launches):
    ids = cupy.asarray(np.zeros((5, 4), np.int32))
    assert og.check(router_weights, expert=60, logits="float32", inputs={"ids": ids}).backend == "cuda"
    with og.config(backend="cuda"):
        launches.clear()
        og.check(router_weights, expert=60, slot=4, logits="float32")
    assert launches


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": {"logit": 1}}, "Did you mean 'logits'"),
        ({"inputs": [1]}, "inputs by parameter"),
        ({"logits": "float16", "inputs": {"logits": np.zeros((2, 8))}}, "logits=float16, but .* is float64"),
        ({"wrt": ["ids"]}, "has no gradient"),
    ],
)
def test_wrong_arguments_are_named(keywords, message):
    with pytest.raises(og.ArgumentError, match=message):
        og.check(router_weights, **keywords)


@pytest.mark.parametrize(
    ("rows", "decided"),
    [
        ([[0.1, 0.3], [0.1, 0.3]], True),
        ([[0.1, 0.3], [0.3, 0.1]], False),
        ([[1e38, -1e38], [1, 1]], True),
        ([[3e38, -3e38], [1, 1]], False),
    ],
)
def test_a_choice_is_judged_unless_the_order_of_a_sum_decides_it(rows, decided):
    @og.op
    def first_is_best(x: Annotated[og.Float, "pair feature"]) -> Annotated[og.Float, ""]:
        first, second = og.unstack(og.sum(og.abs(x), "feature"), "pair")
        return og.where(first <= second, 0.0, 1.0)

    x = np.float32(rows)
    graph = signatures.bind(first_is_best, {"x": x}).match.function.reference_graph
    ((_, tolerance),) = rounding.expect(graph, [x], {}, extreme=True)
    assert (tolerance < 1) == decided


@pytest.mark.parametrize(("dtype", "fault"), [("bfloat16", 1.1), ("float16", 1.01)])
def test_the_rounding_of_operands_is_allowed_for_and_a_wrong_product_is_not(dtype, fault, monkeypatch):
    @og.op
    def layer(x: Row, weight: Annotated[og.Float, "unit feature"]) -> Annotated[og.WideFloat, "... unit"]:
        return og.dot(og.tanh(x), weight, "feature")

    signature, matmul = {"x": dtype, "weight": dtype, "feature": 16}, np.matmul
    assert og.check(layer, **signature).comparisons[0].relative > 1e-5  # far more than float32 would err
    monkeypatch.setattr(np, "matmul", lambda a, b, **out: matmul(a * fault if out else a, b, **out))
    with pytest.raises(og.CheckError, match="differs from the reference"):
        og.check(layer, **signature)


def test_a_gradient_may_take_its_factors_and_terms_in_any_order():
    Steps, Channels = Annotated[og.Float, "batch time channel"], Annotated[og.Float, "channel"]

    @og.op
    def dynamic_tanh(x: Steps, slope: Annotated[og.Float, ""], gain: Channels) -> Steps:
        return og.tanh(slope * x) * gain  # slope * gain overflows where the slope of tanh is 0

    @og.op
    def weighted_average(key: Steps, value: Steps, decay: Channels) -> Steps:
        def step(sums, now):
            peak = og.maximum(sums[2] - decay, now[0])
            old, new = og.exp(sums[2] - decay - peak), og.exp(now[0] - peak)
            above, below = old * sums[0] + new * now[1], old * sums[1] + new
            return (above, below, peak), above / below  # one key may take all the weight

        return og.scan(step, (0.0, 0.0, -1e30), (key, value), "time")[1]

    assert "dx" in str(og.check(dynamic_tanh)) and "dkey" in str(og.check(weighted_average))
