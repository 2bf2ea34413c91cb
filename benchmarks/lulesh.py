"""LULESH's time for each zone and cycle, without compilation, checked against the official code."""

import argparse
import statistics

from relalg import Store
from relalg.demos import lulesh_blast as lulesh

# Cycles and origin energy, from LLNL's LULESH 2.0.
OFFICIAL = {
    5: (72, 7.853665e3),
    10: (231, 2.720531e4),
    20: (575, 9.668856e4),
    30: (932, 2.025075e5),
    45: (1477, 4.234875e5),
    50: (1662, 5.124778e5),
}


def measure(size, threads):
    store = Store(threads=threads)
    blast = lulesh.Blast(store, size)
    blast.advance(0)
    seconds = blast.advance()
    cycles, energy = store[lulesh.cycles], store[lulesh.Zones.energy][0]
    if cycles != OFFICIAL[size][0] or not abs(energy / OFFICIAL[size][1] - 1) < 1e-6:
        raise SystemExit(f"size {size} gave {cycles} and {energy:.6e}, not {OFFICIAL[size]}")
    return 1e6 * seconds / (size**3 * cycles)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", choices=OFFICIAL, default=(5, 10, 30))
    parser.add_argument("--threads", type=int, nargs="+", default=(1, 2))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if min(args.repeats, *args.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")
    print("| size | threads | cycles | µs per zone and cycle: median | least | most |")
    print("|---:|---:|---:|---:|---:|---:|")
    for size in args.sizes:
        for threads in args.threads:
            times = [measure(size, threads) for _ in range(args.repeats)]
            print(
                f"| {size} | {threads} | {OFFICIAL[size][0]} | {statistics.median(times):.3f} "
                f"| {min(times):.3f} | {max(times):.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
