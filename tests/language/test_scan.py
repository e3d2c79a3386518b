"""og.scan and og.cumsum: values and derivatives against loops in PyTorch, and what a step may do."""

from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from graphs import running_sum
from torch_twin import assert_close, assert_matches, padded, to_torch

import opgen as og
from opgen.specs.norms import layer_norm

Series = Annotated[og.Float, "batch time"]
PerRow = Annotated[og.Float, "batch"]
Sequences = Annotated[og.Float, "batch time unit"]
States = Annotated[og.Float, "batch unit"]
Lengths = Annotated[og.Int, "batch"]

LENGTHS = np.array([3, 0, 5, 1])


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def draw(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


def loop(step, carries, xs, lengths, reverse=False):
    """What scan means, one row at a time. A step's output is shaped like its input."""
    finals, ys = [], torch.zeros_like(xs)
    for row, carry in enumerate(carries):
        for t in range(lengths[row])[:: -1 if reverse else 1]:
            carry, ys[row, t] = step(carry, xs[row, t])
        finals.append(carry)
    return torch.stack(finals), ys


@og.op
def mixing(
    x: Sequences,
    w: Annotated[og.Float, "unit source"],
    start: States,
    lengths: Lengths,
    reverse: og.Comptime[bool] = True,
) -> tuple[States, Sequences]:
    """A step with a dot and a reduction, which closes over `w` and outputs something other than its carry."""

    def step(h, x):
        mixed = og.tanh(og.dot(og.rename(h, unit="source"), w, "source") + x)
        return mixed - og.mean(mixed, "unit"), mixed * h + 1

    return og.scan(step, start, x, "time", lengths=lengths, reverse=reverse)


def mixing_in_torch(x, w, start, lengths, reverse=True):
    def step(h, x):
        mixed = torch.tanh(w @ h + x)
        return mixed - mixed.mean(), mixed * h + 1

    return loop(step, start, x, lengths, reverse)


def mixing_arguments(seed=0):
    x, w, start = draw((4, 5, 6), (6, 6), (4, 6), seed=seed)
    return padded(x, LENGTHS), w / 2, start


@pytest.mark.parametrize("reverse", [False, True])
def test_values_and_gradients(reverse):
    assert_matches(mixing, mixing_in_torch, *mixing_arguments(), LENGTHS, reverse)


def test_a_cotangent_in_the_padding_reaches_no_gradient():
    (last, y), pullback = mixing.vjp(*mixing_arguments(), LENGTHS)
    clean, dirty = pullback((last, y)), pullback((last, padded(y, LENGTHS)))
    for name, gradient in clean.items():
        assert_close(dirty[name], gradient, 0, name)


def test_jvp():
    arguments, tangents = mixing_arguments(), mixing_arguments(seed=1)
    _, found = mixing.jvp(*arguments, LENGTHS, tangents=dict(zip(("x", "w", "start"), tangents)))
    _, expected = torch.autograd.functional.jvp(
        lambda *a: mixing_in_torch(*a, LENGTHS), *to_torch((arguments, tangents))
    )
    for pair in zip(found, expected):
        assert_close(*pair)


def test_second_derivatives():
    def curvature(function, arguments):
        last, y = function(*arguments, torch.tensor(LENGTHS))
        gradients = torch.autograd.grad(last.sin().sum() + y.square().sum(), arguments, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), arguments)

    with_nan = [torch.tensor(array, requires_grad=True) for array in mixing_arguments()]
    for pair in zip(curvature(mixing, with_nan), curvature(mixing_in_torch, to_torch(mixing_arguments()))):
        assert_close(*pair)


class Tally(NamedTuple):
    count: og.Tensor
    peak: og.Tensor
    negative: og.Tensor


def test_carries_of_any_dtype_start_as_numbers_inside_a_structure():
    @og.op
    def records(x: Series, lengths: Lengths) -> tuple[PerRow, Lengths, Annotated[og.Bool, "batch time"]]:
        def step(so_far, x):
            tally = Tally(so_far.count + (x > so_far.peak), og.maximum(so_far.peak, x), so_far.negative | (x < 0))
            return tally, tally.negative

        tally, negative = og.scan(step, Tally(0, -np.inf, False), x, "time", lengths=lengths)
        return tally.peak, tally.count, negative

    x = np.array([[1.0, 3, -2, 4], [2, -1, np.nan, np.nan]])
    (peak, count, negative), pullback = records.vjp(x, np.array([4, 2]))
    assert (peak.tolist(), count.tolist()) == ([4, 2], [3, 1])
    np.testing.assert_array_equal(negative, [[0, 0, 1, 1], [0, 1, 0, 0]])
    np.testing.assert_array_equal(pullback((np.ones(2), None, None))["x"], [[0, 0, 0, 1], [1, 0, 0, 0]])


