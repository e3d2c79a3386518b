"""The generated router beside a plain kernel with a warp per token: instructions, and on a GPU times with PyTorch's.

The logits are bfloat16, the ids int32, and the weights a softmax. Both kernels are checked first.
"""

import peers
import plain_router
import run
import suite
import tables

from opgen.bench import contenders, records, timing

ENTRIES = suite.select([r"^router_weights \d+ bfloat16"])


def check_plain(entry: suite.Entry) -> None:
    """In the simulator, on tokens that leave the last block short."""
    case = entry.case(37)
    arrays = case.arrays()
    plain, own = (build(case, *arrays, None).results() for build in (plain_router.contender, contenders.own))
    peers.compare(case, plain, own)


def main() -> None:
    device, skipped = timing.device_name(), set()
    stopwatch = timing.Stopwatch() if device else None
    for entry in ENTRIES:
        check_plain(entry)
    measured = [record for entry in ENTRIES for record in run.measure(entry, stopwatch, skipped)]
    report = records.report(measured, device, stopwatch.copy_bandwidth() if stopwatch else None)
    sections = tables.of_kernels(report | {"skipped": sorted(skipped)})
    print("Warp-instructions per token for sm_90, forward / backward. The peer is the plain kernel.\n")
    print(sections["kernels"], sections["times"] if device else "There is no GPU, so nothing is timed.", sep="\n\n")


if __name__ == "__main__":
    main()
