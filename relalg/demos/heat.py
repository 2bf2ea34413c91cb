"""Heat spreads from a spot over a surface, by linear finite elements and implicit steps."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from relalg import Field, Float64, Graph, Row, Store, cross, dot, kernel, length, solvers
from relalg.demos import output, surfaces
from relalg.demos.options import count, positive
from relalg.domains import trimesh


class Vertices(trimesh.Vertices["Edges", "Tris", Float64]):
    temperature: Field[Vertices, Float64]
    area: Field[Vertices, Float64]
    heat: Field[Vertices, Float64]
    diagonal: Field[Vertices, Float64]


class Edges(trimesh.Edges[Vertices]):
    entry: Field[Edges, Float64]  # of the matrix `areas + dt * stiffness`


class Tris(trimesh.Tris[Vertices, Edges]):
    pass


@kernel
def assemble(t: Row[Tris], dt: float) -> None:
    sides = [t.v[i - 1].pos - t.v[i - 2].pos for i in range(3)]  # each is opposite its corner
    area = length(cross(sides[0], sides[1])) / 2
    if area > 1e-12 * dot(sides[0], sides[0]):  # a flat one would conduct without limit
        for i in range(3):
            t.v[i].area += area / 3
            t.e[i][i].entry += area / 3
            for j in range(3):
                t.e[i][j].entry += dt * dot(sides[i], sides[j]) / (4 * area)


@kernel
def find_diagonal(v: Row[Vertices]) -> None:
    v.diagonal = sum((e.entry for e in v.edges if e.head == v), Float64(0))


@kernel
def measure_heat(v: Row[Vertices]) -> None:
    v.heat = v.area * v.temperature


@kernel
def multiply(v: Row[Vertices], x: Field[Vertices, Float64], y: Field[Vertices, Float64]) -> None:
    y[v] = sum((e.entry * x[e.head] for e in v.edges), Float64(0))


class Conductor:
    """A surface with a diffusivity of 1, and insulated borders. `step` is a graph."""

    def __init__(self, store: Store, surface: surfaces.Surface, dt: float) -> None:
        self.mesh = trimesh.TriMesh(store, (Vertices, Edges, Tris), *surface, self_loops=True)
        assemble(self.mesh.tris, dt)
        find_diagonal(self.mesh.vertices)
        rows = self.mesh.vertices.where(store[Vertices.area] > 0)  # files may have stray points
        self.solver = solvers.conjugate_gradients(
            store,
            rows,
            multiply,
            Vertices.temperature,
            Vertices.heat,
            diagonal=Vertices.diagonal,
            limit=100_000,
        )
        self.step = Graph(store)
        self.step.call(measure_heat, rows)
        self.step.call(self.solver)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mesh", nargs="?", metavar="MESH", help="a surface (default: a torus)")
    add("--steps", type=count, default=100, metavar="N", help="default: 100")
    add("--dt", type=positive, default=2e-4, metavar="T", help="over the area (default: 2e-4)")


def run(store: Store, options: argparse.Namespace) -> None:
    points, tris = surfaces.torus() if options.mesh is None else surfaces.read(options.mesh)
    a, b, c = points[tris.T]
    area = float(np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2)
    conductor = Conductor(store, (points, tris), options.dt * area)
    spot = a[np.argmax(a @ (1, -2, 2))]  # on the side that the picture shows
    store[Vertices.temperature] = np.sum((points - spot) ** 2, axis=1) < area / 100

    print(f"mesh: {len(points):,} vertices, {len(tris):,} triangles, area {area:.6g}")
    print(f"{'step':>8} {'hottest':>12} {'total heat':>14} {'iterations':>11}")
    for step in range(options.steps + 1):
        if step:
            conductor.step.run()
        if step == options.steps or step % max(options.steps // 10, 1) == 0:
            now, iterations = store[Vertices.temperature], store[conductor.solver.iterations]
            total = now @ store[Vertices.area]
            print(f"{step:8,} {now.max():12.5e} {total:14.7e} {iterations:11,}", flush=True)

    fields = {"temperature": store[Vertices.temperature]}
    title = f"t = {options.steps * options.dt * area:.3g}"
    style: dict[str, Any] = {"on": "points", "cmap": "turbo", "view": (40, -60), "title": title}
    output.write(options.out, conductor.mesh, fields, **style)
