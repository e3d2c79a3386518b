"""The ops of the library and of examples/, each as a family of calls with any number of rows and any width."""

import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import opgen as og
from opgen.specs import (
    activations,
    attention,
    dense,
    dropout,
    experts,
    linear_losses,
    losses,
    norms,
    optimizers,
    quantize,
    recurrent,
    rope,
    router,
    sequences,
    softmax,
)

EXAMPLES = Path(__file__).parents[1] / "examples"
WIDTHS = (3, 32, 250, 4096, 50257, 2**20)
STEPS = 32  # of a recurrence with weights


class Family(NamedTuple):
    """In `signature`, R stands for the rows and W for the width. H is half the width, and W3 and W4 are multiples.

    `phases` counts the launches that must follow one another, forward and backward. A sum over the rows takes two.
    """

    op: og.Op[Any]
    axes: str  # what the rows and the width are
    signature: Mapping[str, Any]
    phases: tuple[int, int] = (1, 1)
    widths: tuple[int, ...] = WIDTHS
    backward: bool = True
    together: bool = False  # its forward does a part of the backward's work, so only their sum has a bound

    def __str__(self) -> str:
        return f"{self.op.__name__}: {self.axes}"

    def at(self, rows: int, width: int) -> dict[str, Any]:
        return {
            name: value.format(R=rows, W=width, H=width // 2, W3=3 * width, W4=4 * width)
            if isinstance(value, str)
            else value
            for name, value in self.signature.items()
        }


def _example(file: str, name: str) -> og.Op[Any]:
    return runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]


def _each(names: str, shape: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), shape)


_ROWS, _WIDTH, _IDS = "bf16[{R}, {W}]", "bf16[{W}]", "i64[{R}]"
_SUMMED = (1, 2)
_BLOCKS = (128, 4096, 50304, 2**20)


def _recurrence(op: og.Op[Any], gates: str) -> Family:
    """Its steps are truly serial, so each counts as a phase."""
    weights = _each("forward.w_ih forward.w_hh", f"bf16[{{{gates}}}, {{W}}]")
    weights |= _each("forward.b_ih forward.b_hh", f"bf16[{{{gates}}}]")
    signature = {"x": f"bf16[{{R}}, {STEPS}, {{W}}]", **weights}
    return Family(op, f"batch × hidden, {STEPS} steps", signature, (STEPS + 1, STEPS + 2), WIDTHS[:4])


def library() -> list[Family]:
    along_time, lengths = "bf16[1, {R}, {W}]", {"lengths": "i64[1]"}
    angles = _each("cos sin", "f32[{R}, {H}]")
    matrices = _each("gate up", "bf16[8, 1024, {W}]") | {"down": "bf16[8, {W}, 1024]"}
    return [
        Family(softmax.softmax, "row × width", {"x": _ROWS}),
        Family(softmax.softmax, "along the rows", {"x": _ROWS, "axis": 0}),
        Family(softmax.log_softmax, "row × width", {"x": _ROWS}),
        Family(softmax.logsumexp, "row × width", {"x": _ROWS}),
        Family(norms.rms_norm, "row × feature", {"x": _ROWS, "weight": _WIDTH}, _SUMMED),
        Family(norms.layer_norm, "row × feature", {"x": _ROWS} | _each("weight bias", _WIDTH), _SUMMED),
        Family(norms.add_rms_norm, "row × feature", _each("x residual", _ROWS) | {"weight": _WIDTH}, _SUMMED),
        Family(activations.glu, "row × feature", _each("gate up", _ROWS)),
        Family(dropout.dropout, "row × width", {"x": _ROWS}),
        Family(losses.cross_entropy, "row × vocab", {"logits": _ROWS, "labels": _IDS}, (2, 1)),
        Family(
            rope.rope, "time × dim, 8 heads", {"x": "bf16[1, {R}, 8, {W}]", **angles}, widths=(2, 32, 128, 250, 4096)
        ),
        Family(router.router_weights, "row × expert", {"logits": _ROWS, "ids": "i32[{R}, 2]"}),
        Family(router.route, "row × expert", {"logits": _ROWS, "k": 2}),
        Family(quantize.quantize_fp8, "row × feature", {"x": _ROWS}, widths=_BLOCKS, backward=False),
        Family(optimizers.adam_update, "row × width", {"param": "f32[{R}, {W}]"}, backward=False),
        Family(sequences.sequence_mask, "time × feature", {"x": along_time, **lengths}),
        Family(sequences.sequence_reverse, "time × feature", {"x": along_time, **lengths}),
        Family(sequences.linear_scan, "time × feature", _each("a b", along_time) | lengths),
        _recurrence(recurrent.lstm, "W4"),
        _recurrence(recurrent.gru, "W3"),
        Family(
            dense.dense,
            "row × fan_out, from 256",
            {"x": "bf16[{R}, 256]", "weight": "bf16[{W}, 256]", "bias": _WIDTH},
            (2, 3),
        ),
        Family(
            linear_losses.linear_cross_entropy,
            "row × vocab, from 1,024",
            {"x": "bf16[{R}, 1024]", "weight": "bf16[{W}, 1024]", "labels": _IDS},
            (3, 2),
            together=True,
        ),
        Family(
            attention.attention,
            "time × dim, 8 heads",
            _each("q k v", "bf16[1, 8, {R}, {W}]"),
            _SUMMED,
            (32, 64, 128, 256),
        ),
        Family(
            experts.moe,
            "row × feature, 2 of 8",
            {"x": _ROWS, "ids": "i64[{R}, 2]", "weights": "bf16[{R}, 2]", **matrices},
            (4, 4),
            (8, 248, 4096),
        ),
    ]


