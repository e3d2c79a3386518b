"""Each word that has a namesake in PyTorch's operator database, on that database's samples: values and gradients.

They run on the reference back end, which the other tests hold the kernels to. `docs/porting.md` lists the conventions
in which we differ, and each is stated here where a sample meets it.
"""

import math
import subprocess
import sys
from typing import Annotated

import numpy as np
import pytest
import torch
from torch.nn import functional

import opgen as og

# Importing the database changes PyTorch's and Hypothesis's global settings, so another process reads it.
DUMP = """
import sys, torch
from torch.testing._internal.common_methods_invocations import op_db
found = {}
def usable(x):
    if not torch.is_tensor(x):
        return not isinstance(x, complex)
    return x.numel() < 2000 and x.dtype in (torch.float64, torch.int64, torch.int32, torch.bool)
for info in op_db:
    name = ":".join(filter(None, (info.name, info.variant_test_name)))
    if name in sys.argv[2:]:
        samples = ((s.input, s.args, s.kwargs) for s in info.reference_inputs("cpu", torch.float64))
        found[name] = [s for s in samples if all(map(usable, (s[0], *s[1])))]
torch.save(found, sys.argv[1])
"""

UNARY = """abs acos asin atan ceil cos cosh digamma erf erfc exp exp2 expm1 floor isfinite isnan lgamma log log1p log2
    round rsqrt sigmoid sign sin sinh sqrt tan tanh""".split()  # noqa: SIM905
BINARY = ("atan2", "hypot", "logaddexp", "maximum", "minimum")
CASES = {}
# The operands at which we differ on purpose.
DIFFERENT = {
    "abs": torch.isnan,
    "sign": torch.isnan,
    "digamma": lambda x: (x < 0) & (x == x.round()),  # PyTorch's slope at a pole is finite
    "clamp": lambda x, low, high: x.isnan() | low.isnan() | high.isnan(),
    "hypot": lambda a, b: (a == 0) & (b == 0),
    "logaddexp": lambda a, b: (a == b) & a.isinf(),
}


def case(*names):
    """Registers a function from a sample to `(ours, theirs, tensors)`, or to None where we have no such option."""

    def register(function):
        CASES.update(dict.fromkeys(names, function))
        return function

    return register


def axes_of(x, dim):
    dims = range(len(x.axes)) if dim is None or dim in ((), []) else [dim] if isinstance(dim, int) else dim
    return tuple(x.axes[d] for d in dims) if x.axes else ()


@case(*UNARY, *BINARY, "nn.functional.relu", "nn.functional.silu", "nn.functional.gelu", "nn.functional.softplus")
def pointwise(word, *operands, approximate="none", **options):
    if approximate == "none":
        tensors = torch.broadcast_tensors(*(torch.as_tensor(x, dtype=torch.float64) for x in operands))
        theirs = getattr(torch, word, None) or getattr(functional, word)
        return getattr(og, word), {"softplus": lambda x: theirs(x, threshold=700)}.get(word, theirs), tensors


@case("nn.functional.logsigmoid")
def log_sigmoid(_, x):
    return og.log_sigmoid, functional.logsigmoid, [x]


@case("clamp")
def clip(_, x, low=None, high=None, **bounds):
    low, high = bounds.get("min", low), bounds.get("max", high)
    ends = [torch.as_tensor(b if b is not None else o, dtype=x.dtype) for b, o in ((low, -math.inf), (high, math.inf))]
    x, low, high = torch.broadcast_tensors(x, *ends)
    return og.clip, torch.clamp, [x, low, high]


@case("where")
def where(_, a, condition, b):
    tensors = torch.broadcast_tensors(condition, *(torch.as_tensor(x, dtype=torch.float64) for x in (a, b)))
    return og.where, torch.where, tensors


@case("sum", "mean", "prod", "amax", "amin", "all", "any", "argmax", "argmin", "logsumexp", "var")
def reduction(word, x, dim=None, keepdim=False, *_, unbiased=None, correction=None, **options):
    if not isinstance(dim, bool) and (x.numel() or word in ("sum", "prod", "all", "any")):
        ours, options = (
            getattr(og, {"amax": "max", "amin": "min"}.get(word, word)),
            {"correction": 0} if word == "var" else {},
        )
        return (
            lambda x: ours(x, axes_of(x, dim)),
            lambda x: getattr(torch, word)(x, *[dim] * (dim is not None), **options),
            [x],
        )


@case("linalg.vector_norm")
def norm(_, x, ord=2, dim=None, **options):
    if x.numel():
        return lambda x: og.norm(x, axes_of(x, dim), ord), lambda x: torch.linalg.vector_norm(x, ord, dim), [x]


@case("softmax", "log_softmax", "cumsum", "cumprod", "cummax", "sort")
def along_an_axis(word, x, dim=-1, descending=False, **options):
    options = {"descending": descending} if word == "sort" else {}

    def theirs(x):
        found = getattr(torch, word)(x, dim=dim, **options, **({"stable": True} if word == "sort" else {}))
        return found.values if word == "cummax" else found

    if x.ndim:
        return lambda x: getattr(og, word)(x, x.axes[dim], **options), theirs, [x]


