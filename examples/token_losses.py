"""Three losses over a language model's logits, each fused so that no array of probabilities is ever stored."""

from math import log
from typing import Annotated

import numpy as np

import opgen as og
from opgen.specs.losses import cross_entropy


@og.op(examples=[{"vocab": 256000, "logits": "bfloat16"}])
def soft_capped_cross_entropy(
    logits: Annotated[og.Float, "... vocab"],
    labels: Annotated[og.Int, "..."],
    cap: float = 30.0,
) -> Annotated[og.WideFloat, ""]:
    """The mean cross entropy of logits that are squashed into (-cap, cap)."""
    capped = cap * og.tanh(logits / cap)
    return cross_entropy(capped, labels)


@og.op(examples=[{"vocab": 128256, "student": "bfloat16", "teacher": "bfloat16"}])
def jsd_distillation(
    student: Annotated[og.Float, "... vocab"],
    teacher: Annotated[og.Float, "... vocab"],
    temperature: float = 1.0,
) -> Annotated[og.WideFloat, "..."]:
    """The Jensen-Shannon divergence between each token's two distributions."""
    log_p = og.log_softmax(student / temperature, "vocab")
    log_q = og.log_softmax(teacher / temperature, "vocab")
    log_mixture = log_q + og.softplus(log_p - log_q) - log(2)
    return 0.5 * og.sum(og.exp(log_p) * (log_p - log_mixture) + og.exp(log_q) * (log_q - log_mixture), "vocab")


@og.op(examples=[{"vocab": 151936, "logits": "bfloat16"}], dynamic=["batch", "time"])
def grpo_loss(
    logits: Annotated[og.Float, "batch time vocab"],
    tokens: Annotated[og.Int, "batch time"],
    old_log_prob: Annotated[og.Float, "batch time"],
    reference_log_prob: Annotated[og.Float, "batch time"],
    advantage: Annotated[og.Float, "batch"],
    mask: Annotated[og.Bool, "batch time"],
    clip: float = 0.2,
    kl_weight: float = 0.04,
) -> Annotated[og.WideFloat, ""]:
    """The clipped policy loss plus a KL penalty, averaged over the tokens in `mask`. The others may hold anything."""
    log_prob = og.gather(og.log_softmax(logits, "vocab"), "vocab", tokens)
    ratio = og.exp(log_prob - old_log_prob)
    gain = og.minimum(ratio * advantage, og.clip(ratio, 1 - clip, 1 + clip) * advantage)
    drift = reference_log_prob - log_prob
    kl = og.expm1(drift) - drift
    token_loss = og.where(mask, kl_weight * kl - gain, 0)
    return og.sum(token_loss, ("batch", "time")) / og.maximum(og.sum(mask, ("batch", "time")), 1)


def main():
    rng = np.random.default_rng(0)
    teacher = 3 * rng.standard_normal((2, 6, 1000), np.float32)
    student = np.zeros_like(teacher)
    for step in range(31):
        divergence, pullback = jsd_distillation.vjp(student, teacher, wrt=["student"])
        student = student - 100 * pullback(np.ones_like(divergence))["student"]
        if step % 10 == 0:
            print(f"step {step:2}: divergence {divergence.mean():.4f}")

    tokens = teacher.argmax(-1)
    print(f"soft-capped cross entropy on the teacher's tokens: {soft_capped_cross_entropy(student, tokens):.4f}")

    log_prob = -cross_entropy(student, tokens, reduction="none")
    mask = np.arange(6) < np.array([[6], [3]])
    print(f"GRPO loss: {grpo_loss(student, tokens, log_prob, log_prob, np.float32([1, -1]), mask):.4f}")


if __name__ == "__main__":
    main()
