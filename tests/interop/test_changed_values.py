"""What a spec reads, and the scopes around a call, under torch.compile and jax.jit."""

import asyncio
import dataclasses
import types
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import opgen as og
from opgen.specs.dropout import dropout

Flat = Annotated[og.Float, "..."]
ONE = torch.ones(1, dtype=torch.float64)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with og.config(backend="reference"):
        yield


def compiled(function, backend="aot_eager", fullgraph=True):
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


@dataclasses.dataclass
class Layer:
    weight: Flat
    function: object = None
    gain = 1

    def apply(self, x):
        y = x * self.weight * self.gain
        return self.function(y) if self.function else y


@og.op
def applied(x: Flat, layer: Layer) -> Flat:
    return layer.apply(x)


def test_a_graph_follows_what_the_spec_reads_and_returns_to_an_earlier_graph():
    settings = types.SimpleNamespace(gain=2.0, step=0)

    @og.op
    def amplify(x: Flat) -> Flat:
        return x * settings.gain

    counter = CompileCounterWithBackend("aot_eager")
    fast, x = compiled(lambda x: amplify(x) + 1, counter), ONE.clone().requires_grad_()
    for settings.step, settings.gain in enumerate([2.0, 3.0] * 6):
        y = fast(x)
        assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (settings.gain + 1, settings.gain)
    assert counter.frame_count == 2


def test_a_graph_follows_a_structures_other_attributes(monkeypatch):
    fast, layer = compiled(lambda x, layer: applied(x, layer)), Layer(ONE)
    layer.unread = object()
    assert fast(ONE, layer) == 1
    monkeypatch.setattr(Layer, "gain", 5)
    assert fast(ONE, layer) == 5
    for layer.gain in (2.0, 3.0, 4.0, 6, 7, 8):
        assert fast(ONE, layer) == layer.gain


def test_a_graph_sees_an_attribute_that_appears():
    @og.op
    def shifted(x: Flat, layer: Layer) -> Flat:
        return x + getattr(layer, "shift", 0)

    fast, layer = compiled(lambda x, layer: shifted(x, layer)), Layer(ONE)
    assert fast(ONE, layer) == 1
    layer.shift = 2
    assert fast(ONE, layer) == 3


def test_a_graph_tells_closures_apart_and_sees_their_state():
    def times(factors):
        return lambda x: x * factors[0]

    factors, fast = [4], compiled(lambda x, layer: applied(x, layer), fullgraph=torch.__version__ >= "2.13")
    last = Layer(ONE, times(factors))
    assert [fast(ONE, layer) for layer in (Layer(ONE, times([2])), Layer(ONE, times([3])), last)] == [2, 3, 4]
    factors[0] = 5
    assert fast(ONE, last) == 5


def test_a_graph_follows_a_dicts_order():
    @og.op
    def digits(parts: dict[str, Flat]) -> Flat:
        first, second = parts.values()
        return 10 * first + second

    fast = compiled(lambda parts: digits(parts))
    assert [fast({"a": ONE, "b": 2 * ONE}), fast({"b": 2 * ONE, "a": ONE})] == [12, 21]


class Settings:
    gain = 1.0


GAIN = 1.0


@pytest.mark.parametrize("place", ["attribute", "item", "global", "cell"])
def test_a_compiled_function_may_change_a_value_between_two_calls(place, monkeypatch):
    settings, gains, gain = Settings(), {"only": 1.0}, 1.0
    monkeypatch.setitem(globals(), "GAIN", 1.0)

    @og.op
    def amplify(x: Flat) -> Flat:
        return x * settings.gain * gains["only"] * GAIN * gain

    def assign(value):
        global GAIN
        nonlocal gain
        if place == "attribute":
            settings.gain = value
        elif place == "item":
            gains["only"] = value
        elif place == "global":
            GAIN = value
        else:
            gain = value

    def twice(x):
        assign(2.0)
        y = amplify(x)
        assign(3.0)
        return y + 10 * amplify(x)

    fast = compiled(twice, fullgraph=False)
    assert [fast(ONE) for _ in range(3)] == [32] * 3


def test_a_graph_draws_from_each_tasks_scope():
    x, fast = ONE.repeat(64), compiled(lambda x: dropout(x))

    async def draw(seed):
        with og.rng(seed):
            await asyncio.sleep(0)
            return fast(x)

    async def together():
        return await asyncio.gather(draw(1), draw(2))

    for seed, y in enumerate(asyncio.run(together()), 1):
        assert torch.equal(y, dropout(x, key=og.Generator(seed)))


def test_config_inside_a_compiled_function_holds_and_ends():
    def inside(x):
        with og.config(backend="cuda"):
            return dropout(x + 1)

    with pytest.raises((og.ArgumentError, RuntimeError), match="backend='cuda' cannot run"):
        compiled(inside, fullgraph=False)(ONE)
    assert compiled(lambda x: dropout(x, training=False))(ONE) == 1


@og.op
def cancelled(x: Flat) -> Flat:
    """0 in a float32 kernel, and x in the float64 of the reference."""
    return (x + 2.0**30 * x) - 2.0**30 * x


def test_jit_traces_again_for_other_options_and_only_for_those(tmp_path):
    traces, x = [], jnp.ones(1, np.float32)
    fast = jax.jit(lambda x: traces.append(0) or cancelled(x))
    for backend, wanted in [("reference", 1), ("sim", 0)] * 2:
        with og.config(backend=backend):
            assert fast(x) == wanted
    with og.config(cache_dir=tmp_path):
        assert fast(x) == 1
    assert len(traces) == 2


def test_jit_follows_each_asyncio_task():
    fast, x = jax.jit(lambda x: cancelled(x)), jnp.ones(1, np.float32)

    async def call(backend):
        with og.config(backend=backend):
            found = [fast(x).item()]
            for _ in range(2):
                await asyncio.sleep(0)
                found.append(fast(x).item())
            return found

    async def unscoped():
        await asyncio.sleep(0)
        return fast(x).item()

    async def together():
        return await asyncio.gather(call("reference"), call("sim"), unscoped())

    assert asyncio.run(together()) == [[1] * 3, [0] * 3, 1]
    assert fast(x) == 1
