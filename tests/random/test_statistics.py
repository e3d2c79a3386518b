"""Statistics of the draws, for 100 keys. Each is a z-score, and each is shown to catch a planted fault."""

import math
from statistics import NormalDist
from typing import Annotated

import numpy as np
import pytest

import opgen as og
from opgen.specs.dropout import SELU_FLOOR, alpha_dropout, dropout

SHAPE = (16, 32, 64)
KEYS = [og.key(seed) for seed in range(100)]
# Of the under 10,000 scores here, a perfect generator puts any beyond this bound with probability 1 in 1,000.
BOUND = NormalDist().inv_cdf(1 - 1e-3 / 10_000 / 2)


def masks(keys, p=0.5):
    ones = np.ones(SHAPE, np.float32)
    return np.stack([dropout(ones, p, key) > 0 for key in keys])


def passes(samples, mean, variance):
    """Whether each key's samples, and all of them together, average `mean` within their standard error's bound."""
    errors = samples.reshape(len(samples), -1).mean(1, dtype=np.float64) - mean
    scores = errors / math.sqrt(variance / samples[0].size)
    return max(np.abs(scores).max(), abs(scores.sum()) / math.sqrt(len(scores))) < BOUND


def independent(a, b):
    return passes(a == b, 0.5, 0.25)


@pytest.fixture(scope="module")
def halves():
    return masks(KEYS)


def leaking(a, b, share=0.01):
    """`b`, with a small share of its elements copied from `a`."""
    return np.where(np.random.default_rng(0).random(a.shape) < share, a, b)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_the_keep_rate(p):
    assert passes(masks(KEYS, p), 1 - p, p * (1 - p))
    assert not passes(masks(KEYS, p + 0.003), 1 - p, p * (1 - p))


@pytest.mark.parametrize("axis", [1, 2, 3])
@pytest.mark.parametrize("lag", [1, 2, 3, 4, 8])
def test_neighbours_are_independent(halves, axis, lag):
    along = np.moveaxis(halves, axis, -1)
    here, there = along[..., :-lag], along[..., lag:]
    assert independent(here, there)
    assert not independent(here, leaking(here, there))


def successive(seed):
    generator = og.Generator(seed)
    return generator.next_key(), generator.next_key()


PAIRS = {
    "successive keys": successive,
    "successive seeds": lambda seed: (og.key(2 * seed), og.key(2 * seed + 1)),
    "split keys": lambda seed: og.key(seed).split(),
    "a key and its child": lambda seed: (og.key(seed), og.key(seed).split()[0]),
    "folded keys": lambda seed: (og.key(seed).fold(0), og.key(seed).fold(1)),
}


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_related_keys_are_independent(pair):
    first, second = map(masks, zip(*map(pair, range(100))))
    assert independent(first, second)
    assert not independent(first, leaking(first, second))


@pytest.mark.parametrize("p", [0.05, 0.5])
def test_alpha_dropout_keeps_mean_0_and_variance_1(p):
    x = np.random.default_rng(0).standard_normal((len(KEYS), *SHAPE), np.float32)
    y = np.stack([alpha_dropout(row, p, key) for row, key in zip(x, KEYS)])
    # y is normal with mean `kept` and variance `a2` where it is kept, and is `dropped` elsewhere.
    a2 = 1 / ((1 - p) * (1 + p * SELU_FLOOR**2))
    kept, dropped = -math.sqrt(a2) * SELU_FLOOR * p, math.sqrt(a2) * SELU_FLOOR * (1 - p)
    fourth_moment = (1 - p) * (kept**4 + 6 * kept**2 * a2 + 3 * a2**2) + p * dropped**4
    assert passes(y, 0, 1) and passes(y * y, 1, fourth_moment - 1)
    assert not passes(y + 0.006, 0, 1) and not passes((1.005 * y) ** 2, 1, fourth_moment - 1)


def test_normal_has_the_normal_moments_and_tails():
    @og.op
    def draw(x: Annotated[og.Float, "..."], key: og.Key | None = None) -> Annotated[og.Float, "..."]:
        return og.normal(key, ...)

    def fits(z):
        tail = 2 * NormalDist().cdf(-3)
        return [passes(z, 0, 1), passes(z * z, 1, 2), passes(np.abs(z) > 3, tail, tail * (1 - tail))]

    z = np.stack([draw(np.empty(SHAPE, np.float32), key) for key in KEYS])
    assert all(fits(z))
    assert not any(fits(1.02 * z + 0.01))
