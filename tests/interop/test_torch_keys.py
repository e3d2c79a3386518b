"""Where a draw on tensors gets its key, and that a recomputation gets the same one."""

import contextlib

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opgen as og
from opgen.specs.dropout import dropout

ONES = torch.ones(256, dtype=torch.float64)


def test_manual_seed_decides_the_masks():
    torch.manual_seed(0)
    first, second = dropout(ONES), dropout(ONES)
    torch.manual_seed(0)
    assert torch.equal(dropout(ONES), first) and not torch.equal(first, second)


def test_only_a_stateful_draw_advances_pytorchs_generator():
    before = torch.get_rng_state()
    dropout(ONES, 0.5, og.key(0))
    dropout(ONES, training=False)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_generator_gives_numpys_masks_whatever_pytorchs_seed():
    ours, numpys = og.Generator(3), og.Generator(3)
    for _ in range(3):
        torch.manual_seed(0)
        assert torch.equal(dropout(ONES, 0.5, ours), torch.from_numpy(dropout(ONES.clone().numpy(), 0.5, numpys)))


def block(x, key=None):
    """Its gradient depends on the recomputed masks, in either kind of checkpoint."""
    return dropout(dropout(x, 0.25, key) ** 2, 0.25, key) ** 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("source", ["pytorch", "key", "generator", "outer scope", "inner scope", "scope at backward"])
def test_a_checkpoint_redraws_its_forwards_keys(source, reentrant):
    def train(run):
        torch.manual_seed(0)
        generator, x, results = og.Generator(1), ONES.clone().requires_grad_(), []

        def scope(name):
            return og.rng(generator) if source == name else contextlib.nullcontext()

        def layer(x):
            with scope("inner scope"):
                return block(x, {"key": og.key(2), "generator": generator}.get(source))

        for _ in range(2):
            with scope("outer scope"):
                y = run(layer, x) + run(layer, x / 2)
            with scope("scope at backward"):
                y.sum().backward()
            results += [y.detach(), x.grad.clone()]
        return results, generator.state

    assert_close(train(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), train(lambda f, x: f(x)))


def test_a_draw_in_a_backward_hook_is_a_new_one():
    for seed in (5, 6):
        torch.manual_seed(4242)  # a seed from which no forward in this process draws
        generator, x = og.Generator(seed), ONES.clone().requires_grad_()
        x.register_hook(lambda gradient, generator=generator: dropout(gradient, 0.5, generator))
        x.sum().backward()
        assert torch.equal(x.grad, dropout(ONES, 0.5, og.Generator(seed)))


@pytest.mark.parametrize("key", [None, og.Generator(0)], ids=["pytorch", "generator"])
def test_vmap_follows_its_randomness_argument(key):
    def masks(randomness):
        return func.vmap(lambda x: dropout(x, 0.5, key), randomness=randomness)(ONES.expand(2, -1))

    assert torch.equal(*masks("same")) and not torch.equal(*masks("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        masks("error")


def test_per_sample_gradients_see_each_samples_mask():
    def total(x):
        y = dropout(x)
        return y.sum(), y

    gradients, outputs = func.vmap(func.grad(total, has_aux=True), randomness="different")(ONES.expand(2, -1))
    assert torch.equal(gradients, outputs) and not torch.equal(*outputs)
