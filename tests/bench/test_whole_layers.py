"""The table of whole layers counts what it says, of twins that compute the same."""

import layers
import memory
import pytest
import torch

import opgen as og


@pytest.mark.parametrize("name", layers.LAYERS)
def test_the_twin_in_pytorch_is_the_same_layer(name):
    layer = layers.LAYERS[name]
    tensors = [x.double() if x.is_floating_point() else x for x in layer.draw("cpu", 6)]
    with og.config(backend="reference"):
        expected = layers.both_ways(layer, tensors)
    for twin in (layer.eager, *(rival for name, rival in layer.rivals.items() if name != "FlexAttention")):
        for ours, theirs in zip(expected, layers.both_ways(twin, tensors), strict=True):
            torch.testing.assert_close(ours.float(), theirs.float())  # the twins compute a loss in float32


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_has_the_same_mask(monkeypatch):
    """On the CPU it has no backward."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    layer = layers.LAYERS["attention 64"]
    tensors = [x.detach().float() for x in layer.draw("cpu", 16)]
    torch.testing.assert_close(layer.rivals["FlexAttention"](*tensors), layer.eager(*tensors))


def test_fake_tensors_give_the_figures_that_a_count_by_hand_does():
    def layer(x, gate, up, down):
        return (x @ gate.T + x @ up.T) @ down.T

    # Two products, and their sum. Then the sum and its gradient; or that gradient, and two terms of x's.
    assert memory.counted(layer, layers.LAYERS["gated_mlp"], 64) == (3 * 2 * 64**2, 9 * 2 * 64**3)
