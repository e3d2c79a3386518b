"""rnn, gru and lstm against PyTorch's packed sequences, and under every kind of padding."""

import cupy
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_twin import assert_close, assert_matches, map_arrays, padded, to_torch

import opgen as og
from opgen.specs.recurrent import Inputs, Lengths, Outputs, RNNWeights, gru, lstm, rnn

pytestmark = pytest.mark.filterwarnings("ignore:.* has compiled 8 sizes")

GATES = {rnn: 1, gru: 3, lstm: 4}
MODULES = {rnn: torch.nn.RNN, gru: torch.nn.GRU, lstm: torch.nn.LSTM}
FEATURE = 3

every_cell = pytest.mark.parametrize("op", GATES, ids=lambda op: op.__name__)


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def draw_weights(op, hidden, rng, feature=FEATURE):
    rows = GATES[op] * hidden
    shapes = [(rows, feature), (rows, hidden), (rows,), (rows,)]
    return RNNWeights(*(rng.standard_normal(shape) / np.sqrt(shape[1:] or 1).item() for shape in shapes))


def draw_arguments(op, hidden, directions, lengths, time):
    """Every optional is given, and the padding is NaN."""
    rng, lengths = np.random.default_rng(hidden), np.array(lengths)
    arguments = {"x": padded(rng.standard_normal((len(lengths), time, FEATURE)), lengths), "lengths": lengths}
    arguments |= {name: draw_weights(op, hidden, rng) for name in ("forward", "backward")[:directions]}
    starts = ("h0", "c0") if op is lstm else ("h0",)
    return arguments | {name: rng.standard_normal((directions, len(lengths), hidden)) for name in starts}


def packed(op):
    """PyTorch's module on packed sequences, with the op's parameters and results."""

    def twin(x, forward, backward=None, *, lengths=None, h0=None, c0=None, activation=None):
        hidden, directions = forward.w_hh.shape[1], {"_l0": forward} | ({"_l0_reverse": backward} if backward else {})
        options = {"bias": forward.b_ih is not None, "bidirectional": len(directions) == 2}
        options |= {"nonlinearity": activation} if activation else {}
        module = MODULES[op](x.shape[2], hidden, dtype=torch.float64, **options)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        state = {n + end: w for end, ws in directions.items() for n, w in zip(names, ws) if w is not None}
        h0, c0 = (x.new_zeros(len(directions), len(x), hidden) if start is None else start for start in (h0, c0))
        lengths = [x.shape[1]] * len(x) if lengths is None else lengths
        sequences = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, last = torch.func.functional_call(module, state, (sequences, (h0, c0) if op is lstm else h0))
        return pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])[0], *(last if op is lstm else [last])

    return twin


@every_cell
@pytest.mark.parametrize(("hidden", "directions"), [(1, 2), (48, 1), (64, 2), (200, 2)])
def test_matches_packed_sequences_with_nan_in_the_padding(op, directions, hidden):
    assert_matches(op, packed(op), **draw_arguments(op, hidden, directions, lengths=[2, 4, 1], time=5))


def test_a_plan_that_loops_runs_on_cupy_arrays():
    assert_matches(lstm, packed(lstm), **draw_arguments(lstm, 200, 1, lengths=[2, 3], time=4), place=cupy.asarray)


@pytest.mark.parametrize("hidden", [1, 200])
def test_second_derivatives_on_torch_tensors(hidden):
    def curvature(function):
        arguments = to_torch(draw_arguments(gru, hidden, 1, lengths=[2, 3], time=4))
        inputs = [arguments["x"], arguments["h0"], *arguments["forward"]]
        y, h = function(**arguments)
        gradients = torch.autograd.grad(y.sin().sum() + h.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    for found, expected in zip(curvature(gru), curvature(packed(gru))):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("op", "given", "lengths"),
    [(rnn, {"activation": "relu"}, "uint8"), (gru, {}, "int32"), (lstm, {"c0": np.full((1, 3, 5), 0.5)}, None)],
    ids=["relu rnn with lengths alone", "gru with lengths alone", "lstm with c0 alone"],
)
def test_optionals_are_independent(op, given, lengths):
    rng = np.random.default_rng(0)
    x, no_biases = rng.standard_normal((3, 4, FEATURE)), RNNWeights(*draw_weights(op, 5, rng)[:2])
    assert_matches(op, packed(op), x, no_biases, lengths=lengths and np.array([3, 1, 4], lengths), **given)


