"""Specs that put pointwise work and reductions between two products, each with its twin in PyTorch."""

from math import inf
from typing import Annotated

import numpy as np
import torch

import opgen as og

Q = Annotated[og.Float, "batch head query dim"]
K = Annotated[og.Float, "batch head source dim"]
CASES = {}


def case(twin, dynamic=("query", "source"), dim=32, **extra):
    """`extra` makes further arguments, or other ones, from a generator and the two lengths."""

    def register(function):
        CASES[function.__name__] = op = og.op(dynamic=list(dynamic))(function), twin, dim, extra
        return op[0]

    return register


def arguments(name, queries, keys, dtype="bfloat16"):
    (_, _, dim, extra), rng = CASES[name], np.random.default_rng(0)
    given = {x: rng.standard_normal((2, 2, n, dim)) for x, n in (("q", queries), ("k", keys), ("v", keys))}
    given |= {x: make(rng, queries, keys) for x, make in extra.items()}
    return {x: a.astype(dtype) if getattr(a, "dtype", None) == np.float64 else a for x, a in given.items()}


def scores_of(q, k):
    return og.dot(q, k, "dim") * og.rsqrt(og.size("dim"))


def attend(scores, v, visible):
    p = og.softmax(og.where(visible, scores, -inf), "source")
    return og.dot(og.where(visible, p, 0), v, "source")


def their_scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def positions(q, k):
    return torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])


def they_attend(scores, v, visible):
    blind = ~visible.any(-1, keepdim=True)
    return (scores.masked_fill(~visible & ~blind, -inf).softmax(-1) * visible) @ v


def masked_twin(mask):
    return lambda q, k, v, **rest: they_attend(their_scores(q, k), v, mask(*positions(q, k), **rest))


def ours():
    return og.arange("query"), og.arange("source")


@case(lambda q, k, v: their_scores(q, k).softmax(-1) @ v, dim=40)
def full(q: Q, k: K, v: K) -> Q:
    return og.dot(og.softmax(scores_of(q, k), "source"), v, "source")


@case(masked_twin(lambda i, j: j <= i), dynamic=(), dim=64)
def causal(q: Q, k: K, v: K) -> Q:
    scores = og.where(og.arange("source") <= og.arange("query"), scores_of(q, k), -inf)
    return og.dot(og.softmax(scores, "source"), v, "source")


@case(masked_twin(lambda i, j: j <= i))
def by_hand(q: Q, k: K, v: K) -> Q:
    scores = og.where(og.arange("source") > og.arange("query"), -inf, scores_of(q, k))
    e = og.exp(scores - og.max(scores, "source"))
    return og.dot(e, v, "source") / og.sum(e, "source")


@case(masked_twin(lambda i, j, width: (j <= i) & ((i - j < width) | (j < 3))), width=lambda *_: 20)
def window_and_first(q: Q, k: K, v: K, width: int) -> Q:
    i, j = ours()
    return attend(scores_of(q, k), v, (j <= i) & ((i - j < width) | (j < 3)))


