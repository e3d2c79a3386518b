"""Products with gathered matrices, against PyTorch in float64."""

from typing import Annotated

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from library.against_torch import assert_same_bits, integers, normal
from torch_twin import assert_matches

import opgen as og
from opgen.specs.experts import moe

X = Annotated[og.Float, "... feature"]
Y = Annotated[og.Float, "... out"]
Slots = Annotated[og.Int, "... slot"]
ROUNDING = {"bfloat16": 2**-6, "float16": 2**-9}  # a few roundings, relative to the largest element


@pytest.fixture(autouse=True)
def sanitized():
    with og.config(sanitize=True):
        yield


def assert_grouped(op, twin, dtype="bfloat16", **arguments):
    specialized = op.specialize(**arguments)
    assert "group_of_tile" in specialized.source and "n_members" not in specialized.source
    return assert_matches(op, twin, **arguments, tolerance=ROUNDING[dtype])


def their_experts(x, ids, weights, gate, up, down):
    def times(stack, rows):
        return (stack[ids] @ rows[..., None])[..., 0]

    x = x[..., None, :]
    return (weights[..., None] * times(down, F.silu(times(gate, x)) * times(up, x))).sum(-2)


def experts(tokens, dtype="bfloat16", count=4, hidden=72, inner=24):
    return {
        "x": normal((*tokens, hidden), dtype),
        "ids": integers((*tokens, 2), count),
        "weights": normal((*tokens, 2), dtype, seed=1),
        "gate": normal((count, inner, hidden), dtype, 0.15, seed=2),
        "up": normal((count, inner, hidden), dtype, 0.15, seed=3),
        "down": normal((count, hidden, inner), dtype, 0.2, seed=4),
    }


def test_the_layer_meets_its_targets_at_a_real_size():
    stacks = {"gate": "bf16[128, 768, 2048]", "up": "bf16[128, 768, 2048]", "down": "bf16[128, 2048, 768]"}
    cost = moe.specialize(x="bf16[16384, 2048]", ids="i64[16384, 8]", weights="bf16[16384, 8]", **stacks).cost()
    least = 9 * 2 * 16384 * 8 * 2048 * 768
    assert cost.peak_bytes <= 2.5 * 2**30 and cost.saved_bytes <= 2 * 2 * 16384 * 8 * 768
    assert list(cost.product_flops) == ["bfloat16"] and least <= cost.product_flops["bfloat16"] <= 1.3 * least


@pytest.mark.parametrize("tokens", [(1,), (3, 101)])
def test_experts(tokens):
    assert_grouped(moe, their_experts, **experts(tokens))


def test_float16_and_matrices_of_several_tiles():
    assert_grouped(moe, their_experts, "float16", **experts([40], "float16", 2, hidden=136, inner=144))


def test_one_expert_in_both_slots_of_every_token_and_the_others_idle():
    arguments = experts([1100])
    arguments["ids"][:] = 2
    with og.config(sanitize=False):
        assert_grouped(moe, their_experts, **arguments)
        y, pullback = moe.vjp(**arguments)
        assert not any(pullback(np.ones_like(y))[name][[0, 1, 3]].any() for name in ("gate", "up", "down"))


def test_an_activation_that_masks_its_gradient():
    @og.op
    def op(
        x: Annotated[og.Float, "... hidden"],
        ids: Annotated[og.Int, "..."],
        up: Annotated[og.Float, "expert inner hidden"],
    ) -> Annotated[og.Float, "... inner"]:
        return og.relu(og.dot(x, og.gather(up, "expert", ids), "hidden"))

    given = experts([50])
    assert_grouped(
        op,
        lambda x, ids, up: (up[ids] @ x[..., None])[..., 0].relu(),
        x=given["x"],
        ids=given["ids"][:, 0],
        up=given["up"],
    )


def test_no_tokens():
    y, pullback = moe.vjp(**experts([0]))
    assert y.shape == (0, 72) and not any(gradient.any() for gradient in pullback(y).values())


def test_a_token_has_the_same_bits_in_any_batch():
    arguments = experts([150])
    alone = {name: x[140:141] if len(x) == 150 else x for name, x in arguments.items()}
    assert_same_bits(moe(**alone), moe(**arguments)[140:141])


