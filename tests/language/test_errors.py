"""A mistake in a spec cites its line, and a mistake in a call names the parameter. Both say what to do."""

import re
from typing import Annotated, Literal

import cupy
import numpy as np
import pytest
import torch
from graphs import PerRow, Rows

import opgen as og
from opgen.specs.router import router_weights

X, IDS = np.ones((3, 8), np.float32), np.zeros((3, 2), np.int32)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x if x > 0 else -x, r"Python's `if`.* og\.where"),
        (lambda x: og.sum(x, "m"), r"no axis 'm'.* Known axes: \.\.\., n\."),
        (lambda x: x * og.size("nn"), r"no axis 'nn'\. Did you mean 'n'\?"),
        (lambda x: x[0], r"og\.gather"),
        (lambda x: np.exp(x), r"raised TypeError.* og\.exp for np\.exp"),
        (lambda x: torch.exp(x), r"PyTorch's exp cannot take a traced tensor\. Use og\.exp\(x\)"),
        (lambda x: torch.cat([x, x], dim=-1), r"Use og\.concat\(xs, axis, into\)"),
        (lambda x: np.where(x > 0, x, 0), r"NumPy's where .* og\.where\(condition, a, b\)"),
        (lambda x: x.sum(-1), r"no attribute 'sum'\. Use og\.sum\(x, axis\).* has \"\.\.\. n\""),
        (lambda x: torch.nn.functional.relu(x), r"Use og\.relu\(x\)"),
        (lambda x: torch.ones(8) * x, r"Pass arrays as parameters"),
        (lambda x: x / len(x), r"Use og\.size\(axis\)"),
        (lambda x: x.clamp_(0, 1), r"Use og\.clip"),
        (lambda x: og.sum(x, -1), r"not -1\. Use 'n' or x\.axes\[-1\]"),
        (lambda x: og.sum(x, 0), r"not 0\. Use x\.axes\[0\]"),
        (lambda x: og.sum(x, "n", keepdim=True), r"Use og\.sum\(x, axis\)\. .* no keepdim"),
        (lambda x: og.softmx(x, "n"), r"Did you mean og\.softmax\?"),
        (lambda x: og.atanh(x), r"Use og\.log1p"),
        (lambda x: og.clip(x, min=0), r"Use og\.clip\(x, low, high\)"),
        (lambda x: og.roll(x, 1, "n"), r"not 'n'\. Check the order"),
        (lambda x: og.sort(x, "n").values, r"plain pair"),
        (lambda x: og.scan(lambda c, _: (c, None), x, None, 5)[0], r'og\.axis\("name", 5\)'),
        (lambda x: x[..., 0], r'og\.unstack\(x, "n"\)\[0\]'),
        (lambda x: x[..., 1:], r'og\.slice\(x, "n", 1, None, into\)'),
        (lambda x: x[..., ::-1], r'og\.flip\(x, "n"\)'),
        (lambda x: x[:, None], r"broadcast by name"),
        (lambda x: x / x.shape[-1], r"Use og\.size"),
        (lambda x: og.square(x), r"Use x \*\* 2"),
        (lambda x: og.max(x, x), r"og\.maximum"),
        (lambda x: og.cumsum(x, ...), r"needs one axis"),
        (lambda x: og.arange("n") >> 1, r"x // 2\*\*n"),
        (lambda x: x @ x, r'og\.dot\(a, b, "n"\)'),
        (lambda x: x & x, r"parentheses"),
        (lambda x: og.where(x, x, 0), r"must be a condition"),
        (lambda x: og.gather(x, "n", x), r"must be integers"),
        (lambda x: og.cast(x, "float17"), r"Did you mean 'float16'\?"),
        (lambda x: x + np.ones(8), r"Pass arrays as parameters"),
        (lambda x: 1 / 0, r"raised ZeroDivisionError"),
    ],
)
def test_a_faulty_line_is_cited(body, message):
    @og.op
    def faulty(x: Rows) -> Rows:
        return body(x)

    with pytest.raises(og.SpecError, match=message) as caught:
        faulty(X)
    assert re.match(rf".*test_errors\.py:{body.__code__.co_firstlineno}: ", str(caught.value))


def test_an_output_must_have_its_declared_axes():
    @og.op
    def unreduced(x: Rows) -> PerRow:
        return x

    with pytest.raises(og.SpecError, match=r'has axes "\.\.\. n", but the return annotation says "\.\.\."'):
        unreduced(X)


