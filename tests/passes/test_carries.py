"""A matrix state beside a normalizer, a stabilizer, resets and masks."""

from typing import Annotated

import numpy as np
import pytest
import torch
from torch_twin import assert_matches

import opgen as og

Keys = Annotated[og.Float, "batch time key"]
Values = Annotated[og.Float, "batch time value"]
Gates = Annotated[og.Float, "batch time"]
Flags = Annotated[og.Bool, "batch time"]


@og.op
def memory(
    k: Keys, v: Values, gate: Gates, starts: Flags, counts: Flags
) -> tuple[Values, Annotated[og.Float, "batch"]]:
    def step(carries, now):
        (state, normalizer, peak), (k, v, gate, starts) = carries, now
        new_peak = og.maximum(peak - 0.1, gate)
        old, new = og.exp(peak - 0.1 - new_peak), og.exp(gate - new_peak)
        state, normalizer = og.where(starts, 0, old * state) + new * k * v, old * normalizer + new * k
        return (state, normalizer, new_peak), og.sum(state * k, "key") / (1 + og.sum(normalizer**2, "key"))

    (_, _, peak), y = og.scan(step, (0.0, 0.0, 0.0), (k, v, gate, starts), "time")
    return og.where(counts, y, 0), peak


def twin(k, v, gate, starts, counts):
    state, normalizer, peak, ys = 0, 0, torch.zeros(len(k), 1), []
    for key, value, now, start in zip(*(x.unbind(1) for x in (k, v, gate[..., None], starts[..., None, None]))):
        new_peak = torch.maximum(peak - 0.1, now)
        old, new, peak = (peak - 0.1 - new_peak).exp(), (now - new_peak).exp(), new_peak
        state = ~start * old[..., None] * state + (new * key)[..., None] * value[:, None]
        normalizer = old * normalizer + new * key
        ys.append((state * key[..., None]).sum(1) / (1 + normalizer.square().sum(1, True)))
    return torch.stack(ys, 1) * counts[..., None], peak[:, 0]


@pytest.mark.parametrize("workspace", [2**29, 2**11])
def test_it_gives_pytorchs_results(workspace):
    rng = np.random.default_rng(0)
    floats = [rng.standard_normal((2, 37, *last), np.float32) for last in ((8,), (6,), ())]
    with og.config(workspace=workspace, sanitize=True):
        assert_matches(memory, twin, *floats, rng.random((2, 37)) < 0.1, rng.random((2, 37)) < 0.7, tolerance=1e-5)


def test_the_state_is_stored_at_few_steps():
    cost = memory.specialize(k="bf16[16,2048,128]", v="bf16[16,2048,256]").cost()
    every_state = 4 * 16 * 2048 * 128 * 256
    assert cost.launches < 100 and sum(step.times * step.bytes_moved for step in cost.steps) < 2 * every_state
