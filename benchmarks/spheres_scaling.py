"""How the spheres workload's time and peak memory grow with its size, at equal density. Linux only.

Each measurement has a process of its own, and the sizes take turns. Memory is how far the resident
size rises while the spheres are loaded and stepped, after a tiny problem has compiled the code.
"""

import argparse
import ctypes
import multiprocessing
import timeit
from pathlib import Path

import numpy as np
import run
from prepare import resident
from scipy.spatial import KDTree


def make(count):
    """As `workloads.make_spheres`: a sphere touches about six others."""
    pos = np.random.default_rng(7).random((count, 3), np.float32)
    return {"pos": pos, "diameter": (6 / (count * 4 / 3 * np.pi)) ** (1 / 3)}


def measure(count, steps):
    from relalg_spheres import spheres

    inputs = make(count)
    spheres(make(5000))[0]()
    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be counted as already resident
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    step, result = spheres(inputs)
    step()
    seconds = min(timeit.repeat(step, number=1, repeat=steps))
    return seconds, resident("VmHWM") - before, len(result()["pairs"])


def bounds(count):
    """The fewest and the most pairs that rounding allows, by SciPy."""
    inputs = make(count)
    tree = KDTree(inputs["pos"])
    radii = inputs["diameter"] * np.array([1 - 1e-6, 1 + 1e-6])
    return (tree.count_neighbors(tree, radii) - count) // 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=(100_000, 1_000_000))
    parser.add_argument("--rounds", type=int, default=3, help="processes for each size")
    parser.add_argument("--steps", type=int, default=7, help="timed in each; the fastest counts")
    args = parser.parse_args()
    if min(args.rounds, args.steps, *args.counts) < 1:
        parser.error("--counts, --rounds and --steps must be at least 1")
    run.use_cache(run.CACHE)
    found = {count: [] for count in args.counts}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(args.rounds):
            for count, samples in found.items():
                samples.append(pool.apply(measure, (count, args.steps)))
    print("| spheres | pairs | step, ms | times the first | peak, MB | times the first |")
    print("|---:|---:|---:|---:|---:|---:|")
    first = np.min(found[args.counts[0]], axis=0)
    for count, samples in found.items():
        fewest, most = bounds(count)
        for *_, pairs in samples:
            if not fewest <= pairs <= most:
                raise SystemExit(f"{count:,} spheres gave {pairs:,} pairs, not about {fewest:,}")
        seconds, peak, pairs = np.min(samples, axis=0)
        print(
            f"| {count:,} | {pairs:,.0f} | {seconds * 1e3:.1f} | {seconds / first[0]:.1f} "
            f"| {peak / 1e6:.0f} | {peak / first[1]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
