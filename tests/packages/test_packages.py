"""Generated packages: what they hold, what they run, and what `opgen generate` does to their folder."""

import errno
import inspect
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opgen as og

X = np.arange(1, 17, dtype=np.float32).reshape(2, 8)
RELEASED = Path(__file__).parent / "format_3_steps"  # written by commit 6a69ebf


def scaled(x, factor=123.0):
    return factor * x / (x * x).sum(-1, keepdims=True)


def edit(folder, pattern="*.cu"):
    (source,) = Path(folder).glob(pattern)
    source.write_text(source.read_text().replace("123.0f", "321.0f"))
    return source


def test_a_package_has_a_file_for_each_example_and_signature(opgen, write, scratch):
    opgen("generate", write(), "-o", "out", "feature=8,12", "center=true,false")
    assert sorted(path.name for path in scratch.glob("out/*.cu")) == [
        "scaled-float32-feature12-center.cu",
        "scaled-float32-feature12-no_center.cu",
        "scaled-float32-feature8-center.cu",
        "scaled-float32-feature8-no_center.cu",
    ]


def test_a_moved_package_runs_its_edited_files_and_compiles_other_signatures(opgen, write, load, scratch):
    opgen("generate", write(), "-o", "out")
    os.remove("spec.py")
    shutil.move("out", "autre endroit")
    edit("autre endroit")
    op = load("autre endroit").scaled
    for x in (X, X[0], X.reshape(2, 1, 8), np.tile(X, (3, 2, 1))[:, 1:]):
        np.testing.assert_allclose(op(x), scaled(x, 321), rtol=1e-6)
    np.testing.assert_allclose(op(X[:, :5]), scaled(X[:, :5]), rtol=1e-6)
    ones = np.ones_like(X)
    with og.config(backend="reference"):
        gradient = op.vjp(X)[1](ones)["x"]
    assert not np.allclose(op.vjp(X)[1](ones)["x"], gradient, rtol=0.1)
    assert "321.0f" in op.specialize().source


def test_torch_compile_tells_an_edited_package_from_its_twin(opgen, write, load):
    import torch

    for folder in ("plain", "edited"):
        opgen("generate", write(), "-o", folder)
    edit("edited")
    plain, edited = load("plain").scaled, load("edited").scaled
    both = torch.compile(lambda x: (plain(x), edited(x)), backend="aot_eager", fullgraph=True)
    np.testing.assert_allclose(both(torch.from_numpy(X)), [scaled(X), scaled(X, 321)], rtol=1e-6)


def test_a_packaged_op_has_the_whole_interface(opgen, write, load):
    opgen("generate", write(), "-o", "out")
    package = load("out")
    op = package.scaled
    assert isinstance(op, og.Op) and op.__doc__ == "Each row over its sum of squares."
    assert list(inspect.signature(op).parameters) == ["x", "gain", "center"]
    assert pickle.loads(pickle.dumps(op)) is op is package.scaled
    assert package.__all__ == ["scaled"] and "scaled" in dir(package)
    np.testing.assert_allclose(op.jvp(X, tangents={"x": X})[1], -scaled(X), rtol=1e-4)
    target = np.empty_like(X)
    op.into(target)(X, 2.0)
    np.testing.assert_allclose(target, scaled(X, 246), rtol=1e-6)
    with pytest.raises(AttributeError, match="Did you mean 'scaled'"):
        package.scale  # noqa: B018


def test_a_file_serves_its_own_signature_and_no_other_with_the_same_ports(opgen, write, load):
    body = """
    @og.op(examples=[{"x": "float32[4, 4]"}])
    def ranked(x: Annotated[og.Float, "..."], *, unused: og.Comptime[int] = 0) -> Annotated[og.Float, "..."]:
        return 123.0 * x if len(x.axes) < 3 else -x
    """
    opgen("generate", write(body=body), "-o", "out")
    edit("out")
    op = load("out").ranked
    assert [op(X, unused=1)[0, 0], op(X)[0, 0], op(X[0])[0], op(X[None])[0, 0, 0]] == [123, 321, 321, -1]


