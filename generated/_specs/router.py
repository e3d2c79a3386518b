"""Mixture-of-experts routers."""

from math import inf
from typing import Annotated

import opgen as og

LOWEST = -3e38  # below any score in float32, and still above -inf


@og.op(
    examples=[
        {"expert": 128, "slot": 8, "logits": "bfloat16", "ids": "int32", "softmax": softmax, "renormalize": renormalize}
        for softmax in (True, False)
        for renormalize in (False, True)
    ]
)
def router_weights(
    logits: Annotated[og.Float, "... expert"],
    ids: Annotated[og.Int, "... slot"],
    scale: float = 1.0,
    *,
    softmax: og.Comptime[bool] = True,
    renormalize: og.Comptime[bool] = False,
) -> Annotated[og.WideFloat, "... slot"]:
    """Each token's weight for the experts that `ids` selects."""
    og.require(og.all((ids >= 0) & (ids < og.size("expert")), "slot"))
    if softmax:
        og.require(og.all(logits < inf, "expert"))
    p = og.softmax(logits, "expert") if softmax else og.sigmoid(logits)
    w = og.gather(p, "expert", ids)
    if renormalize:
        w = w / og.sum(w, "slot")
    return w * scale


def within_best_groups(scores: og.Tensor, groups: int, top_groups: int) -> og.Tensor:
    """`scores`, with -inf outside each token's `top_groups` best groups, and nowhere else.

    A group scores the sum of its two best, or its best alone if every other expert in it is masked.
    """
    grouped = og.split(scores, "expert", group=groups, member=None)
    leaders, _ = og.top_k(grouped, "member", min(2, int(og.size("member", of=grouped))), into="leader")
    counted = (leaders != -inf) | (og.arange("leader", of=leaders) == 0)
    group_scores = og.sum(og.where(counted, leaders, 0), "leader")
    _, best_groups = og.top_k(group_scores, "group", top_groups, into="rank")
    kept = og.any(og.arange("group", of=grouped) == best_groups, "rank")
    return og.merge(og.where(kept, og.maximum(grouped, LOWEST), -inf), ("group", "member"), into="expert")


@og.op(
    examples=[
        {"expert": 128, "k": 8, "logits": "bfloat16", "bias": None, "renormalize": True},  # Qwen3-MoE
        {  # DeepSeek-V3
            "expert": 256,
            "k": 8,
            "logits": "float32",
            "bias": "float32",
            "softmax": False,
            "renormalize": True,
            "groups": 8,
            "top_groups": 4,
        },
    ]
)
def route(
    logits: Annotated[og.Float, "... expert"],
    bias: Annotated[og.Float, "expert"] | None = None,
    scale: float = 1.0,
    *,
    k: og.Comptime[int],
    softmax: og.Comptime[bool] = True,
    renormalize: og.Comptime[bool] = False,
    groups: og.Comptime[int] = 1,
    top_groups: og.Comptime[int] = 1,
) -> tuple[Annotated[og.WideFloat, "... slot"], Annotated[og.Int, "... slot"]]:
    """Each token's `k` best experts, best first, as `(weights, ids)`.

    `bias` is added to the probabilities to steer the choice, and does not reach the weights. With `groups`, the experts
    form that many equal runs, and a token chooses within its `top_groups` best runs.
    """
    experts = int(og.size("expert"))
    og.require(groups >= 1 and experts % groups == 0, f"groups={groups} must divide the {experts} experts.")
    og.require(1 <= top_groups <= groups, f"top_groups={top_groups} must be between 1 and groups={groups}.")
    candidates = experts // groups * top_groups
    og.require(1 <= k <= candidates, f"k={k} must be between 1 and {candidates}, the experts to choose from.")

    scores = logits  # in the probabilities' order, without the ties that underflow makes
    if bias is not None or top_groups < groups:
        p = og.softmax(logits, "expert") if softmax else og.sigmoid(logits)
        scores = og.where(logits == -inf, -inf, p if bias is None else p + bias)
    if top_groups < groups:
        scores = within_best_groups(scores, groups, top_groups)
    _, ids = og.top_k(scores, "expert", k, into="slot")
    weights = router_weights(logits, ids, scale, softmax=softmax, renormalize=renormalize)
    return weights, ids