@case("flip")
def flip(_, x, dims):
    return lambda x: og.flip(x, [x.axes[d] for d in dims]), lambda x: x.flip(dims), [x]


@case("roll")
def roll(_, x, shifts, dims=None):
    def ours(x):
        for n, dim in zip(np.atleast_1d(shifts), np.atleast_1d(dims)):
            x = og.roll(x, x.axes[dim], int(n))
        return x

    if dims is not None and x.ndim:
        return ours, lambda x: x.roll(shifts, dims), [x]


@case("topk")
def top_k(_, x, k, dim=-1, largest=True, *rest):
    if x.ndim and largest:
        return lambda x: og.top_k(x, x.axes[dim], k, "k"), lambda x: x.topk(k, dim), [x]


@case("gather")
def gather(_, x, dim, ids):
    if x.ndim and ids.ndim == x.ndim:
        x = x[tuple(slice(None if d == dim % x.ndim else n) for d, n in enumerate(ids.shape))]
        return lambda x, i: og.gather(x, x.axes[dim], i), lambda x, i: x.gather(dim, i), [x, ids], dim


@case("scatter_add", "scatter_reduce:amax")
def scatter(word, target, dim, ids, x, *_, **options):
    if not (target.ndim and ids.ndim == target.ndim):
        return None
    x, size = x[tuple(map(slice, ids.shape))], target.shape[dim]
    shape = [size if d == dim % x.ndim else n for d, n in enumerate(ids.shape)]
    word, start, kind = ("scatter_add", 0, "sum") if word == "scatter_add" else ("scatter_max", -math.inf, "amax")
    return (
        lambda x, i: getattr(og, word)(x, i, x.axes[dim], og.axis("target", size)),
        lambda x, i: x.new_full(shape, start).scatter_reduce(dim, i, x, kind),
        [x, ids],
    )


@case("dot")
def dot(_, a, b):
    return lambda a, b: og.dot(a, b, a.axes), torch.dot, [a, b]


def as_op(ours, tensors, own_dim=None):
    """An op of these tensors, with its results' axes in the order in which `ours` gives them."""
    kinds = {torch.float64: og.Float, torch.int64: og.Int, torch.int32: og.Int, torch.bool: og.Bool}
    names = [[f"a{d}" for d in range(x.ndim)] for x in tensors]
    if own_dim is not None:
        names[-1][own_dim] = "slot"
    types = [Annotated[kinds[x.dtype], " ".join(axes)] for x, axes in zip(tensors, names)]
    first, second, third = (*types, *[types[0]] * 2)[:3]
    returned = []

    def results(*given):
        found = ours(*given[: len(tensors)])
        return found if isinstance(found, tuple) else (found,)

    def probe(a: first, b: second, c: third) -> Annotated[og.Float, ""]:
        returned[:] = [Annotated[og.Float64, " ".join(y.axes)] for y in results(a, b, c)]
        return 0.0

    arrays = [x.numpy() for x in (*tensors, *[tensors[0]] * 2)[:3]]
    og.op(probe).specialize(**dict(zip("abc", arrays)))

    def spec(a: first, b: second, c: third) -> tuple[tuple(returned)]:
        return results(a, b, c)

    return og.op(spec), arrays


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    file = tmp_path_factory.mktemp("samples") / "samples.pt"
    subprocess.run([sys.executable, "-c", DUMP, file, *CASES], check=True)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("name", CASES)
def test_a_word_agrees_with_its_namesake(name, samples):
    word = name.partition(":")[0].rpartition(".")[2]
    cases = [found for x, args, kwargs in samples[name] if (found := CASES[name](word, x, *args, **kwargs))]
    assert cases
    if CASES[name] in (pointwise, log_sigmoid, clip, where):  # all at once
        tensors = [torch.cat([x.ravel() for x in each]) for each in zip(*(c[2] for c in cases))]
        cases = [(*cases[0][:2], [x[~DIFFERENT[word](*tensors)] for x in tensors] if word in DIFFERENT else tensors)]
    for ours, theirs, tensors, *own_dim in cases:
        op, arrays = as_op(ours, tensors, *own_dim)
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
        expected = theirs(*leaves)
        expected = expected if isinstance(expected, tuple) else (expected,)
        with og.config(backend="reference"):
            found, pullback = op.vjp(*arrays)
            for y, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(y, wanted.detach().double(), rtol=1e-11, atol=1e-14)
            if expected[0].requires_grad:
                dy = np.random.default_rng(0).uniform(1, 2, found[0].shape)
                expected[0].backward(torch.tensor(dy))
                gradients = pullback((dy, *[None] * len(found[1:])))
                for parameter, leaf in zip("abc", leaves):
                    if leaf.grad is not None:
                        gradient = np.zeros(leaf.shape) if gradients[parameter] is None else gradients[parameter]
                        np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-8, atol=1e-13)