def test_carries_that_swap_or_come_from_outside_the_step():
    @og.op
    def delayed(x: Series, fill: PerRow) -> Series:
        return og.scan(lambda held, x: ((x, held[0]), held[1]), (fill, 2 * fill), x, "time")[1]

    assert_matches(delayed, lambda x, f: torch.cat([2 * f[:, None], f[:, None], x[:, :-2]], 1), *draw((3, 5), 3))


def test_a_step_that_closes_over_the_whole_sequence():
    @og.op
    def attend(x: Series, lengths: Lengths) -> Series:
        memory = og.rename(x, time="source")

        def step(query, x):
            query = og.sum(og.softmax(query * memory, "source") * memory, "source") + x
            return query, query

        return og.scan(step, 0.0, x, "time", lengths=lengths)[1]

    def attend_in_torch(x, lengths):
        query, queries = torch.zeros(len(x)), []
        for item in x.T:
            query = ((query[:, None] * x).softmax(1) * x).sum(1) + item
            queries.append(query)
        return torch.stack(queries, 1) * (torch.arange(5) < lengths[:, None])

    assert_matches(attend, attend_in_torch, *draw((4, 5)), LENGTHS)


def test_a_carry_may_choose_what_a_step_gathers():
    @og.op
    def walk(table: Annotated[og.Float, "node target"], x: Annotated[og.Float, "batch time target"]) -> Series:
        def step(node, x):
            scores = og.gather(table, "node", node) + x
            return og.argmax(scores, "target"), og.max(scores, "target")

        return og.scan(step, 0, x, "time")[1]

    def walk_in_torch(table, x):
        node, best = torch.zeros(len(x), dtype=torch.int64), []
        for item in x.unbind(1):
            score, node = (table[node] + item).max(1)
            best.append(score)
        return torch.stack(best, 1)

    assert_matches(walk, walk_in_torch, *draw((4, 4), (3, 6, 4)))


def test_a_step_may_call_an_op_on_a_carry_that_starts_as_a_number():
    @og.op
    def normalized(x: Sequences, lengths: Lengths) -> Sequences:
        def step(h, x):
            h = og.rename(layer_norm(og.rename(h, unit="feature")), feature="unit") + x
            return h, h

        return og.scan(step, 0.0, x, "time", lengths=lengths)[1]

    def normalized_in_torch(x, lengths):
        return loop(lambda h, x: (torch.nn.functional.layer_norm(h, [6]) + x,) * 2, 0 * x[:, 0], x, lengths)[1]

    assert_matches(normalized, normalized_in_torch, mixing_arguments()[0], LENGTHS)


def test_a_custom_gradient_in_a_step():
    @og.custom_gradient
    def spike(voltage):
        return og.cast(voltage > 0, "float64"), lambda dy: (dy * og.sigmoid(voltage),)

    @og.op
    def neuron(x: Series, lengths: Lengths) -> Series:
        def step(voltage, x):
            fired = spike(voltage + x)
            return voltage + x - fired, fired

        return og.scan(step, 0.0, x, "time", lengths=lengths)[1]

    def step_in_torch(voltage, x):
        smooth = torch.nn.functional.softplus(voltage + x)
        fired = smooth - smooth.detach() + (voltage + x > 0)
        return voltage + x - fired, fired

    assert_matches(neuron, lambda x, n: loop(step_in_torch, 0 * x[:, 0], x, n)[1], *draw((4, 5)), LENGTHS)


def test_a_requirement_in_a_step_holds_only_before_the_length():
    @og.op
    def balance(x: Series, lengths: Lengths) -> PerRow:
        def step(total, x):
            og.require(total + x >= 0)
            return total + x, None

        return og.scan(step, 0.0, x, "time", lengths=lengths)[0]

    x = np.array([[2.0, -1, -5], [1, -2, 5]])
    np.testing.assert_array_equal(balance(x, np.array([2, 3])), [1, np.nan])


