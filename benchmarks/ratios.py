"""Print the results of `run.py --json FILE` as a table of ratios: ratios.py FILE."""

import json
import statistics
import sys
from pathlib import Path

PEERS = ("numba", "taichi", "warp")
NOT_IN_THE_MEAN = ("spheres", "launch")


def fastest(variants):
    """A wrong result has no time."""
    good = variants and all(row["ok"] for row in variants.values())
    return min(row["ms"] for row in variants.values()) if good else None


def main(path):
    print("| case | relalg, ms | fastest Python peer, ms | times that peer | C, ms | times the C |")
    print("|---|---:|---:|---:|---:|---:|")
    ratios = []
    for case, impls in json.loads(Path(path).read_text()).items():
        times = {impl: ms for impl, variants in impls.items() if (ms := fastest(variants))}
        ours, peer = times["relalg"], min((p for p in PEERS if p in times), key=times.get)
        c = f"{times['c']:.3g} | {times['c'] / ours:.1f}" if "c" in times else "- | -"
        best = f"{peer} {times[peer]:.3g} | {times[peer] / ours:.1f}"
        print(f"| {case} | {ours:.3g} | {best} | {c} |")
        if case not in NOT_IN_THE_MEAN:
            ratios.append(times[peer] / ours)
    if ratios:
        print(f"\nGeometric mean of {len(ratios)} cases: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
