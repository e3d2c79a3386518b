"""Layouts of real models that the library lacks: channels last, ids for each row, shared heads, masked scans."""

from typing import Annotated

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from library.against_torch import assert_same_bits
from torch_twin import assert_matches

import opgen as og
from opgen.inspection import h100

Pixels = Annotated[og.Float, "batch height width channel"]
Planes = Annotated[og.Float, "batch channel height width"]
Sequences = Annotated[og.Float, "batch time n"]
Steps = Annotated[og.Float, "batch time"]
Grouped = Annotated[og.Float, "token group dim"]
Ids = Annotated[og.Int, "batch slot"]


@og.op
def group_norm(x: Pixels, weight: Annotated[og.Float, "channel"]) -> Pixels:
    grouped, within = og.split(x, "channel", group=16, member=None), "member height width"
    normed = (grouped - og.mean(grouped, within)) * og.rsqrt(og.var(grouped, within) + 1e-5)
    return og.merge(normed, ("group", "member"), into="channel") * weight


@og.op
def pixel_losses(x: Planes, labels: Annotated[og.Int, "batch height width"]) -> Annotated[og.WideFloat, ""]:
    return og.sum(og.logsumexp(x, "channel") - og.gather(x, "channel", labels), "batch height width")


@og.op
def modulate(x: Planes, gain: Annotated[og.Float, "batch channel"]) -> Planes:
    return x * gain


@og.op
def gate(shared: Annotated[og.Float, "token dim"], gates: Grouped) -> Grouped:
    return shared * gates


@og.op
def neighbours(x: Sequences, ids: Ids) -> Annotated[og.Float, "batch slot n"]:
    return og.gather(x, "time", ids)


@og.op
def picked(logits: Annotated[og.Float, "batch word"], ids: Ids) -> Annotated[og.Float, "batch slot"]:
    return og.gather(og.log_softmax(logits, "word"), "word", ids)


@og.op
def distil(
    x: Annotated[og.Float, "batch n"], head: Annotated[og.Float, "word n"], ids: Ids
) -> Annotated[og.WideFloat, ""]:
    return og.sum(picked(og.dot(x, head, "n"), ids), "batch slot")


@og.op
def sampled(
    x: Annotated[og.Float, "batch n"], head: Annotated[og.Float, "word n"], ids: Ids
) -> Annotated[og.Float, "batch"]:
    return og.logsumexp(og.gather(og.dot(x, head, "n"), "word", ids), "slot")


@og.op
def convolve(
    x: Annotated[og.Float, "batch n time"], taps: Annotated[og.Float, "n tap"]
) -> Annotated[og.Float, "batch n time"]:
    return og.tanh(sum(tap * og.shift(x, "time", 2 - n) for n, tap in enumerate(og.unstack(taps, "tap"))))


@og.op
def long_filter(x: Sequences, taps: Annotated[og.Float, "n tap"]) -> Sequences:
    return og.silu(sum(tap * og.shift(x, "time", 5 - n) for n, tap in enumerate(og.unstack(taps, "tap"))))


@og.op
def clipped_totals(x: Steps) -> Steps:
    return og.relu(og.cumsum(x * x - 1, "time"))


@og.op
def clipped_states(decay: Sequences, x: Sequences) -> Sequences:
    return og.relu(og.scan(lambda h, now: (og.sigmoid(now[0]) * h + now[1],) * 2, 0.0, (decay, x), "time")[1])


@og.op
def toggled(x: Steps) -> tuple[Steps, Annotated[og.Float, "batch"]]:
    def step(carries, x):
        odd = carries[0] ^ (x > 1)
        h = 0.5 * carries[1] + og.where(odd, x, -x)
        return (odd, h), h

    (odd, h), states = og.scan(step, (False, 0.0), x, "time")
    return states, og.where(odd, h, 2 * h)


def _states(decay, x):
    steps = [0]
    for a, b in zip(decay.unbind(1), x.unbind(1)):
        steps.append(a * steps[-1] + b)
    return torch.stack(steps[1:], 1)


