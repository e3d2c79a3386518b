"""Times one case of suite.py on the GPU, for gpu_check.py: a device copy, opgen and its estimate, and each peer.

Each result is a line of its own, so that a crash or a deadline loses only what comes after it.
"""

import argparse
import json
import re
import sys
import traceback
from collections.abc import Mapping, Sequence

import peers
import suite

from opgen.bench import contenders, static, timing
from opgen.inspection.cost import seconds_of


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", help='as in "rms_norm 4096 bfloat16"')
    parser.add_argument("--rehearse", action="store_true", help="for the stand-in: few rows, and no peers")
    options = parser.parse_args(arguments)
    (entry,) = suite.select([f"^{re.escape(options.case)}$"])
    case = entry.case(8 if options.rehearse else None)
    stopwatch = timing.Stopwatch(1 if options.rehearse else timing.REPEATS)

    def show(contender: str, seconds: Mapping[str, float]) -> None:
        for direction, time in seconds.items():
            print("TIME", json.dumps([f"{entry} {direction}", contender, time]))

    contenders.check(case, stopwatch.device)
    show("copy", {way: stopwatch.copy_seconds(ideal // 2) for way, (_, ideal) in static.rehearse(case).items()})
    arrays = case.arrays()
    own = contenders.own(case, *arrays, stopwatch.device)
    expected, failed = own.results(), False
    show("opgen", own.seconds(stopwatch))
    show("estimate", {way: seconds_of(steps) for way, steps in case.estimated().items()})
    if options.rehearse:
        print("SKIPPED the peers: the stand-in runs only opgen's kernels")
        return
    for name, build in peers.of(entry.name).items():
        try:
            peer = build(case, *arrays, stopwatch.device)
            peers.compare(case, peer.results(), expected)
            show(name, peer.seconds(stopwatch))
        except (ModuleNotFoundError, peers.NoDeviceError) as error:
            print(f"SKIPPED {name}: {error}")
        except Exception as error:  # the other peers are still wanted
            traceback.print_exc()
            print(f"FAILED {name}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
