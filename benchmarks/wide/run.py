"""Checks that the implementations of each case agree, then times them in turns.

A case is a module whose make() gives {name: (step, result)}. "relalg" is the one measured, and the
others are its peers, of which "numba", or else the first, gives the expected result. All take the
same number of steps, so all are timed on the same states. The ratio is the fastest peer's time over
relalg's: above 1, relalg is faster.

A case may set CHECK_STEPS (steps before results are compared), TOL (relative to the largest value),
OUTLIERS (the share of entries that may exceed TOL) and STEPS (timed steps in each round).

The exit status is 1 if a case fails or its results differ, or if --mean or --floor is not reached.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

THREADS = "RELALG_THREADS", "NUMBA_NUM_THREADS", "TI_NUM_THREADS", "OPENBLAS_NUM_THREADS"


def timed(step, clock):
    start = clock()
    step()
    return clock() - start


def compare(case, results):
    """Raises ValueError unless every result agrees with Numba's, or else the first peer's."""
    peer = "numba" if "numba" in results else next(name for name in results if name != "relalg")
    want = results[peer]
    scale = np.abs(want).max()
    if not 0 < scale < math.inf:
        raise ValueError(f"the largest value from {peer} is {scale}")
    for name, got in results.items():
        if got.shape != want.shape:
            raise ValueError(f"mismatch: {name} has shape {got.shape}, and {peer} {want.shape}")
        error = np.abs(got - want) / scale
        share = np.mean(~(error <= getattr(case, "TOL", 1e-4)))
        if share > getattr(case, "OUTLIERS", 0):
            raise ValueError(
                f"mismatch: {name} is off by up to {error.max():.1e}, in {share:.1e} of entries"
            )


def measure(case, rounds, clock):
    impls = case.make()
    first, results = {}, {}
    for name, (step, result) in impls.items():
        first[name] = timed(step, clock)
        for _ in range(getattr(case, "CHECK_STEPS", 3) - 1):
            step()
        results[name] = np.array(result(), np.float64)
    compare(case, results)
    best = dict.fromkeys(impls, math.inf)
    for _ in range(rounds):
        for name, (step, _) in impls.items():
            time.sleep(0.05)  # lets the last one's threads stop spinning
            step()  # wakes the threads and fills the caches
            for _ in range(getattr(case, "STEPS", 3)):
                best[name] = min(best[name], timed(step, clock))
    for name, (_, result) in impls.items():
        if not np.isfinite(result()).all():
            raise ValueError(f"{name} is not finite after timing")
    peer = min((name for name in impls if name != "relalg"), key=best.get)
    return {
        "ms": {name: 1e3 * seconds for name, seconds in best.items()},
        "first_step_s": first,
        "peer": peer,
        "ratio": best[peer] / best["relalg"],
    }


def child(args):
    sys.path.insert(0, str(args.folder.resolve()))
    case = importlib.import_module(args.names[0])
    record = measure(case, args.rounds, time.process_time if args.serial else time.perf_counter)
    args.child.write_text(json.dumps(record))


def run_apart(name, args):
    """Runs a case in a process of its own, so that it inherits no other's threads."""
    env = {"TI_SKIP_VERSION_CHECK": "ON", **os.environ}
    if args.serial:
        env.update(dict.fromkeys(THREADS, "1"))
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "record.json"
        command = [
            sys.executable,
            __file__,
            name,
            f"--folder={args.folder}",
            f"--rounds={args.rounds}",
        ]
        command += [f"--child={out}"] + ["--serial"] * args.serial
        run = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if run.returncode == 0 and out.exists():
            return json.loads(out.read_text())
    sys.stderr.write(run.stdout + run.stderr)
    lines = run.stderr.strip().splitlines()
    return {
        "error": lines[-1] if run.returncode == 1 and lines else f"exit status {run.returncode}"
    }


def describe(record):
    if "error" in record:
        return f"FAILED  {record['error']}"
    ms, peer = record["ms"], record["peer"]
    return (
        f"relalg {ms['relalg']:9.3f} ms   {peer:6} {ms[peer]:9.3f} ms   "
        f"ratio {record['ratio']:6.3f}   first step {record['first_step_s']['relalg']:5.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="cases to run (default: all in the folder)")
    parser.add_argument(
        "--folder", type=Path, default=Path(__file__).parent, help="where the cases are"
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns that each implementation gets")
    parser.add_argument(
        "--serial", action="store_true", help="one thread each, timed by processor time"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the measurements here"
    )
    parser.add_argument(
        "--mean", type=float, default=0, metavar="X", help="the least geometric mean"
    )
    parser.add_argument(
        "--floor", type=float, default=0, metavar="Y", help="the least ratio of any case"
    )
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        child(args)
        return 0
    known = sorted(path.stem for path in args.folder.glob("[!_]*.py") if path.name != "run.py")
    if not known:
        parser.exit(1, f"no cases in {args.folder}\n")
    if unknown := [name for name in args.names if name not in known]:
        parser.exit(1, f"no such case in {args.folder}: {', '.join(unknown)}\n")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    records = {}
    for name in args.names or known:
        records[name] = run_apart(name, args)
        print(f"{name:15} {describe(records[name])}", flush=True)
    ratios = {name: record["ratio"] for name, record in records.items() if "ratio" in record}
    mean = statistics.geometric_mean(ratios.values()) if ratios else None
    worst = min(ratios, key=ratios.get, default=None)
    if ratios:
        print(f"geometric mean {mean:.3f} over {len(ratios)}; worst {worst} {ratios[worst]:.3f}")
    if args.json:
        args.json.write_text(
            json.dumps({"cases": records, "mean": mean, "worst": worst}, indent=2) + "\n"
        )
    return int(len(ratios) < len(records) or mean < args.mean or ratios[worst] < args.floor)


if __name__ == "__main__":
    sys.exit(main())