@case(
    masked_twin(lambda i, j, prefix: (j <= i) | (j < prefix[:, None, None, None])),
    prefix=lambda rng, n, m: np.array([m, m // 2]),
)
def prefix_lm(q: Q, k: K, v: K, prefix: Annotated[og.Int, "batch"]) -> Q:
    i, j = ours()
    return attend(scores_of(q, k), v, (j <= i) | (j < prefix))


@case(
    masked_twin(lambda i, j, ours, theirs: (j <= i) & (ours[:, None, :, None] == theirs[:, None, None])),
    ours=lambda rng, n, m: np.sort(rng.integers(0, 3, (2, n), dtype="int32")),
    theirs=lambda rng, n, m: np.sort(rng.integers(0, 3, (2, m), dtype="int32")),
)
def documents(q: Q, k: K, v: K, ours: Annotated[og.Int, "batch query"], theirs: Annotated[og.Int, "batch source"]) -> Q:
    return attend(scores_of(q, k), v, (og.arange("source") <= og.arange("query")) & (ours == theirs))


@case(masked_twin(lambda i, j, keep: keep[:, None, None]), keep=lambda rng, n, m: rng.random((2, m)) < 0.7)
def padded(q: Q, k: K, v: K, keep: Annotated[og.Bool, "batch source"]) -> Q:
    return attend(scores_of(q, k), og.where(keep, v, 0), keep)


def alibi_twin(q, k, v, slopes):
    i, j = positions(q, k)
    return they_attend(5 * torch.tanh(their_scores(q, k) / 5) - slopes[:, None, None] * (i - j), v, j <= i)


@case(alibi_twin, slopes=lambda *_: np.float32([0.01, 0.2]))
def capped_alibi(q: Q, k: K, v: K, slopes: Annotated[og.Float, "head"]) -> Q:
    i, j = ours()
    return attend(5 * og.tanh(scores_of(q, k) / 5) - slopes * (i - j), v, j <= i)


def bias_twin(q, k, v, bias):
    i, j = positions(q, k)
    return they_attend(their_scores(q, k) + bias, v, j <= i)


@case(bias_twin, bias=lambda rng, n, m: rng.standard_normal((2, n, m)))
def shared_bias(q: Q, k: K, v: K, bias: Annotated[og.Float, "head query source"]) -> Q:
    return attend(scores_of(q, k) + bias, v, og.arange("source") <= og.arange("query"))


@case(bias_twin, dynamic=(), bias=lambda rng, n, m: rng.standard_normal((2, 2, n, m)))
def whole_bias(q: Q, k: K, v: K, bias: Annotated[og.Float, "batch head query source"]) -> Q:
    return attend(scores_of(q, k) + bias, v, og.arange("source") <= og.arange("query"))


def sinks_twin(q, k, v, sinks):
    i, j = positions(q, k)
    scores = their_scores(q, k).masked_fill(j > i, -inf)
    return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


@case(sinks_twin, sinks=lambda *_: np.float32([3, -1]))
def sink_by_hand(q: Q, k: K, v: K, sinks: Annotated[og.Float, "head"]) -> Q:
    scores = og.where(og.arange("source") <= og.arange("query"), scores_of(q, k), -inf)
    top = og.maximum(og.max(scores, "source"), sinks)
    e = og.exp(scores - top)
    return og.dot(e / (og.sum(e, "source") + og.exp(sinks - top)), v, "source")


@case(sinks_twin, sinks=lambda *_: np.float32([3, -1]))
def sink_by_logsumexp(q: Q, k: K, v: K, sinks: Annotated[og.Float, "head"]) -> Q:
    scores = og.where(og.arange("source") <= og.arange("query"), scores_of(q, k), -inf)
    return og.dot(og.exp(scores - og.logaddexp(og.logsumexp(scores, "source"), sinks)), v, "source")


def sigmoid_twin(q, k, v):
    i, j = positions(q, k)
    return (torch.sigmoid(their_scores(q, k) - 3) * (j <= i)) @ v


@case(sigmoid_twin)
def sigmoid(q: Q, k: K, v: K) -> Q:
    return og.dot(og.sigmoid(scores_of(q, k) - 3) * (og.arange("source") <= og.arange("query")), v, "source")


def time_first_twin(q, k, v):
    q, k, v = q.transpose(1, 2), *(x.transpose(1, 2).repeat_interleave(2, 1) for x in (k, v))
    scores = their_scores(q, k)
    return (scores.softmax(-1) @ v).transpose(1, 2), scores.logsumexp(-1)


@case(
    time_first_twin,
    q=lambda rng, n, m: rng.standard_normal((1, n, 4, 48)),
    k=lambda rng, n, m: rng.standard_normal((1, m, 2, 48)),
    v=lambda rng, n, m: rng.standard_normal((1, m, 2, 24)),
)
def time_first(
    q: Annotated[og.Float, "batch query head dim"],
    k: Annotated[og.Float, "batch source shared dim"],
    v: Annotated[og.Float, "batch source shared value"],
) -> tuple[Annotated[og.Float, "batch query head value"], Annotated[og.WideFloat, "batch head query"]]:
    k, v = (og.gather(x, "shared", og.arange("head") // 2) for x in (k, v))
    scores = scores_of(q, k)
    return og.dot(og.softmax(scores, "source"), v, "source"), og.logsumexp(scores, "source")


def rotated_twin(q, k, v):
    def turn(x):
        a, b = x.chunk(2, -1)
        return torch.cat([0.6 * a - 0.8 * b, 0.8 * a + 0.6 * b], -1)

    return masked_twin(lambda i, j: j <= i)(turn(q), k, v)


@case(
    rotated_twin,
    dynamic=("query",),
    k=lambda rng, n, m: rng.standard_normal((2, 2, n, 32)),
    v=lambda rng, n, m: rng.standard_normal((2, 2, n, 32)),
)
def rotated_self(q: Q, k: Q, v: Q) -> Q:
    a, b = og.unstack(og.split(q, "dim", pair=2, half=None), "pair")
    q = og.merge(og.stack([0.6 * a - 0.8 * b, 0.8 * a + 0.6 * b], "pair"), ("pair", "half"), into="dim")
    k, v = (og.rename(x, query="source") for x in (k, v))
    return attend(scores_of(q, k), v, og.arange("source", of=k) <= og.arange("query"))


def two_twin(q, k, v, mix):
    first, second = (their_scores(*pair).softmax(-1) for pair in zip(q.chunk(2, -1), k.chunk(2, -1)))
    return (first - mix * second) @ v


@case(two_twin, mix=lambda *_: 0.3)
def differential(q: Q, k: K, v: K, mix: float) -> Q:
    halves = zip(*(og.unstack(og.split(x, "dim", part=2, half=None), "part") for x in (q, k)))
    first, second = (og.softmax(og.dot(a, b, "half") * 0.25, "source") for a, b in halves)
    return og.dot(first - mix * second, v, "source")
