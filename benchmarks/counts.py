"""Prints the library's static figures for sm_90, a line as soon as it is known. Needs no GPU.

python benchmarks/counts.py                                  # every case
python benchmarks/counts.py "^rms_norm 4096 bf" glu --opcodes  # those that match, with each kernel's opcodes
"""

import argparse

import suite

from opgen.bench import records, static

_LINE = "{:<32} {:<8} {:>8} {:>9} {:>6} {:>10} {:>8} {:>7} {:>7} {:>7}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", help='regular expressions to find in "op shape dtype"')
    parser.add_argument("--opcodes", action="store_true", help="list each kernel's warp-instructions per row")
    parser.add_argument("--no-traffic", action="store_true", help="leave out the simulator, which is the slow part")
    options = parser.parse_args()
    titles = ("launches", "registers", "spills", "instr/row", "per byte", "traffic", "128-bit", "sectors")
    print(_LINE.format("case", "", *titles))
    for entry in suite.select(options.patterns):
        case = entry.case()
        for direction, found in static.measure(case, not options.no_traffic).items():
            per_row = None if found.instructions is None else found.instructions / case.rows
            values = (per_row, found.per_byte, found.over_ideal, found.wide_share, found.sector_use)
            numbers = map(
                records.number, values, (",.2f" if (per_row or 0) < 100 else ",.0f", ".3f", ".3f", ".0%", ".0%")
            )
            resources = (found.launches, found.registers, found.spill_bytes)
            print(_LINE.format(str(entry), direction, *resources, *numbers), flush=True)
            for kernel in found.kernels if options.opcodes else ():
                opcodes = (f"{name} {times / case.rows:.3g}" for name, times in (kernel.opcodes or {}).items())
                print(f"    {kernel.name}, {kernel.blocks} x {kernel.threads}, {kernel.registers} registers:", *opcodes)


if __name__ == "__main__":
    main()
