"""Each module of opgen.nn against its namesake in torch.nn, through a state_dict."""

import pytest
import torch
from torch.testing import assert_close

import opgen as og
from opgen import nn


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def run(module, *args, **kwargs):
    outputs = torch.utils._pytree.tree_leaves(module(*args, **kwargs))
    return outputs, torch.autograd.grad(sum((y**3).sum() for y in outputs), list(module.parameters()))


def pair(name, theirs, *args, **kwargs):
    ours, theirs = (cls(*args, **kwargs).double() for cls in (getattr(nn, name), getattr(torch.nn, theirs or name)))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize(
    ("name", "theirs", "args", "kwargs"),
    [
        ("RMSNorm", None, (4,), {}),
        ("RMSNorm", None, ((3, 4),), {"eps": 0.1}),
        ("LayerNorm", None, ((3, 4),), {}),
        ("LayerNorm", None, (4,), {"bias": False}),
        ("Dense", "Linear", (4, 5), {}),
        ("RNN", None, (4, 2, 2, "relu"), {"bias": False}),
        ("GRU", None, (4, 2), {"batch_first": True, "bidirectional": True}),
        ("LSTM", None, (4, 2, 2), {"bidirectional": True}),
    ],
)
def test_values_and_gradients_are_pytorchs(name, theirs, args, kwargs):
    x = draw(2, 3, 4)
    assert_close(*(run(module, x) for module in pair(name, theirs, *args, **kwargs)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_default_epsilon_is_pytorchs(dtype):
    x = torch.full((2, 4), 1e-4, dtype=dtype)
    assert_close(nn.RMSNorm(4, dtype=dtype)(x), torch.nn.RMSNorm(4, dtype=dtype)(x))


@pytest.mark.parametrize("batch", [(), (3,)], ids=["unbatched", "batched"])
def test_initial_states(batch):
    x, states = draw(5, *batch, 4), (draw(4, *batch, 2), draw(4, *batch, 2))
    assert_close(*(run(module, x, states) for module in pair("LSTM", None, 4, 2, 2, bidirectional=True)))


def test_lengths_are_packing():
    (ours, theirs), x, lengths = pair("GRU", None, 4, 2, 2, bidirectional=True), draw(5, 3, 4), torch.tensor([2, 5, 1])
    packed, h = theirs(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
    assert_close(ours(x, lengths=lengths), (torch.nn.utils.rnn.pad_packed_sequence(packed)[0], h))
    with pytest.raises(og.ArgumentError, match="PackedSequence"):
        ours(packed)
    with pytest.raises(og.ArgumentError, match="first axis of size 4"):
        ours(x, draw(2, 3, 2))


def test_the_same_seed_gives_the_same_weights():
    def weights(cls):
        torch.manual_seed(0)
        return cls(3, 2, 2, bidirectional=True).state_dict()

    assert_close(weights(nn.LSTM), weights(torch.nn.LSTM))


def test_dropout_between_layers_follows_the_mode():
    module, x = nn.RNN(4, 8, 2, dropout=0.5).double(), draw(5, 3, 4)
    assert not torch.equal(module(x)[0], module(x)[0])
    assert torch.equal(module.eval()(x)[0], module(x)[0])


def test_a_recurrent_module_compiles_whole():
    torch.compiler.reset()
    module, x = nn.LSTM(4, 2, 2).double(), draw(5, 3, 4)
    assert_close(run(torch.compile(module, backend="aot_eager", fullgraph=True), x), run(module, x))


@pytest.mark.parametrize(
    ("name", "rank"), [("Dropout", 2), ("Dropout1d", 2), ("Dropout1d", 3), ("Dropout2d", 4), ("Dropout3d", 4)]
)
def test_a_mask_is_shared_along_the_axes_that_pytorch_shares_it(name, rank):
    def varies(cls):
        torch.manual_seed(0)
        y = cls(0.5)(torch.ones((12,) * rank))
        return y.unique().tolist(), [bool(y.diff(dim=dim).any()) for dim in range(rank)]

    assert varies(getattr(nn, name)) == varies(getattr(torch.nn, name))


def test_alpha_dropout_takes_pytorchs_values_and_a_key():
    x, module = torch.ones(64), nn.AlphaDropout(0.3)
    assert_close(module(x, og.key(0)).unique(), torch.nn.AlphaDropout(0.3)(x).unique())
    assert torch.equal(module(x, og.key(0)), module(x, og.key(0))) and module.eval()(x) is x


def test_dense_applies_its_activation():
    module, x = nn.Dense(4, 5, activation="gelu").double(), draw(3, 4)
    assert_close(module(x), torch.nn.functional.gelu(x @ module.weight.T + module.bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dense_follows_autocast(dtype):
    x = draw(3, 4).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (run(module.to(dtype), x) for module in pair("Dense", "Linear", 4, 5))
    assert ours[0][0].dtype == (torch.bfloat16 if dtype == torch.float32 else dtype)
    assert_close(ours[0], theirs[0])
    assert_close(ours[1], theirs[1], rtol=2**-7, atol=0)  # float32 gradients that were rounded to bfloat16


def test_a_recurrent_module_follows_autocast():
    (ours, theirs), x = pair("LSTM", None, 4, 2), draw(5, 3, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y, _ = ours.float()(x.float())
    assert_close(y, theirs(x.double())[0].bfloat16())


@pytest.mark.parametrize("bias", [True, False])
def test_a_recurrent_module_has_what_models_use_of_pytorchs(bias):
    ours, theirs = pair("LSTM", None, 4, 2, 2, bias, bidirectional=True)
    ours.flatten_parameters()
    assert_close((ours.all_weights, ours.proj_size), (theirs.all_weights, theirs.proj_size))


@pytest.mark.parametrize("cls", [nn.Dropout, nn.Dropout1d])
def test_inplace_dropout_overwrites_its_input(cls):
    leaf = torch.ones(32, 2, requires_grad=True)
    x, wanted = leaf * 1, cls(0.5)(leaf, og.key(0))
    assert cls(0.5, inplace=True)(x, og.key(0)) is x and torch.equal(x, wanted)
    assert torch.equal(torch.autograd.grad(x.sum(), leaf, retain_graph=True)[0], wanted)
    (slope,) = torch.autograd.grad((x**2).sum(), leaf, create_graph=True)
    assert torch.equal(torch.autograd.grad(slope.sum(), leaf)[0], 2 * wanted**2)
