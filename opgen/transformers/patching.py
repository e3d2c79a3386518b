"""Which modules of which families `patch` replaces, and its report."""

import functools
import inspect
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from opgen.errors import ArgumentError
from opgen.transformers import layers, loss, modules

# By transformers' name for each family's folder: the prefix of its classes.
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma2",
    "gemma3": "Gemma3",
    "phi3": "Phi3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
}
# By a class's name, or else by what follows the prefix: the op, and the forward that calls it.
_LAYERS: dict[str, tuple[str, modules.Forward]] = {
    "RMSNorm": ("rms_norm", layers.norm),
    "Gemma2RMSNorm": ("rms_norm", layers.gemma_norm),
    "Gemma3RMSNorm": ("rms_norm", layers.gemma_norm),
    "MLP": ("glu", layers.mlp),
    "Phi3MLP": ("glu", layers.joined_mlp),
    "MixtralTopKRouter": ("route", layers.mixtral_router),
    "Qwen3MoeTopKRouter": ("route", layers.qwen_router),
    "Experts": ("packed_moe", layers.experts),
}
_LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration")
_CAPPED = ("Gemma2ForCausalLM", "Gemma3ForCausalLM")
_LEFT = {
    "Attention": "RoPE is a function that this module's forward calls, so it cannot be replaced for one model",
}


@dataclass
class Report:
    """What `patch` did, by each module's name in the model. The model's own name is empty."""

    replaced: dict[str, str] = field(default_factory=dict)  # the op that the module now runs
    left: dict[str, str] = field(default_factory=dict)  # the reason
    _changed: list[Any] = field(default_factory=list, repr=False)

    def undo(self) -> None:
        """Gives each module its own forward back."""
        while self._changed:
            modules.restore(self._changed.pop())

    def __str__(self) -> str:
        return "\n".join(["Replaced:", *_listed(self.replaced), "Left as it was:", *_listed(self.left)])

    def _replace(self, module: Any, forward: modules.Forward) -> None:
        modules.replace(module, forward)
        self._changed.append(module)


def _listed(entries: dict[str, str]) -> list[str]:
    """One line for the same module of all layers."""
    counts = Counter((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text) for name, text in entries.items())
    lines = [f"  {name or 'the model'}{f' ({n})' * ('*' in name)}: {text}" for (name, text), n in counts.items()]
    return lines or ["  nothing"]


def _kind(cls: type) -> str | None:
    """For a class of a known family, its name without the family's prefix."""
    found = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\1", cls.__module__)
    return cls.__name__.removeprefix(FAMILIES[found[1]]) if found and found[1] in FAMILIES else None


def _is_replaceable(cls: type) -> bool:
    kind = _kind(cls)
    return kind is not None and (kind in _LANGUAGE_MODELS or kind in _LAYERS or cls.__name__ in _LAYERS)


def _foreign(module: Any) -> str | None:
    """Why a module that is or derives from a replaceable class may compute something else."""
    cls: Any = modules.class_of(module)
    if not _is_replaceable(cls):
        return f"{cls.__name__} is a subclass, whose math may differ"
    if modules.has_other_forward(module) or cls.forward.__module__ != cls.__module__:
        return "other code has replaced its forward"
    return None


def _patch_loss(report: Report, name: str, model: Any, fused_loss: bool) -> None:
    labels_at = list(inspect.signature(type(model).forward).parameters).index("labels") - 1
    modules.replace(model.lm_head, loss.head)
    if reason := loss.obstacle(model) if fused_loss else "fused_loss=False":
        modules.restore(model.lm_head)
        report.left[name] = reason
        return
    report._changed.append(model.lm_head)
    report._replace(model, functools.partial(loss.causal_lm, labels_at, modules.class_of(model).__name__ in _CAPPED))
    report.replaced[name] = "linear_cross_entropy"


def _patch_layer(report: Report, name: str, module: Any) -> None:
    cls = modules.class_of(module)
    op, forward = _LAYERS.get(cls.__name__) or _LAYERS[str(_kind(cls))]
    if op == "glu":
        for child, layer in module.named_children():
            if child.endswith("_proj") and modules.class_of(layer) is not torch.nn.Linear:
                kind = f"{type(layer).__module__}.{type(layer).__name__}"
                report.left[f"{name}.{child}".lstrip(".")] = f"it is a {kind}, and runs its own forward"
        if reason := layers.activation_obstacle(module):
            report.left[name] = reason
            return
    if op == "packed_moe" and (reason := layers.experts_obstacle(module)):
        report.left[name] = reason
        return
    report._replace(module, forward)
    report.replaced[name] = op


def patch(model: torch.nn.Module, *, fused_loss: bool = True) -> Report:
    """Makes this model's norms, gated MLPs, routers, experts and loss run opgen's ops, on the parameters that it has.

    In training with `labels` the logits are never formed, and `output.logits` is None, unless `fused_loss` is false.
    Experts run their own forward unless they are in half precision or under autocast.
    A module that is not known to compute the same is left alone. The report lists both kinds, and can undo the patch.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"patch takes a model of transformers, or a module that holds one, not {model!r}.")
    for module in model.modules():
        modules.restore(module)
    report = Report()
    for name, module in model.named_modules():
        cls = modules.class_of(module)
        kind = _kind(cls)
        if kind in _LEFT:
            report.left[name] = _LEFT[kind]
        elif any(map(_is_replaceable, cls.__mro__)):
            if reason := _foreign(module):
                report.left[name] = reason
            elif kind in _LANGUAGE_MODELS:
                _patch_loss(report, name, module, fused_loss)
            else:
                _patch_layer(report, name, module)
        elif kind is None and (module is model or isinstance(module, PreTrainedModel)):
            report.left[name] = f"{cls.__name__} is not of a family that patch knows"
    return report
