"""The experts of a mixture-of-experts layer."""

from typing import Annotated

import opgen as og

from .activations import Activation, activate


@og.op(
    examples=[
        {"expert": 4, "slot": 2, "feature": 32, "hidden": 64} | dict.fromkeys(["x", "gate", "up", "down"], "bfloat16")
    ]
)
def moe(
    x: Annotated[og.Float, "... feature"],
    ids: Annotated[og.Int, "... slot"],
    weights: Annotated[og.Float, "... slot"],
    gate: Annotated[og.Float, "expert hidden feature"],
    up: Annotated[og.Float, "expert hidden feature"],
    down: Annotated[og.Float, "expert feature hidden"],
    *,
    activation: og.Comptime[Activation] = "silu",
) -> Annotated[og.Float, "... feature"]:
    """Each token through the gated MLPs that `ids` selects, summed with `weights`."""
    gated = activate(og.dot(x, og.gather(gate, "expert", ids), "feature"), activation)
    inner = gated * og.dot(x, og.gather(up, "expert", ids), "feature")
    outputs = og.dot(inner, og.gather(down, "expert", ids), "hidden")
    y = og.sum(weights * outputs, "slot")
    return y


@og.op(
    examples=[
        {"expert": 4, "slot": 2, "feature": 32, "hidden": 64, "both": 128}
        | dict.fromkeys(["x", "gate_up", "down"], "bfloat16")
    ]
)
def packed_moe(
    x: Annotated[og.Float, "... feature"],
    ids: Annotated[og.Int, "... slot"],
    weights: Annotated[og.Float, "... slot"],
    gate_up: Annotated[og.Float, "expert both feature"],
    down: Annotated[og.Float, "expert feature hidden"],
    *,
    activation: og.Comptime[Activation] = "silu",
) -> Annotated[og.Float, "... feature"]:
    """`moe` where each expert's `gate` lies above its `up` in one array, and an id out of range drops its slot."""
    both = og.dot(x, og.gather(gate_up, "expert", ids, fill=0), "feature")
    gate, up = og.unstack(og.split(both, "both", part=2, hidden=None), "part")
    inner = activate(gate, activation) * up
    outputs = og.dot(inner, og.gather(down, "expert", ids, fill=0), "hidden")
    y = og.sum(weights * outputs, "slot")
    return y
