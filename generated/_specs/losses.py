"""Losses."""

from typing import Annotated, Literal

import opgen as og


@og.op(
    examples=[
        {"vocab": 128256, "logits": "bfloat16", "reduction": "mean"},  # Llama 3
        {"vocab": 50257, "logits": "bfloat16", "reduction": "none"},  # GPT-2
    ]
)
def cross_entropy(
    logits: Annotated[og.Float, "... vocab"],
    labels: Annotated[og.Int, "..."],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    weight: Annotated[og.Float, "vocab"] | None = None,
    *,
    reduction: og.Comptime[Literal["mean", "sum", "none"]] = "mean",
) -> Annotated[og.WideFloat, "..."]:
    """The negative log-likelihood of `labels` under `softmax(logits)`.

    A row labelled `ignore_index` has loss and gradient 0, whatever its logits, and the mean does not count it.
    `label_smoothing` is the share of the target that is spread evenly over the vocabulary. `weight` scales each
    class's term, and the mean then divides by the total weight of the labels.
    """
    og.require((label_smoothing >= 0) & (label_smoothing <= 1), "label_smoothing must be between 0 and 1.")
    counted = labels != ignore_index
    og.require(~counted | ((labels >= 0) & (labels < og.size("vocab"))))

    nll = -og.gather(og.log_softmax(logits, "vocab"), "vocab", labels)
    # mean(-log_softmax) = nll + margin, and the margin needs no normaliser: one pass over the logits gives both.
    lead = og.gather(logits, "vocab", labels) - logits
    if weight is None:
        margin = og.mean(lead, "vocab")
    else:
        label_weight = og.gather(weight, "vocab", labels, fill=0.0)
        margin = og.mean(weight * lead, "vocab") + (og.mean(weight, "vocab") - label_weight) * nll
        nll = label_weight * nll
    smoothing = og.where(label_smoothing > 0, label_smoothing * margin, 0)  # a -inf logit makes the margin infinite
    row_loss = og.where(counted, nll + smoothing, 0)
    if reduction == "none":
        return row_loss
    loss = og.sum(row_loss, ...)
    if reduction == "mean" and weight is not None:
        total_weight = og.sum(og.where(counted, label_weight, 0), ...)
        loss = og.where(total_weight == 0, 0, loss / total_weight)
    elif reduction == "mean":
        count = og.sum(counted, ...)
        loss = loss / og.maximum(count, 1)
    return loss