def examples() -> list[Family]:
    def family(file: str, name: str, *rest: Any, **options: Any) -> Family:
        return Family(_example(file, name), *rest, **options)

    floats, channels = "f32[{R}, {W}]", "bf16[1, {R}, {W}]"
    taps = {"x": channels, "weight": "bf16[{W}, 4]", "bias": _WIDTH}
    states = _each("u delta", channels) | _each("b c", "bf16[1, {R}, 16]") | {"a": "f32[{W}, 16]", "skip": "f32[{W}]"}
    fused = _each("x residual", _ROWS) | _each("bias gain shift", _WIDTH)
    slots = {"outputs": _ROWS, "rows": "i64[{R}, 2]", "weights": "bf16[{R}, 2]"}
    return [
        family("causal", "causal_softmax", "query × key", {"scores": channels}),
        family("causal", "causal_conv", "time × channel", taps, _SUMMED),
        family(
            "embedding", "embedding", "row × feature, 4,096 words", {"table": "bf16[4096, {W}]", "ids": _IDS}, _SUMMED
        ),
        family("fused_dropout", "bias_dropout_add_norm", "row × feature", fused, _SUMMED),
        family("gae_returns", "gae", "time × env", {"rewards": floats}),
        family("gallery", "render", "ray × sample", {"density": floats}),
        family("gallery", "negative_binomial_nll", "row × gene", {"counts": "i32[{R}, {W}]"}, _SUMMED),
        family("gallery", "sample_top_p", "row × vocab", {"logits": _ROWS}),
        family(
            "gallery",
            "normalize_and_quantize",
            "row × feature",
            {"x": _ROWS, "weight": _WIDTH},
            widths=_BLOCKS,
            backward=False,
        ),
        family("image_norms", "group_norm", "image × pixel, 64 channels", {"x": "f16[{R}, 64, 1, {W}]"}, _SUMMED),
        family("image_norms", "batch_norm", "image × pixel, 64 channels", {"x": "f16[{R}, 64, 1, {W}]"}, (2, 2)),
        family("moe", "router_losses", "row × expert", {"logits": _ROWS, "ids": "i64[{R}, 2]"}, (2, 1)),
        family("moe", "combine", "row × feature", slots, _SUMMED),
        family("quantize", "fake_quantize", "row × channel", {"x": _ROWS}, _SUMMED),
        family("selective_scan", "selective_scan", "time × channel", states, _SUMMED),
        family("token_losses", "soft_capped_cross_entropy", "row × vocab", {"logits": _ROWS, "labels": _IDS}, (2, 1)),
        family("token_losses", "jsd_distillation", "row × vocab", _each("student teacher", _ROWS)),
        family("token_losses", "grpo_loss", "time × vocab", {"logits": channels}, (2, 1)),
    ]
