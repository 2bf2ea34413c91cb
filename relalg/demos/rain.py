"""Drops fall on a surface, and bounce off the first triangle that is in their way.

None can leak through it. Positions are on a grid of integers, where the test of a segment against a
triangle is exact, and a drop only ever moves along a segment that has been found to meet nothing.
"""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relalg import (
    BVH,
    Box3,
    Field,
    Float32,
    Int32,
    Relation,
    Row,
    Scan,
    Store,
    Vec3f,
    Vec3i,
    argmin,
    clamp,
    dot,
    join,
    kernel,
    minimum,
    plot,
    rint,
)
from relalg.demos import exact, output, surfaces
from relalg.demos.options import count, size
from relalg.domains import trimesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Lengths are in the grid's units, and times in steps.
SIZE = exact.GRID // 4  # the most that the mesh takes
GRAVITY = 2e-4  # of the mesh's longest side
CLEARANCE = 1024  # that a bounce aims for: more than floats can be out by
BOUNCE = 0.4  # the share of its speed into a triangle that a drop comes back with
TRIES = 2  # in a step. A drop that is blocked each time, as in a crease, waits for the next


class Vertices(trimesh.Vertices["Edges", "Tris"]):
    at: Field[Vertices, Vec3i]


class Edges(trimesh.Edges[Vertices]):
    pass


class Tris(trimesh.Tris[Vertices, Edges]):
    normal: Field[Tris, Vec3f]
    bounces: Field[Tris, Int32]


class Drops(Relation):
    at: Field[Drops, Vec3i]
    vel: Field[Drops, Vec3f]
    goal: Field[Drops, Vec3i]
    hit: Field[Drops, Row[Tris] | None]  # the first triangle on the way there
    share: Field[Drops, Float32]  # of the way, before it


def head_for(d: Row[Drops], way: Vec3f) -> None:
    d.goal = clamp(d.at + rint(way).astype(Int32), 0, exact.GRID)
    d.hit, d.share = None, math.inf


@kernel
def fall(d: Row[Drops], gravity: float) -> None:
    d.vel = d.vel - Vec3f(0, 0, gravity) if d.at.z > 0 else Vec3f(0)  # the ground holds it
    head_for(d, d.vel)


@join
def strike(d: Row[Drops], t: Row[Tris]) -> None:
    if exact.meets(d.at, d.goal, [v.at for v in t.v]):
        start, end = (abs(dot((p - t.v[0].at).astype(Float32), t.normal)) for p in (d.at, d.goal))
        with argmin(Drops.share, d, start / (start + end) if end > 0 else Float32(1)):
            d.hit = t


@kernel
def move(d: Row[Drops]) -> None:
    """Go to the goal if the way is clear. If not, stay, and reflect the goal and the velocity."""
    t = d.hit
    if t is None:
        d.at = d.goal
        return
    way = (d.goal - d.at).astype(Float32)
    back = t.normal if dot(way, t.normal) < 0 else -t.normal
    depth = (d.share - 1) * dot(way, back)
    d.vel -= (1 + BOUNCE) * minimum(dot(d.vel, back), 0) * back
    head_for(d, way + ((1 + BOUNCE) * depth + CLEARANCE) * back)
    t.bounces += 1


def path_box(d: Row[Drops]) -> Box3:
    return exact.box(d.at, d.goal)


def tri_box(t: Row[Tris]) -> Box3:
    return exact.box(*(v.at for v in t.v))


find_hits = strike.using(Scan(path_box), BVH(tri_box))  # the tree is built once: no vertex moves


class Shower:
    """The mesh hangs just above the ground, in the middle of the grid, with a cloud over it."""

    def __init__(self, store: Store, surface: surfaces.Surface, drops: int) -> None:
        self.store, (points, tris) = store, surface
        self.mesh = trimesh.TriMesh(store, (Vertices, Edges, Tris), points, tris)
        at, self.spacing = exact.snap(points, SIZE)
        self.size = int(at.max())
        corner = np.array([3 * SIZE // 2, 3 * SIZE // 2, self.size // 8])
        self.origin = points.min(axis=0) - corner * self.spacing
        store[Vertices.at] = at = at + corner
        normals = np.cross(*(at[tris[:, k]] - at[tris[:, 0]] for k in (1, 2))).astype(np.float64)
        store[Tris.normal] = normals / np.maximum(np.linalg.norm(normals, axis=1)[:, None], 1)

        self.drops = store.add(Drops, drops)
        low, high = at.min(axis=0) - self.size // 10, at.max(axis=0) + self.size // 10
        low[2], high[2] = high[2], high[2] + 2 * self.size
        store[Drops.at] = np.random.default_rng(0).integers(low, high, (drops, 3), endpoint=True)

    def step(self) -> None:
        fall(self.drops, GRAVITY * self.size)
        for _ in range(TRIES):
            find_hits(self.drops, self.mesh.tris)
            move(self.drops)

    def positions(self) -> NDArray[Any]:
        """Of the drops, in the mesh's own units."""
        places: NDArray[Any] = self.origin + self.store[Drops.at] * self.spacing
        return places


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mesh", nargs="?", metavar="MESH", help="a surface, with z up (default: a torus)")
    add("--drops", type=size, default=20_000, metavar="N", help="default: 20000")
    add("--steps", type=count, default=120, metavar="N", help="default: 120")


def run(store: Store, options: argparse.Namespace) -> None:
    points, tris = surfaces.torus() if options.mesh is None else surfaces.read(options.mesh)
    shower = Shower(store, (points, tris), options.drops)
    print(f"{options.drops:,} drops, {len(tris):,} triangles, {options.steps:,} steps")
    for _ in range(options.steps):
        shower.step()
    drops, bounces = shower.positions(), store[Tris.bounces]
    landed = np.count_nonzero(store[Drops.at][:, 2] == 0)
    print(f"{bounces.sum():,} bounces, {landed:,} drops on the ground")

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        plot.field(shower.mesh, bounces, on="cells", ax=left, title="bounces off each triangle")
        low, high = points[:, 1].min(), points[:, 1].max()
        middle, reach = (low + high) / 2, np.ptp(points, axis=0).max() / 60
        cut = tris[
            (points[tris, 1].min(axis=1) <= middle) & (points[tris, 1].max(axis=1) >= middle)
        ]
        right.fill(*points[cut][:, :, ::2].transpose(2, 1, 0), facecolor="none", edgecolor="black")
        near = drops[abs(drops[:, 1] - middle) < reach]
        right.plot(near[:, 0], near[:, 2], ".", markersize=2)
        right.set(title="a cut, and the drops near it", xlabel="x", ylabel="z", aspect="equal")

    fields, extra = {"bounces": bounces}, {"drops": drops}
    output.write(options.out, shower.mesh, fields, at=points, draw=draw, extra=extra, on="cells")
