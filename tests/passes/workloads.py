"""Layers and losses whose intermediates outgrow their inputs, each with its twin in PyTorch."""

import itertools
from math import inf
from typing import Annotated

import torch
import torch.nn.functional as F

import opgen as og

KEY = og.key(3)

Tokens = Annotated[og.Float, "... hidden"]
Labels = Annotated[og.Int, "..."]
Head = Annotated[og.Float, "vocab hidden"]
Loss = Annotated[og.WideFloat, ""]
Heads = Annotated[og.Float, "batch head source dim"]
Steps = Annotated[og.Float, "batch time key"]
Points = Annotated[og.Float, "source coordinate"]
Targets = Annotated[og.Float, "target coordinate"]


@og.op
def gated_mlp(
    x: Tokens,
    gate: Annotated[og.Float, "inner hidden"],
    up: Annotated[og.Float, "inner hidden"],
    down: Annotated[og.Float, "hidden inner"],
) -> Tokens:
    return og.dot(og.silu(og.dot(x, gate, "hidden")) * og.dot(x, up, "hidden"), down, "inner")


@og.op
def mean_loss(x: Tokens, weight: Head, labels: Labels) -> Loss:
    logits = og.dot(x, weight, "hidden")
    nll = og.logsumexp(logits, "vocab") - og.gather(logits, "vocab", labels)
    counted = labels != -100
    return og.sum(og.where(counted, nll, 0), ...) / og.sum(counted, ...)


@og.op
def token_logprobs(x: Tokens, weight: Head, labels: Labels, t: float = 0.7) -> Annotated[og.WideFloat, "..."]:
    return og.gather(og.log_softmax(og.dot(x, weight, "hidden") / t, "vocab"), "vocab", labels)


@og.op
def distillation(
    x: Tokens,
    weight: Head,
    bias: Annotated[og.Float, "vocab"],
    teacher: Annotated[og.Float, "... wide", og.Frozen],
    head: Annotated[og.Float, "vocab wide", og.Frozen],
) -> Loss:
    ours = og.log_softmax(5 * og.tanh((og.dot(x, weight, "hidden") + bias) / 5), "vocab")
    theirs = og.log_softmax(og.dot(teacher, head, "wide"), "vocab")
    return og.sqrt(og.mean(og.sum(og.exp(theirs) * (theirs - ours), "vocab"), ...))


@og.op
def contrastive(a: Annotated[og.Float, "image dim"], b: Annotated[og.Float, "text dim"]) -> Loss:
    scores = og.dot(a, b, "dim")
    own = og.gather(scores, "text", og.arange("image"))
    return og.mean(og.logsumexp(scores, "text") - 2 * own, "image") + og.mean(og.logsumexp(scores, "image"), "text")


@og.op
def causal(
    q: Annotated[og.Float, "batch head query dim"], k: Heads, v: Heads
) -> Annotated[og.Float, "batch head query dim"]:
    scores = og.where(og.arange("source") <= og.arange("query"), og.dot(q, k, "dim") * og.rsqrt(og.size("dim")), -inf)
    return og.dot(og.softmax(scores, "source"), v, "source")


@og.op
def matrix_state(
    q: Steps,
    k: Steps,
    v: Annotated[og.Float, "batch time value"],
    decay: Annotated[og.Float, "key"],
    start: Annotated[og.Float, "batch key value"],
    lengths: Annotated[og.Int, "batch"],
) -> tuple[Annotated[og.Float, "batch time value"], Annotated[og.Float, "batch key value"]]:
    def step(state, now):
        q, k, v = now
        state = og.sigmoid(decay + k) * state + k * v
        return state, og.dot(q, state, "key")

    last, y = og.scan(step, start, (q, k, v), "time", lengths=lengths)
    return y, last


@og.op
def kernel_sum(x: Targets, y: Points, weights: Annotated[og.Float, "source"]) -> Annotated[og.Float, "target"]:
    return og.sum(weights * og.exp(-og.sum((x - y) ** 2, "coordinate") / 2), "source")


@og.op
def soft_minimum(x: Targets, y: Points, s: float = 3.0) -> Annotated[og.Float, "target"]:
    return og.logsumexp(-s * og.sum((x - y) ** 2, "coordinate"), "source")


@og.op
def z_loss(x: Tokens, weight: Head) -> Loss:
    return og.mean(og.logsumexp(og.dot(x, weight, "hidden"), "vocab") ** 2, ...)


@og.op
def preference(
    x: Annotated[og.Float, "batch side=2 time hidden"], weight: Head, labels: Annotated[og.Int, "batch side time"]
) -> Loss:
    chosen, rejected = og.unstack(og.sum(token_logprobs(x, weight, labels), "time"), "side")
    return og.mean(-og.log_sigmoid(0.1 * (chosen - rejected)), "batch")


@og.op
def after_a_scan(x: Annotated[og.Float, "batch time hidden"], weight: Head) -> Loss:
    return z_loss(og.scan(lambda h, x: (og.tanh(h / 2 + x),) * 2, 0.0, x, "time")[1], weight)


@og.op
def next_token(x: Annotated[og.Float, "batch time hidden"], weight: Head, ids: Annotated[og.Int, "batch time"]) -> Loss:
    logits, labels = og.slice(og.dot(x, weight, "hidden"), "time", 0, -1, "t"), og.slice(ids, "time", 1, None, "t")
    return og.mean(og.logsumexp(logits, "vocab") - og.gather(logits, "vocab", labels), "batch t")