def _toggled(x):
    odd = (x > 1).cumsum(1) % 2 == 1
    states = _states(torch.full_like(x, 0.5), torch.where(odd, x, -x))
    return states, torch.where(odd[:, -1], 1, 2) * states[:, -1]


def skewed(targets, *shape):
    return lambda rng: np.where(rng.random(shape) < 0.6, 3, rng.integers(targets, size=shape))


# An op, its twin, and its arguments: the shape of a float array, or what makes any other.
CASES = {
    "group norm": (
        group_norm,
        lambda x, weight: F.group_norm(x.permute(0, 3, 1, 2), 16, weight).permute(0, 2, 3, 1),
        [(2, 47, 45, 32), (32,)],
    ),
    "pixel losses": (
        pixel_losses,
        lambda x, labels: F.cross_entropy(x, labels, reduction="sum"),
        [(2, 19, 6, 8), skewed(19, 2, 6, 8)],
    ),
    "modulate": (modulate, lambda x, gain: x * gain[..., None, None], [(3, 2, 5, 70), (3, 2)]),
    "neighbours": (
        neighbours,
        lambda x, ids: x[torch.arange(3)[:, None], ids],
        [(3, 40, 4), skewed(40, 3, 2101)],
    ),
    "few among many": (picked, lambda x, ids: x.log_softmax(1).gather(1, ids), [(3, 4201), skewed(4201, 3, 20)]),
    "distil": (
        distil,
        lambda x, head, ids: (x @ head.T).log_softmax(1).gather(1, ids).sum(),
        [(3, 8), (4201, 8), skewed(4201, 3, 20)],
    ),
    "sampled": (
        sampled,
        lambda x, head, ids: (x @ head.T).gather(1, ids).logsumexp(1),
        [(5, 8), (1600, 8), skewed(1600, 5, 3)],
    ),
    "convolve": (
        convolve,
        lambda x, taps: F.conv1d(F.pad(x, (2, 1)), taps[:, None], groups=3).tanh(),
        [(2, 3, 141), (3, 4)],
    ),
    "long filter": (
        long_filter,
        lambda x, taps: F.silu(F.conv1d(x.mT, taps[:, None], padding=5, groups=12)).mT,
        [(2, 21, 12), (12, 11)],
    ),
    "clipped totals": (clipped_totals, lambda x: (x * x - 1).cumsum(1).relu(), [(5, 101)]),
    "clipped states": (clipped_states, lambda a, x: _states(a.sigmoid(), x).relu(), [(2, 70, 3), (2, 70, 3)]),
    "toggled": (toggled, _toggled, [(3, 70)]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_pytorchs_results(name):
    (op, twin, made), rng = CASES[name], np.random.default_rng(0)
    given = [rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x(rng) for x in made]
    with og.config(sanitize=True):
        assert_matches(op, twin, *given, tolerance=2e-5)


def kernels(op, **signature):
    return {step.name for step in op.specialize(**signature).cost().steps}


@pytest.mark.parametrize("groups", [3, 32])
def test_a_few_terms_have_the_bits_that_they_have_among_zeros(groups):
    rng = np.random.default_rng(0)
    shared, gates = rng.standard_normal((5, 70), np.float32), np.zeros((5, 33, 70), np.float32)
    gates[:, :groups] = rng.standard_normal((5, groups, 70))
    few = gates[:, :groups]
    assert kernels(gate, shared=shared, gates=few) != kernels(gate, shared=shared, gates=gates)
    with og.config(sanitize=True):
        assert_same_bits(*(gate.vjp(shared, x)[1](x)["shared"] for x in (few, gates)))


@pytest.mark.parametrize("length", [3, 32, 33, 128])
def test_a_short_running_sum_has_the_same_bits_when_it_is_padded(length):
    x, dy = np.zeros((2, 7, 200), np.float32)
    x[:, :length], dy[:, :length] = np.random.default_rng(0).standard_normal((2, 7, length))
    assert kernels(clipped_totals, x=x).isdisjoint(kernels(clipped_totals, x=x[:, :length]))
    (y, pullback), (short, short_pullback) = clipped_totals.vjp(x), clipped_totals.vjp(x[:, :length])
    assert_same_bits(short, y[:, :length].copy())
    assert np.array_equal(short_pullback(dy[:, :length])["x"], pullback(dy)["x"][:, :length])


@pytest.mark.parametrize("length", [3, 30, 100])
def test_a_short_affine_scan_has_the_same_bits_when_it_is_padded(length):
    @og.op
    def returns(decay: Steps, x: Steps) -> Steps:
        return og.scan(lambda h, now: (now[0] * h + now[1],) * 2, 0.0, (decay, x), "time")[1]

    decay, x, dy = np.zeros((3, 7, 200), np.float32)
    decay[:, :length], x[:, :length], dy[:, :length] = np.random.default_rng(0).standard_normal((3, 7, length))
    assert kernels(returns, x=x).isdisjoint(kernels(returns, x=x[:, :length]))
    (y, pullback), (short, short_pullback) = returns.vjp(decay, x), returns.vjp(decay[:, :length], x[:, :length])
    assert_same_bits(short, y[:, :length].copy())
    assert np.array_equal(short_pullback(dy[:, :length])["x"], pullback(dy)["x"][:, :length])


def test_a_long_filters_backward_stores_one_cotangent_for_all_taps():
    assert long_filter.specialize(x="f32[32,1000,512]", tap=31).cost().peak_bytes < 1.5 * 4 * 32 * 1000 * 512


@pytest.mark.parametrize("length", [3, 20, 100])
def test_a_short_row_keeps_the_threads_of_a_wide_row_beside_it(length):
    @og.op(dynamic=["time"], static=["n"])
    def rescale(gains: Steps, x: Annotated[og.Float, "batch n"]) -> Annotated[og.Float, "batch n"]:
        return x * og.sum(gains, "time") * og.sum(x, "n")

    rng = np.random.default_rng(0)
    gains, x = rng.standard_normal((9, length), np.float32), rng.standard_normal((9, 64), np.float32)
    assert_matches(rescale, lambda gains, x: x * gains.sum(1, True) * x.sum(1, True), gains, x, tolerance=1e-5)


def test_a_rows_scatter_has_the_same_bits_in_any_batch():
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((3, 40, 4), np.float32), skewed(40, 3, 2101)(rng)
    dy = rng.standard_normal((3, 2101, 4), np.float32)
    assert_same_bits(neighbours.vjp(x[2:], ids[2:])[1](dy[2:])["x"], neighbours.vjp(x, ids)[1](dy)["x"][2:])


@pytest.mark.parametrize(
    ("op", "signature", "megabytes", "most"),
    [
        (group_norm, {"x": "f16[1,1024,1024,64]"}, 134 * (3 + 5), 1.5),
        (pixel_losses, {"x": "bf16[8,150,512,512]"}, 629 * (1 + 2), 1.6),
        (modulate, {"x": "bf16[32,256,64,64]"}, 67 * (2 + 3), 1.5),
        (gate, {"gates": "bf16[262144,4,128]"}, 268 * 5 + 67 * 3, 1.5),
        (neighbours, {"x": "f32[64,1024,64]", "ids": "i64[64,16384]"}, 2 * (268 + 17 + 8), 4),
        (clipped_totals, {"x": "f32[1048576,128]"}, 537 * (2 + 3), 1.5),
        (clipped_states, {"x": "bf16[1,65536,1536]"}, 201 * (3 + 5), 2.5),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_estimate_is_near_the_time_of_the_least_bytes(op, signature, megabytes, most):
    assert op.specialize(**signature).cost().seconds <= most * megabytes * 1e6 / h100.MEMORY_BYTES_PER_SECOND


def test_a_few_logits_of_each_row_cost_no_more_products_or_memory_than_one():
    signature = {"x": "bf16[16384,2048]", "head": "bf16[151936,2048]", "ids": "i64[16384,600]"}
    cost = distil.specialize(**signature).cost()
    assert cost.product_flops == {"bfloat16": 3 * 2 * 16384 * 2048 * 151936} and cost.peak_bytes < 3 * 2**30
    assert sampled.specialize(**signature | {"ids": "i64[16384,64]"}).cost().product_flops == {}
