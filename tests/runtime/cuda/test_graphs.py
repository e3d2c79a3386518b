"""Ops and optimizers in CUDA graphs that CuPy captures."""

import copy
import gc

import cupy
import numpy as np
import pytest
import torch

import opgen as og
from opgen.specs.dense import dense
from opgen.specs.dropout import dropout
from opgen.specs.norms import rms_norm

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def pool():
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True):
        yield pool


def captured(work):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        result = work()
    finally:
        graph = stream.end_capture()
    return graph, result


def layers(x, weight):
    for _ in range(3):
        x = dense(rms_norm(x), weight)
    return x


def test_a_replay_computes_anew_and_overwrites_nothing_else():
    first, second, weight = (RANDOM.normal(size=(8, 8)) for _ in range(3))
    x, on_device = cupy.asarray(first), cupy.asarray(weight)
    graph, y = captured(lambda: layers(x, on_device))
    others = [cupy.asarray(first) for _ in range(20)]  # they would take the blocks that the capture has freed
    x.set(second)
    graph.launch()
    np.testing.assert_allclose(y.get(), layers(second, weight))
    np.testing.assert_array_equal([other.get() for other in others], [first] * 20)


def test_a_capture_reuses_its_memory_and_returns_it_with_the_graph(pool):
    x = cupy.asarray(np.ones((8, 8)))

    def held(depth):
        def work():
            y = x
            for _ in range(depth):
                y = layers(y, x)

        before = pool.used_bytes()
        graph, _ = captured(work)
        gc.collect()
        during = pool.used_bytes() - before
        del graph
        for _ in range(100):  # a real driver reports a graph's end from another thread
            if gc.collect() >= 0 and pool.used_bytes() == before:
                return during
        raise AssertionError("the graph's memory was not returned")

    assert 0 < held(2) == held(4)


def test_each_replay_of_a_dropout_has_a_new_mask():
    ones, generator = cupy.asarray(np.ones(256)), og.Generator(0)
    graph, y = captured(lambda: dropout(ones, 0.5, generator))
    gc.collect()
    first, second = ((graph.launch(), y.get())[1] for _ in range(2))
    np.testing.assert_array_equal(first, dropout(np.ones(256), 0.5, og.Generator(0)))
    assert set(second) == {0, 2} and (first != second).any()


class Twins:
    """One of our optimizers on the device, and PyTorch's on the host."""

    def __init__(self, name, **settings):
        values, grads = RANDOM.normal(size=(2, 2, 5))
        self.params, self.grads = ([cupy.asarray(x) for x in arrays] for arrays in (values, grads))
        self.tensors, self.slopes = ([torch.tensor(x) for x in arrays] for arrays in (values, grads))
        self.ours = getattr(og.optim, name)(self.params, **settings)
        self.theirs = getattr(torch.optim, name)(self.tensors, **settings)

    def step(self, active=(0, 1)):
        self.ours.step(self.params, [grad if n in active else None for n, grad in enumerate(self.grads)])

    def assert_took_a_step(self, active=(0, 1), **settings):
        self.theirs.param_groups[0].update(settings)
        for n, tensor in enumerate(self.tensors):
            tensor.grad = self.slopes[n] if n in active else None
        self.theirs.step()
        np.testing.assert_allclose([x.get() for x in self.params], torch.stack(self.tensors), rtol=1e-12)


@pytest.mark.parametrize(("name", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_replays_of_a_first_step_count_and_follow_the_settings(name, settings):
    twins = Twins(name, lr=0.1, **settings)
    graph, _ = captured(twins.step)
    for lr in (0.1, 0.05, 0.2):
        twins.ours.lr = lr
        graph.launch()
        twins.assert_took_a_step(lr=lr)
    assert [entry["step"] for entry in twins.ours.state_dict()["state"].values()] == [3, 3]


def test_graphs_and_eager_steps_share_each_parameters_count():
    twins = Twins("Adam", lr=0.1)
    twins.step()
    twins.assert_took_a_step()
    (both, _), (second, _) = captured(twins.step), captured(lambda: twins.step([1]))
    for step, active in ((second.launch, [1]), (both.launch, [0, 1]), (lambda: twins.step([0]), [0])) * 2:
        step()
        twins.assert_took_a_step(active)


def test_a_graph_goes_on_from_a_loaded_state():
    twins = Twins("Adam", lr=0.1)
    fresh = twins.ours.state_dict(), copy.deepcopy(twins.theirs.state_dict())
    graph, _ = captured(twins.step)
    graph.launch()
    twins.assert_took_a_step()
    later = twins.ours.state_dict(), copy.deepcopy(twins.theirs.state_dict())
    for ours, theirs in (fresh, later):
        twins.ours.betas = (0.5, 0.6)
        twins.ours.load_state_dict(ours)
        twins.theirs.load_state_dict(theirs)
        graph.launch()
        twins.assert_took_a_step()


def test_a_setting_that_a_graph_cannot_follow_is_refused():
    twins = Twins("SGD", lr=0.1)
    graph, _ = captured(twins.step)
    with pytest.raises(og.ArgumentError, match="another kernel"):
        twins.ours.momentum = 0.9
    assert twins.ours.momentum == 0
    graph.launch()
    twins.assert_took_a_step()


def test_small_steps_add_up_across_replays_in_half_precision():
    params, grads = ([cupy.asarray(np.ones(3, np.float16))] for _ in range(2))
    opt = og.optim.Adam(params, lr=1e-4)
    fresh = opt.state_dict()
    graph, _ = captured(lambda: opt.step(params, grads))
    for _ in range(2):
        for _ in range(20):
            graph.launch()
        np.testing.assert_array_equal(params[0].get(), np.float16(1 - 20e-4))
        np.testing.assert_allclose(opt.state_dict()["state"]["params[0]"]["master"], 1 - 20e-4, rtol=1e-6)
        opt.load_state_dict(fresh)
        params[0].set(np.ones(3, np.float16))
