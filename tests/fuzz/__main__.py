"""Runs the fuzzer on the seeds FIRST to FIRST + COUNT, and prints each spec that fails.

With --ptx after the two numbers, the kernels run as the PTX that NVRTC makes of them. With --products, each spec has a
large intermediate, and runs with a tiny workspace. With --small, it takes the first COUNT seeds whose arrays are small.
"""

import contextlib
import random
import sys
import traceback
import warnings
from pathlib import Path

from opgen.runtime.cuda import nvrtc

sys.path[0] = str(Path(__file__).parent.parent)

import ptx  # noqa: E402
from fuzz.trial import small_seeds, try_spec  # noqa: E402

through_ptx = "--ptx" in sys.argv[3:]
if not through_ptx:
    nvrtc.FLAGS += ("--Ofast-compile=max",)  # each text must compile, and optimizing it would take half of the time
warnings.simplefilter("ignore")
first, count = map(int, sys.argv[1:3])
failures = 0
products = "--products" in sys.argv[3:]
for seed in small_seeds(first, count, products) if "--small" in sys.argv[3:] else range(first, first + count):
    notes = []
    try:
        with ptx.executing() if through_ptx else contextlib.nullcontext():
            try_spec(random.Random(seed), notes.append, products=products)
    except Exception:
        failures += 1
        print(
            f"seed {seed} fails:",
            notes[0].partition("@og.op")[2] if notes else "",
            traceback.format_exc(-3),
            flush=True,
        )
print(f"{failures} of {count} specs fail, from seed {first}")
sys.exit(failures > 0)
