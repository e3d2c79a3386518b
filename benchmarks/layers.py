"""Layers of real models at their real sizes, each as a spec, in eager PyTorch, and in the peers that have one."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import opgen as og
from opgen.inspection.cost import Cost
from opgen.specs.attention import attention
from opgen.specs.experts import moe
from opgen.specs.linear_losses import linear_cross_entropy

Tokens = Annotated[og.Float, "... feature"]
Widening = Annotated[og.Float, "hidden feature"]
Keys = Annotated[og.Float, "batch time head key"]
Values = Annotated[og.Float, "batch time head value"]


@og.op
def gated_mlp(x: Tokens, gate: Widening, up: Widening, down: Annotated[og.Float, "feature hidden"]) -> Tokens:
    return og.dot(og.silu(og.dot(x, gate, "feature")) * og.dot(x, up, "feature"), down, "hidden")


@og.op
def linear_token_logprobs(
    x: Tokens, weight: Annotated[og.Float, "vocab feature"], labels: Annotated[og.Int, "..."], temperature: float = 1.0
) -> Annotated[og.WideFloat, "..."]:
    logprobs = og.log_softmax(og.dot(x, weight, "feature") / temperature, "vocab")
    return og.gather(logprobs, "vocab", labels)


@og.op
def gated_linear_attention(q: Keys, k: Keys, v: Values, log_decay: Keys) -> Values:
    def step(memory: og.Tensor, token: tuple[og.Tensor, ...]) -> tuple[og.Tensor, og.Tensor]:
        q, k, v, log_decay = token
        memory = memory * og.exp(log_decay) + k * v
        return memory, og.dot(q, memory, "key")

    return og.scan(step, 0.0, (q * og.rsqrt(og.size("key")), k, v, log_decay), "time")[1]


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


def _expert_loop(x: Any, ids: Any, weights: Any, gate: Any, up: Any, down: Any) -> Any:
    """For any ids. The host waits for each expert's tokens."""
    y = torch.zeros_like(x)
    for expert, matrices in enumerate(zip(gate.unbind(), up.unbind(), down.unbind())):
        tokens, slots = torch.where(ids == expert)
        y.index_add_(0, tokens, _mlp(x[tokens], *matrices) * weights[tokens, slots, None])
    return y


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


def _flash_attention(q: Any, k: Any, v: Any) -> Any:
    if q.is_cuda and not torch.backends.cuda.is_flash_attention_available():
        raise ModuleNotFoundError("this PyTorch was built without FlashAttention")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@functools.cache
def _causal_flex(length: int, device: Any) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if device.type == "cuda":
        import triton  # noqa: F401

    mask = create_block_mask(lambda batch, head, query, source: source <= query, None, None, length, length, device)
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def _flex_attention(q: Any, k: Any, v: Any) -> Any:
    return _causal_flex(q.shape[-2], q.device)(q, k, v)


def _kernel_sum(x: Any, y: Any, weights: Any) -> Any:
    return (weights * (-(x[:, None] - y).square().sum(-1) / 2).exp()).sum(-1)


def _liger_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return F.linear(LigerSiLUMulFunction.apply(F.linear(x, gate), F.linear(x, up)), down)


def _liger_loss(x: Any, weight: Any, labels: Any, reduction: str = "mean") -> Any:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels, None, None, -100, 0.0, 0.0, reduction)[0]


class Layer(NamedTuple):
    """`arrays` has each parameter's dtype and the names of its sizes. The `rivals` are only timed, and not counted."""

    op: og.Op[Any]
    model: str
    sizes: Mapping[str, int]
    arrays: Mapping[str, str]
    eager: Callable[..., Any]
    liger: Callable[..., Any] | None = None
    rivals: Mapping[str, Callable[..., Any]] = {}
    flags: Mapping[str, Any] = {}
    suffix: str = ""

    @property
    def name(self) -> str:
        return self.op.__name__ + self.suffix

    def __call__(self, *tensors: Any) -> Any:
        return self.op(*tensors, **self.flags)

    def cost(self, most: int | None = None) -> Cost:
        shapes = {name: f"{dtype}{shape}" for name, (dtype, shape) in self.described(most).items()}
        return self.op.specialize(**shapes, **self.flags).cost()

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
        moe,
        "Qwen3-30B-A3B, 16,384 tokens",
        {"token": 16384, "feature": 2048, "slot": 8, "expert": 128, "hidden": 768},
        {"x": _HEAD["x"], "ids": "int64 token slot", "weights": "bfloat16 token slot"}
        | dict.fromkeys(("gate", "up"), "bfloat16 expert hidden feature")
        | {"down": "bfloat16 expert feature hidden"},
        _moe,
        rivals={"loop over experts": _expert_loop},
    ),
    Layer(
        gated_linear_attention,
        "GLA-1.3B, 2 × 2,048 tokens",
        {"batch": 2, "time": 2048, "head": 4, "key": 256, "value": 512},
        dict.fromkeys("qk", "bfloat16 batch time head key")
        | {"v": "bfloat16 batch time head value", "log_decay": "float32 batch time head key"},
        _recurrence,
    ),
    *(
        Layer(
            attention,
            "causal, 32 heads, 8,192 tokens",
            {"batch": 1, "head": 32, "time": 8192, "dim": dim},
            dict.fromkeys("qkv", "bfloat16 batch head time dim"),
            _attention,
            rivals={"FlashAttention-2": _flash_attention, "FlexAttention": _flex_attention},
            flags={"causal": True},
            suffix=f" {dim}",
        )
        for dim in (128, 64)
    ),
    Layer(
        gaussian_kernel_sum,
        "2 × 120,000 points",
        {"point": 120000, "xyz": 3},
        {"x": "float32 point xyz", "y": "float32 point xyz", "weights": "float32 point"},
        _kernel_sum,
    ),
]
LAYERS = {layer.name: layer for layer in _ALL}


def both_ways(function: Callable[..., Any], tensors: list[Any]) -> list[Any]:
    """The output, its cotangent, and the gradients."""
    output = function(*tensors)
    cotangent = torch.ones_like(output)
    return [output, cotangent, *torch.autograd.grad(output, [x for x in tensors if x.requires_grad], cotangent)]
