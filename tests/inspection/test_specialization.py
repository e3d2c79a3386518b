"""The views of an op at one signature."""

import re
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import sympy

import opgen as og
from opgen.packages import sources
from opgen.specs.router import router_weights
from opgen.specs.sequences import linear_scan

Vector = Annotated[og.Float, "... n"]


@pytest.fixture(scope="module")
def router():
    return router_weights.specialize()


def test_the_source_holds_every_kernel_that_the_plan_launches(router):
    launched = re.findall(r"launch (\w+)", str(router.plan))
    assert len(launched) == 2
    assert all(re.search(rf"\b{name}\(", router.source) for name in launched)
    assert repr(router.plan) == str(router.plan)


def test_compile_gives_each_kernels_resources(router):
    forward, backward = router.compile(arch="sm_90")
    assert (forward.backward, backward.backward) == (False, True)
    for kernel in (forward, backward):
        assert 8 <= kernel.registers <= 255
        assert kernel.spill_bytes == 0
        assert kernel.cubin.startswith(b"\x7fELF")
        assert kernel.name.encode() in kernel.cubin
    with pytest.raises(og.BackendError, match="Did you mean 'sm_90'"):
        router.compile(arch="sm90")


def test_profile_counts_the_ops_own_arrays_as_ideal(router):
    forward, backward = router.profile(rows=256)
    logits, ids, weights = 256 * 128 * 2, 256 * 8 * 4, 256 * 8 * 4
    assert forward.bytes_ideal == logits + ids + weights
    assert backward.bytes_ideal == 2 * logits + ids + weights
    for launch, twice in zip((forward, backward), router.profile(rows=512)):
        assert launch.bytes_ideal <= launch.bytes_moved == launch.traffic.bytes_moved < 1.2 * launch.bytes_ideal
        assert twice.threads == 2 * launch.threads
    assert (forward.backward, backward.backward) == (False, True)


def test_profile_gives_rows_to_the_first_run_time_axis_and_eight_to_the_others():
    specialization = linear_scan.specialize(lengths=None)
    assert specialization.profile(rows=5)[0].bytes_ideal == 3 * 4 * (5 * 8 * 8)
    assert specialization.profile(rows=5, time=3)[0].bytes_ideal == 3 * 4 * (5 * 3 * 8)
    with pytest.raises(og.ArgumentError, match="Did you mean 'time'"):
        specialization.profile(tim=3)
    with pytest.raises(og.ArgumentError, match="rows must be a number of elements"):
        specialization.profile(rows=-1)


def test_an_op_with_no_gradient_has_a_forward_alone():
    @og.op
    def best(x: Vector) -> Annotated[og.Int, "..."]:
        return og.argmax(x, "n")

    specialization = best.specialize(n=6)
    assert [launch.backward for launch in specialization.profile(rows=4)] == [False]
    assert specialization.formulas == {}
    assert "backward" not in str(specialization.formulas)


def test_a_notebook_shows_typeset_formulas_and_the_source(router):
    page = router._repr_markdown_()
    assert router.source in page
    assert router.formulas._repr_latex_() in page
    assert r"\sum_{\mathit{expert}}" in page


def test_formulas_use_the_specs_names(router):
    assert list(router.formulas) == ["logits"]
    assert isinstance(router.formulas["logits"], sympy.Expr)
    assert "total = sum(e, expert)" in str(router.formulas)
    assert str(router.formulas).splitlines()[0] == "# forward"


def test_sympy_does_not_rewrite_a_formula():
    @og.op
    def careful(x: Vector) -> Vector:
        return og.exp(x - 100.0) + og.log(og.exp(x)) + x / x

    assert str(careful.specialize().formulas).splitlines()[1:3] == ["t1 = exp(x - 100)", "out = t1 + log(exp(x)) + x/x"]


@og.op
def tangled(a: Vector, b: Vector) -> Vector:
    gap = a - (b - 3 * a) / 7
    ratio = -(a * b) / (a + 2) / (b * b + 0.25) - -gap / 768
    return og.where((a < b) & ~(a == 1), ratio * og.rsqrt(a + b), og.sigmoid(-gap) ** 3 - (a - b) * og.gelu(gap))


def test_the_printed_formulas_compute_the_op_and_its_gradients():
    rng = np.random.default_rng(0)
    a, b, dout = rng.uniform(0.5, 2, (3, 20))
    known = {"a": a, "b": b, "dout": dout, "where": np.where, "sqrt": np.sqrt, "exp": np.exp}
    known |= {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "erfc": np.vectorize(lambda x: float(sympy.erfc(x)))}
    exec(str(tangled.specialize(a="float64", b="float64").formulas), known)
    with og.config(backend="reference"):
        out, pullback = tangled.vjp(a, b)
        gradients = pullback(dout)
    for name, expected in {"out": out, "da": gradients["a"], "db": gradients["b"]}.items():
        np.testing.assert_allclose(known[name], expected, rtol=1e-7, atol=1e-8)


def test_every_name_in_a_library_formula_is_defined_or_in_the_manual(scratch):
    notation = (Path(__file__).parents[2] / "docs/cli.md").read_text("utf-8").partition("### Notation")[2]
    words = {
        *dir(og),
        *re.findall(r"\w+", " ".join(re.findall(r"^\| (`.*?) \|", notation.partition("\n## ")[0], re.M))),
    }
    for found, example in (
        (f, e) for f in sources.find([str(sources.library_folder())]) for e in f.op.examples or [{}]
    ):
        specialization = found.op.specialize(**example)
        formulas, (forward, backward) = specialization.formulas, specialization.ir().graphs.values()
        text = re.sub(r"#.*|\.\.\.\d*", "", str(formulas))
        known = {port.name for port in backward.inputs} | {node.attr for node in forward.scalars} | {"inf", "nan"}
        known |= {axis.name for node in forward.nodes() + backward.nodes() for axis in node.axes}
        defined = re.findall(r"^(\S+) = ", text, re.M)
        assert len(set(defined)) == len(defined) and {port.name for port in backward.outputs} <= set(defined)
        for name, called in re.findall(r"\b([A-Za-z_][\w.']*)(\(?)", text):
            assert name in (words if called else {*known, *defined}), (found.name, name)
        tex = formulas._repr_latex_()
        assert tex.count("{") == tex.count("}") and tex.count(r"\left") == tex.count(r"\right"), found.name
        assert max(map(len, str(formulas).splitlines())) < 200, found.name
