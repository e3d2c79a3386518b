"""Ordinary shapes beside the benchmarks': few long rows, long scans, short last axes, transposes, skewed ids."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graphs import PerRow, Rows
from library.against_torch import assert_same_bits
from torch_twin import assert_matches

import opgen as og
from opgen.inspection import h100
from opgen.specs.sequences import linear_scan

Images = Annotated[og.Float, "batch channel height width"]
Steps = Annotated[og.Float, "batch time"]


@og.op
def softmax(x: Rows) -> Rows:
    return og.softmax(x, "n")


@og.op
def spread(x: Rows) -> PerRow:
    return og.var(x, "n") + og.logsumexp(x, "n")


@og.op
def running_total(x: Rows) -> Rows:
    return og.cumsum(x, "n")


@og.op
def discounted(reward: Steps, discount: Steps) -> tuple[Steps, Annotated[og.Float, "batch"]]:
    def step(later, now):
        value = now[0] + now[1] * later
        return value, value

    first, values = og.scan(step, 0.0, (reward, discount), "time", reverse=True)
    return values, first


@og.op
def top_50(x: Rows) -> tuple[Annotated[og.Float, "... slot"], Annotated[og.Int, "... slot"]]:
    return og.top_k(x, "n", 50, "slot")


@og.op
def embedding(table: Annotated[og.Float, "word n"], ids: Annotated[og.Int, "..."]) -> Rows:
    return og.gather(table, "word", ids)


@og.op
def column_sum(x: Annotated[og.Float, "row column"]) -> Annotated[og.Float, "column"]:
    return og.sum(x, "row")


@og.op
def transpose(x: Annotated[og.Float, "row column"]) -> Annotated[og.Float, "column row"]:
    return 2 * x


@og.op
def batch_norm(x: Images) -> Images:
    across = ("batch", "height", "width")
    return (x - og.mean(x, across)) * og.rsqrt(og.var(x, across) + 1e-5)


@og.op
def group_norm(x: Images, weight: Annotated[og.Float, "channel"]) -> Images:
    grouped, within = og.split(x, "channel", group=2, member=None), ("member", "height", "width")
    normed = (grouped - og.mean(grouped, within)) * og.rsqrt(og.var(grouped, within) + 1e-5)
    return og.merge(normed, ("group", "member"), into="channel") * weight


@og.op
def pixels(x: Rows, mean: Annotated[og.Float, "n", og.Frozen]) -> Rows:
    return (x - mean) * x


@og.op
def down_columns(x: Annotated[og.Float, "row column"]) -> Annotated[og.Float, "row column"]:
    return og.softmax(x, "row")


@og.op
def sequence_scores(x: Annotated[og.Float, "batch time n"]) -> Annotated[og.Float, "batch"]:
    return og.sum(og.logsumexp(x, "n"), "time")


@og.op
def density(
    x: Annotated[og.Float, "point xyz"], centres: Annotated[og.Float, "centre xyz"]
) -> Annotated[og.Float, "point"]:
    return og.sum(og.exp(-og.sum((x - centres) ** 2, "xyz")), "centre")


Sequences = Annotated[og.Float, "batch time n"]


@og.op
def totals(x: Sequences) -> Sequences:
    return og.cumsum(x, "time")


@og.op
def packed(x: Sequences, starts: Annotated[og.Bool, "batch time"]) -> Sequences:
    """Three carries: a state that documents reset, the input before, and an average of the state's squares."""

    def step(carries, now):
        (h, before, mean), (x, starts) = carries, now
        h = og.where(starts, 0, 0.99 * h + before) + x
        return (h, x, 0.9 * mean + 0.1 * h * h), h + mean

    return og.scan(step, (0.0, 1.0, 0.0), (x, starts), "time")[1]


def _packed(x, starts):
    h, before, mean, steps = 0, 1, 0, []
    for now, start in zip(x.unbind(1), starts.unbind(1)):
        h, before = torch.where(start[:, None], 0, 0.99 * h + before + 0 * now) + now, now
        steps.append(h + mean)
        mean = 0.9 * mean + 0.1 * h * h
    return torch.stack(steps, 1)