@pytest.mark.parametrize("bad", [-1, 4])
def test_an_id_out_of_range_gives_what_the_reference_does(bad):
    arguments = experts([9])
    arguments["ids"][3, 1] = bad
    results = []
    for backend in ("reference", "sim"):
        with og.config(backend=backend):
            y, pullback = moe.vjp(**arguments)
            results.append([x.astype("float32") for x in (y, *pullback(np.ones_like(y)).values())])
    for wanted, got in zip(*results):
        np.testing.assert_allclose(got, wanted, atol=2**-6 * np.nanmax(np.abs(wanted)))
    assert np.isnan(results[1][0][3]).all() and np.isfinite(results[1][-1]).all()


@og.op
def packed_experts(
    x: X,
    ids: Slots,
    first: Annotated[og.Float, "expert feature both"],
    bias: Annotated[og.Float, "expert both"],
    second: Annotated[og.Float, "expert inner out"],
) -> Y:
    first, bias, second = (og.gather(stack, "expert", ids, fill=0) for stack in (first, bias, second))
    gate, up = og.unstack(og.split(og.dot(x, first, "feature") + bias, "both", part=2, inner=None), "part")
    return og.dot(og.relu(gate) * up, second, ("slot", "inner"))


def test_transposed_and_packed_matrices_with_biases_and_dropped_slots():
    def twin(x, ids, first, bias, second):
        gate, up = ((x[:, None, None] @ first[ids])[:, :, 0] + bias[ids]).chunk(2, -1)
        return ((gate.relu() * up * (ids >= 0)[..., None])[:, :, None] @ second[ids]).sum((1, 2))

    shapes = {"x": (70, 16), "first": (3, 16, 48), "bias": (3, 48), "second": (3, 24, 8)}
    arguments = {name: normal(shape, "bfloat16", seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    assert_grouped(packed_experts, twin, **arguments, ids=integers((70, 2), 4) - 1)


@og.op
def adapted(
    x: Annotated[og.Float, "batch time feature"],
    ids: Annotated[og.Int, "batch"],
    a: Annotated[og.Float, "adapter rank feature"],
    b: Annotated[og.Float, "adapter out rank"],
    ranks: Annotated[og.Int, "adapter"],
) -> Annotated[og.Float, "batch time out"]:
    a, b, ranks = (og.gather(stack, "adapter", ids) for stack in (a, b, ranks))
    return og.dot(og.where(og.arange("rank") < ranks, og.dot(x, a, "feature"), 0), b, "rank")


def test_an_adapter_for_each_sequence_with_nan_past_its_rank():
    def twin(x, ids, a, b, ranks):
        return (x @ a[ids].mT * (torch.arange(16) < ranks[ids, None, None])) @ b[ids].mT

    a, ranks = normal((3, 16, 40), "bfloat16", seed=1), np.array([16, 5, 8])
    a[np.arange(16) >= ranks[:, None]] = np.nan
    x, b = normal((5, 30, 40), "bfloat16"), normal((3, 24, 16), "bfloat16", seed=2)
    assert_grouped(adapted, twin, x=x, ids=np.array([1, 0, 1, 2, 1]), a=a, b=b, ranks=ranks)


@og.op
def per_head(
    x: Annotated[og.Float, "... head feature"],
    ids: Annotated[og.Int, "... head"],
    w: Annotated[og.Int, "expert head=2 out feature"],
    scales: Annotated[og.Float, "expert head out"],
) -> Annotated[og.Float, "... head out"]:
    return og.dot(x, og.gather(w * scales, "expert", ids), "feature")


def test_quantised_matrices_for_each_head():
    def twin(x, ids, w, scales):
        return ((w * scales[..., None])[ids, torch.arange(2)] @ x[..., None])[..., 0]

    w, scales = integers((3, 2, 8, 16), 100, "int8"), normal((3, 2, 8), "bfloat16", seed=1)
    arguments = {"x": normal((20, 2, 16), "bfloat16"), "ids": integers((20, 2), 3), "w": w, "scales": scales}
    assert "group_of_tile" in per_head.specialize(**arguments).source
    assert_matches(per_head, twin, **arguments, tolerance=2**-6)


@pytest.mark.parametrize(
    ("dtype", "inner", "reason"), [("float32", 24, "bfloat16 or float16"), ("bfloat16", 12, "multiple of 8")]
)
def test_the_plan_says_why_a_product_is_not_grouped(dtype, inner, reason):
    arguments = experts([5], dtype, inner=inner)
    assert reason in str(moe.specialize(**arguments).plan)
    assert_matches(moe, their_experts, **arguments, tolerance=ROUNDING.get(dtype, 1e-5))
