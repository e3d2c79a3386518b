"""Two products with pointwise work and reductions between them, fused on tensor cores."""

import math
import re
from typing import Annotated

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from library.against_torch import assert_same_bits, normal, to_torch
from passes import pair_specs
from passes.pair_specs import CASES, K, Q, arguments, scores_of
from torch_twin import assert_close, assert_matches

import opgen as og
from opgen.runtime.cuda import nvrtc, sass

ROUNDING = {"bfloat16": 2**-6, "float16": 2**-9}  # a few roundings, relative to the largest element


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def at_real_size(op, dim=128, length=8192):
    return op.specialize(**dict.fromkeys("qkv", f"bf16[1, 32, {length}, {dim}]"))


def is_fused(specialized):
    return "multiply_tiles" in specialized.source and not re.search(r"^ *dot ", str(specialized.plan), re.MULTILINE)


@pytest.mark.parametrize("name", CASES)
def test_each_variant_is_fused_and_right(name):
    (op, twin, *_), given = CASES[name], arguments(name, 150, 133)
    assert is_fused(op.specialize(**given))
    assert_matches(op, twin, **given, tolerance=ROUNDING["bfloat16"])


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (3, 70), (70, 3), (128, 64), (33, 300)])
@pytest.mark.parametrize("name", ["full", "window_and_first", "documents", "shared_bias"])
def test_other_lengths_compile_nothing(name, queries, keys):
    op, twin, *_ = CASES[name]
    op.vjp(**arguments(name, 2, 2))[1](arguments(name, 2, 2)["q"])
    compiles = og.cache_info().compiles
    assert_matches(op, twin, **arguments(name, queries, keys), tolerance=ROUNDING["bfloat16"])
    assert og.cache_info().compiles == compiles


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
@pytest.mark.parametrize("name", ["full", "documents"])
def test_an_empty_axis(name, queries, keys):
    y, pullback = CASES[name][0].vjp(**arguments(name, queries, keys))
    assert not y.any() and not any(pullback(np.ones_like(y))[name].any() for name in "qkv")


@pytest.mark.parametrize(("dim", "dtype"), [(8, "bfloat16"), (72, "float16"), (128, "float16"), (256, "bfloat16")])
def test_errors_are_within_twice_pytorchs(dim, dtype):
    given = [normal((1, 2, 140, dim), dtype, seed=seed) for seed in range(4)]
    y, pullback = pair_specs.by_hand.vjp(*given[:3])
    ours = [torch.tensor(x.astype("float64")) for x in (y, *pullback(given[3]).values())]

    def theirs(dtype):
        *inputs, dy = (to_torch(x).detach().to(dtype).requires_grad_() for x in given)
        y = F.scaled_dot_product_attention(*inputs, is_causal=True)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)]

    for got, peer, exact in zip(ours, theirs(getattr(torch, dtype)), theirs(torch.float64)):
        assert (got - exact).norm() <= 2 * (peer - exact).norm()


def test_float16_under_a_loss_scale():
    q, k, v, dy = (normal((1, 1, 256, 64), "float16", s, seed=n) for n, s in enumerate((0.3, 0.3, 1, 4096)))
    exact = [to_torch(x).double().requires_grad_() for x in (q, k, v)]
    F.scaled_dot_product_attention(*exact, is_causal=True).backward(to_torch(dy).double())
    for ours, theirs in zip(pair_specs.causal.vjp(q, k, v)[1](dy).values(), exact, strict=True):
        assert_close(ours, theirs.grad, ROUNDING["float16"])