def test_a_package_needs_no_compiler_and_imports_only_the_specs_in_use(opgen, write, python, scratch):
    write("other.py", "print('other')\n@og.op\ndef doubled(x: Row) -> Row:\n    return 2 * x")
    opgen("generate", write(), "other.py", "-o", "out")
    script = """
import sys, numpy as np
from out import scaled
x = np.ones((3, 8), np.float32)
print(scaled(x)[0, 0], scaled.vjp(x)[1](x)["x"][0, 0], {"sympy", "networkx", "jinja2", "typer"} & set(sys.modules))
"""
    assert python("-c", script, OPGEN_CACHE_DIR=scratch / "cold").stdout == "15.375 -15.375 set()\n"


def test_siblings_are_copied_and_two_packages_do_not_share_them(opgen, write, load, scratch):
    body = """
    import constants, math
    import tables.sizes
    from helpers import (
        lift,
    )
    from .helpers import doubled

    @og.op
    def total(x: Row) -> Row:
        from tables.sizes import LATE
        return lift(doubled(x)) + constants.BASE + tables.sizes.EARLY + LATE + math.floor(0.5)
    """
    for base in (100, 200):
        write(f"s{base}/spec.py", body)
        write(f"s{base}/helpers.py", "lift = lambda x: x + 1\n@og.op\ndef doubled(x: Row) -> Row:\n    return 2 * x")
        write(f"s{base}/constants.py", f"BASE = {base}")
        write(f"s{base}/tables/sizes.py", "EARLY, LATE = 10, 20")
        write(f"s{base}/unrelated.py", "raise RuntimeError")
        opgen("generate", f"s{base}/spec.py", "-o", f"out{base}")
        shutil.rmtree(f"s{base}")
    assert [load(f"out{base}").total(X)[0, 0] for base in (100, 200)] == [133, 233]
    assert load("out100").__all__ == ["total"]
    assert not list(scratch.glob("out100/**/unrelated.py"))


def test_a_folders_init_runs_only_for_a_spec_that_imports_from_it(opgen, write, load):
    write("specs/__init__.py", "print('init')\nfrom .helpers import BASE")
    write("specs/helpers.py", "BASE = 7")
    write("specs/plain.py")
    write("specs/uses.py", "from . import BASE\n@og.op\ndef raised(x: Row) -> Row:\n    return x + BASE")
    assert "init" not in opgen("show", "specs/plain.py").stderr
    assert opgen("generate", "specs", "-o", "out").output.count("init\n") == 1
    shutil.rmtree("specs")
    assert load("out").raised(X)[0, 0] == 8


def test_only_the_librarys_own_package_holds_no_copy_of_its_specs(opgen, load, scratch):
    from opgen import generated

    opgen("generate", "dense", "-o", "generated")
    assert load("generated").LowRank.__module__.endswith("._specs.dense")
    assert not list(Path(generated.__file__).parent.glob("_specs/*.py"))


def test_a_spec_may_build_on_a_generated_package_beside_it(opgen, write, load):
    opgen("generate", write(), "-o", "earlier_package")
    body = "from earlier_package import scaled\n@og.op\ndef negated(x: Row) -> Row:\n    return -scaled(x)"
    opgen("generate", write("later.py", body), "-o", "out", "feature=8")
    assert load("out").__all__ == ["negated"]
    np.testing.assert_allclose(load("out").negated(X), -scaled(X), rtol=1e-6)


STRUCTURED = """
import enum
from dataclasses import dataclass
from typing import Literal

class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1

@dataclass
class Gain:
    value: Annotated[og.Float, "feature"]

    def apply(self, x):
        return 123.0 * x * self.value

@og.op(examples=[{}])
def gained(
    x: Row,
    /,
    gain: Gain,
    limit: float = float("inf"),
    *,
    sign: og.Comptime[Sign] = Sign.PLUS,
    mode: og.Comptime[Literal["a", "b"]] = "a",
    dims: og.Comptime[tuple[int, ...] | None] = (1,),
) -> Row:
    r'''Holds */, {{ braces }}, {% tags %}, \\d and \"\"\"quotes\"\"\".

    And ends with one: "'''
    return og.minimum(sign.value * gain.apply(x), limit)
"""


