"""Ops under torch.compile. Most tests use aot_eager, which traces as Inductor does and generates no code."""

import concurrent.futures
import copy
import dataclasses
import enum
from typing import Annotated

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opgen as og
from opgen.specs.dense import LowRank, dense
from opgen.specs.dropout import dropout
from opgen.specs.norms import rms_norm
from opgen.specs.router import route

Any = Annotated[og.Float, "..."]
ONES = torch.ones(256, dtype=torch.float64)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **settings):
    return torch.compile(function, backend=backend, **{"fullgraph": True, **settings})


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_gradients(function, *args):
    y = function(*args)
    return y, torch.autograd.grad((y * y).sum(), [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_batches_scalars_and_keys_change_with_one_recompile(backend):
    def layer(x, weight, eps, key):
        return dropout(rms_norm(x, weight, eps), 0.5, key)

    counter, weight = CompileCounterWithBackend(backend), draw(4)
    fast = compiled(layer, counter)
    for step in range(2, 14):
        args = (draw(step, 3, 4), weight, step / 10, og.key(step))
        assert_close(with_gradients(fast, *args), with_gradients(layer, *args))
    assert counter.frame_count == 2


def test_a_changing_scalar_compiles_no_kernel_and_is_checked():
    fast = compiled(lambda x, p: dropout(x, p, og.key(0)))
    fast(ONES, 0.1)
    before = og.cache_info().compiles
    for p in (0.2, 0.3, torch.tensor(0.4, dtype=torch.float64)):
        assert torch.equal(fast(ONES, p), dropout(ONES, p, og.key(0)))
    assert og.cache_info().compiles == before
    with pytest.raises(og.ArgumentError, match="probability"):
        fast(ONES, 1.5)


def test_flags_and_comptime_sizes_are_guarded():
    fast = compiled(lambda logits, k: route(logits, k=k), dynamic=True)
    with og.config(backend="reference"):
        for experts, k in [(4, 2), (4, 3), (5, 3), (4, 2)]:
            logits = draw(6, experts)
            assert_close(fast(logits, k), route(logits, k=k))


def test_structures_enums_and_float_flags():
    class Sign(enum.Enum):
        PLUS, MINUS = 1, -1

    @dataclasses.dataclass(frozen=True)
    class Affine:
        scale: Annotated[og.Float, "feature"]
        sign: og.Comptime[Sign]

    @og.op
    def chain(
        x: Annotated[og.Float, "... feature"], layers: dict[str, Affine], shift: og.Comptime[float]
    ) -> Annotated[og.Float, "... feature"]:
        for layer in layers.values():
            x = x * layer.scale * layer.sign.value + shift
        return x

    def model(x, scale, sign, shift):
        y = chain(x, {"b": Affine(scale, sign), "a": Affine(scale + 1, Sign.PLUS)}, shift)
        return dense(y, LowRank(x.detach(), x, x[:, :2]))

    with og.config(backend="reference"):
        for flags in [(Sign.PLUS, 1.0), (Sign.PLUS, 2.0), (Sign.PLUS, 3.0), (Sign.MINUS, 3.0)]:
            args = (draw(2, 3), draw(3), *flags)
            assert_close(with_gradients(compiled(model), *args), with_gradients(model, *args))


class Gain:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x


@og.op
def halved(x: Any) -> Any:
    return x / 2


@pytest.mark.parametrize(
    "functions",
    [(og.exp, og.sin), (halved, og.op(halved.__wrapped__), og.exp), (Gain(2), Gain(3))],
    ids=["function", "op", "object"],
)
def test_any_hashable_field_is_guarded(functions):
    @dataclasses.dataclass
    class Layer:
        function: object

    @og.op
    def applied(x: Any, layer: Layer) -> Any:
        return layer.function(x)

    whole = torch.__version__ >= "2.13" or not isinstance(functions[0], Gain)
    fast = compiled(lambda x, layer: applied(x + 1, layer), fullgraph=whole)
    with og.config(backend="reference"):
        for function in functions:
            assert_close(fast(ONES, Layer(function)), applied(ONES + 1, Layer(function)))


def test_a_copy_of_a_generator_is_another_generator():
    first = og.Generator(1)
    second, fast = copy.deepcopy(first), compiled(lambda x, generator: dropout(x, 0.5, generator))
    assert torch.equal(fast(ONES, first), fast(ONES, second))
    assert first.state["position"] == second.state["position"] == 1


def test_an_edited_op_misses_pytorchs_disk_cache():
    def version(dtype):
        @og.op
        def scaled(x: Any) -> Annotated[dtype, "..."]:
            return 3 * x

        return scaled

    for dtype in (og.Float64, og.Float32):
        torch.compiler.reset()
        op = version(dtype)
        with og.config(backend="reference"):
            assert_close(compiled(lambda x, op=op: op(x).double(), "inductor")(ONES), 3 * ONES)


def test_another_op_in_the_same_place_recompiles():
    def times(factor):
        @og.op
        def scaled(x: Any) -> Any:
            return factor * x

        return scaled

    fast = compiled(lambda op, x: op(x))
    with og.config(backend="reference"):
        assert [fast(times(factor), ONES)[0].item() for factor in (2, 3, 4)] == [2, 3, 4]


def test_options_are_guarded():
    def on_a_thread_that_has_set_none():
        fast, x, weight = compiled(lambda x, weight: rms_norm(x, weight)), draw(2, 4), draw(4)
        fast(x, weight)
        with og.config(backend="cuda"), pytest.raises(RuntimeError, match="backend='cuda' cannot run"):
            fast(x, weight)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(on_a_thread_that_has_set_none).result()


def test_an_argument_error_keeps_its_message():
    with pytest.raises(RuntimeError, match="axis 'feature' has size 5 in weight"):
        compiled(lambda x, weight: rms_norm(x, weight))(draw(2, 4), draw(5))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_masks_are_eager_modes_and_two_draws_are_not_merged(backend):
    def twice(x):
        return dropout(x), dropout(x)

    def masks(function):
        torch.manual_seed(0)
        found = [*function(ONES), *function(ONES)]
        for seed in range(10):
            with og.rng(seed):
                found += function(ONES)
        return torch.stack(found)

    counter = CompileCounterWithBackend(backend)
    found = masks(compiled(twice, counter))
    assert torch.equal(found, masks(twice)) and len(found.unique(dim=0)) == len(found)
    assert counter.frame_count == 2  # without a scope, and with any


def test_generators_advance_when_the_graph_runs():
    def scoped(x, source):
        with og.rng(source):
            return dropout(x) + 1

    ours, eager = og.Generator(1), og.Generator(1)
    given = compiled(lambda x, generator: dropout(x, 0.5, generator))
    with og.rng(ours):  # it is the scope's too while the graph is traced, and not later
        assert torch.equal(given(ONES, ours), dropout(ONES, 0.5, eager))
    for _ in range(2):
        assert torch.equal(given(ONES, ours), dropout(ONES, 0.5, eager))
        assert torch.equal(compiled(scoped)(ONES, ours), scoped(ONES, eager))
        assert torch.equal(compiled(scoped, fullgraph=False)(ONES, 7), scoped(ONES, 7))
    assert ours.state == eager.state


@pytest.mark.parametrize("source", ["pytorch", "generator", "scope"])
def test_a_compiled_checkpoint_redraws_its_keys(source):
    generator, x = og.Generator(0), ONES.clone().requires_grad_()
    key = generator if source == "generator" else None
    fast = compiled(lambda x: checkpoint(lambda x: dropout(x, 0.5, key) ** 2, x, use_reentrant=False))
    if source == "scope":
        with og.rng(generator):
            y = fast(x)
    else:
        y = fast(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 0 < y.count_nonzero() < len(y)
    assert generator.state["position"] == (source != "pytorch")


def test_per_sample_gradients():
    function = torch.func.vmap(torch.func.grad(lambda x, w: (rms_norm(x, w) ** 3).sum(), (0, 1)), (0, None))
    x, weight = draw(2, 3, 4).detach(), draw(4).detach()
    assert_close(compiled(function)(x, weight), function(x, weight))


def test_into_is_a_write_that_autograd_sees():
    x, weight, target = draw(2, 4).detach(), draw(4), torch.zeros(2, 4, dtype=torch.float64)
    loss = (target * weight).sum()
    compiled(lambda x, weight, target: rms_norm.into(target)(x, weight))(x, weight.detach(), target)
    assert_close(target, rms_norm(x, weight))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_vjp_runs_between_graphs():
    def gradient(x, weight):
        y, pullback = rms_norm.vjp(x * 2, weight)
        return pullback(y)["x"] + 1

    x, weight = draw(2, 4).detach(), draw(4).detach()
    assert_close(compiled(gradient, fullgraph=False)(x, weight), gradient(x, weight))


def test_a_numpy_scalar_enters_the_graph_and_a_numpy_array_does_not():
    x, weight, eps = draw(2, 4), draw(4), np.float32(0.5)
    assert_close(compiled(lambda x: rms_norm(x, weight, eps / np.sqrt(4)))(x), rms_norm(x, weight, 0.25))
    host = np.arange(4.0)
    found, _ = compiled(lambda x: (rms_norm(host, host), x + 1), fullgraph=False)(x)
    np.testing.assert_array_equal(found, rms_norm(host, host), strict=True)


def test_a_batch_whose_size_depends_on_data():
    def kept(x, weight):
        return rms_norm(x[x[:, 0] > 0], weight).sum(0)

    x, weight = torch.tensor([[1.0, 2, 3, 4], [-1, 2, 3, 4], [5, 6, 7, 8]]).double().requires_grad_(), draw(4)
    assert_close(with_gradients(compiled(kept), x, weight), with_gradients(kept, x, weight))


def test_export_with_a_dynamic_batch():
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            return rms_norm(x, weight)

    x, weight = draw(7, 4).detach(), draw(4).detach()
    program = torch.export.export(Model(), (x[:3].clone(), weight), dynamic_shapes=({0: torch.export.Dim("n")}, None))
    assert_close(program.module()(x, weight), rms_norm(x, weight))
