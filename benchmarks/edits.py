"""The cost of an edit, refinement beside PyMeshLab, and memory and kernels after many edits.

All of it uses `relalg.domains.remesh` as it comes. Memory is measured on Linux only.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from collide import KOALA
from prepare import resident

from relalg import Field, Row, Store, Vec3f, abort, cross, io, kernel, operation, row_id
from relalg.domains import remesh

EDITS = 1000
ROUNDS, LAUNCHES = 10, 800


class Vertices(remesh.Vertices["Edges", "Tris"]):
    pass


class Edges(remesh.Edges[Vertices]):
    pass


class Tris(remesh.Tris[Vertices]):
    pass


def editable(points, tris):
    store = Store()
    return store, remesh.EditableMesh(store, (Vertices, Edges, Tris), points, tris)


def torus(triangles):
    rings = round((triangles / 4) ** 0.5)
    i, j = np.indices((2 * rings, rings)).reshape(2, -1)
    u, v = np.pi * i / rings, 2 * np.pi * j / rings
    points = np.stack([(2 + np.cos(v)) * np.cos(u), (2 + np.cos(v)) * np.sin(u), np.sin(v)], 1)
    corners = [(0, 0), (1, 0), (1, 1), (0, 1)]
    a, b, c, d = ((i + di) % (2 * rings) * rings + (j + dj) % rings for di, dj in corners)
    return points, np.stack([a, b, c, a, c, d], 1).reshape(-1, 3)


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def edit_costs(triangles):
    """Seconds a split: by single calls on edges anywhere, and by `each` on the first edges."""
    _, mesh = editable(*torus(triangles))
    remesh.split(mesh.edges[0])  # it opens the edit phase, and makes room
    rng = np.random.default_rng(0)
    forward = mesh.edges.where(lambda e: row_id(e.tail) < row_id(e.head))
    first, *others = (forward[i] for i in rng.choice(len(forward), EDITS + 1, replace=False))
    remesh.split(first)
    single, done = timed(lambda: sum(map(remesh.split, others)))
    assert done == EDITS
    settling, _ = timed(mesh.edges.__getitem__, 0)
    patch = mesh.edges.where(np.arange(len(mesh.edges)) < 2 * EDITS)
    batch, done = timed(remesh.split.each, patch)
    return single / EDITS, batch / done, settling


def report_costs(repeats):
    sizes = 10_000, 100_000, 1_000_000
    edit_costs(sizes[0])
    least = np.min([[edit_costs(size) for size in sizes] for _ in range(repeats)], axis=0)
    print("| triangles | one call, µs | times the first | in `each`, µs | times the first ", end="")
    print("| next use of ids, ms |\n" + "|---:" * 6 + "|")
    for size, (single, batch, settling) in zip(sizes, least, strict=True):
        print(f"| {size:,} | {single * 1e6:.0f} | {single / least[0, 0]:.2f} ", end="")
        print(f"| {batch * 1e6:.1f} | {batch / least[0, 1]:.2f} | {settling * 1e3:.1f} |")


def with_relalg(points, tris):
    store, mesh = editable(points, tris)
    remesh.split.each(mesh.edges)
    return store[Vertices.pos], store[Tris.v]


def with_pymeshlab(points, tris):
    import pymeshlab

    meshes = pymeshlab.MeshSet()
    meshes.add_mesh(pymeshlab.Mesh(points, tris))
    meshes.meshing_surface_subdivision_midpoint(iterations=1, threshold=pymeshlab.PureValue(0))
    return meshes.current_mesh().vertex_matrix(), meshes.current_mesh().face_matrix()


def measures(points, tris):
    a, b, c = np.asarray(points, float)[tris.T]
    return len(points), len(tris), np.linalg.norm(np.cross(b - a, c - a), axis=1).sum()


def report_refinement(path, repeats):
    """From arrays to arrays, with every edge halved."""
    mesh = io.read(path)
    given, ways = (mesh.points, mesh.cells["triangle"]), (with_relalg, with_pymeshlab)
    np.testing.assert_allclose(*(measures(*way(*given)) for way in ways), rtol=1e-6)
    turns = [[timed(way, *given)[0] for way in ways] for _ in range(repeats)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"{path.name}, {len(given[1]):,} triangles into four times as many: ", end="")
    print(f"relalg {ours:.3f} s, PyMeshLab {theirs:.3f} s, {theirs / ours:.2f} times as fast")


@operation
def undo_split(e: Row[Edges], first: Row[Vertices]) -> None:
    """Merge a vertex that came after `first` into a neighbour that did not."""
    if row_id(e.tail) <= row_id(first) or row_id(e.head) > row_id(first):
        abort()
    e.collapse(1)


def report_memory(cycles):
    _, mesh = editable(*torus(20_000))
    count, last, rng = len(mesh.tris), mesh.vertices[-1], np.random.default_rng(0)
    done, marks = 0, []
    for goal in (cycles // 10, cycles):
        while done < goal:
            made = remesh.split.each(mesh.edges.where(rng.random(len(mesh.edges)) < 0.05))
            while made and (undone := undo_split.each(mesh.edges, last)):
                done, made = done + undone, made - undone
        marks.append(f"{resident('VmRSS') / 1e6:.0f} MB after {done:,}")
    assert count <= len(mesh.tris) < 1.1 * count
    print(f"resident over split-and-collapse cycles on {count:,} triangles: {', '.join(marks)}")


velocity, normal, pull = (Field(Vertices, Vec3f) for _ in range(3))


@kernel
def stream(v: Row[Vertices]) -> None:
    velocity[v] = 0.5 * velocity[v] + v.pos


@kernel
def scatter(t: Row[Tris]) -> None:
    a, b, c = t.v
    for v in t.v:
        normal[v] += cross(b.pos - a.pos, c.pos - a.pos)


@kernel
def query(v: Row[Vertices]) -> None:
    pull[v] = sum(e.head.pos - v.pos for e in v.edges)


def worn(triangles, launch):
    """A mesh that has been edited all over, with launches in between."""
    store, mesh = editable(*torus(triangles))
    rng = np.random.default_rng(0)
    for _ in range(ROUNDS):
        launch(mesh)
        for edit in remesh.split, remesh.flip, remesh.collapse:
            edit.each(mesh.edges.where(rng.random(len(mesh.edges)) < 0.01))
    return store, mesh


def kernel_times(triangles, launch, result):
    """Seconds for each launch, in turns: on an edited mesh, and on its arrays in a new store."""
    store, mesh = worn(triangles, launch)
    other, fresh = editable(store[Vertices.pos], store[Tris.v])
    times = np.array([[timed(launch, x)[0] for x in (mesh, fresh)] for _ in range(LAUNCHES)])
    store[result] = other[result] = 0
    launch(mesh)
    launch(fresh)
    np.testing.assert_allclose(store[result], other[result], atol=1e-6)
    return times


def report_kernels(triangles):
    kernels = {
        "stream": (lambda mesh: stream(mesh.vertices), velocity),
        "gather and scatter": (lambda mesh: scatter(mesh.tris), normal),
        "query loop": (lambda mesh: query(mesh.vertices), pull),
    }
    print(f"after {ROUNDS} rounds of edits on {triangles:,} triangles, as times a fresh load")
    print("| kernel | fresh, ms | launches 2 to 11 | the last 100 | slowest after the first, ms |")
    print("|---" + "|---:" * 4 + "|")
    for name, (launch, result) in kernels.items():
        times = kernel_times(triangles, launch, result)
        early, late = (np.median(x[:, 0] / x[:, 1]) for x in (times[1:11], times[-100:]))
        print(f"| {name} | {np.median(times[-100:, 1]) * 1e3:.2f} | {early:.2f} ", end="")
        print(f"| {late:.2f} | {times[1:, 0].max() * 1e3:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", nargs="?", type=Path, default=KOALA)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cycles", type=int, default=1_000_000)
    parser.add_argument("--triangles", type=int, default=500_000, help="for the kernels")
    options = parser.parse_args()
    if not options.mesh.is_file():
        parser.error(f"{options.mesh} is not there. Name a file of triangles")
    report_memory(options.cycles)
    report_refinement(options.mesh, options.repeats)
    report_costs(options.repeats)
    report_kernels(options.triangles)


if __name__ == "__main__":
    main()