@og.op
def random_walk(x: Series, key: og.Key | None = None) -> tuple[Series, Series]:
    def step(position, x):
        draw = og.uniform(key, "batch")
        position = position + x * draw
        return position, (position, draw)

    return og.scan(step, 0.0, x, "time")[1]


def test_a_draw_differs_at_every_step_and_the_backward_sees_the_same():
    (positions, draws), pullback = random_walk.vjp(np.ones((50, 40)), og.key(0))
    assert len(np.unique(draws)) > 1990 and abs(draws.mean() - 0.5) < 0.03
    assert abs(np.corrcoef(draws[:, 1:].ravel(), draws[:, :-1].ravel())[0, 1]) < 0.1
    assert_close(positions, draws.cumsum(1))
    assert_close(pullback((np.ones((50, 40)), np.zeros((50, 40))))["x"], draws * np.arange(40, 0, -1))


def test_a_draw_does_not_depend_on_the_padding():
    short, long = (random_walk(np.ones((3, time)), og.key(0))[1] for time in (4, 9))
    np.testing.assert_array_equal(short, long[:, :4])


@pytest.mark.parametrize("shape", [(7,), (2, 3, 37), (3, 1), (3, 0), (0, 4), (5, 256), (2, 1001)])
def test_cumsum(shape):
    assert_matches(running_sum, lambda x: x.cumsum(-1), *draw(shape))


def test_cumsum_along_contiguous_rows_reads_whole_vectors_once():
    for launch in running_sum.specialize(x="float32").profile(rows=8, time=1024):
        assert set(launch.traffic.bytes_by_width) == {16}
        assert launch.bytes_moved == 2 * 8 * 1024 * 4


@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_with_lengths_has_the_same_bits_under_any_padding(reverse):
    @og.op
    def sums(x: Series, lengths: Lengths) -> tuple[PerRow, Series]:
        return og.scan(lambda total, x: (total - x * x,) * 2, 1.0, x, "time", lengths, reverse)

    (x,), lengths = draw((4, 700)), np.array([300, 0, 257, 1])
    inside = np.arange(700) < lengths[:, None]
    terms = np.where(inside, x * x, 0)
    expected = 1 - (terms[:, ::-1].cumsum(1)[:, ::-1] if reverse else terms.cumsum(1))
    total, steps = sums(np.where(inside, x, np.nan), lengths)
    np.testing.assert_allclose(total, 1 - terms.sum(1), rtol=1e-13)
    np.testing.assert_allclose(steps, np.where(inside, expected, 0), rtol=1e-13, atol=1e-14)
    short_total, short_steps = sums(x[:, :300], lengths)
    np.testing.assert_array_equal(short_total, total)
    np.testing.assert_array_equal(short_steps, steps[:, :300])


def test_cumsum_of_float16_accumulates_in_float32():
    assert running_sum(np.ones(4096, np.float16))[-1] == 4096  # float16 additions stop at 2,048


def test_cumsum_of_conditions_counts_along_a_leading_axis():
    @og.op
    def ranks(chosen: Annotated[og.Bool, "token expert"]) -> Annotated[og.Int, "token expert"]:
        return og.cumsum(chosen, "token")

    chosen = draw((9, 5))[0] > 0
    np.testing.assert_array_equal(ranks(chosen), chosen.cumsum(0), strict=True)


def test_cumsum_between_reductions_along_its_own_axis():
    @og.op
    def distribution(x: Series) -> Series:
        cumulative = og.cumsum(og.softmax(x, "time"), "time")
        return cumulative - og.mean(cumulative, "time")

    def distribution_in_torch(x):
        cumulative = x.softmax(1).cumsum(1)
        return cumulative - cumulative.mean(1, keepdim=True)

    assert_matches(distribution, distribution_in_torch, *draw((3, 11)))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_plan_loops_along_an_axis_that_the_spec_made(reverse):
    @og.op
    def over_the_best(
        x: Annotated[og.Float, "item unit"], w: Annotated[og.Float, "unit inner"]
    ) -> Annotated[og.Float, "rank unit"]:
        def step(h, best):
            h = og.tanh(og.dot(og.rename(h, unit="inner"), w, "inner") + best)
            return h, h

        return og.scan(step, 0.25, og.top_k(x, "item", 5, "rank")[0], "rank", reverse=reverse)[1]

    def in_torch(x, w):
        best, h, steps = x.topk(5, 0).values, torch.full((257,), 0.25, dtype=x.dtype), {}
        for rank in range(5)[:: -1 if reverse else 1]:
            h = steps[rank] = torch.tanh(w @ h + best[rank])
        return torch.stack([steps[rank] for rank in range(5)])

    x, w = draw((9, 257), (257, 257))
    assert_matches(over_the_best, in_torch, x, w / 16)