@og.op
def dropped_mlp(
    x: Tokens,
    up: Annotated[og.Float, "inner hidden"],
    down: Annotated[og.Float, "hidden inner"],
    key: og.Key | None = KEY,
) -> Tokens:
    return og.dot(og.where(og.uniform(key, "... inner") < 0.3, 0, og.gelu(og.dot(x, up, "hidden"))), down, "inner")


@og.op
def _mask(ones: Annotated[og.Float, "... inner"], key: og.Key | None = KEY) -> Annotated[og.Float, "... inner"]:
    return og.where(og.uniform(key, "... inner") < 0.3, 0, ones)


@og.op
def nearest(x: Targets, y: Points) -> Annotated[og.Float, "target"]:
    return og.min(og.norm(x - y, "coordinate"), "source")


def _z_loss(x, weight):
    return (x @ weight.T).logsumexp(-1).square().mean()


def _preference(x, weight, labels):
    chosen, rejected = CASES["token_logprobs"][1](x, weight, labels).sum(-1).T
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def _after_a_scan(x, weight):
    states = itertools.accumulate(x.unbind(1), lambda h, x: torch.tanh(h / 2 + x), initial=0)
    return _z_loss(torch.stack(list(states)[1:]), weight)


def _distillation(x, weight, bias, teacher, head):
    ours, theirs = (5 * torch.tanh((x @ weight.T + bias) / 5)).log_softmax(-1), (teacher @ head.T).log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().sqrt()


def _contrastive(a, b):
    scores, own = a @ b.T, torch.arange(len(a))
    return F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)


def _matrix_state(q, k, v, decay, state, lengths):
    ys = []
    for t in range(q.shape[1]):
        active = (t < lengths)[:, None]
        new = torch.sigmoid(decay + k[:, t])[..., None] * state + k[:, t, :, None] * v[:, t, None]
        state = torch.where(active[..., None], new, state)
        ys.append(torch.where(active, (q[:, t, :, None] * new).sum(1), 0))
    return torch.stack(ys, 1), state


def _distances(x, y):
    return (x[:, None] - y).square().sum(-1)


def _labels(*shape, ignored=0):
    return torch.randint(50, shape).masked_fill(torch.rand(shape) < ignored, -100)


# Each has an op, its twin, and its arguments: the shape of a float array, or what makes any other.
CASES = {
    "gated_mlp": (
        gated_mlp,
        lambda x, g, u, d: (F.silu(x @ g.T) * (x @ u.T)) @ d.T,
        [(37, 24), (40, 24), (40, 24), (24, 40)],
    ),
    "mean_loss": (
        mean_loss,
        lambda x, w, y: F.cross_entropy(x @ w.T, y),
        [(37, 24), (50, 24), lambda: _labels(37, ignored=0.3)],
    ),
    "token_logprobs": (
        token_logprobs,
        lambda x, w, y: (x @ w.T / 0.7).log_softmax(-1).gather(-1, y[..., None])[..., 0],
        [(3, 11, 24), (50, 24), lambda: _labels(3, 11)],
    ),
    "distillation": (distillation, _distillation, [(37, 24), (50, 24), (50,), (37, 32), (50, 32)]),
    "contrastive": (contrastive, _contrastive, [(37, 24), (37, 24)]),
    "causal": (
        causal,
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
        [(2, 3, 21, 8), *[(2, 3, 27, 8)] * 2],
    ),
    "matrix_state": (
        matrix_state,
        _matrix_state,
        [(3, 67, 8), (3, 67, 8), (3, 67, 5), (8,), (3, 8, 5), lambda: torch.tensor([67, 0, 19])],
    ),
    "z_loss": (z_loss, _z_loss, [(37, 24), (50, 24)]),
    "preference": (preference, _preference, [(3, 2, 7, 24), (50, 24), lambda: _labels(3, 2, 7)]),
    "after_a_scan": (after_a_scan, _after_a_scan, [(3, 11, 24), (50, 24)]),
    "next_token": (
        next_token,
        lambda x, w, ids: F.cross_entropy((x @ w.T)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),
        [(1, 21, 24), (50, 24), lambda: _labels(1, 21)],
    ),
    "dropped_mlp": (
        dropped_mlp,
        lambda x, up, down: (F.gelu(x @ up.T) * _mask(torch.ones(37, 40))) @ down.T,
        [(37, 24), (40, 24), (24, 40)],
    ),
    "nearest": (nearest, lambda x, y: _distances(x, y).sqrt().amin(1), [(37, 3), (45, 3)]),
    "kernel_sum": (kernel_sum, lambda x, y, w: (-_distances(x, y) / 2).exp() @ w, [(37, 3), (45, 3), (45,)]),
    "soft_minimum": (soft_minimum, lambda x, y: (-3 * _distances(x, y)).logsumexp(-1), [(37, 147), (200, 147)]),
}


def arguments(name, dtype, seed=0):
    torch.manual_seed(seed)
    return [(0.4 * torch.randn(made)).to(dtype) if isinstance(made, tuple) else made() for made in CASES[name][2]]


def widened(given):
    return [x.double() if x.is_floating_point() else x for x in given]


def results(function, given, frozen=()):
    """The outputs, then the gradients for fixed cotangents."""
    leaves = [x.detach().requires_grad_(x.is_floating_point() and n not in frozen) for n, x in enumerate(given)]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = [torch.arange(1, y.numel() + 1).cos().reshape(y.shape).bfloat16().to(y.dtype) for y in outputs]
    return [y.detach() for y in outputs] + list(
        torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], cotangents)
    )
