"""Three variants of attention. In half precision each is fused on tensor cores, forward and backward."""

from math import inf
from typing import Annotated

import ml_dtypes
import numpy as np

import opgen as og

Queries = Annotated[og.Float, "batch head query dim"]
Keys = Annotated[og.Float, "batch head source dim"]
SharedKeys = Annotated[og.Float, "batch kv_head source dim"]
PerHead = Annotated[og.Float, "head"]


@og.op(
    examples=[
        {"q": "bf16[1, 64, 8192, 64]", "k": "bf16[1, 8, 8192, 64]", "v": "bf16[1, 8, 8192, 64]", "window": 128},
    ],
    dynamic=["query", "source"],
)
def sink_attention(q: Queries, k: SharedKeys, v: SharedKeys, sinks: PerHead, *, window: og.Comptime[int]) -> Queries:
    """A sliding window over shared key heads. Each head's sink is one more logit, which has no value."""
    q, sinks = (og.split(x, "head", kv_head=int(og.size("kv_head")), group=None) for x in (q, sinks))
    distance = og.arange("query") - og.arange("source")
    visible = (distance >= 0) & (distance < window)
    scores = og.where(visible, og.dot(q, k, "dim") * og.rsqrt(og.size("dim")), -inf)
    p = og.exp(scores - og.logaddexp(og.logsumexp(scores, "source"), sinks))
    return og.merge(og.dot(p, v, "source"), ("kv_head", "group"), into="head")


@og.op(examples=[dict.fromkeys("qkv", "bf16[8192, 32, 128]")], dynamic=["query", "source"])
def document_attention(
    q: Annotated[og.Float, "query head dim"],
    k: Annotated[og.Float, "source head dim"],
    v: Annotated[og.Float, "source head dim"],
    start: Annotated[og.Int, "query"],
) -> Annotated[og.Float, "query head dim"]:
    """Causal attention over documents that are packed into one sequence. `start` is where each token's begins."""
    visible = (og.arange("source") >= start) & (og.arange("source") <= og.arange("query"))
    scores = og.where(visible, og.dot(q, k, "dim") * og.rsqrt(og.size("dim")), -inf)
    return og.dot(og.softmax(scores, "source"), v, "source")


@og.op(examples=[dict.fromkeys("qkv", "bf16[1, 32, 8192, 128]")], dynamic=["query", "source"])
def sigmoid_attention(q: Queries, k: Keys, v: Keys) -> Queries:
    """A sigmoid in place of the softmax, with ALiBi's penalty on distance and a bias of -log(keys)."""
    distance = og.arange("query") - og.arange("source")
    slopes = og.exp2(-8 * (og.arange("head") + 1) / og.size("head"))
    scores = og.dot(q, k, "dim") * og.rsqrt(og.size("dim")) - slopes * distance
    weights = og.where(distance >= 0, og.sigmoid(scores - og.log(og.size("source"))), 0)
    return og.dot(weights, v, "source")


def main():
    for op in (sink_attention, document_attention, sigmoid_attention):
        cost = op.specialize(**op.examples[0]).cost()
        print(f"{op.__name__} on 8,192 tokens, forward and backward:\n{cost}\n")

    zeros = np.zeros((6, 1, 8), ml_dtypes.bfloat16)
    values = zeros + np.arange(6).astype(zeros.dtype)[:, None, None]
    means = document_attention(zeros, zeros, values, np.int32([0, 0, 0, 3, 3, 3]))
    print("with equal scores, the running mean of each document:", means[:, 0, 0])


if __name__ == "__main__":
    main()
