"""A causal language model's loss from `linear_cross_entropy`, with no logits.

The model's own forward runs, on a view of the model in which `lm_head` only keeps the hidden states and `loss_function`
applies the head and the loss together. So the rest, such as a router's auxiliary loss, is still transformers' code.
"""

from typing import Any

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from opgen.generated import linear_cross_entropy
from opgen.nn.casting import autocast
from opgen.transformers import modules


class _View:
    """An object, with other values for some of its attributes."""

    def __init__(self, viewed: Any) -> None:
        self._viewed = viewed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)


class _UncappedConfig(_View):
    final_logit_softcapping = None


class _ModelWithoutLogits(_View):
    def __init__(self, model: Any, capped: bool) -> None:
        super().__init__(model)
        self._softcap = model.config.final_logit_softcapping if capped else None
        self.config = _UncappedConfig(model.config)

    def lm_head(self, hidden: Any) -> None:
        self._hidden = hidden

    def loss_function(
        self,
        logits: None,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **_: Any,
    ) -> Any:
        if shift_labels is None:
            shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        reduction = "mean" if num_items_in_batch is None else "sum"
        options = {"labels": shift_labels, "ignore_index": ignore_index, "softcap": self._softcap}
        layer = self._viewed.lm_head
        if modules.is_replaced(layer):  # through its hooks, which may have to fetch the weight
            loss = layer(self._hidden, reduction=reduction, **options)
        else:
            loss = head(layer, self._hidden, reduction=reduction, **options)
        if isinstance(num_items_in_batch, torch.Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


def head(module: Any, input: Any, *, labels: Any = None, **options: Any) -> Any:
    """The output layer's forward: its logits, or with `labels` their loss."""
    if labels is None:
        return modules.own_forward(module, input)
    x, labels = autocast(input).flatten(0, -2), labels.flatten().to(input.device)
    return linear_cross_entropy(x, autocast(module.weight), labels, autocast(module.bias), **options)


def obstacle(model: Any) -> str | None:
    """Why the model needs its logits to get its loss."""
    layer = model.lm_head
    if model.loss_function is not ForCausalLMLoss:
        return "the model has a loss_function of its own"
    if modules.class_of(layer) is not torch.nn.Linear:
        return f"lm_head is a {type(layer).__module__}.{type(layer).__name__}, and not a plain Linear"
    if not modules.is_plain_float(layer.weight):
        return "lm_head is quantised"
    fetches_weight = isinstance(layer, modules.FSDPModule) or hasattr(layer, "_hf_hook")
    if (
        modules.has_hooks(layer)
        or modules.has_other_forward(layer)
        or (fetches_weight and not modules.is_replaced(layer))
    ):
        return "lm_head has a hook or a forward of its own"
    return None


def causal_lm(labels_at: int, capped: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`labels_at` is that parameter's position. `capped` says that the model's forward applies a soft cap."""
    labels = args[labels_at] if len(args) > labels_at else kwargs.get("labels")
    as_tuple = not (model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"])
    if labels is None or as_tuple or not model.training or obstacle(model):  # a tuple would leave the logits out
        return modules.own_forward(model, *args, **kwargs)
    return type(model).forward(_ModelWithoutLogits(model, capped), *args, **kwargs)
