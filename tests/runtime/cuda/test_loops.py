"""A scan that runs as a loop of launches and products binds its work once, and follows what changes between calls."""

from typing import Annotated

import cupy
import numpy as np
import pytest

import opgen as og
from opgen.interop.cupy import CuPyAdapter

RNG = np.random.default_rng(0)
HIDDEN = 384


@og.op
def recurrence(
    x: Annotated[og.Float, "batch time hidden"], w: Annotated[og.Float, "hidden source"]
) -> Annotated[og.Float, "batch time hidden"]:
    def step(h, x):
        h = og.tanh(x + og.dot(og.rename(h, hidden="source"), w, "source"))
        return h, h

    return og.scan(step, 0.0, x, "time")[1]


def by_hand(x, w):
    states = [np.zeros_like(x[:, 0], np.float64)]
    for t in range(x.shape[1]):
        states.append(np.tanh(x[:, t] + states[-1] @ w.T))
    return np.stack(states[1:], 1)


def draw(steps):
    return RNG.standard_normal((2, steps, HIDDEN), np.float32), RNG.standard_normal((HIDDEN, HIDDEN), np.float32) / 20


def test_new_arrays_and_another_stream_are_followed(launches):
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null):
        x, w = draw(5)
        launches.clear()
        with stream:
            found = recurrence(cupy.asarray(x), cupy.asarray(w)).get()
        assert len(launches) > 5 and {launch.stream for launch in launches} == {stream.ptr}
        np.testing.assert_allclose(found, by_hand(x, w), atol=2e-5)


@pytest.mark.parametrize("steps", [1, 7])
def test_a_weight_with_gaps_is_packed_once_a_call(steps, monkeypatch):
    copied, copy_into = [], CuPyAdapter.copy_into
    monkeypatch.setattr(CuPyAdapter, "copy_into", lambda s, a, b: (copied.append(a.size), copy_into(s, a, b)))
    for _ in range(2):
        x, w = draw(steps)
        copied.clear()
        found = recurrence(cupy.asarray(x), cupy.asarray(np.repeat(w, 2, 1))[:, ::2])
        assert copied.count(w.size) == 1
        np.testing.assert_allclose(found.get(), by_hand(x, w), atol=2e-5)
