"""What a recurrence costs: launches, registers, work and memory."""

import tracemalloc

import cupy
import numpy as np
import pytest

from opgen.ir.plan import Dot, Loop
from opgen.specs.recurrent import RNNWeights, gru, lstm, rnn
from opgen.specs.sequences import linear_scan

pytestmark = pytest.mark.filterwarnings("ignore:.* has compiled 8 sizes")

GATES = {rnn: 1, gru: 3, lstm: 4}


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 8 for shape in shapes]


def draw_weights(op, hidden, feature):
    rows = GATES[op] * hidden
    return draw((rows, feature), (rows, hidden), rows, rows)


def count(kind, plan):
    return sum(isinstance(step, kind) for step in plan.steps)


@pytest.mark.parametrize("op", GATES, ids=lambda op: op.__name__)
def test_launches_at_hidden_64_do_not_depend_on_the_length(op, launches):
    weights = RNNWeights(*map(cupy.asarray, draw_weights(op, hidden=64, feature=32)))

    def launched(time):
        x, lengths = cupy.asarray(*draw((2, time, 32))), cupy.asarray(np.array([time, time // 2]))
        launches.clear()
        outputs, pullback = op.vjp(x, weights, lengths=lengths)
        pullback(outputs)
        return [launch.name for launch in launches]

    assert launched(2) == launched(11) != []


@pytest.mark.parametrize("op", [*GATES, linear_scan], ids=lambda op: op.__name__)
def test_the_loop_is_inside_a_kernel_that_does_not_spill(op):
    example = op.specialize()  # at hidden 64, with lengths
    assert count(Loop, example.plan.forward) == count(Loop, example.plan.backward) == 0
    assert {kernel.name: kernel.spill_bytes for kernel in example.compile("sm_90") if kernel.spill_bytes} == {}


def test_a_bidirectional_lstm_does_not_spill():
    both = lstm.specialize(backward=RNNWeights, h0="float32[2, 8, 64]", c0="float32[2, 8, 64]")
    assert count(Loop, both.plan.forward) == count(Loop, both.plan.backward) == 0
    assert {kernel.name: kernel.spill_bytes for kernel in both.compile("sm_90") if kernel.spill_bytes} == {}


@pytest.mark.parametrize("hidden", [64, 200])
def test_the_input_projection_and_each_weights_gradient_are_one_dot_outside_the_loop(hidden):
    plan = lstm.specialize(hidden=hidden, gates=4 * hidden).plan
    assert count(Dot, plan.forward) == 1
    assert count(Dot, plan.backward) == 3  # for x, w_ih and w_hh


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_step_too_wide_for_the_chip_is_a_dot_and_one_kernel(direction):
    plan = getattr(lstm.specialize(hidden=200, gates=800).plan, direction)
    (loop,) = (step for step in plan.steps if isinstance(step, Loop))
    assert (count(Dot, loop.body), len(loop.body.launches())) == (1, 1)


def test_work_and_memory_grow_linearly_from_1000_to_10000_steps():
    small, weights = lstm.specialize(hidden=2, gates=8, feature=2, lengths=None), RNNWeights(*draw_weights(lstm, 2, 2))

    def requests(time):
        return sum(launch.traffic.requests for launch in small.profile(rows=1, time=time))

    def peak_bytes(time):
        (x,) = draw((4, time, 2))
        tracemalloc.start()
        outputs, pullback = lstm.vjp(x, weights)
        gradient = pullback(outputs)["x"]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert np.isfinite(gradient).all()
        return peak

    peak_bytes(1)  # compiles
    assert 8 < requests(10_000) / requests(1_000) < 11
    assert 8 < peak_bytes(10_000) / peak_bytes(1_000) < 11


def test_a_sequence_stops_at_its_own_length():
    """The lengths that `profile` draws are half of "time" on average, and padding is not read."""

    def bytes_read(lengths):
        (forward, _) = linear_scan.specialize(lengths=lengths).profile(rows=64, time=40, feature=32)
        return forward.traffic.bytes_read

    assert bytes_read("int64") < 0.75 * bytes_read(None)
