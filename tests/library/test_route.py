"""`route`: the experts it chooses, and their weights."""

import numpy as np
import pytest
import torch
from library.against_torch import assert_close, assert_matches, assert_same_bits, normal, rows_for, widths_and_dtypes

import opgen as og
from opgen.specs.router import route

MIXTRAL = {"k": 2, "renormalize": True}
QWEN3 = {"k": 8, "renormalize": True}
GPT_OSS = {"k": 4, "renormalize": True}
DEEPSEEK_V3 = {"k": 8, "softmax": False, "renormalize": True, "groups": 8, "top_groups": 4, "scale": 2.5}


def best(scores, k):
    """`torch.topk`'s ids, with ties going to the lower one."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def oracle(logits, k, bias=None, scale=1.0, softmax=True, renormalize=False, groups=1, top_groups=1):
    p = logits.softmax(-1) if softmax else logits.sigmoid()
    scores = (p if bias is None else p + bias).detach().unflatten(-1, (groups, -1))
    group_scores = scores.sort(descending=True).values[..., :2].sum(-1)
    dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, best(group_scores, top_groups), False)
    ids = best(scores.masked_fill(dropped[..., None], -torch.inf).flatten(-2), k)
    weights = p.gather(-1, ids)
    return scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights), ids


def softmax_of_the_best(logits, k, renormalize):
    ids = best(logits, k)
    return logits.gather(-1, ids).softmax(-1), ids


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "experts, flags, expected",
    [(8, MIXTRAL, oracle), (128, QWEN3, oracle), (128, GPT_OSS, softmax_of_the_best), (256, DEEPSEEK_V3, oracle)],
    ids=["mixtral", "qwen3", "gpt-oss", "deepseek-v3"],
)
def test_models(experts, flags, expected, dtype):
    bias = {"bias": normal(experts, scale=0.1, seed=1)} if flags is DEEPSEEK_V3 else {}
    for rows in (0, 1, 67):
        logits = normal((rows, experts), dtype)
        (weights, ids), _ = assert_matches(route, expected, logits=logits, **bias, **flags, terms=0.25)
        assert (weights.dtype, ids.dtype) == (np.float32, np.int64)


@pytest.mark.parametrize("width, dtype", widths_and_dtypes(2))
def test_widths(width, dtype):
    assert_matches(route, oracle, logits=normal((rows_for(width), width), dtype), k=min(width, 3), terms=1 / width)


@pytest.mark.parametrize(
    "experts, biased, flags",
    [
        (5, False, {"k": 5, "softmax": False}),
        (60, True, {"k": 4}),
        (60, False, {"k": 6, "groups": 5, "top_groups": 2}),
        (12, True, {"k": 4, "groups": 3, "top_groups": 1, "softmax": False}),
        (6, True, {"k": 2, "groups": 6, "top_groups": 3}),
        (12, False, {"k": 3, "groups": 4, "top_groups": 4}),
    ],
    ids=["every expert", "bias alone", "groups alone", "a whole group", "groups of one", "every group"],
)
def test_other_configurations(experts, biased, flags):
    bias = {"bias": normal(experts, scale=0.1, seed=1)} if biased else {}
    assert_matches(route, oracle, logits=normal((3, 7, experts)), **bias, **flags, terms=0.25)


def test_bias_steers_the_choice_and_not_the_weights():
    logits, bias = normal((5, 60)), np.zeros(60, np.float32)
    bias[[41, 3, 17, 8]] = 8, 6, 4, 2
    (weights, ids), pullback = route.vjp(logits, bias, k=4)
    assert (ids == [41, 3, 17, 8]).all()
    assert_close(weights, torch.tensor(logits).double().softmax(-1)[:, [41, 3, 17, 8]])
    assert pullback((weights, None))["bias"] is None


def test_a_group_scores_its_two_best_and_negative_scores_stay_inside_it():
    bias = np.float32([9, 0, 0, 0, 4, 4, 4, 4, 5, 0, 5, -3]) - 20  # the groups' maxima and sums choose otherwise
    _, ids = route(np.zeros(12, np.float32), bias, k=4, groups=3, top_groups=1, softmax=False)
    assert ids.tolist() == [8, 10, 9, 11]


@pytest.mark.parametrize(
    "logits, expected",
    [
        ([np.nan] * 8, [0, 1]),
        ([1.5] * 8, [0, 1]),
        ([-np.inf] * 8, [0, 1]),
        ([-0.0, 0.0] * 4, [0, 1]),
        ([0, -200, -200, -200], [0, 1]),
        ([0, -300, -250, -200], [0, 3]),
        ([30, 40, 50, 60], [3, 2]),
        ([np.inf, 0, -np.nan, 0], [2, 0]),
    ],
)
@pytest.mark.parametrize("softmax", [True, False])
def test_ties_nan_and_saturation(logits, expected, softmax):
    with og.config(sanitize=True):
        _, ids = route(np.float32(logits), softmax=softmax, **MIXTRAL)
    assert ids.tolist() == expected


def test_a_row_of_nan_has_valid_ids_and_spoils_no_other():
    logits, bias = normal((9, 256)), normal(256, scale=0.1, seed=1)
    with og.config(sanitize=True):
        clean, _ = route(logits, bias, **DEEPSEEK_V3)
        logits[4] = np.nan
        weights, ids = route(logits, bias, **DEEPSEEK_V3)
    assert ids[4].tolist() == list(range(8))
    assert np.isnan(weights[4]).all()
    assert_same_bits(np.delete(weights, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"k": 0}, "k=0"),
        ({"k": 13}, "k=13"),
        ({"k": 5, "groups": 3}, "k=5 must be between 1 and 4"),
        ({"k": 2, "groups": 5}, "groups=5 must divide"),
        ({"k": 2, "groups": 0}, "groups=0"),
        ({"k": 2, "groups": 3, "top_groups": 4}, "top_groups=4"),
    ],
)
def test_impossible_choices_are_refused(flags, message):
    with pytest.raises(og.ArgumentError, match=message):
        route(normal((2, 12)), **flags)
