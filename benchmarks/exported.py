"""An exported library beside the JIT, on the same processor and threads, taking turns."""

import argparse
import statistics
import sys
import tempfile
import timeit
from pathlib import Path
from unittest import mock

import impl_relalg
import numpy as np
import run
import workloads

from relalg import Store, export, fields_of
from relalg.demos import fem_solid

sys.path.append(str(Path(__file__).parents[1] / "examples" / "embed"))


def copy_of(module, store, folder):
    """An exported store with the data of the example's declared fields."""
    tables = store._context.storage.tables
    loaded = export.load(module.write(folder)).store({t.name: x.shape for t, x in tables.items()})
    for table, rows in tables.items():
        for name, field in fields_of(table.relation).items():
            if field._column in rows.columns:
                loaded[f"{table}.{name}"] = store[field]
    return loaded


def solid(folder, cells):
    import export as example

    store = Store()
    bar = example.bar(store, cells)
    loaded = copy_of(example.module_of(store, bar), store, folder)
    loaded.choose("free", bar.free.ids())
    loaded["rate"] = store[fem_solid.rate] = 1 / 0.005
    steps = bar.advance.run, lambda: loaded.run("advance")
    return steps, lambda: (store[fem_solid.Vertices.shift], loaded["Vertices.shift"])


def workload(folder, case):
    store = Store()
    with mock.patch.object(impl_relalg, "Store", return_value=store):
        step, _ = getattr(impl_relalg, workloads.workload(case))(workloads.inputs(case))
    module = export.Module("case", store)
    module.graph("step", step.__self__)
    loaded = copy_of(module, store, folder)
    name = {"heat": "Verts.temp", "jacobi": "Cells.u", "mpm": "Particles.x"}.get(
        workloads.workload(case), "Verts.pos"
    )
    field = getattr(getattr(impl_relalg, name.partition(".")[0]), name.partition(".")[2])
    return (step, lambda: loaded.run("step")), lambda: (store[field], loaded[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = "fem-ordered", "fem-shuffled", "springs-shuffled", "heat-shuffled", "mpm", "jacobi"
    parser.add_argument("--only", nargs="+", default=("bar-6", "bar-12", *cases))
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    run.use_cache(run.CACHE)
    print("| case | JIT, ms | exported, ms | ratio |\n|---|---:|---:|---:|")
    for case in options.only:
        is_bar = case.startswith("bar-")
        with tempfile.TemporaryDirectory() as folder:
            steps, results = solid(folder, int(case[4:])) if is_bar else workload(folder, case)
        count = 1 if is_bar else 20
        turns = [
            [timeit.timeit(step, number=count) / count for step in steps]
            for _ in range(1 + options.turns)
        ]
        expected, found = results()
        assert np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max(), case
        jit, exported = map(statistics.median, zip(*turns[1:], strict=True))
        print(f"| {case} | {jit * 1e3:.3g} | {exported * 1e3:.3g} | {exported / jit:.2f} |")


if __name__ == "__main__":
    main()
