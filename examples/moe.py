"""Three ops around a mixture-of-experts router: its auxiliary losses, Sinkhorn balancing, and the combine step."""

from typing import Annotated

import numpy as np

import opgen as og
from opgen.specs.router import route


@og.op(examples=[{"expert": 128, "slot": 8, "logits": "bfloat16"}])
def router_losses(
    logits: Annotated[og.Float, "... expert"],
    ids: Annotated[og.Int, "... slot"],
) -> tuple[Annotated[og.WideFloat, ""], Annotated[og.WideFloat, ""]]:
    """The load-balance loss, which is 1 when the experts are used evenly, and the z-loss, which keeps logits small."""
    og.require(og.all((ids >= 0) & (ids < og.size("expert")), "slot"))
    chosen = og.scatter_add(1 / og.size("slot"), ids, over="slot", into="expert")
    load = og.mean(chosen, ...)
    importance = og.mean(og.softmax(logits, "expert"), ...)
    balance_loss = og.size("expert") * og.sum(load * importance, "expert")
    z_loss = og.mean(og.logsumexp(logits, "expert") ** 2, ...)
    return balance_loss, z_loss


@og.op(examples=[{"source": 4, "target": 4}])
def sinkhorn(
    logits: Annotated[og.Float, "... source target"], *, steps: og.Comptime[int] = 5
) -> Annotated[og.Float, "... source target"]:
    """`exp(logits)` with its columns and then its rows normalised, `steps` times: nearly doubly stochastic."""
    log_plan = logits
    for _ in range(steps):
        log_plan = og.log_softmax(og.log_softmax(log_plan, "source"), "target")
    return og.exp(log_plan)


@og.op(examples=[{"slot": 8, "outputs": "bfloat16"}], dynamic=["row"])
def combine(
    outputs: Annotated[og.Float, "row feature"],
    rows: Annotated[og.Int, "... slot"],
    weights: Annotated[og.Float, "... slot"],
) -> Annotated[og.Float, "... feature"]:
    """Each token's weighted sum of its experts' outputs.

    `outputs` is in the order that the experts ran in, and `rows` says where each slot's is: -1 for a dropped slot.
    """
    picked = og.gather(outputs, "row", rows, fill=0)
    return og.sum(weights * picked, "slot")


def main():
    rng = np.random.default_rng(0)
    tokens, experts, k = 64, 8, 2
    even = rng.standard_normal((tokens, experts), np.float32)
    skewed = even + np.linspace(0, 4, experts, dtype=np.float32)
    for name, logits in {"even": even, "skewed": skewed}.items():
        weights, ids = route(logits, k=k, renormalize=True)
        balance_loss, z_loss = router_losses(logits, ids)
        print(f"{name} router: balance loss {balance_loss:.3f}, z-loss {z_loss:.3f}")

    x = rng.standard_normal((tokens, 16), np.float32)
    order = np.argsort(ids, axis=None, kind="stable")
    outputs = x[order // k]  # every expert is the identity, so combining gives x back
    y = combine(outputs, np.argsort(order).reshape(tokens, k), weights)
    print(f"combine: largest error {np.abs(y - x).max():.1e}")

    plan = sinkhorn(rng.standard_normal((4, 4), np.float32))
    print(f"sinkhorn: columns sum to {plan.sum(0)}")


if __name__ == "__main__":
    main()
