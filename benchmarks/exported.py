"""An exported library beside the JIT, on the same processor and threads, taking turns."""

import argparse
import itertools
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
from relalg_spheres import Contacts, Spheres, stay, touch

from relalg import (
    BVH,
    Box3,
    Graph,
    Int32,
    SpatialHash,
    Store,
    View,
    abort,
    export,
    fields_of,
    floor,
    length,
    operation,
)
from relalg.demos import fem_solid, granular, surfaces
from relalg.domains import remesh

sys.path.append(str(Path(__file__).parents[1] / "examples" / "embed"))


def copy_of(module, store, folder):
    """An exported store with the data of the example's declared fields."""
    tables = store._context.storage.tables
    tables = {table: rows for table, rows in tables.items() if not issubclass(table.relation, View)}
    loaded = export.load(module.write(folder)).store({t.name: x.shape for t, x in tables.items()})
    for table, rows in tables.items():
        for name, field in fields_of(table.relation).items():
            if field._column in rows.columns:
                loaded[f"{table}.{name}"] = store[field]
    return loaded


def solid(folder, case):
    import export as example

    store = Store()
    bar = example.bar(store, int(case.removeprefix("bar-")))
    loaded = copy_of(example.module_of(store, bar), store, folder)
    loaded.choose("free", bar.free.ids())
    loaded["rate"] = store[fem_solid.rate] = 1 / 0.005
    steps = bar.advance.run, lambda: loaded.run("advance")
    return steps, lambda: (store[fem_solid.Vertices.shift], loaded["Vertices.shift"])


def of_graph(folder, store, graph, field):
    module = export.Module("case", store)
    module.graph("step", graph)
    loaded = copy_of(module, store, folder)
    return (graph.run, lambda: loaded.run("step")), lambda: (
        store[field],
        loaded[field._column.name],
    )


def workload(folder, case):
    store = Store()
    with mock.patch.object(impl_relalg, "Store", return_value=store):
        step, _ = getattr(impl_relalg, workloads.workload(case))(workloads.inputs(case))
    name = {"heat": "Verts.temp", "jacobi": "Cells.u", "mpm": "Particles.x"}.get(
        workloads.workload(case), "Verts.pos"
    )
    field = getattr(getattr(impl_relalg, name.partition(".")[0]), name.partition(".")[2])
    return of_graph(folder, store, step.__self__, field)


def spheres(folder, case):
    given, store = workloads.inputs("spheres"), Store()
    balls, width = store.add(Spheres, len(given["pos"])), given["diameter"]
    store.add(Contacts)
    store[Spheres.pos] = given["pos"]

    def centre(s):
        return floor(s.pos / width).astype(Int32)

    tree = BVH(lambda s: Box3.around(s.pos, margin=width / 2))
    grids = SpatialHash(centre), SpatialHash(lambda s: (centre(s) - 1, centre(s) + 1))
    step = Graph(store)
    step.call(stay, balls, 0.0)
    step.call(touch.using(*grids if case == "spheres" else (tree, tree)), balls, balls, width)
    return of_graph(folder, store, step, Contacts.pair)


def grains(folder, _):
    store = Store()
    heap = granular.Heap(store, *granular.column(20_000))
    return of_graph(folder, store, heap.step, granular.Grains.pos)


class Vertices(remesh.Vertices["Edges", "Tris"]): ...


class Edges(remesh.Edges[Vertices]): ...


class Tris(remesh.Tris[Vertices]): ...


@operation
def split_longer(e, limit: float):
    if length(e.head.pos - e.tail.pos) <= limit:
        abort()
    e.split()


def refinement(folder, _):
    """Each step splits the longest edges of a torus, and reads the result."""
    store = Store()
    mesh = remesh.EditableMesh(store, (Vertices, Edges, Tris), *surfaces.torus(240, 96))
    module = export.Module("case", store)
    module.operation("split", split_longer, mesh.edges, 0.0)
    loaded = copy_of(module, store, folder)
    ours, theirs = ((0.04 * 0.95**turn for turn in itertools.count()) for _ in range(2))
    steps = (
        lambda: (split_longer.each(mesh.edges, next(ours)), store[Tris.v]),
        lambda: (loaded.run("split", next(theirs)), loaded["Tris.v"]),
    )
    return steps, lambda: (store[Tris.v], loaded["Tris.v"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = "fem-ordered", "fem-shuffled", "springs-shuffled", "heat-shuffled", "mpm", "jacobi"
    others = {"spheres": spheres, "spheres-bvh": spheres, "granular": grains, "split": refinement}
    parser.add_argument("--only", nargs="+", default=("bar-6", "bar-12", *cases, *others))
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    run.use_cache(run.CACHE)
    print("| case | JIT, ms | exported, ms | ratio |\n|---|---:|---:|---:|")
    for case in options.only:
        is_bar = case.startswith("bar-")
        with tempfile.TemporaryDirectory() as folder:
            steps, results = (solid if is_bar else others.get(case, workload))(folder, case)
        count = 1 if is_bar or case == "split" else 20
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
