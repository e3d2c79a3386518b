"""`attention`."""

import numpy as np
import pytest
import torch
import torch_twin
from library.against_torch import assert_close, assert_matches, assert_same_bits, normal, run, to_torch

import opgen as og
from opgen.specs.attention import attention

DIM = 8


def oracle(q, k, v, scale=None, softcap=None, lengths=None, offset=0, causal=False, window=None):
    """One query at a time, over a slice of the keys. PyTorch's own kernel is wrong for a scale that is not positive."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    y = torch.zeros_like(q)
    for row, time in np.ndindex(q.shape[0], q.shape[2]):
        stop = k.shape[2] if lengths is None else int(lengths[row])
        stop = max(0, min(stop, time + offset + 1)) if causal else stop
        start = max(0, time + offset + 1 - window) if window else 0
        scores = torch.einsum("hd,hsd->hs", q[row, :, time], k[row, :, start:stop])
        scores = scores * (DIM**-0.5 if scale is None else scale)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        y[row, :, time] = torch.einsum("hs,hsd->hd", scores.softmax(-1), v[row, :, start:stop])
    return y


def inputs(queries, keys, dtype="float32", kv_heads=2):
    shapes = {"q": (2, 4, queries, DIM), "k": (2, kv_heads, keys, DIM), "v": (2, kv_heads, keys, DIM)}
    return {name: normal(shape, dtype, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize(
    "queries, keys, kv_heads, causal",
    [(3, 70, 2, True), (70, 3, 2, True), (33, 33, 2, True), (5, 9, 4, False), (1, 1, 4, False)],
)
def test_it_is_pytorchs_attention(queries, keys, kv_heads, causal):
    def theirs(q, k, v, causal):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    assert_matches(attention, theirs, **inputs(queries, keys, kv_heads=kv_heads), causal=causal, terms=1)


def test_new_lengths_compile_nothing():
    attention(**inputs(3, 4), causal=True)
    compiles = og.cache_info().compiles
    attention(**inputs(6, 11), causal=True, offset=5)
    assert og.cache_info().compiles == compiles


def test_an_offset_continues_from_a_cache():
    whole = inputs(9, 9)
    last = attention(whole["q"][:, :, 6:], whole["k"], whole["v"], offset=6, causal=True)
    assert_close(last, oracle(*map(to_torch, whole.values()), causal=True)[:, :, 6:])


@pytest.mark.parametrize("window", [1, 8, 9, 2**31 - 1])
def test_windows(window):
    arguments = inputs(9, 9)
    y, _ = assert_matches(attention, oracle, **arguments, causal=True, window=window, terms=1)
    if window == 1:
        assert_same_bits(y, arguments["v"].repeat(2, 1))


@pytest.mark.parametrize("scale", [0.0, -0.7])
def test_a_scale_that_is_not_positive(scale):
    assert_matches(attention, oracle, **inputs(5, 5), scale=scale, causal=True, terms=1)


@pytest.mark.parametrize("offset", [-2, 0, 4])
def test_every_option_with_nan_in_the_padding(offset):
    arguments = inputs(6, 7, "float64", kv_heads=1)
    arguments["k"][0], arguments["v"][0] = np.nan, np.nan
    arguments["k"][1, :, 5:], arguments["v"][1, :, 5:] = np.nan, np.inf
    options = {"softcap": 1.5, "lengths": np.array([0, 5]), "offset": offset, "causal": True, "window": 3}
    y, grads = assert_matches(attention, oracle, **arguments, **options, terms=1)
    assert not any(blind[0].any() for blind in (y, *grads.values()))


def test_a_query_before_the_first_key_gives_zero():
    y, grads = assert_matches(attention, oracle, **inputs(5, 5), offset=-2, causal=True, terms=1)
    assert not y[:, :, :2].any() and not grads["q"][:, :, :2].any()


def test_no_keys_at_all():
    y, grads = run(attention, **inputs(3, 0), causal=True)
    assert y.shape == (2, 4, 3, DIM) and not y.any() and not grads["q"].any()


def test_a_length_out_of_range_spoils_its_sequence():
    with og.config(backend="reference"):
        y = attention(**inputs(3, 4), lengths=np.array([5, 4]))
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


@pytest.mark.parametrize(
    "kv_heads, options, message",
    [
        (3, {}, "3 heads must divide"),
        (2, {"window": 4}, "needs causal"),
        (2, {"window": 0, "causal": True}, "at least 1"),
        (2, {"softcap": 0.0}, "softcap"),
    ],
)
def test_a_wrong_call_is_named(kv_heads, options, message):
    with pytest.raises(og.ArgumentError, match=message):
        attention(**inputs(3, 3, kv_heads=kv_heads), **options)


def assert_fused_matches(arguments, **options):
    """In bfloat16, to a few roundings of the largest element. Gives the output and the gradients."""
    assert "multiply_tiles" in attention.specialize(**arguments, **options).source
    with og.config(sanitize=True):
        torch_twin.assert_matches(attention, oracle, **arguments, **options, tolerance=2**-6)
    return run(attention, **arguments, **options)


@pytest.mark.parametrize("queries, keys, offset", [(3, 70, 0), (70, 3, 0), (3, 70, 67), (140, 140, -70)])
def test_fused_alignments(queries, keys, offset):
    y, grads = assert_fused_matches(inputs(queries, keys, "bfloat16"), scale=0.4, offset=offset, causal=True)
    blind = max(-offset, 0)
    assert not y[:, :, :blind].any() and not grads["q"][:, :, :blind].any()


@pytest.mark.parametrize("scale", [0.0, -0.7])
def test_fused_with_a_scale_that_is_not_positive(scale):
    assert_fused_matches(inputs(140, 140, "bfloat16"), scale=scale, causal=True)


@pytest.mark.parametrize("window, lengths", [(139, (140, 139)), (2**31 - 1, (140,))])
def test_fused_windows_up_to_the_length_and_beyond(window, lengths):
    for length in lengths:
        arguments = inputs(length, length, "bfloat16")
        y, _ = assert_fused_matches(arguments, scale=0.4, causal=True, window=window)
        assert np.array_equal(y, attention(**arguments, scale=0.4, causal=True)) == (window >= length)


def test_a_fused_window_of_one_returns_the_values():
    arguments = inputs(140, 140, "bfloat16")
    y, grads = run(attention, **arguments, causal=True, window=1)
    assert_same_bits(y, arguments["v"].repeat(2, 1))
    assert (grads["v"] == 2).all() and max(np.abs(grads[name]).max() for name in "qk") < 1e-5


@pytest.mark.parametrize("options", [{}, {"softcap": 1.5, "offset": -2, "causal": True, "window": 30}], ids=str)
def test_fused_with_nan_in_the_padding_and_a_sequence_with_no_keys(options):
    arguments = inputs(140, 150, "bfloat16")
    arguments["k"][0], arguments["v"][0] = np.nan, np.nan
    arguments["k"][1, :, 70:], arguments["v"][1, :, 70:] = np.nan, np.inf
    y, grads = assert_fused_matches(arguments, lengths=np.array([0, 70]), **options)
    assert not any(blind[0].any() for blind in (y, *grads.values()))
