"""The forwards of norms, gated MLPs and routers. Where one cannot give the same result, the module's own runs."""

from typing import Any

import torch
from transformers import activations

from opgen.generated import glu, rms_norm, route
from opgen.transformers.modules import has_hooks, has_other_forward, holds_plain_floats, own_forward

_ACTIVATIONS: dict[type, Any] = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    torch.nn.SiLU: "silu",
    torch.nn.ReLU: "relu",
}


def norm(module: Any, hidden_states: Any) -> Any:
    if not holds_plain_floats(module):
        return own_forward(module, hidden_states)
    y = rms_norm(hidden_states, module.weight, module.variance_epsilon)
    return y.to(torch.promote_types(y.dtype, module.weight.dtype))


def gemma_norm(module: Any, x: Any) -> Any:
    """Gemma stores each gain less 1. In half precision, adding it back would round most of the weight away."""
    if not holds_plain_floats(module):
        return own_forward(module, x)
    return rms_norm(x, module.weight.float() + 1, module.eps)


def activation_of(mlp: Any) -> Any:
    return mlp.act_fn if hasattr(mlp, "act_fn") else mlp.activation_fn


def activation_obstacle(mlp: Any) -> str | None:
    """Why `glu` cannot stand in for the MLP's activation."""
    activation = activation_of(mlp)
    if type(activation) not in _ACTIVATIONS:
        return f"glu has no activation {type(activation).__name__}"
    if has_hooks(activation) or has_other_forward(activation):
        return "its activation has a hook or a forward of its own"
    return None


def _gated(mlp: Any, gate: Any, up: Any) -> Any:
    y = glu(gate, up, activation=_ACTIVATIONS[type(activation_of(mlp))])
    return mlp.down_proj(y.to(torch.promote_types(gate.dtype, up.dtype)))


def mlp(module: Any, x: Any) -> Any:
    """The projections are called as modules, so adapters, quantised layers and hooks on them all run."""
    if activation_obstacle(module):
        return own_forward(module, x)
    return _gated(module, module.gate_proj(x), module.up_proj(x))


def joined_mlp(module: Any, hidden_states: Any) -> Any:
    """As `mlp`, where one projection gives the gate and then the value."""
    if activation_obstacle(module):
        return own_forward(module, hidden_states)
    return _gated(module, *module.gate_up_proj(hidden_states).chunk(2, -1))


def _route(module: Any, hidden_states: Any, renormalize: bool) -> tuple[Any, Any, Any]:
    logits = torch.nn.functional.linear(hidden_states.reshape(-1, module.hidden_dim), module.weight)
    weights, ids = route(logits, k=module.top_k, renormalize=renormalize)
    return logits, weights, ids


def mixtral_router(module: Any, hidden_states: Any) -> tuple[Any, Any, Any]:
    return _route(module, hidden_states, renormalize=True)


def qwen_router(module: Any, hidden_states: Any) -> tuple[Any, Any, Any]:
    logits, weights, ids = _route(module, hidden_states, renormalize=bool(module.norm_topk_prob))
    return logits, weights.to(logits.dtype), ids
