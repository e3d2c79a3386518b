"""`rng=` and `dims=` on the dropout modules."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch.utils.checkpoint import checkpoint

import opgen as og
from opgen import nn
from opgen.specs.dropout import dropout

ONES = torch.ones(4, 16, 4, 4)


@pytest.mark.parametrize("cls", [nn.Dropout, nn.AlphaDropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d])
def test_a_seed_decides_the_masks_whatever_pytorchs_seed(cls):
    def masks(seed, theirs):
        torch.manual_seed(theirs)
        module = cls(0.5, rng=seed)
        return torch.stack(
            [module(torch.ones(64, 2, 2, 2)[..., 0] if cls is nn.Dropout1d else torch.ones(64, 2, 2, 2)) for _ in "ab"]
        )

    first = masks(7, 0)
    assert torch.equal(first, masks(7, 1)) and not torch.equal(first, masks(8, 0)) and not torch.equal(*first)


def test_modules_share_a_generator_and_a_key_or_eval_leaves_it_alone():
    shared, twin = og.Generator(3), og.Generator(3)
    first, second = nn.Dropout(rng=shared), nn.Dropout(rng=shared)
    assert torch.equal(first(ONES, og.key(1)), dropout(ONES, 0.5, og.key(1))) and first.eval()(ONES) is ONES
    for module in (first.train(), second, first):
        assert torch.equal(module(ONES), dropout(ONES, 0.5, twin))


def through_a_file(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return loaded(torch.load(io.BytesIO(file.getvalue())))


def loaded(state):
    model = torch.nn.Sequential(nn.Dropout(rng=0))
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize(
    "twin_of",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: copy.deepcopy(model).half().to("meta").to_empty(device="cpu"),
        through_a_file,
        lambda model: loaded(safetensors.torch.load(safetensors.torch.save(model.state_dict()))),
    ],
)
def test_a_twin_goes_on_with_the_same_masks(twin_of):
    model = torch.nn.Sequential(nn.Dropout(rng=og.Generator(1)))
    model[0].rng.state = {"version": 1, "key": 2**64 - 5, "position": 2**63}
    first = model(ONES)
    twin = twin_of(model)
    assert torch.equal(second := twin(ONES), model(ONES)) and not torch.equal(first, second)


def test_state_dicts_interchange_with_pytorchs():
    assert not nn.Dropout().state_dict()
    nn.Dropout(rng=0).load_state_dict(torch.nn.Dropout().state_dict())


def test_a_state_that_was_converted_is_refused():
    module = nn.Dropout(rng=0)
    with pytest.raises(og.ArgumentError, match="rng_state must be the 3 int64"):
        module.load_state_dict({name: tensor.float() for name, tensor in module.state_dict().items()})


def test_compiled_and_checkpointed_calls_draw_the_same():
    torch.compiler.reset()
    plain, other, x = nn.Dropout(rng=5), nn.Dropout(rng=5), ONES.clone().requires_grad_()
    compiled = torch.compile(other, backend="aot_eager", fullgraph=True)
    assert all(torch.equal(compiled(ONES), plain(ONES)) for _ in range(2))
    checkpoint(lambda x: other(x) ** 2, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, 2 * plain(ONES) ** 2) and other.rng.state == plain.rng.state


@pytest.mark.parametrize("dims", [1, (0, 1), [1, -1]])
def test_the_mask_varies_along_dims_alone(dims):
    y = nn.Dropout(dims=dims, rng=0)(ONES)
    assert {dim for dim in range(4) if y.diff(dim=dim).any()} == set((torch.tensor(dims).flatten() % 4).tolist())