def ragged(step, x):
    return og.scan(step, 0.0, x, "time", lengths=og.arange("batch"))[0]


@og.op
def masked_rnn(
    x: Sequences, w: Annotated[og.Float, "unit previous"], keep: Annotated[og.Int, "batch time unit"], lengths: Lengths
) -> Sequences:
    def step(h, x):
        h = og.tanh(og.dot(og.rename(h, unit="previous"), w, "previous") + x)
        return h, h

    return og.where(keep > 0, og.scan(step, 0.0, x, "time", lengths)[1], 0)


@pytest.mark.parametrize("backend", ["sim", "reference"])
def test_a_mask_on_the_outputs_does_not_tie_the_backward_steps_together(backend):
    x, w, tangent = draw((4, 5, 3), (3, 3), (4, 5, 3))
    keep = np.random.default_rng(0).integers(0, 2, x.shape)

    def twin(x, w, keep, lengths):
        h, ys = torch.zeros(4, 3, dtype=x.dtype), []
        for t in range(5):
            h = torch.tanh(h @ w.T + x[:, t])
            ys.append(h * keep[:, t] * (t < lengths)[:, None])
        return torch.stack(ys, 1)

    others = to_torch((w, keep, LENGTHS))
    _, expected = torch.func.jvp(lambda x: twin(x, *others), (torch.tensor(x),), (torch.tensor(tangent),))
    with og.config(backend=backend):
        assert_matches(masked_rnn, twin, x, w, keep, LENGTHS)
        assert_close(masked_rnn.jvp(x, w, keep, LENGTHS, tangents={"x": tangent})[1], expected)


@pytest.mark.parametrize("backend", ["sim", "reference"])
def test_weights_of_a_unit_that_the_carry_and_the_outputs_mask_reach_no_gradient(backend):
    @og.op
    def two_units(x: Sequences, w: Annotated[og.Float, "unit previous"]) -> Sequences:
        def step(h, x):
            z = og.dot(og.rename(h, unit="previous"), w, "previous") + x
            return og.where(og.arange("unit") < 2, og.tanh(z), 0), z

        return og.where((og.arange("unit") < 2) & (x > -1), og.scan(step, 0.0, x, "time")[1], 0)

    x, w = draw((4, 5, 3), (3, 3))
    with og.config(backend=backend):
        clean, dirty = (two_units.vjp(x, each)[1](x) for each in (w, w * [[1], [1], [np.nan]]))
    for name in ("x", "w"):
        assert_close(dirty[name], clean[name])


def leak(x):
    kept = []
    og.scan(lambda total, x: (kept.append(total) or total + x, x), 0.0, x, "time")
    return kept[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: og.scan(lambda total, x: total + x, 0.0, x, "time"), r"must return \(carry, y\)"),
        (lambda x: og.scan(lambda total, x: ((total, x), x), 0.0, x, "time"), "a carry like the one it is given"),
        (lambda x: og.scan(lambda total, x: (total, x), x, x, "time"), "cannot have its axis 'time'"),
        (lambda x: og.scan(lambda total, x: (total, x), 0.0, x, "tiem"), "no axis 'tiem'.*time"),
        (lambda x: og.scan(lambda total, x: (total, x), 0.0, x, "time", lengths=1.5), "lengths must be integers"),
        (lambda x: og.scan(lambda total, x: (og.cumsum(x, "batch"), x), 0.0, x, "time"), "inside another scan"),
        (leak, "used outside"),
        (lambda x: ragged(lambda h, x: (h + x - og.mean(h + x, "batch"), x), x), "combine sequences along 'batch'"),
        (lambda x: ragged(lambda h, x: (h, og.shift(x, "batch", 1)), x), "combine sequences along 'batch'"),
    ],
)
def test_mistakes_are_explained(body, message):
    @og.op
    def mistaken(x: Series) -> PerRow:
        return body(x)

    with pytest.raises(og.SpecError, match=rf"test_scan\.py:\d+: .*{message}"):
        mistaken(np.ones((2, 3)))
