"""fem-ordered on MPI ranks: a step beside one process's, and the memory of each rank.

Run it as a plain script: it starts `mpiexec` itself. The program is impl_relalg.py's, with nothing
changed but the store's arguments.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from unittest import mock

import impl_relalg
import run
import workloads

from relalg import Store

CASE = "fem-ordered"
TINY = "fem-tiny"  # 512 vertices, so a step is nearly all overhead
# One process's threads must be free to use the cores of the ranks that wait for it.
SETTINGS = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def started(case, inputs, **options):
    store = Store(**options)
    with mock.patch.object(impl_relalg, "Store", return_value=store):
        return store, *getattr(impl_relalg, workloads.workload(case))(inputs)


def checked(case, inputs, expected, **options):
    _, step, results = started(case, inputs, **options)
    for _ in range(workloads.CHECK_STEPS):
        step()
    error = workloads.error(case, results(), expected)
    assert error <= workloads.tolerance(case), f"{case} is wrong by {error}"
    return step


def rest(comm):
    """A barrier that leaves the core to others."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.005)


def seconds(step, steps=20):
    step()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return (time.perf_counter() - start) / steps


def report_speed(comm, cases, turns):
    if not comm.rank:
        print(f"| case | {comm.size} ranks, ms | {comm.size} threads, ms | ratio |")
        print("|---|---:|---:|---:|")
    for case in cases:
        inputs = workloads.make_fem(8, False) if case == TINY else workloads.inputs(case)
        expected = comm.bcast(None if comm.rank else workloads.reference(case, inputs))
        shared = checked(case, inputs, expected, comm=comm, threads=1)
        alone = None if comm.rank else checked(case, inputs, expected, threads=comm.size)
        times = []
        for _ in range(turns):
            rest(comm)
            comm.Barrier()
            times.append((max(comm.allgather(seconds(shared))), alone and seconds(alone)))
        rest(comm)
        if not comm.rank:
            ranks, threads = map(statistics.median, zip(*times, strict=True))
            print(f"| {case} | {ranks * 1e3:.3g} | {threads * 1e3:.3g} | {ranks / threads:.2f} |")


def field_bytes(store):
    context = store._context
    storage = context.storage if store.comm is None else context.executor._tables.storage
    columns = (column for rows in storage.tables.values() for column in rows.columns.values())
    return sum(buffer.size for buffer in {x for column in columns for x in column.buffers})


def memory(inputs, **options):
    """The bytes of the fields, and all that the store keeps, after some steps."""
    gc.collect()
    tracemalloc.start()
    store, step, _ = started(CASE, inputs, threads=1, **options)
    for _ in range(3):
        step()
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return field_bytes(store), kept


def report_memory(comm):
    small = workloads.make_fem(8, False)
    started(CASE, small, comm=comm)[1]()  # imports take memory too
    inputs = workloads.inputs(CASE)
    most = [max(each) for each in zip(*comm.allgather(memory(inputs, comm=comm)), strict=True)]
    if not comm.rank:
        print(f"| {CASE} | one process, MB | the most of {comm.size} ranks, MB | share |")
        print("|---|---:|---:|---:|")
        names = "fields", "all that the store keeps"
        for name, whole, part in zip(names, memory(inputs), most, strict=True):
            print(f"| {name} | {whole / 1e6:.1f} | {part / 1e6:.1f} | {part / whole:.1%} |")
    rest(comm)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = CASE, "springs-ordered", "heat-ordered", "jacobi", "mpm", "cg", TINY
    parser.add_argument("--only", nargs="+", default=cases)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--part", choices=("speed", "memory"), help="run on the ranks at hand")
    options = parser.parse_args()
    run.use_cache(run.CACHE)
    if options.part is None:
        for part, ranks in ("speed", "2"), ("memory", "4"):
            command = ["mpiexec", "-n", ranks, sys.executable, *sys.argv, "--part", part]
            subprocess.run(command, env=SETTINGS | dict(os.environ), check=True)
        return
    from mpi4py import MPI

    if options.part == "speed":
        report_speed(MPI.COMM_WORLD, options.only, options.turns)
    else:
        report_memory(MPI.COMM_WORLD)


if __name__ == "__main__":
    main()
