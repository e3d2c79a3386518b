"""Ops that `opgen generate` wrote. Each runs the .cu files in this folder, and compiles any other signature."""

import typing as _typing

from opgen.packages import Package as _Package

# These declarations are for editors and type checkers. An op itself is made when it is first imported.
if _typing.TYPE_CHECKING:
    from typing import Annotated, Any, Literal

    import opgen as og
    from opgen.specs.dense import LowRank, SumMatrix
    from opgen.specs.recurrent import RNNWeights

    # glu-bfloat16-activation_silu.cu
    # glu-bfloat16-activation_gelu_tanh.cu
    @og.op
    def glu(
        gate: Annotated[og.Float, "... feature"],
        up: Annotated[og.Float, "... feature"],
        *,
        activation: Literal["identity", "silu", "gelu", "gelu_tanh", "relu"] = "silu",
    ) -> Annotated[og.Float, "... feature"]:
        """`activation(gate) * up`. The two may be halves of one array."""

    # attention-bfloat16-head4-dim64-kv_head2-causal.cu
    @og.op
    def attention(
        q: Annotated[og.Float, "batch head time dim"],
        k: Annotated[og.Float, "batch kv_head source dim"],
        v: Annotated[og.Float, "batch kv_head source dim"],
        scale: float | None = None,
        softcap: float | None = None,
        lengths: Annotated[og.Int, "batch"] | None = None,
        offset: int = 0,
        *,
        causal: bool = False,
        window: int | None = None,
    ) -> Annotated[og.Float, "batch head time dim"]:
        """`softmax(scale * q @ k.T) @ v` over the keys that each query sees, and 0 for a query that sees none.

        `scale` defaults to 1 / sqrt(dim), and `softcap` bounds the scores by a tanh. `lengths` counts each sequence's keys.
        Under `causal`, query i sees the keys up to i + `offset`, and of those the last `window`. Consecutive heads of `q`
        share a head of `k` and `v`.
        """

    # dense-float32-fan_in256-bias-activation_gelu.cu
    @og.op
    def dense(
        x: Annotated[og.Float, "... fan_in"],
        weight: Any,
        bias: Annotated[og.Float, "fan_out"] | None = None,
        *,
        activation: Literal["identity", "silu", "gelu", "gelu_tanh", "relu"] = "identity",
    ) -> Annotated[og.Float, "... fan_out"]:
        """`activation(x @ weight.T + bias)`."""

    # dropout-float32-training.cu
    # dropout-bfloat16-training.cu
    @og.op
    def dropout(
        x: Annotated[og.Float, "..."],
        p: float = 0.5,
        key: og.Key | None = None,
        *,
        training: bool = True,
        dims: int | tuple[int, ...] | None = None,
    ) -> Annotated[og.Float, "..."]:
        """Zeroes each element with probability `p`, and divides the others by 1 - p.

        The mask varies along the positions in `dims`, by default all, and is shared along the rest.
        """

    # alpha_dropout-float32-training.cu
    @og.op
    def alpha_dropout(
        x: Annotated[og.Float, "..."],
        p: float = 0.5,
        key: og.Key | None = None,
        *,
        training: bool = True,
    ) -> Annotated[og.Float, "..."]:
        """Dropout for SELU networks: sets elements to SELU's floor, then restores mean 0 and variance 1."""

    # moe-bfloat16-int64-float32-feature32-slot2-expert4-hidden64-activation_silu.cu
    @og.op
    def moe(
        x: Annotated[og.Float, "... feature"],
        ids: Annotated[og.Int, "... slot"],
        weights: Annotated[og.Float, "... slot"],
        gate: Annotated[og.Float, "expert hidden feature"],
        up: Annotated[og.Float, "expert hidden feature"],
        down: Annotated[og.Float, "expert feature hidden"],
        *,
        activation: Literal["identity", "silu", "gelu", "gelu_tanh", "relu"] = "silu",
    ) -> Annotated[og.Float, "... feature"]:
        """Each token through the gated MLPs that `ids` selects, summed with `weights`."""

    # packed_moe-bfloat16-int64-float32-feature32-slot2-expert4-both128-hidden64-activation_silu.cu
    @og.op
    def packed_moe(
        x: Annotated[og.Float, "... feature"],
        ids: Annotated[og.Int, "... slot"],
        weights: Annotated[og.Float, "... slot"],
        gate_up: Annotated[og.Float, "expert both feature"],
        down: Annotated[og.Float, "expert feature hidden"],
        *,
        activation: Literal["identity", "silu", "gelu", "gelu_tanh", "relu"] = "silu",
    ) -> Annotated[og.Float, "... feature"]:
        """`moe` where each expert's `gate` lies above its `up` in one array, and an id out of range drops its slot."""

    # linear_cross_entropy-bfloat16-int64-feature64-vocab1000-reduction_mean.cu
    @og.op
    def linear_cross_entropy(
        x: Annotated[og.Float, "... feature"],
        weight: Annotated[og.Float, "vocab feature"],
        labels: Annotated[og.Int, "..."],
        bias: Annotated[og.Float, "vocab"] | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Annotated[og.WideFloat, "..."]:
        """`cross_entropy` of the logits `x @ weight.T + bias`. With `softcap`, a tanh first bounds them by that value."""

    # cross_entropy-bfloat16-int64-vocab128256-reduction_mean.cu
    # cross_entropy-bfloat16-int64-vocab50257-reduction_none.cu
    @og.op
    def cross_entropy(
        logits: Annotated[og.Float, "... vocab"],
        labels: Annotated[og.Int, "..."],
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        weight: Annotated[og.Float, "vocab"] | None = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Annotated[og.WideFloat, "..."]:
        """The negative log-likelihood of `labels` under `softmax(logits)`.

        A row labelled `ignore_index` has loss and gradient 0, whatever its logits, and the mean does not count it.
        `label_smoothing` is the share of the target that is spread evenly over the vocabulary. `weight` scales each
        class's term, and the mean then divides by the total weight of the labels.
        """

    # rms_norm-bfloat16-feature4096-weight.cu
    @og.op
    def rms_norm(
        x: Annotated[og.Float, "... feature"],
        weight: Annotated[og.Float, "feature"] | None = None,
        eps: float = 1e-06,
    ) -> Annotated[og.Float, "... feature"]:
        """`x` over its root mean square, times `weight`."""

    # layer_norm-bfloat16-feature768-weight-bias.cu
    @og.op
    def layer_norm(
        x: Annotated[og.Float, "... feature"],
        weight: Annotated[og.Float, "feature"] | None = None,
        bias: Annotated[og.Float, "feature"] | None = None,
        eps: float = 1e-05,
    ) -> Annotated[og.Float, "... feature"]:
        """`x` at mean 0 and variance 1, times `weight`, plus `bias`."""

    # add_rms_norm-bfloat16-feature4096.cu
    @og.op
    def add_rms_norm(
        x: Annotated[og.Float, "... feature"],
        residual: Annotated[og.Float, "... feature"],
        weight: Annotated[og.Float, "feature"],
        eps: float = 1e-06,
    ) -> tuple[Annotated[og.Float, "... feature"], Annotated[og.Float, "... feature"]]:
        """`(rms_norm(x + residual), x + residual)`. The sum has the residual's dtype, and is normalised unrounded."""

    # quantize_fp8-bfloat16-feature7168-group128.cu
    @og.op
    def quantize_fp8(
        x: Annotated[og.Float, "... feature"],
        *,
        group: int = 128,
    ) -> tuple[Annotated[og.Float8E4M3, "... feature"], Annotated[og.Float32, "... block"]]:
        """E4M3 values, and a scale for each `group` of features: `x` is about `q * scales`.

        A group of zeros has scale 0 and values 0.
        """

    # rnn-float32-int64-feature32-gates64-hidden64-RNNWeights-lengths-activation_tanh.cu
    @og.op
    def rnn(
        x: Annotated[og.Float, "batch time feature"],
        forward: RNNWeights,
        backward: RNNWeights | None = None,
        *,
        lengths: Annotated[og.Int, "batch"] | None = None,
        h0: Annotated[og.Float, "direction batch hidden"] | None = None,
        activation: Literal["tanh", "relu"] = "tanh",
    ) -> tuple[Annotated[og.Float, "batch time output"], Annotated[og.Float, "direction batch hidden"]]:
        """An Elman layer: every output, and the last state."""

    # gru-float32-int64-feature32-gates192-hidden64-RNNWeights-lengths-activation_tanh.cu
    @og.op
    def gru(
        x: Annotated[og.Float, "batch time feature"],
        forward: RNNWeights,
        backward: RNNWeights | None = None,
        *,
        lengths: Annotated[og.Int, "batch"] | None = None,
        h0: Annotated[og.Float, "direction batch hidden"] | None = None,
        activation: Literal["tanh", "relu"] = "tanh",
    ) -> tuple[Annotated[og.Float, "batch time output"], Annotated[og.Float, "direction batch hidden"]]:
        """A gated recurrent layer: every output, and the last state. The reset gate acts after `w_hh`, as in PyTorch."""

    # lstm-float32-int64-feature32-gates256-hidden64-RNNWeights-lengths.cu
    @og.op
    def lstm(
        x: Annotated[og.Float, "batch time feature"],
        forward: RNNWeights,
        backward: RNNWeights | None = None,
        *,
        lengths: Annotated[og.Int, "batch"] | None = None,
        h0: Annotated[og.Float, "direction batch hidden"] | None = None,
        c0: Annotated[og.Float, "direction batch hidden"] | None = None,
    ) -> Any:
        """A long short-term memory layer: every output, the last state and the last cell state."""

    # rope-bfloat16-float32-dim128-half64-no_interleaved.cu
    # rope-bfloat16-float32-dim64-half32-interleaved.cu
    @og.op
    def rope(
        x: Annotated[og.Float, "batch time head dim"],
        cos: Annotated[og.Float, "time half"] | Annotated[og.Float, "batch time half"],
        sin: Annotated[og.Float, "time half"] | Annotated[og.Float, "batch time half"],
        *,
        interleaved: bool = False,
    ) -> Annotated[og.Float, "batch time head dim"]:
        """Rotates each pair of features by its position's angle. Pair i is (i, i + half), or (2i, 2i + 1) interleaved."""

    # router_weights-bfloat16-int32-expert128-slot8-softmax-no_renormalize.cu
    # router_weights-bfloat16-int32-expert128-slot8-softmax-renormalize.cu
    # router_weights-bfloat16-int32-expert128-slot8-no_softmax-no_renormalize.cu
    # router_weights-bfloat16-int32-expert128-slot8-no_softmax-renormalize.cu
    @og.op
    def router_weights(
        logits: Annotated[og.Float, "... expert"],
        ids: Annotated[og.Int, "... slot"],
        scale: float = 1.0,
        *,
        softmax: bool = True,
        renormalize: bool = False,
    ) -> Annotated[og.WideFloat, "... slot"]:
        """Each token's weight for the experts that `ids` selects."""

    # route-bfloat16-expert128-k8-softmax-renormalize-groups1-top_groups1.cu
    # route-float32-expert256-bias-k8-no_softmax-renormalize-groups8-top_groups4.cu
    @og.op
    def route(
        logits: Annotated[og.Float, "... expert"],
        bias: Annotated[og.Float, "expert"] | None = None,
        scale: float = 1.0,
        *,
        k: int,
        softmax: bool = True,
        renormalize: bool = False,
        groups: int = 1,
        top_groups: int = 1,
    ) -> tuple[Annotated[og.WideFloat, "... slot"], Annotated[og.Int, "... slot"]]:
        """Each token's `k` best experts, best first, as `(weights, ids)`.

        `bias` is added to the probabilities to steer the choice, and does not reach the weights. With `groups`, the experts
        form that many equal runs, and a token chooses within its `top_groups` best runs.
        """

    # sequence_mask-float32-int64-no_time_first.cu
    @og.op
    def sequence_mask(
        x: Annotated[og.Float, "batch time feature"] | Annotated[og.Float, "time batch feature"],
        lengths: Annotated[og.Int, "batch"],
        value: float = 0.0,
        *,
        time_first: bool = False,
    ) -> Annotated[og.Float, "batch time feature"] | Annotated[og.Float, "time batch feature"]:
        """`x` with `value` in place of its padding."""

    # sequence_reverse-float32-int64-no_time_first.cu
    @og.op
    def sequence_reverse(
        x: Annotated[og.Float, "batch time feature"] | Annotated[og.Float, "time batch feature"],
        lengths: Annotated[og.Int, "batch"],
        *,
        time_first: bool = False,
    ) -> Annotated[og.Float, "batch time feature"] | Annotated[og.Float, "time batch feature"]:
        """Each sequence back to front, with its padding left in place."""

    # sequence_last-float32-int64-no_time_first.cu
    @og.op
    def sequence_last(
        x: Annotated[og.Float, "batch time feature"] | Annotated[og.Float, "time batch feature"],
        lengths: Annotated[og.Int, "batch"],
        *,
        time_first: bool = False,
    ) -> Annotated[og.Float, "batch feature"]:
        """The last element of each sequence, or 0 for an empty one."""

    # linear_scan-float32-int64-lengths-no_reverse.cu
    @og.op
    def linear_scan(
        a: Annotated[og.Float, "batch time feature"],
        b: Annotated[og.Float, "batch time feature"],
        *,
        lengths: Annotated[og.Int, "batch"] | None = None,
        h0: Annotated[og.Float, "batch feature"] | None = None,
        reverse: bool = False,
    ) -> Annotated[og.Float, "batch time feature"]:
        """Every h[t] = a[t] * h[t - 1] + b[t], from `h0` or zeros. With `reverse`, h[t + 1] stands for h[t - 1]."""

    # softmax-bfloat16-size4096-axis_minus1.cu
    @og.op
    def softmax(
        x: Annotated[og.Float, "..."],
        *,
        axis: int = -1,
    ) -> Annotated[og.Float, "..."]:
        """`exp(x) / sum(exp(x))` along `axis`."""

    # log_softmax-float32-size32000-axis_minus1.cu
    @og.op
    def log_softmax(
        x: Annotated[og.Float, "..."],
        *,
        axis: int = -1,
    ) -> Annotated[og.Float, "..."]:
        """`x - logsumexp(x)` along `axis`."""

    # logsumexp-float32-size128-axis_minus1.cu
    @og.op
    def logsumexp(
        x: Annotated[og.Float, "..."],
        *,
        axis: int = -1,
    ) -> Annotated[og.Float, "..."]:
        """`log(sum(exp(x)))` along `axis`, which the result lacks. A row of -inf gives -inf, with gradient 0."""

else:
    _package = _Package(__name__)
    __getattr__, __dir__ = _package.export, _package.names

__all__ = [
    "LowRank",
    "RNNWeights",
    "SumMatrix",
    "add_rms_norm",
    "alpha_dropout",
    "attention",
    "cross_entropy",
    "dense",
    "dropout",
    "glu",
    "gru",
    "layer_norm",
    "linear_cross_entropy",
    "linear_scan",
    "log_softmax",
    "logsumexp",
    "lstm",
    "moe",
    "packed_moe",
    "quantize_fp8",
    "rms_norm",
    "rnn",
    "rope",
    "route",
    "router_weights",
    "sequence_last",
    "sequence_mask",
    "sequence_reverse",
    "softmax",
]
