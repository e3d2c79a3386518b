"""Seven layers of real models at their real sizes, each as a spec, in eager PyTorch, and in Liger where it has one."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F

import opgen as og
from opgen.specs.linear_losses import linear_cross_entropy

Tokens = Annotated[og.Float, "... feature"]
Widening = Annotated[og.Float, "hidden feature"]
Experts = Annotated[og.Float, "expert hidden feature"]
Keys = Annotated[og.Float, "batch time head key"]
Values = Annotated[og.Float, "batch time head value"]
Queries = Annotated[og.Float, "batch head query dim"]
Sources = Annotated[og.Float, "batch head source dim"]


def _swiglu(x: og.Tensor, gate: og.Tensor, up: og.Tensor, down: og.Tensor) -> og.Tensor:
    return og.dot(og.silu(og.dot(x, gate, "feature")) * og.dot(x, up, "feature"), down, "hidden")


@og.op
def gated_mlp(x: Tokens, gate: Widening, up: Widening, down: Annotated[og.Float, "feature hidden"]) -> Tokens:
    return _swiglu(x, gate, up, down)


@og.op
def linear_token_logprobs(
    x: Tokens, weight: Annotated[og.Float, "vocab feature"], labels: Annotated[og.Int, "..."], temperature: float = 1.0
) -> Annotated[og.WideFloat, "..."]:
    logprobs = og.log_softmax(og.dot(x, weight, "feature") / temperature, "vocab")
    return og.gather(logprobs, "vocab", labels)


@og.op
def moe_layer(
    x: Tokens,
    ids: Annotated[og.Int, "... slot"],
    weights: Annotated[og.Float, "... slot"],
    gate: Experts,
    up: Experts,
    down: Annotated[og.Float, "expert feature hidden"],
) -> Tokens:
    chosen = [og.gather(matrices, "expert", ids) for matrices in (gate, up, down)]
    return og.sum(weights * _swiglu(x, *chosen), "slot")


@og.op
def gated_linear_attention(q: Keys, k: Keys, v: Values, log_decay: Keys) -> Values:
    def step(memory: og.Tensor, token: tuple[og.Tensor, ...]) -> tuple[og.Tensor, og.Tensor]:
        q, k, v, log_decay = token
        memory = memory * og.exp(log_decay) + k * v
        return memory, og.dot(q, memory, "key")

    return og.scan(step, 0.0, (q * og.rsqrt(og.size("key")), k, v, log_decay), "time")[1]


@og.op
def causal_attention(q: Queries, k: Sources, v: Sources) -> Queries:
    visible = og.arange("source") <= og.arange("query")
    scores = og.where(visible, og.dot(q, k, "dim") * og.rsqrt(og.size("dim")), -math.inf)
    return og.dot(og.softmax(scores, "source"), v, "source")


@og.op
def gaussian_kernel_sum(
    x: Annotated[og.Float, "target xyz"],
    y: Annotated[og.Float, "source xyz"],
    weights: Annotated[og.Float, "source"],
    bandwidth: float = 1.0,
) -> Annotated[og.Float, "target"]:
    return og.sum(weights * og.exp(-og.sum((x - y) ** 2, "xyz") / (2 * bandwidth**2)), "source")


def _mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _loss(x: Any, weight: Any, labels: Any, reduction: str = "mean") -> Any:
    return F.cross_entropy(F.linear(x, weight).float(), labels, reduction=reduction)


def _moe(x: Any, ids: Any, weights: Any, gate: Any, up: Any, down: Any) -> Any:
    """For the ids of `draw`, which give each expert equally many tokens."""
    order = ids.flatten().argsort()
    groups = x[order // ids.shape[1]].chunk(len(gate))
    outputs = torch.cat([_mlp(*each) for each in zip(groups, gate.unbind(), up.unbind(), down.unbind())])
    return (outputs[order.argsort()].unflatten(0, ids.shape) * weights[..., None]).sum(1)


def _recurrence(q: Any, k: Any, v: Any, log_decay: Any) -> Any:
    memory, outputs = torch.zeros((), device=q.device), []
    for query, key, value, decay in zip(
        *(x.float().unbind(1) for x in (q * q.shape[-1] ** -0.5, k, v, log_decay.exp()))
    ):
        memory = memory * decay[..., None] + key[..., None] * value[..., None, :]
        outputs.append((query[..., None] * memory).sum(-2))
    return torch.stack(outputs, 1).to(v.dtype)


def _attention(q: Any, k: Any, v: Any) -> Any:
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -math.inf).softmax(-1) @ v


def _kernel_sum(x: Any, y: Any, weights: Any) -> Any:
    return (weights * (-(x[:, None] - y).square().sum(-1) / 2).exp()).sum(-1)


def _liger_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return F.linear(LigerSiLUMulFunction.apply(F.linear(x, gate), F.linear(x, up)), down)


def _liger_loss(x: Any, weight: Any, labels: Any, reduction: str = "mean") -> Any:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels, None, None, -100, 0.0, 0.0, reduction)[0]


class Layer(NamedTuple):
    """`arrays` has each parameter's dtype and the names of its sizes."""

    op: og.Op[Any]
    model: str
    sizes: Mapping[str, int]
    arrays: Mapping[str, str]
    eager: Callable[..., Any]
    liger: Callable[..., Any] | None = None

    def described(self, most: int | None = None) -> dict[str, tuple[str, list[int]]]:
        """Each parameter's dtype and shape, with no size above `most`."""
        words = {name: text.split() for name, text in self.arrays.items()}
        sizes = {axis: min(size, most or size) for axis, size in self.sizes.items()}
        return {name: (dtype, [sizes[axis] for axis in axes]) for name, (dtype, *axes) in words.items()}

    def draw(self, device: str, most: int | None = None) -> list[Any]:
        tensors = []
        for name, (dtype, shape) in self.described(most).items():
            if dtype == "int64":
                targets = min(self.sizes["expert" if name == "ids" else "vocab"], most or 2**31)
                tensors.append(torch.arange(math.prod(shape), device=device).reshape(shape) % targets)
            else:
                scale = shape[-1] ** -0.5 if name in ("gate", "up", "down", "weight") else 1
                values = scale * torch.randn(shape, dtype=getattr(torch, dtype), device=device)
                tensors.append((-values.abs() if name == "log_decay" else values).requires_grad_())
        return tensors