def test_a_package_exports_the_classes_that_its_ops_take(opgen, write, load):
    opgen("generate", write(body=STRUCTURED), "-o", "out")
    edit("out")
    package = load("out")
    gain = package.Gain(np.ones(8, np.float32))
    assert package.gained(X, gain)[0, 0] == 321
    assert package.gained(X, gain, sign=package.Sign.MINUS)[0, 0] == -123

    class Gain(package.Gain):
        def apply(self, x):
            return 5 * x * self.value

    assert package.gained(X, Gain(gain.value))[0, 0] == 5


def test_type_checkers_see_the_signature_and_linters_accept_the_wrapper(opgen, write, python, scratch):
    opgen("generate", write(body=STRUCTURED), "-o", "out")
    assert "{{ braces }}, {% tags %}" in (scratch / "out/__init__.py").read_text()
    settings = ("--config", Path(__file__).parents[2] / "pyproject.toml", "--no-cache", "out/__init__.py")
    python("-m", "ruff", "check", *settings)
    python("-m", "ruff", "format", "--check", *settings)
    (scratch / "use.py").write_text(
        "from out import Gain, Sign, gained\n"
        "gained([1], Gain([1]), 2.0, sign=Sign.MINUS, mode='b', dims=None)\n"
        "gained([1], Gain([1]), mode='c')\n"
        "gained([1], Gain([1]), sing=Sign.MINUS)\n"
    )
    (scratch / "mypy.ini").write_text("[mypy]\nfollow_imports = silent\n[mypy-numpy.*,torch.*,jax.*,cupy.*,sympy.*,"
        "networkx.*,jinja2.*,autograd.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n")  # fmt: skip
    report = python("-m", "mypy", "use.py", status=1, MYPYPATH=Path(og.__file__).parents[1]).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["3", "4"]


def test_names_that_cpp_or_the_emitted_code_uses_are_harmless(opgen, write, load):
    body = """
    Axes = Annotated[og.Float, "... long"]

    @og.op(examples=[{"long": 8}])
    def switch(new: Axes, threadIdx: Axes, dnew: Axes, größe: float, double: int = 2) -> Axes:
        row = og.exp(new - threadIdx)
        load = og.sum(row * dnew, "long")
        NULL = row / (load * load + größe)
        return NULL * double
    """
    opgen("generate", write(body=body), "-o", "out")
    op = load("out").switch
    og.check(op)
    assert [kernel.backward for kernel in op.specialize().compile()] == [False, True]


def test_nvcc_or_else_nvrtc_compiles_a_file_as_it_stands(opgen, scratch):
    from opgen.runtime.cuda import nvrtc

    opgen("generate", "router_weights", "-o", "out")
    source = min(scratch.glob("out/*.cu"))
    text = source.read_text()
    assert all(word in text.partition(") {")[0] for word in ("router_weights", "logits", "ids", "threads"))
    if shutil.which("nvcc"):
        subprocess.run(["nvcc", "-arch=sm_90", "--cubin", source, "-o", "out.cubin"], check=True)
        cubin = (scratch / "out.cubin").read_bytes()
    else:
        header = (scratch / "out/opgen.cuh").read_text()
        cubin = nvrtc.compile_source(text.replace('#include "opgen.cuh"', header), "sm_90").cubin
    assert b"router_weights" in cubin


def test_output_is_the_same_across_hash_seeds_folders_and_options(write, python, contents, scratch):
    for seed, place in enumerate(("a", "b/deeper")):
        write(f"{place}/spec.py", STRUCTURED)
        words = ("generate", scratch / place / "spec.py", "route", "dense", "-o", f"out{seed}")
        python("-m", "opgen", *words, PYTHONHASHSEED=seed, OPGEN_CACHE_DIR=f"cache{seed}", OPGEN_BATCH_INVARIANT=seed)
    assert contents("out0") == contents("out1")
    assert not any(str(scratch).encode() in content for content in contents("out0").values())