@og.op
def channel_means(x: Rows) -> Annotated[og.Float, "n"]:
    return og.mean(x, "...")


@og.op(dynamic=["batch"])
def batch_sum(x: Sequences) -> Annotated[og.Float, "time n"]:
    return og.sum(x, "batch")


def _recurrence(a, b, *, reverse=False):
    h, steps = torch.zeros_like(a[:, 0]), {}
    for t, (decay, term) in list(enumerate(zip(a.unbind(1), b.unbind(1))))[:: -1 if reverse else 1]:
        h = steps[t] = decay * h + term
    return torch.stack([steps[t] for t in sorted(steps)], 1)


def _ids():
    return torch.randint(2000, (3000,)).masked_fill(torch.rand(3000) < 0.4, 7)


def _decays(*shape):
    return lambda: 1 - torch.rand(shape) / 100


# An op, its twin, and its arguments: the shape of a float array, or what makes any other.
CASES = {
    "softmax": (softmax, lambda x: x.softmax(-1), [(2, 70001)]),
    "softmax in shared memory": (softmax, lambda x: x.softmax(-1), [lambda: torch.randn(2, 30008).half()]),
    "variance": (spread, lambda x: x.var(-1, correction=0) + x.logsumexp(-1), [lambda: 100 + torch.randn(1, 300008)]),
    "running total": (running_total, lambda x: x.cumsum(-1), [(2, 20001)]),
    "along memory": (
        lambda r, d: discounted(r, d)[0],
        lambda r, d: _recurrence(d, r, reverse=True),
        [(2, 1501), _decays(2, 1501)],
    ),
    "across memory": (linear_scan, _recurrence, [_decays(2, 1100, 11), (2, 1100, 11)]),
    "running total across memory": (totals, lambda x: x.cumsum(1), [(2, 1100, 11)]),
    "resets": (packed, _packed, [(2, 1100, 11), lambda: torch.rand(2, 1100) < 0.005]),
    "three channels": (channel_means, lambda x: x.mean(0), [(20001, 3)]),
    "few rows": (batch_sum, lambda x: x.sum(0), [(5, 7, 300)]),
    "top-k": (lambda x: top_50(x)[0], lambda x: x.topk(50).values, [(2, 20003)]),
    "embedding": (embedding, lambda table, ids: table[ids], [(2000, 24), _ids]),
    "column sum": (column_sum, lambda x: x.sum(0), [(70000, 5)]),
    "one id for nearly all": (
        embedding,
        lambda table, ids: table[ids],
        [(50, 8), lambda: (torch.arange(20000) > 18000).long()],
    ),
    "softmax down columns": (down_columns, lambda x: x.softmax(0), [(2101, 43)]),
    "sum of rows' sums": (sequence_scores, lambda x: x.logsumexp(-1).sum(-1), [(2, 70, 300)]),
    "pairs": (density, lambda x, c: (-(torch.cdist(x, c) ** 2)).exp().sum(-1), [(1027, 3), (1100, 3)]),
    "batch norm of one image": (batch_norm, lambda x: F.batch_norm(x, None, None, training=True), [(1, 2, 270, 260)]),
    "transpose": (transpose, lambda x: 2 * x.T, [(83, 136)]),
    "batch norm": (batch_norm, lambda x: F.batch_norm(x, None, None, training=True), [(41, 2, 40, 48)]),
    "group norm": (group_norm, lambda x, w: F.group_norm(x, 2, w), [lambda: torch.randn(3, 14, 64, 64).half(), (14,)]),
    "pixels": (pixels, lambda x, mean: (x - mean.detach()) * x, [(1001, 3), (3,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_pytorchs_results(name):
    op, twin, made = CASES[name]
    torch.manual_seed(0)
    given = [torch.randn(x) if isinstance(x, tuple) else x() for x in made]

    def both_ways(function, arrays):
        y = function(first := arrays[0].detach().requires_grad_(), *arrays[1:])
        return y, *torch.autograd.grad(y, first, torch.arange(y.numel()).cos().half().to(y.dtype).reshape(y.shape))

    with og.config(sanitize=True):
        found = both_ways(op, given)
    for ours, theirs in zip(found, both_ways(twin, [x.double() if x.is_floating_point() else x for x in given])):
        tolerance = 2e-5 if ours.dtype == torch.float32 else 1e-3
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def kernels(op, **signature):
    return {step.name for step in op.specialize(**signature).cost().steps}


@pytest.mark.parametrize(
    ("op", "last"), [(running_total, ()), (discounted, ()), (linear_scan, (3,)), (totals, (3,))], ids=str
)
def test_a_sequence_has_the_same_bits_whichever_kernel_its_sizes_choose(op, last):
    names, rng = list(op._spec.parameters)[: 1 + (op in (discounted, linear_scan))], np.random.default_rng(0)
    long = [rng.random((2, 1500, *last), np.float32) for _ in names]
    for x in long:
        x[:, 900:] = 0
    short = [x[:, :1000] for x in long]
    assert kernels(op, **dict(zip(names, long))).isdisjoint(kernels(op, **dict(zip(names, short))))
    first, compiled = op(*short), og.cache_info().compiles
    second = op(*long)
    first, second = (y[0] if op is discounted else y for y in (first, second))
    assert_same_bits(first, np.ascontiguousarray(second[:, :1000]))
    assert og.cache_info().compiles == compiled
    assert len(names) > 1 or (np.diff(second, axis=1) >= 0).all()


def test_a_sum_across_rows_has_the_same_bits_whichever_kernel_its_sizes_choose():
    x = np.random.default_rng(0).standard_normal((20001, 17), np.float32)
    assert kernels(channel_means, x=x[:, :16]) != kernels(channel_means, x=x)
    assert_same_bits(channel_means(x[:, :16]), channel_means(x)[:16])
    padded = np.zeros((200, 7, 300), np.float32)
    padded[:16] = np.resize(x, (16, 7, 300))
    assert kernels(batch_sum, x=padded[:16]) - kernels(batch_sum, x=padded) == {"batch_sum_forward_few_rows"}
    assert_same_bits(batch_sum(padded[:16]), batch_sum(padded))


@pytest.mark.parametrize(("dtype", "longest"), [(np.float32, 32), (np.float16, 64), (np.float32, 128)])
def test_a_short_row_has_the_same_bits_when_it_is_padded(dtype, longest):
    op, rng = og.op(dynamic=["n"])(softmax.__wrapped__), np.random.default_rng(0)
    for length in (3, longest - 1, longest):
        x, dy = np.full((37, 300), -np.inf, dtype), np.zeros((37, 300), dtype)
        x[:, :length], dy[:, :length] = rng.standard_normal((2, 37, length))
        assert kernels(op, x=x).isdisjoint(kernels(op, x=x[:, :length]))
        with og.config(sanitize=True):
            (y, pullback), (short, short_pullback) = op.vjp(x), op.vjp(x[:, :length].copy())
            assert_same_bits(short, y[:, :length].copy())
            assert_same_bits(short_pullback(dy[:, :length])["x"], pullback(dy)["x"][:, :length].copy())


def test_a_small_rate_loses_no_digits_to_a_shared_scan():
    @og.op
    def average(x: Sequences, rate: Annotated[og.Float, "n"], seen: Annotated[og.Bool, "batch time"]) -> Sequences:
        return og.scan(lambda h, x: (og.where(x[1], h + rate * (x[0] - h), h),) * 2, 1.0, (x, seen), "time")[1]

    def twin(x, rate, seen):
        steps = [torch.ones(())]
        for now, counts in zip(x.unbind(1), seen.unbind(1)):
            steps.append(torch.where(counts[:, None], torch.lerp(steps[-1].to(x), now, rate), steps[-1]))
        return torch.stack(steps[1:], 1)

    rng = np.random.default_rng(0)
    given = {"x": rng.random((2, 1500, 3), np.float32), "rate": np.float32([1e-5, 0.01, 1])}
    given["seen"] = rng.random((2, 1500)) < 0.9
    assert "average_forward_long" in kernels(average, **given)
    assert_matches(average, twin, **given, tolerance=3e-6)


def test_a_reset_drops_a_state_that_is_not_finite():
    def step(h, now):
        h = og.where(now[1], 0, 0.5 * h) + now[0]
        return h, h

    @og.op
    def decayed(x: Steps, starts: Annotated[og.Bool, "batch time"]) -> Steps:
        return og.scan(step, 0.0, (x, starts), "time")[1]

    x, starts = np.ones((2, 1500), np.float32), np.zeros((2, 1500), bool)
    x[:, 3], starts[:, 70] = (np.nan, np.inf), True
    y = decayed(x, starts)
    assert any(name.endswith("_long") for name in kernels(decayed, x=x, starts=starts))
    assert not np.isfinite(y[:, 3:70]).any()
    np.testing.assert_allclose(y[:, 70:], np.tile(2 - 0.5 ** np.arange(1430), (2, 1)), rtol=1e-6)


def test_pieces_that_are_all_masked_and_ties_across_pieces():
    x = np.full((2, 70001), -np.inf, np.float32)
    x[0, -2:] = 0
    assert softmax(x)[0, -3:].tolist() == [0, 0.5, 0.5]
    assert top_50(x[:, -20003:])[1].tolist() == [[20001, 20002, *range(48)], [*range(50)]]
    assert spread(np.full((1, 300008), 1000.1, np.float32)) == np.float32(1000.1) + np.log(np.float32(300008))


@pytest.mark.parametrize(
    ("op", "signature", "arrays", "most"),
    [
        (linear_scan, {"a": "bf16[1,65536,1536]", "b": "bf16[1,65536,1536]", "lengths": None}, 3 + 5, 2.5),
        (softmax, {"x": "bf16[4096,32000]"}, 2 + 3, 1.5),
        (spread, {"x": "bf16[8,4194304]"}, 1 + 2, 1.5),
        (column_sum, {"x": "f32[1048576,64]"}, 1 + 1, 1.5),
        (down_columns, {"x": "bf16[4096,4096]"}, 3 + 5, 1.5),
        (sequence_scores, {"x": "bf16[4,1024,32000]"}, 1 + 2, 1.5),
        (batch_norm, {"x": "f16[1,32,1024,1024]"}, 3 + 5, 1.5),
        (transpose, {"x": "bf16[8192,8192]"}, 2 + 2, 1.5),
        (batch_norm, {"x": "f16[256,64,56,56]"}, 3 + 5, 1.5),
        (group_norm, {"x": "f16[512,20,64,64]"}, 2 + 3, 1.5),
        (pixels, {"x": "f32[12845056,3]"}, 2 + 3, 1.5),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_estimate_is_near_the_time_of_the_least_bytes(op, signature, arrays, most):
    dtype, shape = next(iter(signature.values())).rstrip("]").split("[")
    size = np.prod(list(map(int, shape.split(",")))) * (4 if dtype == "f32" else 2)
    assert 1 <= op.specialize(**signature).cost().seconds / (arrays * size / h100.MEMORY_BYTES_PER_SECOND) <= most


def test_the_model_counts_the_bytes_that_the_simulator_does():
    for op, x in ((softmax, np.zeros((64, 4096), ml_dtypes.bfloat16)), (transpose, np.zeros((256, 256), np.float32))):
        s = op.specialize(x=x)
        for step, launch in zip(s.cost().steps, s.profile(), strict=True):
            assert step.bytes_moved == pytest.approx(launch.bytes_moved, rel=0.02)