_HEAD = {"x": "bfloat16 token feature", "weight": "bfloat16 vocab feature", "labels": "int64 token"}
_ALL = [
    Layer(
        gated_mlp,
        "Llama-3-8B, 8,192 tokens",
        {"token": 8192, "feature": 4096, "hidden": 14336},
        {
            "x": _HEAD["x"],
            **dict.fromkeys(("gate", "up"), "bfloat16 hidden feature"),
            "down": "bfloat16 feature hidden",
        },
        _mlp,
        _liger_mlp,
    ),
    Layer(
        linear_cross_entropy,
        "Llama-3-8B, 8,192 tokens",
        {"token": 8192, "feature": 4096, "vocab": 128256},
        _HEAD,
        _loss,
        _liger_loss,
    ),
    Layer(
        linear_token_logprobs,
        "Qwen2.5-7B, 16,384 tokens",
        {"token": 16384, "feature": 3584, "vocab": 152064},
        _HEAD,
        lambda *tensors: -_loss(*tensors, reduction="none"),
        lambda *tensors: -_liger_loss(*tensors, reduction="none"),
    ),
    Layer(
        moe_layer,
        "Qwen3-30B-A3B, 16,384 tokens",
        {"token": 16384, "feature": 2048, "slot": 8, "expert": 128, "hidden": 768},
        {"x": _HEAD["x"], "ids": "int64 token slot", "weights": "bfloat16 token slot"}
        | dict.fromkeys(("gate", "up"), "bfloat16 expert hidden feature")
        | {"down": "bfloat16 expert feature hidden"},
        _moe,
    ),
    Layer(
        gated_linear_attention,
        "GLA-1.3B, 2 × 2,048 tokens",
        {"batch": 2, "time": 2048, "head": 4, "key": 256, "value": 512},
        dict.fromkeys("qk", "bfloat16 batch time head key")
        | {"v": "bfloat16 batch time head value", "log_decay": "float32 batch time head key"},
        _recurrence,
    ),
    Layer(
        causal_attention,
        "32 heads, 8,192 tokens",
        {"batch": 1, "head": 32, "time": 8192, "dim": 128},
        dict.fromkeys("qkv", "bfloat16 batch head time dim"),
        _attention,
    ),
    Layer(
        gaussian_kernel_sum,
        "2 × 120,000 points",
        {"point": 120000, "xyz": 3},
        {"x": "float32 point xyz", "y": "float32 point xyz", "weights": "float32 point"},
        _kernel_sum,
    ),
]
LAYERS = {layer.op.__name__: layer for layer in _ALL}


def both_ways(function: Callable[..., Any], tensors: list[Any]) -> list[Any]:
    """The output, its cotangent, and the gradients."""
    output = function(*tensors)
    cotangent = torch.ones_like(output)
    return [output, cotangent, *torch.autograd.grad(output, [x for x in tensors if x.requires_grad], cotangent)]