def test_check_fails_if_the_package_is_stale_and_writes_nothing(opgen, write, contents):
    spec = write()
    assert "missing: " in opgen("generate", spec, "-o", "out", "--check", status=1).stdout
    assert not os.path.exists("out")
    opgen("generate", spec, "-o", "out", "center=true")
    opgen("generate", spec, "-o", "out", "center=true", "--check")
    assert "left over: out/scaled-" in opgen("generate", spec, "-o", "out", "--check", status=1).stdout
    source = edit("out", "*-center.cu")
    assert f"edited: {source}" in opgen("generate", spec, "-o", "out", "center=true", "--check", status=1).stdout
    before = contents("out")
    spec.write_text(spec.read_text().replace("123.0", "124.0"))
    assert "different: out/_specs/spec.py" in opgen("generate", spec, "-o", "out", "--check", status=1).stdout
    assert contents("out") == before


def test_regenerating_removes_only_its_own_files_and_keeps_edits(opgen, write, contents, load, scratch):
    spec = write()
    opgen("generate", spec, "-o", "out", "center=true")
    load("out").scaled(X)
    (scratch / "out/mine.cu").write_text("// mine")
    edited = edit("out", "*-no_center.cu").read_bytes()
    spec.write_text(spec.read_text().replace("123.0", "124.0"))
    assert "edited by hand" in opgen("generate", spec, "-o", "out").stderr
    opgen("generate", spec, "-o", "fresh")
    kept = {"mine.cu": b"// mine", "scaled-float32-feature8-no_center.cu.edited": edited}
    assert contents("out") == contents("fresh") | kept
    np.testing.assert_allclose(load("out").scaled(X[:, :5]), scaled(X[:, :5], 124), rtol=1e-6)


@pytest.mark.parametrize("name", ["__init__.py", "scaled-float32-feature8-no_center.cu", "opgen.json"])
def test_a_file_that_opgen_did_not_write_stops_it(opgen, write, contents, scratch, name):
    (scratch / "out").mkdir()
    (scratch / "out" / name).write_text("mine")
    assert name in opgen("generate", write(), "-o", "out", status=2).stderr
    assert contents("out") == {name: b"mine"}


def test_a_failed_run_leaves_the_old_package_whole(opgen, write, contents, monkeypatch):
    opgen("generate", write(), "-o", "out", "center=true")
    before = contents("out")
    write("broken.py", "@og.op\ndef broken(x: Row) -> Row:\n    return og.sum(x, 'nothing')")
    opgen("generate", "spec.py", "broken.py", "-o", "out", status=2)
    for method, failing in [("write_bytes", 2), *(("replace", number) for number in range(5))]:
        real, calls = getattr(Path, method), iter(range(100))

        def full_disk(path, *args, real=real, calls=calls, failing=failing):
            if "out" in path.parts and next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device", str(path))
            return real(path, *args)

        with monkeypatch.context() as patch:
            patch.setattr(Path, method, full_disk)
            assert "No space left" in opgen("generate", "spec.py", "-o", "out", "feature=5", status=2).stderr
        assert contents("out") == before


def test_an_op_without_sizes_is_exported_and_compiles_on_first_use(opgen, write, load, scratch):
    body = """
    @og.op
    def doubled(x: Row) -> Row:
        return 2 * x

    @og.op
    def total(x: Row) -> Annotated[og.Float, "..."]:
        return og.sum(x, "feature")
    """
    assert "total gets no .cu file" in opgen("generate", write(body=body).parent, "-o", "out").stderr
    assert [path.name for path in scratch.glob("out/*.cu")] == ["doubled-float32.cu"]
    assert load("out").total(X).tolist() == [36, 100]


