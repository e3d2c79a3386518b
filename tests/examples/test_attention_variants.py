"""The variants of attention in bfloat16, against PyTorch in float64; and what each costs at a real size."""

import math

import numpy as np
import pytest
import torch
from examples.test_row_examples import example
from library.against_torch import normal
from torch_twin import assert_matches

variants = example("attention_variants")
LENGTH, DIM, ROUNDING = 150, 8, 2**-6
DISTANCE = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def drawn(*shapes):
    return [normal((*shape, DIM), "bfloat16", seed=seed) for seed, shape in enumerate(shapes)]


def test_the_demo_runs(capsys):
    variants.main()
    assert "[0 0.5 1 3 3.5 4]" in capsys.readouterr().out


def test_sinks():
    def twin(q, k, v, sinks, window):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = (q @ k.mT / DIM**0.5).masked_fill((DISTANCE < 0) | (window <= DISTANCE), -math.inf)
        return torch.cat([scores, sinks[:, None, None].expand(1, 4, LENGTH, 1)], -1).softmax(-1)[..., :-1] @ v

    arrays = drawn((1, 4, LENGTH), (1, 2, LENGTH), (1, 2, LENGTH))
    assert_matches(variants.sink_attention, twin, *arrays, np.float32([3, -1, 0, 1]), window=20, tolerance=ROUNDING)


def test_each_document_is_as_if_alone():
    lengths = [70, 1, 79]

    def twin(q, k, v, start):
        alone = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)))
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*each, is_causal=True) for each in alone], 1).transpose(0, 1)

    arrays, start = drawn(*[(LENGTH, 1)] * 3), np.array([0, 70, 71]).repeat(lengths)
    assert_matches(variants.document_attention, twin, *arrays, start, tolerance=ROUNDING)


def test_sigmoid():
    def twin(q, k, v):
        scores = q @ k.mT / DIM**0.5 - torch.tensor([2**-4, 2**-8])[:, None, None] * DISTANCE
        return (scores - math.log(LENGTH)).sigmoid().tril() @ v

    arrays = drawn(*[(1, 2, LENGTH)] * 3)
    assert_matches(variants.sigmoid_attention, twin, *arrays, tolerance=ROUNDING)


@pytest.mark.parametrize("name, share", [("sink", 0.05), ("document", 0.55), ("sigmoid", 0.55)])
def test_it_is_fused_and_skips_tiles_at_a_real_size(name, share):
    op = getattr(variants, f"{name}_attention")
    specialized = op.specialize(**op.examples[0])
    cost = specialized.cost()
    assert not specialized.plan.chunked and cost.peak_bytes < 0.3 * 2**30 and cost.launches <= 6
    unmasked = 9 * 2 * 8192**2 * 4096
    assert list(cost.product_flops) == ["bfloat16"]
    assert share / 4 < cost.product_flops["bfloat16"] / unmasked < share
