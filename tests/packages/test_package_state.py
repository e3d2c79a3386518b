"""A package runs a kernel only with the values that it was made from, and survives an interrupted `opgen generate`."""

import itertools
import json
import os
import shutil
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import opgen as og

X = np.ones((2, 8), np.float32)

GAINED = """
import outside

def lifted(x):
    return x * outside.GAIN

@og.op(examples=[{}])
def gained(x: Row) -> Row:
    return 123.0 * og.relu(lifted(x))
"""


def edit(folder):
    """Afterwards a result with 321 in it comes from a shipped file, and one with 123 from the spec."""
    for source in Path(folder).glob("*.cu"):
        source.write_text(source.read_text().replace("123.0f", "321.0f"))


@pytest.fixture
def outside(monkeypatch):
    """A module that a spec imports, and that its package does not copy."""
    monkeypatch.setitem(sys.modules, "outside", module := types.ModuleType("outside"))
    module.GAIN = 2.0
    return module


def test_a_file_runs_only_while_the_spec_reads_the_same_values(opgen, write, load, outside):
    opgen("generate", write(body=GAINED), "-o", "out")
    edit("out")
    op = load("out").gained
    for outside.GAIN, wanted in [(2.0, 642), (3.0, 369), (2.0, 642)]:
        assert op(X)[0, 0] == load("out").gained(X)[0, 0] == wanted


def test_a_release_that_expands_a_word_differently_still_runs_an_edited_file(opgen, write, load, outside, monkeypatch):
    opgen("generate", write(body=GAINED), "-o", "out")
    edit("out")
    monkeypatch.setattr(og, "relu", lambda x: (x + abs(x)) / 2)
    copy = Path("out/_specs/spec.py")
    copy.write_text(copy.read_text().replace("def lifted(x):", '# A remark.\ndef lifted(x):\n    """Scaled."""'))
    assert load("out").gained(X)[0, 0] == 642
    outside.GAIN = 3.0
    assert load("out").gained(X)[0, 0] == 369
    outside.GAIN = 2.0
    copy.write_text(copy.read_text().replace("x * outside.GAIN", "x + x * outside.GAIN"))
    assert load("out").gained(X)[0, 0] == 369


def test_closures_of_one_name_get_a_file_each_and_serve_no_other(opgen, write, load):
    body = """
    from typing import Callable, NamedTuple

    class Unit(NamedTuple):
        gain: Row
        activation: Callable

    def times(factor):
        return lambda x: x * factor

    @og.op(examples=[{"unit": Unit("float32", times(factor))} for factor in (2.0, 3.0)])
    def fire(x: Row, unit: Unit) -> Row:
        return 123.0 * og.relu(unit.activation(x * unit.gain))
    """
    opgen("generate", write(body=body), "-o", "out")
    edit("out")
    package = load("out")
    times = sys.modules[package.Unit.__module__].times
    assert [package.fire(X, package.Unit(X, times(factor)))[0, 0] for factor in (2.0, 3.0, 4.0)] == [642, 963, 492]


def test_an_imported_package_takes_no_file_of_a_later_run(opgen, write, load, outside):
    opgen("generate", write(body=GAINED), "-o", "out")
    op = load("out").gained
    opgen("generate", write(body=GAINED.replace("123.0", "5.0")), "-o", "out")
    assert [op(X)[0, 0], load("out").gained(X)[0, 0]] == [246, 10]


def at_each_move(monkeypatch, action):
    real, moves = Path.replace, itertools.count()

    def replace(path, target):
        if "out" in Path(target).parts:
            action(next(moves))
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_until_the_package_is_whole(opgen, write, contents, monkeypatch, number):
    opgen("generate", write(), "-o", "fresh", "center=true")
    opgen("generate", "spec.py", "-o", "out")
    seen = []
    at_each_move(monkeypatch, lambda move: move == 1 and os.kill(os.getpid(), number))
    earlier = signal.signal(number, lambda *_: seen.append(contents("out")))
    try:
        opgen("generate", "spec.py", "-o", "out", "center=true")
    finally:
        signal.signal(number, earlier)
    assert seen == [contents("fresh")]


def test_a_killed_run_never_leaves_a_mixed_package_and_the_next_mends_it(
    opgen, write, load, contents, outside, monkeypatch
):
    opgen("generate", write(body=GAINED), "-o", "out")
    edit("out")
    (source,) = Path("out").glob("*.cu")
    kept = {f"{source.name}.edited": source.read_bytes()}
    opgen("generate", write(body=GAINED.replace("123.0", "5.0")), "-o", "fresh")
    with monkeypatch.context() as patch:
        at_each_move(patch, lambda move: shutil.copytree("out", f"killed{move}"))
        opgen("generate", "spec.py", "-o", "out")
    untouched, *mixed = sorted(Path().glob("killed*"))
    assert load(untouched).gained(X)[0, 0] == 642 and len(mixed) > 4
    for folder in mixed:
        with pytest.raises(og.BackendError, match="did not finish"):
            load(folder)
    for folder in (untouched, *mixed):
        opgen("generate", "spec.py", "-o", folder)
        assert contents(folder) == contents("fresh") | kept


def test_a_package_with_no_fingerprints_runs_as_shipped(opgen, write, load, outside):
    opgen("generate", write(body=GAINED), "-o", "out")
    manifest = json.loads(Path("out/opgen.json").read_text())
    for kernel in manifest["ops"]["gained"]["kernels"]:
        del kernel["values"], kernel["graph"]
    Path("out/opgen.json").write_text(json.dumps(manifest | {"format": 1}))
    outside.GAIN = 3.0
    assert load("out").gained(X)[0, 0] == 246
