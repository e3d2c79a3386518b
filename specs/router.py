"""Mixture-of-experts routers."""

from math import inf
from typing import Annotated

import opgen as og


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
