"""Scopes in asyncio tasks, and ops in a forked child."""

import asyncio
import subprocess
import sys

import numpy as np

import opgen as og
from opgen import options
from opgen.specs.dropout import dropout


def test_each_task_has_its_own_scopes_and_passes_them_on():
    x = np.ones(64)

    async def child():
        return dropout(x), options.current().batch_invariant

    async def task(seed):
        with og.rng(seed), og.config(batch_invariant=seed == 1):
            await asyncio.sleep(0)
            return await asyncio.create_task(child())

    async def together():
        return await asyncio.gather(task(1), task(2))

    with og.config(backend="reference"):
        before = options.current()
        for seed, (y, invariant) in enumerate(asyncio.run(together()), 1):
            assert np.array_equal(y, dropout(x, key=og.Generator(seed))) and invariant == (seed == 1)
        assert options.current() is before


FORKS = """
import os, signal, sys, threading, time
from typing import Annotated
import numpy as np
import opgen as og

Flat = Annotated[og.Float, "..."]
inside, forked, parent = threading.Event(), threading.Event(), os.getpid()

def while_tracing():
    if os.getpid() == parent:
        inside.set()
        forked.wait()

def while_importing():
    import slow

for pause in (while_tracing, while_importing):
    @og.op
    def double(x: Flat) -> Flat:
        pause()
        return 2 * x

    inside.clear()
    thread = threading.Thread(target=double, args=[np.ones(1)])
    thread.start()
    inside.wait()
    if os.fork() == 0:
        signal.alarm(60)
        print(*double(np.ones(1)), flush=True)
        os._exit(0)
    forked.set()
    os.wait()
    thread.join()
"""


def test_a_child_can_call_an_op_that_another_thread_was_tracing(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import __main__, time\n__main__.inside.set()\ntime.sleep(0.3)")
    monkeypatch.setenv("OPGEN_BACKEND", "reference")
    done = subprocess.run([sys.executable, "-c", FORKS], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["2.0", "2.0"], done.stderr
