"""Check and time every impl_NAME.py here on the workloads of workloads.py.

A module has a function for each workload, which takes the inputs (and a variant, if it lists any in
VARIANTS) and returns two functions: one gives the loss, the other runs forward and back and gives
the gradient. Each variant has a process of its own. They take turns, and the fastest sample counts.
`first` is the setup and both first calls; `MB` is the peak resident size over that after import.
"""

import argparse
import importlib
import multiprocessing
import re
import statistics
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import workloads

TOLERANCE, TURN_SECONDS, SPAWN = 1e-3, 0.1, multiprocessing.get_context("spawn")
OURS = "relalg", "by_hand"
functions = []  # of the variant that this process runs


def variants(impl, name):
    module = importlib.import_module("impl_" + impl)
    return getattr(module, "VARIANTS", {}).get(name, ("",)) if hasattr(module, name) else ()


def megabytes(kind):
    return int(re.search(kind + r":\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def prepare(impl, name, variant, inputs):
    build = getattr(importlib.import_module("impl_" + impl), name)
    base, start = megabytes("VmRSS"), timeit.default_timer()
    functions[:] = build(inputs, *filter(None, [variant]))
    results()
    return base, timeit.default_timer() - start


def results():
    return [function() for function in functions]


def turn(which):
    samples = []
    while sum(samples) < TURN_SECONDS:
        samples.append(timeit.timeit(functions[which], number=1))
    return 1e3 * min(samples)


def compare(name, impls, rounds):
    """Print a table. Return the best time with the gradient of each module, and the worst error."""
    inputs, check, entries = workloads.inputs(name), workloads.checker(name), []
    for impl in impls:
        with ProcessPoolExecutor(1, SPAWN) as probe:
            found = probe.submit(variants, impl, name).result()
        for variant in found:
            worker = ProcessPoolExecutor(1, SPAWN)
            base, first = worker.submit(prepare, impl, name, variant, inputs).result()
            entries.append((worker, impl, variant, base, first))
    times = [
        [[worker.submit(turn, which).result() for which in (0, 1)] for worker, *_ in entries]
        for _ in range(rounds)
    ]
    print(f"\n{name:18} forward, ms  with gradient  ratio  first, s     MB  errors")
    best, errors = {}, []
    for entry, (forward, both) in zip(entries, np.min(times, axis=0), strict=True):
        worker, impl, variant, base, first = entry
        with worker:
            errors += check(*worker.submit(results).result())
            peak = worker.submit(megabytes, "VmHWM").result() - base
        best[impl] = min(both, best.get(impl, both))
        print(
            f"{impl + ' ' + variant:18} {forward:11.2f} {both:14.2f} {both / forward:6.1f} "
            f"{first:9.1f} {peak:6.0f}  {errors[-2]:.0e} {errors[-1]:.0e}",
            flush=True,
        )
    return best, np.max(errors)


def summarise(times):
    """Print how many times as fast as the fastest peer each version in relalg is."""
    print()
    for impl in OURS:
        ratios = {
            name: min(peers) / best[impl]
            for name, best in times.items()
            if impl in best and (peers := [time for x, time in best.items() if x not in OURS])
        }
        if ratios:
            each = ", ".join(f"{name} {ratio:.1f}" for name, ratio in ratios.items())
            mean = statistics.geometric_mean(ratios.values())
            print(f"{impl} over the fastest peer: {each}; geometric mean {mean:.1f}")


def main():
    every = sorted(p.stem.removeprefix("impl_") for p in Path(__file__).parent.glob("impl_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impl", nargs="+", default=every)
    parser.add_argument("--only", nargs="+", default=list(workloads.WITH_RESPECT_TO))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    found = {name: compare(name, args.impl, args.rounds) for name in args.only}
    summarise({name: best for name, (best, _) in found.items()})
    if wrong := [name for name, (_, error) in found.items() if not error < TOLERANCE]:
        raise SystemExit(f"Errors over {TOLERANCE} in {wrong}")


if __name__ == "__main__":
    main()
