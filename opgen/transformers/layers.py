"""The forwards of norms, MLPs, routers and experts. Where one cannot give the same result, the module's own runs."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import activations

from opgen.generated import glu, packed_moe, rms_norm, route
from opgen.nn.casting import autocast, autocast_dtype
from opgen.transformers.modules import has_hooks, has_other_forward, is_plain_float, own_forward

_ACTIVATIONS: dict[type, Any] = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    torch.nn.SiLU: "silu",
    torch.nn.ReLU: "relu",
}
# The ways that transformers has to compute the same experts with PyTorch alone, and the layout that its classes declare
_PLAIN_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm")
_PLAIN_LAYOUT = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "is_transposed": False,
    "has_post_expert_norm": False,
}


def norm(module: Any, hidden_states: Any) -> Any:
    if not is_plain_float(module.weight):
        return own_forward(module, hidden_states)
    y = rms_norm(hidden_states, module.weight, module.variance_epsilon)
    return y.to(torch.promote_types(y.dtype, module.weight.dtype))


def gemma_norm(module: Any, x: Any) -> Any:
    """Gemma stores each gain less 1. In half precision, adding it back would round most of the weight away."""
    if not is_plain_float(module.weight):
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


def experts_obstacle(module: Any) -> str | None:
    """Why grouped products cannot stand in for these experts, in any precision."""
    if module.config._experts_implementation not in _PLAIN_IMPLEMENTATIONS:
        return f"the model asks for the implementation {module.config._experts_implementation!r}"
    if "_apply_gate" in vars(module) or any(getattr(module, name) != usual for name, usual in _PLAIN_LAYOUT.items()):
        return "other code has changed their gate or their layout"
    if module._is_expert_parallel:
        return "they are spread over devices"
    if not (is_plain_float(module.gate_up_proj) and is_plain_float(module.down_proj)):
        return "they are quantised"
    if any(side % 8 for side in module.down_proj.shape[1:]):
        return "the sides of their matrices are not multiples of 8"
    return activation_obstacle(module)


def experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Only half precision has grouped products. FSDP2 has gathered its shards by now, so a DTensor stays sharded."""
    arrays = (hidden_states, module.gate_up_proj, module.down_proj)
    if (
        experts_obstacle(module)
        or any(isinstance(array, DTensor) for array in arrays)
        or {autocast_dtype(array) for array in arrays} not in ({torch.bfloat16}, {torch.float16})
    ):
        return own_forward(module, hidden_states, top_k_index, top_k_weights)
    x, gate_up, down = map(autocast, arrays)
    y = packed_moe(x, top_k_index, top_k_weights, gate_up, down, activation=_ACTIVATIONS[type(module.act_fn)])
    return y.to(hidden_states.dtype)
