"""`moe`."""

import numpy as np
import pytest
import torch
from library.against_torch import assert_matches, assert_same_bits, integers, normal, run

from opgen.specs.experts import moe, packed_moe

EXPERTS, FEATURE, HIDDEN = 4, 6, 5


def oracle(x, ids, weights, gate, up, down, activation="silu"):
    """Every expert on every token, with a weight of 0 where it was not chosen."""
    activate = getattr(torch.nn.functional, activation)
    shares = [(weights * (ids == expert)).sum(-1, keepdim=True) for expert in range(EXPERTS)]
    return sum(share * ((activate(x @ g.T) * (x @ u.T)) @ d.T) for share, g, u, d in zip(shares, gate, up, down))


def layer(leading, dtype="float32"):
    return {
        "x": normal((*leading, FEATURE), dtype),
        "ids": integers((*leading, 2), EXPERTS),
        "weights": normal((*leading, 2), dtype, seed=1),
        "gate": normal((EXPERTS, HIDDEN, FEATURE), dtype, 0.4, seed=2),
        "up": normal((EXPERTS, HIDDEN, FEATURE), dtype, 0.4, seed=3),
        "down": normal((EXPERTS, FEATURE, HIDDEN), dtype, 0.4, seed=4),
    }


@pytest.mark.parametrize("leading, dtype, activation", [((7,), "float32", "silu"), ((3, 5), "float64", "gelu")])
def test_against_dense_experts(leading, dtype, activation):
    assert_matches(moe, oracle, **layer(leading, dtype), activation=activation, terms=1)


def test_an_expert_in_both_slots_counts_twice_and_an_idle_one_gets_zero():
    arguments = layer([2100])
    arguments["weights"] = np.abs(arguments["weights"])  # or the two slots of some token would cancel
    arguments["ids"][:] = 2
    arguments["ids"][::7, 1] = 0
    _, grads = assert_matches(moe, oracle, **arguments, terms=1, sanitize=False)
    assert not any(grads[name][[1, 3]].any() for name in ("gate", "up", "down"))


def test_no_tokens():
    y, grads = run(moe, **layer([0]))
    assert y.shape == (0, FEATURE) and not grads["gate"].any()


@pytest.mark.parametrize("bad", [-1, EXPERTS])
def test_an_id_out_of_range_spoils_its_token(bad):
    arguments = layer([7])
    clean, _ = run(moe, **arguments)
    arguments["ids"][3, 1] = bad
    y, grads = run(moe, **arguments)
    assert np.isnan(y[3]).all() and np.isnan(grads["x"][3]).all()
    assert_same_bits(np.delete(y, 3, 0), np.delete(clean, 3, 0))


def test_packed_experts_drop_a_slot_whose_id_is_out_of_range():
    def packed_oracle(x, ids, weights, gate_up, down):
        return oracle(x, ids, weights, *gate_up.chunk(2, 1), down)

    arguments = layer([7])
    arguments["gate_up"] = np.concatenate([arguments.pop("gate"), arguments.pop("up")], 1)
    arguments["down"] = arguments.pop("down")
    arguments["ids"][3:5, 1] = -1, EXPERTS
    assert_matches(packed_moe, packed_oracle, **arguments, terms=1)


def test_packed_experts_are_grouped_and_read_in_place_at_a_real_size():
    stacks = {"gate_up": "bf16[128, 1536, 2048]", "down": "bf16[128, 2048, 768]"}
    cost = packed_moe.specialize(x="bf16[16384, 2048]", ids="i64[16384, 8]", weights="f32[16384, 8]", **stacks).cost()
    assert list(cost.product_flops) == ["bfloat16"] and cost.peak_bytes < 2 * 2**30
    assert not any(held.shape[0] == 128 and len(held.shape) > 1 for held in cost.buffers)
