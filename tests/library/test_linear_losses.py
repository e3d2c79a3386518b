"""`linear_cross_entropy`."""

import numpy as np
import pytest
import torch
from library.against_torch import assert_close, assert_matches, assert_same_bits, integers, normal, run, to_torch
from usage import usage

import opgen as og
from opgen.specs.linear_losses import linear_cross_entropy
from opgen.specs.losses import cross_entropy

FEATURE, VOCAB = 8, 37


@pytest.fixture(autouse=True, params=[4 * 4 * VOCAB, 2**20], ids=["in chunks", "whole"])
def workspace(request):
    with og.config(workspace=request.param):
        yield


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


def test_a_gradient_that_is_not_asked_for_costs_nothing():
    arguments = batch(11, dtype="bfloat16") | {"bias": None}
    both, head, tokens, plain = (
        usage(linear_cross_entropy, **arguments, wrt=wrt) for wrt in (None, ["weight"], ["x"], [])
    )
    assert [sum(u.products) / (2 * 11 * FEATURE * VOCAB) for u in (both, head, tokens, plain)] == [3, 2, 2, 1]
    if len(plain.products) > 1:  # in chunks, the forward keeps the gradients in float32, and a few numbers
        assert both.saved_bytes - head.saved_bytes == 4 * arguments["x"].size
        assert both.saved_bytes - tokens.saved_bytes == 4 * arguments["weight"].size
    assert plain.saved_bytes == 0 and plain.peak_bytes < min(head.peak_bytes, tokens.peak_bytes)
    assert max(head.peak_bytes, tokens.peak_bytes) <= both.peak_bytes


def test_pytorch_asks_only_for_what_it_needs(monkeypatch):
    tensors, matmul, flops = {name: torch.from_numpy(x) for name, x in batch(11).items()}, np.matmul, []
    monkeypatch.setattr(np, "matmul", lambda a, b, **out: flops.append(a.size * b.shape[-1]) or matmul(a, b, **out))
    tensors["x"].requires_grad_()
    with torch.no_grad():
        linear_cross_entropy(**tensors)
    assert sum(flops) == 11 * FEATURE * VOCAB
    linear_cross_entropy(**tensors).backward()
    assert sum(flops) == 3 * 11 * FEATURE * VOCAB


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("labels", [[], [-100] * 11, [1] * 5 + [VOCAB] + [2] * 5, [-1] + [3] * 10], ids=str)
def test_no_tokens_and_odd_labels_give_what_the_unfused_ops_give(labels, reduction):
    arguments = batch(len(labels)) | {"labels": np.array(labels, np.int64)}
    cotangent = np.ones(len(labels), np.float32) if reduction == "none" else 1.0
    loss, grads = run(linear_cross_entropy, **arguments, cotangent=cotangent, reduction=reduction)
    x, weight, labels, bias = map(to_torch, arguments.values())
    with og.config(backend="reference"):
        unfused = cross_entropy(x @ weight.T + bias, labels, reduction=reduction)
        unfused.sum().backward()
    for got, want in zip((loss, *grads.values()), (unfused, x.grad, weight.grad, bias.grad), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_with_a_loss_scale_loses_no_gradient(reduction):
    """Half of the words have probabilities of about 1e-6, and slopes that float16 holds only under the scale."""
    arguments, scale = batch(300, dtype="float16"), 2.0**16
    arguments["labels"] //= 2
    arguments["bias"][19:] = -11
    arguments["weight"] /= 8
    cotangent = np.float32(scale) if reduction == "mean" else np.full(300, scale / 300, np.float32)
    _, grads = run(linear_cross_entropy, **arguments, cotangent=np.asarray(cotangent), reduction=reduction)
    want = true_gradients(arguments, np.asarray(cotangent), reduction=reduction)
    for name in ("x", "weight"):
        errors = np.linalg.norm(grads[name].astype(np.float64) - want[name].numpy(), axis=1)
        assert (errors <= 2**-8 * want[name].norm(dim=1).numpy()).all(), name


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum", "bias": "bf16", "softcap": 30.0, "label_smoothing": 0.1}, {"reduction": "none"}],
    ids=str,
)
def test_llama_3s_head_fits_in_3_gibibytes(options):
    with og.config(workspace=512 << 20):
        cost = linear_cross_entropy.specialize(x="bf16[8192, 4096]", weight="bf16[128256, 4096]", **options).cost()
    products = 4 if options.get("reduction") == "none" else 3
    assert cost.peak_bytes <= 3 << 30 and cost.product_flops == {"bfloat16": products * 2 * 8192 * 4096 * 128256}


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
