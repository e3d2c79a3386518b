"""The sequence examples run, and agree with their formulas written as loops in PyTorch."""

import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch_twin import assert_matches, padded

import opgen as og
from opgen.specs.recurrent import RNNWeights

EXAMPLES = Path(__file__).parents[2] / "examples"
LENGTHS = np.array([3, 5, 1])


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


@functools.cache
def load(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def draw(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


def test_layer_norm_lstm():
    example, hidden = load("layer_norm_lstm"), 6

    def direction(x, weights, steps):
        h = c = torch.zeros(hidden, dtype=torch.float64)
        y = x.new_zeros(len(x), hidden)
        for t in steps:
            gates = (weights.linear.w_ih @ x[t] + weights.linear.w_hh @ h).view(4, hidden)
            i, f, g, o = functional.layer_norm(gates, [hidden]) * weights.gain + weights.shift
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            y[t] = h = o.sigmoid() * functional.layer_norm(c, [hidden]).tanh()
        return y

    def twin(x, forward, backward, lengths):
        both = (
            [direction(row, forward, range(n)), direction(row, backward, range(n)[::-1])] for row, n in zip(x, lengths)
        )
        return torch.stack([torch.cat(pair, 1) for pair in both])

    def weights(seed):
        w_ih, w_hh, *affine = draw((4 * hidden, 2), (4 * hidden, hidden), (4, hidden), (4, hidden), seed=seed)
        return example.Weights(RNNWeights(w_ih, w_hh), *affine)

    assert_matches(example.layer_norm_lstm, twin, padded(*draw((3, 5, 2)), LENGTHS), weights(1), weights(2), LENGTHS)


def test_layer_norm_lstm_takes_under_25_lines():
    spec = (EXAMPLES / "layer_norm_lstm.py").read_text().partition("def main")[0]
    assert sum(bool(line) for line in spec.splitlines()) < 25


def test_rg_lru():
    example = load("rg_lru")

    def twin(x, recurrence, admission, rate, lengths):
        decay = torch.sigmoid(-rate) ** (8 * functional.linear(x, *recurrence).sigmoid())
        drive = (1 - decay**2).sqrt() * functional.linear(x, *admission).sigmoid() * x
        states = [drive[:, 0]]
        for t in range(1, x.shape[1]):
            states.append(decay[:, t] * states[-1] + drive[:, t])
        return torch.stack(states, 1) * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]

    x, rate, *w = draw((3, 5, 4), 4, (4, 4), 4, (4, 4), 4)
    assert_matches(example.rg_lru, twin, padded(x, LENGTHS), example.Gate(*w[:2]), example.Gate(*w[2:]), rate, LENGTHS)


def test_selective_scan():
    def twin(u, delta, a, b, c, skip, lengths):
        h, y, dt = 0, [], functional.softplus(delta)
        for t in range(u.shape[1]):
            h = torch.exp(dt[:, t, :, None] * a) * h + torch.einsum("bc,bs->bcs", dt[:, t] * u[:, t], b[:, t])
            y.append(torch.einsum("bcs,bs->bc", h, c[:, t]) + skip * u[:, t])
        return torch.stack(y, 1) * (torch.arange(u.shape[1]) < lengths[:, None])[..., None]

    u, delta, b, c = (padded(array, LENGTHS) for array in draw((3, 5, 6), (3, 5, 6), (3, 5, 4), (3, 5, 4)))
    a, skip = draw((6, 4), 6, seed=1)
    assert_matches(load("selective_scan").selective_scan, twin, u, delta, -np.abs(a), b, c, skip, LENGTHS)


def test_gae():
    def twin(rewards, values, done, last_value, discount, decay):
        errors = rewards + discount * ~done * torch.cat([values[1:], last_value[None]]) - values
        advantages = torch.zeros_like(errors)
        for t, env in np.ndindex(*errors.shape):
            for later in range(t, len(errors)):
                advantages[t, env] += (discount * decay) ** (later - t) * errors[later, env]
                if done[later, env]:
                    break
        return advantages, advantages + values

    rewards, values, chance, last_value = draw((9, 3), (9, 3), (9, 3), 3)
    assert_matches(load("gae_returns").gae, twin, rewards, values, chance > 0.7, last_value, 0.875, 0.8)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("layer_norm_lstm", "outputs (3, 10, 32)"),
        ("rg_lru", "states (2, 100, 32)"),
        ("selective_scan", "outputs (2, 50, 8)"),
        ("gae_returns", "[1.75 1.5  1.   1.75 1.5  1.  ]"),
    ],
)
def test_runs_as_a_script(name, printed, capsys):
    with og.config(sanitize=False):
        load(name).main()
    assert printed in capsys.readouterr().out
