"""Check and time the workloads of workloads.py on an NVIDIA GPU.

The columns "cuda" and "wgpu" are relalg, and "cupy" is the hand-written kernels.cu. Each result is
compared with the reference before it is timed. All take the same number of steps, since some
workloads change as they run. A sample is a batch of steps and one wait, and the fastest counts.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import workloads
from gpu_impls import OPENERS
from ratios import fastest

AIM = 1.1  # times the hand-written time
OURS, BY_HAND = REQUIRED = ("cuda", "cupy")
CASES = [case for case in workloads.CASES if case != "spheres"]
ROUNDS, WARM_UP, MOST_STEPS = 5, 10, 1000
SHORTEST, LONGEST = 0.02, 0.25  # seconds for a sample: of the fastest, unless the slowest objects


class Runner:
    """The part that lives in an implementation's process."""

    def open(self, opener):
        self.impl = opener()
        return self.impl.device

    def prepare(self, case, inputs, want):
        """Set up every variant of the case; return {variant: error}."""
        self.steps, errors = {}, {}
        for variant, function in self.impl.variants(workloads.workload(case)).items():
            self.steps[variant], result = function(inputs)
            self.time(variant, workloads.CHECK_STEPS)
            errors[variant] = workloads.error(case, result(), want)
        return errors

    def time(self, variant, steps):
        """Seconds per step."""
        step, wait = self.steps[variant], self.impl.wait
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return (time.perf_counter() - start) / steps


_runner = Runner()


def _start(setup):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # start-up banners
    os.environ["TI_SKIP_VERSION_CHECK"] = "ON"
    if setup:
        setup()


def _serve(method, *args):
    try:
        return getattr(_runner, method)(*args)
    except Exception as error:  # not every library's errors can be pickled
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


class Worker(ProcessPoolExecutor):
    """Whatever goes wrong in it, a crash included, is a RuntimeError."""

    def __init__(self, setup):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (setup,))

    def call(self, method, *args):
        return self.submit(_serve, method, *args).result()


def run_case(case, workers):
    """Return {impl: {variant: {ms, error, ok}}}. What failed to run has no variants."""
    inputs = workloads.inputs(case)
    want, tolerance = workloads.reference(case, inputs), workloads.tolerance(case)
    rows = {impl: {} for impl in workers}

    def attempt(impl, method, *args):
        try:
            return workers[impl].call(method, *args)
        except RuntimeError as failure:
            print(f"{impl} failed on {case}: {failure}", file=sys.stderr)
            rows[impl] = {}
            return None

    def sample(steps):
        right = [(impl, v) for impl in rows for v, row in rows[impl].items() if row["ok"]]
        return {(i, v): s for i, v in right if rows[i] and (s := attempt(i, "time", v, steps))}

    for impl in workers:
        for variant, error in (attempt(impl, "prepare", case, inputs, want) or {}).items():
            rows[impl][variant] = {"ms": None, "error": error, "ok": error <= tolerance}
    if rough := sample(WARM_UP).values():
        steps = math.ceil(min(SHORTEST / min(rough), LONGEST / max(rough), MOST_STEPS))
        for _ in range(ROUNDS):
            for (impl, variant), seconds in sample(max(steps, WARM_UP)).items():
                if row := rows[impl].get(variant):
                    row["ms"] = min(seconds * 1e3, row["ms"] or math.inf)
    return rows


def cell(variants):
    if variants is None:
        return "-"
    if wrong := [row["error"] for row in variants.values() if not row["ok"]]:
        return f"WRONG {wrong[0]:.1e}"
    if not variants:
        return "FAILED"
    return f"{fastest(variants):.3g} {min(variants, key=lambda v: variants[v]['ms'])}".strip()


def ratio(rows):
    ours, by_hand = fastest(rows[OURS]), fastest(rows[BY_HAND])
    return ours / by_hand if ours and by_hand else None


def verdict(times):
    return "-" if times is None else f"{times:.2f}" + (" (over)" if times > AIM else "")


def summary(results):
    ratios = {case: times for case, rows in results.items() if (times := ratio(rows))}
    met = sum(times <= AIM for times in ratios.values())
    text = f"{met} of {len(results)} cases take at most {AIM} times the hand-written time."
    if kernels := [times for case, times in ratios.items() if case != "launch"]:
        mean = statistics.geometric_mean(kernels)
        text += f" Geometric mean of {len(kernels)}, without launch: {mean:.2f}"
    return text


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def benchmark(workers, cases, deadline):
    """After the deadline only the required implementations go on."""
    impls, results = list(workers), {}
    print("\nMilliseconds per step:\n")
    print_row("case", *impls, f"{OURS} / {BY_HAND}")
    print_row("---", *["---:"] * (len(impls) + 1))
    for case in cases:
        if time.monotonic() > deadline and len(workers) > len(REQUIRED):
            print(f"Out of time: from {case} on, only {OURS} and {BY_HAND} run.", file=sys.stderr)
            workers = {impl: workers[impl] for impl in REQUIRED}
        rows = results[case] = run_case(case, workers)
        print_row(case, *(cell(rows.get(impl)) for impl in impls), verdict(ratio(rows)))
    print(f"\n{summary(results)}")
    return results


def main(argv=None, setup=None):
    """`setup` is called first in each implementation's process."""
    optional = [impl for impl in OPENERS if impl not in REQUIRED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(CASES), help="workloads or cases")
    parser.add_argument("--also", default=",".join(optional), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=3.5, help="then --also is dropped")
    parser.add_argument("--json", type=Path, help="write every variant's time and error here")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * args.minutes
    only, also = set(args.only.split(",")), [impl for impl in args.also.split(",") if impl]
    if unknown := (only - {*CASES, *map(workloads.workload, CASES)}) | (set(also) - set(optional)):
        parser.error("unknown: " + ", ".join(sorted(unknown)))

    workers, devices = {impl: Worker(setup) for impl in (*REQUIRED, *also)}, {}
    try:
        for impl, worker in workers.items():
            try:
                devices[impl] = worker.call("open", OPENERS[impl])
                print(f"{impl}: {devices[impl]}")
            except RuntimeError as failure:
                if impl in REQUIRED:
                    print(f"This benchmark needs an NVIDIA GPU. {failure}", file=sys.stderr)
                    return 2
                print(f"{impl}: left out. {failure}")
        cases = [case for case in CASES if only & {case, workloads.workload(case)}]
        results = benchmark({impl: workers[impl] for impl in devices}, cases, deadline)
    finally:
        for worker in workers.values():
            worker.shutdown()
    if args.json:
        args.json.write_text(json.dumps({"devices": devices, "cases": results}, indent=1) + "\n")
    tried = [variants for rows in results.values() for variants in rows.values()]
    all_right = all(row["ok"] for variants in tried for row in variants.values())
    return 0 if all_right and all(map(ratio, results.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