def test_layers_of_different_sizes_stack_inside_one_spec():
    @og.op
    def stacked(x: Inputs, first: RNNWeights, second: RNNWeights, lengths: Lengths) -> Outputs:
        y, _ = gru(x, first, lengths=lengths)
        return rnn(og.rename(y, output="feature"), second, lengths=lengths)[0]

    def twin(x, first, second, lengths):
        return packed(rnn)(packed(gru)(x, first, lengths=lengths)[0], second, lengths=lengths)[0]

    given, second = draw_arguments(gru, 4, 1, [2, 3], 3), draw_weights(rnn, 7, np.random.default_rng(0), feature=4)
    assert_matches(stacked, twin, given["x"], given["forward"], second, given["lengths"])


def test_bfloat16_rounds_only_its_results():
    arguments = draw_arguments(gru, 8, 1, lengths=[30, 12], time=30)
    arguments = map_arrays(lambda a: a.astype("bfloat16") if a.dtype == float else a, arguments)
    y, h = assert_matches(gru, packed(gru), **arguments, tolerance=2**-7)
    assert y.dtype == h.dtype == arguments["x"].dtype


@every_cell
def test_one_more_column_of_padding_changes_nothing(op):
    ones = np.ones((GATES[op], 1))
    weights = RNNWeights(0.5 * ones, 0.25 * ones, ones[:, 0], ones[:, 0])
    starts = dict.fromkeys(("h0", "c0") if op is lstm else ("h0",), np.zeros((2, 2, 1)))
    x, lengths = np.array([[1.0, 2, -1], [1, -1, -1]])[..., None], np.array([2, 1])
    tight, loose = (op(x[:, :time], weights, weights, lengths=lengths, **starts) for time in (2, 3))
    np.testing.assert_array_equal(loose[0], np.pad(tight[0], [(0, 0), (0, 1), (0, 0)]))
    np.testing.assert_array_equal(loose[1:], tight[1:])
    assert tight[0][1, 0, 0] == tight[0][1, 0, 1] != 0  # one element reads the same from either end


def test_the_reverse_direction_starts_at_the_sequences_own_end():
    weights = RNNWeights(np.float32([[1]]), np.float32([[0.5]]), np.float32([0.1]))
    y, _ = rnn(np.float32([1, 2, 0, 0]).reshape(1, 4, 1), weights, weights, lengths=np.array([2]))
    assert_close(y[0].T, [[0.800499, 0.986621, 0, 0], [0.919414, 0.970452, 0, 0]], 1e-6)


@every_cell
@pytest.mark.parametrize("hidden", [1, 200])
@pytest.mark.parametrize(("lengths", "time"), [([2, 0], 3), ([0, 0], 0)], ids=["one row", "no time"])
def test_an_empty_sequence_outputs_zero_and_keeps_its_state(op, hidden, lengths, time):
    arguments = draw_arguments(op, hidden, 2, lengths, time)
    outputs, pullback = op.vjp(**arguments)
    gradients = pullback(tuple(np.ones_like(output) for output in outputs))
    assert not outputs[0][1].any() and not gradients["x"][1].any()
    for name, last in zip(("h0", "c0"), outputs[1:]):
        np.testing.assert_array_equal(last[:, 1], arguments[name][:, 1])
        np.testing.assert_array_equal(gradients[name][:, 1], 1)
    assert all(np.isfinite(gradient).all() for gradient in gradients["forward"] + gradients["backward"])


