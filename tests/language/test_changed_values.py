"""A call computes from the present value of everything that its spec reads."""

import collections
import contextvars
import dataclasses
import enum
import functools
import os
import sys
import textwrap
import threading
import types
from typing import Annotated, NamedTuple

import numpy as np
import pytest

import opgen as og

Flat = Annotated[og.Float, "..."]
ONE = np.ones(1)


@pytest.fixture(autouse=True)
def reference():
    with og.config(backend="reference"):
        yield


def module(text, name="scratch"):
    made = types.ModuleType(name)
    libraries = (collections, contextvars, dataclasses, enum, functools, os, threading, types)
    vars(made).update({library.__name__: library for library in libraries}, og=og, np=np, Flat=Flat)
    exec(textwrap.dedent(text), vars(made))
    return made


# What the module defines, an expression that is 2, and a statement that makes it 3.
CHANGES = {
    "global": ("G = 2", "G", "G = 3"),
    "helper's global": ("G = 2\ndef f(): return G", "f()", "G = 3"),
    "redefined helper": ("def f(): return 2", "f()", "def f(): return 3"),
    "reloaded code": ("def f(): return 2", "f()", "f.__code__ = (lambda: 3).__code__"),
    "shadowed builtin": ("", "abs(-2)", "abs = lambda _: 3"),
    "inlined op": ("G = 2\n@og.op\ndef f(x: Flat) -> Flat: return x * G", "f(x)", "G = 3"),
    "custom gradient": ("G = 2\n@og.custom_gradient\ndef f(x): return x * G, lambda dy: (dy,)", "f(x)", "G = 3"),
    "closure": ("def make(g): return lambda: g\nf = make(2)", "f()", "f.__closure__[0].cell_contents = 3"),
    "comprehension": ("G = 1", "sum([G + i * 0 for i in range(2)])", "G = 1.5"),
    "module": ("m = types.ModuleType('m')\nm.g = 2", "m.g", "m.g = 3"),
    "module passed on": ("m = types.ModuleType('m')\nm.g = 2\nf = lambda c: c.g", "f(m)", "m.g = 3"),
    "namespace": ("c = types.SimpleNamespace(a=types.SimpleNamespace(g=2))", "c.a.g", "c.a.g = 3"),
    "alias": ("c = types.SimpleNamespace(g=2)", "(alias := c).g", "c.g = 3"),
    "either object": ("a, b = [types.SimpleNamespace(g=2) for _ in 'ab']", "(a if x.axes else b).g", "a.g = 3"),
    "getattr": ("c = types.SimpleNamespace(g1=2)", "getattr(c, f'g{len(x.axes)}')", "c.g1 = 3"),
    "new attribute": ("c = types.SimpleNamespace()", "getattr(c, 'g', 2)", "c.g = 3"),
    "cached object": ("f = functools.cache(lambda: types.SimpleNamespace(g=2))", "f().g", "f().g = 3"),
    "cached dict": ("f = functools.lru_cache(lambda key: {'g': 2})", "f(0)['g']", "f(0)['g'] = 3"),
    "new thread-local": ("c = threading.local()", "getattr(c, 'g', 2)", "c.g = 3"),
    "weak reference": ("import weakref\nclass C: g = 2\nc = C()\nr = weakref.ref(c)", "r().g", "c.g = 3"),
    "shared value": ("import multiprocessing\nv = multiprocessing.Value('i', 2)", "v.value", "v.value = 3"),
    "vars": ("c = types.SimpleNamespace(g=2)", "sum(vars(c).values())", "c.h = 1"),
    "globals": ("G = 2", "globals()['G']", "G = 3"),
    "class attribute": ("class C: g = 2", "C.g", "C.g = 3"),
    "inherited": ("class B: g = 2\nclass C(B): pass", "C.g", "C.g = 3"),
    "shadowed class attribute": ("class C: g = 2\nc = C()", "c.g", "c.g = 3"),
    "property": ("class C:\n g = property(lambda s: s._g)\nc = C()\nc._g = 2", "c.g", "c._g = 3"),
    "method": ("class C:\n def f(s): return s.g\nc = C()\nc.g = 2", "c.f()", "c.g = 3"),
    "replaced method": ("class C:\n def f(s): return 2\nc = C()", "c.f()", "C.f = lambda s: 3"),
    "bound method": ("class C:\n def f(s): return s.g\nc = C()\nc.g = 2\nf = c.f", "f()", "c.g = 3"),
    "class method": ("class C:\n g = 2\n f = classmethod(lambda c: c.g)", "C.f()", "C.g = 3"),
    "constructor": ("G = 2\nclass C:\n def __init__(s): s.g = G", "C().g", "G = 3"),
    "slots": ("class C: __slots__ = ('g',)\nc = C()\nc.g = 2", "c.g", "c.g = 3"),
    "__getattr__": ("class C(dict): __getattr__ = dict.__getitem__\nc = C(g=2)", "c.g", "c['g'] = 3"),
    "dict item": ("d = {'a': {'g': 2}}", "d['a']['g']", "d['a']['g'] = 3"),
    "dict.get": ("d = {}", "d.get('g', 2)", "d['g'] = 3"),
    "bound dict.get": ("d = {0: 2}\nf = d.get", "f(0)", "d[0] = 3"),
    "dict's order": ("d = {2: 0, 3: 0}", "next(iter(d))", "d[2] = d.pop(2)"),
    "list item": ("a = [0, 2]", "a[-1]", "a.append(3)"),
    "list in a tuple": ("a = ([2],)", "sum(map(sum, a))", "a[0].append(1)"),
    "set": ("s = {2}", "max(s)", "s.add(3)"),
    "chain map": ("d = {'g': 2}\nc = collections.ChainMap(d)", "c['g']", "d['g'] = 3"),
    "array": ("a = np.ones(2)", "float(a.sum())", "a[1] = 2"),
    "array item": ("a = np.full(2, 2.0)", "float(a[1])", "a[1] = 3"),
    "mutable default": ("def f(a=[2]): return a[0]", "f()", "f.__defaults__[0][0] = 3"),
    "keyword default": ("def f(*, g=2): return g", "f()", "f.__kwdefaults__['g'] = 3"),
    "function attribute": ("def f(): return f.g\nf.g = 2", "f()", "f.g = 3"),
    "partial": ("f = functools.partial(lambda g: g, g=2)", "f()", "f.keywords['g'] = 3"),
    "dispatch": ("f = functools.singledispatch(lambda _: 2)", "f(0)", "f.register(int, lambda _: 3)"),
    "enum's method": ("G = 2\nclass E(enum.Enum):\n A = 0\n def f(s): return G", "E.A.f()", "G = 3"),
    "context variable": ("v = contextvars.ContextVar('v', default=2)", "v.get()", "v.set(3)"),
    "thread local": ("t = threading.local()\nt.g = 2", "t.g", "t.g = 3"),
    "event": ("e = threading.Event()", "(2 + e.is_set())", "e.set()"),
    "environ": ("", "int(os.environ['SOME_GAIN'])", "os.environ['SOME_GAIN'] = '3'"),
    "getenv": ("", "int(os.getenv('SOME_GAIN'))", "os.environ['SOME_GAIN'] = '3'"),
    "tensor": ("import torch\nt = torch.tensor(2.0)", "t.item()", "t.data.fill_(3)"),
    "torch module": ("import torch\nm = torch.nn.Sequential(torch.nn.Dropout(1.0))", "2 / m[0].p", "m[0].p = 2 / 3"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen_and_only_a_change_traces_again(case, monkeypatch):
    monkeypatch.setenv("SOME_GAIN", "2")
    setup, expression, change = CHANGES[case]
    made = module(f"{setup}\nruns = []\n@og.op\ndef op(x: Flat) -> Flat:\n runs.append(0)\n return x * {expression}")
    assert [made.op(ONE)[0] for _ in range(3)] == [2, 2, 2] and len(made.runs) == 1
    exec(change, vars(made))
    assert [made.op(ONE)[0] for _ in range(3)] == [3, 3, 3] and len(made.runs) == 2


# What the module defines, an expression that no call could watch, and the words that refuse it.
UNWATCHED = [
    ("", "np.random.rand()", "numpy's RandomState"),
    ("rng = np.random.default_rng(0)\ndef f(): return rng.normal()", "f()", "numpy's Generator"),
    ("import random", "(random.uniform(0, 1) < 0.5)", "random's Random"),
    ("import torch", "torch.randn(()).item()", "torch's Generator"),
    ("", "np.random.default_rng().random()", "the system's randomness"),
    ("from time import perf_counter", "perf_counter()", "the clock through perf_counter"),
    ("from datetime import datetime", "datetime.now().second", "the clock through datetime.now"),
    ("from pathlib import Path", "len(Path(os.devnull).read_text())", "a file through open"),
    ("def f():\n try: return len(open(os.devnull).read())\n except Exception: return 1", "f()", "a file"),
    ("import torch", "torch.is_grad_enabled()", "PyTorch's mode"),
]


@pytest.mark.parametrize(("setup", "expression", "words"), UNWATCHED)
def test_what_no_call_can_watch_is_refused_by_name(setup, expression, words):
    made = module(f"{setup}\n@og.op\ndef op(x: Flat) -> Flat: return x * {expression}")
    for _ in range(2):
        with pytest.raises(og.SpecError, match=words):
            made.op(ONE)
    assert sys.getprofile() is None


def test_a_spec_may_log_import_and_draw_from_a_generator_of_its_own(tmp_path, monkeypatch, caplog):
    (tmp_path / "late_table.py").write_text("with open(__file__) as file: GAIN = len(file.readlines())")
    monkeypatch.syspath_prepend(tmp_path)
    made = module("""
    import logging
    @og.op
    def op(x: Flat) -> Flat:
        from late_table import GAIN
        logging.getLogger().warning("traced")
        return x * GAIN * np.random.default_rng(0).random() if GAIN else x * np.random.rand()
    """)
    assert made.op(ONE) == np.random.default_rng(0).random() and "traced" in caplog.text
    del sys.modules["late_table"]


def test_a_module_that_the_spec_imports_itself_is_watched(monkeypatch):
    monkeypatch.setitem(sys.modules, "late_settings", settings := module("GAIN = 2", "late_settings"))

    @og.op
    def amplify(x: Flat) -> Flat:
        from late_settings import GAIN

        return x * GAIN

    assert amplify(ONE) == 2
    settings.GAIN = 3
    assert amplify(ONE) == 3


def test_every_way_to_call_sees_a_change_once_it_is_warm():
    gain = 2.0

    @og.op
    def amplify(x: Flat) -> Flat:
        return x * gain

    with og.config(backend="sim"):
        for gain in (2.0, 3.0, 2.0):
            for _ in range(3):
                assert amplify.vjp(ONE)[1](ONE)["x"] == amplify(ONE) == amplify.into(np.empty(1))(ONE) == gain
            assert amplify.jvp(ONE, tangents={"x": ONE})[1] == gain
            assert f"{gain}" in amplify.specialize().source


def test_a_pullback_keeps_the_values_of_its_forward():
    gain = 2.0
    amplify = og.op(module("def spec(x: Flat) -> Flat: return x * get()").spec)
    amplify.__wrapped__.__globals__["get"] = lambda: gain
    _, pullback = amplify.vjp(ONE)
    gain = 3.0
    assert amplify(ONE) == 3 and pullback(ONE)["x"] == 2


def test_values_that_are_equal_but_act_differently_are_told_apart():
    made = module(
        "G = 0.0\n@og.op\ndef op(x: Flat) -> Flat: return x * np.copysign(1 + isinstance(G, float), G).item()"
    )
    for made.G, wanted in [(0.0, 2), (-0.0, -2), (0, 1)]:
        assert made.op(ONE) == wanted


def test_no_new_trace_for_an_equal_value_an_earlier_one_or_one_that_is_not_read():
    made = module("""
    c, d, runs = types.SimpleNamespace(g=2.0, step=0), {"g": 1.0, "step": 0}, 0
    @og.op
    def op(x: Flat) -> Flat:
        global runs
        runs += 1
        return x * c.g * d["g"] * d.get("g")
    """)
    for step in range(6):
        made.c.g, made.c.step, made.d["step"] = float("2"), step, step
        assert made.op(ONE) == made.op(ONE.astype(np.float32)) == 2
    assert made.runs == 2
    toggled = module("G, runs = 0, []\n@og.op\ndef op(x: Flat) -> Flat:\n runs.append(0)\n return x * G")
    for toggled.G in (2, 3) * 10:
        assert toggled.op(ONE) == toggled.G
    assert len(toggled.runs) == 2


def test_a_change_by_another_thread_during_a_trace_is_seen():
    made = module("G = 2\n@og.op\ndef op(x: Flat) -> Flat:\n y = x * G\n barrier.wait()\n barrier.wait()\n return y")
    made.barrier = threading.Barrier(2)
    tracing = threading.Thread(target=made.op.specialize)
    tracing.start()
    made.barrier.wait()
    made.G = 3
    made.barrier.wait()
    tracing.join()
    made.barrier._parties = 1
    assert made.op(ONE.astype(np.float32)) == 3


@dataclasses.dataclass
class Layer:
    weight: Flat
    alpha: float = 1.0
    function: object = None
    sign = 1

    def __post_init__(self):
        self.doubled, self.history = 2 * self.alpha, []

    @property
    def factor(self):
        return self.sign * self.doubled + sum(self.history)

    def apply(self, x):
        y = x * self.weight * self.factor
        return self.function(y) if self.function else y


@og.op
def applied(x: Flat, layer: Layer) -> Flat:
    return layer.apply(x)


def test_attributes_that_are_no_fields(monkeypatch):
    layer = Layer(ONE)
    assert [applied(ONE, each)[0] for each in (layer, Layer(ONE, 4.0), layer)] == [2, 8, 2]
    layer.history.append(10)
    assert applied(ONE, layer) == 12
    layer.sign = -1
    assert applied(ONE, layer) == 8 and applied(ONE, Layer(ONE)) == 2
    monkeypatch.setattr(Layer, "sign", 5)
    assert applied(ONE, Layer(ONE)) == 10 and applied(ONE, layer) == 8


def test_an_attribute_that_is_not_read_is_not_in_the_signature():
    runs = []

    @og.op
    def counted(x: Flat, layer: Layer) -> Flat:
        runs.append(0)
        return layer.apply(x)

    for step in range(4):
        layer = Layer(ONE * step)
        layer.calls, layer.buffer = step, np.zeros(step)
        assert counted(ONE, layer) == 2 * step
    assert len(runs) == 1


def test_the_state_of_a_callable_in_a_field():
    class Gain:
        def __call__(self, x):
            return x * self.steps[-1]

    gain, shift = Gain(), 0
    gain.steps = [1]
    layers = [Layer(ONE, 0.5, function) for function in (gain, gain.__call__, lambda x: gain(x) + shift)]
    for _ in range(2):
        assert [applied(ONE, layer)[0] for layer in layers] == [gain.steps[-1]] * 2 + [gain.steps[-1] + shift]
        gain.steps.append(7)
        shift = 1


def test_objects_as_flags():
    class Pair(NamedTuple):
        low: int
        high: int

    @dataclasses.dataclass(frozen=True)
    class Settings:
        high: int = dataclasses.field(compare=False)

    class Box:
        def __init__(self, high):
            self.high = high

    @og.op
    def highest(x: Flat, flags: og.Comptime[tuple]) -> Flat:
        return x * flags[0].high

    first, second = Pair(0, 2), collections.namedtuple("Pair", "low high")(0, 2)
    type(second).high = 9
    for make in (Settings, Box):  # a new Box takes the address of the last
        assert [highest(ONE, (make(high),))[0] for high in range(6)] == list(range(6))
    assert [highest(ONE, (pair,))[0] for pair in (first, second)] == [2, 9]
    box = Box(1)
    for box.high in (1, 2):
        assert highest(ONE, (box,)) == box.high


def test_a_dict_keeps_its_order_and_its_kind_of_key():
    @og.op
    def digits(parts: dict[object, Flat]) -> Flat:
        (key, first), (_, second) = parts.items()
        return 10 * first + second + 100 * isinstance(key, bool)

    for parts, wanted in [({0: ONE, 1: 2 * ONE}, 12), ({1: 2 * ONE, 0: ONE}, 21), ({False: ONE, 1: 2 * ONE}, 112)]:
        y, pullback = digits.vjp(parts)
        assert y == wanted and [pullback(ONE)["parts"][key] for key in parts] == [10, 1]


def test_pytorchs_default_dtype_is_followed():
    import torch

    @og.op
    def size(x: Flat) -> Flat:
        return x * torch.finfo(torch.get_default_dtype()).bits

    try:
        assert size(ONE) == 32
        torch.set_default_dtype(torch.float64)
        assert size(ONE) == 64
    finally:
        torch.set_default_dtype(torch.float32)
