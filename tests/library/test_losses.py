"""`cross_entropy`."""

import numpy as np
import pytest
import torch
from library.against_torch import (
    assert_close,
    assert_matches,
    assert_same_bits,
    integers,
    normal,
    rows_for,
    run,
    wide,
    widths_and_dtypes,
)

import opgen as og
from opgen.specs.losses import cross_entropy

REDUCTIONS = ("mean", "sum", "none")


def oracle(logits, labels, **options):
    loss = torch.nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)
    return loss.reshape(labels.shape) if loss.ndim else loss


def oracle_smoothing_by_hand(logits, labels, label_smoothing, reduction):
    """PyTorch's own smoothing leaves its gradient 400 roundings off at 4,097 classes: too far to judge float64."""
    counted = labels != -100
    uniform = (logits.logsumexp(-1) - logits.mean(-1)) * counted
    uniform = {"none": uniform, "sum": uniform.sum(), "mean": uniform.sum() / counted.sum()}[reduction]
    return (1 - label_smoothing) * oracle(logits, labels, reduction=reduction) + label_smoothing * uniform


def batch(leading, vocab, dtype="float32"):
    return {"logits": normal((*leading, vocab), dtype, scale=2), "labels": integers(leading, vocab)}


@pytest.mark.parametrize(
    "vocab, dtype, reduction",
    [(*case, REDUCTIONS[number % 3]) for number, case in enumerate(widths_and_dtypes(3))]
    + [(50257, "bfloat16", "none"), (50257, "float32", "sum"), (131072, "bfloat16", "mean")],
)
def test_vocabularies(vocab, dtype, reduction):
    arguments = batch([rows_for(vocab)], vocab, dtype)
    arguments["labels"][:3] = 0, -100, vocab - 1
    for label_smoothing in (0.0, 0.1):
        options = {"label_smoothing": label_smoothing, "reduction": reduction}
        terms = 1 / vocab / rows_for(vocab)
        loss, _ = assert_matches(cross_entropy, oracle_smoothing_by_hand, **arguments, **options, terms=terms)
        assert loss.dtype == wide(dtype)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("leading", [(), (5, 7), (2053,)])
def test_any_leading_axes(leading, reduction):
    arguments = batch(leading, 3)
    arguments["labels"] = np.asarray(arguments["labels"])
    terms = 1 / arguments["labels"].size if reduction == "mean" else 1  # a probability near 1, less the target
    assert_matches(cross_entropy, oracle, **arguments, label_smoothing=0.2, reduction=reduction, terms=terms)


def test_a_class_can_be_the_ignored_one():
    assert_matches(cross_entropy, oracle, **batch([40], 3), ignore_index=1, terms=1 / 40)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("rows", [0, 2])
def test_no_counted_row_gives_zero(rows, reduction):
    logits = np.float32([[1, 2, 3], [0, 0, 0]])[:rows]
    loss, grads = run(cross_entropy, logits, np.full(rows, -100), reduction=reduction)
    assert loss == 0
    assert not grads["logits"].any()


@pytest.mark.parametrize("padding", [-np.inf, np.inf, np.nan, 10])
@pytest.mark.parametrize("label_smoothing, expected", [(0.0, 0.407606), (0.2, 0.607606)])
def test_an_ignored_row_may_hold_anything(padding, label_smoothing, expected):
    logits = np.float32([[1, 2, 3], [padding] * 3])
    loss, grads = run(cross_entropy, logits, np.array([2, -100]), label_smoothing=label_smoothing)
    assert_close(loss, expected)
    assert np.isfinite(grads["logits"][0]).all()
    assert not grads["logits"][1].any()


def test_smoothing_does_not_count_ignored_rows():
    loss, _ = run(cross_entropy, np.float32([[1, 2, 3], [10, 0, 0]]), np.array([2, -100]), label_smoothing=0.2)
    assert_close(loss, 0.607606)


@pytest.mark.parametrize("vocab, dtype", [(3, "float32"), (50257, "bfloat16")])
def test_masked_classes(vocab, dtype):
    logits = normal((2, vocab), dtype)
    logits[0, :-2] = logits[1, 2:] = -np.inf
    assert_matches(cross_entropy, oracle, logits=logits, labels=np.array([vocab - 1, 0]), reduction="none")


def test_large_logits_keep_their_normaliser():
    loss, grads = run(cross_entropy, np.float32([[1e8, 1e8]]), np.array([1]), reduction="none")
    assert_close(loss, [0.693147])
    assert_close(grads["logits"], [[0.5, -0.5]])


def test_a_cotangent_of_stride_zero():
    _, pullback = cross_entropy.vjp(np.zeros((2, 2), np.float32), np.array([0, 1]), reduction="none")
    assert_close(pullback(np.broadcast_to(np.float32(1), 2))["logits"], [[-0.5, 0.5], [0.5, -0.5]])


def test_swapped_leading_axes():
    logits = (np.arange(12, dtype=np.float32) ** 2 / 10).reshape(2, 2, 3).swapaxes(0, 1)
    labels = np.zeros((2, 2), np.int64)
    loss, _ = assert_matches(cross_entropy, oracle, logits=logits, labels=labels, reduction="none")
    assert_close(loss, [[1.280099, 3.049934], [2.075281, 4.131705]])


@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1, 2**32 - 100])
def test_a_label_out_of_range_spoils_its_row_and_any_total(bad):
    logits, labels = batch([5], 3).values()
    clean, clean_grads = run(cross_entropy, logits, labels, reduction="none")
    labels[2] = bad
    loss, grads = run(cross_entropy, logits, labels, reduction="none")
    for got, want in [(loss, clean), (grads["logits"], clean_grads["logits"])]:
        assert np.isnan(got[2]).all()
        assert_same_bits(np.delete(got, 2, 0), np.delete(want, 2, 0))
    loss, grads = run(cross_entropy, logits, labels)
    assert np.isnan(loss)
    assert np.isnan(grads["logits"][2]).all()


@pytest.mark.parametrize(
    "wrong", [{"label_smoothing": -0.1}, {"label_smoothing": 1.5}, {"label_smoothing": np.nan}, {"reduction": "max"}]
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(og.ArgumentError, match=next(iter(wrong))):
        cross_entropy(**batch([5], 3), **wrong)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_class_weights(reduction):
    arguments, weight = batch([3, 5], 7), np.float32([0.5, 2, 0, 1, 3, 0.25, 1.5])
    arguments["labels"][0, :2] = -100, 2
    for options in ({}, {"label_smoothing": 0.2}, {"label_smoothing": 0.2, "ignore_index": 4}):
        if "ignore_index" in options:
            arguments["labels"][0, 0] = 4
        loss, pullback = cross_entropy.vjp(**arguments, weight=weight, reduction=reduction, **options)
        logits, labels = torch.tensor(arguments["logits"]).double().requires_grad_(), torch.tensor(arguments["labels"])
        expected = oracle(logits, labels, weight=torch.tensor(weight).double(), reduction=reduction, **options)
        expected.sum().backward()
        np.testing.assert_allclose(loss, expected.detach(), rtol=2e-6)
        np.testing.assert_allclose(pullback(np.ones_like(loss))["logits"], logits.grad, atol=1e-6)


def test_class_weights_have_a_gradient_and_may_total_zero():
    og.check(cross_entropy, vocab=7, logits="float32", weight="float32")
    loss, grads = run(cross_entropy, **batch([4], 7), weight=np.zeros(7, np.float32))
    assert loss == 0 and not grads["logits"].any()
