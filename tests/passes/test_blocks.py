"""Scans with large carries, whose backward recomputes a few steps at a time in registers."""

from typing import Annotated

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from library.against_torch import normal
from torch_twin import assert_matches, padded

import opgen as og

Channels = Annotated[og.Float, "batch time channel"]
States = Annotated[og.Float, "batch time state"]
Keys = Annotated[og.Float, "batch time key"]
Values = Annotated[og.Float, "batch time value"]


@og.op
def selective(u: Channels, delta: Channels, a: Annotated[og.Float, "channel state"], b: States, c: States) -> Channels:
    def step(h, now):
        u, delta, b, c = now
        dt = og.softplus(delta)
        h = og.exp(-dt * a * a) * h + dt * u * b
        return h, og.sum(h * c, "state")

    return og.scan(step, 0.0, (u, delta, b, c), "time")[1]


def selective_twin(u, delta, a, b, c):
    h, ys = 0, [u[:, :0]]
    for t in range(u.shape[1]):
        dt = F.softplus(delta[:, t, :, None])
        h = (-dt * a * a).exp() * h + dt * u[:, t, :, None] * b[:, t, None]
        ys.append((h * c[:, t, None]).sum(-1)[:, None])
    return torch.cat(ys, 1) + 0 * (delta.sum() + a.sum() + b.sum() + c.sum())


@og.op
def gated(
    q: Keys, k: Keys, v: Values, g: Keys, lengths: Annotated[og.Int, "batch"], *, reverse: og.Comptime[bool]
) -> tuple[Values, Annotated[og.Float, "batch key value"]]:
    def step(state, now):
        q, k, v, g = now
        state = og.sigmoid(g) * state + k * v
        return state, og.dot(q, state, "key")

    last, y = og.scan(step, 0.0, (q, k, v, g), "time", lengths=lengths, reverse=reverse)
    return y, last


def gated_twin(q, k, v, g, lengths, reverse):
    state, ys = torch.zeros(len(q), q.shape[2], v.shape[2], dtype=q.dtype), {}
    for t in range(q.shape[1])[:: -1 if reverse else 1]:
        active = (t < lengths)[:, None, None]
        state = torch.where(active, g[:, t, :, None].sigmoid() * state + k[:, t, :, None] * v[:, t, None], state)
        ys[t] = (active * q[:, t, :, None] * state).sum(1)
    return torch.stack([ys[t] for t in sorted(ys)], 1), state


@pytest.mark.parametrize("workspace", [1 << 20, 30000, 0])
@pytest.mark.parametrize("steps", [0, 1, 8, 67])
def test_a_selective_scan(steps, workspace):
    shapes = {"u": (2, steps, 37), "delta": (2, steps, 37), "a": (37, 16), "b": (2, steps, 16), "c": (2, steps, 16)}
    given = {name: normal(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    assert "_checkpoints" in str(selective.specialize(**given).ir("block_scans")).partition("in chunks")[0]
    with og.config(workspace=workspace, sanitize=True):
        assert_matches(selective, selective_twin, **given, tolerance=2e-6)


@pytest.mark.parametrize("workspace", [1 << 22, 50000])
def test_a_matrix_of_states_with_nan_past_each_length(workspace):
    lengths = np.array([67, 13, 0])
    given = {name: padded(normal((3, 67, 7 if name == "v" else 72), seed=n), lengths) for n, name in enumerate("qkvg")}
    with og.config(workspace=workspace, sanitize=True):
        assert_matches(gated, gated_twin, **given, lengths=lengths, reverse=True, tolerance=2e-6)


def test_documents_that_reset_the_state():
    @og.op
    def packed(u: Channels, b: States, starts: Annotated[og.Bool, "batch time"]) -> Channels:
        def step(h, now):
            h = og.where(now[2], 0, 0.9 * h) + now[0] * now[1]
            return h, og.sum(h * h, "state")

        return og.scan(step, 0.0, (u, b, starts), "time")[1]

    def twin(u, b, starts):
        h, ys = torch.zeros(()), []
        for t in range(u.shape[1]):
            h = torch.where(starts[:, t, None, None], 0, 0.9 * h) + u[:, t, :, None] * b[:, t, None]
            ys.append((h * h).sum(-1))
        return torch.stack(ys, 1)

    given = {"u": normal((2, 67, 37)), "b": normal((2, 67, 16), seed=1), "starts": normal((2, 67), seed=2) > 1.5}
    assert "_checkpoints" in str(packed.specialize(**given).ir("block_scans"))
    assert_matches(packed, twin, **given, tolerance=2e-6)
    given["u"][:, 3], given["starts"][:, 13] = np.nan, True
    y, pullback = packed.vjp(**given)
    assert np.isfinite(y[:, 13:]).all() and np.isfinite(pullback(np.ones_like(y))["u"][:, 13:]).all()


def test_a_real_size_stores_an_eighth_of_its_carries_and_saves_none():
    shapes = dict.fromkeys(("u", "delta"), "bf16[8, 2048, 1536]") | dict.fromkeys("bc", "bf16[8, 2048, 16]")
    cost = selective.specialize(**shapes, a="f32[1536, 16]").cost()
    carries = 4 * 8 * 2048 * 1536 * 16
    assert cost.saved_bytes == 0 and cost.peak_bytes < 0.7 * carries and cost.launches < 40
    assert sum(step.times * step.bytes_moved for step in cost.steps) < 3 * carries
