"""What it costs relalg to take in a mesh: time, in steps of the C, and peak memory. Linux only.

Each measurement has a process of its own, and the kernels are already compiled. Preparing is
loading the arrays and taking the first step, less one later step. Memory is how far the resident
size rises meanwhile, over the bytes of the user's arrays.
"""

import argparse
import ctypes
import multiprocessing
import re
import time
import timeit
from pathlib import Path

import numpy as np
import run
import workloads

SIDES = (64, 138)  # 262,144 vertices, and ten times as many


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, side, shuffled):
    import impl_c
    import impl_relalg

    inputs = getattr(workloads, "make_" + name)(side, shuffled)
    given = sum(array.nbytes for array in inputs.values() if isinstance(array, np.ndarray))
    if name == "springs":
        given += impl_relalg._tails(inputs).nbytes
    getattr(impl_relalg, name)(getattr(workloads, "make_" + name)(33, shuffled))[0]()

    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be counted as already resident
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    step, _ = getattr(impl_relalg, name)(inputs)
    step()
    seconds, peak = time.perf_counter() - start, resident("VmHWM") - before
    ours = min(timeit.repeat(step, number=1, repeat=20))

    variants = [[variant] for variant in getattr(impl_c, "VARIANTS", {}).get(name, ())] or [[]]
    c_steps = (getattr(impl_c, name)(inputs, *variant)[0] for variant in variants)
    c = min(min(timeit.repeat(c_step, number=1, repeat=5)) for c_step in c_steps)
    return seconds - ours, (seconds - ours) / c, ours, peak, peak / given


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=SIDES)
    parser.add_argument("--only", nargs="+", default=("springs", "heat", "fem"))
    args = parser.parse_args()
    run.use_cache(run.CACHE)
    print("| case | vertices | prepare, s | C steps | step, ms | peak, MB | times the arrays |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in args.only:
            for order in ("ordered", "shuffled"):
                for side in args.sides:
                    found = pool.apply(measure, (name, side, order == "shuffled"))
                    seconds, steps, step, peak, times = found
                    print(
                        f"| {name}-{order} | {side**3:,} | {seconds:.2f} | {steps:.0f} "
                        f"| {step * 1e3:.3g} | {peak / 1e6:.0f} | {times:.2f} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
