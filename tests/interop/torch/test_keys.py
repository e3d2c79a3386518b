"""Where a draw on tensors gets its key, and that a recomputation gets the same one."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import opgen as og
from opgen.interop.torch import checkpoints as torch_checkpoints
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


def nested(outer, inner, **options):
    def run(f, x):
        def both(x):
            return checkpoint(f, f(x), use_reentrant=inner, **options)

        return checkpoint(both, x, use_reentrant=outer, **options)

    return run, lambda f, x: f(f(x))


def alone(run):
    return run, lambda f, x: f(x)


def keeping_every_other_key():
    counts = {False: itertools.count(), True: itertools.count()}

    def policy(context, operator, *args, **kwargs):
        kept = operator == torch.ops.opgen.key.default and next(counts[context.is_recompute]) % 2 == 0
        return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class OwnCheckpoint(torch.autograd.Function):
    """As other libraries write it."""

    @staticmethod
    def forward(ctx, f, restores, x):
        ctx.f, ctx.x, ctx.state = f, x.detach().requires_grad_(), torch.get_rng_state() if restores else None
        return f(x)

    @staticmethod
    def backward(ctx, cotangent):
        with torch.random.fork_rng([]), torch.enable_grad():
            if ctx.state is not None:
                torch.set_rng_state(ctx.state)
            return None, None, *torch.autograd.grad(ctx.f(ctx.x), ctx.x, cotangent)


CHECKPOINTS = {
    "plain": alone(functools.partial(checkpoint, use_reentrant=False)),
    "reentrant": alone(functools.partial(checkpoint, use_reentrant=True)),
    "unrestored": alone(functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False)),
    "unrestored reentrant": alone(functools.partial(checkpoint, use_reentrant=True, preserve_rng_state=False)),
    "nested": nested(False, False, preserve_rng_state=False),
    "nested reentrant": nested(True, True, preserve_rng_state=False),
    "reentrant inside": nested(False, True),
    "reentrant outside": nested(True, False),
    "selective": alone(functools.partial(checkpoint, use_reentrant=False, context_fn=keeping_every_other_key)),
    "another library's": alone(lambda f, x: OwnCheckpoint.apply(f, True, x)),
}


def train_with_rewinds(run, layer):
    """Two forwards start from one state of PyTorch's generator, and so does a third that has no backward."""
    generator, x, total = og.Generator(1), ONES.clone().requires_grad_(), 0
    for scale in (1, 0.5):
        torch.manual_seed(0)
        total = total + run(functools.partial(layer, generator=generator), x * scale)
    torch.manual_seed(0)
    block(x, generator)
    total.sum().backward()
    return total.detach(), x.grad, generator.state


@pytest.mark.filterwarnings("ignore:None of the inputs")  # of a reentrant checkpoint inside another
@pytest.mark.parametrize(("run", "plain"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_checkpoint_keeps_its_keys_whatever_happens_to_pytorchs_generator(run, plain, monkeypatch):
    monkeypatch.setattr(torch_checkpoints, "REMEMBERED", 1)  # as after any number of draws

    def layer(x, generator):
        return dropout(block(x, generator), 0.25) ** 2

    assert_close(train_with_rewinds(run, layer), train_with_rewinds(plain, layer))


@pytest.mark.parametrize("kind", ["plain", "reentrant", "nested"])
def test_a_key_that_the_function_takes_from_a_generator_is_repeated(kind):
    def layer(x, generator):
        return block(block(x, generator.next_key().fold(1)), generator)

    assert_close(*(train_with_rewinds(run, layer) for run in CHECKPOINTS[kind]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_backward_of_a_kept_graph_gets_the_keys(reentrant):
    x = ONES.clone().requires_grad_()
    y = checkpoint(block, x, og.Generator(0), use_reentrant=reentrant, preserve_rng_state=False)
    for count in (1, 2):
        y.sum().backward(retain_graph=True)
        assert_close(x.grad, 4 * count * y.detach())


def test_a_compiled_checkpoint_keeps_its_keys_after_a_rewind():
    def layer(x, generator):
        return checkpoint(lambda x: block(x, generator), x, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(*(train_with_rewinds(lambda f, x: f(x), f) for f in (compiled, layer)))


def composable(f, x):
    """This checkpoint is made of module hooks, so it is not on the stack during its forward."""
    from torch.distributed._composable import checkpoint

    module = torch.nn.Module()
    module.forward = f
    return checkpoint(module)(x)


def test_a_checkpoint_of_hooks_is_right_until_a_rewind_makes_it_refuse():
    x = ONES.clone().requires_grad_()
    for seed in (0, 1):
        torch.manual_seed(77)
        y = composable(functools.partial(block, key=og.Generator(seed)), x)
        assert_close(torch.autograd.grad(y.sum(), x)[0], 4 * y.detach())
    with pytest.raises(og.ArgumentError, match=r"checkpoint.*rewound"):
        train_with_rewinds(composable, lambda x, generator: block(x, generator))


def test_what_needs_pytorchs_generator_is_refused_where_that_is_not_restored():
    x, generator = ONES.clone().requires_grad_(), og.Generator(0)
    y = OwnCheckpoint.apply(lambda x: block(x, generator), False, x)
    with pytest.raises(og.ArgumentError, match=r"checkpoint.*no record"):
        y.sum().backward()
    mapped = func.vmap(lambda x: block(x, generator), randomness="different")
    y = checkpoint(mapped, x.expand(2, -1), use_reentrant=True, preserve_rng_state=False)
    with pytest.raises(og.ArgumentError, match=r"checkpoint.*under vmap"):
        y.sum().backward()


def test_a_draw_in_a_backward_hook_is_a_new_one():
    for seed in (5, 6):
        torch.manual_seed(4242)  # a seed from which no checkpoint in this process draws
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
