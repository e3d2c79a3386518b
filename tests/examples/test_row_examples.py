"""The row ops in `examples/`, with every gradient, against PyTorch; and their demos."""

import functools
import importlib.util
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from library.against_torch import assert_close, assert_matches, assert_same_bits, integers, normal, run

import opgen as og


@functools.cache
def example(name):
    found = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


@pytest.mark.parametrize("name", ["moe", "token_losses", "image_norms", "causal", "quantize", "embedding"])
def test_the_demo_runs(name, capsys):
    example(name).main()
    printed = capsys.readouterr().out
    assert printed
    assert "nan" not in printed


@pytest.mark.parametrize("leading, experts, slots, dtype", [((3, 67), 128, 8, "bfloat16"), ((1031,), 5, 2, "float32")])
def test_router_losses(leading, experts, slots, dtype):
    def oracle(logits, ids):
        load = torch.bincount(ids.flatten(), minlength=experts).double() / ids.numel()
        importance = logits.softmax(-1).reshape(-1, experts).mean(0)
        return experts * load @ importance, logits.logsumexp(-1).square().mean()

    logits, ids = normal((*leading, experts), dtype), integers((*leading, slots), experts)
    assert_matches(example("moe").router_losses, oracle, logits=logits, ids=ids, terms=1 / logits.size)


@pytest.mark.parametrize("shape, steps", [((37, 4, 4), 5), ((2, 48, 20), 2)])
def test_sinkhorn(shape, steps):
    def oracle(logits, steps):
        plan = logits.exp()
        for _ in range(steps):
            plan = F.normalize(F.normalize(plan, p=1, dim=-2), p=1, dim=-1)
        return plan

    assert_matches(example("moe").sinkhorn, oracle, logits=normal(shape), steps=steps, terms=1 / shape[-1])


@pytest.mark.parametrize("slots, width, dtype", [(8, 256, "bfloat16"), (3, 33, "float32")])
def test_combine(slots, width, dtype):
    def oracle(outputs, rows, weights):
        return torch.einsum("ts,tsf->tf", weights * (rows >= 0), outputs[rows])

    outputs, rows = normal((50, width), dtype), integers((19, slots), 50)
    rows[::3, 1] = -1
    weights = normal(rows.shape, seed=1)
    assert_matches(example("moe").combine, oracle, outputs=outputs, rows=rows, weights=weights, terms=1)


@pytest.mark.parametrize("vocab, dtype", [(33, "float32"), (40000, "bfloat16")])
def test_soft_capped_cross_entropy(vocab, dtype):
    def oracle(logits, labels, cap):
        return F.cross_entropy(cap * (logits / cap).tanh(), labels)

    logits, labels = normal((4, vocab), dtype, scale=4), integers(4, vocab)
    labels[1] = -100
    assert_matches(example("token_losses").soft_capped_cross_entropy, oracle, logits=logits, labels=labels, cap=5.0)


@pytest.mark.parametrize("vocab, dtype", [(33, "float32"), (40000, "bfloat16")])
def test_jsd_distillation(vocab, dtype):
    def oracle(student, teacher, temperature):
        p, q = (student / temperature).softmax(-1), (teacher / temperature).softmax(-1)
        return sum(F.kl_div(((p + q) / 2).log(), side, reduction="none").sum(-1) for side in (p, q)) / 2

    student, teacher = normal((3, vocab), dtype, scale=3), normal((3, vocab), dtype, scale=3, seed=1)
    op = example("token_losses").jsd_distillation
    terms = math.log(vocab) / vocab  # a mean probability times its logarithm
    assert_matches(op, oracle, student=student, teacher=teacher, temperature=2.0, terms=terms)


def rollouts(vocab, dtype):
    logits, tokens = normal((3, 5, vocab), dtype), integers((3, 5), vocab)
    log_prob = np.take_along_axis(logits.astype(np.float32), tokens[..., None], -1)[..., 0] - math.log(vocab) - 0.5
    return {
        "logits": logits,
        "tokens": tokens,
        "old_log_prob": log_prob + normal((3, 5), scale=0.3, seed=1),  # ratios inside the clip and on both sides
        "reference_log_prob": log_prob + normal((3, 5), seed=2),
        "advantage": np.float32([1.5, -0.7, -1.1]),
        "mask": np.arange(5) < np.array([[5], [2], [4]]),
    }


@pytest.mark.parametrize("vocab, dtype", [(33, "float32"), (40000, "bfloat16")])
def test_grpo_loss(vocab, dtype):
    def oracle(logits, tokens, old_log_prob, reference_log_prob, advantage, mask):
        log_prob = -F.cross_entropy(logits.transpose(1, 2), tokens, reduction="none")
        ratio, advantage = (log_prob - old_log_prob).exp(), advantage[:, None]
        policy = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
        kl = (reference_log_prob - log_prob).exp() - (reference_log_prob - log_prob) - 1
        return (policy + 0.04 * kl)[mask].mean()

    assert_matches(example("token_losses").grpo_loss, oracle, **rollouts(vocab, dtype))