@pytest.mark.parametrize("bad", [-1, 4, 2**32 + 2])
def test_a_length_outside_the_axis_spoils_its_own_row_only(bad):
    arguments = draw_arguments(gru, 1, 2, lengths=[2, 3], time=3)
    good, _ = gru(**arguments)
    y, h = gru(**arguments | {"lengths": np.array([2, bad])})
    assert np.isnan(y[1]).all() and np.isnan(h[:, 1]).all()
    np.testing.assert_array_equal(y[0], good[0])


def assert_same_bits_alone(op, hidden, lengths, extra, filler, seed):
    rng, lengths, feature = np.random.default_rng(seed), np.array(lengths), 37
    weights = map_arrays(np.float32, [draw_weights(op, hidden, rng, feature) for _ in range(2)])
    x, dy = (rng.standard_normal((len(lengths), lengths.max() + extra, n), np.float32) for n in (feature, 2 * hidden))
    x[np.isnan(padded(x, lengths))] = filler

    def run(rows, time):
        with og.config(batch_invariant=True, sanitize=False):
            (y, *last), pullback = op.vjp(x[rows, :time], *weights, lengths=lengths[rows], wrt=["x"])
        return y, pullback((dy[rows, :time], *[None] * len(last)))["x"], np.stack(last, 2).swapaxes(0, 1)

    y, dx, last = run(slice(None), None)
    for row in rng.choice(len(lengths), 3):
        in_batch = y[row, : lengths[row]], dx[row, : lengths[row]], last[row]
        for alone, expected in zip(run([row], lengths[row]), in_batch):
            assert np.isfinite(alone).all() and alone.tobytes() == expected.tobytes()


@every_cell
@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(
    lengths=st.lists(st.integers(0, 7), min_size=1, max_size=40),
    extra=st.integers(0, 5),
    filler=st.sampled_from([0.0, 1e30, np.inf, np.nan]),
    seed=st.integers(0, 1000),
)
def test_a_record_has_the_same_bits_alone_and_in_any_batch(op, lengths, extra, filler, seed):
    assert_same_bits_alone(op, 12, lengths, extra, filler, seed)


def test_a_record_has_the_same_bits_where_the_plan_loops():
    assert_same_bits_alone(lstm, 200, lengths=[3, 1, 2], extra=1, filler=np.nan, seed=0)


def test_weights_from_a_torch_module_reproduce_its_layers():
    torch.manual_seed(0)
    module = torch.nn.GRU(FEATURE, 1, num_layers=2, bidirectional=True, batch_first=True, dtype=torch.float64)
    x = torch.randn(2, 4, FEATURE, dtype=torch.float64)
    y = x.numpy()
    for layer in range(2):
        both = [RNNWeights.from_torch(module, layer, reverse) for reverse in (False, True)]
        y, _ = gru(y, *(RNNWeights(*(parameter.detach().numpy() for parameter in weights)) for weights in both))
    assert_close(y, module(x)[0])
    assert both[1].b_hh is module.bias_hh_l1_reverse
    assert RNNWeights.from_torch(torch.nn.RNN(1, 1, bias=False))[2:] == (None, None)


@pytest.mark.parametrize(
    ("options", "asked", "message"),
    [
        ({}, {"layer": 1}, "no forward direction in layer 1"),
        ({}, {"reverse": True}, "no reverse direction in layer 0"),
        ({"proj_size": 1}, {}, "projection"),
    ],
)
def test_weights_that_a_torch_module_cannot_give_are_refused(options, asked, message):
    with pytest.raises(og.ArgumentError, match=message):
        RNNWeights.from_torch(torch.nn.LSTM(2, 2, **options), **asked)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"forward": draw_weights(gru, 4, np.random.default_rng(0))}, r"needs 4 \* 4 rows in w_hh, which has 12"),
        ({"backward": None}, "'direction' must have size 1, not 2"),
        ({"x": np.zeros((2, 3, 7))}, "'feature' has size"),
        ({"h0": np.zeros((2, 2, 5)), "c0": None}, "'hidden' has size"),
        ({"lengths": np.ones(2)}, "lengths has dtype float64"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(change, message):
    with pytest.raises(og.ArgumentError, match=message):
        lstm(**draw_arguments(lstm, 4, 2, lengths=[2, 3], time=3) | change)
