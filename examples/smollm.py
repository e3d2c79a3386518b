"""Fine-tunes a pretrained Llama for a few steps through `patch`, until it gives a new answer.

It needs PyTorch and transformers, and downloads the model (270 MB) from the Hugging Face hub.
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from opgen.generated import linear_cross_entropy
from opgen.transformers import patch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "What does opgen do?", "It derives CUDA kernels from Python."
STEPS = 6
TOLERANCE = 1e-3


def answer(model: Any, tokenizer: Any, prompt: torch.Tensor) -> str:
    tokens = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def loss_and_gradients(model: Any, batch: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    loss = model.train()(**batch).loss
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def print_memory_saved(tokens: int = 16384, hidden: int = 4096, vocab: int = 128256) -> None:
    """At Llama-3-8B's sizes, from the op's plan: nothing is allocated."""
    shapes = {"x": f"bf16[{tokens}, {hidden}]", "weight": f"bf16[{vocab}, {hidden}]", "labels": f"i64[{tokens}]"}
    fused = linear_cross_entropy.specialize(**shapes).cost().peak_bytes
    unfused = tokens * vocab * (2 + 4 + 4)  # the logits in bfloat16, their float32 copy, and its log-softmax
    print(f"\nFor Llama-3-8B on {tokens:,} tokens, transformers' loss holds at least {unfused / 2**30:.1f} GiB.")
    print(f"The fused loss holds at most {fused / 2**30:.1f} GiB.")


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    chat = [{"role": "user", "content": QUESTION}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    texts = (text, ANSWER + tokenizer.eos_token)
    prompt, reply = (tokenizer(part, return_tensors="pt").input_ids.to(device) for part in texts)
    labels = torch.cat([torch.full_like(prompt, -100), reply], 1)  # only the reply is learnt
    batch = {"input_ids": torch.cat([prompt, reply], 1), "labels": labels}

    expected = loss_and_gradients(model, batch)
    print(patch(model))
    found = loss_and_gradients(model, batch)
    errors = [float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in zip(found, expected)]
    print(f"\nRelative to the original on {device}, the loss differs by {errors[0]:.1e},", end=" ")
    print(f"and the worst of {len(errors) - 1} gradients by {max(errors[1:]):.1e}.")

    print(f"\n{QUESTION} {answer(model, tokenizer, prompt)!r}")
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
    learnt = answer(model, tokenizer, prompt)
    print(f"{QUESTION} {learnt!r}")
    print_memory_saved()
    return 0 if max(errors) < TOLERANCE and learnt == ANSWER else 1


if __name__ == "__main__":
    sys.exit(main())
