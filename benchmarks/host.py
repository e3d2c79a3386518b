"""What the host pays for compiling, calling and simulating, and float32's accuracy. Needs no GPU.

python benchmarks/host.py [compiles] [calls] [steps] [simulator] [accuracy]
"""

import contextlib
import dataclasses
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import liger_sass
import numpy as np
import peers
import suite
import tables

import opgen as og
from opgen.bench import contenders
from opgen.ir.plan import Launch, Loop, Plan
from opgen.specs import activations, losses, norms, recurrent, router, softmax

Row = tuple[str, float, str, float | None]

_STANDIN = Path(__file__).parent.parent / "tests" / "standin"
_CACHES = ("OPGEN_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_ROUNDS = 51
_PROCESSES = {"compiles": 5}  # a process can compile a signature only once
_FLAGS = {"route": {"k": 8, "renormalize": True}}


def _cpu_seconds(work: Callable[..., Any], *arguments: Any) -> float:
    """Of this process and its children."""

    def spent() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    before = spent()
    work(*arguments)
    return spent() - before


def _least_elapsed(work: Callable[[], Any]) -> float:
    work()
    return min(timeit.repeat(work, number=1, repeat=7))


def compiles() -> Iterator[Row]:
    """A new signature, forward and backward, after the same op in float16 has warmed each compiler up."""

    def own(entry: suite.Entry) -> None:
        entry.op.specialize(**entry.signature).compile()

    def inductor(entry: suite.Entry) -> None:
        case = entry.case(8)
        peers.compiled(case, *case.arrays(), None).results()

    def triton(entry: suite.Entry) -> None:
        liger_sass.launches(entry.case(8))

    def milliseconds(work: Callable[[suite.Entry], None], entry: suite.Entry) -> float | None:
        with contextlib.suppress(ImportError):
            return 1e3 * _cpu_seconds(work, entry)
        return None

    for name in liger_sass.OPS:
        half, full = suite.select([f"^{name} 4096"])
        signature = {
            key: x.replace("bfloat16", "float16") if isinstance(x, str) else x for key, x in half.signature.items()
        }
        for work in (own, triton, inductor):
            milliseconds(work, dataclasses.replace(half, signature=signature))
        for entry in (half, full):
            ours, label = 1e3 * _cpu_seconds(own, entry), f"{name} {entry.dtype}"
            yield label, ours, "Triton, on Liger's kernels", milliseconds(triton, entry)
            yield label, ours, "torch.compile, for the CPU", milliseconds(inductor, entry)


def _interleaved(ours: Callable[[], Any], theirs: Callable[[], Any], number: int) -> tuple[float, float]:
    """Microseconds of CPU time for a call of each. They take turns, so that both meet the same state of the machine.

    The round with the median ratio stands for all.
    """
    timers = [timeit.Timer(work, timer=time.process_time) for work in (ours, theirs)]
    for timer in timers:
        timer.timeit(3)
    rounds = [[1e6 * timer.timeit(number) / number for timer in timers] for _ in range(_ROUNDS)]
    own, peer = sorted(rounds, key=lambda times: times[0] / times[1])[_ROUNDS // 2]
    return own, peer


def _raw_kernel(step: Launch, array: Any) -> tuple[Any, tuple[Any, ...]]:
    """An empty RawKernel with the parameters of a launch, and arguments for it."""
    import cupy

    kinds = {
        "P": ("float*", array),
        "q": ("long long", np.int64(4)),
        "i": ("int", np.int32(4)),
        "f": ("float", np.float32(1)),
    }
    types, values = zip(*(kinds[argument.format] for argument in step.arguments))
    return cupy.RawKernel(f'extern "C" __global__ void bare({", ".join(types)}) {{}}', "bare"), values


def _beside_bare_launches(entry: suite.Entry) -> Row:
    """For each of the op's kernels, an empty RawKernel with the same parameters, whose arguments are at hand."""
    import cupy
    import standin

    case = entry.case(4)
    arrays, flags = [cupy.asarray(x) for x in case.draw(case.sizes)[0]], _FLAGS.get(entry.name, {})
    launches = [_raw_kernel(step, arrays[0]) for step in case.program.forward.launches()]

    def bare() -> None:
        for kernel, values in launches:
            kernel((1,), (128,), values)

    entry.op(*arrays, **flags)
    with standin.idle():
        ours, theirs = _interleaved(lambda: entry.op(*arrays, **flags), bare, 300)
    return f"{entry.name} on CuPy arrays", ours, "RawKernel", theirs


def calls() -> Iterator[Row]:
    """CuPy is on the stand-in driver, where a launch returns at once. Tensors on the CPU run in the simulator."""
    import torch
    import twins

    ops = "router_weights 128|route 128|softmax 1024|.*_norm 4096|cross_entropy 32000|glu 4096|dropout|adam"
    yield from map(_beside_bare_launches, suite.select([f"^({ops}).* float32"]))

    op, arrays = router.router_weights, [np.ones((4, 128), np.float32), np.zeros((4, 8), np.int32)]
    (scores, slots), compiled = map(torch.from_numpy, arrays), torch.compile(twins.router_weights)
    leaf, cotangent = scores.clone().requires_grad_(), torch.ones(4, 8)

    def forward(function: Callable[..., Any]) -> Any:
        return function(scores, slots)

    def forward_and_backward(function: Callable[..., Any]) -> Any:
        return torch.autograd.grad(function(leaf, slots), leaf, cotangent)

    def row(what: str, step: Callable[[Any], Any]) -> Row:
        ours, theirs = _interleaved(lambda: step(op), lambda: step(compiled), 100)
        return f"router_weights on CPU tensors, {what}", ours, "torch.compile", theirs

    yield row("kernel included", forward)
    with mock.patch("opgen.runtime.simulator.Kernel.launch", lambda *_: None):
        yield row("launch returns at once", forward)
        yield row("with autograd's backward, launches return at once", forward_and_backward)


def _lstm_steps() -> Iterator[Row]:
    """A whole call, divided by its steps. The peer makes each step's launches and products with CuPy's bindings."""
    import cupy
    import standin
    from cupy_backends.cuda.libs import cublas

    batch, count, hidden = 4, 1024, 256
    x, dy, weight = (cupy.zeros(shape, np.float32) for shape in (*[(batch, count, hidden)] * 2, (4 * hidden, hidden)))
    weights, handle = recurrent.RNNWeights(weight, weight), cupy.cuda.get_cublas_handle()
    one, address = np.ones(1, np.float32), x.data.ptr
    alpha = one.ctypes.data
    function = recurrent.lstm._bind((x, weights), {})[1].function
    program = function.program(function.variant(None, (0,)))

    def bare(plan: Plan) -> Callable[[], None]:
        (body,) = (step.body for step in plan.steps if isinstance(step, Loop))
        launches, products = [_raw_kernel(step, x) for step in body.launches()], len(body.steps) - len(body.launches())

        def run() -> None:
            for _ in range(count):
                for kernel, values in launches:
                    kernel((1,), (128,), values)
                for _ in range(products):
                    cublas.sgemm(handle, 0, 0, 4, 4, 4, alpha, address, 4, address, 4, alpha, address, 4)

        return run

    recurrent.lstm(x[:, :2], weights)  # makes cuBLAS's handle
    with standin.idle():
        pullback = recurrent.lstm.vjp(x, weights)[1]
        for what, work, plan in (
            ("forward", lambda: recurrent.lstm.vjp(x, weights), program.forward),
            ("backward", lambda: pullback((dy, None, None)), program.backward),
        ):
            ours, theirs = _interleaved(work, bare(plan), 1)
            yield f"a step of an LSTM of {hidden}, {what}", ours / count, "RawKernel and cuBLAS", theirs / count


def _adam_steps() -> Iterator[Row]:
    """As many arrays as a Llama of 32 layers has. Small ones cost the host the same, and the gradients are new."""
    import cupy
    import standin
    import torch

    def tree(convert: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        return {f"weight{number}": convert(np.ones((8, 8), np.float32)) for number in range(291)}

    for library, convert in (("PyTorch", torch.tensor), ("CuPy", cupy.asarray), ("NumPy", np.array)):
        params, grads = tree(convert), itertools.cycle([tree(convert), tree(convert)])
        optimizer = og.optim.Adam(params)
        optimizer.step(params, next(grads))
        with standin.idle(), mock.patch("opgen.runtime.simulator.Kernel.launch", lambda *_: None):
            timer = timeit.Timer(lambda o=optimizer, p=params, g=grads: o.step(p, next(g)), timer=time.process_time)
            yield f"Adam over 291 {library} arrays", 1e5 * statistics.median(timer.repeat(_ROUNDS, 10)), "", None


def steps() -> Iterator[Row]:
    """Launches and products return at once."""
    yield from _lstm_steps()
    yield from _adam_steps()


def simulator() -> Iterator[Row]:
    """In elapsed time, since the simulator uses every core."""

    def plain_softmax(x: np.ndarray) -> np.ndarray:
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    def plain_cross_entropy(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        peak = x.max(-1)
        return (np.log(np.exp(x - peak[:, None]).sum(-1)) + peak - x[np.arange(len(x)), labels]).mean()

    for width in (1024, 1025, 32000):  # one element past a power of two needs the most threads
        x = np.random.default_rng(0).standard_normal((2**21 // width, width), np.float32)
        for op, twin, args in (
            (softmax.softmax, plain_softmax, (x,)),
            (suite.dynamic_softmax, plain_softmax, (x,)),
            (losses.cross_entropy, plain_cross_entropy, (x, np.arange(len(x)) % width)),
            (norms.rms_norm, lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w, (x, x[0])),
            (activations.glu, lambda gate, up: gate / (1 + np.exp(-gate)) * up, (x, x)),
        ):
            ours, theirs = (1e3 * _least_elapsed(lambda f=f, a=args: f(*a)) for f in (op, twin))
            yield f"{op.__name__} {len(x)} × {width}", ours, "NumPy", theirs


def error_in_ulps(result: np.ndarray, exact: np.ndarray) -> float:
    """The unit is that of the exact element, or of the mean magnitude where the element is smaller."""
    units = np.spacing(np.maximum(np.abs(exact), np.abs(exact).mean()).astype(np.float32))
    return float((np.abs(result - exact) / units).max())


def accuracy() -> Iterator[Row]:
    """Against PyTorch in float64. The simulator gives approximate instructions their error."""
    ops = "router_weights 128|softmax 4096|.*_norm 4096|cross_entropy 32000|glu 4096|rope|adam"
    for entry in suite.select([f"^({ops}).* float32"]):
        case = entry.case()
        inputs, cotangents = case.draw(case.within(2**18))
        wide = ([x.astype(np.float64) if x.dtype == np.float32 else x for x in xs] for xs in (inputs, cotangents))
        exact, outputs = peers.eager(case, *wide, None).results(), len(case.function.outputs)
        ours, theirs = (
            list(map(error_in_ulps, build(case, inputs, cotangents, None).results(), exact))
            for build in (contenders.own, peers.eager)
        )
        for direction, part in zip(case.plans, (slice(outputs), slice(outputs, None))):
            yield f"{entry.name} {entry.shape} {direction}", max(ours[part]), "PyTorch", max(theirs[part])


PARTS = {part.__name__: part for part in (compiles, calls, steps, simulator, accuracy)}


def _in_child(name: str) -> list[Row]:
    """A part runs in a process of its own, with no GPU in sight. Compiling starts from empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        environment |= {cache: f"{folder}/{cache}" for cache in _CACHES if name == "compiles"}
        command = [sys.executable, *[_STANDIN] * (name in ("calls", "steps")), __file__, "--child", name]
        printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def _least(same: Sequence[Row]) -> Row:
    """Other work on the machine only adds time."""
    (label, *_), ours, (peer, *_), theirs = zip(*same)
    return label, min(ours), peer, None if None in theirs else min(theirs)


def measure(names: Sequence[str] = ()) -> dict[str, list[Row]]:
    runs = {name: [_in_child(name) for _ in range(_PROCESSES.get(name, 1))] for name in names or PARTS}
    return {name: list(map(_least, zip(*found))) for name, found in runs.items()}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(list(PARTS[sys.argv[2]]())))
    elif set(sys.argv[1:]) <= set(PARTS):
        print(*tables.of_host(measure(sys.argv[1:])).values(), sep="\n\n")
    else:
        sys.exit(__doc__)
