"""Where a surface passes through itself: every edge that meets a triangle, found exactly.

The vertices are first snapped to a grid of integers, and the answer is that of the snapped mesh.
Touching counts, also within one plane. An edge is not tested against the triangles at its ends.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial.transform import Rotation

from relalg import BVH, Box3, Field, Int32, Relation, Row, Store, Vec3i, emit, join, plot
from relalg.demos import exact, output, surfaces
from relalg.demos.options import finite
from relalg.domains import trimesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Vertices(trimesh.Vertices["Edges", "Tris"]):
    at: Field[Vertices, Vec3i]  # on the grid


class Edges(trimesh.Edges[Vertices]):
    pass


class Tris(trimesh.Tris[Vertices, Edges]):
    crossings: Field[Tris, Int32]


class Crossings(Relation):
    edge: Field[Crossings, Row[Edges]]
    tri: Field[Crossings, Row[Tris]]


@join
def pierce(e: Row[Edges], t: Row[Tris]) -> None:
    if e.tail in t.v or e.head in t.v:
        return
    if exact.meets(e.tail.at, e.head.at, [v.at for v in t.v]):
        c = emit(Crossings)
        c.edge, c.tri = e, t
        t.crossings += 1


def edge_box(e: Row[Edges]) -> Box3:
    return exact.box(e.tail.at, e.head.at)


def tri_box(t: Row[Tris]) -> Box3:
    return exact.box(*(v.at for v in t.v))


find = pierce.using(BVH(edge_box), BVH(tri_box))


class Search:
    def __init__(self, store: Store, surface: surfaces.Surface) -> None:
        self.mesh = trimesh.TriMesh(store, (Vertices, Edges, Tris), *surface)
        store[Vertices.at], self.spacing = exact.snap(surface[0], exact.GRID)
        store.add(Crossings)
        self.edges = self.mesh.edges.where(store[Edges.tail] < store[Edges.head])  # one way only
        find(self.edges, self.mesh.tris)
        self.ends = np.column_stack([store[Edges.tail], store[Edges.head]])[store[Crossings.edge]]
        self.tris = store[Crossings.tri]


def with_copy(surface: surfaces.Surface, degrees: float) -> surfaces.Surface:
    """One mesh of a surface and its copy, which is turned about x through the middle of its box."""
    points, tris = surface
    middle = (points.min(axis=0) + points.max(axis=0)) / 2
    turn = Rotation.from_euler("x", degrees, degrees=True).as_matrix() - np.eye(3)
    turned = points + (points - middle) @ turn.T
    return np.vstack([points, turned]), np.vstack([tris, tris + len(points)])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mesh", nargs="?", metavar="MESH", help="a surface (default: a torus, with --copy 70)")
    add("--copy", type=finite, metavar="DEGREES", help="add a copy that is turned about x")


def run(store: Store, options: argparse.Namespace) -> None:
    surface = surfaces.torus() if options.mesh is None else surfaces.read(options.mesh)
    if options.mesh is None or options.copy is not None:
        surface = with_copy(surface, 70 if options.copy is None else options.copy)
    search, points = Search(store, surface), surface[0]
    counts = store[Tris.crossings]
    print(f"{len(search.edges):,} edges, {len(counts):,} triangles")
    print(f"snapped to a grid with a spacing of {search.spacing:.3g}")
    print(f"{len(search.tris):,} crossings, in {np.count_nonzero(counts):,} triangles")

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, sharex=True, sharey=True)
        at = Rotation.from_euler("zx", (-30, 25), degrees=True).apply(points)
        style: dict[str, Any] = {"view": (0, -90), "cmap": "YlOrRd", "limits": (0, 3)}
        plot.field(search.mesh, counts, at=at, on="cells", ax=left, **style)
        left.set_title("edges through each triangle")
        right.plot(*at[:, ::2].T, ",", color="silver")
        gaps = np.full((len(search.ends), 1, 3), np.nan)
        right.plot(*np.hstack([at[search.ends], gaps]).reshape(-1, 3)[:, ::2].T, "r", linewidth=0.7)
        right.set(title="those edges, seen through the surface", aspect="equal")
        right.set_axis_off()

    extra = {"edges": search.ends, "tris": search.tris}
    fields = {"crossings": counts}
    output.write(options.out, search.mesh, fields, at=points, draw=draw, extra=extra, on="cells")