def test_one_time_axis_that_is_renamed_and_a_sink_that_is_concatenated():
    @og.op
    def op(q: Q, k: Q, v: Q, sink: Annotated[og.Float, "head"]) -> Q:
        k, v = (og.rename(x, query="source") for x in (k, v))
        joined = og.concat([scores_of(q, k), og.stack([sink], "source")], "source", "all")
        return og.dot(og.slice(og.softmax(joined, "all"), "all", 0, int(og.size("query")), "source"), v, "source")

    def twin(q, k, v, sink):
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        return torch.cat([scores, sink[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v

    large = op.specialize(**dict.fromkeys("qkv", "bf16[1, 32, 8192, 128]"), sink="f32[32]").cost()
    assert large.launches <= 6 and large.peak_bytes < 0.3 * 2**30
    given = {name: normal((2, 2, 150, 32), "bfloat16", seed=seed) for seed, name in enumerate("qkv")}
    assert_matches(op, twin, **given, sink=np.float32([1, 4]), tolerance=ROUNDING["bfloat16"])


@og.op(dynamic=["query", "source"])
def by_distance(q: Q, k: K, v: K, table: Annotated[og.Float, "head distance"]) -> Q:
    distance = og.clip(og.arange("source") - og.arange("query") + 80, 0, og.size("distance") - 1)
    return og.dot(og.softmax(scores_of(q, og.tanh(k)) + og.gather(table, "distance", distance), "source"), v, "source")


@pytest.mark.parametrize(("queries", "keys"), [(150, 133), (3, 70)])
def test_a_learned_bias_for_each_distance(queries, keys):
    def twin(q, k, v, table):
        distance = (torch.arange(keys) - torch.arange(queries)[:, None] + 80).clamp(0, 149)
        return F.scaled_dot_product_attention(q, k.tanh(), v, table[:, distance])

    given = arguments("full", queries, keys)
    given["table"] = normal((given["q"].shape[1], 150), "float32")
    assert_matches(by_distance, twin, **given, tolerance=ROUNDING["bfloat16"])
    large = by_distance.specialize(**dict.fromkeys("qkv", "bf16[1, 32, 8192, 128]"), table="f32[32, 150]")
    assert is_fused(large) and large.cost().peak_bytes < 2**29


def test_a_row_has_the_same_bits_among_any_others():
    given = arguments("full", 150, 133)
    alone = pair_specs.full(given["q"][1:, :, 137:138], given["k"][1:], given["v"][1:])
    assert_same_bits(alone, pair_specs.full(**given)[1:, :, 137:138])


def test_views_are_read_where_they_lie_and_misaligned_ones_are_copied():
    packed = normal((2, 70, 3, 2, 41), "bfloat16")
    for start in (0, 1):
        q, k, v = packed[..., start : start + 40].transpose(2, 0, 3, 1, 4)
        assert_same_bits(pair_specs.full(q, k, v), pair_specs.full(q.copy(), k.copy(), v.copy()))


def test_nan_in_a_key_that_no_query_sees_reaches_no_gradient():
    clean = arguments("by_hand", 3, 70)
    dirty = clean | {"k": clean["k"].copy()}
    dirty["k"][:, :, 3:] = np.nan
    results = [pair_specs.by_hand.vjp(**given) for given in (clean, dirty)]
    for name in "qkv":
        assert_same_bits(*(pullback(clean["q"])[name] for _, pullback in results))


def test_nan_in_padding_that_data_marks():
    given = arguments("padded", 150, 133)
    for name in "kv":
        given[name].transpose(0, 2, 1, 3)[~given["keep"]] = np.nan
    assert_matches(*CASES["padded"][:2], **given, tolerance=ROUNDING["bfloat16"])


def test_nan_in_a_key_that_is_seen_shows():
    given = arguments("by_hand", 40, 40)
    given["k"][:, :, 20, 0] = np.nan
    y = pair_specs.by_hand(**given)
    assert np.isnan(y[:, :, 20:]).all() and np.isfinite(y[:, :, :20]).all()


@pytest.mark.parametrize("size", [1e4, 1e15])
def test_huge_scores_are_recomputed_with_the_same_bits(size):
    given = arguments("full", 70, 70)
    given["q"] = (given["q"].astype("float32") * size).astype("bfloat16")
    y, pullback = pair_specs.full.vjp(**given)
    gradients = pullback(np.ones_like(y))
    assert all(np.isfinite(x.astype("float32")).all() for x in gradients.values())
    assert_close(gradients["v"].astype("float64").sum(2), np.full((2, 2, 40), 70), 2**-7)


@og.op(dynamic=["query", "source"])
def dropped(q: Q, k: K, v: K, rate: float, key: og.Key | None = None) -> Q:
    p = og.softmax(scores_of(q, k), "source")
    return og.dot(og.where(og.uniform(key, p.axes) >= rate, p / (1 - rate), 0), v, "source")


@og.op(dynamic=["query", "source"])
def polynomial(q: Q, k: K, v: K) -> Q:
    weights = og.where(og.abs(og.arange("query") - og.arange("source")) < 40, (1 + scores_of(q, k)) ** 2, 0)
    return og.dot(weights / og.sum(weights, "source"), v, "source")


@og.op(dynamic=["query", "source"])
def with_statistics(
    q: Q, k: K, v: K
) -> tuple[Q, Annotated[og.WideFloat, "batch head query"], Annotated[og.Int, "batch head query"]]:
    scores = og.where(og.arange("query") // 48 >= og.arange("source") // 48, scores_of(q, k), -math.inf)
    p = og.softmax(scores, "source")
    return og.dot(p, v, "source"), og.sum(p * p, "source"), og.argmax(scores, "source")


@pytest.mark.parametrize(
    ("op", "dtype", "rest"),
    [
        (dropped, "bfloat16", {"rate": 0.3, "key": og.key(5)}),
        (dropped, "float16", {"rate": 0.3, "key": og.key(5)}),
        (polynomial, "bfloat16", {}),
        (polynomial, "float16", {}),
        (with_statistics, "bfloat16", {}),
    ],
)
def test_against_the_reference(op, dtype, rest):
    given, results = arguments("by_hand", 100, 90, dtype) | rest, []
    assert is_fused(op.specialize(**given))
    for backend in ("sim", "reference"):
        with og.config(backend=backend):
            y, pullback = op.vjp(**given)
            cotangents = (given["q"], np.ones_like(y[1]), None) if isinstance(y, tuple) else given["q"]
            results.append([*(y if isinstance(y, tuple) else [y]), *(pullback(cotangents)[name] for name in "qkv")])
    for got, wanted in zip(*results):
        assert_close(got, wanted.astype("float64"), ROUNDING[dtype])


def test_second_derivatives():
    def slopes(function, dtype):
        q, k, v = (to_torch(x).detach().to(dtype).requires_grad_() for x in arguments("by_hand", 40, 50).values())
        (dq,) = torch.autograd.grad(function(q, k, v).sum(), q, create_graph=True)
        return [x.double() for x in torch.autograd.grad((dq * q.detach()).sum(), (q, k, v))]

    for got, wanted in zip(slopes(pair_specs.by_hand, torch.bfloat16), slopes(CASES["by_hand"][1], torch.float64)):
        assert_close(got, wanted, 2**-5)


def test_the_scores_never_reach_memory():
    cost = at_real_size(pair_specs.causal).cost()
    assert cost.peak_bytes < 0.3 * 2**30 and cost.launches <= 6


@pytest.mark.parametrize(
    ("op", "rest", "share"), [(pair_specs.causal, {}, 0.5), (pair_specs.window_and_first, {"width": 1024}, 0.117)]
)
def test_masked_tiles_are_skipped(op, rest, share):
    shapes = dict.fromkeys("qkv", "bf16[1, 32, 8192, 128]")
    masked, whole = (
        each.cost().product_flops["bfloat16"]
        for each in (op.specialize(**shapes, **rest), at_real_size(pair_specs.full))
    )
    assert whole == 9 * 2 * 32 * 8192**2 * 128 and share < masked / whole < share + 0.025


def test_a_skipped_tile_is_not_read():
    given = arguments("window_and_first", 400, 400)
    clean = pair_specs.window_and_first(**given)
    given["v"][:, :, 64:192] = np.nan  # which a probability of 0 would keep
    assert_same_bits(pair_specs.window_and_first(**given)[:, :, 256:], clean[:, :, 256:])


@pytest.mark.parametrize(("dim", "most"), [(64, (6.14, 4.27, 4.40)), (128, (4.61, 3.87, 3.95))])
def test_instructions_for_each_hmma_are_within_flex_attentions(dim, most):
    specialized = at_real_size(pair_specs.causal, dim)
    cubin, found = nvrtc.compile_source(specialized.source, "sm_90").cubin, []
    assert not any(kernel.spill_bytes for kernel in specialized.compile())
    for launch in (*specialized.plan.forward.launches(), *specialized.plan.backward.launches()):
        code = sass.instructions(cubin, launch.kernel)
        loops = [code[start : end + 1] for end, x in enumerate(code) if x.is_jump for start in x.targets if start < end]
        counts = [(len(loop), [x.opcode for x in loop]) for loop in loops]
        ratios = [length / opcodes.count("HMMA") for length, opcodes in counts if opcodes.count("BAR") == 1]
        found += [min(ratios)] if ratios else []
    assert len(found) == 3 and all(ours <= theirs for ours, theirs in zip(found, most))


@og.op
def picks_a_score(q: Q, k: K, v: K, ids: Annotated[og.Int, "query"]) -> Q:
    scores = scores_of(q, k)
    return og.dot(og.softmax(scores, "source"), v, "source") * og.gather(scores, "source", ids)


@pytest.mark.parametrize(
    ("op", "shape", "rest", "reason"),
    [
        (pair_specs.causal, "f32[1, 32, 8192, 128]", {}, "bfloat16 or float16, and q is float32"),
        (pair_specs.causal, "bf16[1, 32, 8192, 512]", {}, "dim=512 is not a comptime multiple of 8 up to 256"),
        (picks_a_score, "bf16[1, 32, 8192, 64]", {"ids": "i64[8192]"}, "which moves elements"),
    ],
)
def test_what_cannot_be_fused_is_chunked_and_the_plan_says_why(op, shape, rest, reason):
    specialized = op.specialize(q=shape, k=shape, v=shape, **rest)
    assert re.search(f"is not fused .*{reason}", str(specialized.plan))
    assert specialized.plan.chunked and specialized.cost().peak_bytes < 4 * 2**30