def bare(x) -> Rows: ...
def reserved(wrt: Rows) -> Rows: ...
def clashing(n: Rows) -> Rows: ...
def plain_flag(x: Rows, causal: bool) -> Rows: ...
def keyword_axis(x: Annotated[og.Float, "class"]) -> Rows: ...
def foreign(x: torch.Tensor) -> Rows: ...
def python_float(x: Annotated[float, "n"]) -> Rows: ...
def no_result(x: Rows): ...


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (bare, "'x' has no annotation"),
        (reserved, "'wrt' is reserved"),
        (clashing, "both an axis and a parameter"),
        (plain_flag, r"og\.Comptime\[bool\]"),
        (keyword_axis, "'class' cannot name an axis"),
        (foreign, r"Tensor is no tensor annotation.*og\.Float"),
        (python_float, r"Annotated\[float, \.\.\.\] is no tensor annotation.*og\.Float"),
        (no_result, "return annotation"),
    ],
)
def test_a_faulty_declaration_is_refused_at_once(spec, message):
    with pytest.raises(og.SpecError, match=rf"test_errors\.py:{spec.__code__.co_firstlineno}: .*{message}"):
        og.op(spec)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": np.float32(1)}, r"logits has shape \(\)"),
        ({"logits": X[:2]}, r"axis '\.\.\.' has size \(3,\) in ids, but \(2,\) in logits"),
        ({"logits": X[:1]}, "a size of 1 does not broadcast"),
        ({"logits": IDS}, "logits has dtype int32"),
        ({"logits": X.astype(">f4")}, "logits has dtype byte-swapped"),
        ({"ids": X}, "ids has dtype float32"),
        ({"ids": [[0, 1]] * 3}, "ids must be an array"),
        ({"ids": None}, "ids must be an array"),
        ({"scale": "2"}, "scale must be a number"),
        ({"scale": X}, "scale must be a number"),
        ({"softmax": 1}, "softmax must be bool, not 1"),
        ({"renormalise": True}, "Did you mean 'renormalize'"),
        ({"logits": np.broadcast_to(X[:, :1], (3, 2**31))}, r"axis 'expert' of logits .* under 2\^31"),
    ],
)
def test_a_faulty_argument_is_named(arguments, message):
    with pytest.raises(og.ArgumentError, match=message) as caught:
        router_weights(**{"logits": X, "ids": IDS} | arguments)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, TypeError)


def test_host_and_device_arrays_do_not_mix():
    with pytest.raises(og.ArgumentError, match="ids is on the host, but logits is on device 0"):
        router_weights(cupy.asarray(X), IDS)
    with og.config(backend="cuda"), pytest.raises(og.ArgumentError, match="never moves data"):
        router_weights(X, IDS)


def test_a_wrong_flag_lists_the_right_ones():
    @og.op
    def moded(
        x: Rows, *, mode: og.Comptime[Literal["sum", "mean"]] = "sum", dims: og.Comptime[tuple[int, ...] | None] = None
    ) -> Rows:
        return x

    with pytest.raises(og.ArgumentError, match=r"Did you mean 'mean'\? Known values: sum, mean\."):
        moded(X, mode="meen")
    with pytest.raises(og.ArgumentError, match=r"dims must be tuple\[int, \.\.\.\] or None, not 'a'\.$"):
        moded(X, dims="a")


def test_a_requirement_on_scalars_raises_with_their_values():
    @og.op
    def tempered(x: Rows, temperature: float) -> Rows:
        og.require(temperature > 0, "temperature must be positive.")
        return x / temperature

    assert tempered(X, 2)[0, 0] == 0.5
    with pytest.raises(og.ArgumentError, match=r"(?s)must be positive.*temperature=-1\.0"):
        tempered(X, -1)


def test_limits_are_refused_quickly():
    @og.op
    def unrolled(x: Rows) -> Rows:
        for _ in range(10**9):
            x = og.tanh(x)
        return x

    @og.op
    def first(xs: list[Rows]) -> Rows:
        return xs[0]

    with pytest.raises(og.SpecError, match=r"over 10,000 nodes.*og\.scan"):
        unrolled(X)
    with pytest.raises(og.ArgumentError, match="257 tensors, over the limit of 256"):
        first([X] * 257)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}])
def test_a_cycle_or_a_deep_container_in_place_of_an_array_is_refused(wrap):
    deep, cycle = X, wrap(X)
    for _ in range(2000):
        deep = wrap(deep)
    cycle[0] = cycle
    for value in (deep, cycle):
        with pytest.raises(og.ArgumentError, match=r"logits (contains itself|is nested more|must be)"):
            router_weights(value, IDS)
