"""Swaps opgen's RMSNorm, SwiGLU, RoPE and cross entropy into a pretrained Llama, and compares it with the original.

It needs PyTorch and transformers, and downloads the model (270 MB) from the Hugging Face hub.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama as llama

from opgen.generated import cross_entropy, glu, rms_norm, rope

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
NEW_TOKENS = 20
TOLERANCE = 1e-3


def norm(self: Any, x: torch.Tensor) -> torch.Tensor:
    return rms_norm(x, self.weight, self.variance_epsilon)


def mlp(self: Any, x: torch.Tensor) -> torch.Tensor:
    return self.down_proj(glu(self.gate_proj(x), self.up_proj(x)))


def rotate(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> list[torch.Tensor]:
    """transformers has heads before time, and each angle twice. Without padding, all sequences share their angles."""
    half = cos.shape[-1] // 2
    return [rope(x.transpose(1, 2), cos[0, :, :half], sin[0, :, :half]).transpose(1, 2) for x in (q, k)]


def next_token_loss(logits: torch.Tensor, labels: torch.Tensor, **_: Any) -> torch.Tensor:
    return cross_entropy(logits, torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100))


@contextlib.contextmanager
def swapped(model: Any) -> Iterator[None]:
    """Inside the block, the model runs opgen's ops on its own parameters."""
    with (
        mock.patch.object(llama.LlamaRMSNorm, "forward", norm),
        mock.patch.object(llama.LlamaMLP, "forward", mlp),
        mock.patch.object(llama, "apply_rotary_pos_emb", rotate),
        mock.patch.object(type(model), "loss_function", staticmethod(next_token_loss)),
    ):
        yield


def run(model: Any, prompt: torch.Tensor) -> dict[str, Any]:
    """Decodes greedily, then differentiates the loss of the prompt."""
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[0, prompt.shape[1] :]
    result = model(prompt, labels=prompt)
    gradients = torch.autograd.grad(result.loss, list(model.parameters()))
    return {"tokens": tokens, "logits": result.logits.detach(), "loss": result.loss.detach(), "gradients": gradients}


def relative(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, over the largest expected magnitude."""
    return float((found - expected).abs().max() / expected.abs().max())


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, tokenize=False
    )
    prompt = tokenizer(text, return_tensors="pt").input_ids.to(device)

    expected = run(model.to(device), prompt)
    with swapped(model):
        found = run(model, prompt)

    errors = {
        "logits": relative(found["logits"], expected["logits"]),
        "loss": relative(found["loss"], expected["loss"]),
        f"worst of {len(found['gradients'])} gradients": max(map(relative, found["gradients"], expected["gradients"])),
    }
    same = int((found["tokens"] == expected["tokens"]).sum())
    print(f"{MODEL} in float32 on {device}, with a prompt of {prompt.shape[1]} tokens")
    for name, error in errors.items():
        print(f"{name}: relative error {error:.1e}")
    print(f"{same} of {NEW_TOKENS} greedy tokens agree: {tokenizer.decode(found['tokens'])!r}")
    return 0 if same == NEW_TOKENS and all(error < TOLERANCE for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
