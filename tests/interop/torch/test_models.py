"""`route` in place of the routers of four tiny, random mixture-of-experts models from transformers."""

import copy
import types

import pytest
import torch
import transformers
from torch.testing import assert_close

from opgen.specs.router import route

SHARED = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "initializer_range": 0.2,
}
DEEPSEEK = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 2.5,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}


def renormalized(router, logits):
    return route(logits, k=router.top_k, renormalize=True)


def qwen(router, logits):
    return route(logits, k=router.top_k, renormalize=router.norm_topk_prob)


def deepseek(router, logits):
    flags = {"k": router.top_k, "groups": router.num_group, "top_groups": router.topk_group}
    bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
    return route(logits, bias, scale, softmax=False, renormalize=router.norm_topk_prob, **flags)


MODELS = {
    "mixtral": ({"num_local_experts": 8}, renormalized),
    "qwen3_moe": ({"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": False}, qwen),
    "deepseek_v3": (DEEPSEEK, deepseek),
    "gpt_oss": ({"num_local_experts": 8, "head_dim": 8}, renormalized),  # a softmax over the chosen ones alone
}


def routers(model):
    return [module for module in model.modules() if type(module).__name__.lower().endswith("topkrouter")]


def run(model, tokens):
    chosen = []
    for router in routers(model):
        router.register_forward_hook(lambda module, args, result: chosen.append(result[2].sort().values))
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return chosen, loss, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", MODELS)
def test_the_same_experts_loss_and_gradients(name):
    def forward(router, hidden):
        logits = torch.nn.functional.linear(hidden.flatten(0, -2), router.weight, getattr(router, "bias", None))
        return logits, *choose(router, logits)

    torch.manual_seed(0)
    settings, choose = MODELS[name]
    original = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **SHARED, **settings)
    )
    for router in routers(original):
        for tensor in router.state_dict().values():
            tensor.normal_(std=0.2)
    changed, tokens = copy.deepcopy(original), torch.randint(50, (2, 9))
    for router in routers(changed):
        router.forward = types.MethodType(forward, router)
    found, expected = run(changed, tokens), run(original, tokens)
    assert len(found[0]) == 2 and all(router.weight.grad.any() for router in routers(changed))
    assert_close(found, expected)