def test_a_damaged_or_later_package_says_so(opgen, write, load, scratch):
    opgen("generate", write(), "-o", "out")
    source = edit("out")
    source.write_text(source.read_text().replace("321.0f", "oops"))
    with pytest.raises(og.BackendError, match=rf"{source.name}:\d+"):
        load("out").scaled(X)
    source.unlink()
    with pytest.raises(og.BackendError, match=r"no_center\.cu is missing"):
        load("out").scaled(X)
    manifest = scratch / "out/opgen.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(og.BackendError, match="Upgrade opgen"):
        load("out")


@pytest.mark.parametrize("backend", ["sim", "cuda"])
def test_a_released_package_still_runs_its_own_files(load, backend):
    """Never regenerate this package. Its .cu has 321 where its spec has 123, which tells which of them ran."""
    import cupy

    package = load(RELEASED)
    put, get = (cupy.asarray, cupy.asnumpy) if backend == "cuda" else (np.asarray, np.asarray)
    y, pullback = package.mixed.vjp(put(X), package.Gain(put(X[0])), 0.5, sign=package.Sign.MINUS)
    gradients = pullback(put(np.ones(2, np.float32)))
    np.testing.assert_allclose(get(y), 0.5 - 321 * X @ X[0], rtol=1e-6)
    np.testing.assert_allclose(get(gradients["x"]), -321 * X[[0, 0]], rtol=1e-6)
    np.testing.assert_allclose(get(gradients["gain"].value), -321 * X.sum(0), rtol=1e-6)
    np.testing.assert_allclose(get(package.mixed(put(X), package.Gain(put(X[0])))), 123 * X @ X[0], rtol=1e-6)

    rng = np.random.default_rng(0)
    table, weight, ids = rng.random((2000, 8), np.float32), rng.random((5, 8), np.float32), np.array([7, 3, 7])
    y, pullback = package.looked_up.vjp(put(table), put(ids), put(weight))
    np.testing.assert_allclose(get(y), 321 * table[ids] @ weight.T, rtol=1e-5)
    dtable = get(pullback(put(np.ones((3, 5), np.float32)))["table"])
    np.testing.assert_allclose(dtable, 321 * np.outer(np.bincount(ids, minlength=2000), weight.sum(0)), rtol=1e-5)

    x, weight = rng.random((1, 2, 384), np.float32), rng.random((384, 384), np.float32) / 384
    first = np.tanh(x[0, 0])
    wanted = 321 * np.array([[first, np.tanh(x[0, 1] + weight @ first)]])
    np.testing.assert_allclose(get(package.recurrence(put(x), put(weight))), wanted, rtol=1e-5)


def test_a_released_package_that_joins_rows_still_runs_its_own_files(load):
    """Never regenerate this one either. It has 321 for 123 too."""
    x = np.arange(9009, dtype=np.float32).reshape(9, 1001) % 7
    y, pullback = load(RELEASED.with_name("format_3")).product.vjp(x)
    np.testing.assert_array_equal([y, pullback(x)["x"]], [321 * x * x, 642 * x * x])


def test_the_library_exports_its_ops_and_shares_its_structures_with_the_specs():
    import opgen.generated as library
    from opgen.specs import dense, recurrent

    names = """router_weights route softmax log_softmax logsumexp cross_entropy rms_norm layer_norm add_rms_norm glu
    rope dropout alpha_dropout rnn gru lstm sequence_mask sequence_reverse sequence_last linear_scan dense"""
    assert set(library.__all__) >= {*names.split(), "RNNWeights", "LowRank", "SumMatrix"}
    assert (library.LowRank, library.RNNWeights) == (dense.LowRank, recurrent.RNNWeights)
    for name in names.split():
        op = getattr(library, name)
        files = {op.specialize(**example)._function.filename for example in op.examples}
        assert len(files) == len(op.examples) > 0
        assert {Path(file).parent for file in files} == {Path(library.__file__).parent}, name


def test_a_package_cannot_go_into_the_folder_of_its_specs(write, opgen, contents, scratch):
    write()
    before = contents(scratch)
    assert "holds the specs" in opgen("generate", "spec.py", "-o", ".", status=2).output
    assert contents(scratch) == before
