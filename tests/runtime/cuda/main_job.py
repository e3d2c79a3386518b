"""Trains two dense layers and a router for a few steps on a device: `python main_job.py (cupy | torch)`.

It imports the packages that test_main_job.py generates. Every arithmetic step is an op or `og.optim`, so
that it also runs on the stand-in. Each way to run it must give the reference back end's losses and parameters.
"""

import sys

import numpy as np
import standin
from layers import dense
from losses import squared_error
from routers import router_weights

import opgen as og

RATES = (0.03, 0.02, 0.05, 0.01, 0.02)
RANDOM = np.random.default_rng(0)
PARAMS = {name: RANDOM.normal(size=shape).astype("f") / 3 for name, shape in (("up", (16, 12)), ("gate", (8, 16)))}
BATCHES = [
    (RANDOM.normal(size=(10, 12)).astype("f"), RANDOM.integers(8, size=(10, 2), dtype="i"), RANDOM.random((10, 2), "f"))
    for _ in RATES
]


def pulled_back(params, x, ids, target):
    hidden, pull_up = dense.vjp(x, params["up"], activation="silu", wrt=["weight"])
    logits, pull_gate = dense.vjp(hidden, params["gate"])
    weights, pull_router = router_weights.vjp(logits, ids)
    loss, grads = og.value_and_grad(squared_error, ["y"])(weights, target)
    of_gate = pull_gate(pull_router(grads["y"])["logits"])
    return loss, {"up": pull_up(of_gate["x"])["weight"], "gate": of_gate["weight"]}


def forward(params, x, ids, target):
    logits = dense(dense(x, params["up"], activation="silu"), params["gate"])
    return squared_error(router_weights(logits, ids), target)


def through_autograd(model):
    def gradients(params, *batch):
        loss = model(params, *batch)
        return loss, dict(zip(params, torch.autograd.grad(loss, list(params.values()))))

    return gradients


def train(put, get, gradients, capture=None):
    """The losses and the parameters. `capture` takes a step, and gives its result and a function that replays it."""
    params, batch, losses = {name: put(x) for name, x in PARAMS.items()}, list(map(put, BATCHES[0])), []
    for param in params.values() if hasattr(batch[0], "requires_grad") else ():
        param.requires_grad_()
    optimizer = og.optim.AdamW(params)

    def step():
        loss, grads = gradients(params, *batch)
        optimizer.step(params, grads)
        return loss

    loss, replay = capture(step) if capture else (None, None)
    for optimizer.lr, values in zip(RATES, BATCHES):
        for array, value in zip(batch, values):
            array[...] = put(value)
        if replay:
            replay()
        losses.append(get(loss if replay else step()))
    return [np.array(losses), *map(get, params.values())]


def capture_with_cupy(step):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    return step(), stream.end_capture().launch


def capture_with_torch(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return step(), graph.replay


with og.config(backend="reference"):
    expected = train(np.array, np.array, pulled_back)

if sys.argv[1] == "cupy":
    import cupy

    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    cupy.cuda.Stream().use()
    moves = cupy.asarray, cupy.asnumpy
    ways = {"eager": (pulled_back,), "graph": (pulled_back, capture_with_cupy)}
else:
    import torch

    moves = lambda x: torch.tensor(x).cuda(), lambda x: x.detach().cpu().numpy()
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager" if standin.active() else "inductor")
    ways = {
        "eager": (through_autograd(forward),),
        "compiled": (through_autograd(compiled),),
        "graph": (through_autograd(forward), capture_with_torch),
    }

for name, way in ways.items():
    for found, wanted in zip(train(*moves, *way), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, err_msg=name)
print(*ways, og.__file__)