def test_grpo_loss_ignores_whatever_the_mask_hides():
    op, arguments = example("token_losses").grpo_loss, rollouts(33, "float32")
    want, want_grads = run(op, **arguments)
    for name, junk in {"logits": np.nan, "tokens": -1, "old_log_prob": -np.inf, "reference_log_prob": np.nan}.items():
        arguments[name][~arguments["mask"]] = junk
    got, got_grads = run(op, **arguments)
    assert_same_bits(got, want)
    for name, gradient in want_grads.items():
        assert np.array_equal(got_grads[name], gradient), name


def images(shape, dtype):
    x = (normal(shape) + normal((shape[1], 1, 1), seed=3)).astype(dtype)
    return {"x": x, "weight": normal(shape[1], seed=1), "bias": normal(shape[1], seed=2)}


@pytest.mark.parametrize(
    "shape, groups, dtype",
    [((3, 6, 5, 7), 2, "float32"), ((2, 20, 48, 48), 2, "float16"), ((5, 4, 4, 4), 4, "float32")],
)
def test_group_norm(shape, groups, dtype):
    def oracle(x, weight, bias, groups):
        return F.group_norm(x, groups, weight, bias)

    assert_matches(example("image_norms").group_norm, oracle, **images(shape, dtype), groups=groups, terms=1)


@pytest.mark.parametrize("shape, dtype", [((9, 5, 3, 7), "float32"), ((4, 3, 56, 56), "float16")])
def test_batch_norm(shape, dtype):
    def oracle(x, weight, bias):
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
        return F.batch_norm(x, None, None, weight, bias, training=True), mean, variance

    assert_matches(example("image_norms").batch_norm, oracle, **images(shape, dtype), terms=1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_causal_softmax_compiles_once_for_every_length(dtype):
    def oracle(scores, scale):
        queries, keys = scores.shape[-2:]
        future = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        return (scale * scores).masked_fill(future, -torch.inf).softmax(-1)

    compiles = []
    for queries, keys in [(8, 8), (1, 1), (33, 33), (1, 31), (3, 4097), (2, 4096)]:
        scores = normal((2, 2, queries, keys), dtype, scale=4)
        assert_matches(example("causal").causal_softmax, oracle, scores=scores, scale=0.25, terms=1 / keys)
        compiles.append(og.cache_info().compiles)
    assert len(set(compiles)) == 1


def test_causal_softmax_hides_the_future_even_if_it_is_nan():
    scores = np.where(np.tri(3), 0, np.nan).astype(np.float32)
    y, grads = run(example("causal").causal_softmax, scores, cotangent=normal((3, 3)))
    assert_close(y, np.tri(3) / [[1], [2], [3]])
    assert np.isfinite(grads["scores"]).all()
    assert not np.triu(grads["scores"], 1).any()


@pytest.mark.parametrize("channels, taps, dtype", [(64, 4, "bfloat16"), (33, 3, "float32")])
def test_causal_conv(channels, taps, dtype):
    def oracle(x, weight, bias):
        past = F.pad(x.transpose(1, 2), (taps - 1, 0))
        return F.silu(F.conv1d(past, weight[:, None], bias, groups=channels)).transpose(1, 2)

    weight, bias = normal((channels, taps), seed=1), normal(channels, seed=2)
    for time in (1, 2, 37):
        x = normal((3, time, channels), dtype)
        assert_matches(example("causal").causal_conv, oracle, x=x, weight=weight, bias=bias, terms=1)


@pytest.mark.parametrize("bits, dtype", [(4, "float32"), (8, "bfloat16")])
def test_fake_quantize(bits, dtype):
    def oracle(x, step, bits):
        level = (x / step).clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        return (level + (level.round() - level).detach()) * step

    x, step = normal((67, 33), dtype), ((2 + normal(33, scale=0.2, seed=1)) / 2 ** (bits - 1)).astype(np.float32)
    _, grads = assert_matches(example("quantize").fake_quantize, oracle, x=x, step=step, bits=bits)
    assert 0 < np.count_nonzero(grads["x"]) < x.size


@pytest.mark.parametrize("vocab, width, dtype, padding", [(1000, 128, "bfloat16", None), (7, 33, "float32", 2)])
def test_embedding(vocab, width, dtype, padding):
    def oracle(table, ids, padding):
        return F.embedding(ids, table) * (ids != (-1 if padding is None else padding))[..., None]

    table = normal((vocab, width), dtype)
    for leading in [(0,), (3, 101)]:
        assert_matches(
            example("embedding").embedding, oracle, table=table, ids=integers(leading, vocab), padding=padding
        )


def test_an_embedding_id_out_of_range_gives_nan_and_teaches_nothing():
    rows, grads = run(example("embedding").embedding, normal((7, 33)), np.array([-1, 3, 7, 2**32 + 1]), 2)
    assert np.isnan(rows).all(-1).tolist() == [True, False, True, True]
    assert grads["table"].sum(-1).tolist() == [0, 0, 0, 33, 0, 0, 0]


def test_causal_conv_fits_its_five_sums_in_registers():
    kernels = example("causal").causal_conv.specialize().compile(arch="sm_90")
    assert {kernel.spill_bytes for kernel in kernels} == {0}
