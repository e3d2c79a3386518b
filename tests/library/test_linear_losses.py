"""`linear_cross_entropy`."""

import numpy as np
import pytest
import torch
from library.against_torch import assert_close, assert_matches, assert_same_bits, integers, normal, run, to_torch

import opgen as og
from opgen.specs.linear_losses import linear_cross_entropy

FEATURE, VOCAB = 8, 37


def oracle(x, weight, labels, bias=None, softcap=None, **options):
    logits = torch.nn.functional.linear(x, weight, bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = torch.nn.functional.cross_entropy(logits.reshape(-1, VOCAB), labels.reshape(-1), **options)
    return loss.reshape(labels.shape) if loss.ndim else loss


def batch(*leading, dtype="float32"):
    arguments = {"x": normal((*leading, FEATURE), dtype), "weight": normal((VOCAB, FEATURE), dtype, 0.5, seed=1)}
    return arguments | {"labels": integers(leading, VOCAB), "bias": normal(VOCAB, dtype, seed=2)}


def true_gradients(arguments, cotangent=1.0, **options):
    tensors = {name: to_torch(value) for name, value in arguments.items()}
    (oracle(**tensors, **options) * to_torch(cotangent)).sum().backward()
    return {name: tensor.grad for name, tensor in tensors.items() if name != "labels"}


def test_the_mean_leaves_out_ignored_tokens():
    arguments = batch(11)
    arguments["labels"][:3] = 0, -100, VOCAB - 1
    assert_matches(linear_cross_entropy, oracle, **arguments)


def test_every_option():
    options = {"ignore_index": 3, "label_smoothing": 0.1, "softcap": 2.0, "reduction": "sum"}
    arguments = batch(3, 5, dtype="float64") | {"bias": None}
    arguments["labels"][1, 2] = 3
    assert_matches(linear_cross_entropy, oracle, **arguments, **options)


def test_an_ignored_token_may_hold_nan():
    arguments = batch(11)
    arguments["labels"][4] = -100
    want = true_gradients(arguments, softcap=2.0)
    arguments["x"][4] = np.nan
    loss, grads = run(linear_cross_entropy, **arguments, softcap=2.0)
    assert np.isfinite(loss)
    for name in want:
        assert_close(grads[name], want[name], name=name)


def test_each_tokens_cotangent_enters_before_the_sum():
    arguments, cotangent = batch(11), np.arange(11, dtype=np.float32)
    _, grads = run(linear_cross_entropy, **arguments, cotangent=cotangent, reduction="none")
    for name, want in true_gradients(arguments, cotangent, reduction="none").items():
        assert_close(grads[name], want, name=name)


@pytest.mark.parametrize("name", ["x", "weight"])
def test_one_gradient_alone(name):
    arguments = batch(11)
    _, grads = run(linear_cross_entropy, **arguments, wrt=[name])
    assert list(grads) == [name]
    assert_close(grads[name], true_gradients(arguments)[name])


def test_a_second_backward_leaves_the_first_alone():
    arguments = batch(11)
    _, pullback = linear_cross_entropy.vjp(**arguments)
    first = pullback(3.0)
    kept = {name: gradient.copy() for name, gradient in first.items()}
    second = pullback(-0.5)
    for name, want in true_gradients(arguments).items():
        assert_same_bits(first[name], kept[name])
        assert_close(first[name], 3 * want)
        assert_close(second[name], -0.5 * want)


def test_words_that_are_never_a_label_keep_their_own_accuracy():
    arguments = batch(3000, dtype="bfloat16")
    arguments["labels"] //= 2
    arguments["bias"][19:] = -20
    _, pullback = linear_cross_entropy.vjp(**arguments)
    got, want = pullback(1.0)["weight"].astype(np.float64), true_gradients(arguments)["weight"].numpy()
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max() < 2**-7  # two roundings to bfloat16: a product's operand, and the result


def test_a_cap_of_zero_is_refused():
    with pytest.raises(og.ArgumentError, match="softcap"):
        linear_cross_entropy(**batch(11), softcap=0.0)
