"""Runs the fuzzer on the seeds FIRST to FIRST + COUNT, and prints each spec that fails."""

import random
import sys
import traceback
import warnings
from pathlib import Path

from opgen.runtime import nvrtc

sys.path[0] = str(Path(__file__).parent.parent)

from fuzz.trial import try_spec  # noqa: E402

nvrtc.FLAGS += ("--Ofast-compile=max",)  # each text must compile, and optimizing it would take half of the time
warnings.simplefilter("ignore")
first, count = map(int, sys.argv[1:3])
failures = 0
for seed in range(first, first + count):
    notes = []
    try:
        try_spec(random.Random(seed), notes.append)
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
